// The stages of a layer that is folded into its 1x1 convolution, on torch tensors.
#pragma once

#include <tuple>

#include "fold.h"
#include "launcher.h"

namespace trainops::batchnorm {

struct ConvolutionGradients {
  Tensor dx, dweight, dbias;
};

// x is the convolution's input, in half precision and of four dimensions. Results are
// channels-last.
class Folded : public Launcher {
 public:
  // Backward brings what forward kept.
  Folded(const Tensor& x, int64_t outputs, const Tensor& kept = {});
  const Tensor& kept() const { return kept_; }

  // Rows for `share_moments`.
  Tensor collect_moments(const Tensor& weight, const Tensor& bias, const Exchange* exchange);
  // (y, the mask if backward needs one). A residual needs a linear activation.
  std::tuple<Tensor, Tensor> transform(const Addend& addend, const Tensor& moments,
                                       const Settings& settings, bool for_backward);
  // Always gives g. `shortcut_dy` is added to dy, and needs a mask.
  Collected collect_gradient_sums(const Tensor& dy, const Tensor& shortcut_dy, const Tensor& mask,
                                  const Tensor& moments, const Settings& settings);
  // With the sums of all ranks in `collected`. `weight` and `bias` are the convolution's.
  ConvolutionGradients gradients(const Collected& collected, const Tensor& moments,
                                 const Settings& settings, const Tensor& weight, const Tensor& bias,
                                 bool needs_dx, int* receipt);

 private:
  Tensor allocate_image(int64_t channels) const;
  Tensor as_rows(const Tensor& image, const char* name) const;

  Tensor x_, kept_;
  Fold fold_;
  Kept parts_of_kept_;
};

}  // namespace trainops::batchnorm
