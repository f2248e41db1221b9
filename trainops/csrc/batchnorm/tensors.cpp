#include "tensors.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/native/Pool.h>
#include <c10/cuda/CUDAException.h>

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

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

Workspace* with_zero_tickets(void* memory, cudaStream_t stream) {
  C10_CUDA_CHECK(cudaMemsetAsync(memory, 0, sizeof(Workspace::tickets), stream));
  return static_cast<Workspace*>(memory);
}

}  // namespace

Stages::Stages(const Tensor& x, const Pool& pool, const Winners& winners)
    : guard_(x.device()),
      stream_(c10::cuda::getCurrentCUDAStream(x.get_device())),
      capturing_(is_capturing(stream_)),
      pool_(pool),
      pool_format_(pool.size ? x.suggest_memory_format() : at::MemoryFormat::Preserve),
      x_(pool.size ? x.contiguous(pool_format_) : x.is_non_overlapping_and_dense() ? x : x.clone()) {
  TORCH_CHECK_VALUE(x.dim() >= 2 && x.size(1) > 0, "SyncBN needs a shape (batch, channels, ...)");
  if (winners.values.defined()) {  // a saved-tensor hook may have changed their layout
    winners_ = {winners.values.contiguous(pool_format_), winners.places.contiguous(pool_format_)};
  }
  C10_CUDA_CHECK(
      cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, x.get_device()));
}

Problem Stages::problem_of(const Tensor& dense, std::initializer_list<const void*> others) const {
  uintptr_t addresses = uintptr_t(dense.data_ptr());
  for (const void* other : others) addresses |= uintptr_t(other);
  const int64_t size = dense.numel(), channels = dense.size(1);
  const int64_t inner = size == 0 ? 1 : channels == 1 ? size : dense.stride(1);
  return {size / (channels * inner), channels,         inner,  dtype_of(dense),
          addresses % 16 == 0,       multiprocessors_, stream_};
}

// A kernel that follows a pool's windows can take vectors only across channels.
Problem Stages::windowed(Problem problem) const {
  if (pool_.size && windows().pixel == 1) problem.aligned = false;
  return problem;
}

Windows Stages::windows() const {
  const auto count = [&](int64_t side) {
    return int(at::native::pooling_output_shape<int64_t>(side, pool_.size, pool_.padding, 2, 1,
                                                         pool_.ceil_mode));
  };
  const int height = x_.size(2), width = x_.size(3);
  const int pixel = pool_format_ == at::MemoryFormat::ChannelsLast ? x_.size(1) : 1;
  return {int(pool_.size), int(pool_.padding), height, width, pixel, count(height), count(width)};
}

void Stages::find_winners(const Tensor& weight) {
  const Windows w = windows();
  const int64_t sizes[] = {x_.size(0), x_.size(1), w.rows, w.columns};
  winners_ = {at::detail::empty_cuda(sizes, x_.scalar_type(), x_.device(), pool_format_),
              at::detail::empty_cuda(sizes, at::kByte, x_.device(), pool_format_)};
  batchnorm::find_winners(windowed(problem_of(x_)), w,
                          {x_.data_ptr(), per_channel(weight, x_, "weight"),
                           winners_.values.data_ptr(), winners_.places.data_ptr<uint8_t>()});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

Workspace* Stages::workspace() {
  // A graph may be replayed on any stream, beside anything, so it brings its own.
  if (capturing_) {
    captured_workspace_ = allocate({sizeof(Workspace)}, at::kByte, x_);
    return with_zero_tickets(captured_workspace_.data_ptr(), stream_);
  }
  // Kernels on one stream run in turn and leave the tickets at zero, so they can share one.
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, cudaStream_t>, Workspace*> workspaces;
  const std::lock_guard<std::mutex> lock(mutex);
  Workspace*& shared = workspaces[{x_.get_device(), stream_}];
  if (!shared) {
    void* memory;  // not from torch's allocator, which may be filling a graph's private pool
    C10_CUDA_CHECK(cudaMalloc(&memory, sizeof(Workspace)));
    shared = with_zero_tickets(memory, stream_);
  }
  return shared;
}

Tensor Stages::collect_moments(int rank, int ranks) {
  Tensor rows = allocate({ranks, row_length(x_)}, at::kDouble, x_);
  batchnorm::collect_moments(problem_of(x_), x_.data_ptr(), workspace(),
                             doubles(rows) + rank * row_length(x_));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return rows;
}

std::tuple<Tensor, Tensor> Stages::transform(const Tensor& any_residual, Tensor rows,
                                             const Settings& settings, const Buffers& buffers,
                                             int* receipt) {
  const Tensor residual = matching(any_residual, x_, "residual");
  if (rows.defined() && rows.size(0) > kMostRanksMergedInline) {
    Tensor merged = allocate({1, row_length(x_)}, at::kDouble, x_);
    merge_moments(doubles(rows), rows.size(0), x_.size(1), doubles(merged), stream_);
    rows = merged;
  }
  Running running{per_channel(buffers.mean, x_, "running_mean"),
                  per_channel(buffers.var, x_, "running_var"), buffers.momentum.value_or(0)};
  Tensor batches_before;
  if (buffers.batches.defined()) {
    check_device(buffers.batches, x_, "num_batches_tracked");
    running.batches = buffers.batches.data_ptr<int64_t>();
    if (!buffers.momentum) {
      // One block increments the counter while others still need its old value.
      batches_before = buffers.batches.clone();
      running.batches_before = batches_before.data_ptr<int64_t>();
    }
  }
  Tensor y = allocate_like(source()), moments = allocate({row_length(x_)}, at::kDouble, x_);
  batchnorm::transform(
      problem_of(source(), {pointer(residual)}), layer_of(settings, x_),
      {source().data_ptr(), pointer(residual), doubles(rows),
       rows.defined() ? int(rows.size(0)) : 0, running, y.data_ptr(), doubles(moments), receipt});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(y), std::move(moments)};
}

GradientSums Stages::collect_gradient_sums(const Tensor& any_dy, const Tensor& any_shortcut_dy,
                                           const Tensor& any_gate, const Tensor& moments,
                                           const Settings& settings) {
  const Tensor dy = matching(any_dy, source(), "gradient");
  const Tensor gate = matching(any_gate, x_, "residual");
  const Tensor shortcut_dy = matching(any_shortcut_dy, x_, "gradient");
  const Layer layer = layer_of(settings, x_);
  Tensor sums = allocate({row_length(x_)}, at::kDouble, x_);
  Tensor dweight = allocate_like(settings.weight), dbias = allocate_like(settings.bias);
  Tensor dresidual = gate.defined() ? allocate_like(x_) : Tensor();
  batchnorm::collect_gradient_sums(
      problem_of(source(), {pointer(dy), pointer(shortcut_dy), pointer(gate)}), layer,
      {dy.data_ptr(), source().data_ptr(), doubles(moments), pointer(gate), pointer(dresidual),
       pointer(shortcut_dy), x_.numel() / x_.size(1), doubles(sums),
       {pointer(dweight), layer.weight.dtype}, {pointer(dbias), layer.bias.dtype}},
      workspace());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(sums), std::move(dweight), std::move(dbias), std::move(dresidual)};
}

Tensor Stages::input_gradient(const Tensor& any_dy, const Tensor& moments, const Tensor& sums,
                              const Settings& settings, int* receipt) {
  const Tensor dy = matching(any_dy, source(), "gradient");
  const auto* places = static_cast<const uint8_t*>(pointer(winners_.places));
  Tensor dx = allocate_like(x_);
  batchnorm::input_gradient(windowed(problem_of(x_, {pointer(dy), places})), layer_of(settings, x_),
                            {dy.data_ptr(), x_.data_ptr(), doubles(moments), doubles(sums),
                             dx.data_ptr(), receipt, places, places ? windows() : Windows{}});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return dx;
}

// Like torch's, a captured collective is not watched.
int* Stages::blank_receipt(Exchange* exchange) const {
  return exchange && !capturing_ ? exchange->blank_receipt() : nullptr;
}

std::tuple<Tensor, Tensor> Stages::forward(const Tensor& residual, const Settings& settings,
                                           const Buffers& buffers, bool batch_statistics,
                                           Exchange* exchange) {
  if (pool_.size) find_winners(settings.weight);
  if (!batch_statistics) return transform(residual, {}, settings, buffers);
  Tensor rows = exchange ? collect_moments(exchange->rank, exchange->size) : collect_moments();
  if (exchange) exchange->all_gather(doubles(rows), row_length(x_), stream_);
  int* receipt = blank_receipt(exchange);
  auto result = transform(residual, std::move(rows), settings, buffers, receipt);
  if (receipt) exchange->await(receipt);
  return result;
}

Gradients Stages::backward(const Tensor& any_dy, const Tensor& shortcut_dy, const Tensor& gate,
                           const Tensor& moments, const Settings& settings, bool batch_statistics,
                           bool needs_dx, Exchange* exchange) {
  const Tensor dy = matching(any_dy, source(), "gradient");
  auto [sums, dweight, dbias, dresidual] =
      collect_gradient_sums(dy, shortcut_dy, gate, moments, settings);
  if (!batch_statistics) sums.reset();
  // Even without `needs_dx`, since another rank may need it.
  if (exchange) exchange->all_reduce(doubles(sums), row_length(x_), stream_);
  int* receipt = blank_receipt(exchange);
  Tensor dx;
  if (!needs_dx) {
    if (receipt) C10_CUDA_CHECK(cudaMemsetAsync(receipt, 1, sizeof(int), stream_));
  } else if (gate.defined()) {  // dresidual has been through the activation already
    const Settings linear{settings.weight, {}, settings.eps, {false, 1}};
    dx = input_gradient(dresidual, moments, sums, linear, receipt);
  } else {
    dx = input_gradient(dy, moments, sums, settings, receipt);
  }
  if (receipt) exchange->await(receipt);
  return {std::move(dx), std::move(dweight), std::move(dbias), std::move(dresidual)};
}

}  // namespace trainops::batchnorm
