"""How each host turns a graph into embedding rows. docs/collators.md has the table."""

from dataclasses import dataclass

# Added to `feature + 512 * column` for an edge on a path, and for `attn_edge_type`.
PATH_EDGE_OFFSET = 3
DIRECT_EDGE_OFFSET = 2
# Row 0 of the distance and degree tables is padding.
PADDING_SHIFT = 1
# The features of the edge types that every batch begins with, as embedding rows: no edge, and the
# legacy rule's hop across node 0, which has the shifted zeros of a missing edge.
BUILT_IN_EDGE_ROWS = (0, PADDING_SHIFT)


@dataclass(frozen=True)
class Dialect:
    node_offset: int
    """Added to `feature + 512 * column` for a node."""
    mask_shift: int
    """A pair is masked when `distance + mask_shift >= spatial_pos_max`."""
    legacy_paths: bool
    """Two edges that meet in node 0 count as one hop without features."""
    usual_spatial_pos_max: int
    """The `spatial_pos_max` that the host's own training code uses."""


DIALECTS = {
    "fairseq": Dialect(2, 0, False, 1024),
    "fairseq-legacy": Dialect(2, 0, True, 1024),
    "hf": Dialect(3, 1, False, 20),
}
