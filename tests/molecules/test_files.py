import bz2
import csv
import datetime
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
        ("bare.txt", "CCO a\nCCN b\n"),
        ("bare.csv", "CCO,a\nCCN,b\n"),
        ("commented.csv", "# exported on Monday, by me\n\nCCO;a\nCCN;b\n"),
        ("commented.txt", "# SMILES list\nCCO\ta\nCCN\tb\n"),
        ("titled.csv", "My compounds\nCCO,a\nCCN,b\n"),
        ("structure.csv", "Structure,id\nCCO,a\nCCN,b\n"),
        ("spaces.txt", "smiles name\nCCO a\nCCN b\n"),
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
        ("a.csv", 'n,smiles\n"a\nb",CCO\n', None, [["a\nb", "CCO"]]),
        ("a.smi", "1 CCO\n2 CCN\n", None, [["1", "CCO"], ["2", "CCN"]]),
        ("a.smi", "my one\tCCO\nb\tCCN\n", None, [["my one", "CCO"], ["b", "CCN"]]),
        ("a.txt", "My list\nCCO\nCCN\n", None, [["CCO"], ["CCN"]]),
        ("a.txt", f"{ALANINE}\nCCN\n", None, [[ALANINE], ["CCN"]]),
        ("a.csv", "CCO,smiles_1\nCCN,smiles_2\n", None, [["CCO", "smiles_1"], ["CCN", "smiles_2"]]),
        ("a.tsv", '"smiles"\t"y"\n"1"\t"CCO"\t0.5\n', None, [["1", "CCO", "0.5"]]),
        ("a.txt", '"y" "smiles"\n"1" 0.5 "CCO"\n', None, [["1", "0.5", "CCO"]]),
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


def record(smiles, title="", fields=""):
    return title + Chem.MolToMolBlock(Chem.MolFromSmiles(smiles)) + fields


def sdf_rows(file):
    width = len(file.columns)
    return [(Chem.MolToSmiles(row.mol()), *row.cells[:width]) for row in file]


@pytest.mark.parametrize("titles", [("a", "b", "c"), ("", "", "")])
@pytest.mark.parametrize("field", ["", "> <y>\n{}\n\n", "> <y>\n{}\n"])
def test_records_without_separators(read, titles, field):
    molecules = list(zip(["CCO", "CCN", "C"], titles, "123", strict=True))
    file = read("a.sdf", "".join(record(s, title, field.format(y)) for s, title, y in molecules))
    assert sdf_rows(file) == [row if field else row[:2] for row in molecules]


def test_a_bound_is_a_value_and_an_indented_header_is_a_header(read):
    file = read("a.sdf", record("C", "a", "> <y>\n>10 <LOQ>\n\n > <z>\n2\n\n"))
    assert file.columns == ["title", "y", "z"]
    assert sdf_rows(file) == [("C", "a", ">10 <LOQ>", "2")]


def test_files_joined_without_a_line_break(read):
    file = read("a.sdf", "".join(record(s, s, f"> <y>\n{len(s)}\n\n$$$$") for s in ("C", "CO")))
    assert sdf_rows(file) == [("C", "C", "1"), ("CO", "CO", "2")]


def test_a_molecule_in_a_field_is_its_value(read):
    parent = record("CCN", "parent")
    file = read("a.sdf", record("CCO", "a", f"> <parent>\n{parent}\n> <y>\n1\n\n$$$$\n"))
    assert sdf_rows(file) == [("CCO", "a", parent.strip(), "1")]


def test_no_field_and_no_paragraph_is_lost(read):
    fields = "> DT4\n12\n\n> 25 <note> (x)\nfirst\n\n> 95% pure\n\n> <y>\n5\n> <y>\n6\n\n"
    file = read("a.sdf", record("C", "a", fields))
    assert file.columns == ["title", "DT4", "note", "y"]
    assert sdf_rows(file) == [("C", "a", "12", "first\n\n> 95% pure", "5\n6")]


@pytest.mark.parametrize("title", ["a", ""])
@pytest.mark.parametrize("comments", ["", "one\n", "\ntwo\n", "one\ntwo\nthree\n"])
def test_the_title_is_the_first_line_of_any_header(read, title, comments):
    text = record("CCO", title).replace("2D\n\n", f"2D\n{comments}")
    assert sdf_rows(read("a.sdf", f"{text}$$$$\n" * 2)) == [("CCO", title)] * 2


def test_a_record_without_its_end_says_so(read):
    (row,) = read("a.sdf", record("C[O-]", "a", "> <y>\n1\n").replace("M  END\n", ""))
    assert "'M  END'" in row.problem and row.cells == ["a", "1"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_text_is_intact_however_late_and_whatever_another_line_holds(read, encoding):
    text = "CCO,5 \u00b5M \u201cdry\u201d\n".encode(encoding)
    rows = list(read("a.csv", PLAIN + b"CCO,x\n" * 5000 + text + b"C\x81\xffC,y\n" + text))
    assert rows[-3].cells == rows[-1].cells == ["CCO", "5 \u00b5M \u201cdry\u201d"]
    with pytest.raises(ValueError, match="not printable ASCII"):
        rows[-2].mol()


def test_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes on the assay"])
    sheet = book.create_sheet("data")
    day = datetime.datetime(2024, 2, 1)
    for row in (["Results"], [], ["id", "SMILES", "y"], ["007", "CCO", 0.1], [], [day, "CCN"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    file = MoleculeFile(tmp_path / "a.xlsx")
    assert file.columns == ["id", "SMILES", "y"]
    assert cells(file) == [["007", "CCO", "0.1"], ["2024-02-01", "CCN", ""]]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="'data', 'data Copy'"):
        MoleculeFile(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "content, said",
    [
        (gzip.compress(PLAIN)[:-9], "truncated"),
        (bz2.compress(PLAIN)[:-9], "truncated"),
        (b"CCO,CCN\nCCC,CCCl\n", "could each be the SMILES column"),
        (b"id,thing\n1,CCO\n2,CCN\n", "may be a header"),
        (b"id,y\n1,2\n", "--smiles-column"),
        (b"PK\x03\x04 and no more", "not an .xlsx workbook"),
        (b"\xd0\xcf\x11\xe0", ".xls"),
        (b"\n\n", "empty"),
        (b"smiles,a,b\nC,1,2\nsmiles,b,a\nCC,2,1\n", "line 3 is a second header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_cause(read, content, said):
    with pytest.raises(ValueError, match=f"a.csv: .*{said}"):
        list(read("a.csv", content))


@pytest.mark.parametrize("bad", ['"CCC,x', 'CCC,"x', "CCC,x,y", "C\0C,x", "C1CC,x"])
@pytest.mark.parametrize("later", ["CCN,b", 'CCN,"b"'])
def test_a_bad_line_costs_only_its_row(read, bad, later):
    first, middle, last = read("a.csv", f"smiles,name\nCCO,a\n{bad}\n{later}\n")
    assert [first.cells, last.cells] == TWO and last.line == 4
    with pytest.raises(ValueError):
        middle.mol()


def test_a_broken_first_smiles_is_no_header(read):
    assert [row.molecule for row in read("a.txt", "C1CC\nCCO\nCCN\n")] == ["C1CC", "CCO", "CCN"]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.smi.gz", "a.sdf.gz"])
def test_an_endless_line_fails_without_being_held_in_memory(read, name):
    start, end = ("", f"$$$$\n{record('CCO')}") if "sdf" in name else ("smiles\n", "CCO\n")
    long = gzip.compress(b"C" * LINE_LIMIT) * 30
    content = gzip.compress(start.encode()) + long + gzip.compress(f"\n{end}".encode())
    tracemalloc.start()
    try:
        failed, good = read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 10 * LINE_LIMIT
    finally:
        tracemalloc.stop()
    assert "limit" in failed.problem and good.graph()["num_nodes"] == 3


@pytest.mark.parametrize("module, name", [(table, "a.csv"), (sdf, "a.sdf")])
def test_an_endless_record_fails(read, monkeypatch, module, name):
    monkeypatch.setattr(module, "RECORD_LIMIT", 1000)
    assert "limit of 1,000" in next(iter(read(name, 'smiles\n"' + 'x\n","' * 1000))).problem
