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

void tell_replay(const Tensor& rows, const Exchange& exchange, Statistic statistic, bool is_inside) {
  torch::jit::Stack stack{rows, exchange.handle, statistic == Statistic::kSums, is_inside};
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_trainops_passes::hand_over", "");
  op.callBoxed(stack);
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

Tensor Launcher::share_moments(const Tensor& own, const Buffers& buffers, Exchange* exchange) {
  Tensor batches_before;
  const Running running = running_of(buffers, own, batches_before);
  const Tensor rows = collective(own, exchange, Statistic::kMoments, running);
  if (!rows.is_same(own)) return rows;  // the mailboxes' kernel has done all
  Tensor moments = allocate({row_length()}, at::kDouble, rows);
  with_receipt(exchange, [&](int* receipt) {
    merge_moments(doubles(rows), rows.size(0), channels_, running, label_, doubles(moments),
                  receipt, stream_);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return moments;
}

Peers Launcher::peers_for(Exchange* exchange, const Tensor& total, Statistic statistic) const {
  if (exchange) exchange->check_alive();
  if (!exchange || !exchange->mailbox) return {};
  if (replay == Replay::kRecording) {
    tell_replay(total, *exchange, statistic, true);  // it takes the mailbox before each replay
  } else {
    exchange->mailbox->take(stream_);
  }
  return exchange->peers();
}

Tensor Launcher::collective(const Tensor& rows, Exchange* exchange, Statistic statistic,
                            const Running& running) {
  if (can_be_inside(exchange)) {
    if (!exchange || !exchange->mailbox) return peers_for(exchange, rows, statistic), rows;
    Tensor total = allocate({row_length()}, at::kDouble, rows);
    exchange_row(peers_for(exchange, total, statistic), statistic, doubles(rows), channels_, running,
                 doubles(total), stream_);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return total;
  }
  if (replay != Replay::kNone) {
    tell_replay(rows, *exchange, statistic, false);
  } else if (statistic == Statistic::kMoments) {
    exchange->all_gather(doubles(rows), row_length(), stream_);
  } else {
    exchange->all_reduce(doubles(rows), row_length(), stream_);
  }
  return rows;
}

Tensor Launcher::share(const Tensor& row, int64_t handle, bool are_sums) {
  Launcher launcher(row, row.numel() / 2);
  Exchange* const exchange = Exchange::from_handle(handle);
  TORCH_CHECK(row.is_contiguous());
  if (are_sums) {
    Collected collected{gathers(exchange) ? row.clone() : row};
    launcher.share_sums(collected, exchange, [&](int* receipt) { launcher.sign(receipt); });
    return collected.sums;
  }
  if (!gathers(exchange)) return launcher.share_moments(row.view({1, -1}), {}, exchange);
  const Tensor rows = launcher.allocate_rows(exchange, row);
  rows[exchange->rank].copy_(row);
  return launcher.share_moments(rows, {}, exchange);
}

void Launcher::exchange_alone(const Tensor& rows, int64_t handle, int64_t channels, bool are_sums) {
  Launcher launcher(rows, channels);
  Exchange* const exchange = Exchange::from_handle(handle);
  launcher.collective(rows, exchange, Statistic(are_sums));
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
  if (!capturing_ || replay != Replay::kNone) {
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
  reduce_moments(activation, {}, own_row(rows, exchange));
  return rows;
}

Tensor Stages::merge_parts(const Tensor& parts, const Exchange* exchange) {
  TORCH_CHECK(parts.is_contiguous() && parts.dim() == 2 && parts.size(1) == row_length());
  Tensor rows = allocate_rows(exchange, x_);
  merge_moments(doubles(parts), parts.size(0), channels_, {}, {}, own_row(rows, exchange), nullptr,
                stream_, label_.tag);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return rows;
}

void Stages::reduce_moments(const Activation& activation, const Peers& peers, double* row) {
  const Problem problem = problem_of(x_);
  if (forward_fits_cluster(problem, activation)) {
    TransformData data{x_.data_ptr()};
    data.moments = row;
    forward_in_cluster(problem, {}, data, peers, label_.tag);
  } else {
    batchnorm::collect_moments(problem, activation, x_.data_ptr(), workspace(), peers, label_.tag,
                               row);
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

std::tuple<Tensor, Tensor> Stages::transform(const Addend& addend, Tensor rows,
                                             const Settings& settings, const Buffers& buffers,
                                             int* receipt, const Tensor& affine) {
  if (pool_.size) find_winners(settings.weight);
  const Tensor residual = matching(addend.values, x_, "residual");
  int ranks = rows.defined() ? rows.numel() / row_length() : 0;
  if (ranks > kMostRanksMergedInline) rows = share_moments(rows, {}, nullptr), ranks = 1;
  Tensor batches_before;
  const Running running = running_of(buffers, x_, batches_before);
  Tensor y = affine.defined() ? x_.tensor_data() : allocate_like(source());
  Tensor moments = allocate({row_length()}, at::kDouble, x_);
  Problem problem = problem_of(source(), {pointer(residual)});
  if (affine.defined()) problem.outer = 0;
  batchnorm::transform(problem, layer_of(settings, x_, channels_),
                       {source().data_ptr(), residual_of(addend, residual), doubles(rows), ranks,
                        running, y.data_ptr(), doubles(moments), receipt, label_,
                        static_cast<float*>(pointer(affine))});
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
                                        const Settings& settings, const Onward& onward) {
  const auto [dy, gaps] = readable(any_dy);
  const Tensor gate = matching(any_gate, x_, "residual");
  const Tensor shortcut_dy = matching(any_shortcut_dy, x_, "gradient");
  const Layer layer = layer_of(settings, x_, channels_);
  Collected c{allocate({row_length()}, at::kDouble, x_), allocate_like(settings.weight),
              allocate_like(settings.bias), allocate_like(settings.slopes),
              gate.defined() ? allocate_like(x_) : Tensor(), gate.defined() ? Tensor() : dy};
  const Problem problem = problem_of(source(), {pointer(dy), pointer(shortcut_dy), pointer(gate)});
  const GradientSumsData data{dy.data_ptr(),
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
                              {pointer(c.dslopes), layer.slopes.dtype}};
  const bool fits = backward_fits_cluster(problem, settings.activation);
  c.is_shared = onward.exchanges && can_be_inside(onward.exchange) &&
                (fits || reduction_can_exchange(problem));
  const Peers peers = c.is_shared ? peers_for(onward.exchange, c.sums, Statistic::kSums) : Peers{};
  if (fits) {
    if (c.is_shared && onward.needs_dx && !pool_.size) c.dx = allocate_like(x_);
    backward_in_cluster(problem, layer, data, peers, pointer(c.dx));
  } else {
    batchnorm::collect_gradient_sums(problem, layer, data, workspace(), peers);
  }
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

std::tuple<Tensor, Tensor> Stages::forward_at_once(const Addend& addend, const Settings& settings,
                                                   const Buffers& buffers, Exchange* exchange) {
  const Tensor residual = matching(addend.values, x_, "residual");
  Tensor batches_before, y = allocate_like(x_), moments = allocate({row_length()}, at::kDouble, x_);
  const Layer layer = layer_of(settings, x_, channels_);
  const TransformData data{x_.data_ptr(), residual_of(addend, residual),
                           nullptr,       0,
                           running_of(buffers, x_, batches_before),
                           y.data_ptr(),  doubles(moments)};
  forward_in_cluster(problem_of(x_), layer, data,
                     peers_for(exchange, moments, Statistic::kMoments), 0);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(y), std::move(moments)};
}

std::tuple<Tensor, Tensor> Stages::forward(const Addend& addend, const Settings& settings,
                                           const Buffers& buffers, bool batch_statistics,
                                           Exchange* exchange, const Neighbours& neighbours) {
  if (!batch_statistics) return transform(addend, {}, settings, buffers, nullptr, neighbours.affine);
  const Activation& activation = settings.activation;
  const Problem problem = problem_of(x_, {pointer(addend.values)});
  const bool fits = forward_fits_cluster(problem, activation);
  Tensor rows;
  if (neighbours.moments.defined()) {
    rows = collective(merge_parts(neighbours.moments, exchange), exchange, Statistic::kMoments);
  } else if (can_be_inside(exchange) && (fits || reduction_can_exchange(problem_of(x_)))) {
    if (fits && runs_in_cluster(activation) && !pool_.size && !neighbours.affine.defined()) {
      return forward_at_once(addend, settings, buffers, exchange);
    }
    rows = allocate({row_length()}, at::kDouble, x_);
    reduce_moments(activation, peers_for(exchange, rows, Statistic::kMoments), doubles(rows));
  } else {
    rows = collective(collect_moments(activation, exchange), exchange, Statistic::kMoments);
  }
  std::tuple<Tensor, Tensor> result;
  with_receipt(exchange, [&](int* receipt) {
    result = transform(addend, rows, settings, buffers, receipt, neighbours.affine);
  });
  return result;
}

Tensor Stages::input_gradient(const Collected& collected, const Tensor& moments, const Tensor& sums,
                              const Settings& settings, int* receipt) {
  if (collected.dx.defined()) return collected.dx;
  if (!collected.g.defined()) return input_gradient(collected.dy, moments, sums, settings, receipt);
  return input_gradient(collected.g, moments, sums, {settings.weight, {}, settings.eps}, receipt);
}

}  // namespace trainops::batchnorm
