// What all stages on torch tensors share. Absent tensors are undefined.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "exchange.h"
#include "stages.h"

namespace trainops::batchnorm {

using at::Tensor;

struct Settings {
  Tensor weight, bias;
  double eps;
  Activation activation;
  Tensor slopes;
  Tensor applied;  // see `Layer`
};

struct Buffers {
  Tensor mean, var, batches;
  std::optional<double> momentum;  // none: a cumulative average
};

// A residual. With `moments`, `values` are the input of another layer, which has `settings`.
struct Addend {
  Tensor values, moments;
  Settings settings;
};

// What the first stage of backward makes of one output's gradient.
struct Collected {
  Tensor sums, dweight, dbias, dslopes;
  Tensor g;         // the gradient at the activation's input, if the stage had to store it
  Tensor dy;        // or else the gradient itself, in a layout that the kernels take
  Tensor products;  // of a folded layer
  bool is_shared = false;  // the sums are those of all ranks
  Tensor dx;               // if one kernel ran the whole pass
};

inline Dtype dtype_of(const Tensor& tensor) {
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

inline void* pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr() : nullptr;
}
inline double* doubles(const Tensor& row) {
  return row.defined() ? row.data_ptr<double>() : nullptr;
}

inline void check_device(const Tensor& tensor, const Tensor& x, const char* name) {
  TORCH_CHECK_VALUE(tensor.device() == x.device(), "SyncBN's ", name, " is on ", tensor.device(),
                    " but its input is on ", x.device(), ". Move both to one device.");
}

inline PerChannel per_channel(const Tensor& values, const Tensor& x, int64_t channels,
                              const char* name) {
  if (!values.defined()) return {};
  check_device(values, x, name);
  TORCH_CHECK_VALUE(values.numel() == channels && values.is_contiguous(), "SyncBN's ", name,
                    " must be contiguous, with one value for each of the input's ", channels,
                    " channels. It has shape ", values.sizes(), " and strides ", values.strides());
  return {values.data_ptr(), dtype_of(values)};
}

inline Layer layer_of(const Settings& settings, const Tensor& x, int64_t channels) {
  return {per_channel(settings.weight, x, channels, "weight"),
          per_channel(settings.bias, x, channels, "bias"),
          settings.eps,
          settings.activation,
          per_channel(settings.slopes, x, channels, "PReLU weight"),
          doubles(settings.applied)};
}

// These skip the dispatcher, which would take longer than the allocation.
inline Tensor allocate(at::IntArrayRef sizes, at::ScalarType dtype, const Tensor& x) {
  return at::detail::empty_cuda(sizes, dtype, x.device(), std::nullopt);
}

inline Tensor allocate_like(const Tensor& x) {
  if (!x.defined()) return {};
  return at::detail::empty_strided_cuda(x.sizes(), x.strides(), x.scalar_type(), x.device());
}

// `other` with the dtype and strides of the dense x.
inline Tensor matching(const Tensor& other, const Tensor& x, const char* name) {
  if (!other.defined()) return other;
  check_device(other, x, name);
  bool same = other.scalar_type() == x.scalar_type() && other.sizes() == x.sizes();
  for (int64_t d = 0; same && d < x.dim(); ++d) {
    same = x.size(d) == 1 || other.stride(d) == x.stride(d);
  }
  return same ? other : allocate_like(x).copy_(other);
}

// What trainops/replay does on this thread. It is told of each exchange. It keeps NCCL's out of the
// graph that it records, and takes the place of all when it computes a call again.
enum class Replay { kNone, kRecording, kRepeating };
inline thread_local Replay replay = Replay::kNone;

// Work on one device's current stream, for a layer of `channels`.
class Launcher {
 public:
  // The moments of all ranks, from `rows` with this rank's filled in. Updates the buffers.
  Tensor share_moments(const Tensor& rows, const Buffers& buffers, Exchange* exchange);
  // Sums over the ranks, unless that is done. Then `launch(receipt)` must sign the receipt, if there
  // is one.
  template <typename Launch>
  void share_sums(Collected& collected, Exchange* exchange, Launch launch) {
    if (!collected.is_shared) collected.sums = collective(collected.sums, exchange, Statistic::kSums);
    with_receipt(exchange, launch);
  }
  void sign(int* receipt) const;
  // The row of all ranks, from this rank's.
  static Tensor share(const Tensor& row, int64_t handle, bool are_sums);
  // NCCL's collective that was handed over, between two replayed graphs.
  static void exchange_alone(const Tensor& rows, int64_t handle, int64_t channels, bool are_sums);

 protected:
  Launcher(const Tensor& x, int64_t channels);

  int64_t row_length() const { return 1 + 2 * channels_; }
  // NCCL gathers a row for each rank. Whatever merges them next checks the exchange's label.
  static bool gathers(const Exchange* exchange) { return exchange && !exchange->mailbox; }
  Tensor allocate_rows(const Exchange* exchange, const Tensor& x) {
    if (gathers(exchange)) label_ = exchange->label;
    return allocate({gathers(exchange) ? exchange->size : 1, row_length()}, at::kDouble, x);
  }
  double* own_row(const Tensor& rows, const Exchange* exchange) const {
    return doubles(rows) + (gathers(exchange) ? exchange->rank : 0) * row_length();
  }
  // `batches_before` must outlive the launch.
  Running running_of(const Buffers& buffers, const Tensor& x, Tensor& batches_before) const;
  Residual residual_of(const Addend& addend, const Tensor& values) const;

  // Whether a kernel can make the exchange itself, or none is needed.
  static bool can_be_inside(const Exchange* exchange) {
    return !exchange || (exchange->mailbox ? replay != Replay::kRepeating : exchange->size == 1);
  }
  // For that kernel, whose row of all ranks will be `total`.
  Peers peers_for(Exchange* exchange, const Tensor& total, Statistic statistic) const;
  // Between two kernels. NCCL gathers moments into `rows`, and mailboxes give them merged.
  Tensor collective(const Tensor& rows, Exchange* exchange, Statistic statistic,
                    const Running& running = {});
  // A collective in the user's own CUDA graph gets no receipt.
  template <typename Launch>
  void with_receipt(Exchange* exchange, Launch launch) {
    const bool is_watched = !capturing_ && replay == Replay::kNone && !can_be_inside(exchange);
    int* receipt = is_watched ? exchange->blank_receipt() : nullptr;
    launch(receipt);
    if (receipt) exchange->await(receipt);
  }

  const c10::cuda::CUDAGuard guard_;
  const cudaStream_t stream_;
  const bool capturing_;
  const int64_t channels_;
  int multiprocessors_;
  Label label_;
};

}  // namespace trainops::batchnorm
