"""The rows for a GPU. Without one, they run in Triton's interpreter, and nothing is captured."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.benchmark import cuda_graphs, timing, workloads
from graphormer_fast.benchmark.case import OURS, Settings
from graphormer_fast.benchmark.reports.tables import table, timed_rows
from graphormer_fast.benchmark.stages import attention, model

pytest.importorskip("triton")

CUDA = torch.device("cuda")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CONFIG = gf.GraphormerConfig.preset(
    "slim", num_hidden_layers=1, num_attention_heads=1, embedding_dim=10, ffn_embedding_dim=10
)


def settings(**fields):
    return Settings(CONFIG, DEVICE, backend="triton", seconds=0, **fields)


@pytest.fixture
def one_timing(monkeypatch):
    """The interpreter is slow, so each contender runs only for its check and its first pass."""
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: None)
    monkeypatch.setattr(
        timing, "_take_turns", lambda rows, *_: {x: [i + 1.0] * 2 for i, x in enumerate(rows)}
    )


def test_each_attention_row_is_also_replayed_and_compared_with_its_like(one_timing):
    chosen = settings(peers=["sdpa", "with-plan"])
    case = timing.measure(attention.case(workloads.synthetic(2, 1, 3), chosen, True), chosen)
    replayed = {name: row["replayed"] for name, row in timed_rows(case).items()}
    assert replayed == {
        **dict.fromkeys([OURS, "sdpa", "with-plan"], False),
        **dict.fromkeys(["cuda-graph", "sdpa-cuda-graph"], True),
    }
    assert table(case, "float32").splitlines()[-2:] == [
        f"  {OURS} is 2.00 times as fast as the fastest peer, sdpa",
        "  cuda-graph is 1.25 times as fast as the fastest replayed peer, sdpa-cuda-graph",
    ]


@pytest.mark.parametrize("name", ["cuda-graph", "sdpa-cuda-graph"])
@pytest.mark.filterwarnings("ignore:.*slower route")
def test_no_model_is_captured_under_autocasts_weight_cache(monkeypatch, name):
    cached, linear = set(), torch.nn.functional.linear

    def watched(*arguments):
        if torch.is_autocast_enabled(DEVICE.type):
            cached.add(torch.is_autocast_cache_enabled())
        return linear(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    case = model.case(workloads.synthetic(1, 1, 3), settings(dtype=torch.bfloat16), False)
    contender = case.contenders[name]()
    contender.run()
    assert contender.replayed and contender.error < 6e-2 and cached == {False}


@pytest.mark.filterwarnings("ignore:.*slower route")
def test_batches_of_different_sizes_replay_different_graphs():
    small, large = (workloads.synthetic(1, 1, nodes).batches[0] for nodes in (2, 6))
    workload, tokens = workloads.Workload("mixed", [small, large, small, small]), []
    contender = model.case(workload, settings(), False).contenders["cuda-graph"]()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: (
            tokens.append(inputs[0].num_tokens) if isinstance(module, gf.Graphormer) else None
        )
    ):
        contender.run()
    assert contender.error < 1e-5 and contender.note.startswith("2 of a ladder's")
    assert tokens == ([3, 7, 3, 3] if DEVICE.type == "cpu" else [])


def test_a_gpu_times_itself_with_events(monkeypatch):
    log = []
    event = SimpleNamespace(record=lambda: log.append("record"), elapsed_time=lambda end: 250.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: enable_timing and event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("synchronize"))
    assert timing.seconds(lambda: log.append("call"), CUDA) == 0.25
    assert log == ["synchronize", "record", "call", "record", "synchronize"]


def test_a_step_is_warmed_up_before_its_capture_and_not_called_after(monkeypatch):
    log = []

    @contextlib.contextmanager
    def capturing(graph, stream):
        log.append("capture")
        yield

    cuda = mock.MagicMock(graph=capturing, set_sync_debug_mode=log.append)
    cuda.CUDAGraph().replay = lambda: log.append("replay")
    with mock.patch.object(torch, "cuda", cuda):
        result = cuda_graphs.capture(lambda: log.append("step") or len(log), CUDA)()
    assert log == ["step", "error", "step", "default", "capture", "step", "replay"] and result == 6
