// Matmuls whose elements are vectors of heads: every lane computes a matmul of its own.
#pragma once

#include "../../simd/vec.h"

namespace gf::GF_NAMESPACE {

// A tile's sums, a row of operands and one more fill the registers: 16, or 32 with AVX-512.
constexpr int kTileRows = 4, kTileColumns = kLanes == 16 ? 6 : 3;

// A strided operand of a matmul: element (i, k) is data[i * outer + k * inner].
struct Operand {
  const Vec* data;
  Index outer, inner;
};

// Epilogues, which add a term to each sum. Adding it last neither delays the sum nor costs
// precision. from(i, j) returns the function that finishes the sum (i, j + n).
struct PlusNothing {
  GF_INLINE auto from(Index, Index) const {
    return [](int, Vec sum) GF_LAMBDA { return sum; };
  }
};

struct PlusMatrix {
  const Vec* data;
  Index pitch;
  GF_INLINE auto from(Index i, Index j) const {
    return [row = data + i * pitch + j](int n, Vec sum) GF_LAMBDA { return sum + row[n]; };
  }
};

struct PlusScaledRows {
  const Vec* data;
  Index pitch;
  const Vec* factors;
  GF_INLINE auto from(Index i, Index j) const {
    return [row = data + i * pitch + j, factor = factors[i]](int n, Vec sum)
               GF_LAMBDA { return sum + row[n] * factor; };
  }
};

template <class Id>
struct PlusTable {
  const Id* ids;
  Index pitch;
  const float* table;
  Index table_pitch;
  GF_INLINE const float* row_of(Id id) const { return table + id * table_pitch; }
  GF_INLINE auto from(Index i, Index j) const {
    return [this, row = ids + i * pitch + j](int n, Vec sum)
               GF_LAMBDA { return sum + load(row_of(row[n])); };
  }
};

// Hides where an index comes from. GCC otherwise keeps a running address for each of a tile's
// elements, and spends longer on setting those up than a small graph's tiles take.
GF_INLINE Index opaque(Index i) {
  __asm__("" : "+r"(i));
  return i;
}

template <int N>
using Count = std::integral_constant<int, N>;

template <int M, int N, class Finish>
GF_INLINE void multiply_tile(Index i, Index j, Index depth, const Operand& a, const Operand& b,
                             const Finish& finish, Vec* out, Index pitch) {
  i = opaque(i);
  Vec sums[M][N];
  GF_UNROLL
  for (int m = 0; m < M; ++m) {
    GF_UNROLL
    for (int n = 0; n < N; ++n) sums[m][n] = Vec{};
  }
  const Vec* left = a.data + i * a.outer;
  const Vec* right = b.data + j * b.outer;
  Index k = depth;
  do {
    Vec column[N];
    GF_UNROLL
    for (int n = 0; n < N; ++n) column[n] = right[n * b.outer];
    GF_UNROLL
    for (int m = 0; m < M; ++m) {
      // Unless x is pinned to a register, GCC reloads it for each FMA, and the load ports run out.
      const Vec x = pinned(left[m * a.outer]);
      GF_UNROLL
      for (int n = 0; n < N; ++n) sums[m][n] += x * column[n];
    }
    left += a.inner;
    right += b.inner;
  } while (--k);
  GF_UNROLL
  for (int m = 0; m < M; ++m) {
    const auto finished = finish.from(i + m, j);
    Vec* const row = out + opaque((i + m) * pitch + j);
    GF_UNROLL
    for (int n = 0; n < N; ++n) row[n] = finished(n, sums[m][n]);
  }
}

template <int N, class Finish>
__attribute__((noinline)) void multiply_columns(Index rows, Index j, Index depth, const Operand& a,
                                                const Operand& b, const Finish finish, Vec* out,
                                                Index pitch) {
  static_assert(kTileRows == 4);
  Index i = 0;
  for (; i + 4 <= rows; i += 4) multiply_tile<4, N>(i, j, depth, a, b, finish, out, pitch);
  if (rows & 2) multiply_tile<2, N>(i, j, depth, a, b, finish, out, pitch);
  if (rows & 1) multiply_tile<1, N>(rows - 1, j, depth, a, b, finish, out, pitch);
}

// out[i * pitch + j] = the finished sum over k < depth of a(i, k) * b(j, k), for depth >= 1.
template <class Finish>
void multiply(Index rows, Index columns, Index depth, const Operand& a, const Operand& b,
              const Finish& finish, Vec* out, Index pitch) {
  // The tiles are about equally wide, since a narrow one has too few sums to hide the FMA's
  // latency.
  for (Index j = 0, tiles = ceil_div(columns, kTileColumns); tiles > 0; --tiles) {
    const auto take = [&](auto width) GF_LAMBDA {
      constexpr int N = decltype(width)::value;
      if constexpr (N <= kTileColumns) {
        if (columns - j <= (N - 1) * tiles) return false;
        multiply_columns<N>(rows, j, depth, a, b, finish, out, pitch);
        j += N;
      }
      return N <= kTileColumns;
    };
    take(Count<6>{}) || take(Count<5>{}) || take(Count<4>{}) || take(Count<3>{}) ||
        take(Count<2>{}) || take(Count<1>{});
  }
}

// The size of the blocks that cut `length` evenly, in whole tiles, into blocks of at most `most`.
GF_INLINE Index even_block(Index length, Index most, Index tile) {
  return ceil_div(ceil_div(length, ceil_div(length, most)), tile) * tile;
}

}  // namespace gf::GF_NAMESPACE
