// The whole forward pass of a frozen model. graphormer_fast/ops/encodings/definition.py has the
// formulas of the embeddings and the bias table in PyTorch.
#pragma once

#include "layers.h"

namespace gf {

// A contiguous [rows, columns] array, with a name for error messages.
template <class T>
struct Matrix {
  const T* data;
  Index rows, columns;
  const char* name;

  const T* row(Index r) const { return data + r * columns; }
};

struct FrozenModel {
  Index width, heads, dim;

  Matrix<float> atoms, in_degrees, out_degrees;
  const float* vnode;  // [width]
  float embed_scale;
  Norm embed_norm;

  Matrix<float> edges, distances;
  const float* hop_weights;  // [hops, heads, heads], or null for single-hop edges
  const float* vnode_bias;   // [heads]
  Index hops, distance_shift, first_masked_distance, vnode_distance;

  std::vector<FrozenLayer> layers;

  Packed transform, classifier;
  Activation activation;
  Norm head_norm;
  Index classes;
};

struct FrozenBatch {
  Attention pairs;  // without the table
  Matrix<Index> node_tokens, node_rows, in_degree_rows, out_degree_rows;
  Matrix<Index> relation_distance, relation_edges, edge_rows;
  const float* perturb;    // [nodes, width], or null
  const float* pair_bias;  // [pairs, heads], or null
};

// Where a call stops. Its result is [tokens, width], [graphs, width] or [graphs, classes].
enum class Stage { kTokens, kVnodes, kOutputs };

void run_frozen_model(const FrozenModel& model, const FrozenBatch& batch, Stage stage, float* out,
                      Team& team);

// The prediction head alone: `states` is [rows, width], and `out` is [rows, classes].
void run_frozen_head(const FrozenModel& model, Index rows, const float* states, float* out,
                     Team& team);

}  // namespace gf
