// Either each thread takes microbatches through all layers, or the whole team shares each step.
#include "layers.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "../base/errors.h"
#include "../base/scratch.h"
#include "../layer/microbatch.h"
#include "../layer/rowwise.h"
#include "kernels.h"

namespace gf {
namespace {

// A microbatch's states should fit the L2 cache. But each one reads all weights, and a wide model's
// come from memory, which takes more tokens to amortise.
constexpr MicrobatchLimits kNarrowLimits{12, 96, 0}, kWideLimits{48, 192, 0};
constexpr Index kMaxNarrowWidth = 256;
constexpr Index kTaskQueries = 48, kMinThreadedPairs = 1 << 17;

// Rows that lie a multiple of 1 KB apart would crowd into a few sets of the caches.
Index pitch_for(Index width) { return padded(width) + (padded(width) % 256 ? 0 : kPanel); }

void copy_row(Rows<const float> from, Index row, Rows<float> to, Index to_row, Index width) {
  std::memmove(to.data + to_row * to.stride, from.data + row * from.stride, sizeof(float) * width);
}

// Copies x's rows, skipping most duplicates. Returns each row's new index, which never exceeds its
// old one.
std::vector<Index> copy_distinct(Rows<const float> x, Index rows, Index width, Rows<float> to) {
  constexpr int kSlotBits = 10;
  std::vector<Index> places(rows), slots(1 << kSlotBits, -1);
  Index count = 0;
  for (Index r = 0; r < rows; ++r) {
    const float* const row = x.data + r * x.stride;
    std::uint64_t start;
    std::memcpy(&start, row, sizeof start);  // padding makes a row longer than that
    Index& slot = slots[start * 0x9E3779B97F4A7C15u >> (64 - kSlotBits)];
    if (slot < 0 || std::memcmp(to.data + slot * to.stride, row, sizeof(float) * width) != 0) {
      copy_row(x, r, to, slot = count++, width);
    }
    places[r] = slot;
  }
  return places;
}

class Steps {
 public:
  Steps(const std::vector<FrozenLayer>& layers, Index width, const Attention& relations, Team& team)
      : graphs_(relations),
        team_(team),
        rows_(relations.tokens),
        width_(width),
        pitch_(pitch_for(width)),
        wide_pitch_(pitch_for(widest(layers))),
        floats_(rows_ * (3 * pitch_ + wide_pitch_ + 2 * relations.heads)),
        scratch_(sizeof(float) * floats_) {
    float* const memory = static_cast<float*>(scratch_.data());
    state_ = {memory, pitch_};
    attended_ = {memory + rows_ * pitch_, pitch_};
    branch_ = {memory + 2 * rows_ * pitch_, pitch_};
    wide_ = {memory + 3 * rows_ * pitch_, wide_pitch_};
    graphs_.stats = wide_.data + rows_ * wide_pitch_;
    if (width % kPanel) std::fill_n(memory, floats_, 0.0f);  // garbage in the padding could be NaN
  }

  void run(const std::vector<FrozenLayer>& layers, const float* x, bool vnodes_only, float* out) {
    for (Index r = 0; r < rows_; ++r) copy_row({x, width_}, r, state_, r, width_);
    for (const FrozenLayer& layer : layers) {
      team_.checkpoint();
      attend(layer, &layer == &layers.front(), vnodes_only && &layer == &layers.back());
      apply(layer.out_proj, attended_, branch_);
      add_norm(state_, branch_.data, layer.pre_norm ? Norm{} : layer.attn_norm, state_);
      apply(layer.fc1,
            layer.pre_norm ? add_norm(state_, nullptr, layer.ffn_norm, attended_) : state_, wide_,
            layer.activation);
      apply(layer.fc2, wide_, branch_);
      add_norm(state_, branch_.data, layer.pre_norm ? Norm{} : layer.ffn_norm, state_);
    }
    if (vnodes_only && layers.empty()) rows_ = copy_vnodes(state_, state_);
    Index row = 0;
    for (Index r = 0; r < (vnodes_only ? graphs_.graphs : rows_); ++r) {
      if (!vnodes_only || graphs_.sizes[r])
        copy_row(state_.read(), row++, {out, width_}, r, width_);
    }
  }

 private:
  static Index widest(const std::vector<FrozenLayer>& layers) {
    Index most = 0;
    for (const FrozenLayer& layer : layers) {
      most = std::max({most, layer.qkv_proj.outputs, layer.fc1.outputs});
    }
    return most;
  }

  void apply(const Packed& weights, Rows<float> x, Rows<float> out,
             Activation activation = Activation::kNone, Index rows = 0) {
    multiply({weights, rows ? rows : rows_, x.read(), out, false, activation}, team_);
  }

  Rows<float> add_norm(Rows<float> x, const float* added, const Norm& norm, Rows<float> out) {
    add_norm_forward({rows_,
                      width_,
                      x.data,
                      added,
                      norm.weight,
                      norm.bias,
                      norm.epsilon,
                      {},
                      out.data,
                      nullptr,
                      nullptr,
                      pitch_},
                     team_);
    return out;
  }

  // Copies the first row of each graph that has one, and returns their number.
  Index copy_vnodes(Rows<float> from, Rows<float> to) const {
    Index count = 0;
    for (Index g = 0, token = 0; g < graphs_.graphs; token += graphs_.sizes[g++]) {
      if (graphs_.sizes[g]) copy_row(from.read(), token, to, count++, width_);
    }
    return count;
  }

  // Attention from state_ to attended_. With `vnodes_only`, both then hold only the VNodes' rows.
  void attend(const FrozenLayer& layer, bool first, bool vnodes_only) {
    const Rows<float> x =
        layer.pre_norm ? add_norm(state_, nullptr, layer.attn_norm, attended_) : state_;
    const Index part = padded(width_);
    const Rows<float> q{wide_.data + 2 * part, wide_.stride};
    const bool few_queries = vnodes_only && layer.group;
    const Packed qkv_proj = few_queries ? layer.qkv_proj.slice(0, 2 * part) : layer.qkv_proj;
    if (first) {  // atoms of one kind and degree still have the same state
      const std::vector<Index> places = copy_distinct(x.read(), rows_, width_, branch_);
      const Index distinct = *std::max_element(places.begin(), places.end()) + 1;
      apply(qkv_proj, branch_, wide_, Activation::kNone, distinct);
      for (Index r = rows_; r--;) copy_row(wide_.read(), places[r], wide_, r, qkv_proj.outputs);
    } else {
      apply(qkv_proj, x, wide_);
    }
    if (few_queries) {
      const Index count = copy_vnodes(x, branch_);
      apply(layer.qkv_proj.slice(2 * part, part), branch_, q, Activation::kNone, count);
    }

    Attention a = graphs_;
    a.k = wide_.read(), a.v = {wide_.data + part, wide_.stride}, a.q = q.read(), a.out = attended_;
    if (layer.group) {
      attend_folded(a, layer.group, few_queries);
    } else {
      attention_forward(a, team_);
      if (vnodes_only) copy_vnodes(attended_, attended_);
    }
    if (vnodes_only) rows_ = copy_vnodes(state_, state_);
  }

  void attend_folded(const Attention& a, Index group, bool vnodes_only) {
    const Index lanes = active_isa().lanes;
    const Isa isa{"",
                  static_cast<int>(pairs_queries(group, lanes) ? lanes : std::min(lanes, group))};
    const auto kernel = kernels_for<FrozenKernels>(isa).attend_folded;
    tasks_.clear();
    for (Index g = 0, token = 0, pair = 0, query = 0; g < a.graphs; ++g) {
      const Index size = a.sizes[g], queries = vnodes_only ? std::min<Index>(size, 1) : size;
      for (Index head = 0; head < a.heads; head += std::min(lanes, group)) {
        const Index column = head / group * group * a.dim + head % group;
        const auto at = [&](auto rows, Index row) {
          return decltype(rows){rows.data + row * rows.stride + column, rows.stride};
        };
        for (Index row = 0; row < queries; row += kTaskQueries) {
          const char* ids =
              static_cast<const char*>(a.ids) + (pair + row * size) * (a.wide_ids ? 4 : 2);
          tasks_.push_back({std::min(kTaskQueries, queries - row),
                            size,
                            a.dim,
                            group,
                            at(a.q, query + row),
                            at(a.k, token),
                            at(a.v, token),
                            at(a.out, query + row),
                            {a.table + head, a.table_pitch},
                            ids,
                            a.wide_ids});
        }
      }
      token += size, pair += size * size, query += queries;
    }
    if (a.pairs * width_ >= kMinThreadedPairs) {
      team_.run(tasks_.size(), [&](Index task) { kernel(tasks_[task]); });
    } else {
      for (const FoldedTask& task : tasks_) kernel(task);
    }
  }

  Attention graphs_;
  Team& team_;
  Index rows_, width_, pitch_, wide_pitch_, floats_;
  Scratch scratch_;
  Rows<float> state_, attended_, branch_, wide_;
  std::vector<FoldedTask> tasks_;
};

template <class Unsigned>
void check_ids(const Attention& a) {
  Unsigned largest = 0;
  for (Index i = 0; i < a.pairs; ++i)
    largest = std::max(largest, static_cast<const Unsigned*>(a.ids)[i]);
  require(largest < a.relations && largest <= INT32_MAX, "relation_ids holds ",
          static_cast<std::int32_t>(largest), ", but the table has ", a.relations, " rows");
}

// Builds a table with one row per pair, which includes the pair's own bias, and points `a` at it.
void add_pair_bias(Attention& a, const float* pair_bias, std::vector<float>& table,
                   std::vector<std::int32_t>& ids) {
  require(a.pairs <= INT32_MAX, "a batch with pair_bias can have at most 2^31 - 1 pairs");
  table.assign(pair_bias, pair_bias + a.pairs * a.heads);
  for (Index pair = 0; pair < a.pairs; ++pair) {
    const Index id = a.wide_ids ? static_cast<const std::int32_t*>(a.ids)[pair]
                                : static_cast<const std::uint16_t*>(a.ids)[pair];
    for (Index h = 0; h < a.heads; ++h)
      table[pair * a.heads + h] += a.table[id * a.table_pitch + h];
  }
  ids.resize(a.pairs);
  std::iota(ids.begin(), ids.end(), 0);
  a.table = table.data(), a.table_pitch = a.heads, a.relations = a.pairs;
  a.ids = ids.data(), a.wide_ids = true;
}

}  // namespace

Index folded_group(Index heads) {
  const Index lanes = active_isa().lanes;
  return heads % lanes == 0 ? lanes : heads % 8 == 0 ? 8 : 0;
}

void run_frozen_layers(const std::vector<FrozenLayer>& layers, Index width, Attention relations,
                       const float* pair_bias, const float* x, bool vnodes_only, float* out,
                       Team& team) {
  check_sizes(relations);
  if (vnodes_only) std::fill_n(out, relations.graphs * width, 0.0f);
  if (relations.tokens == 0) return;
  (relations.wide_ids ? check_ids<std::uint32_t> : check_ids<std::uint16_t>)(relations);
  relations.scale = 1;
  std::vector<float> pair_table;
  std::vector<std::int32_t> pair_ids;
  if (pair_bias) add_pair_bias(relations, pair_bias, pair_table, pair_ids);
  const std::vector<float> table = widen_table(relations);

  MicrobatchLimits limits = width <= kMaxNarrowWidth ? kNarrowLimits : kWideLimits;
  limits.token_cost = 3 * width / 2;
  const std::vector<std::vector<Microbatch>> shares =
      assign_microbatches(relations, limits, team.size());
  if (shares.empty()) return Steps(layers, width, relations, team).run(layers, x, vnodes_only, out);
  for_each_microbatch(shares, team, [&](const Microbatch& micro, Team& alone) {
    const Index first_out = vnodes_only ? micro.first_graph : micro.first_token;
    Steps(layers, width, micro.of(relations), alone)
        .run(layers, x + micro.first_token * width, vnodes_only, out + first_out * width);
  });
}

}  // namespace gf
