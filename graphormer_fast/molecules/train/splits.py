"""Assigns rows to training, validation and test, with no molecule in two of them."""

import hashlib
import math
from typing import Any

import numpy as np

from ...data.graphs import Array
from ..chem import rdkit_chem

SPLITS = ("train", "valid", "test")
TRAIN, VALID, TEST = range(3)
SHARES = (0.8, 0.1, 0.1)
_SPELLINGS = {"training": "train", "val": "valid", "validation": "valid", "testing": "test"}


def read_split(cell: str) -> int:
    name = cell.strip().casefold()
    if _SPELLINGS.get(name, name) not in SPLITS:
        raise ValueError(f"{cell!r} is not train, valid or test")
    return SPLITS.index(_SPELLINGS.get(name, name))


def text_key(text: str) -> int:
    """A 64-bit digest, which takes a tenth of the text's memory."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def _plain_smiles(mol: Any) -> str:
    """The canonical SMILES without atom maps, hydrogen atoms, isotopes and stereochemistry."""
    chem = rdkit_chem()
    mol = chem.RemoveAllHs(mol, sanitize=False)
    for atom in mol.GetAtoms():
        atom.SetAtomMapNum(0)
    return str(chem.MolToSmiles(mol, isomericSmiles=False))


def molecule_key(mol: Any) -> int:
    """Equal for all spellings, stereoisomers, protonation states and most tautomers of a molecule.

    That is what the first block of an InChIKey encodes. Some molecules have none, such as
    those with a dummy atom.
    """
    chem = rdkit_chem()
    with chem.rdBase.BlockLogs():
        try:
            skeleton = chem.MolToInchiKey(mol)[:14]
        except ValueError:
            skeleton = ""
        return text_key(skeleton or _plain_smiles(mol))


def scaffold_key(mol: Any) -> int:
    """Equal for molecules with the same Bemis-Murcko scaffold, however they are written."""
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    chem = rdkit_chem()
    with chem.rdBase.BlockLogs():
        # Parsed anew, an atom no longer keeps the hydrogen count that its brackets gave it.
        plain = chem.MolFromSmiles(_plain_smiles(mol))
        return text_key(MurckoScaffoldSmiles(mol=plain or mol))


def _fill_splits(order: Array, sizes: Array, group_of_row: Array) -> Array:
    """Each row's split. In this order, each group goes to the first split with room for it."""
    room_in_train, room_in_both = (np.cumsum(SHARES) * len(group_of_row))[:2].tolist()
    homes, train, both = np.empty(len(sizes), np.int8), 0, 0
    for group in order:
        size = int(sizes[group])
        if train + size <= room_in_train or not train:
            homes[group], train, both = TRAIN, train + size, both + size
        elif both + size <= room_in_both:
            homes[group], both = VALID, both + size
        else:
            homes[group] = TEST
    return homes[group_of_row]


def split_by_scaffold(scaffolds: Array) -> Array:
    """As in MoleculeNet: the largest groups are placed first, and so go to training."""
    options: Any = {"return_index": True, "return_inverse": True, "return_counts": True}
    _, first_rows, group_of_row, sizes = np.unique(scaffolds, **options)
    return _fill_splits(np.lexsort((first_rows, -sizes)), sizes, group_of_row)


def assign_splits(
    molecules: Array, scaffolds: Array | None, given: Array | None, seed: int
) -> tuple[Array, list[str]]:
    """Each row's index in SPLITS, and notes for the user. All arrays have one entry per row.

    `molecules` and `scaffolds` hold keys, and `given` the splits that the file names.
    """
    random, notes = np.random.default_rng(seed), []
    options: Any = {"return_index": True, "return_inverse": True, "return_counts": True}
    _, first_rows, group_of_row, sizes = np.unique(molecules, **options)
    if given is not None:
        split = given.copy()
    elif scaffolds is not None:
        # Tautomers may differ in their scaffolds, so all rows of a molecule take its first one's.
        split = split_by_scaffold(scaffolds[first_rows][group_of_row])
    else:
        split = _fill_splits(random.permutation(len(sizes)), sizes, group_of_row)

    in_train = np.unique(group_of_row[split == TRAIN])
    if VALID not in split and len(in_train) > 1:
        moved = random.choice(in_train, math.ceil(len(in_train) * SHARES[VALID]), replace=False)
        split[np.isin(group_of_row, moved) & (split == TRAIN)] = VALID
        count = (split == VALID).sum()
        notes.append(f"no row is for validation, so {count:,} random train rows serve for it")
    if leaks := np.isin(group_of_row[split != TRAIN], group_of_row[split == TRAIN]).sum():
        notes.append(
            f"warning: the split column puts {leaks:,} molecules into valid or test that are also "
            "in train, stereochemistry aside, so the scores may be too good"
        )
    elif given is None and (repeats := len(split) - len(sizes)):
        notes.append(f"{repeats:,} rows repeat an earlier molecule, and share its split")
    return split, notes
