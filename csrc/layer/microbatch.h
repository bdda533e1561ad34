// Graphs do not interact, so a thread can take a microbatch of them through many steps. Their
// states stay in its cache, and the threads synchronize once instead of after every step.
#pragma once

#include <vector>

#include "../attention/attention.h"

namespace gf {

// Consecutive whole graphs.
struct Microbatch {
  Index first_graph, graphs, first_token, tokens, first_pair, pairs;
  Index cost;

  // This microbatch's part of a problem. The caller must offset the tensors with a row per token.
  Attention of(Attention whole) const;
};

struct MicrobatchLimits {
  Index min_tokens, max_tokens;  // of the average microbatch
  Index token_cost;              // the cost of one token's matmuls, where a pair costs 1
};

// For each thread, microbatches of about the same total cost. Empty if the graphs are too few or
// too uneven for that: the team should then share each step.
std::vector<std::vector<Microbatch>> assign_microbatches(const Attention& all,
                                                         const MicrobatchLimits& limits,
                                                         int threads);

// Calls `body` for every microbatch, on whichever thread is free, with a team of that one thread.
void for_each_microbatch(const std::vector<std::vector<Microbatch>>& shares, Team& team,
                         const std::function<void(const Microbatch&, Team&)>& body);

}  // namespace gf
