// A stack of encoder layers for inference, on packed weights.
#pragma once

#include <vector>

#include "../layer/packed.h"

namespace gf {

struct Norm {
  const float *weight, *bias;  // null for no LayerNorm
  float epsilon;
};

struct FrozenLayer {
  Index heads, dim;
  // If set, the features of q, k, v and attention's output are ordered [heads / group, dim, group]
  // and not [heads, dim], so that a vector of heads is one load.
  Index group;
  Packed qkv_proj;  // outputs k, v and the scaled q in this order, each padded
  Packed out_proj, fc1, fc2;
  Norm attn_norm, ffn_norm;
  Activation activation;
  bool pre_norm;
};

// The `group` that suits this processor, or 0 if attention is faster in the usual order.
Index folded_group(Index heads);

// `relations` holds the bias table and the pairs, and has the same heads and dim as the layers.
// `pair_bias` is [pairs, heads] or null. x and `out` are [tokens, width]. With `vnodes_only`, `out`
// is [graphs, width]: each graph's first token, or zeros for an empty graph. A graph's result
// depends neither on the rest of its batch nor on the team's size.
void run_frozen_layers(const std::vector<FrozenLayer>& layers, Index width, Attention relations,
                       const float* pair_bias, const float* x, bool vnodes_only, float* out,
                       Team& team);

}  // namespace gf
