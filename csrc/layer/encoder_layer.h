// The forward and backward pass of a whole encoder layer.
#pragma once

#include "linear.h"

namespace gf {

// A layer's weights, or their gradients. A linear layer's bias may be null, and so may any
// gradient.
template <class T>
struct LayerWeights {
  WeightAndBias<T> q_proj, k_proj, v_proj, out_proj, fc1, fc2, attn_norm, ffn_norm;
};

struct EncoderLayer {
  Attention attention;  // without q, k, v, out and stats
  Index hidden;         // the feed-forward block's width
  LayerWeights<const float> weights;
  Format format;  // of the matmuls: fp32 or bf16. Everything else is in fp32
  float attention_epsilon, ffn_epsilon;
  bool pre_norm;
  bool relu;  // use ReLU instead of GELU
  Dropout after_attention, after_activation, after_feed_forward;
  const float* x;  // [tokens, width]
  float* saved;    // [tokens, saved_per_token]: written by forward for backward; or null
  // If set, the 1 to `tokens` tokens whose results are wanted. After attention only these rows are
  // computed, and the dropout masks number them from zero.
  const Index* chosen;
  Index chosen_count;

  Index results() const { return chosen ? chosen_count : attention.tokens; }
  Index width() const { return attention.heads * attention.dim; }
  Index saved_per_token() const { return 6 * width() + hidden + 2 * attention.heads + 2; }
};

struct LayerGradients {
  const float* out;  // [results, width]
  float* x;          // [tokens, width]
  float* table;      // [relations, heads]; null if it needs none
  bool distinct_ids;
  LayerWeights<float> weights;
};

// The result does not depend on the team's size.
void layer_forward(EncoderLayer layer, float* out, Team& team);

// The result depends on the team's size, but not on timing.
void layer_backward(EncoderLayer layer, const LayerGradients& gradients, Team& team);

}  // namespace gf
