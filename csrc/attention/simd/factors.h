// Score and weight factors, for both kernels. Each is one more sweep over a block of pairs, which
// is in the first-level cache by then.
//
// `Pairs` is a kernel's view of that block. for_each(step) calls step(at, look_up) for each vector,
// where `at` is its offset in floats and look_up(table, fill) gives its pairs' values in a table,
// with `fill` in lanes past the last key. add_to_table(values, table, pitch) is the reverse.
#pragma once

#include "../../simd/vec.h"

namespace gf::GF_NAMESPACE {

// scores = products * score_factor + table. The two arrays may be the same.
template <class Pairs>
__attribute__((noinline)) void scale_and_bias(const Pairs& pairs, const float* factor,
                                              const float* table, const float* products,
                                              float* scores) {
  pairs.for_each([=](Index at, const auto& look_up) GF_LAMBDA {
    const Vec bias = look_up(table, -std::numeric_limits<float>::infinity());
    store(scores + at, load(products + at) * look_up(factor, 1) + bias);
  });
}

// to = from * factor. The two arrays may be the same.
template <class Pairs>
__attribute__((noinline)) void apply_factor(const Pairs& pairs, const float* factor,
                                            const float* from, float* to) {
  pairs.for_each([=](Index at, const auto& look_up)
                     GF_LAMBDA { store(to + at, load(from + at) * look_up(factor, 1)); });
}

// For a loss that has the term x * factor * y for each pair: adds x * y to the factor's gradient,
// if that is wanted, and multiplies x by the factor. It overwrites y.
template <class Pairs>
__attribute__((noinline)) void factor_backward(const Pairs& pairs, const float* factor, float* x,
                                               float* y, float* gradient, Index gradient_pitch) {
  pairs.for_each([=](Index at, const auto& look_up) GF_LAMBDA {
    const Vec before = load(x + at);
    store(y + at, before * load(y + at));
    store(x + at, before * look_up(factor, 1));
  });
  if (gradient) pairs.add_to_table(y, gradient, gradient_pitch);
}

// Adds a block's share to the gradients of the three tables. Then `weights` has the weight factor
// in it, and `grad_scores` has become the gradient of the dot products.
template <bool kFactors, class Pairs>
GF_INLINE void tables_backward(const Pairs& pairs, const Attention& problem,
                               const AttentionGradients& gradients, float* weights,
                               float* grad_scores, float* products, float* grad_weights) {
  const Index pitch = gradients.table_pitch;
  if (gradients.table) pairs.add_to_table(grad_scores, gradients.table, pitch);
  if (kFactors && problem.score_factor) {
    factor_backward(pairs, problem.score_factor, grad_scores, products, gradients.score_factor,
                    pitch);
  }
  if (kFactors && problem.weight_factor) {
    factor_backward(pairs, problem.weight_factor, weights, grad_weights, gradients.weight_factor,
                    pitch);
  }
}

}  // namespace gf::GF_NAMESPACE
