// Packs fp32 matrices into the panels of packed.h, as fp32 or bf16.
#pragma once

#include "../../simd/transpose.h"
#include "cast.h"

namespace gf::GF_NAMESPACE {

// Stores N consecutive inputs of a vector of outputs.
template <int N>
GF_INLINE void store_inputs(const Packing& p, Index output, Index input, const Vec (&v)[N]) {
  std::uint32_t* const to = p.to + output / kPanel * kPanel * p.depth + output % kPanel;
  if (p.format == Format::kFp32) {
    unrolled<N>([&](int i) GF_LAMBDA { store(to + (input + i) * kPanel, v[i]); });
    return;
  }
  unrolled<N / 2>([&](int i) GF_LAMBDA {
    const Bits word = rounded_to_bf16(v[2 * i]) >> 16 | (rounded_to_bf16(v[2 * i + 1]) & ~0xFFFFu);
    store(to + (input / 2 + i) * kPanel, word);
  });
}

inline void pack_rows(const Packing& packing) {
  const Packing p = packing;
  const Index pitch = p.from.stride;
  for (Index row = 0; row < p.rows; row += kLanes) {
    for (Index column = 0; column < p.columns; column += 4) {
      const float* const from = p.from.data + row * pitch + column;
      Vec v[4];
      unrolled<4>([&](int i) GF_LAMBDA { v[i] = load_quads(from + i * pitch, 4 * pitch); });
      transpose_quads(v);
      store_inputs(p, row, column, v);
    }
  }
}

inline void pack_columns(const Packing& packing) {
  const Packing p = packing;
  for (Index row = 0; row < p.rows; row += kDepthStep) {
    for (Index column = 0; column < p.columns; column += kLanes) {
      Vec v[kDepthStep], sum{};
      unrolled<kDepthStep>([&](int i) GF_LAMBDA {
        v[i] = row + i < p.rows ? load(p.from.data + (row + i) * p.from.stride + column) : Vec{};
        sum += v[i];
      });
      store_inputs(p, column, row, v);
      if (p.sums) store(p.sums + column, load(p.sums + column) + sum);
    }
  }
}

}  // namespace gf::GF_NAMESPACE
