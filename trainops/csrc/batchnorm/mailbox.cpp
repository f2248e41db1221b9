#include "mailbox.h"

#include <c10/cuda/CUDAException.h>

#include <cstring>

namespace trainops::batchnorm {
namespace {

// 0 for a stream that is not being captured.
unsigned long long capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &capture));
  return status == cudaStreamCaptureStatusNone ? 0 : capture;
}

}  // namespace

Mailbox::Mailbox(int rank, int size) : peers_{rank, size} {
  TORCH_CHECK_VALUE(size <= kMostPeers, "peer memory serves at most ", kMostPeers, " ranks");
  // Not from torch's allocator, whose expandable segments CUDA's IPC handles cannot name. A handle
  // maps whole pages of 2 MiB, so no other allocation may lie in ours.
  constexpr int64_t kPage = 2 << 20;
  const int64_t used = mailbox_bytes(size) + (kMailboxChannels + 1) * sizeof(unsigned);
  char* memory;
  C10_CUDA_CHECK(cudaMalloc(&memory, (used + kPage - 1) / kPage * kPage));
  C10_CUDA_CHECK(cudaMemsetAsync(memory, 0, used, cudaStreamPerThread));
  C10_CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
  peers_.mailboxes[rank] = memory;
  peers_.epochs = reinterpret_cast<unsigned*>(memory + mailbox_bytes(size));
  Control* control;
  C10_CUDA_CHECK(cudaMallocHost(&control, sizeof(Control)));
  *control = {60'000'000'000};
  peers_.control = control;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming));
}

std::string Mailbox::address() const {
  cudaIpcMemHandle_t handle;
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, peers_.mailboxes[peers_.rank]));
  return {handle.reserved, sizeof handle.reserved};
}

void Mailbox::connect(const std::vector<std::string>& addresses) {
  for (int rank = 0; rank < peers_.size; ++rank) {
    if (rank == peers_.rank) continue;
    cudaIpcMemHandle_t handle;
    TORCH_CHECK(addresses.at(rank).size() == sizeof handle.reserved);
    std::memcpy(handle.reserved, addresses[rank].data(), sizeof handle.reserved);
    C10_CUDA_CHECK(
        cudaIpcOpenMemHandle(&peers_.mailboxes[rank], handle, cudaIpcMemLazyEnablePeerAccess));
  }
}

void Mailbox::connect(const std::vector<Mailbox*>& mailboxes) {
  for (int rank = 0; rank < peers_.size; ++rank) {
    peers_.mailboxes[rank] = mailboxes.at(rank)->peers_.mailboxes[rank];
  }
}

void Mailbox::take(cudaStream_t stream) {
  const std::lock_guard<std::mutex> lock(mutex_);
  // No event leads into a capture or out of it. There `exchange` finds an overlap.
  if (is_taken_ && stream != stream_ && capture_of(stream) == capture_of(stream_)) {
    C10_CUDA_CHECK(cudaEventRecord(handover_, stream_));
    C10_CUDA_CHECK(cudaStreamWaitEvent(stream, handover_));
  }
  stream_ = stream, is_taken_ = true;
}

}  // namespace trainops::batchnorm
