// The biased scores of a block of pairs, the same in both passes.
#pragma once

#include "product.h"

namespace gf::GF_NAMESPACE {

// Queries row ... row + rows - 1 of a graph against its keys key ... key + keys - 1.
struct PairBlock {
  Index row, rows, key, keys;

  Index first_pair(const AttentionTask& task) const {
    return task.first_pair + row * task.size + key;
  }
};

// scores[r * block.keys + j], from the block's own scaled queries and keys.
template <class Id>
GF_INLINE void biased_scores(const Attention& problem, const AttentionTask& task,
                             const PairBlock& block, const Vec* q, const Vec* k, Vec* scores) {
  const FromTable<Id> bias{static_cast<const Id*>(problem.ids) + block.first_pair(task), task.size,
                           problem.table + task.first_head, problem.table_pitch};
  multiply(block.rows, block.keys, problem.dim, {q, problem.dim, 1}, {k, problem.dim, 1}, bias,
           scores, block.keys);
}

// The rows of ids are too far apart, and a block's share of each too short, for the hardware.
template <class Id>
GF_INLINE void prefetch_next_ids(const Attention& problem, const AttentionTask& task,
                                 const PairBlock& block) {
  if (block.key + 2 * block.keys > task.size) return;
  const Id* ids = static_cast<const Id*>(problem.ids) + block.first_pair(task) + block.keys;
  for (Index r = 0; r < block.rows; ++r, ids += task.size) {
    for (Index j = 0; j < block.keys; j += 64 / sizeof(Id)) __builtin_prefetch(ids + j, 0, 2);
    __builtin_prefetch(ids + block.keys - 1, 0, 2);
  }
}

}  // namespace gf::GF_NAMESPACE
