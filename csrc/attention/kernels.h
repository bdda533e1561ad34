// This folder's SIMD kernels, compiled once per instruction set.
#pragma once

#include "../simd/isa.h"
#include "attention.h"

namespace gf {

// Whether heads that fill half of a vector leave the other half to the next query. Only the
// widest vectors do that, since half of a narrower one is too few heads for a preset.
constexpr bool pairs_queries(Index heads, Index lanes) { return lanes == 16 && heads == 8; }

// Where a task's gradients of the keys and values go.
struct KeyGradients {
  KeyGradients(const Attention& problem, const AttentionGradients& gradients,
               const AttentionTask& task)
      : k(gradients.k), v(gradients.v) {
    if (!gradients.partial) return;
    const Index width = problem.heads * problem.dim;
    k = {gradients.partial, width};
    v = {gradients.partial + task.size * width, width};
    first_row = -task.first_token;  // that buffer starts at the graph's first token
  }

  Rows<float> k, v;
  Index first_row = 0;
};

struct AttentionKernel {
  void (*forward)(const Attention&, const AttentionTask&, Team&);
  void (*backward)(const Attention&, const AttentionGradients&, const AttentionTask&, Team&);
};

// The two attention kernels, named after what their vector lanes hold. Each is compiled without
// and with support for factors.
struct AttentionKernels {
  AttentionKernel heads[2], keys[2];
};

}  // namespace gf
