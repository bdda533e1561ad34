// A batch of graphs as adjacency lists, and the embedding rows of their features.
#pragma once

#include <cstdint>
#include <vector>

#include "../base/parallel.h"

namespace gf {

// The reference's distance for "no path". Paths this long or longer count as no path.
constexpr int kUnreachable = 510;
// Each feature column owns this many rows of its embedding table.
constexpr Index kColumnRows = 512;

// Graphs as the caller lists them: edges of one graph after another, numbered within the graph.
struct EdgeLists {
  Index graphs;
  const Index* node_counts;  // [graphs]
  const Index* edge_counts;  // [graphs]
  Index edges;
  const Index* sources;       // [edges]
  const Index* targets;       // [edges]
  const std::int32_t* types;  // [edges], or null if all edges are alike
  Index first_position;       // the number that error messages give the first graph
};

struct Arc {
  std::int32_t target;
  std::int32_t type;
};

// One graph: node u's distinct out-edges are arcs[first_arc[u]] ... arcs[first_arc[u + 1] - 1].
struct Graph {
  int nodes;
  const Index* first_arc;
  const Arc* arcs;

  Index arc_count() const { return first_arc[nodes] - first_arc[0]; }
};

// An edge that is listed twice with different features. The last listing is the one kept.
struct Conflict {
  Index graph, source, target;
};

class Graphs {
 public:
  explicit Graphs(const EdgeLists& lists);

  Index size() const { return static_cast<Index>(first_node_.size()) - 1; }
  Index nodes() const { return first_node_.back(); }
  Graph operator[](Index g) const {
    return {static_cast<int>(first_node_[g + 1] - first_node_[g]),
            first_arc_.data() + first_node_[g], arcs_.data()};
  }
  // One more than the largest edge type.
  Index edge_types() const;
  // The first conflict of each graph that has one.
  const std::vector<Conflict>& conflicts() const { return conflicts_; }
  // Distinct in- and out-neighbours of every node; a self-loop counts once in each.
  void degrees(Index* in, Index* out) const;

 private:
  std::vector<Index> first_node_{0};
  std::vector<Index> first_arc_{0};
  std::vector<Arc> arcs_;
  std::vector<Conflict> conflicts_;
};

struct FeatureMatrix {
  const char* field;
  const Index* values;  // [rows, columns]
  Index rows, columns;
  Index graphs;
  const Index* counts;  // [graphs]: each graph's share of the rows
  Index first_position;
};

// out[i, c] = value + 512 c + offset. Refuses a value that would land in another column's rows,
// or at `table_rows` or beyond.
void embedding_rows(const FeatureMatrix& features, Index offset, Index table_rows, Index* out);

}  // namespace gf
