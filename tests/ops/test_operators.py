"""The kernels as torch operators."""

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.ops.attention.op import ATTENTION, Attention
from graphormer_fast.ops.linear import LINEAR, Linear
from graphormer_fast.ops.pointwise.op import ADD_NORM, GELU, AddNorm, Gelu
from helpers import assert_close, random_graphs, tiny_config, tiny_model

BATCH = gf.collate(random_graphs(3, 8), tiny_config())
SEED = torch.tensor(5 << 33)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


CASES = {
    "attention": lambda: (
        ATTENTION,
        Attention(*leaves(*[(13, 4, 6)] * 3, (BATCH.num_relations, 4)), BATCH.layout, SEED, 0.2, 1),
    ),
    "linear": lambda: (LINEAR, Linear(*leaves((5, 32), (16, 32), (16,)))),
    "add and norm": lambda: (ADD_NORM, AddNorm(*leaves((5, 9), (5, 9), 9, 9), 1e-5, SEED, 0.2)),
    "add": lambda: (ADD_NORM, AddNorm(*leaves((5, 9), (5, 9)), None, None, 0.0, None, 0.0)),
    "gelu": lambda: (GELU, Gelu(*leaves((5, 9)), SEED, 0.2)),
}


@pytest.mark.parametrize("name", CASES)
def test_opcheck_and_the_reference(name):
    op, inputs = CASES[name]()
    assert_close(op(inputs, "cpu"), op.reference(inputs))
    checked = torch.library.opcheck(op.operator, ("cpu", True, *op.flatten(inputs)))
    assert set(checked.values()) == {"SUCCESS"}


def test_the_compiler_keeps_the_kernels_of_an_edited_layer():
    model, graphs = tiny_model(num_hidden_layers=1), []
    model.encoder.graph_encoder.layers[0].fc2.register_forward_hook(lambda m, x, out: out * 2)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    with pytest.warns(UserWarning, match="slower route"):
        expected = model(BATCH)
    assert_close(torch.compile(model, backend=backend, fullgraph=True)(BATCH), expected)
    for name in ("attention", "add_norm", "gelu"):
        assert f"graphormer_fast.{name}" in graphs[0]
