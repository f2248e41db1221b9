// Sums over, and factors for, each plane of a channels-last image, as launches on raw pointers.
// Images are (batch, pixels, channels), and what belongs to a plane is (batch, channels).
#pragma once

#include "stages.h"

namespace trainops::batchnorm {

// Each pixel is a whole number of aligned 16-byte vectors.
struct Planes {
  int batch, pixels, channels;
  Dtype dtype;
  cudaStream_t stream;
};

// The means of `image`, or, given `other`, the sums of their products.
void reduce_planes(const Planes& planes, const void* image, const void* other, void* result);

// image * factors, and with `totals` each of those spread evenly over its plane.
void scale_planes(const Planes& planes, const void* image, const void* factors, const void* totals,
                  void* result);

}  // namespace trainops::batchnorm
