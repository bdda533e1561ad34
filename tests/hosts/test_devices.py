"""An accelerated host away from the CPU: on fake CUDA tensors, and exported."""

import copy
import functools
from unittest.mock import Mock

import pytest
import torch
from fake_cuda import CUDA, fake_cuda, fake_gradients, move_to_fake, to_fake
from small_forks import EXAMPLE, Cosine, Fork, Modern, accelerated, assert_same
from torch.overrides import TorchFunctionMode

import graphormer_fast as gf
from graphormer_fast.compat import fairseq, hf
from graphormer_fast.hosts import interning
from helpers import as_fairseq_encoder, assert_close, random_graphs, tiny_model, transformers_peer
from launch_counter import count_launches

pytestmark = pytest.mark.filterwarnings("error:.*gf.explain")

GRAPHS = random_graphs(12, 1, 17, 7)


def collate(graphs=GRAPHS, **options):
    return hf.GraphormerDataCollator(6, True, multi_hop_max_dist=5, **options)(graphs)


@functools.cache
def pair():
    model = tiny_model()
    original = transformers_peer().model(model.config, model.state_dict())
    return gf.accelerate(copy.deepcopy(original)), original


@pytest.mark.parametrize(
    "dtype, autocast",
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float16),
    ],
)
def test_fake_cuda(dtype, autocast):
    """A fake tensor has no values, so any wait for one would fail."""
    models, batch = [copy.deepcopy(model).to(dtype) for model in pair()], collate(sizes=True)
    batch["attn_bias"] = batch["attn_bias"].to(dtype)
    with fake_cuda(autocast):
        found, expected = (move_to_fake(model)(**to_fake(batch)).logits for model in models)
        gradients = fake_gradients(found)
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, CUDA)
    for name, x in models[0].named_parameters():
        assert "attn_bias" not in name or gradients[id(x)].dtype == dtype


class Waits(TorchFunctionMode):
    """Counts the reads of values that come from the batch, which would lie on the device."""

    def __init__(self, batch):
        super().__init__()
        self.on_device, self.count = [x for x in batch.values() if torch.is_tensor(x)], 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        given = torch.utils._pytree.tree_leaves(args)
        if any(x is y for x in given for y in self.on_device):
            self.count += func.__name__ in ("tolist", "item", "__int__", "__bool__", "nonzero")
            self.on_device += [out] * torch.is_tensor(out)
        return out


@pytest.fixture
def on_a_gpu(monkeypatch):
    """CPU tensors take the GPU's route through the hosts' code, and then the plain kernels."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    def accelerate(original):
        return gf.accelerate(copy.deepcopy(original), backend="reference")

    return accelerate


def states(model, batch):
    return model(**batch).hidden_states[-1]


@pytest.mark.parametrize(
    "dropped, waits, sorts",
    [((), 0, 0), (["relation_ids"], 0, 1), (["relation_ids", "sizes"], 1, 1)],
)
def test_waits_for_the_device(on_a_gpu, monkeypatch, dropped, waits, sorts):
    """The batches that an earlier release stored have sizes, but no ids."""
    original = pair()[1]
    fast, batch = on_a_gpu(original), collate(sizes=True)
    batch = {name: x for name, x in batch.items() if name not in dropped}
    assert_same(fast, original, batch, states)
    monkeypatch.setattr(interning, "intern_on_device", Mock(wraps=interning.intern_on_device))
    with Waits(batch) as counter:
        fast(**batch)
    assert (counter.count, interning.intern_on_device.call_count) == (waits, sorts)


def test_a_numbered_batch_may_be_reordered_and_split(on_a_gpu):
    original = as_fairseq_encoder(copy.deepcopy(pair()[1]))
    fast = on_a_gpu(original)
    batch = fairseq.collator(GRAPHS, 512, 5, 3, on_the_fly_processing=True, sizes=True)
    assert batch["sizes"].to("meta").nodes == (12, 1, 17, 7)
    for graphs in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0]):
        chosen = {name: x[graphs] if torch.is_tensor(x) else x for name, x in batch.items()}
        assert_close(fast(chosen)[1], original(chosen)[1])
    noisy = batch | {"attn_bias": torch.randn_like(batch["attn_bias"]), "relation_ids": None}
    with pytest.raises(RuntimeError, match="sizes miss some of its pairs"):
        fast(noisy)


@pytest.mark.parametrize("name", ["attn_bias", "spatial_pos", "input_edges", "relation_ids"])
def test_an_edit_to_a_numbered_batch_takes_effect_or_raises(on_a_gpu, name):
    original, generator, errors = pair()[1], torch.Generator().manual_seed(0), 0
    fast = on_a_gpu(original)
    for _ in range(12):
        batch = collate(sizes=True)
        values = batch[name].view(-1)
        at = torch.randint(len(values), (), generator=generator)
        values[at] = 2 if values[at] == 1 else 1
        try:
            assert_close(states(fast, batch), states(original, batch))
        except RuntimeError as error:
            assert "edited after collation" in str(error)
            errors += 1
    assert errors


def test_the_cpu_numbers_an_edited_batch_anew():
    batch = collate(sizes=True)
    batch["attn_bias"].normal_()
    assert_same(*pair(), batch, states)


@torch.no_grad()
def test_a_write_between_layers_reaches_the_next(on_a_gpu):
    """The next layer would otherwise take the packed states from which these were copied."""

    def triple(layer, inputs, out):
        out[0].data[2] *= 3

    models, batch = [on_a_gpu(pair()[1]), copy.deepcopy(pair()[1])], collate(sizes=True)
    assert_close(*(states(model, batch) for model in models))
    for model in models:
        layer = model.encoder.graph_encoder.layers[0]
        layer.register_forward_hook(triple)
    assert_close(*(states(model, batch) for model in models))


def test_rows_whose_hashes_collide_stay_apart():
    colliding = torch.tensor([[-(2**63), 0], [0, -(2**63)], [-(2**63), 0]])
    ids, first = interning.intern_on_device(colliding)
    assert torch.equal(colliding[first][ids], colliding)


def test_another_default_device():
    original, batch = Fork(Cosine, Modern), collate(random_graphs(3, 9))
    expected = original(EXAMPLE), pair()[1](**batch).logits
    with torch.device("meta"):
        found = accelerated(original)(EXAMPLE), gf.accelerate(copy.deepcopy(pair()[1]))(**batch)[0]
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


def test_the_triton_kernels():
    pytest.importorskip("triton")
    device, original = "cuda" if torch.cuda.is_available() else "cpu", Fork()
    fast = copy.deepcopy(original)
    gf.accelerate(fast, lambda: fast(EXAMPLE), backend="triton").to(device)
    assert "Triton" in gf.explain(fast)
    batch = {name: x[1:3].to(device) for name, x in EXAMPLE.items()}
    assert_same(fast, original.to(device), batch, lambda model, batch: model(batch).cpu())


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts in the interpreter")
def test_a_further_layer_sorts_nothing_and_copies_no_table():
    pytest.importorskip("triton")
    model = Fork()
    gf.accelerate(model, lambda: model(EXAMPLE), backend="triton")

    def launches():
        return count_launches(lambda: model(EXAMPLE).sum().backward()).launches

    launches()  # after which the parameters have gradients to add to
    both = launches()
    model.layers = model.layers[:1]
    further = both - launches()
    assert further["triton attention_backward"] == 1
    assert not further.keys() & {"sort", "embedding_dense_backward", "clone"}


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).logits


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    fast, original = (Logits(copy.deepcopy(model)).eval() for model in pair())
    exported = torch.export.export(fast, (collate(),), strict=strict)
    other = collate(random_graphs(2, 17, 17, 9))
    assert_close(exported.module()(other), original(other))
    assert "graphormer_fast" not in str([node.target for node in exported.graph.nodes])


def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    fast, original = (Logits(copy.deepcopy(model)).eval() for model in pair())
    batch, other = ({n: x.clone() for n, x in collate(g).items()} for g in (GRAPHS, GRAPHS[::-1]))
    path = str(tmp_path / "host.onnx")
    torch.onnx.export(fast, (), path, kwargs={"batch": batch}, input_names=list(batch), dynamo=True)
    session = onnxruntime.InferenceSession(path)
    (out,) = session.run(None, {x.name: other[x.name].numpy() for x in session.get_inputs()})
    assert_close(torch.from_numpy(out), original(other))
