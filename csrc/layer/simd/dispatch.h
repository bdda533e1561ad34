// Compiles this folder's kernels for the includer's instruction set.
#pragma once

// clang-format off
#include "../kernels.h"
#include "../../simd/x86.h"
#include "../../simd/begin.h"
#include "pack.h"
#include "matmul.h"
#include "rowwise.h"
#include "../../simd/end.h"
// clang-format on

template <>
const gf::LayerKernels& gf::compiled<gf::LayerKernels, GF_LANES>() {
  namespace own = GF_NAMESPACE;
  static constexpr LayerKernels kKernels{
      own::has_dot_instruction, own::pack_rows,      own::pack_columns,
      own::cast_rows,           own::multiply_block, own::add_norm_forward,
      own::add_norm_backward,   own::gelu,           own::scale_shift};
  return kKernels;
}
