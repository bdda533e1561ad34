#include "model.h"

#include <algorithm>
#include <cmath>

#include "../base/errors.h"
#include "../base/scratch.h"
#include "../layer/rowwise.h"

namespace gf {
namespace {

void add_row(float* sums, const float* terms, Index count, float factor = 1) {
  for (Index i = 0; i < count; ++i) sums[i] += terms[i] * factor;
}

void check_range(const Matrix<Index>& ids, Index shift, Index rows) {
  for (Index i = 0; i < ids.rows * ids.columns; ++i) {
    if (ids.data[i] >= -shift && ids.data[i] < rows - shift) continue;
    fail(ids.name, " holds ", ids.data[i], " in row ", i / ids.columns, ", but must be from ",
         -shift, " to ", rows - shift - 1);
  }
}

void embed(const FrozenModel& m, const FrozenBatch& b, float* x, Team& team) {
  const Index width = m.width, tokens = b.pairs.tokens;
  check_range(b.node_tokens, 0, tokens);
  check_range(b.node_rows, 0, m.atoms.rows);
  check_range(b.in_degree_rows, 0, m.in_degrees.rows);
  check_range(b.out_degree_rows, 0, m.out_degrees.rows);
  std::vector<Index> nodes(tokens, -1);
  for (Index node = 0; node < b.node_tokens.rows; ++node) nodes[b.node_tokens.data[node]] = node;

  const Index step = std::max<Index>((1 << 15) / width, 1);
  team.run(ceil_div(tokens, step), [&](Index block) {
    for (Index token = block * step; token < std::min(tokens, (block + 1) * step); ++token) {
      float* const row = x + token * width;
      const Index node = nodes[token];
      std::copy_n(node < 0 ? m.vnode : m.in_degrees.row(b.in_degree_rows.data[node]), width, row);
      if (node >= 0) {
        add_row(row, m.out_degrees.row(b.out_degree_rows.data[node]), width);
        for (Index c = 0; c < b.node_rows.columns; ++c) {
          add_row(row, m.atoms.row(b.node_rows.row(node)[c]), width);
        }
        if (b.perturb) add_row(row, b.perturb + node * width, width);
      }
      for (Index c = 0; c < width && m.embed_scale != 1; ++c) row[c] *= m.embed_scale;
    }
  });
  const Norm& norm = m.embed_norm;
  if (!norm.weight) return;
  add_norm_forward(
      {tokens, width, x, nullptr, norm.weight, norm.bias, norm.epsilon, {}, x, nullptr, nullptr},
      team);
}

// [hops, edge types, heads]: each edge type's embedding times each hop's weights.
std::vector<float> hop_terms(const FrozenModel& m, const FrozenBatch& b) {
  const Index heads = m.heads, types = b.edge_rows.rows, columns = b.edge_rows.columns;
  check_range(b.edge_rows, 0, m.edges.rows);
  std::vector<float> edges(types * heads), terms(m.hops * types * heads);
  for (Index i = 0; i < types * columns; ++i) {
    add_row(&edges[i / columns * heads], m.edges.row(b.edge_rows.data[i]), heads, 1.0f / columns);
  }
  if (!m.hop_weights) return edges;
  for (Index i = 0; i < m.hops * types; ++i) {
    for (Index h = 0; h < heads; ++h) {
      add_row(&terms[i * heads], m.hop_weights + (i / types * heads + h) * heads, heads,
              edges[i % types * heads + h]);
    }
  }
  return terms;
}

void relation_table(const FrozenModel& m, const FrozenBatch& b, float* table, Team& team) {
  const Index heads = m.heads, types = b.edge_rows.rows, relations = b.relation_distance.rows;
  check_range(b.relation_distance, m.distance_shift, m.distances.rows);
  check_range(b.relation_edges, 0, types);
  const std::vector<float> terms = hop_terms(m, b);
  const Index step = std::max<Index>((1 << 13) / heads, 1);
  team.run(ceil_div(relations, step), [&](Index block) {
    for (Index r = block * step; r < std::min(relations, (block + 1) * step); ++r) {
      float* const row = table + r * heads;
      const Index distance = b.relation_distance.data[r];
      if (distance == m.vnode_distance) {
        std::copy_n(m.vnode_bias, heads, row);
      } else if (distance >= m.first_masked_distance) {
        std::fill_n(row, heads, -INFINITY);
      } else {
        std::copy_n(m.distances.row(distance + m.distance_shift), heads, row);
        const float share = 1.0f / std::clamp<Index>(distance, 1, m.hops);
        for (Index hop = 0; hop < m.hops; ++hop) {
          add_row(row, &terms[(hop * types + b.relation_edges.row(r)[hop]) * heads], heads, share);
        }
      }
    }
  });
}

}  // namespace

void run_frozen_model(const FrozenModel& m, const FrozenBatch& b, Stage stage, float* out,
                      Team& team) {
  Attention pairs = b.pairs;
  pairs.relations = b.relation_distance.rows;
  const Index area = pairs.tokens * m.width, table_size = pairs.relations * m.heads;
  const Scratch scratch(sizeof(float) * (padded(area) + table_size + pairs.graphs * m.width));
  float* const x = static_cast<float*>(scratch.data());
  float *const table = x + padded(area), *const vnodes = table + table_size;
  embed(m, b, x, team);
  relation_table(m, b, table, team);
  pairs.table = table, pairs.table_pitch = m.heads;

  const bool predicts = stage == Stage::kOutputs;
  run_frozen_layers(m.layers, m.width, pairs, b.pair_bias, x, stage != Stage::kTokens,
                    predicts ? vnodes : out, team);
  if (predicts) run_frozen_head(m, pairs.graphs, vnodes, out, team);
}

void run_frozen_head(const FrozenModel& m, Index rows, const float* states, float* out,
                     Team& team) {
  if (rows == 0) return;
  const Index pitch = padded(m.width), out_pitch = m.classifier.outputs;
  std::vector<float> memory(rows * (2 * pitch + out_pitch));
  float *const x = memory.data(), *const hidden = x + rows * pitch;
  float* const outputs = hidden + rows * pitch;
  for (Index r = 0; r < rows; ++r) std::copy_n(states + r * m.width, m.width, x + r * pitch);
  multiply({m.transform, rows, {x, pitch}, {hidden, pitch}, false, m.activation}, team);
  const Norm& norm = m.head_norm;
  add_norm_forward({rows,
                    m.width,
                    hidden,
                    nullptr,
                    norm.weight,
                    norm.bias,
                    norm.epsilon,
                    {},
                    hidden,
                    nullptr,
                    nullptr,
                    pitch},
                   team);
  multiply({m.classifier, rows, {hidden, pitch}, {outputs, out_pitch}}, team);
  for (Index r = 0; r < rows; ++r)
    std::copy_n(outputs + r * out_pitch, m.classes, out + r * m.classes);
}

}  // namespace gf
