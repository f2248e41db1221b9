// What recording a graph needs, and Python cannot reach.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

namespace trainops::replay {
namespace {

// torch hands out 32 streams in turn, and ties cuBLAS's workspace to the stream. Graphs that came
// to share one could free each other's.
int64_t create_stream(int64_t device, int64_t priority) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t stream;
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
  return reinterpret_cast<int64_t>(stream);
}

// Forgets the error of a failed capture, which the next launch would report as its own.
void clear_error() { (void)cudaGetLastError(); }

}  // namespace

TORCH_LIBRARY(_trainops_replay, m) {
  m.def("create_stream", &create_stream);
  m.def("clear_error", &clear_error);
}

}  // namespace trainops::replay
