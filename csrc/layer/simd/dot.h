// sum += the products of the values in a word of inputs and a word of weights, lane by lane.
//
// On x86 they are assembly. It keeps a sum in its own register, where GCC would move the sums about
// and spill some, and it needs no further target for AVX-512's extensions.
#pragma once

#include "../../simd/vec.h"

namespace gf::GF_NAMESPACE {

typedef std::int16_t Shorts __attribute__((vector_size(kLanes * 4)));

// The accumulator's type for a format.
template <Format kFormat>
using Sum = std::conditional_t<holds_integers(kFormat), Ints, Vec>;

// Signed 16-bit values, two to a lane.
GF_INLINE Ints dot_shorts(Ints sum, Bits x, Bits w) {
#if defined(GF_X86_INTRINSICS)
  Ints pairs;
  __asm__ volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(pairs)
                   : "v"(x), "v"(w));
  return sum;
#elif defined(__x86_64__) && GF_LANES == 4
  return sum + (Ints)_mm_madd_epi16((__m128i)x, (__m128i)w);
#else
  return sum + ((Ints)(x << 16) >> 16) * ((Ints)(w << 16) >> 16) +
         ((Ints)x >> 16) * ((Ints)w >> 16);
#endif
}

// Bytes are unsigned in x, and signed in w.
template <Format kFormat>
GF_INLINE Sum<kFormat> dot(Sum<kFormat> sum, Bits x, Bits w) {
#if defined(GF_X86_INTRINSICS)
#define GF_DOT(format, instruction)                                           \
  if constexpr (kFormat == Format::format) {                                  \
    __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w)); \
    return sum;                                                               \
  }
  GF_DOT(kFp32, "vfmadd231ps")
#if GF_LANES == 16
  GF_DOT(kBf16, "vdpbf16ps")
  GF_DOT(kInt16, "vpdpwssd")
  GF_DOT(kInt8, "vpdpbusd")
#endif
#undef GF_DOT
#endif
  if constexpr (kFormat == Format::kFp32) {
    return sum + (Vec)x * (Vec)w;
  } else if constexpr (kFormat == Format::kBf16) {
    const Vec high = sum + (Vec)(x & 0xFFFF0000u) * (Vec)(w & 0xFFFF0000u);
    return high + (Vec)(x << 16) * (Vec)(w << 16);
  } else if constexpr (kFormat == Format::kInt16) {
    return dot_shorts(sum, x, w);
  } else {
    const Ints even = dot_shorts(sum, x & 0x00FF00FFu, (Bits)((Shorts)(w << 8) >> 8));
    return dot_shorts(even, x >> 8 & 0x00FF00FFu, (Bits)((Shorts)w >> 8));
  }
}

#if GF_LANES == 8
// Two words of small bytes, whose products are added in 16 bits and widened together. A tile needs
// all 16 registers, and fits only if the ones stay in memory.
GF_INLINE Ints dot_two_words(Ints sum, const Bits (&x)[2], const Bits (&w)[2]) {
  static constexpr Shorts kOnes = Shorts{} + 1;
  Bits first, second;
  __asm__ volatile(
      "vpmaddubsw %5, %3, %1\n vpmaddubsw %6, %4, %2\n vpaddw %2, %1, %1\n"
      "vpmaddwd %7, %1, %1\n vpaddd %1, %0, %0"
      : "+x"(sum), "=&x"(first), "=&x"(second)
      : "x"(x[0]), "x"(x[1]), "x"(w[0]), "x"(w[1]), "m"(kOnes));
  return sum;
}
#endif

inline bool has_dot_instruction([[maybe_unused]] Format format) {
#if GF_LANES == 16 && defined(GF_X86_INTRINSICS)
  const X86Features& has = x86_features();
  return format == Format::kBf16 ? has.avx512_bf16 : holds_integers(format) && has.avx512_vnni;
#else
  return GF_LANES == 16 && format != Format::kFp32;  // a lowered build tests the tiles around them
#endif
}

}  // namespace gf::GF_NAMESPACE
