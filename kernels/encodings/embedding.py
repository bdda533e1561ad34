"""The token embeddings in one launch. Their gradient is `row_sums.sum_by_row`."""

import triton
import triton.language as tl

from ..common import cast
from ..launching import cache_launches


@triton.jit
def look_up(
    table: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`table[rows, columns]` in fp32: zero where not `wanted`, and NaN for a row outside the
    table."""
    exists = (rows >= 0) & (rows < size)
    inside = (wanted & exists)[:, None] & (columns[None, :] < WIDTH)
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    found = tl.load(table + offsets, inside, 0.0).to(tl.float32)
    return tl.where((wanted & ~exists)[:, None], float("nan"), found)


@triton.jit
def joined_row(
    rows: tl.tensor, wanted: tl.tensor, size: tl.tensor, padding: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """A row's index in the concatenation of all tables, or -1 if the row gets no gradient."""
    learns = wanted & (rows >= 0) & (rows < size) & (rows != padding)
    return tl.where(learns, first + rows, -1).to(tl.int32)


_ANY_SIZE = "nodes tokens atom_size in_size out_size atom_padding in_padding out_padding".split()


@cache_launches
@triton.jit(do_not_specialize=_ANY_SIZE)
def embed_tokens(
    atoms: tl.tensor,
    in_degrees: tl.tensor,
    out_degrees: tl.tensor,
    vnode: tl.tensor,
    atom_rows: tl.tensor,
    in_rows: tl.tensor,
    out_rows: tl.tensor,
    node_tokens: tl.tensor,
    vnode_tokens: tl.tensor,
    out: tl.tensor,
    joined_rows: tl.tensor,
    nodes: tl.int32,
    tokens: tl.int32,
    atom_size: tl.int32,
    in_size: tl.int32,
    out_size: tl.int32,
    atom_padding: tl.int32,
    in_padding: tl.int32,
    out_padding: tl.int32,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `out` [tokens, width], taking the nodes first and then the VNodes. `joined_rows`
    [FEATURES + 2, tokens] records each token's lookups for the backward pass."""
    items = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_node, is_vnode = items < nodes, (items >= nodes) & (items < tokens)
    places = tl.load(node_tokens + items, is_node, 0)
    places += tl.load(vnode_tokens + (items - nodes), is_vnode, 0)
    records = items < tl.where(tl.program_id(1) == 0, tokens, 0)

    total = look_up(vnode, 1, tl.zeros_like(items), is_vnode, columns, WIDTH)
    for feature in range(FEATURES):
        rows = tl.load(atom_rows + items * FEATURES + feature, is_node, 0)
        total += look_up(atoms, atom_size, rows, is_node, columns, WIDTH)
        if joined_rows is not None:
            joined = joined_row(rows, is_node, atom_size, atom_padding, 0)
            tl.store(joined_rows + feature * tokens + places, joined, records)
    ins, outs = tl.load(in_rows + items, is_node, 0), tl.load(out_rows + items, is_node, 0)
    total += look_up(in_degrees, in_size, ins, is_node, columns, WIDTH)
    total += look_up(out_degrees, out_size, outs, is_node, columns, WIDTH)
    if joined_rows is not None:
        last = joined_rows + FEATURES * tokens + places
        tl.store(last, joined_row(ins, is_node, in_size, in_padding, atom_size), records)
        joined = joined_row(outs, is_node, out_size, out_padding, atom_size + in_size)
        joined = tl.where(is_vnode, atom_size + in_size + out_size, joined)
        tl.store(last + tokens, joined, records)
    out += places[:, None] * WIDTH + columns[None, :]
    inside = (items[:, None] < tokens) & (columns[None, :] < WIDTH)
    tl.store(out, cast(total, out.dtype.element_ty), inside)
