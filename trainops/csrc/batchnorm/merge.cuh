// From every rank's moments to those of the whole batch, and on into the running statistics.
#pragma once

#include <cassert>

#include "channel.cuh"

namespace trainops::batchnorm {

// The moments of parts [begin, end) together, summed in that order. Each rounding is spelled out,
// since ranks merge in different kernels and must get the same bits.
template <typename Part>
__device__ Entry merge_in_order(int begin, int end, Part part) {
  if (end - begin == 1) return part(begin);
  Entry total{};
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    total.count += entry.count;
    total.first = fma(entry.count, entry.first, total.first);
  }
  total.first /= fmax(total.count, 1.0);
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    const double delta = entry.first - total.first;
    total.second += fma(entry.count * delta, delta, entry.second);
  }
  return total;
}

__device__ inline Entry merge_ranks(const double* rows, int begin, int end, int64_t channels,
                                    int64_t channel) {
  return merge_in_order(begin, end, [&](int rank) {
    Entry entry = read_entry(rows + rank * (1 + 2 * channels), channels, channel);
    entry.count = floor(entry.count);
    return entry;
  });
}

__device__ inline void check_tags(const double* rows, int begin, int end, int64_t channels,
                                  const Label& own) {
  if (own.tag == 0) return;
#pragma unroll 1
  for (int rank = begin; rank < end; ++rank) {
    const double count = rows[rank * (1 + 2 * channels)], tag = count - floor(count);
    if (tag != 0 && tag != own.tag) __assert_fail(own.mismatch, __FILE__, __LINE__, "SyncBN");
  }
}

__device__ inline void update_running(const Running& running, int64_t channel, Entry moments) {
  // Only the GPU knows the global count, and asking it would stall the host.
  assert(moments.count != 1 &&
         "SyncBN needs more than 1 value per channel over all ranks: use a larger batch or eval()");
  if (!(moments.count >= 2)) return;
  const Loaded old_mean(running.mean, channel), old_var(running.var, channel);
  if (channel == 0 && running.batches) {
    atomicAdd(reinterpret_cast<unsigned long long*>(running.batches), 1);  // waits for no load
  }
  if (!running.mean.data || !isfinite(moments.first) || !isfinite(moments.second)) return;
  const double step =
      running.batches_before ? 1.0 / (*running.batches_before + 1) : running.momentum;
  const double unbiased = moments.second / (moments.count - 1);
  write(running.mean, channel, fma(step, moments.first, (1 - step) * old_mean.or_else(0)));
  write(running.var, channel, fma(step, unbiased, (1 - step) * old_var.or_else(0)));
}

}  // namespace trainops::batchnorm
