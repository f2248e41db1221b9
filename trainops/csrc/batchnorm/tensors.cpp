#include "tensors.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Pool.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

namespace trainops::batchnorm {
namespace {

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

Launcher::Launcher(const Tensor& x, int64_t channels)
    : guard_(x.device()),
      stream_(c10::cuda::getCurrentCUDAStream(x.get_device())),
      capturing_(is_capturing(stream_)),
      channels_(channels) {
  TORCH_CHECK_VALUE(channels > 0, "SyncBN needs a shape (batch, channels, ...)");
  C10_CUDA_CHECK(
      cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, x.get_device()));
}

Running Launcher::running_of(const Buffers& buffers, const Tensor& x,
                             Tensor& batches_before) const {
  Running running{per_channel(buffers.mean, x, channels_, "running_mean"),
                  per_channel(buffers.var, x, channels_, "running_var"),
                  buffers.momentum.value_or(0)};
  if (buffers.batches.defined()) {
    check_device(buffers.batches, x, "num_batches_tracked");
    running.batches = buffers.batches.data_ptr<int64_t>();
    if (!buffers.momentum) {
      // One block increments the counter while others still need its old value.
      batches_before = buffers.batches.clone();
      running.batches_before = batches_before.data_ptr<int64_t>();
    }
  }
  return running;
}

Residual Launcher::residual_of(const Addend& addend, const Tensor& values) const {
  if (!addend.moments.defined()) return {pointer(values)};
  return {values.data_ptr(), doubles(addend.moments), layer_of(addend.settings, values, channels_)};
}

Tensor Launcher::share_moments(const Tensor& rows, const Buffers& buffers, Exchange* exchange) {
  Tensor batches_before, moments = allocate({row_length()}, at::kDouble, rows);
  const Running running = running_of(buffers, rows, batches_before);
  collective(rows, exchange, true);
  with_receipt(exchange, [&](int* receipt) {
    merge_moments(doubles(rows), rows.size(0), channels_, running, label_, doubles(moments),
                  receipt, stream_);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return moments;
}

void Launcher::collective(const Tensor& rows, Exchange* exchange, bool gathers) {
  if (!exchange) return;
  if (!hands_over) {
    return gathers ? exchange->all_gather(doubles(rows), row_length(), stream_)
                   : exchange->all_reduce(doubles(rows), row_length(), stream_);
  }
  if (exchange->size == 1) return;
  torch::jit::Stack stack{rows, exchange->handle, channels_, gathers};
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_trainops_passes::hand_over", "");
  op.callBoxed(stack);
}

void Launcher::exchange_alone(const Tensor& rows, int64_t handle, int64_t channels, bool gathers) {
  Launcher launcher(rows, channels);
  Exchange* const exchange = Exchange::from_handle(handle);
  launcher.collective(rows, exchange, gathers);
  launcher.with_receipt(exchange, [&](int* receipt) { launcher.sign(receipt); });
}

void Launcher::sign(int* receipt) const {
  if (receipt) C10_CUDA_CHECK(cudaMemsetAsync(receipt, 1, sizeof(int), stream_));
}

Stages::Stages(const Tensor& x, const Pool& pool, const Winners& winners)
    : Launcher(x, x.dim() >= 2 ? x.size(1) : 0),
      pool_(pool),
      pool_format_(pool.size ? x.suggest_memory_format() : at::MemoryFormat::Preserve),
      x_(pool.size                          ? x.contiguous(pool_format_)
         : x.is_non_overlapping_and_dense() ? x
                                            : x.clone()) {
  if (winners.values.defined()) {  // a saved-tensor hook may have changed their layout
    winners_ = {winners.values.contiguous(pool_format_), winners.places.contiguous(pool_format_)};
  }
}

Stages::Stages(const Tensor& x, const Tensor& mask) : Stages(x) {
  if (!mask.defined()) return;
  check_device(mask, x, "mask");
  // Its dimensions go in the order that those of x have in memory.
  std::vector<int64_t> order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return x_.stride(a) > x_.stride(b); });
  mask_ = mask.unsqueeze(1).permute(order).contiguous();
}

Problem Stages::problem_of(const Tensor& dense, std::initializer_list<const void*> others) const {
  uintptr_t addresses = uintptr_t(dense.data_ptr());
  for (const void* other : others) addresses |= uintptr_t(other);
  const int64_t size = dense.numel(), channels = dense.size(1);
  const int64_t inner = size == 0 ? 1 : channels == 1 ? size : dense.stride(1);
  return {size / (channels * inner),
          channels,
          inner,
          dtype_of(dense),
          addresses % 16 == 0,
          multiprocessors_,
          stream_,
          mask_.defined() ? mask_.const_data_ptr<bool>() : nullptr};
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
                          {x_.data_ptr(), per_channel(weight, x_, channels_, "weight"),
                           winners_.values.data_ptr(), winners_.places.data_ptr<uint8_t>()});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// Kernels on one stream run in turn and leave the tickets at zero, so they can share them.
Workspace Stages::workspace() {
  constexpr int64_t kTicketBytes = kTickets * sizeof(unsigned), kBytes = kPartials * kPartialBytes;
  struct OfStream {
    unsigned *eager, *captured;
    unsigned long long capture;
  };
  // Never freed, and not from torch's allocator, which may be filling a graph's private pool.
  const auto with_zero_tickets = [&](int64_t bytes, cudaStream_t stream) {
    const c10::cuda::CUDAStreamCaptureModeGuard allows_it(cudaStreamCaptureModeRelaxed);
    void* memory;
    C10_CUDA_CHECK(cudaMalloc(&memory, bytes));
    C10_CUDA_CHECK(cudaMemsetAsync(memory, 0, kTicketBytes, stream));
    if (stream != stream_) C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    return static_cast<unsigned*>(memory);
  };
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, cudaStream_t>, OfStream> streams;
  const std::lock_guard<std::mutex> lock(mutex);
  OfStream& own = streams[{x_.get_device(), stream_}];
  // So do the graphs that we record on one stream.
  if (!capturing_ || hands_over) {
    if (!own.eager) {
      own.eager =
          with_zero_tickets(kTicketBytes + kBytes, capturing_ ? cudaStreamPerThread : stream_);
    }
    return {own.eager, own.eager + kTickets};
  }
  // The user's graph may be replayed on any stream, beside anything, so it brings its own.
  cudaStreamCaptureStatus status;
  unsigned long long capture;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream_, &status, &capture));
  if (!own.captured || own.capture != capture)
    own = {own.eager, with_zero_tickets(kTicketBytes, stream_), capture};
  captured_partials_ = allocate({kBytes}, at::kByte, x_);
  return {own.captured, captured_partials_.data_ptr()};
}

Tensor Stages::collect_moments(const Activation& activation, const Exchange* exchange) {
  Tensor rows = allocate_rows(exchange, x_);
  batchnorm::collect_moments(problem_of(x_), activation, x_.data_ptr(), workspace(), label_.tag,
                             own_row(rows, exchange));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return rows;
}

std::tuple<Tensor, Tensor> Stages::transform(const Addend& addend, Tensor rows,
                                             const Settings& settings, const Buffers& buffers,
                                             int* receipt) {
  if (pool_.size) find_winners(settings.weight);
  const Tensor residual = matching(addend.values, x_, "residual");
  int ranks = rows.defined() ? rows.numel() / row_length() : 0;
  if (ranks > kMostRanksMergedInline) rows = share_moments(rows, {}, nullptr), ranks = 1;
  Tensor batches_before;
  const Running running = running_of(buffers, x_, batches_before);
  Tensor y = allocate_like(source()), moments = allocate({row_length()}, at::kDouble, x_);
  batchnorm::transform(problem_of(source(), {pointer(residual)}), layer_of(settings, x_, channels_),
                       {source().data_ptr(), residual_of(addend, residual), doubles(rows), ranks,
                        running, y.data_ptr(), doubles(moments), receipt, label_});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(y), std::move(moments)};
}

// The gradient as it is, if it differs from x at most by gaps between outer rows, and else a copy.
std::pair<Tensor, Gaps> Stages::readable(const Tensor& dy) const {
  const auto dense = [&] { return std::pair(matching(dy, source(), "gradient"), Gaps{}); };
  if (pool_.size || dy.sizes() != x_.sizes() || dy.scalar_type() != x_.scalar_type() ||
      dy.device() != x_.device() || channels_ == 1 || !x_.numel() || x_.numel() > INT32_MAX) {
    return dense();
  }
  const int64_t row = channels_ * x_.stride(1);
  int64_t pitch = 0;
  for (int64_t d = 0; d < x_.dim(); ++d) {
    if (x_.size(d) == 1) continue;
    const int64_t rows = x_.stride(d) / row;  // 0 for a dimension inside a row
    if (rows && !pitch) pitch = dy.stride(d) / rows;
    if (dy.stride(d) != (rows ? rows * pitch : x_.stride(d))) return dense();
    if (rows && pitch <= row) return dense();
  }
  // Without vectors the kernels would lose more than the copy costs.
  const int64_t gap = pitch - row;
  const bool is_aligned = (uintptr_t(dy.data_ptr()) | gap * dy.itemsize()) % 16 == 0;
  return gap > 0 && gap <= INT32_MAX && is_aligned ? std::pair(dy, Gaps(row, gap)) : dense();
}

Collected Stages::collect_gradient_sums(const Tensor& any_dy, const Tensor& any_shortcut_dy,
                                        const Tensor& any_gate, const Tensor& moments,
                                        const Settings& settings) {
  const auto [dy, gaps] = readable(any_dy);
  const Tensor gate = matching(any_gate, x_, "residual");
  const Tensor shortcut_dy = matching(any_shortcut_dy, x_, "gradient");
  const Layer layer = layer_of(settings, x_, channels_);
  Collected c{allocate({row_length()}, at::kDouble, x_), allocate_like(settings.weight),
              allocate_like(settings.bias), allocate_like(settings.slopes),
              gate.defined() ? allocate_like(x_) : Tensor(), gate.defined() ? Tensor() : dy};
  batchnorm::collect_gradient_sums(
      problem_of(source(), {pointer(dy), pointer(shortcut_dy), pointer(gate)}), layer,
      {dy.data_ptr(),
       gaps,
       source().data_ptr(),
       doubles(moments),
       pointer(gate),
       pointer(c.g),
       pointer(shortcut_dy),
       x_.numel() / channels_,
       doubles(c.sums),
       {pointer(c.dweight), layer.weight.dtype},
       {pointer(c.dbias), layer.bias.dtype},
       {pointer(c.dslopes), layer.slopes.dtype}},
      workspace());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return c;
}

Tensor Stages::input_gradient(const Tensor& any_dy, const Tensor& moments, const Tensor& sums,
                              const Settings& settings, int* receipt) {
  const auto [dy, gaps] = readable(any_dy);
  const auto* places = static_cast<const uint8_t*>(pointer(winners_.places));
  Tensor dx = allocate_like(x_);
  const Problem problem = windowed(problem_of(x_, {pointer(dy), places}));
  const Layer layer = layer_of(settings, x_, channels_);
  const InputGradientData data{dy.data_ptr(), gaps,          x_.data_ptr(), doubles(moments),
                               doubles(sums), dx.data_ptr(), receipt};
  if (places) {
    pooled_input_gradient(problem, layer, data, windows(), places);
  } else {
    batchnorm::input_gradient(problem, layer, data);
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return dx;
}

std::tuple<Tensor, Tensor> Stages::forward(const Addend& addend, const Settings& settings,
                                           const Buffers& buffers, bool batch_statistics,
                                           Exchange* exchange) {
  if (!batch_statistics) return transform(addend, {}, settings, buffers);
  const Tensor rows = collect_moments(settings.activation, exchange);
  collective(rows, exchange, true);
  std::tuple<Tensor, Tensor> result;
  with_receipt(exchange, [&](int* receipt) {
    result = transform(addend, rows, settings, buffers, receipt);
  });
  return result;
}

Tensor Stages::input_gradient(const Collected& collected, const Tensor& moments, const Tensor& sums,
                              const Settings& settings, int* receipt) {
  if (!collected.g.defined()) return input_gradient(collected.dy, moments, sums, settings, receipt);
  return input_gradient(collected.g, moments, sums, {settings.weight, {}, settings.eps}, receipt);
}

}  // namespace trainops::batchnorm
