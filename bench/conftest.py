import os

import pytest
import torch

from graphormer_fast.benchmark import workloads
from graphormer_fast.benchmark.case import Settings
from graphormer_fast.config import GraphormerConfig
from graphormer_fast.molecules.io.files import MoleculeFile, example_molecules


@pytest.fixture(scope="session")
def batch_size(request):
    """Untimed, the suites only have to run, so they stay small."""
    return 4 if request.config.getoption("benchmark_disable") else 64


@pytest.fixture(scope="session")
def molecules(batch_size):
    """RDKit's NCI sample, or the file that GRAPHORMER_FAST_BENCH_FILE names."""
    pytest.importorskip("rdkit")
    path = os.environ.get("GRAPHORMER_FAST_BENCH_FILE")
    return workloads.from_file(MoleculeFile(path) if path else example_molecules(), batch_size, 3)


@pytest.fixture(scope="session")
def settings():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return lambda preset: Settings(GraphormerConfig.preset(preset), device)
