// The gradient where nothing is resized, as after a U-Net, so that nothing needs gathering. A block
// notes the terms of its pixels, and then goes through their logits in the order of the memory.
#include "gradient.cuh"
#include "resize.cuh"

namespace trainops::pixels {
namespace {

constexpr int kAtOnce = 4;  // loads in flight

struct Grid {
  Divisor columns, rows, planes;
  int64_t pixels;
};

template <typename T, typename W = Wide<T>>
__global__ void __launch_bounds__(kThreads)
    same_size_kernel(Problem p, Grid grid, Upstream upstream, T* gradient, Strides strides) {
  struct alignas(16) Pointers {
    const T* from;
    T* to;
  };
  __shared__ PixelTerms<W> terms[kThreads];
  __shared__ Pointers pointers[kThreads];
  const Factors<W> f(p, upstream);
  // The last block's spare threads repeat the last pixel, and write nothing.
  const int64_t first_pixel = int64_t{blockIdx.x} * kThreads;
  int64_t picture = min(first_pixel + threadIdx.x, grid.pixels - 1);
  PixelTerms<W> own = f.terms_of(p, picture);
  own.share *= scale_of<W>(upstream);
  terms[threadIdx.x] = own;
  const int x = grid.columns.split(picture), y = grid.rows.split(picture);
  const int z = grid.planes.split(picture);
  const auto offset = [&](const Strides& s) {
    return picture * s.picture + z * s.z + y * s.y + x * s.x;
  };
  pointers[threadIdx.x] = {static_cast<const T*>(p.logits) + offset(p.strides),
                           gradient + offset(strides)};
  __syncthreads();

  const bool classes_first = p.strides.channel < p.strides.x;
  const int pixels = min(grid.pixels - first_pixel, int64_t{kThreads});
  const int slot_step = classes_first ? kThreads / p.classes : 0;
  const int class_step = classes_first ? kThreads % p.classes : 1;
  int slot = classes_first ? threadIdx.x / p.classes : threadIdx.x;
  int c = classes_first ? threadIdx.x % p.classes : 0;
#pragma unroll 1
  for (int done = 0; done < p.classes; done += kAtOnce) {
    int slots[kAtOnce], classes[kAtOnce];
    W logits[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      slots[k] = slot;
      classes[k] = c;
      logits[k] = read_logit(pointers[min(slot, kThreads - 1)].from + c * p.strides.channel);
      slot += slot_step;
      c += class_step;
      if (c >= p.classes) c -= p.classes, ++slot;
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (done + k >= p.classes || slots[k] >= pixels) continue;
      const PixelTerms<W> pixel = terms[slots[k]];
      const bool is_label = classes[k] == pixel.label;
      const W value = f.gradient(pixel, logits[k], f.smoothing(classes[k]), is_label);
      pointers[slots[k]].to[classes[k] * strides.channel] = narrow<T>(value * pixel.share);
    }
  }
}

}  // namespace

void same_size_gradient(const Problem& p, const Upstream& upstream, void* gradient, Strides strides,
                        cudaStream_t stream) {
  const Grid grid{Divisor(p.fine.x), Divisor(p.fine.y), Divisor(p.fine.z),
                  p.pictures * p.fine.z * p.fine.y * p.fine.x};
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    same_size_kernel<T><<<divide_up(grid.pixels, kThreads), kThreads, 0, stream>>>(
        p, grid, upstream, static_cast<T*>(gradient), strides);
  });
}

}  // namespace trainops::pixels
