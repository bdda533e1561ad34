// Floyd-Warshall on saturating bytes.
#pragma once

#include "../../simd/vec.h"

namespace gf::GF_NAMESPACE {

typedef std::uint8_t Bytes __attribute__((vector_size(sizeof(Vec))));

// Shortens one vector of a row's paths through node k, which is `to_k` away. `tail` and
// `new_parent` are the same columns of row k.
inline void relax(std::uint8_t* distances, std::uint8_t* parents, std::uint8_t to_k, Bytes tail,
                  Bytes new_parent) {
  const Bytes head = Bytes{} + to_k, room = ~head;
  const Bytes through_k = head + (tail < room ? tail : room), known = load<Bytes>(distances);
  const Bytes best = through_k < known ? through_k : known, old_parent = load<Bytes>(parents);
  store(distances, best);
  store(parents, best == known ? old_parent : new_parent);
}

inline void floyd_warshall(std::uint8_t* distances, std::uint8_t* parents, int nodes, int pitch) {
  constexpr int kStep = sizeof(Bytes);
  // Skipping a row that cannot reach k pays only if the row costs more than a missed branch.
  const bool skip_rows = pitch > 2 * kStep;
  for (int k = 0, end = nodes * pitch; k < nodes; ++k) {
    const std::uint8_t *tail = distances + k * pitch, *new_parent = parents + k * pitch;
    if (pitch == kStep) {  // row k does not change in step k, so it can stay in registers
      const Bytes whole_tail = load<Bytes>(tail), whole_parent = load<Bytes>(new_parent);
      for (int row = 0; row < end; row += kStep) {
        relax(distances + row, parents + row, distances[row + k], whole_tail, whole_parent);
      }
      continue;
    }
    for (int row = 0; row < end; row += pitch) {
      const std::uint8_t to_k = distances[row + k];
      if (skip_rows && to_k == kNoBytePath) continue;
      for (int j = 0; j < pitch; j += kStep) {
        relax(distances + row + j, parents + row + j, to_k, load<Bytes>(tail + j),
              load<Bytes>(new_parent + j));
      }
    }
  }
}

inline void rank_nodes(const std::uint8_t* distances, std::uint8_t* ranks, int nodes) {
  if (nodes > static_cast<int>(sizeof(Bytes))) {
    // A counting sort, in which the distance `nodes` stands for no path.
    int start[kNoBytePath + 2];
    for (int d = 0; d < nodes + 2; ++d) start[d] = 0;
    for (int v = 0; v < nodes; ++v) {
      ranks[v] = static_cast<std::uint8_t>(distances[v] < nodes ? distances[v] : nodes);
      ++start[ranks[v] + 1];
    }
    for (int d = 0; d < nodes; ++d) start[d + 1] += start[d];
    for (int v = 0; v < nodes; ++v) ranks[v] = static_cast<std::uint8_t>(start[ranks[v]]++);
    return;
  }
  // A row of one vector is faster to rank by counting the nodes that sort before each node.
  const Bytes own = load<Bytes>(distances);
  Bytes node{}, other{}, rank{};
  for (std::size_t v = 0; v < sizeof(Bytes); ++v) node[v] = static_cast<std::uint8_t>(v);
  for (int w = 0; w < nodes; ++w, other += 1) {
    const Bytes theirs = Bytes{} + distances[w];
    rank -= (Bytes)((theirs <= own) & ~((theirs == own) & (node <= other)));  // true is -1
  }
  store(ranks, rank);
}

}  // namespace gf::GF_NAMESPACE
