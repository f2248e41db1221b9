#include "tensors.h"

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <mutex>

namespace trainops::batchnorm {
namespace {

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf: return Dtype::kHalf;
    case at::kBFloat16: return Dtype::kBFloat16;
    case at::kFloat: return Dtype::kFloat;
    case at::kDouble: return Dtype::kDouble;
    default:
      TORCH_CHECK_TYPE(false, "SyncBN takes float16, bfloat16, float32 or float64, not ",
                       tensor.scalar_type(), ". Convert the tensor with .float().");
  }
}

void* pointer(const Tensor& tensor) { return tensor.defined() ? tensor.data_ptr() : nullptr; }
double* doubles(const Tensor& row) { return row.defined() ? row.data_ptr<double>() : nullptr; }
int64_t row_length(const Tensor& x) { return 1 + 2 * x.size(1); }

void check_device(const Tensor& tensor, const Tensor& x, const char* name) {
  TORCH_CHECK_VALUE(tensor.device() == x.device(), "SyncBN's ", name, " is on ", tensor.device(),
                    " but its input is on ", x.device(), ". Move both to one device.");
}

PerChannel per_channel(const Tensor& values, const Tensor& x, const char* name) {
  if (!values.defined()) return {};
  check_device(values, x, name);
  TORCH_CHECK_VALUE(values.numel() == x.size(1) && values.is_contiguous(), "SyncBN's ", name,
                    " must be contiguous, with one value for each of the input's ", x.size(1),
                    " channels. It has shape ", values.sizes(), " and strides ", values.strides());
  return {values.data_ptr(), dtype_of(values)};
}

Layer layer_of(const Settings& settings, const Tensor& x) {
  return {per_channel(settings.weight, x, "weight"), per_channel(settings.bias, x, "bias"),
          settings.eps, settings.activation};
}

// These skip the dispatcher, which would take longer than the allocation.
Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const Tensor& x) {
  return at::detail::empty_cuda(sizes, dtype, x.device(), std::nullopt);
}

Tensor allocate_like(const Tensor& x) {
  if (!x.defined()) return {};
  return at::detail::empty_strided_cuda(x.sizes(), x.strides(), x.scalar_type(), x.device());
}

// `other` with the dtype and strides of the dense x.
Tensor matching(const Tensor& other, const Tensor& x, const char* name) {
  if (!other.defined()) return other;
  check_device(other, x, name);
  bool same = other.scalar_type() == x.scalar_type() && other.sizes() == x.sizes();
  for (int64_t d = 0; same && d < x.dim(); ++d) {
    same = x.size(d) == 1 || other.stride(d) == x.stride(d);
  }
  return same ? other : allocate_like(x).copy_(other);
}

template <typename... Others>
Problem problem_of(const Tensor& x, const Others&... others) {
  TORCH_CHECK_VALUE(x.is_cuda() && x.dim() >= 2 && x.size(1) > 0,
                    "the kernels take a CUDA tensor of shape (batch, channels, ...)");
  const int64_t channels = x.size(1);
  const int64_t inner = x.numel() == 0 ? 1 : channels == 1 ? x.numel() : x.stride(1);
  const auto aligned = [](const Tensor& t) { return uintptr_t(pointer(t)) % 16 == 0; };
  int multiprocessors;
  C10_CUDA_CHECK(
      cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, x.get_device()));
  return {x.numel() / (channels * inner),       channels,        inner, dtype_of(x),
          (aligned(x) && ... && aligned(others)), multiprocessors, c10::cuda::getCurrentCUDAStream()};
}

// Kernels on one stream run in turn and leave the tickets at zero, so they can share them.
int* tickets_of_stream(c10::DeviceIndex device, cudaStream_t stream) {
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, cudaStream_t>, int*> all;
  const std::lock_guard<std::mutex> lock(mutex);
  int*& tickets = all[{device, stream}];
  if (!tickets) {
    // Not from torch's allocator, which may be filling a CUDA graph's private pool.
    C10_CUDA_CHECK(cudaMalloc(&tickets, kTickets * sizeof(int)));
    C10_CUDA_CHECK(cudaMemsetAsync(tickets, 0, kTickets * sizeof(int), stream));
  }
  return tickets;
}

class Scratch {
 public:
  Scratch(const Problem& problem, const Tensor& x) {
    const size_t bytes = partial_bytes(problem);
    if (bytes == 0) return;
    // A graph may be replayed on any stream, beside anything, so it brings its own tickets.
    const bool capturing =
        c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
    const size_t ticket_bytes = capturing ? kTickets * sizeof(int) : 0;
    memory_ = allocate({int64_t(ticket_bytes + bytes)}, at::kByte, x);
    auto* start = static_cast<char*>(memory_.data_ptr());
    if (capturing) C10_CUDA_CHECK(cudaMemsetAsync(start, 0, ticket_bytes, problem.stream));
    workspace = {start + ticket_bytes, capturing ? reinterpret_cast<int*>(start)
                                                 : tickets_of_stream(x.get_device(), problem.stream)};
  }

  Workspace workspace{};

 private:
  Tensor memory_;
};

}  // namespace

Tensor dense(const Tensor& x) { return x.is_non_overlapping_and_dense() ? x : x.clone(); }

Tensor collect_moments(const Tensor& input, const Exchange* exchange) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input);
  const Problem problem = problem_of(x);
  Tensor rows = allocate({exchange ? exchange->size : 1, row_length(x)}, at::kDouble, x);
  collect_moments(problem, x.data_ptr(), Scratch(problem, x).workspace,
                  doubles(rows) + (exchange ? exchange->rank : 0) * row_length(x));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return rows;
}

std::tuple<Tensor, Tensor> transform(const Tensor& input, const Tensor& any_residual,
                                     const Tensor& all_rows, const Settings& settings,
                                     const Buffers& buffers) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input), residual = matching(any_residual, x, "residual");
  const Problem problem = problem_of(x, residual);
  Tensor rows = all_rows;
  if (rows.defined() && rows.size(0) > kMostRanksMergedInline) {
    rows = allocate({1, row_length(x)}, at::kDouble, x);
    merge_moments(doubles(all_rows), all_rows.size(0), x.size(1), doubles(rows), problem.stream);
  }

  Running running{per_channel(buffers.mean, x, "running_mean"),
                  per_channel(buffers.var, x, "running_var"), buffers.momentum.value_or(0)};
  Tensor batches_before;
  if (buffers.batches.defined()) {
    check_device(buffers.batches, x, "num_batches_tracked");
    running.batches = buffers.batches.data_ptr<int64_t>();
    if (!buffers.momentum) {
      // One block increments the counter while others still need its old value.
      batches_before = buffers.batches.clone();
      running.batches_before = batches_before.data_ptr<int64_t>();
    }
  }
  Tensor y = allocate_like(x), moments = allocate({row_length(x)}, at::kDouble, x);
  transform(problem, layer_of(settings, x),
            {x.data_ptr(), pointer(residual), doubles(rows), rows.defined() ? int(rows.size(0)) : 0,
             running, y.data_ptr(), doubles(moments)});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(y), std::move(moments)};
}

GradientSums collect_gradient_sums(const Tensor& any_dy, const Tensor& input,
                                   const Tensor& any_gate, const Tensor& moments,
                                   const Settings& settings) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input);
  const Tensor dy = matching(any_dy, x, "gradient"), gate = matching(any_gate, x, "residual");
  const Problem problem = problem_of(x, dy, gate);
  const Layer layer = layer_of(settings, x);
  GradientSums result{allocate({row_length(x)}, at::kDouble, x), allocate_like(settings.weight),
                      allocate_like(settings.bias), allocate_like(gate)};
  collect_gradient_sums(problem, layer,
                        {dy.data_ptr(), x.data_ptr(), doubles(moments), pointer(gate),
                         pointer(result.dresidual), doubles(result.sums),
                         {pointer(result.dweight), layer.weight.dtype},
                         {pointer(result.dbias), layer.bias.dtype}},
                        Scratch(problem, x).workspace);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

Tensor input_gradient(const Tensor& any_dy, const Tensor& input, const Tensor& moments,
                      const Tensor& sums, const Settings& settings) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input), dy = matching(any_dy, x, "gradient");
  Tensor dx = allocate_like(x);
  input_gradient(problem_of(x, dy), layer_of(settings, x),
                 {dy.data_ptr(), x.data_ptr(), doubles(moments), doubles(sums), dx.data_ptr()});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return dx;
}

std::tuple<Tensor, Tensor> forward_pass(const Tensor& input, const Tensor& residual,
                                        const Settings& settings, const Buffers& buffers,
                                        bool batch_statistics, Exchange* exchange) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input);
  Tensor rows;
  if (batch_statistics) {
    rows = collect_moments(x, exchange);
    if (exchange) {
      exchange->all_gather(doubles(rows), row_length(x), c10::cuda::getCurrentCUDAStream());
    }
  }
  return transform(x, residual, rows, settings, buffers);
}

Gradients backward_pass(const Tensor& any_dy, const Tensor& input, const Tensor& gate,
                        const Tensor& moments, const Settings& settings, bool batch_statistics,
                        bool needs_dx, Exchange* exchange) {
  const c10::cuda::CUDAGuard guard(input.device());
  const Tensor x = dense(input), dy = matching(any_dy, x, "gradient");
  const GradientSums local = collect_gradient_sums(dy, x, gate, moments, settings);
  // Even without `needs_dx`, since another rank may need it.
  if (batch_statistics && exchange) {
    exchange->all_reduce(doubles(local.sums), row_length(x), c10::cuda::getCurrentCUDAStream());
  }
  Tensor dx;
  if (needs_dx) {
    const Tensor sums = batch_statistics ? local.sums : Tensor();
    // dresidual has been through the activation already.
    dx = gate.defined() ? input_gradient(local.dresidual, x, moments, sums,
                                         {settings.weight, {}, settings.eps, {false, 1}})
                        : input_gradient(dy, x, moments, sums, settings);
  }
  return {dx, local.dweight, local.dbias, local.dresidual};
}

}  // namespace trainops::batchnorm
