"""`graphormer-fast bench`'s own cases, for comparing two commits with pytest-benchmark."""

import pytest

from graphormer_fast.benchmark import workloads
from graphormer_fast.benchmark.case import OURS, TOLERANCES
from graphormer_fast.benchmark.stages import attention, model, preprocess
from graphormer_fast.benchmark.timing import seconds

pytest.importorskip("pytest_benchmark")

both_passes = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def run(benchmark, stage, workload, settings, name=OURS, training=False):
    case = stage.case(workload, settings, training)
    contender = case.contenders[name]()
    assert contender.error <= TOLERANCES[settings.dtype]
    benchmark.group = f"{case.stage}, {case.work}: {case.shape}, {workload.name}"
    benchmark(seconds, contender.run, settings.device)


@pytest.mark.parametrize("name", [OURS, "hf-collator-capped", "hf-items", "fairseq-items"])
def test_preprocess(benchmark, molecules, settings, name):
    run(benchmark, preprocess, molecules, settings("slim"), name)


@both_passes
@pytest.mark.parametrize("preset", ["slim", "base"])
def test_attention(benchmark, molecules, settings, preset, training):
    run(benchmark, attention, molecules, settings(preset), training=training)


@both_passes
@pytest.mark.parametrize("nodes", [64, 512])
def test_attention_without_padding(benchmark, batch_size, settings, nodes, training):
    workload = workloads.equal_sized(nodes, batch_size)
    run(benchmark, attention, workload, settings("base"), training=training)


@both_passes
@pytest.mark.parametrize("name", [OURS, "accelerated"])
def test_model(benchmark, molecules, settings, name, training):
    if name == "accelerated":
        pytest.importorskip("transformers")
    run(benchmark, model, molecules, settings("slim"), name, training)
