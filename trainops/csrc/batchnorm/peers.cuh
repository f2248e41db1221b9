// The exchange through peer memory. Each channel is an exchange of its own: one thread stores the
// channel's entry into every other rank's mailbox, and polls its own for theirs.
//
// Every 8-byte word carries the epoch, so a message needs no fence and no clearing, and may arrive
// in any order. Epochs take two sets of slots in turn. A rank stores into a set again only when it
// has the others' next messages, which they send after reading this one. So a slot holds the
// awaited epoch or the one two before, and 8 bits are enough.
// tests/trainops/batchnorm/exchange/test_protocol.py checks that for every order of events.
#pragma once

#include "merge.cuh"
#include "peers.h"

namespace trainops::batchnorm {

// 56 bits of each number, and then their other 8 bits with the signature of the exchange.
struct Message {
  uint64_t words[4];

  __device__ static Message of(Entry entry, unsigned signature, unsigned epoch) {
    const uint64_t a = __double_as_longlong(entry.count), b = __double_as_longlong(entry.first),
                   c = __double_as_longlong(entry.second), flag = epoch & 255;
    const uint64_t rest = a >> 56 << 48 | b >> 56 << 40 | c >> 56 << 32 | signature;
    return {{a << 8 | flag, b << 8 | flag, c << 8 | flag, rest << 8 | flag}};
  }

  __device__ bool is_of(unsigned epoch) const {
    const auto differs = [&](int i) { return unsigned(words[i]) ^ epoch; };
    return ((differs(0) | differs(1) | differs(2) | differs(3)) & 255) == 0;
  }
  __device__ unsigned signature() const { return unsigned(words[3] >> 8); }
  __device__ Entry entry() const {
    const auto number = [&](int i) {
      return __longlong_as_double(words[3] >> (56 - 8 * i) << 56 | words[i] >> 8);
    };
    return {number(0), number(1), number(2)};
  }

  // The halves lie apart, so that a warp's store fills whole lines.
  __device__ void store(uint4* slot) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2, slot += kMailboxChannels) {
      asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(slot), "l"(words[i]),
                   "l"(words[i + 1]));
    }
  }
  __device__ void load(const uint4* slot) {
#pragma unroll
    for (int i = 0; i < 4; i += 2, slot += kMailboxChannels) {
      asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(words[i]), "=l"(words[i + 1])
                   : "l"(slot));
    }
  }
};

// Only the first thread to fail speaks. Its assertion ends the others.
static __device__ __noinline__ void fail(const Peers& peers, const char* message) {
  if (atomicExch(peers.epochs + kMailboxChannels, 1) != 0) return;
  __assert_fail(message, __FILE__, __LINE__, peers.label.name ? peers.label.name : "SyncBN");
}

// Bounds a wait, and shows a long one to the watchdog.
class Patience {
 public:
  __device__ bool runs_out(const Peers& peers, int awaited_rank) {
    if (is_shown_) __nanosleep(1000);
    if (++polls_ % 256) return false;
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (!start_) start_ = now;
    if (int64_t(now - start_) < 1'000'000) return false;
    volatile Control& control = *peers.control;
    control.layer = peers.label.name, control.awaited_rank = awaited_rank;
    control.waited = now - start_, is_shown_ = true;
    if (now - start_ > control.limit) {
      fail(peers, "another rank has not come to this layer within the process group's timeout");
    }
    return control.is_stopped;
  }

  __device__ void end(const Peers& peers) const {
    if (is_shown_) peers.control->waited = 0;
  }

 private:
  uint64_t start_ = 0;
  unsigned polls_ = 0;
  bool is_shown_ = false;
};

// Beside the 8 bits of a channel's last epoch: its next exchange has begun.
constexpr unsigned kBusy = 256;

// Of the channel's next exchange. Reading it early hides the load.
__device__ inline unsigned next_epoch(const Peers& peers, int64_t channel) {
  if (!peers.size || channel < 0) return 0;
  return *static_cast<volatile unsigned*>(peers.epochs + channel % kMailboxChannels) + 1;
}

// For up to kRanks. All loops are unrolled, so that the messages stay in registers.
template <int kRanks>
__device__ __forceinline__ Entry exchange_among(const Peers& peers, Statistic statistic,
                                                int channels, int channel, unsigned epoch,
                                                Entry own, bool sends) {
  const int rank = peers.rank, size = peers.size, place = channel % kMailboxChannels;
  const auto slot = [&](int owner, int sender) {
    const int set = (epoch % 2 * size + sender) * 2 * kMailboxChannels;
    return static_cast<uint4*>(peers.mailboxes[owner]) + set + place;
  };
  const unsigned signature = 2 * unsigned(channels) + unsigned(statistic), last = (epoch - 1) & 255;
  const double tag = peers.label.tag;
  const Message sent = Message::of({own.count + tag, own.first, own.second}, signature, epoch);
  // Each rank starts with the next one, so that they do not all store to one link at once.
#pragma unroll
  for (int i = 1; i < kRanks; ++i) {
    if (sends && i < size) sent.store(slot(rank + i - (rank + i < size ? 0 : size), rank));
  }
  // Its answer comes with the messages.
  const unsigned found = sends ? atomicCAS(peers.epochs + place, last, last | kBusy) : last;

  Message messages[kRanks];
#pragma unroll
  for (Message& message : messages) message = sent;
  const uint4* const first = slot(rank, 0);
  Patience patience;
  for (unsigned missing = ((1u << size) - 1) & ~(1u << rank); missing;) {
#pragma unroll
    for (int i = 0; i < kRanks; ++i) {
      if (missing >> i & 1) messages[i].load(first + i * 2 * kMailboxChannels);
    }
    missing = 0;
#pragma unroll
    for (int i = 0; i < kRanks; ++i) missing |= unsigned(!messages[i].is_of(epoch)) << i;
    if (found != last) {
      fail(peers,
           "two exchanges of one process group ran at once. Replay your CUDA graphs in turn, or "
           "give each stream's layers a group of their own");
    }
    if (missing && patience.runs_out(peers, __ffs(missing) - 1)) {
      patience.end(peers);
      return {NAN, NAN, NAN};
    }
  }
  patience.end(peers);

  Entry entries[kRanks];
  bool agrees = true;
#pragma unroll
  for (int i = 0; i < kRanks; ++i) {
    const Entry entry = messages[i].entry();
    const double whole = floor(entry.count), theirs = entry.count - whole;
    agrees &= messages[i].signature() == signature && (theirs == tag || theirs * tag == 0);
    entries[i] =
        i < size ? Entry{whole, entry.first, entry.second} : Entry{};  // which adds nothing
  }
  if (!agrees) {
    fail(peers, peers.label.mismatch ? peers.label.mismatch : "the ranks are in different layers");
  }
  if (size == 1) return entries[0];
  if (statistic == Statistic::kMoments) {
    return merge_in_order(0, kRanks, [&](int i) { return entries[i]; });
  }
  Entry total = entries[0];
#pragma unroll
  for (int i = 1; i < kRanks; ++i) {
    total = {total.count + entries[i].count, total.first + entries[i].first,
             total.second + entries[i].second};
  }
  return total;
}

// Out of line, since its messages do not fit the registers.
static __device__ __noinline__ Entry exchange_among_many(const Peers& peers, Statistic statistic,
                                                         int channels, int channel, unsigned epoch,
                                                         Entry own, bool sends) {
  return exchange_among<kMostPeers>(peers, statistic, channels, channel, epoch, own, sends);
}

// The entry of all ranks, put together in their order. Several threads may ask for one channel, of
// which one `sends`, and calls `end_exchange` once all have read the epoch.
__device__ __forceinline__ Entry exchange(const Peers& peers, Statistic statistic, int channels,
                                          int channel, unsigned epoch, Entry own, bool sends) {
  return peers.size <= 8
             ? exchange_among<8>(peers, statistic, channels, channel, epoch, own, sends)
             : exchange_among_many(peers, statistic, channels, channel, epoch, own, sends);
}

__device__ inline void end_exchange(const Peers& peers, int64_t channel, unsigned epoch) {
  *static_cast<volatile unsigned*>(peers.epochs + channel % kMailboxChannels) = epoch & 255;
}

// Out of line, since so many kernels end in it.
static __device__ __noinline__ Entry exchange_and_end(const Peers& peers, Statistic statistic,
                                                      int channels, int channel, unsigned epoch,
                                                      Entry own) {
  const Entry total = exchange(peers, statistic, channels, channel, epoch, own, true);
  end_exchange(peers, channel, epoch);
  return total;
}

// For the one thread that has a channel's entry. Without peers, it stays as it is.
__device__ inline Entry exchange_alone(const Peers& peers, Statistic statistic, int64_t channels,
                                       int64_t channel, unsigned epoch, Entry own) {
  return peers.size ? exchange_and_end(peers, statistic, channels, channel, epoch, own) : own;
}

}  // namespace trainops::batchnorm
