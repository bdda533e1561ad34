// Everything that the kernels include from outside simd/. It comes before the target pragma, so
// that inline functions shared with other files are never compiled for a wider instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "../isa.h"

#define GF_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define GF_BEGIN_TARGET(features) \
  GF_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GF_END_TARGET GF_PRAGMA(clang attribute pop)
#else
#define GF_BEGIN_TARGET(features) \
  GF_PRAGMA(GCC push_options)     \
  GF_PRAGMA(GCC target(features))
#define GF_END_TARGET GF_PRAGMA(GCC pop_options)
#endif

#define GF_INLINE inline __attribute__((always_inline))
#define GF_LAMBDA __attribute__((always_inline))
#define GF_UNROLL GF_PRAGMA(GCC unroll 32)
