"""Labels for pre-training, all computed by RDKit from the molecule itself."""

from pathlib import Path

import numpy as np
from rdkit.Chem import MACCSkeys, rdFingerprintGenerator
from rdkit.Chem import rdMolDescriptors as described

from graphormer_fast.molecules.chem import to_graph
from graphormer_fast.molecules.io.files import MoleculeFile
from graphormer_fast.molecules.train.dataset import Dataset
from graphormer_fast.molecules.train.tasks import Binary

_HELD_OUT = 40  # one molecule in so many validates


class Descriptors(Binary):
    metric = "loss"  # a thousand ROC curves an epoch would cost more than they tell


def descriptor_dataset(path: Path) -> Dataset:
    """The file's train rows. Their labels are the MACCS keys, Morgan's bits, and whether each of
    RDKit's counts and surface areas is above each of its quartiles."""
    table = MoleculeFile(path)
    split = table.column("split")
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=1024)
    graphs, bits, amounts = [], [], []
    for row in table:
        if row.cells[split] != "train":
            continue
        try:
            mol = row.mol()
            graphs.append(to_graph(mol, True, row.molecule))
        except ValueError:
            continue  # the fine-tuning lists these rows
        keys = np.frombuffer(MACCSkeys.GenMACCSKeys(mol).ToBitString().encode(), "S1") == b"1"
        bits.append(np.r_[keys, morgan.GetFingerprintAsNumPy(mol) > 0])
        areas = [described.CalcTPSA(mol), *described.SlogP_VSA_(mol), *described.SMR_VSA_(mol)]
        amounts.append([*described.CalcCrippenDescriptors(mol), *described.MQNs_(mol), *areas])
    quartiles = np.quantile(amounts, [0.25, 0.5, 0.75], axis=0)
    labels = np.hstack([bits, *(np.array(amounts) > quartile for quartile in quartiles)])
    labels = labels[:, labels.any(0) & ~labels.all(0)]
    rows = np.arange(len(graphs))
    splits = {"train": rows[rows % _HELD_OUT > 0], "valid": rows[::_HELD_OUT], "test": rows[:0]}
    task = Descriptors([f"descriptor_{i}" for i in range(labels.shape[1])], labels)
    return Dataset(graphs, labels.astype(np.float32), splits, task)
