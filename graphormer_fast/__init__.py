"""Graphormer, exact and fast: compiled preprocessing and fused attention without padding."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _migrations  # noqa: F401

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .batch import GraphBatch as GraphBatch
    from .config import GraphormerConfig as GraphormerConfig
    from .data.capacity import Capacity as Capacity
    from .data.collation import collate as collate
    from .data.sampler import BudgetBatchSampler as BudgetBatchSampler
    from .explanation import explain as explain
    from .frozen.freezing import freeze as freeze
    from .hosts.acceleration import accelerate as accelerate
    from .hosts.acceleration import restore as restore
    from .model import Graphormer as Graphormer
    from .modules import GraphAttnBias as GraphAttnBias
    from .modules import GraphNodeFeature as GraphNodeFeature
    from .modules import GraphormerGraphEncoderLayer as GraphormerGraphEncoderLayer
    from .modules import MultiheadAttention as MultiheadAttention
    from .molecules.chem import from_mol as from_mol
    from .molecules.chem import from_smiles as from_smiles
    from .molecules.predict.predictor import Predictor as Predictor
    from .molecules.train.run import train as train
    from .ops.attention.dense import dense_attention as dense_attention
    from .ops.attention.op import attention as attention

# Names load on first use, so that `graphormer_fast.algos` works without importing torch.
_HOMES = {
    "BudgetBatchSampler": "data.sampler",
    "Capacity": "data.capacity",
    "GraphAttnBias": "modules",
    "GraphBatch": "batch",
    "GraphNodeFeature": "modules",
    "Graphormer": "model",
    "GraphormerConfig": "config",
    "GraphormerGraphEncoderLayer": "modules",
    "MultiheadAttention": "modules",
    "Predictor": "molecules.predict.predictor",
    "accelerate": "hosts.acceleration",
    "attention": "ops.attention.op",
    "collate": "data.collation",
    "dense_attention": "ops.attention.dense",
    "explain": "explanation",
    "freeze": "frozen.freezing",
    "from_mol": "molecules.chem",
    "from_smiles": "molecules.chem",
    "restore": "hosts.acceleration",
    "train": "molecules.train.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
