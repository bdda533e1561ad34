"""Molecules as graphs, with the 9 atom and 3 bond features of the Open Graph Benchmark."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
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
# A SMILES within the limits, with no hydrogen atom, atomic number, dummy atom or extension.
_PLAIN_SMILES = re.compile(rf"(?!.*(\[\d*[H#]|\*))[!-~]{{1,{2 * RING_LIMIT}}}")
_PARSED_AT_ONCE = 64
_MOST_REWRITES = 3
# The values that OGB's features know. Any other gets the index after them.
_CHIRALITIES = ("CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW", "CHI_OTHER")
_HYBRIDIZATIONS = ("SP", "SP2", "SP3", "SP3D", "SP3D2")
_BOND_TYPES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
_STEREOS = ("STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS", "STEREOANY")
# Together, these molecules use every optional field of RDKit's binary format that we read.
_PROBES = ("F/C=C/[C@H]([O-])c1cc[nH]c1.[13CH2]", "N#CC1C[S@@](=O)C1.F[P-](F)(F)(F)(F)F.[Fe+6]")


@functools.cache
def rdkit_chem() -> Any:
    try:
        from rdkit import Chem
    except ImportError as error:
        raise ImportError("molecules need RDKit: pip install rdkit") from error
    return Chem


def _from_getters(mol: Any) -> Graph:
    """The graph of any molecule, through RDKit's getters."""
    if mol.GetNumAtoms() == 0:
        raise ValueError("the molecule has no atoms")
    atoms = [
        [
            _index(range(1, 119), atom.GetAtomicNum()),
            _index(_CHIRALITIES, atom.GetChiralTag().name),
            _index(range(11), atom.GetTotalDegree()),
            _index(range(-5, 6), atom.GetFormalCharge()),
            _index(range(9), atom.GetTotalNumHs()),
            _index(range(5), atom.GetNumRadicalElectrons()),
            _index(_HYBRIDIZATIONS, atom.GetHybridization().name),
            atom.GetIsAromatic(),
            atom.IsInRing(),
        ]
        for atom in map(mol.GetAtomWithIdx, range(mol.GetNumAtoms()))
    ]
    edges = []
    for bond in map(mol.GetBondWithIdx, range(mol.GetNumBonds())):
        if (stereo := bond.GetStereo().name) not in _STEREOS:
            message = "OGB's features have no atropisomers, so that bond is read without its stereo"
            warnings.warn(message, stacklevel=5)
            stereo = "STEREONONE"
        begin, end, kind = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), bond.GetBondType().name
        features = _index(_BOND_TYPES, kind), _STEREOS.index(stereo), bond.GetIsConjugated()
        edges += [(begin, end, *features), (end, begin, *features)]
    table = np.array(edges, np.int64).reshape(-1, 5)
    return _graph(np.array(atoms, np.int64), table[:, :2].T.copy(), table[:, 2:].copy())


def _index(known: Sequence[Any], value: Any) -> int:
    return known.index(value) if value in known else len(known)


def _from_binary(mol: Any) -> Graph | None:
    """The same graph, faster, from RDKit's binary format. None with queries, maps or labels."""
    arrays = C.read_molecule(mol.ToBinary())
    return None if arrays is None else _graph(*arrays)


def _graph(node_feat: Any, edge_index: Any, edge_feat: Any) -> Graph:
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
    if canonical and (not spelling or " " in spelling):
        _features(mol)  # warns of atropisomers, which a plain SMILES, canonical or not, cannot show
    graph = _features(in_canonical_order(mol, spelling) if canonical else mol)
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
    if _BOND_TYPES.index("AROMATIC") in graph["edge_feat"][:, 0]:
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
        try:
            problems = [] if unchecked is None else chem.DetectChemistryProblems(unchecked)
        except RuntimeError:  # as for an atomic number that no element has
            problems = []
    reason = problems[0].Message() if problems else "syntax error"
    raise ValueError(f"invalid {kind}: {reason}")


def parse_smiles(smiles: str) -> Any:
    if not smiles.isascii() or "\0" in smiles:  # RDKit would stop there, with half a molecule
        raise ValueError("invalid SMILES: it has a character that is not printable ASCII")
    if len(smiles) > 2 * RING_LIMIT:  # a shorter one cannot reach either limit
        bare, bracketed = _BRACKETED.subn("", smiles.strip().partition(" ")[0].partition("\t")[0])
        _check_size(bracketed + len(_BARE_ATOM.findall(bare)), len(_RING_MARK.findall(bare)) // 2)
    return _parse(rdkit_chem().MolFromSmiles, smiles, "SMILES")


def plain_graphs(texts: Iterable[str], canonical: bool) -> Iterator[Graph | None]:
    """For each text, the graph of `from_smiles`, or None if it has to be left to that function.

    Taking each of RDKit's steps for many molecules before the next one saves a third of the time.
    """
    chem, rest = rdkit_chem(), iter(texts)
    name = {KEY: featurization_name(OGB, canonical)}
    while some := list(itertools.islice(rest, _PARSED_AT_ONCE)):
        graphs: dict[int, Graph] = {}
        with chem.rdBase.BlockLogs(), suppress(ValueError):
            raw = [_PLAIN_SMILES.fullmatch(x) and chem.MolFromSmiles(x, False) for x in some]
            mols = {
                i: x for i, x in enumerate(raw) if x and not chem.SanitizeMol(x, catchErrors=True)
            }
            for mol in mols.values():
                chem.AssignStereochemistry(mol, cleanIt=True)
            if canonical:
                mols = {i: in_canonical_order(mol, some[i]) for i, mol in mols.items()}
            graphs = {i: _features(mol) | name for i, mol in mols.items()}
        yield from map(graphs.get, range(len(some)))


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
