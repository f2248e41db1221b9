#include "exchange.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <vector>

namespace trainops::batchnorm {
namespace {

// From nccl.h, whose values have been the same since NCCL 2.14.
constexpr int kSuccess = 0, kInProgress = 7, kFloat64 = 8, kSum = 0;

using Clock = std::chrono::steady_clock;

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

Label make_label(double tag, const std::string& mismatch, const std::string& name) {
  // A layer's first call may be a captured one.
  const c10::cuda::CUDAStreamCaptureModeGuard allows_it(cudaStreamCaptureModeRelaxed);
  char* pinned;
  C10_CUDA_CHECK(cudaMallocHost(&pinned, mismatch.size() + name.size() + 2));
  return {tag, std::strcpy(pinned, mismatch.c_str()),
          std::strcpy(pinned + mismatch.size() + 1, name.c_str())};
}

}  // namespace

struct Exchange::Communicator {
  void* const address;
  const std::optional<c10::weak_intrusive_ptr<c10d::Backend>> owner;  // none between streams
  int* receipts = nullptr;
  std::atomic<unsigned> receipts_taken{0};
  std::atomic<const volatile int*> awaited{nullptr};
  std::atomic<bool> is_issuing{false}, is_closed{false};
  std::atomic<Clock::time_point> issued_at{};
};

int64_t Exchange::open(int64_t address, const std::string& group_name) {
  if (!nccl().library) return 0;
  const auto group = c10d::resolve_process_group(group_name);
  const c10::weak_intrusive_ptr<c10d::Backend> owner(group->getBackend(c10::DeviceType::CUDA));
  auto* communicator = new Communicator{reinterpret_cast<void*>(address), owner};
  C10_CUDA_CHECK(cudaMallocHost(&communicator->receipts, kReceipts * sizeof(int)));
  return add(*communicator, group->getRank(), group->getSize(), {}, nullptr);
}

int64_t Exchange::with_mailbox(int64_t handle) {
  const Exchange& plain = *from_handle(handle);
  return add(plain.shared_, plain.rank, plain.size, {}, new Mailbox(plain.rank, plain.size));
}

int64_t Exchange::with_label(int64_t handle, double tag, const std::string& mismatch,
                             const std::string& name) {
  const Exchange& plain = *from_handle(handle);
  return add(plain.shared_, plain.rank, plain.size, make_label(tag, mismatch, name), plain.mailbox);
}

std::vector<int64_t> Exchange::between_streams(int64_t size) {
  std::vector<Mailbox*> mailboxes;
  std::vector<int64_t> handles;
  for (int rank = 0; rank < size; ++rank) {
    mailboxes.push_back(new Mailbox(rank, size));
    handles.push_back(add(*new Communicator{nullptr, std::nullopt}, rank, size, {}, mailboxes.back()));
  }
  for (Mailbox* mailbox : mailboxes) mailbox->connect(mailboxes);
  return handles;
}

int64_t Exchange::add(Communicator& communicator, int rank, int size, Label label,
                      Mailbox* mailbox) {
  const std::lock_guard<std::mutex> lock(exchanges_mutex);
  exchanges.push_back(new Exchange(communicator, rank, size, exchanges.size(), label, mailbox));
  return exchanges.back()->handle;
}

Peers Exchange::peers() const {
  Peers found = mailbox->peers();
  found.label = label;
  return found;
}

Exchange* Exchange::from_handle(int64_t handle) {
  const std::lock_guard<std::mutex> lock(exchanges_mutex);
  return exchanges.at(handle);
}

void Exchange::all_gather(double* rows, int64_t length, cudaStream_t stream) {
  issue([&] {
    return nccl().all_gather(rows + rank * length, rows, length, kFloat64, shared_.address, stream);
  });
}

void Exchange::all_reduce(double* row, int64_t length, cudaStream_t stream) {
  issue(
      [&] { return nccl().all_reduce(row, row, length, kFloat64, kSum, shared_.address, stream); });
}

void Exchange::close() { shared_.is_closed = true, shared_.awaited = nullptr; }

void Exchange::check_alive() const {
  if (!shared_.owner) return;
  const auto owner = shared_.owner->lock();
  TORCH_CHECK(!shared_.is_closed && owner,
              "SyncBN's process group has been destroyed or aborted. Set its process_group to a "
              "live one, and compile the model again if it was compiled.");
  // Under TORCH_NCCL_ASYNC_ERROR_HANDLING=2, torch's watchdog notes an error, frees the
  // communicator, and tells no one.
  const bool is_stopped = mailbox && mailbox->control().is_stopped;
  TORCH_CHECK(owner->getError() == c10d::ErrorType::SUCCESS && !is_stopped,
              "SyncBN's process group has failed: a collective timed out, or a rank died. Make a "
              "new group, or restart from a checkpoint.");
}

template <typename Call>
void Exchange::issue(Call call) {
  const auto owner = shared_.owner->lock();  // keeps the communicator through the call
  check_alive();
  shared_.issued_at = Clock::now();
  shared_.is_issuing = true;
  int status = call();
  while (status == kInProgress) {  // a non-blocking communicator is still connecting
    if (const int failure = nccl().state(shared_.address, &status)) status = failure;
  }
  shared_.is_issuing = false;
  TORCH_CHECK(status == kSuccess, "SyncBN could not exchange statistics on rank ", rank, ": ",
              nccl().describe(status), ". Another rank may have died; NCCL_DEBUG=WARN shows more.");
}

int* Exchange::blank_receipt() {
  int* receipt = shared_.receipts + shared_.receipts_taken++ % kReceipts;
  *receipt = 0;
  return receipt;
}

void Exchange::await(const int* receipt) { shared_.awaited = receipt; }

double Exchange::waited() const {
  if (mailbox) return 1e-9 * mailbox->control().waited;
  const volatile int* receipt = shared_.awaited;
  if (!shared_.is_issuing && (!receipt || *receipt != 0)) return 0;
  return std::chrono::duration<double>(Clock::now() - shared_.issued_at.load()).count();
}

}  // namespace trainops::batchnorm
