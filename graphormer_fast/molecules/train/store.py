"""Holds millions of small graphs in little memory."""

import hashlib
from array import array

import numpy as np

from ..chem import Graph


class GraphStore:
    """A list of molecules' graphs, with one byte per feature and two per edge end.

    That is about 0.6 KB for a molecule of 25 atoms, where a dict of int64 arrays takes 5 KB.
    """

    def __init__(self) -> None:
        self._features, self._ends = array("B"), array("H")
        self._node_starts, self._edge_starts = array("q", [0]), array("q", [0])
        self._first: Graph = {}

    def append(self, graph: Graph) -> None:
        """All graphs must have the first one's numbers of columns, and its other fields."""
        self._first = self._first or graph
        for name in ("node_feat", "edge_feat"):
            self._features.frombytes(graph[name].astype(np.uint8).tobytes())
        self._ends.frombytes(graph["edge_index"].astype(np.uint16).tobytes())
        self._node_starts.append(self._node_starts[-1] + graph["num_nodes"])
        self._edge_starts.append(self._edge_starts[-1] + graph["edge_index"].shape[1])

    def __len__(self) -> int:
        return len(self._node_starts) - 1

    def __getitem__(self, index: int) -> Graph:
        node_columns, edge_columns = (self._first[x].shape[1] for x in ("node_feat", "edge_feat"))
        first_node, last_node = self._node_starts[index], self._node_starts[index + 1]
        first_edge, last_edge = self._edge_starts[index], self._edge_starts[index + 1]
        start = first_node * node_columns + first_edge * edge_columns
        stop = last_node * node_columns + last_edge * edge_columns
        features = np.array(self._features[start:stop], np.int64)
        middle = (last_node - first_node) * node_columns
        return self._first | {
            "num_nodes": last_node - first_node,
            "node_feat": features[:middle].reshape(-1, node_columns),
            "edge_feat": features[middle:].reshape(-1, edge_columns),
            "edge_index": np.array(self._ends[2 * first_edge : 2 * last_edge], np.int64).reshape(
                2, -1
            ),
        }

    def digest(self) -> str:
        digest = hashlib.sha256()
        for values in (self._features, self._ends, self._node_starts, self._edge_starts):
            digest.update(values)
        return digest.hexdigest()
