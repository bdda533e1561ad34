import csv
import datetime
import gzip
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.cli import main
from helpers import tiny_model

Chem = pytest.importorskip("rdkit.Chem")

SMILES = ["CCO", "[Na+].[Cl-]", "c1ccccc1N", "C"]
NAMES = ["ethanol", "salt", "an\u00efline", "methane"]
CLEAN = "name,smiles\n" + "".join(f"{n},{s}\n" for n, s in zip(NAMES, SMILES, strict=True))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(num_classes=1, target_mean=[100], target_std=[10]).save_pretrained(folder)
    return folder


@pytest.fixture
def predict(tmp_path, model):
    def run(content, name="in.csv", *flags, status=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        output = tmp_path / "out.csv"
        models = [] if "--model" in flags else ["--model", model]
        arguments = ["predict", tmp_path / name, *models, "--output", output, *flags]
        assert main(list(map(str, arguments))) == status
        if output.exists():
            with output.open(encoding="utf-8", newline="") as file:
                return list(csv.DictReader(file))

    return run


def assert_predicts(rows, smiles, model):
    loaded = gf.Graphormer.from_pretrained(model)
    expected = loaded(gf.collate(map(gf.from_smiles, smiles), loaded.config))[:, 0]
    torch.testing.assert_close(torch.tensor([float(row["prediction"]) for row in rows]), expected)


@pytest.mark.parametrize(
    "name, content",
    [
        ("clean.csv", CLEAN),
        ("bom.csv", CLEAN.encode("utf-8-sig")),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("utf16.txt", CLEAN.replace(",", "\t").encode("utf-16")),
        ("semicolons.csv", CLEAN.replace(",", ";")),
        ("title.csv", "My SMILES, for Tuesday\n\n" + CLEAN),
        ("blanks.csv", CLEAN.replace("\n", "\n\n,\n")),
        ("case.csv", CLEAN.replace("smiles", "SMILES")),
        ("spaces.csv", CLEAN.replace(",", " ,  ").replace("\n", " \n")),
        ("packed.tsv.gz", gzip.compress(CLEAN.replace(",", "\t").encode())),
        ("list.smi", "".join(f"{s} {n}\n" for n, s in zip(NAMES, SMILES, strict=True))),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and "\n" not in value and len(value) < 20 else ""
    ),
)
def test_files_as_people_save_them(predict, model, name, content):
    rows = predict(content, name)
    assert [row["name"] for row in rows] == NAMES
    assert_predicts(rows, SMILES, model)


def test_sdf(predict, model):
    records = [f"{Chem.MolToMolBlock(Chem.MolFromSmiles(s))}> <id>\n{s}\n\n$$$$\n" for s in SMILES]
    records.insert(1, "broken\n\n\nnot a table\nM  END\n$$$$\n")
    rows = predict(gzip.compress("".join(records).encode()), "in.sdf.gz")
    assert "invalid SDF record" in rows.pop(1)["error"]
    assert [row["id"] for row in rows] == SMILES
    assert_predicts(rows, SMILES, model)


@pytest.fixture
def small_chunks(monkeypatch, set_threads):
    monkeypatch.setattr("graphormer_fast.molecules.predict.chunks.CHUNK_SIZE", 32)
    monkeypatch.setattr("graphormer_fast.molecules.predict.screening.SMALL_INPUT", 0)


@pytest.mark.parametrize("threads", [1, 3])
def test_bad_rows_keep_their_place(predict, model, tmp_path, capsys, small_chunks, threads):
    smiles = ["C" * (1 + i) for i in range(23)]
    bad = {2: "C1CC", 3: "", 9: "C(C)(C)(C)(C)C", 22: "CC O"}
    lines = [f"{i},{bad.get(i, s)}\n" for i, s in enumerate(smiles)]
    flags = ["--batch-size", 2, "--threads", threads, "--embeddings", tmp_path / "states.npy"]
    rows = predict("id,smiles\n" + "".join(lines), "in.csv", *flags)
    assert [int(row["id"]) for row in rows] == list(range(23))
    assert [i for i, row in enumerate(rows) if row["error"]] == list(bad)
    assert "valence" in rows[9]["error"] and not rows[9]["prediction"]
    assert "23 rows, 19 predicted, 4 failed" in capsys.readouterr().out
    good = [i for i in range(23) if i not in bad]
    assert_predicts([rows[i] for i in good], [smiles[i] for i in good], model)

    states, loaded = np.load(tmp_path / "states.npy"), gf.Graphormer.from_pretrained(model)
    batch = gf.collate([gf.from_smiles(smiles[i]) for i in good], loaded.config)
    torch.testing.assert_close(torch.tensor(states[good]), loaded.encode(batch)[batch.vnode_tokens])
    assert np.isnan(states[list(bad)]).all()


def test_a_molecule_that_does_not_fit_the_model_fails_alone(predict, tmp_path):
    tiny_model(node_limit=3, problem_type="multi_label_classification").save_pretrained(
        tmp_path / "m"
    )
    rows = predict(CLEAN, "in.csv", "--model", tmp_path / "m")
    assert ["node_limit" in row["error"] for row in rows] == [False, False, True, False]
    assert all(0 < float(rows[0][f"prediction_{i}"]) < 1 for i in range(3))


def test_formulas_stay_text_and_no_column_is_lost(predict):
    (row,) = predict("=a,b,c,d,error,smiles\n=1+1,@SUM(1),-1.5e3,-2+3,mine,C\n")
    assert list(row.values())[:5] == ["'=1+1", "'@SUM(1)", "-1.5e3", "'-2+3", "mine"]
    assert list(row) == ["'=a", "b", "c", "d", "input_error", "smiles", "prediction", "error"]


@pytest.mark.parametrize(
    "content, flag, value",
    [
        ("smiles_a,smiles_b\nCCO,C\n", "--smiles-column", "smiles_a"),
        ("id,thing\n1,CCO\n", "--smiles-column", "thing"),
        ("C,CCO\n", "--smiles-column", "2"),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(
    predict, model, capsys, content, flag, value
):
    assert predict(content, status=2) is None
    assert flag in capsys.readouterr().err
    assert_predicts(predict(content, "in.csv", flag, value), ["CCO"], model)


def test_a_failure_halfway_leaves_the_old_output(predict, capsys):
    old = predict(CLEAN)
    damaged = gzip.compress((CLEAN + f"{'x' * 1000},CC\n" * 300).encode())[:-9]
    assert predict(damaged, status=2) == old
    assert "truncated" in capsys.readouterr().err


def test_the_input_is_never_overwritten(predict, tmp_path):
    predict(CLEAN, "out.csv", status=2)
    assert (tmp_path / "out.csv").read_text(encoding="utf-8") == CLEAN


def test_signs_alone_are_no_formula(predict):
    cells = ["=", "++", "+/-", "-", "-5%", "=-A1"]
    rows = predict("smiles,x\n" + "".join(f"C,{cell}\n" for cell in cells))
    assert [row["x"] for row in rows] == [*cells[:-1], "'=-A1"]


@pytest.mark.parametrize("canonical", [False, True])
def test_an_atropisomer_is_read_without_its_wedge(predict, tmp_path, capsys, canonical):
    plain = "Cc1cccc(O)c1-c1c(C)cccc1Cl"
    wedged = Chem.MolFromSmiles(f"{plain} |wU:7.6|")
    assert any("ATROP" in str(bond.GetStereo()) for bond in wedged.GetBonds())
    tiny_model(num_classes=1, canonical=canonical).save_pretrained(tmp_path / "m")
    blocks = map(Chem.MolToMolBlock, (wedged, Chem.MolFromSmiles(plain)))
    a, b = predict("$$$$\n".join(blocks), "in.sdf", "--model", tmp_path / "m")
    assert float(a["prediction"]) == pytest.approx(float(b["prediction"]), abs=1e-6)
    assert capsys.readouterr().err.count("warning: line 1: OGB's features have no atrop") == 1


def test_only_a_canonical_model_ignores_the_spelling(predict, tmp_path):
    for canonical in (False, True):
        tiny_model(num_classes=1, canonical=canonical).save_pretrained(tmp_path / "m")
        a, b = predict("smiles\nN[C@@H](C)O\nC[C@H](N)O\n", "in.csv", "--model", tmp_path / "m")
        assert (abs(float(a["prediction"]) - float(b["prediction"])) < 1e-6) == canonical


def test_an_ensemble_of_classifiers(predict, model, tmp_path, capsys):
    options = {"num_classes": 2, "problem_type": "multi_label_classification"}
    members = [
        tiny_model(**options, target_names=["=a", "error"]),
        tiny_model(**options, canonical=True, dialect="hf"),
    ]
    flags, chances = ["--embeddings", tmp_path / "states.npy"], []
    for i, member in enumerate(members):
        member.eval().save_pretrained(tmp_path / str(i))
        flags += ["--model", tmp_path / str(i)]
        graph = gf.from_smiles("OCC", member.config.canonical)
        chances.append(member(gf.collate([graph], member.config))[0].sigmoid().detach())
    (row,) = predict("smiles\nOCC\n", "in.csv", *flags)
    assert list(row) == ["smiles", "'=a", "predicted_error", "'=a_std", "error_std", "error"]
    a, b = chances
    expected = torch.cat([(a + b) / 2, (a - b).abs() / 2]).tolist()
    assert list(map(float, list(row.values())[1:5])) == pytest.approx(expected, abs=1e-5)
    assert np.load(tmp_path / "states.npy").shape == (1, 2 * members[0].config.embedding_dim)

    predict(CLEAN, "in.csv", *flags, "--model", model, status=2)
    assert "cannot be averaged: num_classes is 2" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_lower_precision_also_in_workers(predict, model, small_chunks, precision):
    rows = predict(CLEAN, "in.csv", "--precision", precision, "--threads", 2, "--batch-size", 2)
    loaded = gf.Graphormer.from_pretrained(model)
    batch = gf.collate(map(gf.from_smiles, SMILES), loaded.config)
    found = torch.tensor([[float(row["prediction"])] for row in rows])
    # The target's scale is applied in fp64, and so rounds differently.
    torch.testing.assert_close(found, gf.freeze(loaded, precision)(batch), rtol=2**-22, atol=0)
    # How far apart they are depends on the format that this processor uses.
    assert not torch.equal(found, gf.freeze(loaded, "fp32")(batch))
    assert (found - loaded(batch)).abs().max() < 1


def test_a_checkpoint_in_fp64(predict, model, tmp_path):
    gf.Graphormer.from_pretrained(model).double().save_pretrained(tmp_path / "m")
    assert_predicts(predict(CLEAN, "in.csv", "--model", tmp_path / "m"), SMILES, model)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_nan_output_is_a_failure(predict, tmp_path, capsys, precision):
    broken = tiny_model(num_classes=1)
    sodium = gf.collate([gf.from_smiles("[Na+]")], broken.config).node_rows[0, 0]
    broken.encoder.graph_encoder.graph_node_feature.atom_encoder.weight.data[sodium] = np.nan
    broken.save_pretrained(tmp_path / "m")
    rows = predict(CLEAN, "in.csv", "--model", tmp_path / "m", "--precision", precision)
    assert [("NaN" in row["error"], not row["prediction"]) for row in rows] == [
        (failed, failed) for failed in (False, True, False, False)
    ]
    assert "3 predicted, 1 failed" in capsys.readouterr().out


def test_the_models_files_are_never_overwritten(predict, tmp_path, capsys):
    run = tmp_path / "run"
    tiny_model().save_pretrained(run / "model")
    (run / "resume.pt").touch()
    (tmp_path / "link.npy").symlink_to(run / "model/model.safetensors")
    for source, target in [
        (run, run / "model/model.safetensors"),
        (run, run / "resume.pt"),
        (run / "model", tmp_path / "link.npy"),
        (run / "model/model.safetensors", run / "model/config.json"),
    ]:
        predict(CLEAN, "in.csv", "--model", source, "--embeddings", target, status=2)
        assert "would overwrite a file of the model" in capsys.readouterr().err
    assert predict(CLEAN, "in.csv", "--model", run, "--embeddings", run / "states.npy")


def test_the_table_and_the_embeddings_are_replaced_together(predict, tmp_path, monkeypatch):
    flags = ["--embeddings", tmp_path / "states.npy"]
    old, replace = predict(CLEAN, "in.csv", *flags), Path.replace
    for failing in ("out.csv", "states.npy"):

        def refuse(self, target, failing=failing):
            if self.name == failing:
                raise PermissionError(failing)
            return replace(self, target)

        monkeypatch.setattr(Path, "replace", refuse)
        assert predict("smiles\nC\n", "in.csv", *flags, status=2) == old
        assert len(np.load(tmp_path / "states.npy")) == len(old)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_no_delimiter_uncovers_a_formula(model, tmp_path, name):
    notes = ["a;=1+1;", "a,=1+1,", "a\t@SUM(1)", "a\n-1+cmd|x", 'a;"=1+1"', "a;+A1"]
    plain = ["pH 7; -20 C", "1;-2.5;3", "C |(0,-1.5,;-1.2,-0.5,)|", "a=b"]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["smiles", "note"], *(["C", x] for x in notes + plain)])
    output = tmp_path / name
    assert main(["predict", f"{tmp_path}/in.csv", f"--model={model}", f"--output={output}"]) == 0
    own = "," if name == "out.csv" else "\t"
    for delimiter in ",;\t":
        with output.open(newline="") as file:
            rows = list(csv.reader(file, delimiter=delimiter))
        assert not any(re.match(r"=1|@SUM|-1\+|\+A", cell) for row in rows for cell in row)
        if delimiter == own:
            assert [row[1].replace("'", "") for row in rows[1:7]] == notes
            assert [row[1] for row in rows[7:9]] == plain[:2]
            assert own == "\t" or [row[1] for row in rows[9:]] == plain[2:]


def test_parquet_in_and_out_keeps_types_and_text(model, tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"id": [2**60 + 1, None], "structure": ["CCO", "C1CC"], "note": ["=1+1", None]}
    columns |= {"x": pa.array([0.1, None], pa.float32()), "ok": [True, False]}
    given = pa.table(columns | {"day": [datetime.datetime(2024, 2, 1, 3), None]})
    parquet.write_table(given, source := tmp_path / "in.parquet")
    output = tmp_path / "out.parquet"
    assert main(["predict", str(source), f"--model={model}", f"--output={output}"]) == 0
    found = parquet.read_table(output)
    assert found.select(given.column_names).equals(given)
    good, bad = found.to_pylist()
    assert_predicts([good], ["CCO"], model)
    assert bad["prediction"] is None and "invalid SMILES" in bad["error"]


def test_a_carriage_return_in_a_cell_does_not_split_its_row(predict, tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table({"note": ["a\rb"], "smiles": ["CCO"]}), tmp_path / "made")
    (row,) = predict((tmp_path / "made").read_bytes(), "in.parquet")
    assert (row["note"], row["smiles"]) == ("a\rb", "CCO")


def test_a_checkpoint_for_other_features_is_refused(predict, tmp_path, capsys):
    tiny_model(feature_set="pyg:zinc").save_pretrained(tmp_path / "m")
    assert predict(CLEAN, "in.csv", "--model", tmp_path / "m", status=2) is None
    assert "'pyg:zinc' features" in capsys.readouterr().err


def test_batches_are_cut_by_pairs(model, monkeypatch):
    smiles = ["C" * 30, "CCO", "C" * 29, "C" * 50, "CC", "CCN"]
    predictor = gf.Predictor(model)
    whole = predictor(smiles)["prediction"]
    monkeypatch.setattr("graphormer_fast.molecules.batching.MAX_PAIRS", 1000)
    prepared = predictor.prepare([Chem.MolFromSmiles(s) for s in smiles])
    assert [chosen for chosen, _ in prepared.batches] == [[0, 1], [2], [3], [4, 5]]
    assert predictor(smiles)["prediction"] == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("canonical", [False, True])
def test_a_predictor_takes_smiles_and_molecules_and_pickles(canonical):
    model = tiny_model(num_classes=1, feature_set="ogb", canonical=canonical).eval()
    predictor = gf.Predictor(model)
    expected = model(gf.collate([gf.from_smiles("OCC", canonical)], model.config)).item()
    mol = Chem.MolFromSmiles("OCC")
    molecules = ["OCC", mol, Chem.AddHs(mol), "CC1=[Al]C=CC=C1", None, float("nan"), "C1CC"]
    predictor(["C"])
    found = pickle.loads(pickle.dumps(predictor))(iter(molecules))
    assert list(found) == ["prediction", "error"]
    assert found["prediction"][:3] == pytest.approx([expected] * 3, abs=1e-5)
    assert np.isnan(found["prediction"]).tolist() == [False] * 4 + [True] * 3
    assert list(map(bool, found["error"])) == [False] * 4 + [True] * 3
    assert predictor([])["prediction"].shape == (0,)
    for wrong in ("CCO", {"smiles": ["CCO"]}):
        with pytest.raises(TypeError, match="list of molecules"):
            predictor(wrong)
