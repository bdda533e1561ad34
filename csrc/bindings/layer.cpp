// Bindings of the encoder layer and its rowwise steps. Python allocates their outputs.
#include "../base/scratch.h"
#include "../layer/encoder_layer.h"
#include "../layer/rowwise.h"
#include "attention.h"
#include "fields.h"
#include "formats.h"

namespace gf::bindings {
namespace {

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

void add_norm_gradients(const Array& grad_out, const Optional& weight, const Optional& normalized,
                        const Optional& inverse_std, const Array& grad_residual,
                        const Optional& grad_branch, const Optional& grad_norm, double dropout,
                        std::uint64_t seed, int threads) {
  const AddNorm p = make_add_norm(grad_out, weight, normalized, inverse_std, dropout, seed);
  require(!weight || (p.normalized && grad_norm), "a LayerNorm needs its saved arrays");
  AddNormGradients g{};
  g.out = input<float>(grad_out, "grad_out", {p.rows, p.width});
  g.residual = output<float>(grad_residual, "grad_residual", {p.rows, p.width});
  if (grad_branch) g.branch = output<float>(*grad_branch, "grad_branch", {p.rows, p.width});
  if (grad_norm) {
    g.weight = output<float>(*grad_norm, "grad_norm", {2, p.width});
    g.bias = g.weight + p.width;
  }
  without_gil(threads, [&](Team& team) { add_norm_backward(p, g, team); });
}

void gelu_dropout(const Array& x, const Optional& grad_out, const Array& out, double dropout,
                  std::uint64_t seed, int threads) {
  Gelu p{};
  p.x = input<float>(x, "x", {kAny, kAny});
  p.rows = x.shape(0);
  p.width = x.shape(1);
  if (grad_out) p.grad_out = input<float>(*grad_out, "grad_out", {p.rows, p.width});
  p.out = output<float>(out, "out", {p.rows, p.width});
  p.dropout = make_dropout(dropout, seed);
  without_gil(threads, [&](Team& team) { gelu(p, team); });
}

// Calls visit(part, weight's name, bias's name, outputs, inputs) for each part of a layer. A
// LayerNorm has inputs = 0.
template <class T, class Visit>
void for_parts(LayerWeights<T>& w, Index width, Index hidden, const Visit& visit) {
  visit(w.q_proj, "q_proj_weight", "q_proj_bias", width, width);
  visit(w.k_proj, "k_proj_weight", "k_proj_bias", width, width);
  visit(w.v_proj, "v_proj_weight", "v_proj_bias", width, width);
  visit(w.out_proj, "out_proj_weight", "out_proj_bias", width, width);
  visit(w.fc1, "fc1_weight", "fc1_bias", hidden, width);
  visit(w.fc2, "fc2_weight", "fc2_bias", width, hidden);
  visit(w.attn_norm, "attn_norm_weight", "attn_norm_bias", width, 0);
  visit(w.ffn_norm, "ffn_norm_weight", "ffn_norm_bias", width, 0);
}

EncoderLayer read_layer(const Fields& f, const Optional& saved) {
  EncoderLayer p{};
  p.x = f.input("x", {kAny, kAny});
  const Index tokens = f.size("x", 0), width = f.size("x", 1), heads = f.size("table", 1);
  require(heads > 0 && width % heads == 0, "the table's heads must divide the width");
  require(heads == f.get<Index>("heads"), "the table must have a column per head");
  p.attention.tokens = tokens;
  p.attention.heads = heads;
  p.attention.dim = width / heads;
  p.attention.scale = f.get<float>("scale");
  read_relations(f.array("table"), f.array("ids"), f.array("sizes"), p.attention);

  p.hidden = f.size("fc1_weight", 0);
  for_parts(p.weights, width, p.hidden,
            [&](auto& part, const char* weight, const char* bias, Index rows, Index inputs) {
              part.weight = inputs ? f.input(weight, {rows, inputs}) : f.input(weight, {rows});
              part.bias = inputs ? f.optional_input(bias, {rows}) : f.input(bias, {rows});
            });
  p.attention_epsilon = f.get<float>("attention_epsilon");
  p.ffn_epsilon = f.get<float>("ffn_epsilon");
  p.format = format_named(f.get<std::string>("format"));
  p.relu = named<bool>(f.get<std::string>("activation"), {"gelu", "relu"});
  p.pre_norm = f.get<bool>("pre_norm");

  const bool drops = f.has("seeds");
  const auto* seeds = drops ? f.input<std::int64_t>("seeds", {4}) : nullptr;
  const auto dropout = [&](const char* rate, int site) {
    require(drops || f.get<double>(rate) == 0, rate, " needs seeds");
    return make_dropout(f.get<double>(rate), drops ? seeds[site] : 0);
  };
  p.attention.dropout = dropout("attention_dropout", 0);
  p.after_attention = dropout("dropout", 1);
  p.after_activation = dropout("activation_dropout", 2);
  p.after_feed_forward = dropout("dropout", 3);
  if (f.has("rows")) {
    p.chosen = f.input<Index>("rows", {kAny});
    p.chosen_count = f.size("rows", 0);
  }
  if (saved) p.saved = output<float>(*saved, "saved", {tokens, p.saved_per_token()});
  return p;
}

void whole_layer(const py::dict& layer, const Array& out, const Optional& saved, int threads) {
  std::vector<Array> alive;
  const EncoderLayer p = read_layer({layer, alive}, saved);
  float* const to = output<float>(out, "out", {p.results(), p.width()});
  without_gil(threads, [&](Team& team) { layer_forward(p, to, team); });
}

void whole_layer_gradients(const py::dict& layer, const Array& saved, const Array& grad_out,
                           const py::dict& gradients, int threads) {
  std::vector<Array> alive;
  const Fields f(layer, alive), d(gradients, alive);
  const EncoderLayer p = read_layer(f, saved);
  LayerGradients g{};
  g.out = input<float>(grad_out, "grad_out", {p.results(), p.width()});
  g.x = output<float>(d.array("x"), "grad_x", {p.attention.tokens, p.width()});
  g.table = d.optional_output("table", {p.attention.relations, p.attention.heads});
  g.distinct_ids = f.get<bool>("distinct");
  for_parts(g.weights, p.width(), p.hidden,
            [&](auto& part, const char* weight, const char* bias, Index rows, Index inputs) {
              part.weight = inputs ? d.optional_output(weight, {rows, inputs})
                                   : d.optional_output(weight, {rows});
              part.bias = d.optional_output(bias, {rows});
            });
  without_gil(threads, [&](Team& team) { layer_backward(p, g, team); });
}

}  // namespace

void bind_layer(py::module_& module) {
  module.def("add_norm_forward", add_norm, "residual"_a, "branch"_a, "weight"_a, "bias"_a, "out"_a,
             "normalized"_a, "inverse_std"_a, "epsilon"_a, "dropout"_a, "seed"_a, "threads"_a);
  module.def("add_norm_backward", add_norm_gradients, "grad_out"_a, "weight"_a, "normalized"_a,
             "inverse_std"_a, "grad_residual"_a, "grad_branch"_a, "grad_norm"_a, "dropout"_a,
             "seed"_a, "threads"_a);
  module.def("gelu", gelu_dropout, "x"_a, "grad_out"_a, "out"_a, "dropout"_a, "seed"_a,
             "threads"_a);
  module.def(
      "ask_for_huge_pages",
      [](const Array& array) { ask_for_huge_pages(array.data(), array.nbytes()); }, "array"_a);
  module.def("layer_forward", whole_layer, "layer"_a, "out"_a, "saved"_a, "threads"_a);
  module.def("layer_backward", whole_layer_gradients, "layer"_a, "saved"_a, "grad_out"_a,
             "gradients"_a, "threads"_a);
}

}  // namespace gf::bindings
