// Matmuls with packed weights. A tile's sums stay in registers over the whole depth.
#pragma once

#include "activate.h"
#include "dot.h"

namespace gf::GF_NAMESPACE {

// Keeps GCC from rewriting a loop's addresses, for which it runs out of registers.
template <class T>
GF_INLINE T opaque(T value) {
  __asm__("" : "+r"(value));
  return value;
}

// kStepOf is the distance between a row's consecutive words of inputs: 1, or kPanel in panels.
template <Format kFormatOf, Index kStepOf = 1>
struct Arithmetic {
  static constexpr Format kFormat = kFormatOf;
  static constexpr Index kStep = kStepOf;
  static constexpr int kWords = kFormat == Format::kSmallInt8 ? 2 : 1;
  // A tile's sums, its weights and one row's inputs fill the registers.
  static constexpr int kVectors = kLanes == 16 ? 3 : 2;
  static constexpr int kRows = kLanes == 16 ? 8 : values_per_word(kFormat) == 4 ? 4 : 6;

  static GF_INLINE Sum<kFormat> add(Sum<kFormat> sum, const Bits (&x)[kWords],
                                    const Bits (&w)[kWords]) {
#if GF_LANES == 8
    if constexpr (kWords == 2) return dot_two_words(sum, x, w);
#endif
    return dot<kFormat>(sum, x[0], w[0]);
  }
};

// Prefetches the next weights, a few cache lines in each step of each tile.
struct Ahead {
  static constexpr int kLines = kLanes == 16 ? 4 : 1;  // enough for a molecule's 24 rows
  std::uintptr_t address, pace;
  Index depth;
};

template <class A, int M, int N>
GF_INLINE void store_tile(const MatmulBlock& block, Index row, Index column,
                          const Sum<A::kFormat> (&sums)[M][N]) {
  const Matmul& p = block.matmul;
  const Index pitch = p.out.stride;
  const bool adds = p.adds;
  float* out = p.out.data + row * pitch + column;
  const float *const scale = p.weights.scale, *const weight_sums = p.weights.sum;
  const RowScale* const scales = block.scales;
  Vec bias[N];
  unrolled<N>([&](int n) GF_LAMBDA {
    bias[n] = p.weights.bias ? load(p.weights.bias + column + n * kLanes) : Vec{};
  });
  unrolled<M>([&](int m) GF_LAMBDA {
    unrolled<N>([&](int n) GF_LAMBDA {
      Vec y = bias[n];
      if constexpr (holds_integers(A::kFormat)) {
        const Index at = column + n * kLanes;
        const RowScale x = scales[row + m];
        if (values_per_word(A::kFormat) == 4) y += load(weight_sums + at) * x.zero;
        y += __builtin_convertvector(sums[m][n], Vec) * (load(scale + at) * x.unit);
      } else {
        y = sums[m][n] + (adds ? load(out + n * kLanes) : y);
      }
      store(out + n * kLanes, y);
    });
    out = opaque(out + pitch);
  });
}

template <class A, int M, int N>
__attribute__((noinline)) void multiply_tile(const MatmulBlock& block, Index row, Index column,
                                             Ahead& ahead) {
  const Matmul& p = block.matmul;
  const Index depth = ahead.depth, next_vector = kLanes == kPanel ? depth * kPanel : kLanes;
  const auto lane_of = [&](const std::uint32_t* panels, Index i) GF_LAMBDA {
    return panels + (i & -kPanel) * depth + (i & (kPanel - 1));
  };
  const std::uint32_t *words = lane_of(p.weights.words, column), *x[M];
  const float* out = p.out.data + row * p.out.stride + column;
  Sum<A::kFormat> sums[M][N];
  unrolled<M>([&](int m) GF_LAMBDA {
    const Rows<const std::uint32_t>& all = block.x;
    x[m] = A::kStep == 1 ? all.data + (row + m) * all.stride : lane_of(all.data, row + m);
    x[m] = opaque(x[m]);
    unrolled<N>([&](int n) GF_LAMBDA {
      sums[m][n] = Sum<A::kFormat>{};
      __builtin_prefetch(out + n * kLanes);
    });
    out = opaque(out + p.out.stride);
  });
  Index at = 0;
  std::uintptr_t next = ahead.address;
  do {
    const std::uint32_t* panels[N];
    unrolled<N>([&](int n) GF_LAMBDA {
      panels[n] =
          n == 0 || kLanes < kPanel ? words + n * next_vector : opaque(panels[n - 1] + next_vector);
    });
    unrolled<4 / A::kWords>([&](int step) GF_LAMBDA {
      const int k = step * A::kWords;
      Bits w[N][A::kWords];
      unrolled<N * A::kWords>([&](int i) GF_LAMBDA {
        const int n = i / A::kWords, word = i % A::kWords;
        w[n][word] = load<Bits>(panels[n] + (k + word) * kPanel);
      });
      unrolled<M>([&](int m) GF_LAMBDA {
        Bits inputs[A::kWords];
        unrolled<A::kWords>([&](int word) GF_LAMBDA {
          inputs[word] = Bits{} + load<std::uint32_t>(x[m] + at + (k + word) * A::kStep);
        });
        unrolled<N>([&](int n) GF_LAMBDA { sums[m][n] = A::add(sums[m][n], inputs, w[n]); });
      });
    });
    unrolled<Ahead::kLines>([&](int line) GF_LAMBDA {
      __builtin_prefetch(reinterpret_cast<const void*>(next + 64 * line), 0, 2);
    });
    next = opaque(next + ahead.pace);
    words = opaque(words + 4 * kPanel);
    at = opaque(at + 4 * A::kStep);
  } while (at != depth * A::kStep);
#if defined(GF_X86_INTRINSICS)  // without this, GCC copies each sum twice in every turn of the loop
  unrolled<M * N>([&](int i) GF_LAMBDA { __asm__ volatile("" : "+v"(sums[i / N][i % N])); });
#endif
  ahead.address = next;
  store_tile<A>(block, row, column, sums);
}

template <class A, int N>
void multiply_vectors(const MatmulBlock& block, Index column) {
  const Matmul& p = block.matmul;
  constexpr Index kPanels = ceil_div(N * kLanes, kPanel);
  const Index depth = p.weights.depth(), steps = ceil_div(p.rows, A::kRows) * (depth / 4);
  const Index bytes = kPanels * kPanel * depth * 4;
  // If the tiles are too few to prefetch everything, the hardware's prefetcher does better alone.
  const Index pace = ceil_div(bytes, steps);
  Ahead ahead{reinterpret_cast<std::uintptr_t>(p.weights.words + column / kPanel * kPanel * depth),
              static_cast<std::uintptr_t>(pace <= 64 * Ahead::kLines ? pace : 0), depth};
  ahead.address += bytes;
  Index row = 0;
  const auto tiles = [&](auto height) GF_LAMBDA {
    // Two tiles of 4 rows beat one of 6 and one of 2, whose sums are too few to hide their latency.
    for (; row + height <= p.rows && (height != 6 || p.rows - row != 8); row += height) {
      multiply_tile<A, decltype(height)::value, N>(block, row, column, ahead);
    }
  };
  if constexpr (A::kRows > 4) tiles(std::integral_constant<int, A::kRows>{});
  tiles(std::integral_constant<int, 4>{});
  tiles(std::integral_constant<int, 2>{});
  if constexpr (A::kStep == 1) tiles(std::integral_constant<int, 1>{});
  for (int n = 0; n < N && p.activation != Activation::kNone; ++n) {
    activate(p.activation, p.rows, {p.out.data + column + n * kLanes, p.out.stride});
  }
}

template <class A>
void multiply_with(const MatmulBlock& block) {
  const Index outputs = block.matmul.weights.outputs;
  for (Index column = 0; column < outputs; column += A::kVectors * kLanes) {
    if constexpr (kLanes == kPanel) {
      if (outputs - column == kLanes) return multiply_vectors<A, 1>(block, column);
      if (outputs - column == 2 * kLanes) return multiply_vectors<A, 2>(block, column);
    }
    multiply_vectors<A, A::kVectors>(block, column);
  }
}

inline void multiply_block(const MatmulBlock& block) {
  const auto with = [&](auto arithmetic) GF_LAMBDA { multiply_with<decltype(arithmetic)>(block); };
  const bool panels = block.matmul.x_panels != nullptr;
  switch (block.matmul.weights.format) {
    case Format::kFp32:
      return panels ? with(Arithmetic<Format::kFp32, kPanel>{}) : with(Arithmetic<Format::kFp32>{});
    case Format::kBf16:
      return panels ? with(Arithmetic<Format::kBf16, kPanel>{}) : with(Arithmetic<Format::kBf16>{});
    case Format::kInt16:
      return with(Arithmetic<Format::kInt16>{});
    case Format::kInt8:
      return with(Arithmetic<Format::kInt8>{});
    case Format::kSmallInt8:
      return with(Arithmetic<(kLanes == 8 ? Format::kSmallInt8 : Format::kInt8)>{});
  }
}

}  // namespace gf::GF_NAMESPACE
