// What capturing a step needs, and Python cannot reach.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "../node.h"

namespace trainops::capture {
namespace {

// A parameter's AccumulateGrad node runs on the stream that was current when it was made, and DDP
// keeps those nodes for good. On the default stream they would end any capture.
void accumulate_on_current_stream(at::TensorList leaves) {
  for (const at::Tensor& leaf : leaves) {
    if (const auto node = torch::autograd::impl::try_get_grad_accumulator(leaf)) {
      node->clear_input_metadata();
      node->add_input_metadata(leaf);
    }
  }
}

// torch hands out 32 streams in turn, and ties cuBLAS's workspace to the stream. Graphs that came
// to share one could free each other's.
int64_t create_stream(int64_t device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t stream;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return reinterpret_cast<int64_t>(stream);
}

// Forgets the error of a failed capture, which the next launch would report as its own.
void clear_error() { (void)cudaGetLastError(); }

}  // namespace

TORCH_LIBRARY(_trainops_capture, m) {
  m.def("accumulate_on_current_stream", &accumulate_on_current_stream);
  m.def("create_stream", &create_stream);
  m.def("clear_error", &clear_error);
}

}  // namespace trainops::capture
