"""Molecules as graphs, with the 9 atom and 3 bond features of the Open Graph Benchmark."""

import functools
import re
import warnings
from typing import Any

import numpy as np

from .._native import C
from ..config import OGB, featurization_name
from ..featurization import KEY

Graph = dict[str, Any]

# RDKit's time and memory grow at least as the square of these, and its stack overflows.
ATOM_LIMIT, RING_LIMIT = 4096, 512
_BRACKETED = re.compile(r"\[[^\[\]]*\]")
_BARE_ATOM = re.compile(r"[A-Zbcnops*]")
_RING_MARK = re.compile(r"%\(\d+\)|%\d\d|\d")
# A mol block's numbers of atoms and bonds: in its fourth line, or in the V3000 format's own.
_COUNTS = re.compile(
    r"\A(?:.*\n){3}(  \d| \d\d|\d{3})(  \d| \d\d|\d{3})|^M  V30 +COUNTS\s+(\d+)\s+(\d+)",
    re.MULTILINE | re.IGNORECASE,
)
_ATOM_MAP = re.compile(r":\d+\]")
_MOST_REWRITES = 3
# Together, these molecules use every optional field of RDKit's binary format that we read.
_PROBES = ("F/C=C/[C@H]([O-])c1cc[nH]c1.[13CH2]", "N#CC1C[S@@](=O)C1.F[P-](F)(F)(F)(F)F.[Fe+6]")


@functools.cache
def rdkit_chem() -> Any:
    try:
        from rdkit import Chem
    except ImportError as error:
        raise ImportError("molecules need RDKit: pip install rdkit") from error
    return Chem


@functools.cache
def _vocabularies() -> tuple[list[dict[Any, int]], list[dict[Any, int]]]:
    """Each column's known values. Any other value gets the index after them."""
    chem = rdkit_chem()

    def named(enum: Any, names: str) -> list[Any]:
        return [getattr(enum, name) for name in names.split()]

    chirality = "CHI_UNSPECIFIED CHI_TETRAHEDRAL_CW CHI_TETRAHEDRAL_CCW CHI_OTHER"
    stereo = "STEREONONE STEREOZ STEREOE STEREOCIS STEREOTRANS STEREOANY"
    atom = [
        range(1, 119),  # atomic number
        named(chem.ChiralType, chirality),
        range(11),  # degree
        range(-5, 6),  # formal charge
        range(9),  # hydrogens
        range(5),  # radical electrons
        named(chem.HybridizationType, "SP SP2 SP3 SP3D SP3D2"),
    ]
    bond = [named(chem.BondType, "SINGLE DOUBLE TRIPLE AROMATIC"), named(chem.BondStereo, stereo)]
    atom_columns, bond_columns = (
        [{value: i for i, value in enumerate(column)} for column in columns]
        for columns in (atom, bond)
    )
    return atom_columns, bond_columns


def _from_getters(mol: Any) -> Graph:
    """The graph of any molecule, through RDKit's getters."""
    nodes, edges = mol.GetNumAtoms(), mol.GetNumBonds()
    if nodes == 0:
        raise ValueError("the molecule has no atoms")
    chem = rdkit_chem()
    a, b = chem.Atom, chem.Bond
    atom_columns, (bond_types, bond_stereos) = _vocabularies()
    # Calls into RDKit are the cost, so each column is one `map`, with no Python frame per atom.
    atoms = list(map(mol.GetAtomWithIdx, range(nodes)))
    getters = (
        a.GetAtomicNum,
        a.GetChiralTag,
        a.GetTotalDegree,
        a.GetFormalCharge,
        a.GetTotalNumHs,
        a.GetNumRadicalElectrons,
        a.GetHybridization,
    )
    values: list[int] = []
    for known, getter in zip(atom_columns, getters, strict=True):
        values += map(known.get, map(getter, atoms), [len(known)] * nodes)
    values += map(a.GetIsAromatic, atoms)
    values += map(a.IsInRing, atoms)
    node_feat = np.array(values, np.int64).reshape(9, nodes).T.copy()

    bonds = list(map(mol.GetBondWithIdx, range(edges)))
    values = [*map(b.GetBeginAtomIdx, bonds), *map(b.GetEndAtomIdx, bonds)]
    values += map(bond_types.get, map(b.GetBondType, bonds), [len(bond_types)] * edges)
    stereos = list(map(b.GetStereo, bonds))
    if not bond_stereos.keys() >= set(stereos):
        message = "OGB's features have no atropisomers, so that bond is read without its stereo"
        warnings.warn(message, stacklevel=5)
    values += map(bond_stereos.get, stereos, [0] * edges)
    values += map(b.GetIsConjugated, bonds)
    # Each bond is two consecutive edges, the second reversed.
    columns = np.array(values, np.int64).reshape(5, edges).repeat(2, axis=1)
    edge_index = columns[:2].copy()
    edge_index[:, 1::2] = columns[1::-1, 1::2]
    return {
        "num_nodes": nodes,
        "edge_index": edge_index,
        "node_feat": node_feat,
        "edge_feat": columns[2:].T.copy(),
    }


def _from_binary(mol: Any) -> Graph | None:
    """The same graph, faster, from RDKit's binary format. None with queries, maps or labels."""
    if (arrays := C.read_molecule(mol.ToBinary())) is None:
        return None
    node_feat, edge_index, edge_feat = arrays
    return {
        "num_nodes": len(node_feat),
        "edge_index": edge_index,
        "node_feat": node_feat,
        "edge_feat": edge_feat,
    }


@functools.cache
def _binary_format_is_known() -> bool:
    """Whether both readers agree with the installed RDKit, which may have changed its format."""
    for mol in map(rdkit_chem().MolFromSmiles, _PROBES):
        fast, general = _from_binary(mol), _from_getters(mol)
        if fast is None or not all(np.array_equal(fast[key], general[key]) for key in general):
            warnings.warn(
                "this RDKit's binary format is unknown, so molecules load slower", stacklevel=5
            )
            return False
    return True


def _features(mol: Any) -> Graph:
    return (_binary_format_is_known() and _from_binary(mol)) or _from_getters(mol)


def in_canonical_order(mol: Any, spelling: str = "") -> Any:
    """The molecule as parsed from its canonical SMILES.

    `spelling`, the SMILES that `mol` was parsed from, saves a round if it is already canonical.
    Chirality tags and ties between paths depend on the order of the atoms and of the bonds.
    Writing once is not enough: atom maps, hydrogen atoms and a drawing's stereo marks affect the
    order, and only parsing drops them.
    """
    chem = rdkit_chem()
    for _ in range(_MOST_REWRITES):
        written = _ATOM_MAP.sub("]", chem.MolToSmiles(mol))
        if written == spelling:
            break
        try:
            mol = _parse(chem.MolFromSmiles, written, "canonical SMILES")
        except ValueError:
            # RDKit writes some rings as aromatic that it then cannot kekulize.
            kekule = chem.MolToSmiles(mol, kekuleSmiles=True)
            mol = _parse(chem.MolFromSmiles, _ATOM_MAP.sub("]", kekule), "canonical SMILES")
        spelling = written
    return mol


def to_graph(mol: Any, canonical: bool, spelling: str = "") -> Graph:
    """`from_mol` without its checks, for a molecule from `parse_smiles` or `parse_mol_block`."""
    graph = _features(mol)  # always, since the canonical form would hide what this warns of
    if canonical and (ordered := in_canonical_order(mol, spelling)) is not mol:
        graph = _features(ordered)
    return graph | {KEY: featurization_name(OGB, canonical)}


def from_mol(mol: Any, canonical: bool = False) -> Graph:
    """The graph of a sanitised RDKit molecule; see `from_smiles`.

    Node `i` is atom `i`, unless `canonical` reorders the atoms and leaves out the hydrogens.
    """
    if not isinstance(mol, rdkit_chem().Mol):
        hint = ", which RDKit gives for a molecule that it cannot read" if mol is None else ""
        raise TypeError(f"mol must be an RDKit Mol, not {type(mol).__name__}{hint}")
    if not _is_sanitised(mol):
        raise ValueError("the molecule is not sanitised; call Chem.SanitizeMol on it")
    if canonical:
        _check_size(mol.GetNumAtoms(), mol.GetNumBonds() - mol.GetNumAtoms() + 1)
    graph = to_graph(mol, canonical)
    # The canonical form is parsed again, which undoes both of these edits.
    if not canonical and _has_added_hydrogens(mol):
        graph[KEY] += "-hydrogens"
    if not canonical and _is_kekulized(mol, graph):
        graph[KEY] += "-kekulized"
    return graph


def _has_added_hydrogens(mol: Any) -> bool:
    """Whether it has hydrogen atoms that RDKit's parsers would have removed, unlike deuterium."""
    if mol.GetNumHeavyAtoms() == mol.GetNumAtoms():
        return False
    with rdkit_chem().rdBase.BlockLogs():
        return bool(rdkit_chem().RemoveHs(mol, sanitize=False).GetNumAtoms() < mol.GetNumAtoms())


def _is_kekulized(mol: Any, graph: Graph) -> bool:
    """Whether it has no aromatic bond, although RDKit's parsers would have given it some."""
    chem = rdkit_chem()
    aromatic = _vocabularies()[1][0][chem.BondType.AROMATIC]
    if aromatic in graph["edge_feat"][:, 0]:
        return False
    chem.SetAromaticity(copy := chem.Mol(mol))
    return any(atom.GetIsAromatic() for atom in copy.GetAtoms())


def _is_sanitised(mol: Any) -> bool:
    """RDKit has no flag for this, but only sanitising gives a carbon its hybridisation."""
    atoms = map(mol.GetAtomWithIdx, range(mol.GetNumAtoms()))
    carbon = next((atom for atom in atoms if atom.GetAtomicNum() == 6), None)
    unset = carbon and carbon.GetHybridization() == rdkit_chem().HybridizationType.UNSPECIFIED
    return not (unset or mol.NeedsUpdatePropertyCache())


def _check_size(atoms: int, rings: int) -> None:
    for count, limit, what in ((atoms, ATOM_LIMIT, "atoms"), (rings, RING_LIMIT, "rings")):
        if count > limit:
            raise ValueError(f"the molecule has {count:,} {what}, and the limit is {limit:,}")


def _parse(reader: Any, text: str, kind: str) -> Any:
    """Runs one of RDKit's `MolFrom...` readers, and raises its complaint instead of logging it."""
    chem = rdkit_chem()
    with chem.rdBase.BlockLogs():
        if (mol := reader(text)) is not None:
            return mol
        unchecked = reader(text, sanitize=False)
        problems = [] if unchecked is None else chem.DetectChemistryProblems(unchecked)
    reason = problems[0].Message() if problems else "syntax error"
    raise ValueError(f"invalid {kind}: {reason}")


def parse_smiles(smiles: str) -> Any:
    if not smiles.isascii() or "\0" in smiles:  # RDKit would stop there, with half a molecule
        raise ValueError("invalid SMILES: it has a character that is not printable ASCII")
    if len(smiles) > 2 * RING_LIMIT:  # a shorter one cannot reach either limit
        bare, bracketed = _BRACKETED.subn("", smiles.strip().partition(" ")[0].partition("\t")[0])
        _check_size(bracketed + len(_BARE_ATOM.findall(bare)), len(_RING_MARK.findall(bare)) // 2)
    return _parse(rdkit_chem().MolFromSmiles, smiles, "SMILES")


def parse_mol_block(block: str) -> Any:
    for counts in _COUNTS.finditer(block):
        atoms, bonds = (int(count) for count in counts.groups() if count)
        _check_size(atoms, bonds - atoms + 1)
    return _parse(rdkit_chem().MolFromMolBlock, block, "SDF record")


def from_smiles(smiles: str, canonical: bool = False) -> Graph:
    """A graph for `collate`, equal to that of OGB's `smiles2graph`.

    It has `num_nodes`, `edge_index` [2, edges], `node_feat` [nodes, 9] and `edge_feat` [edges, 3].
    Its `featurization` records how it was made, for `collate` to check against the model's config.
    With `canonical`, every spelling of a molecule gives the same graph.
    """
    if not isinstance(smiles, str):
        raise TypeError(f"a SMILES must be a str, not {type(smiles).__name__}")
    try:
        return to_graph(parse_smiles(smiles), canonical, smiles)
    except ValueError as error:
        raise ValueError(f"{error} in {smiles[:200]!r}{'...' * (len(smiles) > 200)}") from None
