"""Limits on graphs and models, and their errors. A test checks that the C++ has the same limits."""

import dataclasses
import operator

MAX_HEAD_DIM = 256
NODE_LIMIT = 16384
# The distance of a pair without a path.
UNREACHABLE = 510


@dataclasses.dataclass(frozen=True)
class CapacityLimits:
    """The fields of a `Capacity`, without the methods that need `collate`."""

    graphs: int
    nodes: int
    largest: int
    """The most nodes in one graph."""
    pairs: int
    """Pairs of tokens, including one for each spare token."""
    relations: int
    edge_types: int
    """Distinct rows of `edge_feat`, plus the two built-in edge types."""
    edge_columns: int

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"a capacity's {name} must be a positive integer, not {value!r}")
            object.__setattr__(self, name, operator.index(value))


def long_path_error(graph: int, source: int, target: int) -> ValueError:
    return ValueError(
        f"graph {graph}: the distance from node {source} to node {target} is above the limit of "
        f"{UNREACHABLE - 1}; set clamp_distances=True to count such pairs as having no path, as "
        "the reference does"
    )


def one_way_edge_error(graph: int, source: int, target: int) -> ValueError:
    return ValueError(
        f"graph {graph}: the edge {source} -> {target} is not listed the other way. If the graph "
        "is undirected, list every edge both ways. If it is directed, set directed_degrees=True "
        "for true in- and out-degrees, or False for the reference's rule, in which both are the "
        "out-degree"
    )
