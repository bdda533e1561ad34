// Dropout, residual, LayerNorm and GELU, with a row's columns in the lanes.
#pragma once

#include "../../simd/dropout.h"
#include "gelu.h"

namespace gf::GF_NAMESPACE {

// Calls step(column, count) for each vector of a row. Only the last count is below kLanes.
template <class Step>
GF_INLINE void for_vectors(Index width, const Step& step) {
  Index c = 0;
  for (; c + kLanes <= width; c += kLanes) step(c, std::integral_constant<Index, kLanes>{});
  if (c < width) step(c, width - c);
}

// A row's dropout mask is that of attention's head 0, with the row as token and the column as key.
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

// The passes over one row depend on each other, so several rows are interleaved to hide latency.
constexpr Index kRowsInFlight = 8;

inline void add_norm_forward(const AddNorm& problem, Index begin, Index end) {
  const AddNorm p = problem;
  const Index pitch = p.pitch ? p.pitch : p.width;
  const float share = 1.0f / static_cast<float>(p.width);
  for (Index first = begin; first < end; first += kRowsInFlight) {
    const Index rows = std::min(kRowsInFlight, end - first);
    float mean[kRowsInFlight], inverse_std[kRowsInFlight];
    for (Index r = 0; r < rows; ++r) {
      const Index at = (first + r) * pitch;
      const RowMask mask(p.dropout, first + r);
      Vec sum{};
      for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
        Vec z = load_first(p.residual + at + c, count);
        if (p.branch) z += mask(load_first(p.branch + at + c, count), c);
        store_first(p.out + at + c, z, count);
        sum += z;
      });
      mean[r] = sum_lanes(sum) * share;
    }
    if (!p.weight) continue;
    for (Index r = 0; r < rows; ++r) {
      const float* const z = p.out + (first + r) * pitch;
      Vec squares{};
      for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
        Vec centred = load_first(z + c, count) - mean[r];
        if (count < kLanes) centred = (Ints)lane_numbers() < static_cast<int>(count) ? centred : 0;
        squares += centred * centred;
      });
      inverse_std[r] = sum_lanes(squares) * share + p.epsilon;
    }
    for (Index r = 0; r < rows; ++r) inverse_std[r] = 1.0f / std::sqrt(inverse_std[r]);
    if (p.normalized) std::copy_n(inverse_std, rows, p.inverse_std + first);
    for (Index r = 0; r < rows; ++r) {
      const Index at = (first + r) * pitch;
      const Vec centre = splat(mean[r]), factor = splat(inverse_std[r]);
      for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
        const Vec unit = (load_first(p.out + at + c, count) - centre) * factor;
        if (p.normalized) store_first(p.normalized + at + c, unit, count);
        const Vec y = unit * load_first(p.weight + c, count) + load_first(p.bias + c, count);
        store_first(p.out + at + c, y, count);
      });
    }
  }
}

// Adds to gradients.weight and gradients.bias.
inline void add_norm_backward(const AddNorm& problem, const AddNormGradients& gradients,
                              Index begin, Index end) {
  const AddNorm p = problem;
  const AddNormGradients g = gradients;
  const float share = 1.0f / static_cast<float>(p.width);
  for (Index first = begin; first < end; first += kRowsInFlight) {
    const Index rows = std::min(kRowsInFlight, end - first);
    float mean[kRowsInFlight] = {}, slope[kRowsInFlight] = {};
    for (Index r = 0; r < rows && p.weight; ++r) {
      const Index at = (first + r) * p.width;
      Vec sum{}, along_unit{};
      for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
        const Vec grad_out = load_first(g.out + at + c, count);
        const Vec unit = load_first(p.normalized + at + c, count);
        const Vec grad_unit = grad_out * load_first(p.weight + c, count);
        sum += grad_unit;
        along_unit += grad_unit * unit;
        store_first(g.weight + c, load_first(g.weight + c, count) + grad_out * unit, count);
        store_first(g.bias + c, load_first(g.bias + c, count) + grad_out, count);
      });
      mean[r] = sum_lanes(sum) * share, slope[r] = sum_lanes(along_unit) * share;
    }
    for (Index r = 0; r < rows; ++r) {
      const Index at = (first + r) * p.width;
      const RowMask mask(p.dropout, first + r);
      const Vec centre = splat(mean[r]), tilt = splat(slope[r]);
      const Vec factor = splat(p.weight ? p.inverse_std[first + r] : 1);
      for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
        Vec grad_z = load_first(g.out + at + c, count);
        if (p.weight) {
          const Vec unit = load_first(p.normalized + at + c, count);
          grad_z = (grad_z * load_first(p.weight + c, count) - centre - unit * tilt) * factor;
        }
        if (g.bypass) grad_z += load_first(g.bypass + at + c, count);
        store_first(g.residual + at + c, grad_z, count);
        if (g.branch) store_first(g.branch + at + c, mask(grad_z, c), count);
      });
    }
  }
}

inline void scale_shift(const ScaleShift& problem, Index begin, Index end) {
  const ScaleShift p = problem;
  for (Index at = begin * p.width; at < end * p.width; at += p.width) {
    for_vectors(p.width, [&](Index c, auto count) GF_LAMBDA {
      const Vec scaled = load_first(p.x + at + c, count) * load_first(p.weight + c, count);
      store_first(p.out + at + c, scaled + load_first(p.bias + c, count), count);
    });
  }
}

inline void gelu(const Gelu& problem, Index begin, Index end) {
  const Gelu p = problem;
  for (Index row = begin; row < end; ++row) {
    const Index at = row * p.width;
    const RowMask mask(p.dropout, row);
    in_groups(ceil_div(p.width, kLanes), [&](Index first, auto count) GF_LAMBDA {
      constexpr int N = decltype(count)::value;
      Vec y[N], slope[N];
      unrolled<N>([&](int i) GF_LAMBDA {
        const Index c = (first + i) * kLanes;
        y[i] = load_first(p.x + at + c, p.width - c);
      });
      if (p.relu) {
        unrolled<N>([&](int i) GF_LAMBDA {
          slope[i] = y[i] <= 0.0f ? Vec{} : splat(1);
          y[i] = y[i] <= 0.0f ? Vec{} : y[i];
        });
      } else {
        gelu_each(y, slope);
      }
      unrolled<N>([&](int i) GF_LAMBDA {
        const Index c = (first + i) * kLanes;
        const Vec factor = mask(splat(1), c);
        if (p.value) store_first(p.value + at + c, y[i] * factor, p.width - c);
        if (p.grad_out) y[i] = slope[i] * load_first(p.grad_out + at + c, p.width - c);
        store_first(p.out + at + c, y[i] * factor, p.width - c);
      });
    });
  }
}

}  // namespace gf::GF_NAMESPACE
