// Attention's backward pass. It recomputes each block's weights from the forward pass's stats.
#pragma once

#include "scores.h"

namespace gf::GF_NAMESPACE {

constexpr Index kBackwardPanel = 96, kBackwardStrip = 32, kBackwardKeys = 42;

// The values of a line of queries that all of its blocks need.
struct RowState {
  Vec row_max, inverse_sum;
  Vec delta;  // out . grad_out, the weighted mean of the weights' gradients
  Bits stream;
};

// On entry, the arrays hold the scores and the gradients of the weights after dropout. On return,
// they hold those weights and the gradients of the scores. With kWholeRow, the block has all of the
// row's keys, and delta is computed here.
template <bool kDropout, bool kWholeRow>
void softmax_gradient(const RowState& row, const Dropout& dropout, Index key, Index keys,
                      Vec* scores, Vec* gradients) {
  const Vec row_max = row.row_max, inverse_sum = row.inverse_sum, scale = splat(dropout.scale);
  const std::int32_t threshold = dropout.threshold;
  Bits counters = row.stream + static_cast<std::uint32_t>(key) * kCounterStep;
  Vec delta = row.delta, undropped[kBackwardKeys];
  in_groups(keys, [&](Index first, auto count) GF_LAMBDA {
    constexpr int N = decltype(count)::value;
    Vec weights[N];
    unrolled<N>([&](int i) GF_LAMBDA { weights[i] = scores[first + i] - row_max; });
    exp_each(weights);
    unrolled<N>([&](int i) GF_LAMBDA {
      const Index j = first + i;
      const Vec weight = weights[i] * inverse_sum;
      const Vec kept = kDropout ? (drops(counters, threshold) ? Vec{} : weight * scale) : weight;
      const Vec product = kept * gradients[j];
      counters += kCounterStep;
      scores[j] = kept;
      gradients[j] = kWholeRow ? product : product - weight * delta;
      if (kWholeRow) undropped[j] = weight, delta += product;
    });
  });
  for (Index j = 0; kWholeRow && j < keys; ++j) gradients[j] -= undropped[j] * delta;
}

// sums[i, d] += sum over k of a(i, k) * b[k, d], where `first` says that sums is still unset.
GF_INLINE void accumulate(bool first, Index rows, Index dim, Index depth, const Operand& a,
                          const Vec* b, Vec* sums) {
  if (first) {
    multiply(rows, dim, depth, a, {b, 1, dim}, PlusNothing{}, sums, dim);
  } else {
    multiply(rows, dim, depth, a, {b, 1, dim}, PlusMatrix{sums, dim}, sums, dim);
  }
}

// The tables' gradients start at the task's heads.
template <bool kFactors>
void attention_backward(const Attention& problem, const AttentionGradients& gradients,
                        const AttentionTask& task, Team& team) {
  const HeadGroup group(problem, task);
  const Index n = task.size, dim = problem.dim;
  const Index panel_size = std::min(group.lines_for(n), kBackwardPanel) * dim;
  constexpr Index kSaved = kFactors ? kBackwardStrip * kBackwardKeys : 0;
  const Scratch scratch(sizeof(Vec) * (4 * n * dim + 3 * panel_size + 2 * kSaved));
  Vec* const k = static_cast<Vec*>(scratch.data());
  Vec* const v = k + n * dim;
  Vec* const grad_k = v + n * dim;
  Vec* const grad_v = grad_k + n * dim;
  Vec* const q = grad_v + n * dim;
  Vec* const grad_out = q + panel_size;
  Vec* const grad_q = grad_out + panel_size;
  // What the factors multiply, which their own gradients need.
  Vec* const products = grad_q + panel_size;
  Vec* const grad_weights = products + kSaved;
  Vec weights[kBackwardStrip * kBackwardKeys], grad_scores[kBackwardStrip * kBackwardKeys];
  RowState states[kBackwardPanel];
  const Index key_step = even_block(n, kBackwardKeys, kTileColumns);
  const bool whole_rows = n <= kBackwardKeys;
  const bool wants_qkv = gradients.q.data != nullptr;
  const bool scales_weights = kFactors && problem.weight_factor;
  Lookahead lookahead(problem, task.next, kLanes,
                      {problem.k, problem.v, problem.q, gradients.out, gradients.q.read(),
                       gradients.k.read(), gradients.v.read()},
                      group.lines_for(task.row_end - task.row_begin) * ceil_div(n, key_step));

  group.pack_keys(problem.k, n, k);
  group.pack_keys(problem.v, n, v);
  for (Index panel = task.row_begin; panel < task.row_end; panel += group.rows_in(kBackwardPanel)) {
    team.checkpoint();
    const Index end = std::min(panel + group.rows_in(kBackwardPanel), task.row_end);
    const Index rows = end - panel, lines = group.lines_for(rows);
    const Index strip_step = even_block(lines, kBackwardStrip, kTileRows);
    Vec* const out = grad_q;  // needed only until grad_q is first written
    group.pack(problem.q, panel, rows, q, problem.scale);
    group.pack(gradients.out, panel, rows, grad_out);
    if (!whole_rows) group.pack(problem.out.read(), panel, rows, out);
    for (Index r = 0; r < lines; ++r) {
      const Index row = panel + group.rows_in(r);
      Vec delta{};
      for (Index d = r * dim; !whole_rows && d < (r + 1) * dim; ++d) delta += out[d] * grad_out[d];
      states[r] = {group.load_stats(row, end, 0), group.load_stats(row, end, 1), delta,
                   group.streams(row)};
    }

    for (Index key = 0; key < n; key += key_step) {
      const Index keys = std::min(key_step, n - key);
      for (Index strip = 0; strip < lines; strip += strip_step) {
        const Index count = std::min(strip_step, lines - strip);
        const Index row = panel + group.rows_in(strip), at_row = strip * dim, at_key = key * dim;
        const PairBlock block{row, std::min(group.rows_in(count), end - row), key, keys};
        const PairLines pairs{problem, task, group, block};
        biased_scores<kFactors>(pairs, q + at_row, k + at_key, products, weights);
        multiply_by_rows(count, keys, dim, grad_out + at_row, v + at_key, PlusNothing{},
                         scales_weights ? grad_weights : grad_scores);
        if (scales_weights) {
          apply_factor(pairs, problem.weight_factor, floats_of(grad_weights),
                       floats_of(grad_scores));
        }
        for (Index r = 0; r < count; ++r) {
          lookahead.advance();
          const auto step = [&](auto drops) GF_LAMBDA {
            (whole_rows ? softmax_gradient<decltype(drops)::value, true>
                        : softmax_gradient<decltype(drops)::value, false>)(states[strip + r],
                                                                           problem.dropout, key,
                                                                           keys, weights + r * keys,
                                                                           grad_scores + r * keys);
          };
          problem.dropout.active ? step(std::true_type{}) : step(std::false_type{});
        }
        tables_backward<kFactors>(pairs, problem, gradients, floats_of(weights),
                                  floats_of(grad_scores), floats_of(products),
                                  floats_of(grad_weights));
        if (!wants_qkv) continue;
        const bool first_rows = row == task.row_begin;
        accumulate(first_rows, keys, dim, count, {weights, 1, keys}, grad_out + at_row,
                   grad_v + at_key);
        accumulate(first_rows, keys, dim, count, {grad_scores, 1, keys}, q + at_row,
                   grad_k + at_key);
        accumulate(key == 0, count, dim, keys, {grad_scores, keys, 1}, k + at_key, grad_q + at_row);
      }
    }
    if (wants_qkv) group.unpack(grad_q, panel, rows, gradients.q, problem.scale);
  }
  if (wants_qkv) {
    const KeyGradients to(problem, gradients, task);
    group.unpack_keys(grad_k, to.first_row, n, to.k);
    group.unpack_keys(grad_v, to.first_row, n, to.v);
  }
}

}  // namespace gf::GF_NAMESPACE
