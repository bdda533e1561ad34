"""The Triton kernels of the token embeddings and the bias table against fp64."""

import pytest
import torch
from operator_checks import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_exact,
    both_passes,
    integers,
    leaf,
)

from graphormer_fast.ops.description import EmbeddingWeights
from graphormer_fast.ops.encodings.triton import (
    BIAS_TABLE,
    EMBEDDING,
    NO_LIMIT,
    BiasTable,
    Embedding,
)

pytest.importorskip("triton")

from graphormer_fast.kernels.encodings import row_sums

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


def embedding_inputs(nodes, width, dtype):
    tables = [
        EmbeddingWeights(leaf(rows, width, dtype=dtype), pad)
        for rows, pad in ((37, 0), (5, -1), (6, 2))
    ]
    tokens = torch.randperm(nodes + 3).to(DEVICE)
    rows = integers(37, nodes, 3), integers(5, nodes), integers(6, nodes)
    return Embedding(leaf(1, width, dtype=dtype), *tables, *rows, tokens[3:], tokens[:3])


@pytest.mark.parametrize("nodes, width, dtype", [(40, 24, F32), (5, 130, BF16), (9, 3, F16)])
def test_embedding(nodes, width, dtype):
    _, _, grad_atoms, _, grad_out_degrees = assert_exact(
        EMBEDDING, embedding_inputs(nodes, width, dtype)
    )
    assert not grad_atoms[0].any() and not grad_out_degrees[2].any()


def test_a_row_past_the_table_is_not_read():
    inputs = embedding_inputs(5, 8, F32)
    inputs.node_rows[2, 1] = 10**9
    out, *gradients = both_passes(EMBEDDING, inputs, "triton")
    assert out.isnan().any(1).nonzero().item() == inputs.node_tokens[2]
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(
    "heads, hops, dtype, unlimited",
    [(8, 3, F32, False), (40, 2, F32, True), (3, None, F32, False), (8, 2, BF16, False)],
)
def test_table(heads, hops, dtype, unlimited):
    relations = 35
    inputs = BiasTable(
        vnode=leaf(1, heads, dtype=dtype),
        spatial=EmbeddingWeights(leaf(9, heads, dtype=dtype), 0),
        edges=EmbeddingWeights(leaf(11, heads, dtype=dtype), 0),
        hop_weights=hops and leaf(4 * heads * heads, 1, dtype=dtype),
        distance=integers(8, relations, low=-1),
        relation_edges=integers(6, relations, hops or 1),
        edge_rows=integers(11, 6, 2) * integers(3, 6, 2).bool(),
        longest=NO_LIMIT if unlimited else 3,
        masked_from=NO_LIMIT if unlimited else 6,
    )
    table = assert_exact(BIAS_TABLE, inputs)[0]
    assert table.isinf().any() != unlimited


def test_a_long_sum_keeps_its_digits():
    values = torch.full((4096, 1), 0.1, device=DEVICE)
    rows = torch.ones((1, 4096), dtype=torch.int32, device=DEVICE)
    total = row_sums.sum_by_row(values, rows, None, 2, F32)
    assert total[0] == 0 and abs(total[1].item() / values.double().sum().item() - 1) < 1e-6
