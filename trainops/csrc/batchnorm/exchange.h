// Collectives on a process group's own NCCL communicator, on the current stream. This skips the
// process group's side stream and bookkeeping, which cost the host more than our kernels do.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace trainops::batchnorm {

class Exchange {
 public:
  // A handle for `from_handle`, or 0 if this process has no NCCL library that we can call.
  static int64_t open(int64_t communicator, int64_t rank, int64_t size, double timeout_seconds);
  // Null for 0, which stands for no exchange.
  static Exchange* from_handle(int64_t handle);

  // `rows` has `size` rows of `length`, of which row `rank` is filled.
  void all_gather(double* rows, int64_t length, cudaStream_t stream);
  void all_reduce(double* row, int64_t length, cudaStream_t stream);

  // torch's watchdog does not see these collectives, so we keep our own. The kernel that follows
  // one sets a receipt in host memory, which is free, while recording an event is as slow as a
  // launch. Take a blank receipt for that kernel, and once it is launched, await it.
  int* blank_receipt();
  void await(const int* receipt) { awaited_ = receipt; }

  const int rank, size;

 private:
  using Clock = std::chrono::steady_clock;

  Exchange(void* communicator, int rank, int size, double timeout_seconds);
  template <typename Call>
  void issue(Call call);
  void watch();

  void* const communicator_;
  const std::chrono::duration<double> timeout_;
  int* receipts_;
  std::atomic<unsigned> receipts_taken_{0};
  std::atomic<const volatile int*> awaited_{nullptr};
  std::atomic<bool> issuing_{false};
  std::atomic<Clock::time_point> issued_at_{};
};

}  // namespace trainops::batchnorm
