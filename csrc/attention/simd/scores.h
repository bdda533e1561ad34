// The biased scores of a block of pairs, the same in both passes.
#pragma once

#include "factors.h"
#include "layout.h"
#include "matmul.h"

namespace gf::GF_NAMESPACE {

// Queries row ... row + rows - 1 of a graph against its keys key ... key + keys - 1.
struct PairBlock {
  Index row, rows, key, keys;

  // Calls body(ids) with the ids of the first row, in their own type.
  template <class Body>
  GF_INLINE void with_ids(const Attention& problem, const AttentionTask& task,
                          const Body& body) const {
    const Index first = task.first_pair + row * task.size + key;
    if (problem.wide_ids) return body(static_cast<const std::int32_t*>(problem.ids) + first);
    body(static_cast<const std::uint16_t*>(problem.ids) + first);
  }
};

// As PlusTable, for lines of two rows each.
template <class Id>
struct PlusTableInPairs {
  PlusTable<Id> bias;
  Index last_row;
  GF_INLINE auto from(Index i, Index j) const {
    const Id* const low = bias.ids + opaque(2 * i * bias.pitch + j);
    return [this, low, high = 2 * i < last_row ? low + bias.pitch : low](int n, Vec sum)
               GF_LAMBDA { return sum + load_halves(bias.row_of(low[n]), bias.row_of(high[n])); };
  }
};

// out[r * keys + j] = a[r] . b[j], finished. Long dot products go in pieces, since the
// rounding error of a single running sum grows with its length.
template <class Finish>
GF_INLINE void multiply_by_rows(Index lines, Index keys, Index dim, const Vec* a, const Vec* b,
                                const Finish& finish, Vec* out) {
  constexpr Index kPiece = 32;
  multiply(lines, keys, std::min(dim, kPiece), {a, dim, 1}, {b, dim, 1}, finish, out, keys);
  for (Index d = kPiece; d < dim; d += kPiece) {
    multiply(lines, keys, std::min(dim - d, kPiece), {a + d, dim, 1}, {b + d, dim, 1},
             PlusMatrix{out, keys}, out, keys);
  }
}

// Prefetches the ids: their rows are too short and too far apart for the hardware's prefetcher.
template <class Id>
GF_INLINE void prefetch_next_ids(const Id* ids, Index size, const PairBlock& block) {
  if (block.key + 2 * block.keys > size) return;
  for (Index r = 0; r < block.rows; ++r) {
    const Id* const next = ids + r * size + block.keys;
    for (Index j = 0; j < block.keys; j += 64 / sizeof(Id)) __builtin_prefetch(next + j, 0, 2);
    __builtin_prefetch(next + block.keys - 1, 0, 2);
  }
}

GF_INLINE float* floats_of(Vec* vectors) { return reinterpret_cast<float*>(vectors); }

// A block of pairs whose values lie at [line * block.keys + j]. See factors.h.
struct PairLines {
  const Attention& problem;
  const AttentionTask& task;
  const HeadGroup& group;
  PairBlock block;

  template <class Step>
  GF_INLINE void for_each(const Step& step) const {
    const Index n = task.size, head = task.first_head, pitch = problem.table_pitch;
    const Index rows = block.rows, keys = block.keys;
    const bool paired = group.paired();
    block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
      for (Index r = 0, at = 0; r < rows; r += 1 + paired) {
        const auto *const low = ids + r * n, *const high = r + 1 < rows ? low + n : low;
        for (Index j = 0; j < keys; ++j, at += kLanes) {
          const Index first = low[j] * pitch + head, second = paired ? high[j] * pitch : 0;
          step(at, [&](const float* table, float) GF_LAMBDA {
            return paired ? load_halves(table + first, table + second) : load(table + first);
          });
        }
      }
    });
  }

  // `table` starts at the task's heads.
  GF_INLINE void add_to_table(const float* values, float* table, Index pitch) const {
    const Index n = task.size, rows = block.rows, keys = block.keys;
    block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
      for (Index r = 0; r < rows; ++r, ids += n) {
        if (group.paired()) {
          add_row<Half>(ids, keys, values + r / 2 * keys * kLanes + r % 2 * kHalf, table, pitch);
        } else {
          add_row<Vec>(ids, keys, values + r * keys * kLanes, table, pitch);
        }
      }
    });
  }

  // Of each vector of values, only the leading V is used.
  template <class V, class Id>
  static GF_INLINE void add_row(const Id* ids, Index keys, const float* values, float* table,
                                Index pitch) {
    for (Index j = 0; j < keys; ++j) {
      float* row = table + ids[j] * pitch;
      store(row, load<V>(row) + load<V>(values + j * kLanes));
    }
  }
};

// The scores, from the block's own scaled queries and keys. With a score factor, their dot products
// go to `products`, which may be `scores` itself.
template <bool kFactors>
void biased_scores(const PairLines& pairs, const Vec* q, const Vec* k, Vec* products, Vec* scores) {
  const Attention& problem = pairs.problem;
  const AttentionTask& task = pairs.task;
  const PairBlock& block = pairs.block;
  const Index lines = pairs.group.lines_for(block.rows);
  if (kFactors && problem.score_factor) {
    multiply_by_rows(lines, block.keys, problem.dim, q, k, PlusNothing{}, products);
    return scale_and_bias(pairs, problem.score_factor, problem.table, floats_of(products),
                          floats_of(scores));
  }
  block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
    using Id = std::decay_t<decltype(*ids)>;
    const auto add = [&](const auto& bias) GF_LAMBDA {
      multiply_by_rows(lines, block.keys, problem.dim, q, k, bias, scores);
    };
    prefetch_next_ids(ids, task.size, block);
    const PlusTable<Id> bias{ids, task.size, problem.table + task.first_head, problem.table_pitch};
    if constexpr (pairs_queries(kHalf, kLanes)) {
      if (pairs.group.paired()) return add(PlusTableInPairs<Id>{bias, block.rows - 1});
    }
    add(bias);
  });
}

}  // namespace gf::GF_NAMESPACE
