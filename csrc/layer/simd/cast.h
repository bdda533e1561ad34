// Casts or quantises rows of fp32 inputs to the format of the packed weights.
#pragma once

#include "dot.h"

namespace gf::GF_NAMESPACE {

// Stores the low bits of each lane.
template <class Element>
GF_INLINE void store_low(void* to, Bits v) {
#if defined(GF_X86_INTRINSICS) && GF_LANES == 8
  // GCC's own conversion takes three times as many instructions.
  constexpr bool kBytes = sizeof(Element) == 1;
  const __m256i picks = _mm256_set1_epi64x(kBytes ? 0x0C080400 : 0x0D0C090805040100);
  const __m256i lanes = kBytes ? _mm256_setr_epi32(0, 4, 0, 0, 0, 0, 0, 0)
                               : _mm256_setr_epi32(0, 1, 4, 5, 0, 0, 0, 0);
  const __m256i low = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8((__m256i)v, picks), lanes);
  std::memcpy(to, &low, kLanes * sizeof(Element));
#else
  typedef Element Elements __attribute__((vector_size(kLanes * sizeof(Element))));
  const Elements low = __builtin_convertvector(v, Elements);
  std::memcpy(to, &low, sizeof low);
#endif
}

// Rounds to nearest even, into the high 16 bits. NaNs are replaced first, since a full mantissa
// would carry into the sign.
GF_INLINE Bits rounded_to_bf16(Vec value) {
  const Bits bits = value == value ? (Bits)value : Bits{} + 0x7FC00000u;
  return bits + 0x7FFFu + (bits >> 16 & 1);
}

inline void cast_to_bf16(const float* x, Index width, char* to) {
  for (Index c = 0; c < width; c += kLanes) {
    store_low<std::uint16_t>(to + 2 * c, rounded_to_bf16(load(x + c)) >> 16);
  }
}

// Quantises one row. If a value is not finite, neither are the row's scale and its results.
template <class Element>
GF_INLINE RowScale quantize_row(const float* x, const float* factors, Index width, char* to) {
  constexpr bool kBytes = sizeof(Element) == 1;
  constexpr int kChains = kLanes == 16 ? 1 : 2;
  Vec high[kChains] = {}, low[kChains] = {}, squares[kChains] = {};
  for (Index c = 0; c < width; c += kChains * kLanes) {
    unrolled<kChains>([&](int i) GF_LAMBDA {
      const Vec value = load(x + c + i * kLanes) * load(factors + c + i * kLanes);
      high[i] = max(high[i], value);
      low[i] = low[i] < value ? low[i] : value;
      squares[i] += value * (kBytes ? Vec{} : value);
    });
  }
  const float top = max_lanes(max(high[0], high[kChains - 1]));
  const float bottom = max_lanes(max(-low[0], -low[kChains - 1]));
  const float sum = sum_lanes(kChains == 1 ? squares[0] : squares[0] + squares[kChains - 1]);
  // Rounding adds at most half of sqrt(kMaxPackedInputs) to the norm, which must stay below 46340.
  const float step =
      kBytes ? (top + bottom) * (1.0f / 255)
             : std::max(std::max(top, bottom) * (1.0f / 32767), std::sqrt(sum) * (1.0f / 46000));
  const float unit = std::max(step, std::numeric_limits<float>::min()) + sum * 0;
  const float zero = kBytes ? -bottom : 0, inverse = 1 / unit;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  constexpr float kRound = 12582912.0f;
  for (Index c = 0; c < width; c += kLanes) {
    const Vec value = load(x + c) * load(factors + c);
    store_low<Element>(to + c * sizeof(Element), (Bits)((value - zero) * inverse + kRound));
  }
  return {unit, zero};
}

inline void cast_rows(const Packed& weights, Index rows, Rows<const float> x,
                      Rows<std::uint32_t> to, RowScale* scales) {
  const Format format = weights.format;
  const Index width = weights.inputs;
  for (Index r = 0; r < rows; ++r) {
    const float* const row = x.data + r * x.stride;
    char* const bytes = reinterpret_cast<char*>(to.data + r * to.stride);
    if (format == Format::kBf16) {
      cast_to_bf16(row, width, bytes);
    } else if (format == Format::kInt16) {
      scales[r] = quantize_row<std::uint16_t>(row, weights.input_scale, width, bytes);
    } else {
      scales[r] = quantize_row<std::uint8_t>(row, weights.input_scale, width, bytes);
    }
  }
}

}  // namespace gf::GF_NAMESPACE
