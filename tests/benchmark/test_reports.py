import copy
import json

import pytest

from graphormer_fast.benchmark.reports.compare import compare
from graphormer_fast.benchmark.reports.tables import table
from graphormer_fast.cli import main
from helpers import ROOT

FIRST_RELEASE = ROOT / "tests" / "saved" / "455d3b2" / "bench.json"
SAME_FLAGS = "attention --shape 2x4 --batch-size 2 --batches 1 --peers eager sdpa".split()


@pytest.fixture
def edited(tmp_path):
    def write(change):
        report = json.loads(FIRST_RELEASE.read_text())
        change(report)
        (path := tmp_path / "edited.json").write_text(json.dumps(report))
        return path

    return write


def test_the_first_releases_report_compares_with_todays(report, tmp_path, capsys):
    pytest.importorskip("rdkit")
    before, after = json.loads(FIRST_RELEASE.read_text()), report(*SAME_FLAGS)
    for old, new in zip(before["cases"], after["cases"], strict=True):
        assert (
            old.keys() <= new.keys() and old["contenders"][0].keys() <= new["contenders"][0].keys()
        )
    capsys.readouterr()
    assert main(["bench", "--compare", str(FIRST_RELEASE), str(tmp_path / "report.json")]) == 0
    out = capsys.readouterr().out
    assert "forward+backward: 2 x 4; 2 graphs a batch" in out and "dropout 0.1" in out
    assert "NOT THE SAME WORK" not in out and "after: not run" in out


def test_a_speed_up_points_the_right_way(edited):
    def change(report):
        ours, eager, *_ = report["cases"][0]["contenders"]
        ours.update(median_ms=ours["median_ms"] / 40, spread=0)
        eager.update(median_ms=eager["median_ms"] * 50, spread=0)

    rows = [line.split() for line in compare(FIRST_RELEASE, edited(change)).splitlines()]
    found = [row[5:] for row in rows if row[:1] in (["graphormer_fast"], ["eager"])]
    assert found == [
        ["40.00", "faster"],
        ["0.02", "SLOWER"],
        *[["1.00", "within", "the", "spread"]] * 2,
    ]


def test_what_differs_is_pointed_out(edited):
    def change(report):
        report["machine"]["threads"] = 64
        report["cases"][0]["shape"] = "1 x 1"
        report["cases"][1]["dropout"] = 0

    out = compare(FIRST_RELEASE, edited(change))
    assert "NOT THE SAME MACHINE: threads" in out and "NOT THE SAME WORK" in out
    assert (
        "only before: attention, forward: 2 x 4" in out
        and "only after: attention, forward: 1 x 1" in out
    )


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda report: report.update(format=2), "its format is 2"),
        (lambda report: report.pop("machine"), "it lacks 'machine'"),
        (lambda report: report.update(cases=[1]), "is not a report"),
        (
            lambda report: report["cases"][0]["contenders"][0].update(median_ms="1"),
            "is not a report",
        ),
        (lambda report: report.update(cases=[]), "share no case"),
    ],
)
def test_reports_that_cannot_be_compared(edited, refusal, change, message):
    assert message in refusal("--compare", FIRST_RELEASE, edited(change))


def test_the_verdict_is_against_the_fastest_peer(report):
    case = report(*SAME_FLAGS, "--only", "inference")["cases"][0]
    case["contenders"].append(copy.deepcopy(case["contenders"][0]) | {"name": "unfrozen"})
    for result, time in zip(case["contenders"], (2, 9, 5, 1), strict=True):
        result["median_ms"] = time
    assert table(case, "float32").endswith("2.50 times as fast as the fastest peer, sdpa")


@pytest.mark.parametrize("sizes", [[7], [7, 12]])
def test_plots_start_at_zero_and_state_their_conditions(report, tmp_path, monkeypatch, sizes):
    figure, drawn = pytest.importorskip("matplotlib.figure").Figure, []
    monkeypatch.setattr(
        figure, "savefig", lambda self, file, **_: (file.touch(), drawn.extend(self.axes))
    )
    report("attention", "--sweep", *sizes, "--peers", "eager", "--plot", tmp_path / "plot.png")
    for axes, rate in zip(drawn, ("0", "0.1"), strict=True):
        assert (axes.get_xlim() if len(sizes) == 1 else axes.get_ylim())[0] == 0
        assert axes.get_title().endswith(f"float32, dropout {rate}")
        assert "graphs a batch" in axes.get_title() + axes.get_xlabel()
