#include "relations.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "intern.h"
#include "shortest_paths.h"

namespace gf {
namespace {

// Relations as a trie. Each is its parent, some steps farther, with at most one more edge, so a
// pair's relation follows from its predecessor's in constant time.
class RelationTrie {
 public:
  static constexpr std::int32_t kVNode = 0, kSelf = 1, kRoots = 2;

  struct Node {
    std::int32_t parent, type, distance, hops;
    std::int32_t farther;  // caches extend(this, kNoEdge, 1); kVNode until known
  };

  std::size_t size() const { return nodes_.size(); }
  const Node& operator[](std::size_t id) const { return nodes_[id]; }

  std::int32_t extend(std::int32_t parent, std::int32_t type, int steps) {
    const std::int32_t distance = nodes_[parent].distance + steps;
    const std::uint64_t hash = hash_step(hash_step(distance, parent), type);
    const std::int32_t id = kRoots + interner_.find_or_add(hash, [&](std::int32_t known) {
      const Node& node = nodes_[kRoots + known];
      return node.parent == parent && node.type == type && node.distance == distance;
    });
    if (static_cast<std::size_t>(id) == size()) {
      nodes_.push_back({parent, type, distance, nodes_[parent].hops + (type != kNoEdge), kVNode});
    }
    return id;
  }

  std::int32_t farther(std::int32_t parent) {
    if (nodes_[parent].farther == kVNode) {
      const std::int32_t id = extend(parent, kNoEdge, 1);
      nodes_[parent].farther = id;
    }
    return nodes_[parent].farther;
  }

  // Adds the other trie's relations, and returns their ids in this one.
  std::vector<std::int32_t> absorb(const RelationTrie& other) {
    std::vector<std::int32_t> renamed{kVNode, kSelf};
    for (std::size_t id = kRoots; id < other.size(); ++id) {
      const Node& node = other[id];
      const int steps = node.distance - other[node.parent].distance;
      renamed.push_back(extend(renamed[node.parent], node.type, steps));
    }
    return renamed;
  }

  Relations list(int hops) const {
    Relations out{std::vector<Index>(size()), std::vector<Index>(size() * hops, kNoEdge)};
    for (std::size_t id = 0; id < size(); ++id) {
      const Node& node = nodes_[id];
      out.distance[id] = node.distance;
      if (id < kRoots) continue;
      Index* types = out.edge_types.data();
      const Index* inherited = types + static_cast<Index>(node.parent) * hops;
      for (int hop = 0; hop < node.hops; ++hop) types[id * hops + hop] = inherited[hop];
      if (node.type != kNoEdge) types[id * hops + node.hops - 1] = node.type;
    }
    return out;
  }

 private:
  std::vector<Node> nodes_{{kVNode, kNoEdge, kVNodeDistance, 0, kVNode},
                           {kSelf, kNoEdge, 0, 0, kVNode}};
  Interner interner_;
};

// Caches the relation that one more edge leads to, for the first relations and edge types. That
// covers molecules, and saves their pairs a hash lookup and its unpredictable branches.
class StepCache {
 public:
  // Slot 0 is for an edge past the last hop, and slot t + 1 for type t. kVNode means unknown.
  std::int32_t find(std::int32_t relation, std::int32_t slot) const {
    return covers(relation, slot) ? next_[slot * kPitch + relation] : RelationTrie::kVNode;
  }

  void add(std::int32_t relation, std::int32_t slot, std::int32_t next) {
    if (!covers(relation, slot) || next > UINT16_MAX) return;
    next_[slot * kPitch + relation] = static_cast<std::uint16_t>(next);
  }

 private:
  // Stored slot by slot, because a few slots get nearly all lookups and then fit in the L1 cache.
  // The pitch keeps their first entries out of one cache set.
  static constexpr std::int32_t kRelations = 1 << 12, kSlots = 16, kPitch = kRelations + 160;
  static bool covers(std::int32_t relation, std::int32_t slot) {
    return relation < kRelations && slot < kSlots;
  }
  std::vector<std::uint16_t> next_ = std::vector<std::uint16_t>(kSlots * kPitch);
};

template <bool legacy>
void relate_paths(const PathTree& tree, int hops, RelationTrie& trie, StepCache& steps,
                  std::int32_t* row) {
  const int *const order = tree.order.data(), *const parent = tree.parent.data();
  const int* const distance = tree.distance.data();
  const std::int32_t* const types = tree.type.data();
  const int source = order[0];
  row[source] = RelationTrie::kSelf;
  for (int i = 1, reached = tree.reached; i < reached; ++i) {
    const int v = order[i], u = parent[v];
    if (legacy && u == 0 && u != source && trie[row[parent[u]]].hops < hops) {
      row[v] = trie.extend(row[parent[u]], kFeaturelessHop, 2);
      continue;
    }
    const std::int32_t before = row[u], type = types[v];
    // Only a legacy path has fewer hops than edges, and needs the trie to count them.
    const bool typed = legacy ? trie[before].hops < hops : distance[v] <= hops;
    const std::int32_t slot = (type + 1) & -std::int32_t{typed};
    std::int32_t next = steps.find(before, slot);
    if (next == RelationTrie::kVNode) {
      next = typed ? trie.extend(before, kFirstEdgeType + type, 1) : trie.farther(before);
      steps.add(before, slot, next);
    }
    row[v] = next;
  }
}

void relate_directly(const Graph& graph, const PathTree& tree, RelationTrie& trie,
                     std::int32_t* row) {
  const int source = tree.order[0];
  row[source] = RelationTrie::kSelf;
  for (Index a = graph.first_arc[source]; a < graph.first_arc[source + 1]; ++a) {
    const Arc arc = graph.arcs[a];
    row[arc.target] =
        trie.extend(RelationTrie::kSelf, kFirstEdgeType + arc.type, arc.target != source);
  }
  for (int i = 1; i < tree.reached; ++i) {
    const int v = tree.order[i];
    if (tree.distance[v] > 1) row[v] = trie.extend(RelationTrie::kSelf, kNoEdge, tree.distance[v]);
  }
}

}  // namespace

template <class Id>
std::optional<Relations> find_relations(const Graphs& graphs, PathRule rule, int hops, Id* ids,
                                        Team& team) {
  constexpr std::size_t kCapacity = std::size_t{std::numeric_limits<Id>::max()} + 1;
  const std::vector<Index> offsets = pair_offsets(graphs, 1);
  const std::vector<SourceRange> ranges = split_sources(graphs, team.size());
  const auto row_of = [&](Index g, int source) {
    return ids + offsets[g] + (source + Index{1}) * (graphs[g].nodes + 1);
  };

  // Each range numbers its relations in a trie of its own.
  std::vector<RelationTrie> tries(std::max<std::size_t>(ranges.size(), 1));
  std::atomic<bool> fits{true};
  team.run(ranges.size(), [&](Index r) {
    if (!fits) return;
    RelationTrie trie;
    StepCache steps;
    std::vector<std::int32_t> row;
    for_each_tree(graphs, ranges[r], [&](Index g, const PathTree& tree) {
      const Graph graph = graphs[g];
      const int n = graph.nodes, source = tree.order[0];
      row.resize(n);
      if (tree.reached < n) {
        std::fill(row.begin(), row.end(), trie.extend(RelationTrie::kSelf, kNoEdge, kUnreachable));
      }
      if (rule == PathRule::kDirect) {
        relate_directly(graph, tree, trie, row.data());
      } else if (rule == PathRule::kLegacy) {
        relate_paths<true>(tree, hops, trie, steps, row.data());
      } else {
        relate_paths<false>(tree, hops, trie, steps, row.data());
      }
      if (source == 0) std::fill_n(ids + offsets[g], n + 1, RelationTrie::kVNode);
      Id* out = row_of(g, source);
      out[0] = RelationTrie::kVNode;
      std::copy(row.begin(), row.end(), out + 1);
      if (trie.size() > kCapacity) fits = false;
      return fits.load();
    });
    tries[r] = std::move(trie);
  });

  // Merging the tries in order gives the numbering that a single range would have had.
  std::vector<std::vector<std::int32_t>> renamed(ranges.size());
  for (std::size_t r = 1; r < ranges.size() && fits; ++r) {
    team.checkpoint();
    renamed[r] = tries[0].absorb(tries[r]);
    tries[r] = {};
    fits = tries[0].size() <= kCapacity;
  }
  if (!fits) return std::nullopt;
  team.run(static_cast<Index>(ranges.size()) - 1, [&](Index task) {
    const SourceRange& range = ranges[task + 1];
    const std::int32_t* names = renamed[task + 1].data();
    Id* const end = row_of(range.end_graph, range.end_source);
    for (Id* id = row_of(range.graph, range.source); id != end; ++id) {
      *id = static_cast<Id>(names[*id]);
    }
  });
  return tries[0].list(hops);
}

template std::optional<Relations> find_relations(const Graphs&, PathRule, int, std::uint16_t*,
                                                 Team&);
template std::optional<Relations> find_relations(const Graphs&, PathRule, int, std::int32_t*,
                                                 Team&);

}  // namespace gf
