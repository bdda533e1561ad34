// The forward pass for one head: an online softmax over blocks of keys, which are in the lanes.
#pragma once

#include "../layout.h"
#include "head.h"

namespace gf::GF_NAMESPACE::keys {

// A strip's scores stay in the first-level cache. A panel's queries and sums, and a block's keys
// and values, stay in the second.
constexpr Index kForwardPanel = 192, kForwardStrip = 48, kForwardKeys = 192;

GF_INLINE float largest(const float* scores, Index vectors, float floor) {
  Vec even = splat(floor), odd = load(scores + (vectors - 1) * kLanes);
  for (Index j = 0; j + 1 < vectors; j += 2) {
    even = max(even, load(scores + j * kLanes));
    odd = max(odd, load(scores + (j + 1) * kLanes));
  }
  return max_lanes(max(odd, even));
}

// Turns a row's next scores into weights, and returns their sum before dropout, lane by lane.
template <bool kDropout>
GF_INLINE Vec exponentiate(float* scores, Index vectors, float row_max, Bits counters,
                           std::int32_t threshold) {
  Vec sum{};
  in_groups(vectors, [&](Index j, auto count) GF_LAMBDA {
    constexpr int N = decltype(count)::value;
    Vec weights[N];
    unrolled<N>([&](int i) GF_LAMBDA { weights[i] = load(scores + (j + i) * kLanes) - row_max; });
    exp_each(weights);
    unrolled<N>([&](int i) GF_LAMBDA {
      sum += weights[i];
      store(scores + (j + i) * kLanes,
            kDropout ? (drops(counters, threshold) ? Vec{} : weights[i]) : weights[i]);
      counters += kLanes * kCounterStep;
    });
  });
  return sum;
}

template <bool kFactors>
void attention_forward(const Attention& problem, const AttentionTask& task, Team& team) {
  const Head head(problem, task);
  const Index n = task.size, dim = problem.dim, pitch = head.pitch();
  const Index key_step = even_block(n, kForwardKeys, kTileFloats),
              score_pitch = pitch_for(key_step);
  const Index row_step = even_block(task.row_end - task.row_begin, kForwardPanel, kTileRows);
  Floats floats(head.transposed_size() + (n + 2 * row_step) * pitch + kForwardStrip * score_pitch);
  float* const k = floats.take(head.transposed_size());
  float* const v = floats.take(n * pitch);
  float* const q = floats.take(row_step * pitch);
  float* const out = floats.take(row_step * pitch);
  float* const scores = floats.take(kForwardStrip * score_pitch);
  float row_max[kForwardPanel], inverse_sum[kForwardPanel],
      decay[whole_vectors(kForwardStrip)] = {};
  Vec row_sum[kForwardPanel];
  Lookahead lookahead(problem, task.next, 1, {problem.k, problem.v, problem.q, problem.out.read()},
                      (task.row_end - task.row_begin) * ceil_div(n, key_step));

  head.transpose(problem.k, k);
  head.pack(problem.v, 0, n, v);
  for (Index panel = task.row_begin; panel < task.row_end; panel += row_step) {
    team.checkpoint();
    const Index rows = std::min(row_step, task.row_end - panel);
    const Index strip_step = even_block(rows, kForwardStrip, kTileRows);
    head.pack(problem.q, panel, rows, q, problem.scale);
    // A finite floor makes every masked weight exp(-inf), never exp(NaN).
    std::fill_n(row_max, rows, std::numeric_limits<float>::lowest());

    for (Index key = 0; key < n; key += key_step) {
      for (Index strip = 0; strip < rows; strip += strip_step) {
        const PairBlock block{panel + strip, std::min(strip_step, rows - strip), key,
                              std::min(key_step, n - key)};
        const Index vectors = ceil_div(block.keys, kLanes);
        const PairRows pairs{problem, task, block, score_pitch};
        head.biased_scores<kFactors>(pairs, q + strip * pitch, k, scores, scores);
        for (Index r = 0; r < block.rows; ++r) {
          const float before = row_max[strip + r];
          row_max[strip + r] = largest(scores + r * score_pitch, vectors, before);
          decay[r] = before - row_max[strip + r];
        }
        for (Index r = 0; key > 0 && r < block.rows; r += kLanes)
          store(decay + r, exp(load(decay + r)));
        for (Index r = 0; r < block.rows; ++r) {
          lookahead.advance();
          float* const row = scores + r * score_pitch;
          const Vec sum =
              problem.dropout.active
                  ? exponentiate<true>(row, vectors, row_max[strip + r],
                                       head.counters(block.row + r, key), problem.dropout.threshold)
                  : exponentiate<false>(row, vectors, row_max[strip + r], Bits{}, 0);
          row_sum[strip + r] = key > 0 ? row_sum[strip + r] * decay[r] + sum : sum;
        }
        if (kFactors && problem.weight_factor) {
          apply_factor(pairs, problem.weight_factor, scores, scores);
        }
        multiply(block.rows, dim, block.keys, {scores, score_pitch, 1}, {v + key * pitch, pitch},
                 {out + strip * pitch, pitch, key > 0 ? decay : nullptr, 1});
      }
    }

    for (Index r = 0; r < rows; ++r) {
      const float sum = sum_lanes(row_sum[r]);
      float* const stats = head.stats(panel + r);
      stats[0] = row_max[r];
      stats[problem.heads] = inverse_sum[r] = sum == 0 ? 0 : 1 / sum;
    }
    head.unpack(out, panel, rows, problem.out, problem.dropout.scale, inverse_sum);
  }
}

}  // namespace gf::GF_NAMESPACE::keys
