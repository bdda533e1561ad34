"""`bench --contender`: a user's attention is timed only if all of its results are right."""

import re
import sys

import pytest

from helpers import ROOT

FAULTS = """
def _with_gradient(x, change):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def ignores_lengths(q, k, v, bias, lengths, p):
    return attend(q, k, v, bias, torch.full_like(lengths, q.shape[1]), p)


def wrong_for_k(q, k, v, bias, lengths, p):
    return attend(q, _with_gradient(k, lambda d: d * 1.001), v, bias, lengths, p)


def transposes_for_bias(q, k, v, bias, lengths, p):
    return attend(q, k, v, _with_gradient(bias, lambda d: d.transpose(1, 2)), lengths, p)


def nothing_for_bias(q, k, v, bias, lengths, p):
    return attend(q, k, v, bias.detach(), lengths, p)


def ignores_dropout(q, k, v, bias, lengths, p):
    return attend(q, k, v, bias, lengths, 0.0)


def heads_first(*given):
    return attend(*given).transpose(1, 2)


def nan(*given):
    return attend(*given) * torch.nan


def fails(*given):
    raise RuntimeError("out of registers")


size = 3
"""


@pytest.fixture(autouse=True)
def my_kernel(tmp_path, monkeypatch):
    """The manual's example and some faulty variants, in the current folder."""
    page = (ROOT / "docs" / "benchmark.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(# my_kernel.*?)```", page, re.DOTALL)
    (tmp_path / "my_kernel.py").write_text(example + FAULTS)
    (tmp_path / "broken.py").write_text("def attend(:")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_kernel", None)


def test_right_ones_are_timed(bench):
    names = ["my_kernel:attend", "graphormer_fast:dense_attention"]
    for case in bench("--contender", names[0], "--contender", names[1], "--peers"):
        assert list(case) == ["graphormer_fast", *names]
        assert all(one["error"] < 1e-5 and one["median_ms"] > 0 for one in case.values())


def test_wrong_ones_are_told_why_not(bench):
    reasons = {
        "ignores_lengths": "the output is off",
        "wrong_for_k": "the gradient of k is off by 1.0e-03",
        "transposes_for_bias": "the gradient of the bias is off",
        "nothing_for_bias": "the gradient of the bias is off by 1.0e+00",
        "ignores_dropout": "pass --dropout 0",
        "heads_first": "not a tensor of [3, ",
        "nan": "the output is off by nan",
        "fails": "RuntimeError: out of registers",
    }
    flags = [f"--contender=my_kernel:{name}" for name in reasons]
    (case,) = bench("attention", *flags, "--only", "training", "--peers", status=1)
    for name, reason in reasons.items():
        assert list(case[f"my_kernel:{name}"]) == ["name", "unavailable"]
        assert reason in case[f"my_kernel:{name}"]["unavailable"]


def test_one_without_dropout_races_without_it(bench):
    flags = "--contender", "my_kernel:ignores_dropout", "--dropout", 0, "--sweep", 9, "--peers"
    assert bench(*flags)[1]["my_kernel:ignores_dropout"]["median_ms"] > 0


@pytest.mark.parametrize(
    "name, message",
    [
        ("my_kernel", "is not module:function"),
        ("absent:attend", "No module named 'absent'"),
        ("my_kernel:absent", "has no attribute 'absent'"),
        ("my_kernel:size", "not a function"),
        ("broken:attend", "SyntaxError"),
    ],
)
def test_names_that_give_no_function(refusal, name, message):
    assert message in refusal("--contender", name)
