// How a group's ranks share statistics: through their mailboxes, or by collectives on the group's
// own NCCL communicator and the current stream. Both skip the process group's side stream and
// bookkeeping, which cost the host more than our kernels do.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

#include "mailbox.h"
#include "stages.h"

namespace trainops::batchnorm {

// Never freed: autograd graphs may outlive their process group.
class Exchange {
 public:
  // A handle for `from_handle`, or 0 if this process has no NCCL library that we can call.
  static int64_t open(int64_t communicator, const std::string& group_name);
  // Other handles on the same group: with a new mailbox, which is yet to be connected, and for one
  // layer.
  static int64_t with_mailbox(int64_t handle);
  static int64_t with_label(int64_t handle, double tag, const std::string& mismatch,
                            const std::string& name);
  // For ranks that are streams of this process, with which one GPU can test and time the protocol.
  static std::vector<int64_t> between_streams(int64_t size);
  // Null for 0, which stands for no exchange.
  static Exchange* from_handle(int64_t handle);

  // Throws if the group has ended or failed.
  void check_alive() const;
  Peers peers() const;

  // `rows` has `size` rows of `length`, of which row `rank` is filled.
  void all_gather(double* rows, int64_t length, cudaStream_t stream);
  void all_reduce(double* row, int64_t length, cudaStream_t stream);
  // The communicator is about to be freed. Any later collective is an error.
  void close();

  // torch's watchdog does not see our collectives, so we keep our own. The kernel that follows
  // one sets a receipt in host memory, which is free, while recording an event is as slow as a
  // launch. Take a blank receipt for that kernel, and once it is launched, await it.
  int* blank_receipt();
  void await(const int* receipt);
  // Seconds since the latest collective was issued, or 0 if it is over. A stuck one soon stops the
  // host from issuing more, so the latest is enough. With a mailbox, the kernel tells how long.
  double waited() const;

  const int rank, size;
  const int64_t handle;
  const Label label;
  Mailbox* const mailbox;  // null for NCCL

 private:
  struct Communicator;

  Exchange(Communicator& communicator, int rank, int size, int64_t handle, Label label,
           Mailbox* mailbox)
      : rank(rank), size(size), handle(handle), label(label), mailbox(mailbox),
        shared_(communicator) {}
  static int64_t add(Communicator& communicator, int rank, int size, Label label, Mailbox* mailbox);
  template <typename Call>
  void issue(Call call);

  Communicator& shared_;
};

}  // namespace trainops::batchnorm
