import numpy as np
import pytest

import graphormer_fast as gf
from graphormer_fast.molecules import chem
from graphormer_fast.molecules.io.files import example_molecules

Chem = pytest.importorskip("rdkit.Chem")


def test_ogbs_features():
    """The values are what ogb 1.3.6's `smiles2graph` gives."""
    graph = gf.from_smiles("F/C=C/[C@H]([O-])c1cc[nH]c1.[Fe+6].*")
    assert graph["num_nodes"] == 12
    assert graph["node_feat"][[0, 3, 4, 8, 10, 11]].tolist() == [
        [8, 0, 1, 5, 0, 0, 2, 0, 0],
        [5, 2, 4, 5, 1, 0, 2, 0, 0],
        [7, 0, 1, 4, 0, 0, 2, 0, 0],
        [6, 0, 3, 5, 1, 0, 1, 1, 1],
        [25, 0, 0, 11, 0, 0, 5, 0, 0],
        [118, 0, 0, 5, 0, 0, 5, 0, 0],
    ]
    assert graph["edge_index"][:, :6].tolist() == [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]
    assert graph["edge_feat"][[0, 2, 3, 10]].tolist() == [
        [0, 0, 0],
        [1, 2, 0],
        [1, 2, 0],
        [3, 0, 1],
    ]


def test_a_molecule_without_bonds():
    graph = gf.from_smiles("C")
    assert (graph["edge_index"].shape, graph["edge_feat"].shape) == ((2, 0), (0, 3))


@pytest.mark.parametrize(
    "smiles, reason",
    [
        ("C1CC", "syntax"),
        ("C(C)(C)(C)(C)C", "valence"),
        ("", "no atoms"),
        ("[#200]", "invalid"),
        ("CC\0O", "invalid"),
        ("CC\u00e9", "invalid"),
    ],
)
def test_errors_give_the_reason(smiles, reason, capfd):
    with pytest.raises(ValueError, match=reason):
        gf.from_smiles(smiles)
    assert not capfd.readouterr().err


def test_the_binary_reader_equals_rdkits_getters():
    odd = [
        "[H][H]",
        "[2H]C[CH]",
        "[U+9]",
        "[SH6]",
        "N->[Pt]",
        "C$C",
        "C[Pt@SP1](F)(Cl)N",
        "C1CC1" * 99,
    ]
    smiles = odd + [row.molecule for row in example_molecules()]
    molecules = list(filter(None, map(Chem.MolFromSmiles, smiles)))
    assert len(molecules) > 4900
    for mol in molecules:
        fast, general = chem._from_binary(mol), chem._from_getters(mol)
        assert all(np.array_equal(fast[key], general[key]) for key in general), Chem.MolToSmiles(
            mol
        )


@pytest.mark.parametrize("canonical", [False, True])
def test_parsing_in_steps_equals_parsing_at_once(canonical):
    odd = ["[2H]C", "[H]/N=C/C", "C[C@H](C)C", "C/C=C(/C)C", "CN(=O)=O", "[NH3][Pt]", "[CH3:1]O"]
    odd += ["[#200]", "C1CC", "c1ccnc1", "", "CC O", "CC\u00e9", "*C", "C1CCC/C=C/CC1"]
    mols = map(Chem.MolFromSmiles, STEREO)
    smiles = [s for mol in mols for s in Chem.MolToRandomSmilesVect(mol, 20, randomSeed=1)]
    smiles += odd + [row.molecule for row in example_molecules()][::10]
    graphs = list(chem.plain_graphs(smiles, canonical))
    assert graphs.count(None) < 20 + len(odd)  # 20 spellings have deuterium
    for text, graph in zip(smiles, graphs, strict=True):
        if graph:
            np.testing.assert_equal(graph, gf.from_smiles(text, canonical), text)


def test_an_atom_map_changes_nothing():
    np.testing.assert_equal(gf.from_smiles("[CH3:7]O"), gf.from_smiles("CO"))


def test_an_unknown_binary_format_warns_and_stays_right(monkeypatch):
    expected = gf.from_smiles("CCO")
    monkeypatch.setattr(chem, "_from_binary", lambda mol: expected)
    monkeypatch.setattr(chem, "_binary_format_is_known", chem._binary_format_is_known.__wrapped__)
    with pytest.warns(UserWarning, match="binary format"):
        assert gf.from_smiles("C")["num_nodes"] == 1


STEREO = [
    "C[C@H](N)C(=O)O",
    "C[C@H]1CC[C@@H](O)CC1",
    "F/C=C/[C@@H](Cl)c1ccccc1.[Na+].[Cl-]",
    "CC=CC[S@@](=O)C",
    "[2H][C@](C)(O)c1cc[nH]c1",
    "CN1CC[C@]23c4c5ccc(O)c4O[C@H]2[C@@H](O)C=C[C@H]3[C@H]1C5",
]


def test_every_spelling_and_record_gives_one_canonical_graph():
    sample = [row.molecule for row in example_molecules()][::100]
    for smiles in STEREO + sample:
        mol, expected = Chem.MolFromSmiles(smiles), gf.from_smiles(smiles, canonical=True)
        mapped = Chem.Mol(mol)
        for atom in mapped.GetAtoms():
            atom.SetAtomMapNum(1 + 7 * atom.GetIdx() % 5)
        spellings = [
            *Chem.MolToRandomSmilesVect(mol, 4, randomSeed=1),
            Chem.MolToSmiles(mol, kekuleSmiles=True),
            Chem.MolToSmiles(mapped),
        ]
        graphs = [gf.from_smiles(spelling, canonical=True) for spelling in spellings]
        forms = Chem.AddHs(mol), Chem.MolFromMolBlock(Chem.MolToMolBlock(mol))
        for graph in graphs + [gf.from_mol(form, canonical=True) for form in forms]:
            np.testing.assert_equal(graph, expected, smiles)


def test_a_canonical_smiles_that_rdkit_cannot_read_back():
    spellings = ["CC1=[Al]C=CC=C1", "C1=CC=C(C)[Al]=C1", "[Al]1=CC=CC=C1C", "C1(C)=CC=CC=[Al]1"]
    for smiles in spellings:
        np.testing.assert_equal(gf.from_smiles(smiles, True), gf.from_smiles(spellings[0], True))


def test_mirror_images_stay_apart():
    for smiles in STEREO[:1] + STEREO[2:]:
        mirrored = smiles.replace("@", "@@").replace("@@@@", "@")
        a, b = (gf.from_smiles(text, canonical=True)["node_feat"] for text in (smiles, mirrored))
        assert not np.array_equal(a, b)


def test_from_mol_keeps_the_atoms_order_and_leaves_the_molecule_alone():
    mol = Chem.MolFromSmiles("O[CH2:4]C")
    np.testing.assert_equal(gf.from_mol(mol), gf.from_smiles("OCC"))
    np.testing.assert_equal(gf.from_mol(mol, canonical=True), gf.from_smiles("CCO", True))
    assert mol.GetAtomWithIdx(1).GetAtomMapNum() == 4


def test_from_mol_refuses_what_would_give_wrong_features():
    with pytest.raises(TypeError, match="cannot read"):
        gf.from_mol(None)
    raw = Chem.MolFromSmiles("C1=CC=CC=C1", sanitize=False)
    for _ in range(2):
        with pytest.raises(ValueError, match="SanitizeMol"):
            gf.from_mol(raw)
        raw.UpdatePropertyCache()


@pytest.mark.parametrize(
    "smiles, said",
    [
        ("C1" + "C" * 29998 + "C1", "30,000 atoms"),
        ("[13CH2]Cl" * 2049, "4,098 atoms"),
        ("c1ccc(cc1)" * 300 + "c%10ccc(cc%10)" * 213, "513 rings"),
    ],
    ids=["ring", "brackets", "benzenes"],
)
def test_a_molecule_past_the_limits_never_reaches_rdkit(monkeypatch, smiles, said):
    monkeypatch.setattr(Chem, "MolFromSmiles", None)
    with pytest.raises(ValueError, match=said) as error:
        gf.from_smiles(smiles)
    assert len(str(error.value)) < 300


def test_the_limits_of_a_mol_block(monkeypatch):
    monkeypatch.setattr(Chem, "MolFromMolBlock", None)
    with pytest.raises(ValueError, match="900 rings"):
        chem.parse_mol_block("\n\n\n100999  0  0  0  0  0  0  0  0999 V2000\n")
    with pytest.raises(ValueError, match="30,000 atoms"):
        chem.parse_mol_block("\n\n\n  0  0  0     0  0    999 V3000\nM  V30 COUNTS 30000 30000\n")


def test_a_protein_is_within_the_limits():
    assert gf.from_smiles("N[C@@H](CCCCN)C(=O)" * 300, canonical=True)["num_nodes"] == 2700
