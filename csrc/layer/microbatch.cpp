#include "microbatch.h"

#include <algorithm>

namespace gf {
namespace {

// Splits the graphs into about `count` microbatches with similar numbers of tokens.
std::vector<Microbatch> split_graphs(const Attention& all, Index count, Index token_cost) {
  std::vector<Microbatch> microbatches;
  Index token = 0, pair = 0, current = -1;
  for (Index g = 0; g < all.graphs; ++g) {
    const Index size = all.sizes[g];
    const Index slot = size ? (token + size / 2) * count / all.tokens : current;
    if (slot != current) microbatches.push_back({g, 0, token, 0, pair, 0, 0});
    current = slot;
    if (microbatches.empty()) continue;
    Microbatch& micro = microbatches.back();
    micro.graphs += 1;
    micro.tokens += size, token += size;
    micro.pairs += size * size, pair += size * size;
    micro.cost += size * (size + token_cost);
  }
  return microbatches;
}

}  // namespace

Attention Microbatch::of(Attention whole) const {
  whole.sizes += first_graph;
  whole.ids = static_cast<const char*>(whole.ids) + first_pair * (whole.wide_ids ? 4 : 2);
  whole.graphs = graphs, whole.tokens = tokens, whole.pairs = pairs;
  whole.dropout = whole.dropout.from_token(first_token);
  return whole;
}

std::vector<std::vector<Microbatch>> assign_microbatches(const Attention& all,
                                                         const MicrobatchLimits& limits,
                                                         int threads) {
  const Index count = ceil_div(all.tokens, limits.max_tokens * threads) * threads;
  if (all.tokens < limits.min_tokens * count) return {};
  std::vector<Microbatch> microbatches = split_graphs(all, count, limits.token_cost);
  std::stable_sort(microbatches.begin(), microbatches.end(),
                   [](const Microbatch& a, const Microbatch& b) { return a.cost > b.cost; });
  std::vector<std::vector<Microbatch>> shares(threads);
  std::vector<Index> loads(threads);
  Index total = 0;
  for (const Microbatch& micro : microbatches) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    shares[lightest - loads.begin()].push_back(micro);
    *lightest += micro.cost;
    total += micro.cost;
  }
  // The threads should finish within a fifth of an even share.
  if (5 * threads * *std::max_element(loads.begin(), loads.end()) > 6 * total) return {};
  return shares;
}

void for_each_microbatch(const std::vector<std::vector<Microbatch>>& shares, Team& team,
                         const std::function<void(const Microbatch&, Team&)>& body) {
  std::vector<Microbatch> microbatches;
  for (const std::vector<Microbatch>& share : shares)
    microbatches.insert(microbatches.end(), share.begin(), share.end());
  std::stable_sort(microbatches.begin(), microbatches.end(),
                   [](const Microbatch& a, const Microbatch& b) { return a.cost > b.cost; });
  team.run(microbatches.size(), [&](Index micro) {
    Team alone(1, [&] { team.checkpoint(); });
    body(microbatches[micro], alone);
  });
}

}  // namespace gf
