"""Graphormer fed by PyTorch Geometric's `DataLoader`: it learns to count a graph's edges."""

import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import erdos_renyi_graph

import graphormer_fast as gf

torch.manual_seed(0)
dataset = []
for nodes in torch.randint(5, 20, (256,)).tolist():
    edge_index = erdos_renyi_graph(nodes, 0.3)
    dataset.append(Data(edge_index=edge_index, num_nodes=nodes, y=edge_index.shape[1] / 100))

config = gf.GraphormerConfig.preset("slim", num_hidden_layers=2)
model = gf.Graphormer(config)
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
for epoch in range(1, 7):
    losses = []
    for pyg_batch in DataLoader(dataset, batch_size=32, shuffle=True):
        batch = gf.collate(pyg_batch, config)
        loss = (model(batch) - batch.y).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}: MAE {100 * sum(losses) / len(losses):.1f} edges")
