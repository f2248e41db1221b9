// A 64-bit digest for each of many tensors. Any change to the bytes, or to their order, alters it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trainops::replay {

struct Span {
  const void* data;
  int64_t bytes;
};

// `digests` holds a zero for each span. A digest does not depend on the span's address.
void add_digests(const Span* spans, int64_t count, int64_t* digests, cudaStream_t stream);

}  // namespace trainops::replay
