#include "shortest_paths.h"

#include <algorithm>
#include <array>

namespace gf {
namespace {

// Up to this many nodes, every distance and every node fits a byte beside kNoBytePath.
constexpr int kByteNodes = kNoBytePath;
// In units of one node or edge visited from one source, each a few nanoseconds.
constexpr double kLeastRangeCost = 8e3, kMostRangeCost = 8e6;

}  // namespace

void PathFinder::load(const Graph& graph) {
  graph_ = graph;
  const int n = graph.nodes;
  tree_.order.resize(n);
  tree_.distance.resize(n);
  tree_.parent.resize(n);
  tree_.type.resize(n);
  if (n > kByteNodes) {
    highest_.resize(n);
    return;
  }
  const Isa& isa = isa_for(ceil_div(n, sizeof(float)));
  const int vector_bytes = isa.lanes * static_cast<int>(sizeof(float));
  pitch_ = static_cast<int>(ceil_div(n, vector_bytes)) * vector_bytes;
  distances_.assign(n * pitch_, kNoBytePath);
  parents_.assign(n * pitch_, 0);
  types_.resize(std::max<std::size_t>(types_.size(), n * n));
  for (int u = 0; u < n; ++u) {
    for (Index a = graph.first_arc[u]; a < graph.first_arc[u + 1]; ++a) {
      const Arc arc = graph.arcs[a];
      distances_[u * pitch_ + arc.target] = 1;
      parents_[u * pitch_ + arc.target] = static_cast<std::uint8_t>(u);
      types_[u * n + arc.target] = arc.type;
    }
    distances_[u * pitch_ + u] = 0;
  }
  kernels_ = &kernels_for<GraphKernels>(isa);
  kernels_->floyd_warshall(distances_.data(), parents_.data(), n, pitch_);
}

const PathTree& PathFinder::from(int source) {
  if (graph_.nodes > kByteNodes) {
    search(source);
  } else {
    read_matrices(source);
  }
  return tree_;
}

void PathFinder::read_matrices(int source) {
  const int n = graph_.nodes;
  const std::uint8_t* distances = &distances_[source * pitch_];
  const std::uint8_t* parents = &parents_[source * pitch_];
  std::array<std::uint8_t, kByteNodes + 1> ranks;
  kernels_->rank_nodes(distances, ranks.data(), n);
  int *const order = tree_.order.data(), *const distance = tree_.distance.data();
  int* const parent = tree_.parent.data();
  std::int32_t* const type = tree_.type.data();
  const std::int32_t* const types = types_.data();
  for (int v = 0; v < n; ++v) {
    const int u = parents[v];
    distance[v] = distances[v];
    parent[v] = u;
    type[v] = types[u * n + v];
    order[ranks[v]] = v;
  }
  int reached = n;
  for (; distance[order[reached - 1]] == kNoBytePath; --reached) {
    distance[order[reached - 1]] = kUnreachable;
  }
  tree_.reached = reached;
}

// Of two nodes at one distance, the better parent is the one whose path avoids the highest node
// that the two paths do not share.
bool PathFinder::prefers(int candidate, int holder) const {
  if (highest_[candidate] != highest_[holder]) return highest_[candidate] < highest_[holder];
  int candidate_top = -1, holder_top = -1;
  for (; candidate != holder; candidate = tree_.parent[candidate], holder = tree_.parent[holder]) {
    candidate_top = std::max(candidate_top, candidate);
    holder_top = std::max(holder_top, holder);
  }
  return candidate_top < holder_top;
}

void PathFinder::search(int source) {
  std::fill(tree_.distance.begin(), tree_.distance.end(), kUnreachable);
  int* const order = tree_.order.data();
  int* const distance = tree_.distance.data();
  int reached = 1;
  order[0] = source;
  distance[source] = 0;
  highest_[source] = -1;
  for (int head = 0; head < reached; ++head) {
    const int u = order[head], next = distance[u] + 1;
    const bool all_settled = reached == graph_.nodes && distance[order[reached - 1]] < next;
    if (next == kUnreachable || all_settled) break;
    for (Index a = graph_.first_arc[u]; a < graph_.first_arc[u + 1]; ++a) {
      const int v = graph_.arcs[a].target;
      if (distance[v] < next) continue;
      if (distance[v] > next) {
        distance[v] = next;
        order[reached++] = v;
      } else if (!prefers(u, tree_.parent[v])) {
        continue;
      }
      tree_.parent[v] = u;
      tree_.type[v] = graph_.arcs[a].type;
      highest_[v] = std::max(highest_[u], v);
    }
  }
  tree_.reached = reached;
}

std::vector<SourceRange> split_sources(const Graphs& graphs, int threads) {
  const auto source_cost = [](const Graph& graph) {
    return static_cast<double>(graph.nodes + (graph.nodes > kByteNodes ? graph.arc_count() : 0));
  };
  double total = 0;
  for (Index g = 0; g < graphs.size(); ++g) total += graphs[g].nodes * source_cost(graphs[g]);
  const double share = std::clamp(total / threads, kLeastRangeCost, kMostRangeCost);

  std::vector<SourceRange> ranges;
  SourceRange range{};
  double cost = 0;
  for (Index g = 0; g < graphs.size(); ++g) {
    const Graph graph = graphs[g];
    for (int source = 0; source < graph.nodes; ++source) {
      cost += source_cost(graph);
      if (cost < share && !(g + 1 == graphs.size() && source + 1 == graph.nodes)) continue;
      range.end_graph = g;
      range.end_source = source + 1;
      ranges.push_back(range);
      range = {g, source + 1, 0, 0};
      cost = 0;
    }
  }
  return ranges;
}

std::vector<Index> pair_offsets(const Graphs& graphs, int extra) {
  std::vector<Index> offsets{0};
  for (Index g = 0; g < graphs.size(); ++g) {
    const Index side = graphs[g].nodes + extra;
    offsets.push_back(offsets.back() + side * side);
  }
  return offsets;
}

}  // namespace gf
