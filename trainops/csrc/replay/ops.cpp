// What recording a graph needs, and Python cannot reach.
#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "digests.h"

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

at::Tensor digests(at::TensorList tensors) {
  TORCH_CHECK(!tensors.empty() && tensors[0].is_cuda(), "digests needs tensors on a GPU");
  const c10::cuda::CUDAGuard guard(tensors[0].device());
  std::vector<at::Tensor> dense;
  std::vector<Span> spans;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.device() == tensors[0].device(), "digests needs tensors on one GPU");
    dense.push_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    spans.push_back({dense.back().const_data_ptr(), static_cast<int64_t>(tensor.nbytes())});
  }
  const int64_t count = spans.size();
  const at::Tensor found = at::zeros({count}, tensors[0].options().dtype(at::kLong));
  add_digests(spans.data(), count, found.data_ptr<int64_t>(), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return found;
}

}  // namespace

TORCH_LIBRARY(_trainops_replay, m) {
  m.def("create_stream", &create_stream);
  m.def("clear_error", &clear_error);
  m.def("digests", &digests);
}

}  // namespace trainops::replay
