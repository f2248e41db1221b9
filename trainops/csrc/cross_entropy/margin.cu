// ArcFace's and CosFace's margin, in place of some thirty small ops. A warp takes one row.
#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

template <typename F, typename T, typename W = Wide<F>>
__global__ void __launch_bounds__(kThreads)
    margin_kernel(const F* features, const T* weight, const int64_t* columns, int64_t rows,
                  int width, Margin margin, Statistics<W>* statistics, W* slopes) {
  const int64_t row = warp_index();
  if (row >= rows) return;
  W logit = 0, slope = 1;
  if (statistics[row].owners > 0) {
    features += row * width, weight += columns[row] * width;
    W product = 0, feature_squares = 0, weight_squares = 0;
    for (int i = lane_index(); i < width; i += kWarp) {
      const W f = widen(features[i]), w = widen(weight[i]);
      product += f * w, feature_squares += f * f, weight_squares += w * w;
    }
    const W cosine =
        warp_sum(product) * inverse_norm(feature_squares) * inverse_norm(weight_squares);
    const W sine = sqrt(max(1 - cosine * cosine, W(0)));
    const W cos_angle = margin.cos_angle, sin_angle = margin.sin_angle;
    logit = cosine - W(margin.angle) * sin_angle;
    if (cosine > -cos_angle) {
      logit = cosine * cos_angle - sine * sin_angle;
      slope = cos_angle + sin_angle * cosine / max(sine, W(margin.smallest_sine));
    }
    logit = W(margin.scale) * (logit - W(margin.offset));
  }
  if (lane_index() == 0) statistics[row].target_logit = logit, slopes[row] = slope;
}

}  // namespace

void apply_margin(const Matrix& features, const Matrix& weight, const int64_t* columns,
                  const Margin& margin, void* statistics, void* slopes, cudaStream_t stream) {
  with_type(features.dtype, [&](auto feature) {
    with_type(weight.dtype, [&](auto type) {
      using F = decltype(feature);
      using T = decltype(type);
      margin_kernel<<<blocks_for(features.rows), kThreads, 0, stream>>>(
          static_cast<const F*>(features.data), static_cast<const T*>(weight.data), columns,
          features.rows, features.width, margin, static_cast<Statistics<Wide<F>>*>(statistics),
          static_cast<Wide<F>*>(slopes));
    });
  });
}

}  // namespace trainops::cross_entropy
