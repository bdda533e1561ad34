"""Labels, splits and the graphs' storage."""

import math
import random
import tracemalloc

import numpy as np
import pytest

from graphormer_fast.molecules.io.files import MoleculeFile
from graphormer_fast.molecules.train.labels import read_number
from graphormer_fast.molecules.train.options import TrainOptions

Chem = pytest.importorskip("rdkit.Chem")
pytest.importorskip("sklearn")

from graphormer_fast.molecules.train.dataset import GraphStore, load_dataset  # noqa: E402

CHAINS = ["C" * (1 + i) for i in range(24)]


def load(smiles, y, **options):
    table = MoleculeFile({"smiles": smiles, "y": y})
    return load_dataset(table, TrainOptions(targets=["y"], **options))


def load_labels(cells, **options):
    """The task, and the labels of `cells`."""
    data = load(CHAINS, (cells * 24)[:24], **options)
    return data.task, data.labels[: len(cells), 0].tolist()


def homes(data):
    """For each label, the splits that have it."""
    found = {}
    for name, rows in data.splits.items():
        for label in data.labels[rows, 0]:
            found.setdefault(int(label), set()).add(name)
    return found


def spellings(smiles):
    mol = Chem.MolFromSmiles(smiles)
    mapped = Chem.AddHs(mol)
    for atom, number in zip(mapped.GetAtoms(), random.sample(range(1, 200), 199), strict=False):
        atom.SetAtomMapNum(number)
    written = [Chem.MolToSmiles(mapped), Chem.MolToSmiles(mol, kekuleSmiles=True)]
    return written + list(Chem.MolToRandomSmilesVect(mol, 2, randomSeed=1))


def test_labels_as_laboratories_write_them():
    numbers = {"\u22121.5": -1.5, "\u20132": -2, "1E\u22123": 1e-3, "+.5": 0.5, "TRUE": 1, "no": 0}
    assert {cell: read_number(cell, ".") for cell in numbers} == numbers
    assert read_number("-1,5", ",") == read_number("\uff0d\uff11\uff0e\uff15", ".") == -1.5
    for cell in ("", "#N/A", "ND", "n.d.", "NA", "n/a", "-", "#DIV/0!", "NaN", "not tested"):
        assert math.isnan(read_number(cell, "."))
    causes = {">10": "censored", "\u2264 1": "censored", "1,5": "--decimal ,", "1e40": "too large"}
    for cell, cause in (causes | {"5 uM": "units", "1_0": "plain", "10\u00b3": "plain"}).items():
        with pytest.raises(ValueError, match=cause):
            read_number(cell, ".")


@pytest.mark.parametrize(
    "cells, classes, labels",
    [
        (["-", "+", "++", "\u2212", "NA"], ["+", "++", "-"], [2, 0, 1, 2, math.nan]),
        (["--", "-", "+/-"], ["+/-", "-", "--"], [2, 1, 0]),
        (["-", "1+", "2+"], ["-", "1+", "2+"], [0, 1, 2]),
        (
            ["Low", "very  high", "LOW", "Very high", "-"],
            ["Low", "very  high"],
            [0, 1, 0, 1, math.nan],
        ),
        (["2", "2.0", "10"], ["2", "10"], [0, 0, 1]),
    ],
)
def test_classes(cells, classes, labels):
    task, found = load_labels(cells, task="multiclass")
    assert task.classes == classes and found == pytest.approx(labels, nan_ok=True)


@pytest.mark.parametrize(
    "yes, no",
    [("Active", "inactive"), ("toxic", "non-toxic"), ("+", "-"), ("BBB+", "BBB-"), ("Y", "N")],
)
def test_two_words_are_binary(yes, no):
    task, labels = load_labels([no, yes, yes.upper(), ""])
    assert task.name == "binary" and labels == pytest.approx([0, 1, 1, math.nan], nan_ok=True)


def test_no_is_a_zero_only_in_a_binary_column():
    assert load_labels(["1", "no", "0"])[1] == [1, 0, 0]
    with pytest.raises(ValueError, match="line 2, column 'y': 'no' stands among amounts"):
        load_labels(["1.5", "no", "2"])


def test_of_two_unknown_words_neither_is_guessed_to_be_positive():
    assert load_labels(["agonist", "blocker"], task="binary")[0].classes == ["agonist", "blocker"]


def test_a_decimal_comma_is_taken_only_where_it_cannot_group_thousands(tmp_path):
    assert load_labels(["1,234", "0,5", "2"])[1] == [1.234, 0.5, 2]
    for cells in (["1,234", "2"], ["1.234", "0,5"]):
        with pytest.raises(ValueError, match=r"line 1.*--decimal"):
            load_labels(cells)
    (tmp_path / "a.csv").write_text("smiles;y\n" + "".join(f"{s};1,234\n" for s in CHAINS))
    data = load_dataset(MoleculeFile(tmp_path / "a.csv"), TrainOptions(targets=["y"]))
    assert data.labels[0, 0] == 1.234


@pytest.mark.parametrize("split", ["random", "scaffold"])
def test_no_molecule_is_in_two_splits(split):
    random.seed(0)
    groups = [spellings(f"C1C{'C' * i}C1c1ccccc1{'*' * (i % 2)}") for i in range(20)]
    groups += [["Oc1ccccn1", "O=c1cccc[nH]1"], ["C[S+]([O-])C", "CS(C)=O"]]
    groups += [["C[C@H](N)O", "C[C@@H](N)O", "[2H]C(C)(N)O"]]
    rows = [(smiles, i) for i, group in enumerate(groups) for smiles in group]
    for seed in range(3):
        found = homes(load(*zip(*rows, strict=True), split=split, split_seed=seed))
        assert all(len(names) == 1 for names in found.values())
        assert set.union(*found.values()) == {"train", "valid", "test"}


def test_no_scaffold_is_in_two_splits_however_it_is_written():
    random.seed(0)
    rings = [i for i, size in enumerate([30, 10, 4, 3, 2, 1]) for _ in range(size)]
    sides = ["C" * (n % 7) + ["", "[13CH2]", "O", "[C@H](F)"][n % 4] for n in range(50)]
    smiles = [f"N{side}C1{'C' * i}CC1" for side, i in zip(sides, rings, strict=True)]
    data = load([spellings(s)[n % 3] for n, s in enumerate(smiles)], rings, split="scaffold")
    expected = ["train", "train", "valid", "test", "test", "valid"]
    assert homes(data) == {ring: {name} for ring, name in enumerate(expected)}


def test_a_given_split_is_kept_and_its_repeats_are_counted():
    columns = {"smiles": ["CCO", "CC", "OCC"], "y": [2, 3, 4], "s": ["train", "valid", "test"]}
    data = load_dataset(MoleculeFile(columns), TrainOptions(targets=["y"], split_column="s"))
    assert homes(data) == {2: {"train"}, 3: {"valid"}, 4: {"test"}}
    assert "puts 1 molecules into valid or test that are also in train" in data.notes[0]


def test_the_store_returns_its_graphs_from_little_memory(molecules):
    tracemalloc.start()
    try:
        store = GraphStore()
        for graph in molecules:
            store.append(graph)
        assert tracemalloc.get_traced_memory()[0] < 600 * len(molecules)
    finally:
        tracemalloc.stop()
    for i, graph in enumerate(molecules):
        np.testing.assert_equal(store[i], graph)
