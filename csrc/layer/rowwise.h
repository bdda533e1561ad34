// The element-wise steps of an encoder layer, each fused with its dropout.
#pragma once

#include "../base/dropout.h"
#include "../base/parallel.h"

namespace gf {

// out = LayerNorm(residual + dropout(branch)), on contiguous [rows, width] arrays.
struct AddNorm {
  Index rows, width;
  const float *residual, *branch;  // a null branch counts as zero
  const float *weight, *bias;      // null for no LayerNorm
  float epsilon;
  Dropout dropout;
  float* out;
  float* normalized;   // [rows, width], saved for backward; may be null in forward
  float* inverse_std;  // [rows], likewise
  Index pitch = 0;     // forward only: the row stride in floats, or 0 for `width`
};

struct AddNormGradients {
  const float* out;
  float* residual;
  float* branch;         // may be null without dropout, when it equals the residual's
  float *weight, *bias;  // [width], or null
  // With pre-norm, the gradient of the stream that skips the LayerNorm. It is added to `residual`.
  const float* bypass = nullptr;
  bool adds = false;  // accumulate into weight and bias
};

// out = dropout(gelu(x)), or with `grad_out` that expression's gradient with respect to x.
struct Gelu {
  Index rows, width;
  const float *x, *grad_out;
  Dropout dropout;
  float* out;
  float* value = nullptr;  // with `grad_out`, also receives the forward result
  bool relu = false;       // use ReLU instead of GELU
};

// out = x * weight + bias: recomputes a LayerNorm's output from its saved, normalised input.
struct ScaleShift {
  Index rows, width;
  const float *x, *weight, *bias;
  float* out;
};

void add_norm_forward(const AddNorm& problem, Team& team);
void add_norm_backward(const AddNorm& problem, const AddNormGradients& gradients, Team& team);
void gelu(const Gelu& problem, Team& team);
void scale_shift(const ScaleShift& problem, Team& team);

}  // namespace gf
