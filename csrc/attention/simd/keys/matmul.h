// Ordinary matmuls: the left operand is broadcast, and the columns are in the lanes.
#pragma once

#include "../../../simd/vec.h"

namespace gf::GF_NAMESPACE::keys {

// A tile's sums, a row of the right operand and one more fill the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;
constexpr Index kTileFloats = kTileVectors * kLanes;

// The row stride in floats. An odd number of cache lines spreads a column over all cache sets.
constexpr Index pitch_for(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Element (i, k) is data[i * outer + k * inner].
struct Left {
  const float* data;
  Index outer, inner;
};

// Element (k, j) is data[k * pitch + j / kTileFloats * panel + j % kTileFloats].
struct Right {
  const float* data;
  Index pitch, panel = kTileFloats;
};

// A matmul's output: row i becomes its new sums plus keep[i * step] times its old contents.
struct Sums {
  float* data;
  Index pitch;
  const float* keep;  // null to overwrite
  Index step;

  static Sums onto(float* data, Index pitch, bool adds = true) {
    static constexpr float kAll = 1;
    return {data, pitch, adds ? &kAll : nullptr, 0};
  }
};

template <int M, int N>
GF_INLINE void multiply_tile(Index i, Index depth, const Left& a, const Right& b, const Sums& out) {
  Vec sums[M][N];
  unrolled<M * N>([&](int at) GF_LAMBDA { sums[at / N][at % N] = Vec{}; });
  const float *left = a.data + i * a.outer, *right = b.data;
  do {
    Vec row[N];
    unrolled<N>([&](int n) GF_LAMBDA { row[n] = pinned(load(right + n * kLanes)); });
    unrolled<M>([&](int m) GF_LAMBDA {
      const Vec x = pinned(splat(left[m * a.outer]));
      unrolled<N>([&](int n) GF_LAMBDA { sums[m][n] += x * row[n]; });
    });
    left += a.inner;
    right += b.pitch;
  } while (--depth);
  float* const to = out.data + i * out.pitch;
  if (out.keep) {
    unrolled<M>([&](int m) GF_LAMBDA {
      const Vec keep = splat(out.keep[(i + m) * out.step]);
      unrolled<N>([&](int n)
                      GF_LAMBDA { sums[m][n] += keep * load(to + m * out.pitch + n * kLanes); });
    });
  }
  unrolled<M * N>([&](int at) GF_LAMBDA {
    store(to + at / N * out.pitch + at % N * kLanes, sums[at / N][at % N]);
  });
}

template <int N>
__attribute__((noinline)) void multiply_panel(Index rows, Index vectors, Index depth, const Left a,
                                              const Right b, const Sums out) {
  if constexpr (N > 1) {
    if (vectors < N) return multiply_panel<N - 1>(rows, vectors, depth, a, b, out);
  }
  // The last rows go in fours where they can: fewer sums cannot hide the FMA's latency.
  Index i = 0;
  for (; rows - i >= 6 && rows - i != 7 && rows - i != 8; i += 6)
    multiply_tile<6, N>(i, depth, a, b, out);
  for (; rows - i >= 4; i += 4) multiply_tile<4, N>(i, depth, a, b, out);
  if (rows - i == 3) return multiply_tile<3, N>(i, depth, a, b, out);
  for (; i < rows; ++i) multiply_tile<1, N>(i, depth, a, b, out);
}

// a [rows, depth] times b [depth, columns], for depth >= 1. It reads and writes whole vectors.
inline void multiply(Index rows, Index columns, Index depth, const Left& a, Right b, Sums out) {
  for (Index j = 0; j < columns; j += kTileFloats) {
    multiply_panel<kTileVectors>(rows, ceil_div(columns - j, kLanes), depth, a,
                                 {b.data + j / kTileFloats * b.panel, b.pitch},
                                 {out.data + j, out.pitch, out.keep, out.step});
  }
}

}  // namespace gf::GF_NAMESPACE::keys
