// Compiles this folder's kernels for the includer's instruction set.
#pragma once

// clang-format off
#include "../kernels.h"
#include "../../simd/begin.h"
#include "floyd_warshall.h"
#include "../../simd/end.h"
// clang-format on

template <>
const gf::GraphKernels& gf::compiled<gf::GraphKernels, GF_LANES>() {
  namespace own = GF_NAMESPACE;
  static constexpr GraphKernels kKernels{own::floyd_warshall, own::rank_nodes};
  return kKernels;
}
