// The steps of a layer. Either the whole team shares each step, or each thread takes microbatches
// through all steps.
#include "encoder_layer.h"

#include <algorithm>
#include <vector>

#include "../base/errors.h"
#include "../base/scratch.h"
#include "microbatch.h"
#include "rowwise.h"

namespace gf {
namespace {

using Weights = WeightAndBias<const float>;

// Every microbatch reads all weights, so it needs enough tokens to amortise that.
constexpr Index kMinMicrobatchTokens = 48, kMaxMicrobatchTokens = 192;
// Each thread sums its own copy of the weights' gradients, which has to fit its cache.
constexpr Index kMaxPrivateWeights = 1 << 19;

// What forward saves for backward. The LayerNorms' outputs and the activations are recomputed.
struct Saved {
  struct Norm {
    float *normalized, *inverse_std;
  };

  // Each array has a row for all of the layer's tokens. This points at those from `first` on.
  Saved(const EncoderLayer& p, float* memory, Index first) {
    const auto take = [&](Index per_token) {
      float* const rows = memory + first * per_token;
      memory += p.attention.tokens * per_token;
      return rows;
    };
    qkv = take(3 * p.width());
    for (float** rows : {&attended, &attn_norm.normalized, &ffn_norm.normalized})
      *rows = take(p.width());
    fc1_out = take(p.hidden);
    stats = take(2 * p.attention.heads);
    attn_norm.inverse_std = take(1);
    ffn_norm.inverse_std = take(1);
  }

  Attention attention(const EncoderLayer& p) const {
    Attention a = p.attention;
    const Index width = p.width();
    a.q = {qkv, 3 * width}, a.k = {qkv + width, 3 * width}, a.v = {qkv + 2 * width, 3 * width};
    a.out = {attended, width};
    a.stats = stats;
    return a;
  }

  float *qkv, *attended, *fc1_out, *stats;
  Norm attn_norm, ffn_norm;
};

enum Linear { kQkvProj, kOutProj, kFc1, kFc2 };

// In the order of Linear.
template <class T>
std::vector<Linears<T>> linears_of(const EncoderLayer& p, const LayerWeights<T>& w) {
  return {{p.width(), p.width(), {w.q_proj, w.k_proj, w.v_proj}},
          {p.width(), p.width(), {w.out_proj}},
          {p.width(), p.hidden, {w.fc1}},
          {p.hidden, p.width(), {w.fc2}}};
}

// The layer's four weight matrices, packed for one pass and shared by all microbatches.
class PackedWeights {
 public:
  PackedWeights(const EncoderLayer& p, Pass pass, Team& team)
      : linears_(linears_of(p, p.weights)),
        memory_(bytes(p.format)),
        packed_(pack_linears(linears_, p.format, pass, static_cast<float*>(memory_.data()), team)) {
  }

  void apply(Linear which, Index rows, const float* x, float* out, bool adds, Team& team) const {
    const Packed& m = packed_[which];
    multiply({m, rows, {x, m.inputs}, {out, m.outputs}, adds}, team);
  }

 private:
  Index bytes(Format format) const {
    Index floats = 0;
    for (const auto& set : linears_) floats += packed_size(set, format);
    return sizeof(float) * floats;
  }

  std::vector<Linears<const float>> linears_;
  Scratch memory_;
  std::vector<Packed> packed_;
};

EncoderLayer share_of(EncoderLayer p, const Microbatch& micro) {
  p.attention = micro.of(p.attention);
  p.x += micro.first_token * p.width();
  for (Dropout* dropout : {&p.after_attention, &p.after_activation, &p.after_feed_forward}) {
    *dropout = dropout->from_token(micro.first_token);
  }
  return p;
}

void add_to(float* sums, const float* terms, Index count) {
  for (Index i = 0; i < count; ++i) sums[i] += terms[i];
}

// The rows that are computed after attention. A subset is gathered into `spare`.
const float* chosen_rows(const EncoderLayer& p, const float* all, float* spare) {
  if (!p.chosen) return all;
  for (Index r = 0; r < p.chosen_count; ++r) {
    std::copy_n(all + p.chosen[r] * p.width(), p.width(), spare + r * p.width());
  }
  return spare;
}

// The backward pass of chosen_rows: scatters the gradients to their tokens, in place.
void spread_rows(const EncoderLayer& p, float* rows, float* spare) {
  if (!p.chosen) return;
  std::copy_n(rows, p.chosen_count * p.width(), spare);
  std::fill_n(rows, p.attention.tokens * p.width(), 0.0f);
  for (Index r = 0; r < p.chosen_count; ++r) {
    add_to(rows + p.chosen[r] * p.width(), spare + r * p.width(), p.width());
  }
}

// If `saved` is null, the intermediate results live in scratch memory.
void forward_steps(const EncoderLayer& p, const PackedWeights& packed, const Saved* saved,
                   float* out, Team& team) {
  Index rows = p.attention.tokens;
  const Index width = p.width(), area = rows * width;
  const Index own = 2 * area + rows * p.hidden;
  const Scratch scratch(sizeof(float) * (own + (saved ? 0 : rows * p.saved_per_token())));
  float* const branch = static_cast<float*>(scratch.data());
  float *const state = branch + area, *const spare = state + area;
  const Saved at = saved ? *saved : Saved(p, branch + own, 0);
  float* const activated = saved ? spare : at.fc1_out;
  const LayerWeights<const float>& w = p.weights;

  const auto linear = [&](Linear which, const float* x, float* to) {
    packed.apply(which, rows, x, to, false, team);
  };
  const auto add_norm = [&](const float* x, const float* added, const Dropout& dropout,
                            const Weights& norm, float epsilon, const Saved::Norm& stats,
                            float* to) {
    add_norm_forward({rows, width, x, added, norm.weight, norm.bias, epsilon, dropout, to,
                      saved ? stats.normalized : nullptr, stats.inverse_std},
                     team);
  };

  if (p.pre_norm)
    add_norm(p.x, nullptr, {}, w.attn_norm, p.attention_epsilon, at.attn_norm, branch);
  linear(kQkvProj, p.pre_norm ? branch : p.x, at.qkv);
  attention_forward(at.attention(p), team);
  rows = p.results();
  linear(kOutProj, chosen_rows(p, at.attended, state), branch);
  add_norm(chosen_rows(p, p.x, state), branch, p.after_attention,
           p.pre_norm ? Weights{} : w.attn_norm, p.attention_epsilon, at.attn_norm, state);

  if (p.pre_norm) {
    add_norm(state, nullptr, {}, w.ffn_norm, p.ffn_epsilon, at.ffn_norm, branch);
  }
  linear(kFc1, p.pre_norm ? branch : state, at.fc1_out);
  gelu({rows, p.hidden, at.fc1_out, nullptr, p.after_activation, activated, nullptr, p.relu}, team);
  linear(kFc2, activated, branch);
  add_norm(state, branch, p.after_feed_forward, p.pre_norm ? Weights{} : w.ffn_norm, p.ffn_epsilon,
           at.ffn_norm, out);
}

// Writes the gradients of x and the table. The weights' gradients are accumulated if `adds`.
void backward_steps(const EncoderLayer& p, const PackedWeights& packed, const Saved& saved,
                    const LayerGradients& g, bool adds, Team& team) {
  Index rows = p.results();
  const Index width = p.width(), area = p.attention.tokens * width;
  const Index wide_area = p.attention.tokens * std::max(3 * width, 2 * p.hidden);
  const Scratch scratch(sizeof(float) * (3 * area + wide_area));
  float* const grad_branch = static_cast<float*>(scratch.data());
  float *const grad_normed = grad_branch + area, *const normed = grad_normed + area;
  float *const grad_hidden = normed + area, *const activated = grad_hidden + rows * p.hidden;
  const LayerWeights<const float>& w = p.weights;
  const LayerWeights<float>& d = g.weights;

  const std::vector<Linears<float>> gradients = linears_of(p, d);
  const auto sum_weights = [&](Linear which, const float* x, const float* grad_out) {
    weight_gradients(gradients[which], adds, p.format, rows, x, grad_out, team);
  };
  const auto linear = [&](Linear which, const float* x, const float* grad_out, float* grad_x,
                          bool adds_to_x) {
    sum_weights(which, x, grad_out);
    packed.apply(which, rows, grad_out, grad_x, adds_to_x, team);
  };
  // The backward pass of a LayerNorm and the residual sum before it. With pre_norm, the LayerNorm
  // is on a branch of the residual stream. Afterwards g.x holds the stream's gradient, and
  // grad_branch that of the next branch.
  const auto add_norm = [&](const float* grad_out, const float* bypass, const Weights& norm,
                            const Saved::Norm& stats, const WeightAndBias<float>& sums,
                            const Dropout& dropout) {
    add_norm_backward({rows, width, nullptr, nullptr, norm.weight, nullptr, 0, dropout, nullptr,
                       stats.normalized, stats.inverse_std},
                      {grad_out, g.x, grad_branch, sums.weight, sums.bias, bypass, adds}, team);
  };
  const auto norm_output = [&](const Weights& norm, const Saved::Norm& stats) {
    scale_shift({rows, width, stats.normalized, norm.weight, norm.bias, normed}, team);
    return normed;
  };

  add_norm(g.out, nullptr, p.pre_norm ? Weights{} : w.ffn_norm, saved.ffn_norm, d.ffn_norm,
           p.after_feed_forward);
  packed.apply(kFc2, rows, grad_branch, grad_hidden, false, team);
  gelu({rows, p.hidden, saved.fc1_out, grad_hidden, p.after_activation, grad_hidden, activated,
        p.relu},
       team);
  sum_weights(kFc2, activated, grad_branch);
  if (p.pre_norm) {
    linear(kFc1, norm_output(w.ffn_norm, saved.ffn_norm), grad_hidden, grad_normed, false);
    add_norm(grad_normed, g.x, w.ffn_norm, saved.ffn_norm, d.ffn_norm, p.after_attention);
  } else {
    linear(kFc1, norm_output(w.attn_norm, saved.attn_norm), grad_hidden, g.x, true);
    add_norm(g.x, nullptr, w.attn_norm, saved.attn_norm, d.attn_norm, p.after_attention);
  }

  float *const grad_attended = grad_normed, *const grad_qkv = grad_hidden;
  linear(kOutProj, chosen_rows(p, saved.attended, normed), grad_branch, grad_attended, false);
  for (float* gradient : {grad_attended, g.x}) spread_rows(p, gradient, normed);
  rows = p.attention.tokens;
  AttentionGradients through{};
  through.out = {grad_attended, width};
  through.q = {grad_qkv, 3 * width};
  through.k = {grad_qkv + width, 3 * width};
  through.v = {grad_qkv + 2 * width, 3 * width};
  through.table = g.table;
  through.distinct_ids = g.distinct_ids;
  attention_backward(saved.attention(p), through, team);
  if (p.pre_norm) {
    linear(kQkvProj, norm_output(w.attn_norm, saved.attn_norm), grad_qkv, grad_normed, false);
    add_norm(grad_normed, g.x, w.attn_norm, saved.attn_norm, d.attn_norm, {});
  } else {
    linear(kQkvProj, p.x, grad_qkv, g.x, true);
  }
}

// The gradients that are sums over all tokens, with their sizes.
std::vector<std::pair<float**, Index>> summed_arrays(const EncoderLayer& p, LayerGradients& g) {
  std::vector<std::pair<float**, Index>> arrays;
  const auto add = [&](WeightAndBias<float>& sums, Index outputs, Index inputs) {
    if (sums.weight) arrays.push_back({&sums.weight, outputs * inputs});
    if (sums.bias) arrays.push_back({&sums.bias, outputs});
  };
  LayerWeights<float>& d = g.weights;
  for (WeightAndBias<float>* linear : {&d.q_proj, &d.k_proj, &d.v_proj, &d.out_proj})
    add(*linear, p.width(), p.width());
  add(d.fc1, p.hidden, p.width());
  add(d.fc2, p.width(), p.hidden);
  for (WeightAndBias<float>* norm : {&d.attn_norm, &d.ffn_norm}) add(*norm, p.width(), 1);
  if (g.table) arrays.push_back({&g.table, p.attention.relations * p.attention.heads});
  return arrays;
}

// The backward pass of one thread's microbatches, in order. Their gradients are summed in `sums`.
void backward_share(const EncoderLayer& p, const PackedWeights& packed,
                    const std::vector<Microbatch>& microbatches, const LayerGradients& sums,
                    Team& team) {
  Team alone(1, [&] { team.checkpoint(); });
  const Index table_size = sums.table ? p.attention.relations * p.attention.heads : 0;
  std::vector<float> table(microbatches.size() > 1 ? table_size : 0);
  for (const Microbatch& micro : microbatches) {
    const bool adds = &micro != &microbatches.front();
    LayerGradients own = sums;
    own.out += micro.first_token * p.width();
    own.x += micro.first_token * p.width();
    if (adds && sums.table) own.table = table.data();
    backward_steps(share_of(p, micro), packed, Saved(p, p.saved, micro.first_token), own, adds,
                   alone);
    if (adds) add_to(sums.table, table.data(), table_size);
  }
}

std::vector<std::vector<Microbatch>> plan_microbatches(const EncoderLayer& p, const Team& team) {
  check_sizes(p.attention);
  require(p.attention.tokens > 0, "there must be a token");
  if (p.chosen) {
    require(p.chosen_count > 0 && p.chosen_count <= p.attention.tokens, "rows must list 1 to ",
            p.attention.tokens, " tokens");
    for (Index r = 0; r < p.chosen_count; ++r) {
      require(p.chosen[r] >= 0 && p.chosen[r] < p.attention.tokens, "rows[", r, "] is ",
              p.chosen[r], ", but there are ", p.attention.tokens, " tokens");
    }
    return {};
  }
  const Index token_cost = p.width() + p.hidden / 2;
  return assign_microbatches(p.attention, {kMinMicrobatchTokens, kMaxMicrobatchTokens, token_cost},
                             team.size());
}

}  // namespace

void layer_forward(EncoderLayer p, float* out, Team& team) {
  const std::vector<std::vector<Microbatch>> shares = plan_microbatches(p, team);
  const std::vector<float> table = widen_table(p.attention);
  const PackedWeights packed(p, Pass::kForward, team);
  const auto steps = [&](const EncoderLayer& part, Index first, Team& workers) {
    if (!p.saved) return forward_steps(part, packed, nullptr, out + first * p.width(), workers);
    const Saved saved(p, p.saved, first);
    forward_steps(part, packed, &saved, out + first * p.width(), workers);
  };
  if (shares.empty()) return steps(p, 0, team);
  for_each_microbatch(shares, team, [&](const Microbatch& micro, Team& alone) {
    steps(share_of(p, micro), micro.first_token, alone);
  });
}

void layer_backward(EncoderLayer p, const LayerGradients& gradients, Team& team) {
  std::vector<std::vector<Microbatch>> shares = plan_microbatches(p, team);
  const std::vector<float> table = widen_table(p.attention);
  const PackedWeights packed(p, Pass::kBackward, team);
  while (!shares.empty() && shares.back().empty()) shares.pop_back();
  // Every microbatch also adds up the table's whole gradient, which is too slow for a large table.
  const bool few_relations = p.attention.relations <= kMaxMicrobatchTokens * 64;
  const bool few_weights = p.width() * (4 * p.width() + 2 * p.hidden) <= kMaxPrivateWeights;
  if (shares.empty() || !few_weights || (gradients.table && !few_relations)) {
    return backward_steps(p, packed, Saved(p, p.saved, 0), gradients, false, team);
  }

  // The first thread sums into the result, and every other thread into a copy of its own.
  LayerGradients result = gradients;
  const auto totals = summed_arrays(p, result);
  Index floats = 0;
  for (const auto& [array, size] : totals) floats += padded(size);
  std::vector<LayerGradients> sums(shares.size(), gradients);
  const Scratch copies(sizeof(float) * floats * (shares.size() - 1));
  std::vector<std::vector<std::pair<float**, Index>>> parts;
  float* next = static_cast<float*>(copies.data());
  for (std::size_t share = 1; share < shares.size(); ++share) {
    for (const auto& [array, size] : parts.emplace_back(summed_arrays(p, sums[share]))) {
      *array = next;
      next += padded(size);
    }
  }
  team.run(shares.size(),
           [&](Index share) { backward_share(p, packed, shares[share], sums[share], team); });
  team.run(parts.empty() ? 0 : totals.size(), [&](Index i) {
    for (const auto& part : parts) add_to(*totals[i].first, *part[i].first, totals[i].second);
  });
}

}  // namespace gf
