// All kernels for one instruction set. The includer defines GF_NAMESPACE and GF_LANES.
#pragma once

#include "attention_backward.h"
#include "attention_forward.h"
#include "floyd_warshall.h"
#include "linear.h"
#include "rowwise.h"

namespace gf::GF_NAMESPACE {

// constexpr, so that no code of this instruction set runs while the library loads.
constexpr Isa describe(const char* name) {
  return {name,
          kLanes,
          kPanelVectors,
          floyd_warshall,
          attention_forward,
          attention_backward,
          add_norm_forward,
          add_norm_backward,
          gelu,
          multiply_panel<>};
}

}  // namespace gf::GF_NAMESPACE
