// The reference's dense arrays, for programs that keep its data layout.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "graphs.h"

namespace gf {

// What a path matrix holds for a pair that needs no split. The legacy value is also a node.
constexpr Index direct_marker(bool legacy) { return legacy ? 0 : -1; }

// The reference's `floyd_warshall`: nodes^2 distances and split nodes per graph.
void path_matrices(const Graphs& graphs, bool legacy, Index* distance, Index* path, Team& team);

struct PathEdgesInput {
  Index position;  // what messages call this graph
  Index nodes, hops, columns;
  const Index* path;       // [nodes, nodes]
  const Index* edge_feat;  // [nodes, nodes, columns]
  bool legacy;
  Index shift;  // added to every output
};

// The reference's `gen_edge_input`: out[i, j, h] is the h-th edge of the path, or -1.
template <class T>
void path_edges(const PathEdgesInput& input, T* out, Team& team);

// An array of four axes, of which the last is contiguous. Strides count elements.
struct Block {
  const void* data;
  bool narrow;  // int32, not int64
  std::array<Index, 4> shape;
  std::array<Index, 3> strides;
};

// out[b] gets blocks[b] + shift in its leading corner. The rest of `out` is left as it is.
void stack_blocks(const std::vector<Block>& blocks, Index shift, const std::array<Index, 4>& shape,
                  Index* out, Team& team);

}  // namespace gf
