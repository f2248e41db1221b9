// What a kernel needs to exchange through peer memory. peers.cuh has the protocol.
#pragma once

#include <cstdint>

namespace trainops::batchnorm {

// Tells a layer from others: see batchnorm/paths/_labels.py. A rank's count carries the tag as its
// fraction. The texts are for assertions, in memory that the GPU can read.
struct Label {
  double tag = 0;
  const char* mismatch = nullptr;
  const char* name = nullptr;
};

constexpr int kMostPeers = 16;
// A wider layer passes through the mailbox in turns.
constexpr int kMailboxChannels = 4096;
// Blocks of 256 threads that may wait at once. More could keep DDP's NCCL kernel from starting,
// while a peer waits for that.
constexpr int kMostWaiters = 32;

// In host memory, between the waiting kernels and the watchdog.
struct Control {
  uint64_t limit;  // nanoseconds, after which a wait ends in an assertion
  int is_stopped;  // then it ends at once, in NaN
  // Of a wait that has lasted a millisecond. `waited` is 0 once it is over.
  uint64_t waited;
  const char* layer;
  int awaited_rank;
};

struct Peers {
  int rank = 0, size = 0;  // without an exchange in the kernel, `size` is 0
  void* mailboxes[kMostPeers];
  // For each channel of the mailbox, the epoch of its last exchange. Then a flag of failure.
  unsigned* epochs;
  volatile Control* control;
  Label label;
};

// Two sets, each with two halves of 16 bytes for each sender and channel.
constexpr int64_t mailbox_bytes(int size) { return int64_t(2) * size * 2 * kMailboxChannels * 16; }

// Moments are merged, and sums are added up.
enum class Statistic { kMoments, kSums };

}  // namespace trainops::batchnorm
