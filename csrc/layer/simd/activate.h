// The activation functions, applied to the columns that a matmul has just written.
#pragma once

#include "gelu.h"

namespace gf::GF_NAMESPACE {

// 1 / (1 + e^-x), without overflow.
GF_INLINE Vec sigmoid(Vec x) {
  const Vec tail = exp(-max(x, -x));
  return (x < 0.0f ? tail : splat(1)) / (1.0f + tail);
}

GF_INLINE Vec activated(Activation activation, Vec x) {
  const Vec square = x * x;
  switch (activation) {
    case Activation::kGeluTanh:
      return x * sigmoid(1.5957691216f * x * (1.0f + 0.044715f * square));
    case Activation::kRelu:
      return x < 0.0f ? Vec{} : x;
    case Activation::kSilu:
      return x * sigmoid(x);
    default:  // near zero the difference would cancel, and the series is exact
      return square < 0.04f
                 ? x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)))
                 : 2.0f * sigmoid(2.0f * x) - 1.0f;
  }
}

// Applies the activation to one vector of each row.
__attribute__((noinline)) inline void activate(Activation activation, Index rows, Rows<float> x) {
  if (activation != Activation::kGelu) {
    for (; rows--; x.data += x.stride) store(x.data, activated(activation, load(x.data)));
    return;
  }
  in_groups(rows, [&](Index row, auto count) GF_LAMBDA {
    constexpr int N = decltype(count)::value;
    Vec y[N], slope[N];
    unrolled<N>([&](int i) GF_LAMBDA { y[i] = load(x.data + (row + i) * x.stride); });
    gelu_each(y, slope);
    unrolled<N>([&](int i) GF_LAMBDA { store(x.data + (row + i) * x.stride, y[i]); });
  });
}

}  // namespace gf::GF_NAMESPACE
