// The biased scores of a block of pairs, the same in both passes.
#pragma once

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

// scores[line * block.keys + j], from the block's own scaled queries and keys.
inline void biased_scores(const Attention& problem, const AttentionTask& task,
                          const HeadGroup& group, const PairBlock& block, const Vec* q,
                          const Vec* k, Vec* scores) {
  block.with_ids(problem, task, [&](const auto* ids) GF_LAMBDA {
    using Id = std::decay_t<decltype(*ids)>;
    const auto add = [&](const auto& bias) GF_LAMBDA {
      multiply_by_rows(group.lines_for(block.rows), block.keys, problem.dim, q, k, bias, scores);
    };
    prefetch_next_ids(ids, task.size, block);
    const PlusTable<Id> bias{ids, task.size, problem.table + task.first_head, problem.table_pitch};
    if constexpr (pairs_queries(kHalf, kLanes)) {
      if (group.paired()) return add(PlusTableInPairs<Id>{bias, block.rows - 1});
    }
    add(bias);
  });
}

}  // namespace gf::GF_NAMESPACE
