import csv
import errno
import gzip
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import graphormer_fast as gf
from graphormer_fast.atomic import locked
from graphormer_fast.cli import main
from graphormer_fast.molecules.train.soap import Soap
from helpers import ROOT, assert_close, run_python, run_snippets, tiny_model

Chem = pytest.importorskip("rdkit.Chem")
pytest.importorskip("sklearn")
pytest.importorskip("matplotlib")

SMILES = ["C" * (1 + i % 9) + "O" * (i % 2) for i in range(60)]
MASSES = torch.tensor([1000.0 + 10 * len(smiles) for smiles in SMILES])
SPLITS = ["train", "train", "train", "valid", "test"] * 12
SMALL = {"num_hidden_layers": 1, "embedding_dim": 16, "ffn_embedding_dim": 16, "num_edge_dis": 5}
TINY = ["--config", json.dumps(SMALL | {"attention_dropout": 0, "activation_dropout": 0})]


def write(path="table.csv", **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: path.touch())
    write(
        smiles=SMILES,
        mass=MASSES.tolist(),
        alcohol=[i % 2 for i in range(60)],
        long=["" if i % 7 == 0 else int(len(s) > 4) for i, s in enumerate(SMILES)],
        sign=[i % 2 * 2 - 1 for i in range(60)],
        size=[min(len(s) // 3, 2) for s in SMILES],
        kind=["alcohol" if "O" in s else "none" if s == "C" else "=alkane" for s in SMILES],
        nothing=[""] * 60,
        split=SPLITS,
    )


def arguments(flags):
    return ["table.csv", "--batch-size", "12", "--epochs", "1", *TINY, *flags.split()]


@pytest.fixture
def train(capsys):
    def run(flags, status=0):
        assert main(["train", *arguments(flags)]) == status
        return capsys.readouterr()[status > 0]

    return run


def predictions(folder="runs/example"):
    model = gf.Graphormer.from_pretrained(folder)
    graphs = [gf.from_smiles(smiles, model.config.canonical) for smiles in SMILES]
    return model(gf.collate(graphs, model.config)).detach()


def predicted_rows(*flags):
    assert main(["predict", *flags, "--output", "out.csv"]) == 0
    with open("out.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("recipe", ["", "--preset slim"])
def test_regression_predicts_and_scores_in_the_original_units(train, tmp_path, recipe):
    out = train(f"--targets mass --split-column split --epochs 20 --lr 0.01 {recipe}")
    assert "task: regression, since column 'mass'" in out
    guess = predictions()[:, 0]
    assert (guess - MASSES).abs().mean() < (MASSES - MASSES.mean()).abs().mean() / 2
    errors = (guess - MASSES)[4::5]
    scores = json.loads((tmp_path / "runs/example/scores.json").read_text())["mass"]
    expected = [12, errors.abs().mean().item(), errors.square().mean().sqrt().item()]
    assert [scores[key] for key in ("labels", "MAE", "RMSE")] == pytest.approx(expected, abs=1e-3)


def test_fine_tuning_on_two_binary_tasks_with_gaps_and_flag(train):
    tiny_model(**SMALL, num_classes=1, target_names=["old"]).save_pretrained("start")
    out = train("--targets alcohol long --init start --flag-steps 2 --epochs 20 --lr 0.01")
    losses = list(map(float, re.findall(r"loss ([\d.]+), valid ROC-AUC", out)))
    assert losses[-1] < losses[0] / 2
    assert "test, alcohol: " in out and "test, long: " in out
    scores = predictions()[:, 0]
    assert scores[1::2].mean() > scores[::2].mean()


def test_an_ensemble_of_two_predicts_an_sdf_under_the_targets_name(train):
    for seed in (0, 1):
        train(f"--targets mass --seed {seed} --output run{seed}")
    with Chem.SDWriter("in.sdf") as writer:
        for smiles in SMILES[:9]:
            writer.write(Chem.MolFromSmiles(smiles[::-1]))
    rows = predicted_rows("in.sdf", "--model", "run0", "--model", "run1")
    assert list(rows[0]) == ["title", "mass", "std", "warning", "error"]
    a, b = (predictions(f"run{seed}")[:9, 0] for seed in (0, 1))
    assert [float(row["mass"]) for row in rows] == pytest.approx((a + b) / 2, abs=1e-3)
    assert [float(row["std"]) for row in rows] == pytest.approx((a - b).abs() / 2, abs=1e-3)


def test_classes_by_name(train):
    out = train("--targets kind --task multiclass --epochs 20 --lr 0.01 --split-column split")
    assert "multiclass, with the classes =alkane, alcohol, none" in out
    rows = predicted_rows("table.csv", "--model", "runs/example")
    shares = ["kind_=alkane", "kind_alcohol", "kind_none"]
    assert list(rows[0])[-6:] == ["kind", *shares, "warning", "error"]
    assert all(row["kind"] == row["input_kind"] for row in rows if row["smiles"] != "C")
    assert sum(float(rows[1][name]) for name in shares) == pytest.approx(1)


@pytest.mark.parametrize(
    "flags, said",
    [
        ("sign", "task: binary"),
        ("sign --task regression", "task: regression, as --task says"),
        ("size", "If its 3 whole numbers are classes, pass --task multiclass"),
        ("size --task multiclass", "classes 0, 1, 2"),
        ("mass --split scaffold", "no test rows"),
        ("alcohol --limit 3", "the loss stands in for ROC-AUC"),
    ],
)
def test_it_says_what_it_chose(train, flags, said):
    assert said in train(f"--targets {flags}")


@pytest.mark.parametrize(
    "flags, said",
    [
        ("mass nothing", "column 'nothing' of --targets has no label"),
        ("kind", "line 3, column 'kind': 'alcohol' is not a number; if it names a class"),
        ("size --task binary", "column 'size' has [0.0, 1.0, 2.0]"),
        ("size kind --task multiclass", "one column"),
        ("mass --split-column kind", "'none' is not train, valid or test"),
        ("mass --split scaffold --split-column split", "not both"),
        ("mass --preset slim --init start", "--preset or --init, not both"),
        ("mass --cpu-minutes 1", "--epochs or --cpu-minutes, not both"),
        ('mass --config {"target_mean":0}', "cannot set ['target_mean']"),
        ("mass --epochs 0", "--epochs must be a whole number from 1"),
        ('mass --config {"num_in_degree":3,"num_out_degree":3}', "table.csv, line 3: node 1 has"),
        ('mass --config {"depth":1}', "--config: "),
        ("mass --lr 1e30", "diverged"),
    ],
)
def test_errors_name_the_cause(train, flags, said):
    assert said in train(f"--targets {flags}", status=2)


def test_validation_rows_come_from_train_if_there_are_none(train):
    write(
        smiles=["C" * (1 + i) for i in range(60)],
        y=range(60),
        split=["", *["Train"] * 49, *["test"] * 10],
    )
    out = train("--targets y --split-column split")
    assert "skipped 1 row with an empty split cell" in out
    assert "44 train, 5 valid, 10 test" in out


@pytest.fixture
def kill_in_epoch_2(monkeypatch):
    save = torch.save

    def killed(state, file):
        if len(state["history"]) == 2:
            monkeypatch.setattr(torch, "save", save)
            raise KeyboardInterrupt
        save(state, file)

    return lambda: monkeypatch.setattr(torch, "save", killed)


@pytest.mark.parametrize("optimizer", ["adamw", "soap"])
def test_a_resumed_run_equals_a_whole_one(train, kill_in_epoch_2, optimizer):
    flags = f"--targets mass --epochs 3 --optimizer {optimizer}"
    train(f"{flags} --output whole")
    kill_in_epoch_2()
    train(flags, status=130)
    assert re.findall(r"epoch (\d): loss", train(flags)) == ["2", "3"]
    assert torch.equal(predictions(), predictions("whole"))
    assert "other options" in train(f"{flags} --lr 0.1", status=2)
    write(smiles=SMILES, mass=range(60))
    assert "other data" in train(flags, status=2)


def test_a_run_whose_model_is_gone_saves_its_last_epoch(train):
    flags = "--targets mass --epochs 2 --lr 0 --bias-lr 0"
    assert "best epoch 1:" in train(flags)
    before = predictions()
    shutil.rmtree("runs/example/model")
    assert "best epoch 2:" in train(flags)
    assert torch.equal(predictions(), before)


def test_two_ranks_give_the_same_run(train, tmp_path):
    flags = "--targets mass --epochs 3 --optimizer adamw --bias-lr 0"
    train(flags)
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = ["-m", "graphormer_fast", "train", *arguments(f"{flags} --output ranks")]
    run_python(*launcher.split(), *command)
    assert_close(predictions("ranks"), predictions())
    assert len(json.loads((tmp_path / "ranks" / "history.json").read_text())) == 3


def test_a_rerun_on_other_structures_or_weights_is_refused(train):
    tiny_model(**SMALL).save_pretrained("start")
    flags = "--targets mass --split-column split --init start"
    train(flags)
    tiny_model(**SMALL).save_pretrained("start")
    assert "other --init weights" in train(flags, status=2)
    write(smiles=[s.replace("O", "N") for s in SMILES], mass=MASSES.tolist(), split=SPLITS)
    assert "other data" in train(flags, status=2)


@pytest.mark.parametrize("place", ["run", "run/model", "run/member_1/model"])
def test_no_model_is_overwritten(train, place):
    tiny_model(**SMALL).save_pretrained(place)
    before = Path(place, "model.safetensors").read_bytes()
    flags = f"--targets mass --output run --init {place} --ensemble {1 + ('member' in place)}"
    assert "Choose another --output" in train(flags, status=2)
    assert Path(place, "model.safetensors").read_bytes() == before


def test_two_runs_cannot_share_a_folder(train, monkeypatch):
    monkeypatch.setattr("graphormer_fast.atomic._LOCK_WAIT_SECONDS", 0)
    with locked(Path("runs/example"), ""):
        assert "another run is writing" in train("--targets mass", status=2)


def test_a_full_disk_is_named_and_loses_nothing(train, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_on(name):
        def write_or_fail(path, content):
            if path.name == name:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_bytes(path, content)

        monkeypatch.setattr(Path, "write_bytes", write_or_fail)

    train("--targets mass --output whole")
    for name in ("resume.pt", "model.safetensors"):
        fail_on(name)
        assert re.search(f"No space left.*{name}", train("--targets mass", status=2))
    fail_on(None)
    train("--targets mass")
    assert torch.equal(predictions(), predictions("whole"))


def test_init_takes_the_dialect_that_a_fairseq_file_does_not_show(train):
    weights = tiny_model(**SMALL).state_dict()
    torch.save({k: x for k, x in weights.items() if not k.startswith("classifier")}, "old.pt")
    assert "--dialect" in train("--targets mass --init old.pt", status=2)
    train("--targets mass --init old.pt --dialect fairseq-legacy")
    config = gf.Graphormer.from_pretrained("runs/example").config
    assert (config.dialect, config.featurization) == ("fairseq-legacy", "ogb-canonical")


def test_an_ensemble_shares_one_split_and_writes_every_row(train):
    smiles = [*SMILES[:30], "C1CC", *SMILES[30:]]
    write(id=range(61), smiles=smiles, y=[len(s) for s in smiles])
    train("--targets y --ensemble 2 --output both")
    train("--targets y --seed 1 --output second")
    train("--targets y --split-seed 1 --output other")
    both, second, other = (
        list(csv.DictReader(Path(name, "predictions.csv").read_text().splitlines()))
        for name in ("both", "second", "other")
    )
    splits = [[row["split"] for row in rows] for rows in (both, second, other)]
    assert splits[0] == splits[1] != splits[2]
    assert torch.equal(predictions("both/member_2"), predictions("second"))
    assert [row["id"] for row in both] == list(map(str, range(61)))
    bad = both.pop(30)
    assert (bad["split"], bad["y"]) == ("", "") and "invalid SMILES" in bad["error"]
    mean = (predictions("both/member_1") + predictions("second"))[:, 0] / 2
    assert [float(row["y"]) for row in both] == pytest.approx(mean, abs=1e-4)
    assert gf.Predictor("both")(SMILES)["y"] == pytest.approx(mean, abs=1e-4)

    y = {x: np.array([float(r["input_y"]) for r in both if r["split"] == x]) for x in SPLITS}
    errors = [abs(float(r["y"]) - float(r["input_y"])) for r in both if r["split"] == "test"]
    scores = json.loads(Path("both/scores.json").read_text())["y"]
    assert scores["MAE"] == pytest.approx(np.mean(errors), abs=1e-5)
    assert scores["baseline MAE"] == pytest.approx(abs(y["test"] - y["train"].mean()).mean())
    assert "Choose another" in train("--targets y --output both", status=2)


def test_a_given_split_is_also_scored_without_its_repeats(train):
    smiles = [*("C" * n for n in range(1, 13)), "C(C)C", "C(C)CCCCCCCCCC", "CO", "CCO", "CN"]
    write(smiles=smiles, y=range(17), split=["train"] * 10 + ["valid"] * 2 + ["test"] * 4 + [""])
    assert "2 test rows repeat" in train("--targets y --split-column split")
    scores = json.loads(Path("runs/example/scores.json").read_text())["y"]
    rows = list(csv.DictReader(Path("runs/example/predictions.csv").read_text().splitlines()))
    errors = [abs(float(row["y"]) - float(row["input_y"])) for row in rows[12:16]]
    assert scores["MAE"] == pytest.approx(np.mean(errors), abs=1e-4)
    assert scores["MAE without repeats"] == pytest.approx(np.mean(errors[2:]), abs=1e-4)
    assert (rows[-1]["split"], rows[-1]["warning"]) == ("", "training saw no N") and rows[-1]["y"]


def test_the_elements_that_training_saw_stay_with_the_model(train):
    train("--targets mass --output first")
    loaded = gf.Graphormer.from_pretrained("first")
    assert gf.Predictor(loaded)(["NO"])["warning"].tolist() == ["training saw no N"]
    loaded.save_pretrained("copy")
    write(smiles=[s.replace("O", "N") for s in SMILES], mass=MASSES.tolist())
    train("--targets mass --init copy --output second")
    assert gf.Predictor("second")(["NO", "S"])["warning"].tolist() == ["", "training saw no S"]


def test_from_python_with_labels_that_fp32_cannot_tell_apart():
    frame = pytest.importorskip("pandas").DataFrame({"mol": map(Chem.MolFromSmiles, SMILES)})
    frame["y"], frame["split"] = [1e12 + len(s) for s in SMILES], SPLITS
    frame.loc[0, "y"] = None
    options = {"split_column": "split", "config": SMALL, "batch_size": 12, "lr": 0.01}
    scores = gf.train(frame, targets="y", output="run", epochs=12, **options)["y"]
    assert scores["MAE"] < scores["baseline MAE"] / 2
    found = gf.Predictor("run")(["CC", "CCCCCCCCO", "CC[Se]Br"])
    assert found["y"][1] - found["y"][0] > 3
    assert found["warning"].tolist() == ["", "", "training saw no Se, Br"]
    written = float(predicted_rows("table.csv", "--model", "run")[1]["y"])
    assert written == pytest.approx(gf.Predictor("run")(SMILES[1:2])["y"][0], abs=1e-3)


@pytest.mark.parametrize("target, plot", [("mass", "parity.png"), ("alcohol", "roc.png")])
def test_the_defaults_stop_when_validation_stalls_and_draw_a_plot(
    monkeypatch, tmp_path, target, plot
):
    monkeypatch.undo()
    run = tmp_path / "run"
    gf.train(tmp_path / "table.csv", targets=[target], output=run, lr=0, bias_lr=0, config=SMALL)
    assert (
        len(json.loads((run / "history.json").read_text())) == {"mass": 17, "alcohol": 11}[target]
    )
    assert all((run / name).read_bytes().startswith(b"\x89PNG") for name in (plot, "curve.png"))


@pytest.mark.parametrize(
    "name, value",
    [("batching.MAX_PAIRS", 200), ("train.trainer.loader_workers", lambda device: 2)],
)
def test_smaller_batches_and_loader_workers_change_no_result(train, monkeypatch, name, value):
    flags = "--targets mass --preset slim --split-column split"
    train(f"{flags} --output plain")
    monkeypatch.setattr(f"graphormer_fast.molecules.{name}", value)
    train(flags)
    assert_close(predictions() - 1000, predictions("plain") - 1000)


def test_an_update_reads_no_value_back_from_the_device(train, monkeypatch):
    from graphormer_fast.molecules.train.trainer import Trainer

    update, seen = Trainer.update, []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            # The CPU's kernels do read their inputs, but a GPU does not run those.
            if "molecules" in Path(sys._getframe(1).f_code.co_filename).parts[-3:]:
                seen.append(function.__name__)
            return function(*arguments, **options or {})

    def watched(*arguments):
        with Watcher():
            return update(*arguments)

    monkeypatch.setattr(Trainer, "update", watched)
    train("--targets mass --flag-steps 2")
    assert "sign" in seen
    assert not {"item", "tolist", "cpu", "__bool__", "__float__", "__int__"} & set(seen)


def test_bf16_trains_to_nearly_the_same_model(train):
    train("--targets mass --preset slim --output plain")
    train("--targets mass --preset slim --precision bf16")
    assert 0 < (predictions() - predictions("plain")).abs().max() < MASSES.std() / 10


def test_the_first_format_resumes(train, tmp_path):
    """It was killed in the second of two epochs, and took -1 and 1 for amounts."""
    saved = ROOT / "tests" / "saved" / "run_1"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/resume.pt").write_bytes(gzip.decompress((saved / "resume.pt.gz").read_bytes()))
    expected = json.loads((saved / "expected.json").read_text())
    out = train(
        f"--targets sign --epochs 2 --lr 0.05 --seed 1 --output run --config {expected['config']}"
    )
    assert re.findall(r"epoch (\d): loss", out) == ["2"]
    assert predictions("run")[:4, 0].tolist() == pytest.approx(expected["outputs"], abs=1e-4)


def losses_of(folder):
    return [entry["loss"] for entry in json.loads(Path(folder, "history.json").read_text())]


def test_a_run_of_455d3b2_resumes():
    saved = ROOT / "tests" / "saved" / "455d3b2"
    Path("run").mkdir()
    shutil.copy(saved / "resume.pt", "run")
    shutil.copy(saved / "data.csv", ".")
    expected = json.loads((saved / "expected.json").read_text())
    assert main(["train", *expected["train_arguments"]]) == 0
    assert losses_of("run") == pytest.approx(expected["losses"], abs=1e-5)


@pytest.mark.parametrize("name, epochs", [("killed", "345"), ("finished", ""), ("unscored", "")])
def test_a_run_of_6f32575_resumes(capsys, name, epochs):
    """Its data has repeats, atom maps, "-" and two spellings of a class, all read as they were."""
    saved = ROOT / "tests" / "saved" / "6f32575" / "run"
    with tarfile.open(saved / "runs.tar.gz") as archive:
        archive.extractall(filter="data")
    shutil.copy(saved / "data.csv", ".")
    if name == "unscored":
        Path(name := "finished", "scores.json").unlink()
    expected = json.loads((saved / "expected.json").read_text())[name]
    command = ["train", "data.csv", "--output", name, *expected["flags"].split()]
    assert main([*command, "--clip", "1"]) == 2
    assert main(command) == 0
    assert re.findall(r"epoch (\d): loss", capsys.readouterr().out) == list(epochs)
    assert losses_of(name) == pytest.approx(expected["losses"], abs=1e-4)
    model = gf.Graphormer.from_pretrained(name)
    smiles = [line.split(",")[0] for line in Path("data.csv").read_text().splitlines()[1:4]]
    outputs = model(gf.collate([gf.from_smiles(s, True) for s in smiles], model.config))
    assert outputs.detach().numpy() == pytest.approx(np.array(expected["outputs"]), abs=1e-3)
    Path("data.csv").write_text(Path("data.csv").read_text().replace("\nN", "\nCN"))
    assert main(command) == 2


def test_the_manuals_example():
    found = run_snippets("docs/command-line.md", "From Python")
    assert found["columns"]["warning"].tolist() == ["", "training saw no Br"]


def test_soap_solves_what_adam_finds_ill_conditioned():
    """The curvature spans four orders of magnitude, along no axis."""
    mixing = torch.linalg.qr(torch.randn(12, 12)).Q * torch.logspace(0, -2, 12)
    goal, errors = torch.randn(7, 12), []
    for soap in (True, False):
        weight = torch.zeros(7, 12, requires_grad=True)
        ours, adam = Soap([weight], 0), torch.optim.Adam([weight])
        for rate in np.linspace(0.1, 0, 300):
            weight.grad = (weight.detach() - goal) @ mixing @ mixing.T
            adam.param_groups[0]["lr"] = rate
            ours.step(rate) if soap else adam.step()
        errors.append((weight - goal).norm())
    assert errors[0] < errors[1] / 10
