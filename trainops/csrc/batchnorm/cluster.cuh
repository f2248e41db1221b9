// A whole pass in one kernel, for small channels-last tensors of 16 bits.
//
// A cluster of blocks owns a tile of channels. It reads the tile once, keeps it in shared memory,
// meets in the cluster's own memory, exchanges with the other ranks, and writes the result. Each
// block fills a multiprocessor, and a kernel takes few enough to leave NCCL room while it waits.
// The last two warps of a block are the keepers. They do all that is done once for each channel,
// while the others stream.
#pragma once

#include <cooperative_groups.h>

#include <atomic>

#include "peers.cuh"
#include "reduce.cuh"

namespace trainops::batchnorm::cluster {

constexpr int kLanes = 8, kColumns = 64, kMostBlocks = 8;
constexpr int kThreads = 512, kWorkers = kThreads - kColumns;
constexpr int kSlotBytes = kWorkers * 16, kMostSlots = 20;
constexpr int kMostPercent = 73;  // of the multiprocessors: 96 of 132

struct Tiles {
  int rows, channels;
  int shift;   // a tile is 1 << shift vectors wide
  int blocks;  // of a cluster
  int steps;   // of the longest path

  __host__ __device__ int tile_channels() const { return kLanes << shift; }
  int count() const { return int(divide_up(channels, tile_channels())); }
};

enum class Pass { kForward, kBackward };
// It has no steps if the two kernels of tiling.cuh are faster.
Tiles plan(const Problem& problem, Pass pass);

// One thread's share: a worker's path, or a keeper's channel.
struct Place {
  int part, column, first_row, stride, length, channel;

  __device__ explicit Place(const Tiles& t) {
    const int tile = blockIdx.x / t.blocks, down = kWorkers >> t.shift;
    const int keeper = threadIdx.x - kWorkers, first_channel = tile * t.tile_channels();
    part = blockIdx.x - tile * t.blocks;
    column = first_channel + (threadIdx.x & ((1 << t.shift) - 1)) * kLanes;
    first_row = part * down + (threadIdx.x >> t.shift);
    stride = t.blocks * down;
    const bool works = keeper < 0 && column < t.channels && first_row < t.rows;
    length = works ? (t.rows - 1 - first_row) / stride + 1 : 0;
    const bool keeps = keeper >= 0 && keeper < t.tile_channels();
    channel = keeps && first_channel + keeper < t.channels ? first_channel + keeper : -1;
  }

  __device__ static bool is_worker() { return threadIdx.x < kWorkers; }
  // Of the worker's first lane, or of the keeper, within the tile.
  __device__ static int within(const Tiles& t) {
    return is_worker() ? (threadIdx.x & ((1 << t.shift) - 1)) * kLanes : threadIdx.x - kWorkers;
  }
};

// A worker's vectors in one tensor.
template <typename T>
struct Path {
  uint4* first;
  int64_t stride;

  __device__ Path(const void* tensor, const Place& place, int64_t pitch)
      : first(reinterpret_cast<uint4*>(static_cast<T*>(const_cast<void*>(tensor)) +
                                       place.first_row * pitch + place.column)),
        stride(place.stride * pitch / kLanes) {}

  __device__ uint4* at(int step) const { return first + step * stride; }
  __device__ Fetched<T, kLanes> fetch(int step) const { return {__ldg(at(step))}; }
  __device__ void put(int step, const Vector<T, kLanes>& values) const {
    store(reinterpret_cast<T*>(at(step)), values);
  }
};

// Where a worker keeps what it has read of the `tensor`th.
struct Held {
  uint4* first;

  __device__ Held(const Tiles& t, int tensor) {
    extern __shared__ uint4 slots[];
    first = slots + tensor * t.steps * kWorkers + threadIdx.x;
  }

  __device__ uint4& operator[](int step) const { return first[step * kWorkers]; }
};

// Calls use(step, fetch(step)) for each, with kBatch fetches in flight. `prepare` runs once in
// every thread, while the first are on their way.
template <int kBatch, typename Fetch, typename Prepare, typename Use>
__device__ void walk(int length, Fetch fetch, Prepare prepare, Use use) {
  decltype(fetch(0)) values[kBatch] = {};
  const auto fetch_batch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < length) values[i] = fetch(first + i);
    }
  };
  fetch_batch(0);
  prepare(values[0]);
  for (int first = 0; first < length;) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < length) use(first + i, values[i]);
    }
    fetch_batch(first += kBatch);
  }
}

// Sums each lane over the four threads of a warp that are 8 apart, and so on the same channels.
// Each is left with two of the lanes, from `first_lane()` on.
__device__ inline int first_lane() { return threadIdx.x / 8 % 4 * 2; }
__device__ inline float2 sum_of_four(const float (&lanes)[kLanes]) {
  const bool is_high = threadIdx.x & 16, is_odd = threadIdx.x & 8;
  const auto swap = [](bool takes_second, float first, float second, int gap) {
    return (takes_second ? second : first) + __shfl_xor_sync(~0u, takes_second ? first : second, gap);
  };
  float half[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) half[i] = swap(is_high, lanes[i], lanes[i + 4], 16);
  return {swap(is_odd, half[0], half[2], 8), swap(is_odd, half[1], half[3], 8)};
}

// Workers and keepers run different code, so they meet at numbered barriers.
__device__ inline void meet_in_block() { asm volatile("barrier.sync 1, 512;" ::: "memory"); }
__device__ inline void await_keepers() { asm volatile("barrier.sync 2, 512;" ::: "memory"); }
__device__ inline void release_workers() { asm volatile("barrier.arrive 2, 512;" ::: "memory"); }
static_assert(kThreads == 512);

// Adds up two sums for each channel, over the cluster and in a fixed order.
class Meeting {
 public:
  // No block may be written to before it has started.
  __device__ static void announce(const Tiles& t) {
#if __CUDA_ARCH__ >= 900
    if (t.blocks > 1) asm volatile("barrier.cluster.arrive.relaxed;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  // From a worker, for the lanes that `sum_of_four` left it.
  __device__ void offer(double2 first, double2 second) {
    double2* cell = &cells_[threadIdx.x / 32][threadIdx.x % 8 * kLanes + first_lane()];
    cell[0] = first, cell[1] = second;
  }

  // Every thread comes here. Each keeper gets its channel's sums.
  __device__ double2 total(const Tiles& t, const Place& place) {
    const int column = threadIdx.x - kWorkers;
    double2 sum{};
    __syncwarp();
    meet_in_block();
    if (column >= 0) {
#pragma unroll
      for (auto& warp : cells_) sum = {sum.x + warp[column].x, sum.y + warp[column].y};
      if (t.shift < 2) {  // the columns hold a tile's channels several times over
        sum = {sum.x + __shfl_xor_sync(~0u, sum.x, 16), sum.y + __shfl_xor_sync(~0u, sum.y, 16)};
      }
    }
    if (t.blocks == 1) {
      if (column >= 0) parts_[0][column] = sum;
      meet_in_block();
    } else {
#if __CUDA_ARCH__ >= 900
      asm volatile("barrier.cluster.wait;" ::: "memory");
      if (column >= 0) {
        for (int block = 0; block < t.blocks; ++block) {
          *cooperative_groups::this_cluster().map_shared_rank(&parts_[place.part][column], block) = sum;
        }
        asm volatile("barrier.cluster.arrive.release;" ::: "memory");
      } else {
        asm volatile("barrier.cluster.arrive.relaxed;");
      }
      asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
    }
    sum = {};
    if (place.channel < 0) return sum;
    for (int block = 0; block < t.blocks; ++block) {
      for (int at = column; at < kColumns; at += t.shift < 3 ? 32 : 64) {
        sum = {sum.x + parts_[block][at].x, sum.y + parts_[block][at].y};
      }
    }
    return sum;
  }

 private:
  ByChannel<double2, kColumns> cells_[kWorkers / 32];
  double2 parts_[kMostBlocks][kColumns];
};

// The kernel may start while the one before it ends. `Meeting::announce` waits for that.
template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, const Problem& problem, const Tiles& t, int tensors_held,
            const Arguments&... arguments) {
  const int bytes = tensors_held * t.steps * kSlotBytes;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSlots * kSlotBytes);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {unsigned(t.blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(t.count() * t.blocks), dim3(kThreads), size_t(bytes),
                                  problem.stream, attributes, 1u + (t.blocks > 1)};
  cudaLaunchKernelEx(&config, kernel, t, arguments...);
}

// Calls launch(T{}, Constant<family>).
template <typename Launch>
void dispatch(Dtype dtype, const Activation& activation, Launch launch) {
  const auto with_type = [&](auto family) {
    dtype == Dtype::kHalf ? launch(__half{}, family) : launch(__nv_bfloat16{}, family);
  };
  family_of(activation) == Family::kCurved ? with_type(Constant<Family::kCurved>{})
                                           : with_type(Constant<Family::kLinear>{});
}

}  // namespace trainops::batchnorm::cluster
