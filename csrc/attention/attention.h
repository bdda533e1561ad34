// dropout(softmax(scale q.k score_factor[id] + table[id]) weight_factor[id]) v over packed graphs,
// and its gradients.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "../base/dropout.h"
#include "../base/parallel.h"

namespace gf {

constexpr Index kMaxHeadDim = 256;

// A [tokens, heads, dim] tensor whose tokens are contiguous and lie `stride` floats apart.
template <class T>
struct Rows {
  T* data;
  Index stride;

  Rows<const T> read() const { return {data, stride}; }
};

struct Attention {
  Index tokens, heads, dim;
  Rows<const float> q, k, v;
  Rows<float> out;
  // [tokens, 2, heads]: each row's largest score and 1 / sum(exp(score - largest)). A single
  // log-sum-exp would lose the sum beside a huge finite bias.
  float* stats;

  Index relations;
  const float* table;  // [relations, table_pitch]
  Index table_pitch;

  Index graphs;
  const Index* sizes;  // tokens per graph
  Index pairs;
  const void* ids;  // [pairs]
  bool wide_ids;    // int32, not uint16

  float scale;
  Dropout dropout;

  Index head_pitch = 1;  // from head to head in the table, which the passes may transpose

  // Laid out as the table is. Null stands for ones.
  const float *score_factor = nullptr, *weight_factor = nullptr;
};

struct AttentionGradients {
  Rows<const float> out;
  Rows<float> q, k, v;                          // all null if none of them needs a gradient
  float *table, *score_factor, *weight_factor;  // each null if it needs none
  Index table_pitch;
  // If set, a task's [2, size, heads, dim] share of the k and v gradients goes here.
  float* partial;
  bool distinct_ids;  // no two pairs share an id
};

// Some query rows of one graph, for one head or one vector of heads.
struct AttentionTask {
  Index first_token, size, first_pair;
  Index row_begin, row_end;
  Index first_head;
  const AttentionTask* next;  // what the same thread will do next, if that is known
};

// Which kernel runs graphs of `size` tokens: the one with "heads" or with "keys" in its vector
// lanes. Their results differ by rounding only.
const char* attention_kernel(Index heads, Index dim, Index size);

// Forces one kernel. The empty name restores the choice by shape.
void select_attention_kernel(const std::string& name);

// Refuses shapes that the kernels lack, and sizes that disagree with the tokens and pairs.
// Pairs after the last graph's are allowed, and never read.
void check_sizes(const Attention& problem);

// The kernels load whole vectors of heads, so tables with fewer columns are copied with padding,
// and the problem then points into the returned copy. Both passes call this themselves.
std::vector<float> widen_table(Attention& problem);

void attention_forward(Attention problem, Team& team);

// The result depends on the team's size, but not on timing.
void attention_backward(Attention problem, const AttentionGradients& gradients, Team& team);

}  // namespace gf
