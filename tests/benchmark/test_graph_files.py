import numpy as np
import pytest
import torch

from graphormer_fast.benchmark.workloads import graph_files

# A path of three nodes, a lone node, and a directed pair with a self-loop.
ARRAYS = {
    "node_ptr": np.array([0, 3, 4, 6]),
    "edge_ptr": np.array([0, 4, 4, 6]),
    "edge_index": np.array([[0, 1, 1, 2, 0, 1], [1, 0, 2, 1, 1, 1]], np.int16),
    "node_label": np.array([5, 6, 7, 8, 9, 9], np.int16),
}


def by_size(path):
    graphs = sorted(graph_files.load(path, 8, 1).batches[0], key=lambda graph: graph["num_nodes"])
    return [{key: np.asarray(value).tolist() for key, value in graph.items()} for graph in graphs]


def test_arrays(tmp_path, bench):
    np.savez(path := tmp_path / "graphs.npz", **ARRAYS)
    graphs = by_size(path)
    assert [graph["node_feat"] for graph in graphs] == [[[8]], [[9], [9]], [[5], [6], [7]]]
    assert [graph["edge_index"] for graph in graphs[:2]] == [[[], []], [[0, 1], [1, 1]]]
    cases = bench("--file", path, "--only", "inference", "--peers", "reference", "sdpa")
    assert len(cases) == 3 and all(one["error"] < 1e-5 for case in cases for one in case.values())


@pytest.mark.parametrize("sources", [np.zeros(519, int), np.arange(519)], ids=["hub", "path"])
def test_degrees_and_distances_beyond_the_tables(tmp_path, bench, sources):
    edge_index = np.stack([sources, np.arange(1, 520)])
    np.savez(
        path := tmp_path / "g.npz", node_ptr=[0, 520], edge_ptr=[0, 519], edge_index=edge_index
    )
    assert len(bench("--file", path, "--shape", "1x4", "--only", "inference", "--peers")) == 3


def test_saved_pyg_graphs(tmp_path, bench, capsys):
    data = pytest.importorskip("torch_geometric.data").Data
    ring = torch.tensor([[0, 1, 2], [1, 2, 0]])
    path = tmp_path / "graphs.pt"
    torch.save(
        [
            data(torch.eye(4)[[2, 0, 3]], ring, torch.rand(3, 2)),
            data(torch.eye(4), ring, torch.rand(3, 2)),
        ],
        path,
    )
    first, second = by_size(path)
    assert first["node_feat"] == [[2], [0], [3]] and first["edge_feat"] == [[1]] * 3
    assert second["num_nodes"] == 4 and second["edge_index"] == ring.tolist()
    notes = capsys.readouterr().err
    assert "x is one-hot" in notes and "edge_attr does not hold small whole numbers" in notes

    torch.save(
        [data(edge_index=ring, num_nodes=7), data(edge_index=ring), {"edge_index": ring[:, :1]}],
        path,
    )
    assert [graph["num_nodes"] for graph in by_size(path)] == [2, 3, 7]

    torch.save([data(torch.arange(36).view(3, 12), ring, torch.arange(15).view(3, 5))], path)
    assert bench("model", "--file", path, "--shape", "2x4", "--only", "inference", "--peers")


def test_a_saved_file_runs_no_code(tmp_path, refusal):
    class Writes:
        def __reduce__(self):
            return np.save, (str(tmp_path / "written"), 1)

    torch.save([Writes()], tmp_path / "graphs.pt")
    np.savez(tmp_path / "graphs.npz", **ARRAYS | {"node_label": np.array([Writes()])})
    assert "graph 0 is neither" in refusal("--file", tmp_path / "graphs.pt")
    assert "cannot take graphs from" in refusal("--file", tmp_path / "graphs.npz")
    assert not (tmp_path / "written.npy").exists()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"node_ptr": None}, "lacks node_ptr"),
        ({"node_ptr": [0, 3, 4, 7]}, "node_ptr must rise from 0 to 6"),
        ({"edge_ptr": [0, 5, 4, 6]}, "edge_ptr must rise from 0 to 6"),
        ({"edge_ptr": [0, 6]}, r"\[graphs \+ 1\]"),
        ({"node_ptr": [0, 3, 3, 6]}, "graph 1: num_nodes is 0"),
        ({"edge_ptr": [0, 2, 2, 6]}, "graph 2: edge_index names a node outside 0 to 1"),
    ],
)
def test_bad_arrays(tmp_path, change, message):
    arrays = {key: value for key, value in (ARRAYS | change).items() if value is not None}
    np.savez(tmp_path / "graphs.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        graph_files.load(tmp_path / "graphs.npz", 8, 1)


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
@pytest.mark.parametrize("content", [b"", b"smiles\nCC\n", b"PK\x03\x04 cut short"])
def test_files_of_another_kind(tmp_path, refusal, suffix, content):
    (path := tmp_path / f"graphs{suffix}").write_bytes(content)
    assert f"cannot take graphs from {path}" in refusal("--file", path)


def test_no_graph_of_the_size(tmp_path, refusal):
    np.savez(path := tmp_path / "graphs.npz", **ARRAYS)
    assert "no valid graph of 23 nodes" in refusal("--file", path, "--nodes", 23)
