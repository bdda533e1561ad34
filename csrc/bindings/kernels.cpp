// The floating-point kernels. Python allocates their outputs.
#include <optional>

#include "../attention.h"
#include "../encoder_layer.h"
#include "../rowwise.h"
#include "common.h"

namespace gf::bindings {
namespace {

using Array = py::array;
using Optional = std::optional<py::array>;

Dropout make_dropout(double probability, std::uint64_t seed) {
  require(probability >= 0 && probability <= 1, "dropout must be in [0, 1], not ", probability);
  return {probability, seed};
}

Rows<const float> input_rows(const Array& array, const char* name, const Attention& p) {
  check<float>(array, name, {p.tokens, p.heads, p.dim});
  constexpr Index kItem = sizeof(float);
  const bool contiguous = (p.dim == 1 || array.strides(2) == kItem) &&
                          (p.heads == 1 || array.strides(1) == p.dim * kItem);
  require(contiguous || array.size() == 0, "each token of ", name, " must be contiguous");
  return {static_cast<const float*>(array.data()), array.strides(0) / kItem};
}

Rows<float> output_rows(const Array& array, const char* name, const Attention& p) {
  return {output<float>(array, name, {p.tokens, p.heads, p.dim}), p.heads * p.dim};
}

void read_relations(const Array& table, const Array& ids, const Array& sizes, Attention& p) {
  p.table = input<float>(table, "table", {kAny, p.heads});
  p.relations = table.shape(0);
  p.table_pitch = p.heads;
  p.sizes = input<Index>(sizes, "sizes", {kAny});
  p.graphs = sizes.shape(0);
  p.wide_ids = holds<std::int32_t>(ids);
  if (p.wide_ids) {
    p.ids = input<std::int32_t>(ids, "relation_ids", {kAny});
  } else {
    p.ids = input<std::uint16_t>(ids, "relation_ids", {kAny});
  }
  p.pairs = ids.shape(0);
}

Attention make_attention(const Array& q, const Array& k, const Array& v, const Array& table,
                         const Array& ids, const Array& sizes, const Array& out, const Array& stats,
                         float scale, double dropout, std::uint64_t seed) {
  check<float>(q, "q", {kAny, kAny, kAny});
  Attention p{};
  p.tokens = q.shape(0);
  p.heads = q.shape(1);
  p.dim = q.shape(2);
  p.q = input_rows(q, "q", p);
  p.k = input_rows(k, "k", p);
  p.v = input_rows(v, "v", p);
  p.out = output_rows(out, "out", p);
  p.stats = output<float>(stats, "stats", {p.tokens, 2, p.heads});
  read_relations(table, ids, sizes, p);
  p.scale = scale;
  p.dropout = make_dropout(dropout, seed);
  return p;
}

void forward(const Array& q, const Array& k, const Array& v, const Array& table, const Array& ids,
             const Array& sizes, const Array& out, const Array& stats, float scale, double dropout,
             std::uint64_t seed, int threads) {
  const Attention p = make_attention(q, k, v, table, ids, sizes, out, stats, scale, dropout, seed);
  without_gil(threads, [&](Team& team) { attention_forward(p, team); });
}

void backward(const Array& q, const Array& k, const Array& v, const Array& table, const Array& ids,
              const Array& sizes, const Array& out, const Array& stats, const Array& d_out,
              const std::optional<std::array<Array, 3>>& d_qkv, const Optional& d_table,
              bool distinct_ids, float scale, double dropout, std::uint64_t seed, int threads) {
  const Attention p = make_attention(q, k, v, table, ids, sizes, out, stats, scale, dropout, seed);
  AttentionGradients g{};
  g.out = input_rows(d_out, "d_out", p);
  if (d_qkv) {
    g.q = output_rows((*d_qkv)[0], "d_q", p);
    g.k = output_rows((*d_qkv)[1], "d_k", p);
    g.v = output_rows((*d_qkv)[2], "d_v", p);
  }
  if (d_table) g.table = output<float>(*d_table, "d_table", {p.relations, p.heads});
  g.distinct_ids = distinct_ids;
  without_gil(threads, [&](Team& team) { attention_backward(p, g, team); });
}

AddNorm make_add_norm(const Array& like, const Optional& weight, const Optional& normalized,
                      const Optional& inverse_std, double dropout, std::uint64_t seed) {
  check<float>(like, "the input", {kAny, kAny});
  AddNorm p{};
  p.rows = like.shape(0);
  p.width = like.shape(1);
  if (weight) p.weight = input<float>(*weight, "weight", {p.width});
  if (normalized && inverse_std) {
    p.normalized = output<float>(*normalized, "normalized", {p.rows, p.width});
    p.inverse_std = output<float>(*inverse_std, "inverse_std", {p.rows});
  }
  p.dropout = make_dropout(dropout, seed);
  return p;
}

void add_norm(const Array& residual, const Array& branch, const Optional& weight,
              const Optional& bias, const Array& out, const Optional& normalized,
              const Optional& inverse_std, float epsilon, double dropout, std::uint64_t seed,
              int threads) {
  AddNorm p = make_add_norm(residual, weight, normalized, inverse_std, dropout, seed);
  require(weight.has_value() == bias.has_value(), "weight and bias come together");
  p.residual = input<float>(residual, "residual", {p.rows, p.width});
  p.branch = input<float>(branch, "branch", {p.rows, p.width});
  if (bias) p.bias = input<float>(*bias, "bias", {p.width});
  p.out = output<float>(out, "out", {p.rows, p.width});
  p.epsilon = epsilon;
  without_gil(threads, [&](Team& team) { add_norm_forward(p, team); });
}

void add_norm_gradients(const Array& d_out, const Optional& weight, const Optional& normalized,
                        const Optional& inverse_std, const Array& d_residual,
                        const Optional& d_branch, const Optional& d_affine, double dropout,
                        std::uint64_t seed, int threads) {
  const AddNorm p = make_add_norm(d_out, weight, normalized, inverse_std, dropout, seed);
  require(!weight || (p.normalized && d_affine), "a LayerNorm needs its saved arrays");
  AddNormGradients g{};
  g.out = input<float>(d_out, "d_out", {p.rows, p.width});
  g.residual = output<float>(d_residual, "d_residual", {p.rows, p.width});
  if (d_branch) g.branch = output<float>(*d_branch, "d_branch", {p.rows, p.width});
  if (d_affine) {
    g.weight = output<float>(*d_affine, "d_affine", {2, p.width});
    g.bias = g.weight + p.width;
  }
  without_gil(threads, [&](Team& team) { add_norm_backward(p, g, team); });
}

void gelu_dropout(const Array& x, const Optional& d_out, const Array& out, double dropout,
                  std::uint64_t seed, int threads) {
  Gelu p{};
  p.x = input<float>(x, "x", {kAny, kAny});
  p.rows = x.shape(0);
  p.width = x.shape(1);
  if (d_out) p.d_out = input<float>(*d_out, "d_out", {p.rows, p.width});
  p.out = output<float>(out, "out", {p.rows, p.width});
  p.dropout = make_dropout(dropout, seed);
  without_gil(threads, [&](Team& team) { gelu(p, team); });
}

void whole_layer(const Array& x, const std::array<Optional, 16>& parameters, const Array& table,
                 const Array& ids, const Array& sizes, const Array& out, float scale,
                 std::pair<float, float> epsilons, bool pre_norm, int threads) {
  EncoderLayer p{};
  p.x = input<float>(x, "x", {kAny, kAny});
  check<float>(table, "table", {kAny, kAny});
  const Index width = x.shape(1), heads = table.shape(1);
  require(heads > 0 && width % heads == 0, "the table's heads must divide the width");
  p.out = output<float>(out, "out", {x.shape(0), width});
  p.attention.tokens = x.shape(0);
  p.attention.heads = heads;
  p.attention.dim = width / heads;
  p.attention.scale = scale;
  read_relations(table, ids, sizes, p.attention);

  auto next = parameters.begin();
  const auto read = [&](std::initializer_list<Index> shape) {
    const Optional &weight = *next++, &bias = *next++;
    require(weight && (bias || shape.size() == 2), "a parameter is missing");
    const float* weights = input<float>(*weight, "weight", shape);
    return Affine{weights, bias ? input<float>(*bias, "bias", {weight->shape(0)}) : nullptr};
  };
  for (Affine* map : {&p.q, &p.k, &p.v, &p.merge}) *map = read({width, width});
  p.expand = read({kAny, width});
  p.hidden = next[-2]->shape(0);
  p.contract = read({width, p.hidden});
  p.first_norm = read({width});
  p.second_norm = read({width});
  std::tie(p.first_epsilon, p.second_epsilon) = epsilons;
  p.pre_norm = pre_norm;
  without_gil(threads, [&](Team& team) { encoder_layer(p, team); });
}

}  // namespace

void bind_kernels(py::module_& module) {
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.def("attention_forward", forward);
  module.def("attention_backward", backward);
  module.def("add_norm_forward", add_norm);
  module.def("add_norm_backward", add_norm_gradients);
  module.def("gelu", gelu_dropout);
  module.def("encoder_layer", whole_layer);
}

}  // namespace gf::bindings
