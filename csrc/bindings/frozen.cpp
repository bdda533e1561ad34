// Bindings of frozen layers and models. They check their weights once, and keep the arrays alive.
#include "../frozen/model.h"
#include "attention.h"
#include "fields.h"
#include "formats.h"

namespace gf::bindings {
namespace {

Activation read_activation(const Fields& f) {
  return named<Activation>(f.get<std::string>("activation"),
                           {"linear", "gelu", "gelu_tanh", "relu", "silu", "tanh"});
}

Packed read_packed(const Fields& f, Index outputs, Index inputs) {
  Packed p{};
  p.format = format_named(f.get<std::string>("format"));
  p.outputs = padded(outputs), p.inputs = padded(inputs);
  require(outputs > 0 && inputs > 0 && inputs <= kMaxPackedInputs,
          "a packed matrix has an output, and 1 to ", kMaxPackedInputs, " inputs");
  p.words = reinterpret_cast<const std::uint32_t*>(
      f.input<std::int32_t>("words", {p.outputs / kPanel, p.depth(), kPanel}));
  p.bias = f.input("bias", {p.outputs});
  if (holds_integers(p.format)) {
    p.scale = f.input("scale", {p.outputs});
    p.sum = f.input("sum", {p.outputs});
    p.input_scale = f.input("input_scale", {p.inputs});
  }
  return p;
}

Norm read_norm(const Fields& f, Index width) {
  return {f.input("weight", {width}), f.input("bias", {width}), f.get<float>("eps")};
}

FrozenLayer read_layer(const Fields& f) {
  FrozenLayer layer{};
  layer.heads = f.get<int>("heads"), layer.dim = f.get<int>("dim");
  layer.group = f.get<int>("group");
  require(layer.heads > 0 && layer.dim > 0 && layer.dim <= kMaxHeadDim,
          "a layer needs a head of dim 1 to ", kMaxHeadDim);
  const bool is_vector = layer.group == 4 || layer.group == 8 || layer.group == 16;
  require(layer.group == 0 || (is_vector && layer.heads % layer.group == 0),
          "a group must be a vector of heads");
  const Index width = layer.heads * layer.dim, hidden = f.get<int>("hidden");
  layer.qkv_proj = read_packed(f.part("qkv_proj"), 3 * padded(width), width);
  layer.out_proj = read_packed(f.part("out_proj"), width, width);
  layer.fc1 = read_packed(f.part("fc1"), hidden, width);
  layer.fc2 = read_packed(f.part("fc2"), width, hidden);
  layer.attn_norm = read_norm(f.part("attn_norm"), width);
  layer.ffn_norm = read_norm(f.part("ffn_norm"), width);
  layer.activation = read_activation(f);
  layer.pre_norm = f.get<bool>("pre_norm");
  return layer;
}

template <class T>
Matrix<T> matrix(const Array& array, const char* name, Index rows, Index columns) {
  const T* const data = input<T>(array, name, {rows, columns});
  return {data, array.shape(0), array.shape(1), name};
}

Matrix<Index> column(const Array& array, const char* name, Index rows) {
  const Index* const data = input<Index>(array, name, {rows});
  return {data, array.shape(0), 1, name};
}

const float* optional_input(const Optional& array, const char* name, Index rows, Index columns) {
  return array ? input<float>(*array, name, {rows, columns}) : nullptr;
}

class Layer {
 public:
  explicit Layer(const py::dict& description) : layers_{read_layer({description, alive_})} {}

  void run(const Array& x, const Array& table, const Array& ids, const Array& sizes,
           const Array& out, int threads) const {
    Attention pairs{};
    pairs.heads = layers_[0].heads, pairs.dim = layers_[0].dim;
    const Index width = pairs.heads * pairs.dim;
    const float* const from = input<float>(x, "x", {kAny, width});
    pairs.tokens = x.shape(0);
    float* const to = output<float>(out, "out", {pairs.tokens, width});
    read_relations(table, ids, sizes, pairs);
    without_gil(threads, [&](Team& team) {
      run_frozen_layers(layers_, width, pairs, nullptr, from, false, to, team);
    });
  }

 private:
  std::vector<Array> alive_;
  std::vector<FrozenLayer> layers_;
};

class Model {
 public:
  explicit Model(const py::dict& description) {
    const Fields f(description, alive_);
    const auto table = [&](const char* name, Index columns) {
      return matrix<float>(f.array(name), name, kAny, columns);
    };
    m_.width = f.size("vnode", 0), m_.heads = f.size("vnode_bias", 0);
    require(m_.heads > 0 && m_.width % m_.heads == 0, "the heads must divide the width");
    m_.dim = m_.width / m_.heads;
    m_.atoms = table("atoms", m_.width);
    m_.in_degrees = table("in_degrees", m_.width);
    m_.out_degrees = table("out_degrees", m_.width);
    m_.vnode = f.input("vnode", {m_.width});
    m_.embed_scale = f.get<float>("embed_scale");
    if (f.has("embed_norm")) m_.embed_norm = read_norm(f.part("embed_norm"), m_.width);

    m_.edges = table("edges", m_.heads);
    m_.distances = table("distances", m_.heads);
    m_.hop_weights = f.optional_input("hop_weights", {kAny, m_.heads, m_.heads});
    m_.hops = m_.hop_weights ? f.size("hop_weights", 0) : 1;
    require(m_.hops > 0, "there must be a hop");
    m_.vnode_bias = f.input("vnode_bias", {m_.heads});
    m_.distance_shift = f.get<int>("distance_shift");
    m_.first_masked_distance = f.get<int>("first_masked_distance");
    m_.vnode_distance = f.get<int>("vnode_distance");

    for (const py::dict& part : f.get<std::vector<py::dict>>("layers")) {
      const FrozenLayer& layer = m_.layers.emplace_back(read_layer({part, alive_}));
      require(layer.heads == m_.heads && layer.dim == m_.dim, "layer ", m_.layers.size() - 1,
              " must have ", m_.heads, " heads of dim ", m_.dim);
    }

    m_.classes = f.get<int>("classes");
    m_.transform = read_packed(f.part("transform"), m_.width, m_.width);
    m_.activation = read_activation(f);
    m_.head_norm = read_norm(f.part("head_norm"), m_.width);
    m_.classifier = read_packed(f.part("classifier"), m_.classes, m_.width);
  }

  void run(const Array& sizes, const Array& ids, int tokens, const Array& node_tokens,
           const Array& node_rows, const Array& in_degree_rows, const Array& out_degree_rows,
           const Array& relation_distance, const Array& relation_edges, const Array& edge_rows,
           const Optional& perturb, const Optional& pair_bias, const std::string& stage_name,
           const Array& out, int threads) const {
    FrozenBatch b{};
    b.pairs.heads = m_.heads, b.pairs.dim = m_.dim, b.pairs.tokens = tokens;
    read_pairs(ids, sizes, b.pairs);
    b.node_tokens = column(node_tokens, "node_tokens", kAny);
    const Index nodes = b.node_tokens.rows;
    b.node_rows = matrix<Index>(node_rows, "node_rows", nodes, kAny);
    b.in_degree_rows = column(in_degree_rows, "in_degree_rows", nodes);
    b.out_degree_rows = column(out_degree_rows, "out_degree_rows", nodes);
    b.relation_distance = column(relation_distance, "relation_distance", kAny);
    b.relation_edges =
        matrix<Index>(relation_edges, "relation_edges", b.relation_distance.rows, m_.hops);
    b.edge_rows = matrix<Index>(edge_rows, "edge_rows", kAny, kAny);
    b.perturb = optional_input(perturb, "perturb", nodes, m_.width);
    b.pair_bias = optional_input(pair_bias, "pair_bias", b.pairs.pairs, m_.heads);
    const Stage stage = named<Stage>(stage_name, {"tokens", "vnodes", "outputs"});
    float* const to = output<float>(out, "out",
                                    {stage == Stage::kTokens ? tokens : b.pairs.graphs,
                                     stage == Stage::kOutputs ? m_.classes : m_.width});
    check_sizes(b.pairs);
    without_gil(threads, [&](Team& team) { run_frozen_model(m_, b, stage, to, team); });
  }

  void head(const Array& states, const Array& out, int threads) const {
    const Matrix<float> from = matrix<float>(states, "the states", kAny, m_.width);
    float* const to = output<float>(out, "out", {from.rows, m_.classes});
    without_gil(threads, [&](Team& team) { run_frozen_head(m_, from.rows, from.data, to, team); });
  }

 private:
  std::vector<Array> alive_;
  FrozenModel m_{};
};

}  // namespace

void bind_frozen(py::module_& module) {
  module.def("folded_group", folded_group, "heads"_a);
  py::class_<Layer>(module, "FrozenLayer")
      .def(py::init<const py::dict&>(), "description"_a)
      .def("run", &Layer::run, "x"_a, "table"_a, "ids"_a, "sizes"_a, "out"_a, "threads"_a);
  py::class_<Model>(module, "FrozenModel")
      .def(py::init<const py::dict&>(), "description"_a)
      .def("run", &Model::run, "sizes"_a, "ids"_a, "tokens"_a, "node_tokens"_a, "node_rows"_a,
           "in_degree_rows"_a, "out_degree_rows"_a, "relation_distance"_a, "relation_edges"_a,
           "edge_rows"_a, "perturb"_a, "pair_bias"_a, "stage"_a, "out"_a, "threads"_a)
      .def("head", &Model::head, "states"_a, "out"_a, "threads"_a);
}

}  // namespace gf::bindings
