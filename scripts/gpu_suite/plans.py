"""What a report times: the short plan, the full one, and the full one at tiny sizes."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import torch

import graphormer_fast as gf

PRESETS = {name: gf.GraphormerConfig.preset(name) for name in ("slim", "base")}
PRESETS["tiny"] = gf.GraphormerConfig.preset(
    "slim",
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "multi_hop_max_dist"), 1),
    **dict.fromkeys(("embedding_dim", "ffn_embedding_dim", "num_in_degree", "num_out_degree"), 16),
    **dict.fromkeys(("num_atoms", "num_edges"), 512),
)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Graphs(NamedTuple):
    """Batches from a file or, without one, of synthetic molecules with a `median` size."""

    kind: str
    batch_size: int
    median: float
    file: Path | None

    def __str__(self) -> str:
        return f"{self.batch_size} {'' if self.file else 'synthetic '}{self.kind}"


class Setup(NamedTuple):
    preset: str
    dtype: str
    graphs: Graphs

    def __str__(self) -> str:
        return ", ".join(map(str, self))


class LaunchOptions(NamedTuple):
    """Triton's options for the attention kernels, under Triton's names."""

    num_warps: int
    maxnreg: int
    num_stages: int

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._asdict().items())


@dataclasses.dataclass
class Plan:
    models: list[Setup]
    """The most wanted comes first, in case the time runs out."""
    hosts: list[Setup]
    attention: list[Setup]
    sweep: list[LaunchOptions]
    compiled_peers: bool
    batches: int = 2
    seconds: float = 0.5


def choose(full: bool, rehearsal: bool, molecules: Path | None, peptides: Path | None) -> Plan:
    if rehearsal:
        tiny = Setup("tiny", "bf16", Graphs("molecules", 2, 4, molecules))
        sweep = [LaunchOptions(1, 128, 2)] if full else []
        return Plan([tiny], [tiny] if full else [], [tiny], sweep, full, batches=1, seconds=0)
    few, usual, many = (Graphs("molecules", size, 23.3, molecules) for size in (64, 256, 1024))
    if not full:
        models = [Setup("base", "bf16", graphs) for graphs in (usual, few)]
        return Plan(models, [], models[:1], [], compiled_peers=False)
    large, usual_pairs = Graphs("peptides", 64, 136, peptides), [("base", "bf16"), ("slim", "fp32")]
    every_pair = [*usual_pairs, ("slim", "bf16"), ("base", "fp32")]
    return Plan(
        models=[Setup(*pair, graphs) for pair in every_pair for graphs in (usual, large, many)],
        hosts=[Setup(*pair, usual) for pair in usual_pairs],
        attention=[Setup(*pair, graphs) for graphs in (usual, large) for pair in usual_pairs],
        sweep=[LaunchOptions(*x) for x in itertools.product((1, 2, 4, 8), (128, 168, 255), (1, 2))],
        compiled_peers=True,
    )
