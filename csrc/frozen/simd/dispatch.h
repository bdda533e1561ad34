// Compiles this folder's kernels for the includer's instruction set.
#pragma once

// clang-format off
#include "../kernels.h"
#include "../../simd/begin.h"
#include "attend.h"
#include "../../simd/end.h"
// clang-format on

template <>
const gf::FrozenKernels& gf::compiled<gf::FrozenKernels, GF_LANES>() {
  namespace own = GF_NAMESPACE::frozen;
  static constexpr FrozenKernels kKernels{own::attend_folded<>};
  return kKernels;
}
