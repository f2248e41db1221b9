// The launchers of the cross-entropy kernels. loss/_stages.py and head/_unit_rows.py
// define the same ops in plain torch. Pointers marked "wide" are to double beside double logits,
// and to float otherwise.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "../dtype.h"

namespace trainops::cross_entropy {

// What the loss needs of some of a row's classes. The target's logit stays out of the sums.
template <typename W>
struct Statistics {
  W peak;
  W exp_sum;  // of exp(logit - peak)
  W target_logit;
  W owners;      // how many of these classes are the target
  W logit_sum;   // for smoothing, of class weight * logit
  W class_mass;  // for smoothing, the sum of the class weights
};

// A logit's gradient is softmax_factor * exp(logit - peak) - smoothing * class weight.
template <typename W>
struct alignas(16) Terms {
  W peak;
  W softmax_factor;
  W smoothing;
  W target_gradient;
};

// One shard's logits.
struct Shard {
  Dtype dtype;
  const void* logits;
  int64_t rows;
  int64_t width;
  int64_t row_stride;
  const int64_t* target;
  int64_t class_start;
  const void* class_weight;  // wide, for all classes; or null
};

// Into how many parts `row_statistics` splits a row.
int64_t statistics_parts(const Shard& shard);

// `parts` has room for (rows, statistics_parts) and `merged` for (rows) Statistics.
void row_statistics(const Shard& shard, int64_t ignore_index, bool smoothing, const void* previous,
                    void* parts, void* merged, cudaStream_t stream);

struct Objective {
  bool is_double;
  int64_t rows;
  int64_t shards;
  const void* statistics;  // (shards, rows)
  const int64_t* target;
  int64_t num_classes;
  int64_t ignore_index;
  const void* class_weight;
  double label_smoothing;
  double z_loss;
  bool mean;
};

// All outputs are wide. `losses`, `weights` and `terms` have an entry for each row.
void row_losses(const Objective& objective, void* losses, void* weights, void* terms, void* total,
                void* divisor, cudaStream_t stream);

struct Upstream {
  const void* terms;
  const void* gradient;  // wide
  int64_t stride;        // 0 where all rows share one
  const void* divisor;   // wide
};

void logit_gradient(const Shard& shard, const Upstream& upstream, void* gradient,
                    int64_t gradient_stride, cudaStream_t stream);

// `shard.target` and the wide `cells` hold `labels` values: each row's first, then its second, ...
void write_cells(const Shard& shard, int64_t labels, const void* cells, void* gradient,
                 cudaStream_t stream);

// As in head/epilogue/_form.py. `guesses` is wide or null, and `form` wide and (5, rows).
void gradient_form(bool is_double, const Upstream& upstream, const void* guesses, int64_t rows,
                   double window, void* form, cudaStream_t stream);

// A contiguous matrix.
struct Matrix {
  Dtype dtype;
  void* data;
  int64_t rows;
  int64_t width;
};

void unit_rows(const Matrix& weight, const Matrix& unit, cudaStream_t stream);
void unit_rows_backward(const Matrix& weight, const Matrix& gradient, cudaStream_t stream);

// The target's logit becomes scale * (cos(its angle + angle) - offset), as in head/_margins.py.
struct Margin {
  double scale, angle, cos_angle, sin_angle, offset, smallest_sine;
};

// Changes the target logits in `statistics`, and writes their wide derivatives to `slopes`.
void apply_margin(const Matrix& features, const Matrix& weight, const int64_t* columns,
                  const Margin& margin, void* statistics, void* slopes, cudaStream_t stream);

// As in training/_sparse_sgd.py, for float and double.
struct RowUpdate {
  Matrix weight, gradient;
  void* velocity;       // like the weight, or null
  const int64_t* rows;  // of the weight, for each of the gradient's
  int64_t* elected;     // scratch, for each row of the weight
  double rate, momentum, decay;
};

void update_rows(const RowUpdate& update, cudaStream_t stream);

}  // namespace trainops::cross_entropy
