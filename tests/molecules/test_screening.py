"""`predict` across kills, several files and a cluster."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphormer_fast as gf
from graphormer_fast.atomic import locked
from graphormer_fast.cli import main
from graphormer_fast.molecules.io.text import Lines
from graphormer_fast.molecules.predict import screening
from helpers import tiny_model

Chem = pytest.importorskip("rdkit.Chem")

SMILES = [f"{'C' * (1 + i % 7)}{'NO'[i % 2]}{'C' * (i % 3)}" for i in range(40)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, set_threads):
    """Chunks have 4 rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("graphormer_fast.molecules.predict.chunks.CHUNK_SIZE", 64)
    tiny_model(num_classes=1).save_pretrained("model")
    write("in.csv", SMILES)


def write(path, smiles):
    Path(path).write_text("id,smiles\n" + "".join(f"{i},{s}\n" for i, s in enumerate(smiles)))


def predict(arguments="in.csv --output out.csv"):
    return main(["predict", *arguments.split(), "--model", "model", "--threads", "1"])


def assert_holds(path, smiles):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    assert [(int(row["id"]), row["smiles"]) for row in rows] == list(enumerate(smiles))
    model = gf.Graphormer.from_pretrained("model")
    expected = model(gf.collate(map(gf.from_smiles, smiles), model.config))[:, 0].tolist()
    assert [float(row["prediction"]) for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def computed(monkeypatch):
    """The rows that reach the models. The run is interrupted at the first None in the list."""
    rows, prepare = [], gf.Predictor.prepare

    def counting(self, some):
        if None in rows and len(rows) > 12:
            rows.clear()
            raise KeyboardInterrupt
        rows.extend(some)
        return prepare(self, some)

    monkeypatch.setattr(gf.Predictor, "prepare", counting)
    return rows


@pytest.mark.parametrize(
    "change, rows", [("nothing", 28), ("input", 32), ("model", 40), ("precision", 40)]
)
def test_a_rerun_uses_exactly_the_chunks_that_still_hold(computed, capsys, change, rows):
    command = "in.csv --output out.csv --embeddings out.npy"
    computed.append(None)
    assert predict(f"{command} --precision {'int8' if change == 'precision' else 'fp32'}") == 130
    assert not Path("out.csv").exists() and not Path("out.npy").exists()
    smiles = ["CS", *SMILES[1:]] if change == "input" else SMILES
    write("in.csv", smiles)
    if change == "model":
        tiny_model(num_classes=1).save_pretrained("model")
    assert predict(command) == 0
    assert len(computed) == rows
    assert ("refused" in capsys.readouterr().out) == (change != "nothing")
    assert_holds("out.csv", smiles)
    assert np.isfinite(np.load("out.npy")).all(1).sum() == 40
    assert sorted(os.listdir()) == ["in.csv", "model", "out.csv", "out.npy"]


def test_an_sdf_is_read_once_though_its_last_record_adds_a_column(monkeypatch):
    blocks = [Chem.MolToMolBlock(Chem.MolFromSmiles(s)) for s in SMILES]
    text = "$$$$\n".join(blocks) + "> <late>\nx\n"
    Path("in.sdf").write_text(text)
    lines, read = [], Lines.__iter__
    monkeypatch.setattr(Lines, "__iter__", lambda x: (lines.append(y) or y for y in read(x)))
    assert predict("in.sdf --output out.csv") == 0
    assert len(lines) <= text.count("\n") + 50
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [row["late"] for row in rows] == [""] * 39 + ["x"]


def test_each_file_gets_its_output_and_a_rerun_does_only_what_is_missing(computed, capsys):
    Path("bad.csv").write_text("no,molecules\n")
    write("more.csv", SMILES[:5])
    command = "in.csv bad.csv more.csv --output out"
    assert predict(command) == 2
    assert "bad.csv: no column" in capsys.readouterr().err
    computed.clear()
    write("bad.csv", SMILES[:2])
    write("more.csv", SMILES[5:8])
    assert predict(command) == 0
    assert len(computed) == 5
    for name, smiles in {"in": SMILES, "bad": SMILES[:2], "more": SMILES[5:8]}.items():
        assert_holds(f"out/{name}.csv", smiles)
    assert len(os.listdir("out")) == 3

    Path("in.smi").write_text("CCO\n")
    for command in ("in.csv in.smi --output out", "in.csv more.csv --output ."):
        assert predict(command) == 2
        assert "would overwrite" in capsys.readouterr().err


def test_two_runs_cannot_share_an_output(monkeypatch, capsys):
    monkeypatch.setattr("graphormer_fast.atomic._LOCK_WAIT_SECONDS", 0)
    with locked(Path(".out.csv.chunks"), ""):
        assert predict() == 2
    assert "another run is writing" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_no_worker_outlives_the_command_and_its_chunks_do(name):
    psutil = pytest.importorskip("psutil")
    write("in.csv", ["CCO"] * 200_000)
    command = "-m graphormer_fast predict in.csv --model model --output out.csv --threads 2"
    parent = psutil.Popen([sys.executable, *command.split()], stderr=subprocess.PIPE)
    parent.stderr.readline()  # the first progress
    workers = parent.children()
    try:
        assert len(workers) >= 2
        parent.send_signal(getattr(signal, name))
        parent.communicate(timeout=60)  # the pipe ends with the last process that shares it
    finally:
        for process in psutil.wait_procs([parent, *workers], timeout=0)[1]:
            process.kill()
    assert sorted(os.listdir()) == [".out.csv.chunks", "in.csv", "model"]
    assert list(Path(".out.csv.chunks").glob("*.npz"))


def test_a_cluster_outlives_a_killed_worker(monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    # Without a dashboard the scheduler still serves a few routes, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        save, saved = screening.save_chunk, []

        def kill_the_busiest():
            states = cluster.scheduler.workers.values()
            name = max(states, key=lambda state: len(state.has_what) + len(state.processing)).name
            os.kill(cluster.workers[name].pid, getattr(signal, "SIGKILL", signal.SIGTERM))

        def save_and_kill(*arguments):
            saved.append(save(*arguments))
            if len(saved) == 2:
                kill_the_busiest()

        monkeypatch.setattr(screening, "save_chunk", save_and_kill)
        assert predict(f"in.csv --output out.csv --scheduler {cluster.scheduler_address}") == 0
        assert len(saved) == 10
        assert_holds("out.csv", SMILES)

        write("more.csv", SMILES[:5])
        assert predict(f"in.csv more.csv --output out --scheduler {cluster.scheduler_address}") == 0
        assert len(saved) == 10  # the workers read and wrote these themselves
        assert_holds("out/in.csv", SMILES)
        assert_holds("out/more.csv", SMILES[:5])
