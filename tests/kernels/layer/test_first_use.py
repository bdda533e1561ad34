"""Under "auto", the layer's kernels are tried on first use, and torch's replace those that fail."""

import itertools

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.ops import chooser, first_use
from graphormer_fast.ops.encodings.triton import embedding_trial, table_trial
from graphormer_fast.ops.layer.definition import LAYERS
from graphormer_fast.ops.pointwise.triton import add_norm_trial, gelu_trial
from helpers import assert_close, random_graphs, tiny_model
from launch_counter import count_launches

pytest.importorskip("triton")

from graphormer_fast.kernels.encodings import embedding, table
from graphormer_fast.kernels.pointwise import rowwise
from graphormer_fast.ops.layer import triton as layer_triton
from graphormer_fast.ops.trials import RandomInputs

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
PAIRS = F32, torch.uint16, False


@pytest.mark.parametrize(
    "trial, variant",
    [
        (
            layer_triton.trial,
            (F32, 16, True, F32, None, 24, 1, False, "relu", "000", "0111", *PAIRS, True),
        ),
        (
            layer_triton.trial,
            (BF16, 16, True, BF16, F16, 24, 1, True, "gelu", "111", "1111", *PAIRS, True),
        ),
        (add_norm_trial, (BF16, 24, True, True, BF16, F32, F32)),
        (add_norm_trial, (F32, 24, False, False, F16)),
        (gelu_trial, (F16, 24, True, True)),
        (embedding_trial, (BF16, 24, True, 2, False)),
        (table_trial, (F32, 4, True, 2, True)),
        (table_trial, (F16, 4, False, 1, False)),
    ],
)
def test_right_kernels_pass(trial, variant):
    assert first_use.verdict(trial, DEVICE, *variant) == ""


@pytest.mark.parametrize("dtype, autocast", [(F32, None), (F16, None), (F32, BF16), (BF16, BF16)])
def test_a_group_returns_what_the_compiler_is_told(dtype, autocast):
    for pre, layers, biases in itertools.product((False, True), (1, 3), ("1111", "0000")):
        variant = (
            dtype,
            16,
            False,
            dtype,
            autocast,
            24,
            2,
            pre,
            "gelu",
            "000",
            biases,
            *PAIRS,
            False,
        )
        _, run = layer_triton.trial(RandomInputs(DEVICE), *variant)
        run, found = run._replace(parameters=layers * run.parameters), []
        count_launches(lambda r=run, f=found: f.extend(LAYERS.kernels["triton"].forward(r, True)))
        layouts = [
            [(x.shape, x.stride(), x.dtype) for x in y] for y in (found, LAYERS.shapes(run, True))
        ]
        assert layouts[0] == layouts[1]
        assert len({x.untyped_storage().data_ptr() for x in (*found, run.x)}) == len(found) + 1


class Broken:
    def __getitem__(self, grid):
        raise RuntimeError("ptxas failed")


class Shifted:
    """Runs the kernel, and then spoils its argument at this place."""

    def __init__(self, kernel, place):
        self.kernel, self.place = kernel, place

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            self.kernel[grid](*arguments, **options)
            arguments[self.place].add_(0.1)

        return launch


def test_wrong_and_broken_kernels_are_replaced_with_one_warning(monkeypatch):
    monkeypatch.setitem(chooser.AUTO_BACKENDS, "cpu", "triton")
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(first_use, "_warned", set())
    model = tiny_model(num_hidden_layers=1, num_attention_heads=1).to(DEVICE).eval()
    batch = gf.collate(random_graphs(6, 1, 4), model.config).to(DEVICE)
    with torch.no_grad():
        model.backend = "triton"
        expected, model.backend = model(batch), "auto"
        monkeypatch.setattr(embedding, "embed_tokens", Broken())
        monkeypatch.setattr(table, "relation_table", Shifted(table.relation_table, 7))
        monkeypatch.setattr(rowwise, "activate_forward", Shifted(rowwise.activate_forward, 2))
        monkeypatch.setattr(rowwise, "add_norm_forward", Shifted(rowwise.add_norm_forward, 6))
        with pytest.warns(UserWarning, match="ptxas failed") as caught:
            assert_close(model(batch), expected)
        assert [warning.category for warning in caught].count(UserWarning) == 1
        assert "step by step: the Triton kernels of layer are wrong" in gf.explain(model)
