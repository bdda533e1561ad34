"""The C++ extension. Arrays are never converted: a wrong dtype or shape is an error.

Integers are int64 and floats are float32 unless stated. `threads` <= 0 is OpenMP's default.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

UNREACHABLE: int
COLUMN_ROWS: int
VNODE_DISTANCE: int
MAX_HEAD_DIM: int

def supported_isas() -> list[str]: ...
def select_isa(name: str) -> None: ...
def active_isa() -> str: ...
def attach_openmp(address_of: Callable[[str], int]) -> bool: ...
def team_size(threads: int) -> int: ...
def has_used_threads() -> bool: ...

class Graphs:
    def __init__(
        self,
        node_counts: Sequence[int],
        edge_counts: Sequence[int],
        edge_index: _Array,
        edge_types: _Array | None,  # int32
        first_position: int,
    ) -> None: ...
    def conflicts(self) -> list[tuple[int, int, int]]:
        """(graph, source, target) for each graph that lists an edge with two types."""

    def degrees(self) -> tuple[_Array, _Array]:
        """Distinct in- and out-neighbours per node."""

    def relations(
        self, hops: int, multi_hop: bool, legacy: bool, threads: int
    ) -> tuple[_Array, _Array, _Array]:
        """Ids [pairs] (uint16 or int32), distances [relations], edge types [relations, hops].

        Type 0 is no edge, type 1 the legacy rule's featureless hop, and type t + 2 the input's t.
        """

    def path_matrices(self, legacy: bool, threads: int) -> tuple[_Array, _Array]:
        """Distances and split nodes, flat, nodes^2 per graph."""

    def padded_pairs(
        self,
        edge_rows: _Array,  # [edge types, columns]
        most_hops: int,
        legacy: bool,
        shifted: bool,  # adds 1 to distances and path edges
        narrow: bool,  # path edges in int32
        zeros: Callable[..., _Array],
        threads: int,
    ) -> tuple[_Array, _Array, _Array]:
        """The hosts' spatial_pos, attn_edge_type and path edges, padded with zeros."""

def join_graphs(
    graphs: list[Any], node_limit: float
) -> tuple[list[int], list[int], _Array, _Array, _Array] | None:
    """Node and edge counts, edge_index, node_feat and edge_feat, or None if a graph is unusual."""

def embedding_rows(
    values: _Array,
    counts: Sequence[int],
    field: str,
    offset: int,
    table_rows: int,
    first_position: int,
) -> _Array:
    """value + 512 * column + offset, after checking each value's range."""

def read_molecule(binary: bytes) -> tuple[_Array, _Array, _Array] | None:
    """node_feat, edge_index and edge_feat from RDKit's `ToBinary`, or None if it is unusual."""

def intern_rows(rows: _Array, threads: int = 1) -> tuple[_Array, _Array]:
    """An int32 id per row, equal for equal rows, and each id's first row."""

def path_edges(
    paths: Sequence[_Array],
    edge_feats: Sequence[_Array],
    outs: Sequence[_Array],  # [nodes, nodes, hops, columns]
    legacy: bool,
    threads: int,
) -> None: ...
def stack_blocks(arrays: Sequence[_Array], out: _Array, shift: int, threads: int) -> None:
    """Writes each four-axis array, plus shift, into the leading corner of its slot in out."""

def attention_kernel(heads: int, dim: int, size: int) -> str: ...
def select_attention_kernel(name: str) -> None: ...
def attention_forward(
    q: _Array,
    k: _Array,
    v: _Array,
    table: _Array,
    score_factor: _Array | None,
    weight_factor: _Array | None,
    ids: _Array,
    sizes: _Array,
    out: _Array,
    stats: _Array,
    scale: float,
    dropout: float,
    seed: int,
    threads: int,
) -> None: ...
def attention_backward(
    q: _Array,
    k: _Array,
    v: _Array,
    table: _Array,
    score_factor: _Array | None,
    weight_factor: _Array | None,
    ids: _Array,
    sizes: _Array,
    out: _Array,
    stats: _Array,
    grad_out: _Array,
    grad_qkv: Sequence[_Array] | None,
    grad_table: _Array | None,
    grad_score_factor: _Array | None,
    grad_weight_factor: _Array | None,
    distinct_ids: bool,
    scale: float,
    dropout: float,
    seed: int,
    threads: int,
) -> None: ...
def add_norm_forward(
    residual: _Array,
    branch: _Array,
    weight: _Array | None,
    bias: _Array | None,
    out: _Array,
    normalized: _Array | None,
    inverse_std: _Array | None,
    epsilon: float,
    dropout: float,
    seed: int,
    threads: int,
) -> None: ...
def add_norm_backward(
    grad_out: _Array,
    weight: _Array | None,
    normalized: _Array | None,
    inverse_std: _Array | None,
    grad_residual: _Array,
    grad_branch: _Array | None,
    grad_norm: _Array | None,  # [2, width]: weight and bias
    dropout: float,
    seed: int,
    threads: int,
) -> None: ...
def gelu(
    x: _Array, grad_out: _Array | None, out: _Array, dropout: float, seed: int, threads: int
) -> None: ...
def ask_for_huge_pages(array: _Array) -> None: ...

# `layer` comes from `layer_fields` in ops/layer/cpu.py. `gradients` has an array for "x", and for
# each other name that needs a gradient.
def layer_forward(
    layer: dict[str, Any], out: _Array, saved: _Array | None, threads: int
) -> None: ...
def layer_backward(
    layer: dict[str, Any],
    saved: _Array,
    grad_out: _Array,
    gradients: dict[str, _Array],
    threads: int,
) -> None: ...

PANEL: int

def has_dot_instruction(format: str) -> bool: ...
def folded_group(heads: int) -> int: ...

class FrozenLayer:
    """`description` has the fields of frozen/layers.py's `PackedLayer`."""

    def __init__(self, description: dict[str, Any]) -> None: ...
    def run(
        self, x: _Array, table: _Array, ids: _Array, sizes: _Array, out: _Array, threads: int
    ) -> None: ...

class FrozenModel:
    """`description` has the fields of frozen/weights.py's `Weights`."""

    def __init__(self, description: dict[str, Any]) -> None: ...
    def run(
        self,
        sizes: _Array,
        ids: _Array,
        tokens: int,
        node_tokens: _Array,
        node_rows: _Array,
        in_degree_rows: _Array,
        out_degree_rows: _Array,
        relation_distance: _Array,
        relation_edges: _Array,
        edge_rows: _Array,
        perturb: _Array | None,
        pair_bias: _Array | None,
        stage: str,  # "tokens", "vnodes" or "outputs"
        out: _Array,
        threads: int,
    ) -> None: ...
    def head(self, states: _Array, out: _Array, threads: int) -> None: ...

def linear_is_narrow(inputs: int, outputs: int) -> bool: ...
def linear_is_faster(inputs: int, outputs: int, format: str = "fp32") -> bool: ...
def linear_forward(
    x: _Array, weight: _Array, bias: _Array | None, out: _Array, threads: int
) -> None: ...
def linear_backward(
    x: _Array,
    weight: _Array,
    grad_out: _Array,
    grad_x: _Array | None,
    grad_weight: _Array | None,
    grad_bias: _Array | None,
    threads: int,
) -> None: ...
