// Joins graphs that are already in the canonical form: dicts of contiguous int64 arrays.
// graphormer_fast/data/ converts all others, and explains what is wrong with them.
#include <algorithm>
#include <optional>
#include <vector>

#include "common.h"

namespace gf::bindings {
namespace {

struct Matrix {
  py::object owner;
  const Index* data;
  Index rows, columns;
};

std::optional<Matrix> find_matrix(py::handle graph, const py::str& key) {
  const py::handle value = PyDict_GetItem(graph.ptr(), key.ptr());
  if (!value || !py::isinstance<py::array_t<Index, py::array::c_style>>(value)) return {};
  const auto array = py::reinterpret_borrow<py::array>(value);
  if (array.ndim() != 2 || reinterpret_cast<std::uintptr_t>(array.data()) % alignof(Index)) {
    return {};
  }
  return Matrix{array, static_cast<const Index*>(array.data()), array.shape(0), array.shape(1)};
}

py::array join_rows(const std::vector<Matrix>& parts, Index rows) {
  py::array_t<Index> joined({rows, parts[0].columns});
  Index* to = joined.mutable_data();
  for (const Matrix& part : parts) to = std::copy_n(part.data, part.rows * part.columns, to);
  return std::move(joined);
}

py::object join_graphs(const py::list& graphs, double node_limit) {
  const py::str count_key("num_nodes"), index_key("edge_index");
  const py::str node_key("node_feat"), edge_key("edge_feat");
  std::vector<Matrix> indices, node_feats, edge_feats;
  std::vector<Index> node_counts, edge_counts;
  Index nodes = 0, edges = 0;
  for (const py::handle graph : graphs) {
    if (!PyDict_CheckExact(graph.ptr())) return py::none();
    const auto index = find_matrix(graph, index_key), node_feat = find_matrix(graph, node_key);
    const auto edge_feat = find_matrix(graph, edge_key);
    if (!index || !node_feat || !edge_feat) return py::none();
    indices.push_back(*index);
    node_feats.push_back(*node_feat);
    edge_feats.push_back(*edge_feat);
    const py::handle count = PyDict_GetItem(graph.ptr(), count_key.ptr());
    const bool regular =
        (!count || count.is_none() ||
         (PyLong_CheckExact(count.ptr()) && count.equal(py::int_(node_feat->rows)))) &&
        node_feat->rows >= 1 && static_cast<double>(node_feat->rows) <= node_limit &&
        index->rows == 2 && index->columns == edge_feat->rows && node_feat->columns >= 1 &&
        node_feat->columns == node_feats[0].columns && edge_feat->columns >= 1 &&
        edge_feat->columns == edge_feats[0].columns;
    if (!regular) return py::none();
    nodes += node_counts.emplace_back(node_feat->rows);
    edges += edge_counts.emplace_back(edge_feat->rows);
  }
  if (indices.empty()) return py::none();

  py::array_t<Index> edge_index({Index{2}, edges});
  Index* to = edge_index.mutable_data();
  for (const Index end : {0, 1}) {
    for (const Matrix& part : indices) {
      to = std::copy_n(part.data + end * part.columns, part.columns, to);
    }
  }
  return py::make_tuple(node_counts, edge_counts, edge_index, join_rows(node_feats, nodes),
                        join_rows(edge_feats, edges));
}

}  // namespace

void bind_reading(py::module_& module) {
  module.def("join_graphs", join_graphs, "graphs"_a, "node_limit"_a);
}

}  // namespace gf::bindings
