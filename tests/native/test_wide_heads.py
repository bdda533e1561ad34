"""The fused and the frozen layers with the widest head that attention takes."""

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.limits import MAX_HEAD_DIM
from graphormer_fast.selfcheck import step_ratios
from helpers import assert_close, random_graphs


@pytest.mark.parametrize("heads", [1, 4])
def test_layers_against_fp64(heads):
    fields = {"num_attention_heads": heads, "embedding_dim": heads * MAX_HEAD_DIM}
    ratios = step_ratios(torch.device("cpu"), "cpu", torch.float32, False, **fields)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios

    config = gf.GraphormerConfig.preset(
        "slim", num_hidden_layers=2, directed_degrees=True, **fields
    )
    model, batch = gf.Graphormer(config).eval(), gf.collate(random_graphs(3, 50), config)
    found = gf.freeze(model, "fp32").encode(batch)
    model.double().backend = "reference"
    assert_close(found, model.encode(batch))
