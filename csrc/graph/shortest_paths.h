// Shortest paths with the reference's choice among ties.
//
// The reference runs Floyd-Warshall with ascending k and strict improvement. Of all shortest
// paths, that picks the one whose interior nodes have the smallest sum of 2^node, so the paths
// from one source form a tree.
#pragma once

#include <cstdint>
#include <vector>

#include "graphs.h"
#include "kernels.h"

namespace gf {

// The chosen paths from one source.
struct PathTree {
  int reached = 0;                 // nodes nearer than kUnreachable
  std::vector<int> order;          // those nodes, nearest first; order[0] is the source
  std::vector<int> distance;       // per node
  std::vector<int> parent;         // per reached node but the source
  std::vector<std::int32_t> type;  // of the edge from the parent
};

// Small graphs get a vectorised Floyd-Warshall on bytes, large ones a search per source.
class PathFinder {
 public:
  void load(const Graph& graph);
  // Valid until the next call.
  const PathTree& from(int source);

 private:
  void read_matrices(int source);
  void search(int source);
  bool prefers(int candidate, int holder) const;

  Graph graph_{};
  PathTree tree_;
  const GraphKernels* kernels_ = nullptr;
  int pitch_ = 0;
  std::vector<std::uint8_t> distances_, parents_;
  std::vector<std::int32_t> types_;
  std::vector<int> highest_;  // per node, the highest node on its path, the source aside
};

// Consecutive sources, from (graph, source) up to but without (end_graph, end_source).
struct SourceRange {
  Index graph;
  int source;
  Index end_graph;
  int end_source;
};

// Cuts all sources of the batch into ranges of about equal cost, in order.
std::vector<SourceRange> split_sources(const Graphs& graphs, int threads);

// Calls visit(graph index, tree) for each source of the range, while it returns true.
template <class Visit>
void for_each_tree(const Graphs& graphs, const SourceRange& range, const Visit& visit) {
  PathFinder finder;
  for (Index g = range.graph; g <= range.end_graph; ++g) {
    const int begin = g == range.graph ? range.source : 0;
    const int end = g == range.end_graph ? range.end_source : graphs[g].nodes;
    if (begin < end) finder.load(graphs[g]);
    for (int source = begin; source < end; ++source) {
      if (!visit(g, finder.from(source))) return;
    }
  }
}

// Where each graph's (nodes + extra)^2 pairs start in a flat array; the last entry is the total.
std::vector<Index> pair_offsets(const Graphs& graphs, int extra);

}  // namespace gf
