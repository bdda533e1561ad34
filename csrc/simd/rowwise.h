// Dropout, residual, LayerNorm and GELU, with a row's columns in the lanes.
#pragma once

#include "dropout.h"

namespace gf::GF_NAMESPACE {

// Calls step(column, count) for each vector of a row. Only the last count is below kLanes.
template <class Step>
GF_INLINE void for_vectors(Index width, const Step& step) {
  Index c = 0;
  for (; c + kLanes <= width; c += kLanes) step(c, std::integral_constant<Index, kLanes>{});
  if (c < width) step(c, width - c);
}

// A row's mask: the stream of head 0, with the row as token and the column as draw.
class RowMask {
 public:
  GF_INLINE RowMask(const Dropout& dropout, Index row) : dropout_(dropout) {
    if (dropout.active) {
      counters_ = stream_keys(dropout, row, Bits{}) + lane_numbers() * kCounterStep;
    }
  }

  GF_INLINE Vec operator()(Vec x, Index column) const {
    if (!dropout_.active) return x;
    const Bits counters = counters_ + static_cast<std::uint32_t>(column) * kCounterStep;
    return x * (drops(counters, dropout_.threshold) ? Vec{} : splat(dropout_.scale));
  }

 private:
  Dropout dropout_;
  Bits counters_{};
};

inline void add_norm_forward(const AddNorm& problem, Index begin, Index end) {
  const AddNorm p = problem;
  const float share = 1.0f / static_cast<float>(p.width);
  for (Index row = begin; row < end; ++row) {
    const Index at = row * p.width;
    const RowMask mask(p.dropout, row);
    float* const out = p.out + at;
    Vec sum{}, squares{};
    for_vectors(p.width, [&](Index c, auto count) {
      const Vec z =
          load_first(p.residual + at + c, count) + mask(load_first(p.branch + at + c, count), c);
      store_first(out + c, z, count);
      sum += z;
    });
    if (!p.weight) continue;
    const float mean = sum_lanes(sum) * share;
    for_vectors(p.width, [&](Index c, auto count) {
      Vec centred = load_first(out + c, count) - mean;
      if (count < kLanes) centred = (Ints)lane_numbers() < static_cast<int>(count) ? centred : 0;
      squares += centred * centred;
    });
    const float inverse_std = 1.0f / std::sqrt(sum_lanes(squares) * share + p.epsilon);
    if (p.normalized) p.inverse_std[row] = inverse_std;
    for_vectors(p.width, [&](Index c, auto count) {
      const Vec unit = (load_first(out + c, count) - mean) * inverse_std;
      if (p.normalized) store_first(p.normalized + at + c, unit, count);
      store_first(out + c, unit * load_first(p.weight + c, count) + load_first(p.bias + c, count),
                  count);
    });
  }
}

// Adds to gradients.weight and gradients.bias.
inline void add_norm_backward(const AddNorm& problem, const AddNormGradients& gradients,
                              Index begin, Index end) {
  const AddNorm p = problem;
  const AddNormGradients g = gradients;
  const float share = 1.0f / static_cast<float>(p.width);
  for (Index row = begin; row < end; ++row) {
    const Index at = row * p.width;
    const RowMask mask(p.dropout, row);
    Vec sum{}, along_unit{};
    for_vectors(p.weight ? p.width : 0, [&](Index c, auto count) {
      const Vec d_out = load_first(g.out + at + c, count);
      const Vec unit = load_first(p.normalized + at + c, count);
      const Vec d_unit = d_out * load_first(p.weight + c, count);
      sum += d_unit;
      along_unit += d_unit * unit;
      store_first(g.weight + c, load_first(g.weight + c, count) + d_out * unit, count);
      store_first(g.bias + c, load_first(g.bias + c, count) + d_out, count);
    });
    const float mean = sum_lanes(sum) * share, slope = sum_lanes(along_unit) * share;
    for_vectors(p.width, [&](Index c, auto count) {
      Vec d_z = load_first(g.out + at + c, count);
      if (p.weight) {
        const Vec unit = load_first(p.normalized + at + c, count);
        d_z = (d_z * load_first(p.weight + c, count) - mean - unit * slope) * p.inverse_std[row];
      }
      store_first(g.residual + at + c, d_z, count);
      if (g.branch) store_first(g.branch + at + c, mask(d_z, c), count);
    });
  }
}

// gelu(x) = x Phi(x), or its derivative. Phi(-a) is e^(-a^2 / 2) times a minimax polynomial in
// 1 / (1 + a / 4), with an absolute error of 1e-8.
template <bool kDerivative>
GF_INLINE Vec gelu_of(Vec x) {
  const Vec bell = exp(x * x * -0.5f);
  const Vec t = 1.0f / (max(x, -x) * 0.25f + 1.0f);
  Vec p = t * -9.107026089e-2f + 3.395024690e-1f;
  p = p * t - 2.636674286e-1f;
  p = p * t + 2.785458012e-1f;
  p = p * t + 2.584333575e-2f;
  p = p * t + 1.120245000e-1f;
  p = p * t + 9.882159348e-2f;
  const Vec tail = p * t * bell;
  const Vec phi = x < 0.0f ? tail : 1.0f - tail;
  constexpr float kInverseSqrt2Pi = 0.3989422804f;
  return kDerivative ? phi + x * bell * kInverseSqrt2Pi : x * phi;
}

inline void gelu(const Gelu& problem, Index begin, Index end) {
  const Gelu p = problem;
  for (Index row = begin; row < end; ++row) {
    const Index at = row * p.width;
    const RowMask mask(p.dropout, row);
    for_vectors(p.width, [&](Index c, auto count) {
      const Vec x = load_first(p.x + at + c, count);
      const Vec y =
          p.d_out ? gelu_of<true>(x) * load_first(p.d_out + at + c, count) : gelu_of<false>(x);
      store_first(p.out + at + c, mask(y, c), count);
    });
  }
}

}  // namespace gf::GF_NAMESPACE
