import os

# Both are read when their library loads. Spinning threads crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Both runtimes would report to their makers as soon as they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from graphormer_fast._native import C


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=C.supported_isas())
def isa(request):
    C.select_isa(request.param)
    yield request.param
    C.select_isa("")


@pytest.fixture(params=["heads", "keys"])
def attention_kernel(request):
    C.select_attention_kernel(request.param)
    yield request.param
    C.select_attention_kernel("")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def poisoned_buffers(monkeypatch):
    """Fresh outputs hold NaN, so that an element that no kernel writes is noticed."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *arguments, **options):
        tensor = new_empty(self, *arguments, **options)
        return tensor.fill_(float("nan")) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(scope="session")
def molecules():
    """1,000 real molecules, after methane, a salt and a lone ion."""
    pytest.importorskip("rdkit")
    import graphormer_fast as gf
    from graphormer_fast.benchmark.workloads import from_file
    from graphormer_fast.molecules.io.files import example_molecules

    odd = [gf.from_smiles(smiles) for smiles in ("C", "[Na+].[Cl-]", "CC(=O)[O-].[K+]")]
    return odd + from_file(example_molecules(), 1000, 1).batches[0]
