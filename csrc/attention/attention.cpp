// Checks an attention problem and shares it among threads. simd/ has the arithmetic.
#include "attention.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "../base/errors.h"
#include "kernels.h"

namespace gf {
namespace {

// Each part of a split graph packs all keys and values again, which this many rows amortise.
constexpr Index kMinPartRows = 48;
// Packing a token costs about as much as this many pairs.
constexpr Index kPairsPerToken = 12;

enum class Lanes { kByShape, kHeads, kKeys };
std::atomic<Lanes> forced{Lanes::kByShape};

// With heads in the lanes, softmax needs no reduction across lanes and one load gives a vector of
// biases. But there must be enough heads to fill the lanes, and wide heads crowd the caches. `size`
// is the number of tokens in a typical token's graph.
bool has_keys_in_lanes(Index heads, Index dim, Index size) {
  if (const Lanes choice = forced; choice != Lanes::kByShape) return choice == Lanes::kKeys;
  const Index width = isa_for(heads).lanes;
  const double fill = static_cast<double>(heads) / (ceil_div(heads, width) * width);
  // The head dim at which the two are equally fast: a fit to timings of 2 to 20 heads.
  const double even = (active_isa().lanes == 16 ? 64 : 96) * fill * fill * fill;
  return fill <= 0.5 || dim > (size > 200 ? even / 2 : even);
}

// Calls copy(from, to) for the table and each factor, and points the problem at the copies, which
// have `size` floats each and start as zeros.
template <class Copy>
std::vector<float> copy_tables(Attention& problem, Index size, const Copy& copy) {
  std::vector<float> copies(size * (1 + !!problem.score_factor + !!problem.weight_factor));
  float* to = copies.data();
  for (const float** table : {&problem.table, &problem.score_factor, &problem.weight_factor}) {
    if (!*table) continue;
    copy(*table, to);
    *table = to;
    to += size;
  }
  return copies;
}

// Chooses the kernel for a problem's shape, and gives the problem its tables in that kernel's
// layout.
class Kernel {
 public:
  Kernel(Attention& problem, Team& team) {
    Index pairs = 0;
    for (Index g = 0; g < problem.graphs; ++g) pairs += problem.sizes[g] * problem.sizes[g];
    const bool has_factors = problem.score_factor || problem.weight_factor;
    if (has_keys_in_lanes(problem.heads, problem.dim, pairs / std::max<Index>(problem.tokens, 1))) {
      passes = kernels_for<AttentionKernels>(active_isa()).keys[has_factors];
      transpose_table(problem, team);
    } else {
      const bool paired = pairs_queries(problem.heads, active_isa().lanes);
      const Isa& isa = paired ? active_isa() : isa_for(problem.heads);
      passes = kernels_for<AttentionKernels>(isa).heads[has_factors];
      task_heads = paired ? problem.heads : isa.lanes;
      if (!paired) table_ = widen_table(problem);
    }
    groups = ceil_div(problem.heads, task_heads);
  }

  AttentionKernel passes;
  Index task_heads = 1, groups;

 private:
  // A head's biases then share cache lines, which pays if each is read several times.
  void transpose_table(Attention& problem, Team& team) {
    const Index relations = problem.relations, pitch = problem.table_pitch;
    if (pitch == 1 || 4 * relations > problem.pairs) return;
    table_ = copy_tables(problem, relations * problem.heads, [&](const float* from, float* to) {
      constexpr Index kChunk = 4096;
      team.run(ceil_div(relations, kChunk), [&](Index chunk) {
        for (Index head = 0; head < problem.heads; ++head) {
          for (Index r = chunk * kChunk; r < std::min(relations, (chunk + 1) * kChunk); ++r) {
            to[head * relations + r] = from[r * pitch + head];
          }
        }
      });
    });
    problem.table_pitch = 1;
    problem.head_pitch = relations;
  }

  std::vector<float> table_;
};

Index cost(const AttentionTask& task) {
  return (task.row_end - task.row_begin) * (task.size + kPairsPerToken);
}

// Compared as signed numbers, for which even SSE2 has a maximum.
template <class Unsigned>
Index largest_id(const void* ids, Index count) {
  using Signed = std::make_signed_t<Unsigned>;
  constexpr Signed kSign = std::numeric_limits<Signed>::min();
  Signed largest = kSign;
  for (Index i = 0; i < count; ++i) {
    largest = std::max<Signed>(largest, static_cast<const Signed*>(ids)[i] ^ kSign);
  }
  return static_cast<Unsigned>(largest ^ kSign);
}

// One task per graph, for the first heads, after checking that none reads out of bounds.
std::vector<AttentionTask> whole_graphs(const Attention& problem, Team& team) {
  check_sizes(problem);
  std::vector<AttentionTask> tasks;
  Index token = 0, pair = 0;
  for (Index g = 0; g < problem.graphs; ++g) {
    const Index size = problem.sizes[g];
    if (size > 0) tasks.push_back({token, size, pair, 0, size, 0, nullptr});
    token += size;
    pair += size * size;
  }

  constexpr Index kChunk = 1 << 18;
  team.run(ceil_div(pair, kChunk), [&](Index chunk) {
    const Index first = chunk * kChunk, count = std::min(kChunk, pair - first);
    const char* ids = static_cast<const char*>(problem.ids);
    const Index largest = problem.wide_ids ? largest_id<std::uint32_t>(ids + 4 * first, count)
                                           : largest_id<std::uint16_t>(ids + 2 * first, count);
    require(largest < problem.relations && largest <= INT32_MAX, "relation_ids holds ",
            static_cast<std::int32_t>(largest), ", but the table has ", problem.relations, " rows");
  });
  return tasks;
}

// Splits graphs that cost more than 1 / shares of the total into ranges of rows, and sorts the
// tasks by falling cost. With `streams`, tasks too cheap to upset the balance keep their order, so
// that memory is read sequentially.
std::vector<AttentionTask> split_rows(const std::vector<AttentionTask>& graphs, Index shares,
                                      bool streams) {
  Index total = 0;
  for (const AttentionTask& graph : graphs) total += cost(graph);
  std::vector<AttentionTask> tasks;
  for (AttentionTask task : graphs) {
    const Index parts = std::clamp<Index>(ceil_div(cost(task) * shares, total), 1,
                                          std::max<Index>(task.size / kMinPartRows, 1));
    for (Index part = 0; part < parts; ++part) {
      task.row_begin = task.size * part / parts;
      task.row_end = task.size * (part + 1) / parts;
      tasks.push_back(task);
    }
  }
  const Index cheap = streams ? total / (4 * shares) : 0;
  std::stable_sort(tasks.begin(), tasks.end(), [&](const auto& a, const auto& b) {
    return cost(a) > std::max(cost(b), cheap);
  });
  return tasks;
}

// Accumulators for one table's gradient: a [relations, lanes] block per shard and group of heads.
// With distinct ids no two pairs write one row, so the shards share a block. That block is the
// result itself, unless single heads would cause false sharing in it.
class TableSums {
 public:
  using Member = float* AttentionGradients::*;

  TableSums(const Attention& problem, const AttentionGradients& gradients, Member table,
            Index lanes, Index shards)
      : relations_(problem.relations),
        heads_(problem.heads),
        lanes_(lanes),
        groups_(ceil_div(heads_, lanes)),
        copies_(gradients.distinct_ids ? 1 : shards),
        table_(table),
        result_(gradients.*table),
        in_place_(gradients.distinct_ids && heads_ % lanes == 0 && (lanes > 1 || heads_ == 1)) {
    if (result_ && !in_place_) sums_.resize(copies_ * groups_ * relations_ * lanes_);
  }

  void clear(Team& team) {
    if (!result_ || !in_place_) return;
    for_chunks(team, [&](Index begin, Index end) {
      std::fill(result_ + begin * heads_, result_ + end * heads_, 0.0f);
    });
  }

  void attach(Index shard, Index group, AttentionGradients& gradients) {
    if (!result_) return;
    gradients.*table_ = in_place_ ? result_ + group * lanes_ : block(shard % copies_, group);
    gradients.table_pitch = in_place_ ? heads_ : lanes_;
  }

  void finish(Team& team) {
    if (!result_ || in_place_) return;
    for_chunks(team, [&](Index begin, Index end) {
      std::fill(result_ + begin * heads_, result_ + end * heads_, 0.0f);
      for (Index copy = 0; copy < copies_; ++copy) {
        for (Index group = 0; group < groups_; ++group) {
          const float* sums = block(copy, group);
          const Index count = std::min(lanes_, heads_ - group * lanes_);
          for (Index r = begin; r < end; ++r) {
            float* row = result_ + r * heads_ + group * lanes_;
            for (Index lane = 0; lane < count; ++lane) row[lane] += sums[r * lanes_ + lane];
          }
        }
      }
    });
  }

 private:
  float* block(Index copy, Index group) {
    return sums_.data() + (copy * groups_ + group) * relations_ * lanes_;
  }

  template <class Body>
  void for_chunks(Team& team, const Body& body) const {
    constexpr Index kChunk = 1024;
    team.run(ceil_div(relations_, kChunk),
             [&](Index c) { body(c * kChunk, std::min(relations_, (c + 1) * kChunk)); });
  }

  Index relations_, heads_, lanes_, groups_, copies_;
  Member table_;
  float* result_;
  bool in_place_;
  std::vector<float> sums_;
};

}  // namespace

const char* attention_kernel(Index heads, Index dim, Index size) {
  require(heads >= 1, "attention needs at least one head");
  return has_keys_in_lanes(heads, dim, size) ? "keys" : "heads";
}

void select_attention_kernel(const std::string& name) {
  require(name.empty() || name == "heads" || name == "keys", "attention kernel '", name,
          "' is not one of: heads keys");
  forced = name.empty() ? Lanes::kByShape : name == "keys" ? Lanes::kKeys : Lanes::kHeads;
}

void check_sizes(const Attention& problem) {
  require(problem.heads >= 1 && problem.dim >= 1 && problem.dim <= kMaxHeadDim,
          "attention needs at least one head and a head dim of 1 to ", kMaxHeadDim);
  Index tokens = 0, pairs = 0;
  for (Index g = 0; g < problem.graphs; ++g) {
    const Index size = problem.sizes[g];
    require(size >= 0 && size <= problem.tokens - tokens, "graph ", g, " has ", size,
            " tokens, which q does not hold");
    tokens += size;
    pairs += size * size;
  }
  require(tokens == problem.tokens, "the graphs have ", tokens, " tokens, but q has ",
          problem.tokens);
  require(pairs <= problem.pairs, "the graphs have ", pairs, " pairs, but relation_ids has ",
          problem.pairs);
}

std::vector<float> widen_table(Attention& problem) {
  const Index lanes = isa_for(problem.heads).lanes;
  const Index pitch = ceil_div(problem.heads, lanes) * lanes;
  if (problem.table_pitch >= pitch) return {};
  auto wide = copy_tables(problem, problem.relations * pitch, [&](const float* from, float* to) {
    for (Index r = 0; r < problem.relations; ++r) {
      std::copy_n(from + r * problem.table_pitch, problem.heads, to + r * pitch);
    }
  });
  problem.table_pitch = pitch;
  return wide;
}

void attention_forward(Attention problem, Team& team) {
  const std::vector<AttentionTask> graphs = whole_graphs(problem, team);
  const Kernel kernel(problem, team);
  const Index groups = kernel.groups;
  // A multiple of `even` shares gives every thread the same part of a single graph.
  const Index even = team.size() / std::gcd<Index>(team.size(), groups);
  const Index shares = team.size() == 1 ? 1 : ceil_div(4 * team.size(), groups * even) * even;
  const std::vector<AttentionTask> tasks = split_rows(graphs, shares, true);
  // Threads take chains of tasks, in which each task prefetches for the next. The chains get
  // shorter towards the end, so that all threads finish together.
  std::vector<AttentionTask> queue;
  Index left = 0;
  for (AttentionTask task : tasks) {
    for (task.first_head = 0; task.first_head < problem.heads;
         task.first_head += kernel.task_heads) {
      queue.push_back(task);
      left += cost(task);
    }
  }
  std::vector<AttentionTask*> chains;
  Index room = 0;
  for (std::size_t t = 0; t < queue.size(); ++t) {
    if (cost(queue[t]) > room) {
      chains.push_back(&queue[t]);
      room = left / (3 * team.size());
    } else {
      queue[t - 1].next = &queue[t];
    }
    room -= cost(queue[t]);
    left -= cost(queue[t]);
  }
  team.run(chains.size(), [&](Index chain) {
    for (const AttentionTask* task = chains[chain]; task; task = task->next) {
      kernel.passes.forward(problem, *task, team);
    }
  });
}

void attention_backward(Attention problem, const AttentionGradients& gradients, Team& team) {
  const std::vector<AttentionTask> graphs = whole_graphs(problem, team);
  const Kernel kernel(problem, team);
  const Index groups = kernel.groups;

  // Tasks are assigned to shards in advance, which fixes the order of every sum. A thread takes one
  // shard for one group of heads. All shards' tables together are at most about as large as two
  // dense biases.
  Index shard_count = team.size() / std::gcd<Index>(team.size(), groups);
  const Index tables = !!gradients.table + !!gradients.score_factor + !!gradients.weight_factor;
  if (tables && !gradients.distinct_ids) {
    const Index rows = std::max<Index>(2 * problem.pairs, 1 << 20) / tables;
    shard_count = std::clamp<Index>(rows / std::max<Index>(problem.relations, 1), 1, shard_count);
  }
  const std::vector<AttentionTask> tasks = split_rows(graphs, shard_count, shard_count == 1);
  std::vector<std::vector<Index>> shards(shard_count);
  std::vector<Index> loads(shard_count);
  for (std::size_t t = 0; t < tasks.size(); ++t) {
    const auto lightest = std::min_element(loads.begin(), loads.end()) - loads.begin();
    shards[lightest].push_back(t);
    loads[lightest] += cost(tasks[t]);
  }

  // Every part of a graph adds to all of its keys and values. The first writes the result, and
  // the others a buffer of their own, keys and then values.
  const Index width = problem.heads * problem.dim;
  std::vector<std::vector<float>> partial(tasks.size());
  for (std::size_t t = 0; t < tasks.size() && gradients.k.data; ++t) {
    if (tasks[t].row_begin > 0) partial[t].resize(2 * tasks[t].size * width);
  }

  const auto sums_of = [&](TableSums::Member table) {
    return TableSums(problem, gradients, table, kernel.task_heads, shard_count);
  };
  TableSums all_sums[] = {sums_of(&AttentionGradients::table),
                          sums_of(&AttentionGradients::score_factor),
                          sums_of(&AttentionGradients::weight_factor)};
  for (TableSums& sums : all_sums) sums.clear(team);
  team.run(shard_count * groups, [&](Index unit) {
    const Index shard = unit / groups, group = unit % groups;
    const std::vector<Index>& mine = shards[shard];
    AttentionGradients own = gradients;
    for (TableSums& sums : all_sums) sums.attach(shard, group, own);
    for (std::size_t i = 0; i < mine.size(); ++i) {
      AttentionTask task = tasks[mine[i]], next = tasks[mine[(i + 1) % mine.size()]];
      task.first_head = next.first_head = group * kernel.task_heads;
      task.next = i + 1 < mine.size() ? &next : nullptr;
      own.partial = partial[mine[i]].empty() ? nullptr : partial[mine[i]].data();
      kernel.passes.backward(problem, own, task, team);
    }
  });
  for (TableSums& sums : all_sums) sums.finish(team);

  for (std::size_t t = 0; t < tasks.size(); ++t) {
    if (partial[t].empty()) continue;
    const float* from = partial[t].data();
    for (const Rows<float>& to : {gradients.k, gradients.v}) {
      for (Index row = 0; row < tasks[t].size; ++row, from += width) {
        float* token = to.data + (tasks[t].first_token + row) * to.stride;
        for (Index c = 0; c < width; ++c) token[c] += from[c];
      }
    }
  }
}

}  // namespace gf
