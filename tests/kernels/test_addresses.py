"""No kernel reads or writes outside its tensors, and no two of its programs share a written place.

Neither fault need change a result in the interpreter, which runs the programs one after another.
"""

import ast

import pytest
import torch

import graphormer_fast as gf
from helpers import ROOT, random_graphs, tiny_model

pytest.importorskip("triton", "3.4")

import triton
import triton.language as tl
from address_checker import check_addresses

from graphormer_fast.kernels.encodings import row_sums
from graphormer_fast.kernels.pointwise import launch as pointwise

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def all_kernels():
    """The names of the Triton functions that no other one calls."""
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "kernels").rglob("*.py")]
    functions = [node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    jitted = [f for f in functions if any("jit" in ast.unparse(d) for d in f.decorator_list)]
    used = {node.id for f in jitted for node in ast.walk(f) if isinstance(node, ast.Name)}
    return {f.name for f in jitted if not f.name.startswith("_")} - used


def test_every_kernel_in_both_passes(monkeypatch):
    # Few and small tiles, so that each kernel has several programs, but not hundreds.
    monkeypatch.setattr(row_sums, "_OWNED", 2048)
    monkeypatch.setattr(row_sums, "_COLUMNS", 16)
    monkeypatch.setattr(pointwise, "_MAX_PROGRAMS", 2)
    # No size is a multiple of a tile, and one graph has two tiles.
    options = {"embedding_dim": 18, "ffn_embedding_dim": 130, "num_attention_heads": 2}
    options |= dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1)
    graphs = random_graphs(33, 1, 4)
    with check_addresses(flag_setters=["mark_rows"]) as checked:
        model = tiny_model(**options, num_hidden_layers=2, multi_hop_max_dist=1)
        model.backend = "triton"
        model(gf.collate(graphs, model.config)).sum().backward()

        # The other variants: pre-norm, no hop weights, spare tokens, a bias per pair and bf16.
        model = tiny_model(**options, num_hidden_layers=1, pre_layernorm=True, edge_type="single")
        model.backend = "triton"
        capacity = gf.Capacity.fit(graphs, model.config, 3)
        batch = gf.collate(graphs[1:], model.config, capacity=capacity)
        with torch.autocast("cpu", torch.bfloat16):
            states = model.encode(batch, pair_bias=torch.zeros(len(batch.relation_ids), 2))
        states.sum().backward()
    assert checked == all_kernels()


@triton.jit
def copy(source, target, READ: tl.constexpr, WRITE: tl.constexpr, STRIDE: tl.constexpr):
    """Each program copies four elements, shifted by READ and WRITE."""
    places = tl.program_id(0) * STRIDE + tl.arange(0, 4)
    tl.store(target + places + WRITE, tl.load(source + places + READ))


@pytest.mark.parametrize(
    "source, shifts, message",
    [
        # The two tensors are adjacent, so each of these two faults lands in the other tensor.
        (slice(0, 8), (1, 0, 4), "out of bounds at offset 8"),
        (slice(0, 8), (0, -1, 4), "out of bounds at offset -1"),
        (slice(0, 8, 2), (0, 0, 4), "out of bounds at offset 1"),
        (slice(0, 8), (0, 0, 3), "two programs of copy write one place"),
        (slice(7, 15), (0, 0, 4), "reads what another one writes"),
    ],
)
def test_a_planted_fault_is_caught(source, shifts, message):
    memory = torch.arange(16.0)
    with check_addresses():
        copy[(2,)](memory[:8], memory[8:], 0, 0, 4)
        assert memory.tolist() == 2 * list(range(8))
        with pytest.raises(Exception, match=message):
            copy[(2,)](memory[source], memory[8:], *shifts)
