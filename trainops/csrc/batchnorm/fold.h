// Batch norm folded into the 1x1 convolution before it, as kernel launches on raw pointers.
// batchnorm/stages/_fold.py has the algebra. x is (rows, inputs), and y and g are (rows, outputs).
#pragma once

#include "stages.h"

namespace trainops::batchnorm {

// Both are also multiples of 8.
constexpr int kMostFoldedInputs = 512, kMostFoldedOutputs = 2048;

struct Fold {
  int64_t rows;
  int inputs, outputs;
  Dtype dtype;  // of 16 bits
  int multiprocessors;
  cudaStream_t stream;
};

// What forward leaves for backward, of this rank's rows.
struct Kept {
  void* weights;   // (outputs, inputs), rounded to the dtype
  float* scatter;  // (outputs, inputs): the weights times the input's centred sums of products
  double* means;   // (outputs), with the convolution's bias
  float* biases;   // (outputs)
  float* offsets;  // (inputs): the mean of x - shift
  void* shift;     // (inputs), in the dtype: near the mean where that dwarfs the spread, else 0
};

// One bit for each value of y: whether a linear activation passes its gradient unchanged. A byte
// holds the even of its eight values in its low half, and the odd in its high half.
inline int64_t mask_pitch(int outputs) { return (outputs + 31) / 32 * 4; }

// left^T (x - shift) and the sums of left's columns, in `parts` that are yet to be added up.
struct Parts {
  int count;
  float* products;  // (count, left's columns, inputs)
  float* sums;      // (count, left's columns)
};
int count_input_parts(const Fold& fold);
int count_gradient_parts(const Fold& fold);

// With x - shift on the left too. Chooses the shift.
void multiply_inputs(const Fold& fold, const void* x, void* shift, const Parts& parts);

// With g on the left: dy + shortcut_dy, times `slope` where the mask is clear.
struct GatedGradient {
  const void* dy;
  const void* shortcut_dy;  // may be given only with a mask
  const uint8_t* mask;      // if null, g is dy and is not written
  float slope;
  void* g;
};
void multiply_gradient(const Fold& fold, const GatedGradient& gradient, const void* x,
                       const void* shift, const Parts& parts);

// `totals` has room for (inputs, inputs) floats. Fills `kept` and this rank's `moments`.
void fold_moments(const Fold& fold, const Parts& parts, float* totals, PerChannel weights,
                  PerChannel biases, const Kept& kept, double tag, double* moments);

struct FoldedData {
  const void* x;
  const double* moments;
  Residual residual;  // only with a linear activation
  void* y;
  uint8_t* mask;  // may be null
};
void fold_transform(const Fold& fold, const Layer& layer, const Kept& kept, const FoldedData& data);
// For a curved activation: recomputes its input, and takes `residual.values` through it into y.
void fold_through_curve(const Fold& fold, const Layer& layer, const Kept& kept,
                        const FoldedData& data);

// `products` gets (outputs, inputs) of g^T (x - its mean), and then the (outputs) sums of g.
void fold_gradient_sums(const Fold& fold, const Layer& layer, const Kept& kept, const Parts& parts,
                        const double* moments, float* products, double* sums, PerChannel dweight,
                        PerChannel dbias);

// dx = units * (factors * (x square^T) + g scaled^T) + constants, each by input channel. The
// units and factors are powers of two, which keep the matrices within fp16's range.
struct GradientOperands {
  void* scaled;  // (inputs, outputs)
  void* square;  // (inputs, inputs)
  float* factors;
  float* units;
  float* constants;
};
// `current` are the weights through which the output's gradient goes back to x.
void fold_weight_gradient(const Fold& fold, const Layer& layer, const Kept& kept, const void* current,
                          const double* moments, const double* sums, const float* products,
                          PerChannel dweights, PerChannel dbiases, const GradientOperands& operands,
                          int* receipt);
void fold_input_gradient(const Fold& fold, const GradientOperands& operands, const void* x,
                         const void* g, void* dx);

}  // namespace trainops::batchnorm
