// Attention's forward pass: an online softmax over blocks of keys, with heads in the lanes.
#pragma once

#include "scores.h"

namespace gf::GF_NAMESPACE {

// A strip's queries and scores stay in the first-level cache. A panel's queries and sums, and a
// block's keys and values, stay in the second. Strips and panels are counted in lines.
constexpr Index kForwardPanel = 96, kForwardStrip = 12, kForwardKeys = 48;

// One step of the online softmax: turns scores into weights, and returns the factor that rescales
// the row's earlier sums.
template <bool kDropout>
GF_INLINE Vec softmax_step(Vec* scores, Index keys, bool first, Vec& row_max, Vec& row_sum,
                           Bits counters, std::int32_t threshold) {
  Vec even = row_max, odd = scores[keys - 1];
  for (Index j = 0; j + 1 < keys; j += 2) {
    even = max(even, scores[j]);
    odd = max(odd, scores[j + 1]);
  }
  const Vec top = max(even, odd);
  Vec sum{};
  in_groups(keys, [&](Index j, auto count) GF_LAMBDA {
    constexpr int N = decltype(count)::value;
    Vec weights[N];
    unrolled<N>([&](int i) GF_LAMBDA { weights[i] = scores[j + i] - top; });
    exp_each(weights);
    unrolled<N>([&](int i) GF_LAMBDA {
      sum += weights[i];
      scores[j + i] = kDropout ? (drops(counters, threshold) ? Vec{} : weights[i]) : weights[i];
      counters += kCounterStep;
    });
  });
  const Vec decay = first ? Vec{} : exp(row_max - top);
  row_max = top;
  row_sum = row_sum * decay + sum;
  return decay;
}

template <bool kFactors>
void attention_forward(const Attention& problem, const AttentionTask& task, Team& team) {
  const Index n = task.size, dim = problem.dim;
  const HeadGroup group(problem, task);
  const Scratch scratch(sizeof(Vec) * 2 * (n + kForwardPanel) * dim);
  Vec* const k = static_cast<Vec*>(scratch.data());
  Vec* const v = k + n * dim;
  Vec* const q = v + n * dim;
  Vec* const out = q + std::min(group.lines_for(n), kForwardPanel) * dim;
  Vec scores[kForwardStrip * kForwardKeys], decay[kForwardStrip];
  Vec row_max[kForwardPanel], row_sum[kForwardPanel];
  Bits streams[kForwardPanel];
  const Index key_step = even_block(n, kForwardKeys, kTileColumns);
  Lookahead lookahead(problem, task.next, kLanes,
                      {problem.k, problem.v, problem.q, problem.out.read()},
                      group.lines_for(task.row_end - task.row_begin));

  group.pack_keys(problem.k, n, k);
  group.pack_keys(problem.v, n, v);
  for (Index panel = task.row_begin; panel < task.row_end; panel += group.rows_in(kForwardPanel)) {
    team.checkpoint();
    const Index end = std::min(panel + group.rows_in(kForwardPanel), task.row_end);
    const Index lines = group.lines_for(end - panel);
    group.pack(problem.q, panel, end - panel, q, problem.scale);
    for (Index r = 0; r < lines; ++r) {
      // A finite floor makes every masked weight exp(-inf), never exp(NaN).
      row_max[r] = splat(std::numeric_limits<float>::lowest());
      row_sum[r] = Vec{};
      streams[r] = group.streams(panel + group.rows_in(r));
    }

    for (Index key = 0; key < n; key += key_step) {
      const Index keys = std::min(key_step, n - key);
      for (Index strip = 0; strip < lines; strip += kForwardStrip) {
        const Index count = std::min(kForwardStrip, lines - strip);
        const Index row = panel + group.rows_in(strip);
        const PairBlock block{row, std::min(group.rows_in(count), end - row), key, keys};
        const PairLines pairs{problem, task, group, block};
        biased_scores<kFactors>(pairs, q + strip * dim, k + key * dim, scores, scores);
        for (Index r = 0, at = strip; r < count; ++r, ++at) {
          lookahead.advance();
          const Bits counters = streams[at] + static_cast<std::uint32_t>(key) * kCounterStep;
          const auto step = [&](auto drops) GF_LAMBDA {
            return softmax_step<decltype(drops)::value>(scores + r * keys, keys, key == 0,
                                                        row_max[at], row_sum[at], counters,
                                                        problem.dropout.threshold);
          };
          decay[r] = problem.dropout.active ? step(std::true_type{}) : step(std::false_type{});
        }
        if (kFactors && problem.weight_factor) {
          apply_factor(pairs, problem.weight_factor, floats_of(scores), floats_of(scores));
        }
        Vec* const sums = out + strip * dim;
        const Operand weights{scores, keys, 1}, values{v + key * dim, 1, dim};
        if (key == 0) {
          multiply(count, dim, keys, weights, values, PlusNothing{}, sums, dim);
        } else {
          multiply(count, dim, keys, weights, values, PlusScaledRows{sums, dim, decay}, sums, dim);
        }
      }
    }

    for (Index r = 0; r < lines; ++r) {
      row_sum[r] = row_sum[r] == 0.0f ? Vec{} : 1.0f / row_sum[r];
      group.store_stats(panel + group.rows_in(r), end, 0, row_max[r]);
      group.store_stats(panel + group.rows_in(r), end, 1, row_sum[r]);
    }
    group.unpack(out, panel, end - panel, problem.out, problem.dropout.scale, row_sum);
  }
}

}  // namespace gf::GF_NAMESPACE
