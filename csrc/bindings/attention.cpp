// Bindings of attention. Python allocates its outputs.
#include "attention.h"

namespace gf::bindings {
namespace {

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

Attention make_attention(const Array& q, const Array& k, const Array& v, const Array& table,
                         const Optional& score_factor, const Optional& weight_factor,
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
  if (score_factor)
    p.score_factor = input<float>(*score_factor, "score_factor", {p.relations, p.heads});
  if (weight_factor)
    p.weight_factor = input<float>(*weight_factor, "weight_factor", {p.relations, p.heads});
  p.scale = scale;
  p.dropout = make_dropout(dropout, seed);
  return p;
}

void forward(const Array& q, const Array& k, const Array& v, const Array& table,
             const Optional& score_factor, const Optional& weight_factor, const Array& ids,
             const Array& sizes, const Array& out, const Array& stats, float scale, double dropout,
             std::uint64_t seed, int threads) {
  const Attention p = make_attention(q, k, v, table, score_factor, weight_factor, ids, sizes, out,
                                     stats, scale, dropout, seed);
  without_gil(threads, [&](Team& team) { attention_forward(p, team); });
}

void backward(const Array& q, const Array& k, const Array& v, const Array& table,
              const Optional& score_factor, const Optional& weight_factor, const Array& ids,
              const Array& sizes, const Array& out, const Array& stats, const Array& grad_out,
              const std::optional<std::array<Array, 3>>& grad_qkv, const Optional& grad_table,
              const Optional& grad_score_factor, const Optional& grad_weight_factor,
              bool distinct_ids, float scale, double dropout, std::uint64_t seed, int threads) {
  const Attention p = make_attention(q, k, v, table, score_factor, weight_factor, ids, sizes, out,
                                     stats, scale, dropout, seed);
  AttentionGradients g{};
  g.out = input_rows(grad_out, "grad_out", p);
  if (grad_qkv) {
    g.q = output_rows((*grad_qkv)[0], "grad_q", p);
    g.k = output_rows((*grad_qkv)[1], "grad_k", p);
    g.v = output_rows((*grad_qkv)[2], "grad_v", p);
  }
  const auto like_table = [&](const Optional& array, const char* name) {
    return array ? output<float>(*array, name, {p.relations, p.heads}) : nullptr;
  };
  g.table = like_table(grad_table, "grad_table");
  g.score_factor = like_table(grad_score_factor, "grad_score_factor");
  g.weight_factor = like_table(grad_weight_factor, "grad_weight_factor");
  g.distinct_ids = distinct_ids;
  without_gil(threads, [&](Team& team) { attention_backward(p, g, team); });
}

}  // namespace

void bind_attention(py::module_& module) {
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.def("attention_kernel", attention_kernel, "heads"_a, "dim"_a, "size"_a);
  module.def("select_attention_kernel", select_attention_kernel, "name"_a);
  module.def("attention_forward", forward, "q"_a, "k"_a, "v"_a, "table"_a, "score_factor"_a,
             "weight_factor"_a, "ids"_a, "sizes"_a, "out"_a, "stats"_a, "scale"_a, "dropout"_a,
             "seed"_a, "threads"_a);
  module.def("attention_backward", backward, "q"_a, "k"_a, "v"_a, "table"_a, "score_factor"_a,
             "weight_factor"_a, "ids"_a, "sizes"_a, "out"_a, "stats"_a, "grad_out"_a, "grad_qkv"_a,
             "grad_table"_a, "grad_score_factor"_a, "grad_weight_factor"_a, "distinct_ids"_a,
             "scale"_a, "dropout"_a, "seed"_a, "threads"_a);
}

}  // namespace gf::bindings
