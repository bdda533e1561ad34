"""Workers, threads, ranks and signals."""

import functools
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import graphormer_fast as gf
from graphormer_fast.compat import hf
from helpers import (
    assert_gradients_close,
    assert_same_batch,
    random_graph,
    random_graphs,
    run_python,
    tiny_config,
    tiny_model,
)

CONFIG = tiny_config()
GRAPHS = [graph | {"y": [i]} for i, graph in enumerate(random_graphs(*[150, 3, 90, 1] * 4))]
CHUNKS = [GRAPHS[i : i + 4] for i in range(0, len(GRAPHS), 4)]
collate = functools.partial(gf.collate, config=CONFIG)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_after_the_parent_used_its_threads(set_threads, method):
    set_threads(2)
    expected = list(map(collate, CHUNKS))
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    loader = DataLoader(GRAPHS, 4, collate_fn=collate, **options)
    for batch, truth in zip(loader, expected, strict=True):
        assert_same_batch(batch, truth)


def test_a_forked_pool_does_not_hang(set_threads):
    set_threads(2)
    dense = hf.GraphormerDataCollator(20, True, multi_hop_max_dist=2)
    packed, padded = list(map(collate, CHUNKS)), dense(CHUNKS[0])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for batch, truth in zip(pool.map_async(collate, CHUNKS).get(120), packed, strict=True):
            assert_same_batch(batch, truth)
        torch.testing.assert_close(pool.apply_async(dense, [CHUNKS[0]]).get(120), padded)


def test_python_threads():
    model = tiny_model().eval()
    expected = [model(collate(chunk)) for chunk in CHUNKS]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda chunk: model(collate(chunk)), CHUNKS * 4)
    torch.testing.assert_close(list(found), expected * 4)


def test_the_loaders_pinning_reaches_every_tensor_that_moves(monkeypatch):
    from torch.utils.data._utils.pin_memory import pin_memory

    batch, pinned = collate(CHUNKS[0]), []
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x) or x)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: any(x is y for y in pinned))
    result = pin_memory(batch)
    assert_same_batch(result, batch)
    assert [x for x in tree_leaves(result) if not x.is_pinned()] == [result.sizes]


def test_ctrl_c_interrupts_the_extension(set_threads):
    from graphormer_fast._native import C

    # Minutes of work, so only an interruption can end this test in time.
    n = 16000
    edges = np.random.default_rng(0).integers(n, size=(2, 300 * n)) % [[n], [n - 1]]
    graphs = C.Graphs([n], [edges.shape[1]], edges, None, 0)
    main = threading.get_ident()
    threading.Thread(
        target=lambda: (time.sleep(0.3), signal.pthread_kill(main, signal.SIGINT))
    ).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            graphs.relations(5, True, False, 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert collate([random_graph(300, 0)]).num_tokens == 301


def test_algos_need_no_torch_and_the_collators_no_host():
    code = """
import sys
from graphormer_fast.algos import floyd_warshall
print(floyd_warshall([[0, 1], [0, 0]])[0].tolist(), "torch" in sys.modules)
import graphormer_fast.compat.fairseq, graphormer_fast.compat.hf
print({"transformers", "fairseq", "Cython", "rdkit", "numba", "triton"} & set(sys.modules))
"""
    assert run_python("-c", code).splitlines() == ["[[0, 1], [510, 0]] False", "set()"]


TWO_RANKS = """
import sys, torch, graphormer_fast as gf
torch.distributed.init_process_group("gloo")
model, graphs = torch.load(sys.argv[1], weights_only=False)
parallel = torch.nn.parallel.DistributedDataParallel(model)
for indices in gf.BudgetBatchSampler([g["num_nodes"] for g in graphs], max_tokens=40):
    parallel(gf.collate([graphs[i] for i in indices], model.config)).square().sum().backward()
if torch.distributed.get_rank() == 0:
    torch.save({k: 2 * x.grad for k, x in model.named_parameters() if x.requires_grad}, sys.argv[2])
torch.distributed.destroy_process_group()
"""


def test_two_gloo_ranks_equal_one_process(tmp_path):
    model, graphs = tiny_model(pre_layernorm=True), random_graphs(1, 39, 1, 9, 20, 14, 5, 30, 8)
    torch.save((model, graphs), tmp_path / "input.pt")
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    run_python(*launcher.split(), *(tmp_path / name for name in ("ranks.py", "input.pt", "out.pt")))
    model(gf.collate(graphs, model.config)).square().sum().backward()
    expected = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert_gradients_close(torch.load(tmp_path / "out.pt"), expected)
