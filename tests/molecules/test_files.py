import bz2
import csv
import gzip
import io
import lzma
import random
import tracemalloc

import pytest

from graphormer_fast.molecules.io import sdf, table
from graphormer_fast.molecules.io.files import MoleculeFile
from graphormer_fast.molecules.io.text import LINE_LIMIT

Chem = pytest.importorskip("rdkit.Chem")

ALANINE = "C[C@H](N)C(=O)O |&1:1|"
TWO = [["CCO", "a"], ["CCN", "b"]]
PLAIN = b"smiles,name\nCCO,a\nCCN,b\n"


@pytest.fixture
def read(tmp_path):
    def opened(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return MoleculeFile(tmp_path / name, **options)

    return opened


def cells(file):
    rows = list(file)
    assert all(row.graph() for row in rows)
    return [row.cells for row in rows]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv.bz2", bz2.compress(PLAIN)),
        ("a.smi.XZ", lzma.compress(b"CCO a\nCCN b")),
        ("packed.csv", gzip.compress(PLAIN)),
        ("unpacked.csv.gz", PLAIN),
        ("members.csv.gz", gzip.compress(PLAIN[:15]) + gzip.compress(PLAIN[15:])),
        *((f"{x}.csv", PLAIN.decode().encode(x)) for x in ("utf-16-be", "utf-16-le", "utf-32")),
        ("commas.smi", "CCO,a\nCCN, b\n"),
        ("semicolons.smi", '"CCO";"a"\n;\nCCN;b\n'),
        ("bars.smi", "CCO|a\nCCN|b\n"),
        ("comment.smi", "# smiles name\nCCO a\nCCN\tb\n"),
        ("titled.smi", "Screening set\n\nSMILES Name\nCCO a\n# later\nCCN b\n"),
        ("two_words.smi", "SMILES string\tname\nCCO\ta\nCCN\tb\n"),
        ("one_heading.smi", "\nSMILES\nCCO a\nCCN b\n"),
        ("header.cxsmiles", "smiles\tid\nCCO\ta\nCCN\tb\n"),
        ("spaced.csv", 'smiles , name\n"CCO" , "a" \n"CCN" , "b"\n'),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_the_same_two_rows(read, name, content):
    assert cells(read(name, content)) == TWO


@pytest.mark.parametrize(
    "name, content, column, expected",
    [
        ("a.csv", "CCO,1\nCCN,2\n", "1", [["CCO", "1"], ["CCN", "2"]]),
        ("a.csv", "1,CCO\n2,CCN\n3,C\n", "2", [["1", "CCO"], ["2", "CCN"], ["3", "C"]]),
        ("a.csv", "0,1\na,CCO\n", "1", [["a", "CCO"]]),  # the header that pandas makes up
        ("a.tsv", f"{ALANINE}\t1,2-x\n", "1", [[ALANINE, "1,2-x"]]),
        ("a.smi", "a CCO\nb CCN\n", "2", [["a", "CCO"], ["b", "CCN"]]),
        ("a.smi", "CCO smiles_1\nCCN\n", None, [["CCO", "smiles_1"], ["CCN", ""]]),
        ("a.smi", "CCO\tSMILES\nCCN\tb\n", None, [["CCO", "SMILES"], ["CCN", "b"]]),
        ("a.csv", "can_smiles,kind\nCCO,smiles\nCCN,b\n", None, [["CCO", "smiles"], ["CCN", "b"]]),
        ("a.cxsmiles", f"{ALANINE}\tZ1\n", None, [[ALANINE, "Z1"]]),
        ("a.smi", f"SMILES Name\n{ALANINE} rac  alanine\n", None, [[ALANINE, "rac  alanine"]]),
        ("a.smi", 'id smiles name\n1 CCO "a b"\n', None, [["1", "CCO", "a b"]]),
        ("a.tsv", 'smiles\tn\nCCO\t"a\nCCN\t2" b\n', None, [["CCO", '"a'], ["CCN", '2" b']]),
        ("a.tsv", 'smiles\tn\nCCO\t"a\nCCN\t2"\n', None, [["CCO", '"a'], ["CCN", '2"']]),
        ("a.tsv", 'smiles\tn\nCCO\t"a\nCCN\tb\n', None, [["CCO", '"a'], ["CCN", "b"]]),
        ("a.tsv", 'smiles\tn\nCCO\t"a" b\n', None, [["CCO", '"a" b']]),
    ],
)
def test_no_row_is_taken_for_a_header_or_for_part_of_another(read, name, content, column, expected):
    assert cells(read(name, content, smiles_column=column)) == expected


def test_a_name_with_spaces_among_several_columns_is_not_guessed(read):
    (row,) = read("a.smi", "SMILES Name MW\nCCO ethyl alcohol 46\n")
    assert "more cells" in row.problem


def test_a_quoted_empty_cell_is_a_row(read):
    rows = read("a.csv", 'smiles\nCCO\n""\n\n \nCCN\n')
    assert [(row.line, row.molecule) for row in rows] == [(2, "CCO"), (3, ""), (6, "CCN")]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_reads_back(read, delimiter):
    draw = random.Random(0)
    rows = [
        ["CCO", *("".join(draw.choices('x"",;\t| \n', k=5)).strip() for _ in range(2))]
        for _ in range(300)
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["smiles", "a", "b"], *rows])
    assert [row.cells for row in read("a.txt", text.getvalue())] == rows


def test_sdf_properties(read):
    block = Chem.MolToMolBlock(Chem.MolFromSmiles("CCO"))
    data = (
        ">  <A->B>  (1)\n1\n\n> <A->C>\ntwo\nlines\n\n> <title>\nown\n\n> <_x>\n\n> <IC50 <1>\n>9\n"
    )
    file = read("a.sdf", f"\n\nfirst{block}{data}\n$$$$\nbroken\n\n\n?\nM  END\n> <_x>\n3\n$$$$")
    assert file.columns == ["title", "A->B", "A->C", "title_2", "_x", "IC50 <1"]
    first, broken = file
    assert first.cells == ["first", "1", "two\nlines", "own", "", ">9"]
    assert first.graph()["num_nodes"] == 3
    assert broken.cells == ["broken", "", "", "", "3", ""]


@pytest.mark.parametrize(
    "content, said",
    [
        (PLAIN + b"CCO,x\n" * 5000 + b"CCO,\xe9\n", "line 5004: this is not utf-8"),
        (gzip.compress(PLAIN)[:-9], "truncated"),
        (bz2.compress(PLAIN)[:-9], "truncated"),
        (b"CCO,smiles_1\nCCN,smiles_2\n", "--smiles-column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(read, content, said):
    with pytest.raises(ValueError, match=said):
        list(read("a.csv", content))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.smi.gz", "a.sdf.gz"])
def test_an_endless_line_is_refused_unread(read, name):
    content = gzip.compress(b"smiles\n") + gzip.compress(b"C" * LINE_LIMIT) * 200
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 2: it is longer than the limit"):
            list(read(name, content))
        assert tracemalloc.get_traced_memory()[1] < 10 * LINE_LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("module, name", [(table, "a.csv"), (sdf, "a.sdf")])
def test_an_endless_record_is_refused(read, monkeypatch, module, name):
    monkeypatch.setattr(module, "RECORD_LIMIT", 1000)
    with pytest.raises(ValueError, match="limit of 1,000"):
        list(read(name, 'smiles\n"' + 'C\n","' * 1000))
