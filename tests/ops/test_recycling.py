"""The memory that a training step saves is used again, but never while it is needed."""

import pytest
import torch

import graphormer_fast as gf
from graphormer_fast.ops.layer import recycling
from graphormer_fast.ops.layer.recycling import recycled_empty
from helpers import random_graphs, tiny_model


@pytest.fixture(autouse=True)
def no_spare():
    recycling._spare.clear()


def test_a_block_returns_when_its_last_view_dies():
    first = recycled_empty(4, 50).fill_(1)
    address, row = first.data_ptr(), first[1].numpy()
    del first
    other = recycled_empty(4, 50).fill_(2)
    assert other.data_ptr() != address and (row == 1).all()
    del row
    assert recycled_empty(3, 50).data_ptr() == address
    assert recycled_empty(5, 50).shape == (5, 50)


def test_a_huge_block_is_not_kept(monkeypatch):
    monkeypatch.setattr(recycling, "_MAX_KEPT_BYTES", 100)
    recycled_empty(26)
    assert not recycling._spare


def test_a_retained_graph_survives_other_steps():
    model = tiny_model()
    first, second = (gf.collate(random_graphs(*sizes), model.config) for sizes in ((9, 7), (5, 8)))
    loss, parameters = model(first).square().sum(), list(model.parameters())
    expected = torch.autograd.grad(loss, parameters, retain_graph=True)
    for _ in range(2):
        model(second).sum().backward()
    assert all(map(torch.equal, torch.autograd.grad(loss, parameters), expected))
