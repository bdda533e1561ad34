// Compiles this folder's kernels for the includer's instruction set.
#pragma once

// clang-format off
#include "../kernels.h"
#include "../../simd/begin.h"
#include "backward.h"
#include "forward.h"
#include "keys/backward.h"
#include "keys/forward.h"
#include "../../simd/end.h"
// clang-format on

template <>
const gf::AttentionKernels& gf::compiled<gf::AttentionKernels, GF_LANES>() {
  namespace own = GF_NAMESPACE;
  static constexpr AttentionKernels kKernels{
      {own::attention_forward, own::attention_backward},
      {own::keys::attention_forward, own::keys::attention_backward}};
  return kKernels;
}
