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
      {{own::attention_forward<false>, own::attention_backward<false>},
       {own::attention_forward<true>, own::attention_backward<true>}},
      {{own::keys::attention_forward<false>, own::keys::attention_backward<false>},
       {own::keys::attention_forward<true>, own::keys::attention_backward<true>}}};
  return kKernels;
}
