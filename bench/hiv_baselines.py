"""MolHIV baselines: python bench/hiv_baselines.py forest|gin --data FOLDER."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rdkit import Chem
from rdkit.Chem import rdFingerprintGenerator
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool, global_mean_pool

from graphormer_fast.molecules.chem import from_mol
from graphormer_fast.molecules.io.files import MoleculeFile

Splits = dict[str, list[tuple[Any, float]]]


def load(path: Path) -> Splits:
    table = MoleculeFile(path)
    label, split = table.column("HIV_active"), table.column("split")
    splits: Splits = {"train": [], "valid": [], "test": []}
    for row in table:
        if (mol := Chem.MolFromSmiles(row.molecule)) is not None:  # RDKit logs the others
            splits[row.cells[split]].append((mol, float(row.cells[label])))
    return splits


def forest(splits: Splits) -> dict[str, float]:
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)
    x = {k: np.array([morgan.GetFingerprintAsNumPy(m) for m, _ in v]) for k, v in splits.items()}
    y = {k: [label for _, label in v] for k, v in splits.items()}
    model = RandomForestClassifier(500, min_samples_leaf=2, criterion="entropy", random_state=0)
    model.fit(x["train"], y["train"])
    return {k: roc_auc_score(y[k], model.predict_proba(x[k])[:, 1]) for k in ("valid", "test")}


def mlp(width: int) -> nn.Module:
    hidden = [nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(2 * width, width), nn.BatchNorm1d(width))


class VirtualNodeGin(nn.Module):
    def __init__(self, width: int = 96, depth: int = 5) -> None:
        super().__init__()
        self.atoms = nn.EmbeddingBag(9 * 128, width, mode="sum")
        self.bonds = nn.ModuleList(nn.EmbeddingBag(3 * 8, width, mode="sum") for _ in range(depth))
        self.convs = nn.ModuleList(GINEConv(mlp(width), train_eps=True) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(width) for _ in range(depth - 1))
        self.head = nn.Linear(width, 1)
        for table in (self.atoms, *self.bonds):
            nn.init.xavier_uniform_(table.weight)

    def forward(self, data: Any) -> Tensor:
        x = self.atoms(data.x + 128 * torch.arange(9))
        bond_rows = data.edge_attr + 8 * torch.arange(3)
        virtual = x.new_zeros(data.num_graphs, x.shape[1])
        for layer, (bonds, conv) in enumerate(zip(self.bonds, self.convs, strict=True)):
            before = x + virtual[data.batch]
            x = conv(before, data.edge_index, bonds(bond_rows))
            if layer < len(self.updates):
                x = x.relu()
                virtual = self.updates[layer](global_add_pool(before, data.batch) + virtual).relu()
        return self.head(F.dropout(global_mean_pool(x, data.batch), 0.2, self.training))[:, 0]


def gin(splits: Splits, epochs: int = 10) -> dict[str, float]:
    def to_data(mol: Any, label: float) -> Data:
        graph = from_mol(mol)
        fields = (torch.from_numpy(graph[key]) for key in ("node_feat", "edge_index", "edge_feat"))
        return Data(*fields, y=label)

    torch.manual_seed(0)
    loaders = {
        name: DataLoader([to_data(*item) for item in items], 128, shuffle=name == "train")
        for name, items in splits.items()
    }
    model = VirtualNodeGin()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    results = []
    for _ in range(epochs):
        model.train()
        for data in loaders["train"]:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(data), data.y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scores = {k: torch.cat([model(d) for d in loaders[k]]) for k in ("valid", "test")}
        results.append({k: roc_auc_score([y for _, y in splits[k]], s) for k, s in scores.items()})
    # Of equal epochs the last is best: in the first ones, BatchNorm's statistics are not settled.
    return max(reversed(results), key=lambda result: result["valid"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["forest", "gin"])
    parser.add_argument("--data", type=Path, required=True)
    args = parser.parse_args()
    print((forest if args.model == "forest" else gin)(load(args.data / "hiv.csv.gz")))
    print(f"CPU time: {time.process_time() / 60:.1f} min, threads: {torch.get_num_threads()}")
