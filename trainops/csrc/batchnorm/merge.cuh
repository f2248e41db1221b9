// From every rank's moments to those of the whole batch, and on into the running statistics.
#pragma once

#include <cassert>

#include "channel.cuh"

namespace trainops::batchnorm {

// The moments of parts [begin, end) together, summed in that order.
template <typename Part>
__device__ Entry merge_in_order(int begin, int end, Part part) {
  if (end - begin == 1) return part(begin);
  Entry total{};
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    total.count += entry.count;
    total.first += entry.count * entry.first;
  }
  total.first /= fmax(total.count, 1.0);
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    const double delta = entry.first - total.first;
    total.second += entry.second + entry.count * delta * delta;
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
  if (moments.count < 2) return;
  if (channel == 0 && running.batches) ++*running.batches;
  if (!running.mean.data || !isfinite(moments.first) || !isfinite(moments.second)) return;
  const double step =
      running.batches_before ? 1.0 / (*running.batches_before + 1) : running.momentum;
  const double mean = read(running.mean, channel, 0), var = read(running.var, channel, 0);
  write(running.mean, channel, (1 - step) * mean + step * moments.first);
  write(running.var, channel, (1 - step) * var + step * moments.second / (moments.count - 1));
}

}  // namespace trainops::batchnorm
