#include "exchange.h"

#include <c10/cuda/CUDAException.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

namespace trainops::batchnorm {
namespace {

// From nccl.h, whose values have been the same since NCCL 2.14.
constexpr int kSuccess = 0, kInProgress = 7, kFloat64 = 8, kSum = 0;

constexpr int kReceipts = 4096;  // more than the launches that CUDA queues

// The copy of NCCL that torch loaded: a communicator means nothing to any other.
struct Nccl {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);

  template <typename Function>
  Function* find(const char* name) {
    return library ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
  }

  using AllGather = int(const void*, void*, size_t, int, void*, cudaStream_t);
  using AllReduce = int(const void*, void*, size_t, int, int, void*, cudaStream_t);
  AllGather* all_gather = find<AllGather>("ncclAllGather");
  AllReduce* all_reduce = find<AllReduce>("ncclAllReduce");
  int (*state)(void*, int*) = find<int(void*, int*)>("ncclCommGetAsyncError");
  const char* (*describe)(int) = find<const char*(int)>("ncclGetErrorString");
};

const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

// Handles are indices, not addresses, so that torch.compile's cache serves the next run too.
std::vector<Exchange*> exchanges{nullptr};
std::mutex exchanges_mutex;

}  // namespace

int64_t Exchange::open(int64_t communicator, int64_t rank, int64_t size, double timeout_seconds) {
  if (!nccl().library) return 0;
  // Never freed: autograd graphs may outlive their process group.
  auto* exchange = new Exchange(reinterpret_cast<void*>(communicator), rank, size, timeout_seconds);
  const std::lock_guard<std::mutex> lock(exchanges_mutex);
  exchanges.push_back(exchange);
  return exchanges.size() - 1;
}

Exchange* Exchange::from_handle(int64_t handle) {
  const std::lock_guard<std::mutex> lock(exchanges_mutex);
  return exchanges.at(handle);
}

Exchange::Exchange(void* communicator, int rank, int size, double timeout_seconds)
    : rank(rank), size(size), communicator_(communicator), timeout_(timeout_seconds) {
  C10_CUDA_CHECK(cudaMallocHost(&receipts_, kReceipts * sizeof(int)));
  std::thread([this] { watch(); }).detach();
}

void Exchange::all_gather(double* rows, int64_t length, cudaStream_t stream) {
  issue([&] {
    return nccl().all_gather(rows + rank * length, rows, length, kFloat64, communicator_, stream);
  });
}

void Exchange::all_reduce(double* row, int64_t length, cudaStream_t stream) {
  issue([&] { return nccl().all_reduce(row, row, length, kFloat64, kSum, communicator_, stream); });
}

template <typename Call>
void Exchange::issue(Call call) {
  issued_at_ = Clock::now();
  issuing_ = true;
  int status = call();
  while (status == kInProgress) {  // a non-blocking communicator is still connecting
    if (const int failure = nccl().state(communicator_, &status)) status = failure;
  }
  issuing_ = false;
  TORCH_CHECK(status == kSuccess, "SyncBN could not exchange statistics on rank ", rank, ": ",
              nccl().describe(status), ". Another rank may have died; NCCL_DEBUG=WARN shows more.");
}

int* Exchange::blank_receipt() {
  int* receipt = receipts_ + receipts_taken_++ % kReceipts;
  *receipt = 0;
  return receipt;
}

// A stuck collective soon stops the host from issuing more, so it is enough to watch the latest.
// Like torch's watchdog, this ends the process: the main thread is by then blocked inside CUDA,
// where no exception can reach it.
void Exchange::watch() {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
    const volatile int* receipt = awaited_;
    const bool unfinished = issuing_ || (receipt && *receipt == 0);
    if (unfinished && Clock::now() - issued_at_.load() > timeout_) {
      std::fprintf(stderr,
                   "trainops: rank %d of %d waited over %.0f s (the process group's timeout) for "
                   "SyncBN's exchange. Another rank has died or runs other layers; "
                   "TRAINOPS_DEBUG=1 names the layers.\n",
                   rank, size, timeout_.count());
      std::abort();
    }
  }
}

}  // namespace trainops::batchnorm
