// The backward pass for one head. It recomputes each block's weights from the forward pass's stats.
#pragma once

#include "../layout.h"
#include "head.h"

namespace gf::GF_NAMESPACE::keys {

constexpr Index kBackwardPanel = 96, kBackwardStrip = 48, kBackwardKeys = 128;

// The values of a query row that all of its blocks need.
struct RowState {
  float row_max, inverse_sum;
  float delta;  // out . grad_out, the weighted mean of the weights' gradients
};

// On entry, the arrays hold the scores and the gradients of the weights after dropout. On return,
// they hold those weights and the gradients of the scores. With `whole_row`, the block has all of
// the row's keys, and delta is computed here.
template <bool kDropout>
GF_INLINE void softmax_gradient(const RowState row, bool whole_row, const Dropout dropout,
                                Bits counters, Index vectors, float* scores, float* gradients) {
  Vec undropped[kBackwardKeys / kLanes], sum{};
  in_groups(vectors, [&](Index first, auto count) GF_LAMBDA {
    constexpr int N = decltype(count)::value;
    Vec weights[N];
    unrolled<N>([&](int i)
                    GF_LAMBDA { weights[i] = load(scores + (first + i) * kLanes) - row.row_max; });
    exp_each(weights);
    unrolled<N>([&](int i) GF_LAMBDA {
      const Index j = (first + i) * kLanes;
      const Vec weight = undropped[first + i] = weights[i] * row.inverse_sum;
      const Vec kept =
          kDropout ? (drops(counters, dropout.threshold) ? Vec{} : weight * dropout.scale) : weight;
      const Vec product = kept * load(gradients + j);
      counters += kLanes * kCounterStep;
      sum += product;
      store(scores + j, kept);
      store(gradients + j, product);
    });
  });
  const float delta = whole_row ? sum_lanes(sum) : row.delta;
  for (Index j = 0; j < vectors; ++j) {
    store(gradients + j * kLanes, load(gradients + j * kLanes) - undropped[j] * delta);
  }
}

GF_INLINE float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index d = 0; d < count; d += kLanes) sum += load(a + d) * load(b + d);
  return sum_lanes(sum);
}

// The tables' gradients start at the task's head.
template <bool kFactors>
void attention_backward(const Attention& problem, const AttentionGradients& gradients,
                        const AttentionTask& task, Team& team) {
  const Head head(problem, task);
  const Index n = task.size, dim = problem.dim, pitch = head.pitch();
  const Index key_step = even_block(n, kBackwardKeys, kTileFloats),
              score_pitch = pitch_for(key_step);
  const Index row_step = even_block(task.row_end - task.row_begin, kBackwardPanel, kTileRows);
  Floats floats(2 * head.transposed_size() + 3 * (n + row_step) * pitch +
                (kFactors ? 4 : 2) * kBackwardStrip * score_pitch);
  float* const k_columns = floats.take(head.transposed_size());
  float* const v_columns = floats.take(head.transposed_size());
  float* const k = floats.take(n * pitch);
  float* const grad_k = floats.take(n * pitch);
  float* const grad_v = floats.take(n * pitch);
  float* const q = floats.take(row_step * pitch);
  float* const grad_out = floats.take(row_step * pitch);
  float* const grad_q = floats.take(row_step * pitch);
  float* const weights = floats.take(kBackwardStrip * score_pitch);
  float* const grad_scores = floats.take(kBackwardStrip * score_pitch);
  // What the factors multiply, which their own gradients need.
  float* const products = floats.take(kFactors ? kBackwardStrip * score_pitch : 0);
  float* const grad_weights = floats.take(kFactors ? kBackwardStrip * score_pitch : 0);
  const bool scales_weights = kFactors && problem.weight_factor;
  RowState states[kBackwardPanel];
  const bool whole_rows = n <= key_step, wants_qkv = gradients.q.data != nullptr;
  Lookahead lookahead(problem, task.next, 1,
                      {problem.k, problem.v, problem.q, gradients.out, gradients.q.read(),
                       gradients.k.read(), gradients.v.read()},
                      (task.row_end - task.row_begin) * ceil_div(n, key_step));

  head.transpose(problem.k, k_columns);
  if (wants_qkv) head.pack(problem.k, 0, n, k);
  head.transpose(problem.v, v_columns);
  for (Index panel = task.row_begin; panel < task.row_end; panel += row_step) {
    team.checkpoint();
    const Index rows = std::min(row_step, task.row_end - panel);
    const Index strip_step = even_block(rows, kBackwardStrip, kTileRows);
    float* const out = grad_q;  // needed only until grad_q is first written
    head.pack(problem.q, panel, rows, q, problem.scale);
    head.pack(gradients.out, panel, rows, grad_out);
    if (!whole_rows) head.pack(problem.out.read(), panel, rows, out);
    for (Index r = 0; r < rows; ++r) {
      const float* const stats = head.stats(panel + r);
      states[r] = {stats[0], stats[problem.heads],
                   whole_rows ? 0 : dot(out + r * pitch, grad_out + r * pitch, dim)};
    }

    for (Index key = 0; key < n; key += key_step) {
      const Index count = std::min(key_step, n - key), vectors = ceil_div(count, kLanes);
      for (Index strip = 0; strip < rows; strip += strip_step) {
        const PairBlock block{panel + strip, std::min(strip_step, rows - strip), key, count};
        const Index at_row = strip * pitch, at_key = key * pitch;
        const PairRows pairs{problem, task, block, score_pitch};
        head.biased_scores<kFactors>(pairs, q + at_row, k_columns, products, weights);
        multiply(block.rows, count, dim, {grad_out + at_row, pitch, 1},
                 head.columns(v_columns, key),
                 Sums::onto(scales_weights ? grad_weights : grad_scores, score_pitch, false));
        if (scales_weights) apply_factor(pairs, problem.weight_factor, grad_weights, grad_scores);
        for (Index r = 0; r < block.rows; ++r) {
          lookahead.advance();
          float* const row = weights + r * score_pitch;
          float* const grad_row = grad_scores + r * score_pitch;
          if (problem.dropout.active) {
            softmax_gradient<true>(states[strip + r], whole_rows, problem.dropout,
                                   head.counters(block.row + r, key), vectors, row, grad_row);
          } else {
            softmax_gradient<false>(states[strip + r], whole_rows, problem.dropout, Bits{}, vectors,
                                    row, grad_row);
          }
        }
        tables_backward<kFactors>(pairs, problem, gradients, weights, grad_scores, products,
                                  grad_weights);
        if (!wants_qkv) continue;
        const bool later_rows = block.row > task.row_begin;
        multiply(count, dim, block.rows, {weights, 1, score_pitch}, {grad_out + at_row, pitch},
                 Sums::onto(grad_v + at_key, pitch, later_rows));
        multiply(count, dim, block.rows, {grad_scores, 1, score_pitch}, {q + at_row, pitch},
                 Sums::onto(grad_k + at_key, pitch, later_rows));
        multiply(block.rows, dim, count, {grad_scores, score_pitch, 1}, {k + at_key, pitch},
                 Sums::onto(grad_q + at_row, pitch, key > 0));
      }
    }
    if (wants_qkv) head.unpack(grad_q, panel, rows, gradients.q, problem.scale);
  }
  if (wants_qkv) {
    const KeyGradients to(problem, gradients, task);
    head.unpack(grad_k, to.first_row, n, to.k);
    head.unpack(grad_v, to.first_row, n, to.v);
  }
}

}  // namespace gf::GF_NAMESPACE::keys
