import gc
import importlib.util
import os
import signal
import sys

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast._native import C
from graphormer_fast.benchmark import memory, timing, workloads
from graphormer_fast.benchmark.case import OURS, Case, Contender, Settings
from graphormer_fast.benchmark.peers import runtimes
from graphormer_fast.benchmark.peers.sdpa import SdpaLayers
from graphormer_fast.benchmark.stages import attention
from graphormer_fast.benchmark.stages.model_layers import LayerPeers
from graphormer_fast.benchmark.stages.model_task import ModelTask
from graphormer_fast.config import PRESETS

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def few_layers(monkeypatch):
    monkeypatch.setitem(PRESETS, "slim", (3, 80, 8))


@pytest.fixture
def wrong_kernel(monkeypatch):
    forward = C.attention_forward
    monkeypatch.setattr(C, "attention_forward", lambda q, **rest: forward(q * 1.001, **rest))


def test_the_overview_needs_only_the_bench_extra(report, monkeypatch, capsys):
    pytest.importorskip("rdkit")
    for package in ("transformers", "onnx", "onnxruntime", "openvino", "rustworkx", "pandas"):
        monkeypatch.setitem(sys.modules, package, None)
    cases = report()["cases"]
    assert [case["workload"] for case in cases] == ["first_5K.smi"] * 5
    for rows in (case["contenders"] for case in cases):
        assert len(rows) > 1 and all(x["graphs_per_s"] > 0 and x["error"] < 1e-5 for x in rows)
    assert "backend cpu" in capsys.readouterr().out


def test_without_rdkit_the_molecules_are_synthetic(bench, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "rdkit" else find_spec(n, *a)
    )
    assert bench("attention", "--dtype", "bfloat16", "--peers", "sdpa")[1]["sdpa"]["median_ms"] > 0
    assert "synthetic" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [["preprocess"], ["model", "--only", "inference", "--with-collation"]]
)
@pytest.mark.usefixtures("no_code_generation")
def test_every_peer_runs_and_agrees(bench, flags):
    for package in ("transformers", "scipy", "rustworkx", "onnx", "onnxruntime", "openvino"):
        pytest.importorskip(package)
    (case,) = bench(*flags)
    assert "transformers" in case and not [one for one in case.values() if "unavailable" in one]
    gc.collect()
    with pytest.raises(KeyboardInterrupt):  # an unloaded OpenVINO would make a signal crash
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.signal(signal.SIGINT, previous)


def test_a_peer_that_cannot_take_part_is_named(bench, capsys):
    bench("attention", "--sweep", 4, "--peers", "eager", "openvino")
    assert capsys.readouterr().err.count(" has no row for") == 1


def test_a_sweep_with_a_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "sweep.png"
    cases = bench(
        "attention", "--sweep", 16, 40, "--shape", "3x5", "--peers", "eager", "--plot", plot
    )
    assert [list(case) for case in cases] == [["graphormer_fast", "eager"]] * 4
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_wrong_and_failing_contenders_are_shown_but_not_timed(bench, wrong_kernel, monkeypatch):
    def exhaust(*_, **__):
        raise MemoryError("all gone")

    monkeypatch.setattr(attention, "_eager", exhaust)
    (case,) = bench("attention", "--only", "inference", "--peers", "eager", "sdpa", status=1)
    assert case["graphormer_fast"]["unavailable"].startswith("wrong output")
    assert case["eager"]["unavailable"] == "out of memory: all gone"
    assert ["median_ms" in one for one in case.values()] == [False, False, True]


def test_peak_memory():
    peak = memory.peak_bytes(lambda: torch.ones(50 << 20, dtype=torch.uint8), torch.device("cpu"))
    if peak is None:
        pytest.skip("this system does not report it")
    assert peak == pytest.approx(50 << 20, rel=0.1)


@pytest.mark.parametrize("dtype, precision", [("bfloat16", "bf16"), ("int8", "int8")])
def test_the_runtimes_race_a_frozen_model_of_their_precision(bench, dtype, precision):
    pytest.importorskip("onnx")
    peers = [name for name in ("onnxruntime", "openvino") if importlib.util.find_spec(name)]
    (case,) = bench(
        "model", "--dtype", dtype, "--only", "inference", "--sweep", 9, "--peers", *peers
    )
    assert list(case) == [OURS, *peers] and case[OURS]["note"] == f"gf.freeze, {precision}"
    assert all(one["median_ms"] > 0 for one in case.values())
    if dtype == "int8":
        assert all("int8" in one["note"] and one["error"] > 1e-4 for one in case.values())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.int8, 0.05)])
@torch.no_grad()
def test_each_variant_of_the_runtimes(count, dtype, tolerance):
    for package in ("onnx", "onnxruntime", "openvino"):
        pytest.importorskip(package)
    layers, batches = LayerPeers(_task()).padded(count, trial=False)
    for session in (
        runtimes.onnxruntime(layers, batches, dtype, 2),
        runtimes.onnxruntime(layers, batches, dtype, 2, fused=True),
        runtimes.openvino(layers, batches, dtype, 2),
    ):
        for call, buckets in zip(session.calls, batches, strict=True):
            for found, bucket in zip(call(), buckets, strict=True):
                expected = layers(*bucket)
                assert (torch.tensor(found) - expected).norm() < tolerance * expected.norm()


def test_telemetry_is_off_before_a_runtime_is_imported(monkeypatch):
    switches = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
    for name, switch in switches.items():
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(ImportError):
            getattr(runtimes, name)(None, [], torch.float32, 1)
        assert os.environ[switch] == "1"


def _task(**settings):
    config = gf.GraphormerConfig.preset("slim")
    return ModelTask(workloads.synthetic(3, 2), Settings(config, CPU, **settings), False)


def test_a_wrong_peer_model_is_not_timed(bench, monkeypatch):
    monkeypatch.setattr(SdpaLayers, "forward", lambda self, x, b: self.layers[0](x, b))
    (case,) = bench("model", "--only", "inference", "--sweep", 9, "--peers", "sdpa")
    assert case["sdpa"]["unavailable"].startswith("wrong output")


def test_training_under_autocast(bench):
    flags = "--only", "training", "--dtype", "bfloat16", "--sweep", 9, "--peers", "sdpa"
    (case,) = bench("model", *flags)
    assert all(1e-4 < one["error"] < 6e-2 and one["median_ms"] > 0 for one in case.values())


def test_a_pair_bias_reaches_every_contender(bench):
    for case in bench("--pair-bias", "--peers", "sdpa", "sdpa-buckets", "reference"):
        assert case.pop("reference")["unavailable"] == "left out with --pair-bias"
        assert len(case) == 3 and all(one["error"] < 1e-5 for one in case.values())
    assert not torch.allclose(_task().expected, _task(pair_bias=True).expected, atol=1e-3)


def test_one_command_gives_both_gains_over_transformers(report, capsys):
    pytest.importorskip("transformers")
    flags = "model --batches 4 --only inference --peers transformers accelerated".split()
    (case,) = report(*flags)["cases"]
    times, out = {x["name"]: x["median_ms"] for x in case["contenders"]}, capsys.readouterr().out
    for name in (OURS, "accelerated"):
        assert f"{name} is {times['transformers'] / times[name]:.2f} times as fast as" in out
    assert all(one["first_ms"] > 0 for one in case["contenders"])


def test_dropout_and_several_shapes(report, monkeypatch, capsys):
    rates, forward = set(), C.attention_forward
    monkeypatch.setattr(C, "attention_forward", lambda **k: rates.add(k["dropout"]) or forward(**k))
    flags = "--dropout", 0.25, "--only", "training", "--sweep", 5, "--peers"
    cases = report(*flags, "--shape", "2x8", "--shape", "1x48", "3x4", "attention")["cases"]
    assert [case["shape"] for case in cases] == ["2 x 8", "1 x 48", "3 x 4"] and rates == {0, 0.25}
    assert (
        "1 x 48; 3 graphs a batch, random, of 5 nodes; float32; dropout 0.25"
        in capsys.readouterr().out
    )


def test_graphs_of_one_size(report):
    pytest.importorskip("rdkit")
    (case,) = report("attention", "--nodes", 12, "--only", "inference", "--peers")["cases"]
    assert case["pairs"] == 6 * 13**2 and case["workload"].endswith("exactly 12 nodes")


def test_a_cold_run_reads_the_ballast_before_every_timing(monkeypatch):
    events, total = [], torch.Tensor.sum
    monkeypatch.setattr(timing, "_EVICTED_BYTES", 4096)
    monkeypatch.setattr(torch.Tensor, "sum", lambda x: events.append(x.nbytes) or total(x))
    contenders = {OURS: lambda: Contender(lambda: events.append("run"), 0.0)}
    case = Case("attention", "forward", workloads.equal_sized(2, 1), "1 x 1", 1, contenders)
    settings = Settings(gf.GraphormerConfig(), CPU, cold=True, seconds=0)
    assert timing.measure(case, settings)["cold"]
    assert events[events.index(4096) :] == [4096, "run", 4096] * 3  # the matmul's turn is between


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dropout 1", "--dropout 1.0 must be"),
        ("--dropout nan", "--dropout nan must be"),
        ("--seconds inf", "must be finite"),
        ("--shape 8x10 8by10", "--shape 8by10 is not"),
        ("--shape 1x257", "head dim of 1 to 256"),
        ("attention --dtype int8", "is for the stage model"),
        ("--dtype int8 --only training", "for inference on a CPU"),
        ("attention --pair-bias", "is for the stage model"),
        ("--sweep 8 --nodes 8", "--nodes picks from a file"),
    ],
)
def test_flags_that_make_no_sense(refusal, flags, message):
    assert message in refusal(*flags.split())
