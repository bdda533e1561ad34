"""The one configuration that drives both `collate` and the model."""

import json
import math
from dataclasses import MISSING, FrozenInstanceError, asdict, dataclass, fields
from numbers import Integral, Real
from typing import Any

from .dialects import DIALECTS
from .limits import MAX_HEAD_DIM, NODE_LIMIT, UNREACHABLE

ACTIVATIONS = ("gelu", "gelu_new", "gelu_accurate", "gelu_fast", "relu", "silu", "tanh", "linear")
# Other names that transformers has for the same functions.
_ACTIVATION_ALIASES = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_python_tanh": "gelu_new",
}
PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
# The feature set of the Open Graph Benchmark's molecules, which `from_smiles` gives.
OGB = "ogb"

# Layers, width and heads.
PRESETS = {
    "slim": (12, 80, 8),
    "small": (6, 512, 32),
    "base": (12, 768, 32),
    "large": (24, 1024, 32),
}

_MAY_BE_ZERO = ("num_hidden_layers", "num_trans_layers_to_freeze", "spatial_pos_max")
_PROBABILITIES = ("dropout", "attention_dropout", "activation_dropout", "layerdrop")
# A batch is valid for every config that agrees on these.
_COLLATION_FIELDS = (
    "dialect",
    "edge_type",
    "multi_hop_max_dist",
    "spatial_pos_max",
    "num_atoms",
    "num_edges",
    "num_in_degree",
    "num_out_degree",
    "num_spatial",
    "clamp_degrees",
)


def featurization_name(feature_set: str, canonical: bool) -> str:
    return f"{feature_set}-canonical" if canonical else feature_set


@dataclass(frozen=True, kw_only=True)
class GraphormerConfig:
    """The fields of transformers' config with its defaults, then ours; see docs/api.md."""

    num_classes: int = 1
    num_atoms: int = 512 * 9
    num_edges: int = 512 * 3
    num_in_degree: int = 512
    num_out_degree: int = 512
    num_spatial: int = 512
    num_edge_dis: int = 128
    multi_hop_max_dist: int = 5
    spatial_pos_max: int = 1024
    edge_type: str = "multi_hop"
    num_hidden_layers: int = 12
    embedding_dim: int = 768
    ffn_embedding_dim: int = 768
    num_attention_heads: int = 32
    dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    layerdrop: float = 0.0
    encoder_normalize_before: bool = False
    pre_layernorm: bool = False
    apply_graphormer_init: bool = False
    activation_fn: str = "gelu"
    embed_scale: float | None = None
    num_trans_layers_to_freeze: int = 0
    bias: bool = True
    problem_type: str | None = None

    dialect: str = "fairseq"
    clamp_degrees: bool = False
    clamp_distances: bool = False
    directed_degrees: bool | None = None
    node_limit: int = NODE_LIMIT
    target_mean: tuple[float, ...] | None = None
    target_std: tuple[float, ...] | None = None
    target_names: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    feature_set: str | None = None
    canonical: bool = False

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> "GraphormerConfig":
        """One of the paper's sizes: "slim", "small", "base" or "large"."""
        if name not in PRESETS:
            raise ValueError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
        layers, width, heads = PRESETS[name]
        values: dict[str, Any] = {
            "num_hidden_layers": layers,
            "embedding_dim": width,
            "ffn_embedding_dim": width,
            "num_attention_heads": heads,
            "dropout": 0.0,
            "encoder_normalize_before": True,
            "apply_graphormer_init": True,
        }
        return cls(**(values | overrides))

    def to_dict(self) -> dict[str, Any]:
        """The fields by name. The loggers of transformers' `Trainer` call this."""
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, self._checked(field.name, field.type))
        choices = {
            "dialect": tuple(DIALECTS),
            "activation_fn": ACTIVATIONS,
            "problem_type": (None, *PROBLEM_TYPES),
        }
        for name, allowed in choices.items():
            self._require(getattr(self, name) in allowed, name, f"must be one of {allowed}")
        for name in _PROBABILITIES:
            self._require(0 <= getattr(self, name) <= 1, name, "must be between 0 and 1")
        heads = self.num_attention_heads
        self._require(
            self.embedding_dim % heads == 0 and self.embedding_dim // heads <= MAX_HEAD_DIM,
            "embedding_dim",
            f"must be num_attention_heads ({heads}) times a head dim of 1 to {MAX_HEAD_DIM}",
        )
        most_hops = min(self.num_edge_dis, UNREACHABLE)
        self._require(
            self.hops <= most_hops, "multi_hop_max_dist", f"exceeds num_edge_dis or {most_hops}"
        )
        self._require(
            self.num_trans_layers_to_freeze <= self.num_hidden_layers,
            "num_trans_layers_to_freeze",
            "exceeds num_hidden_layers",
        )
        for name in ("num_in_degree", "num_out_degree", "num_spatial"):
            self._require(getattr(self, name) >= 2, name, "leaves no row beside the padding")
        self._require(
            (self.target_mean is None) == (self.target_std is None),
            "target_std",
            "and target_mean must be given together",
        )
        self._require(min(self.target_std or [1]) > 0, "target_std", "must be positive")

    def _checked(self, name: str, kind: Any) -> Any:
        """The field's value as a plain Python value of its declared type."""
        value = getattr(self, name)
        if value is None and isinstance(None, kind if kind in (int, bool, float, str) else object):
            return None
        if name in ("target_mean", "target_std"):
            values = [value] if isinstance(value, Real) else list(value)
            self._require(
                len(values) == self.num_classes and all(map(math.isfinite, values)),
                name,
                f"must be {self.num_classes} finite numbers, one per class",
            )
            return tuple(map(float, values))
        if name in ("target_names", "class_names"):
            names = (value,) if isinstance(value, str) else tuple(value)
            # A multiclass model has one target, and an output per class.
            count = 1 if name == "target_names" and self.class_names else self.num_classes
            self._require(
                all(isinstance(x, str) for x in names) and len(set(names)) == len(names) == count,
                name,
                f"must be {count} different strings",
            )
            return names
        if name == "activation_fn" and isinstance(value, str):
            return _ACTIVATION_ALIASES.get(value, value)
        if kind in (str, str | None, bool, bool | None):
            if isinstance(value, kind):
                return value
        elif kind is int:
            if isinstance(value, Integral) and not isinstance(value, bool):
                least = 0 if name in _MAY_BE_ZERO else 1
                self._require(least <= int(value) < 2**31, name, f"must be {least} to 2^31 - 1")
                return int(value)
        elif isinstance(value, Real):
            self._require(math.isfinite(value), name, "must be finite")
            return float(value)
        raise TypeError(f"{name} = {value!r} is not of type {getattr(kind, '__name__', kind)}")

    def _require(self, condition: bool, name: str, problem: str) -> None:
        if not condition:
            raise ValueError(f"{name} = {getattr(self, name)!r} {problem}")

    @property
    def multi_hop(self) -> bool:
        return self.edge_type == "multi_hop"

    @property
    def hops(self) -> int:
        """How many edges of a path the model encodes."""
        return self.multi_hop_max_dist if self.multi_hop else 1

    @property
    def featurization(self) -> str | None:
        """What graphs must have under "featurization", or None if the model takes any graph."""
        if self.feature_set is None and not self.canonical:
            return None
        return featurization_name(self.feature_set or OGB, self.canonical)

    @property
    def signature(self) -> tuple[tuple[str, Any], ...]:
        """The settings that a batch depends on, as pairs of name and value."""
        return (
            *[(name, getattr(self, name)) for name in _COLLATION_FIELDS],
            ("directed_degrees", bool(self.directed_degrees)),
            ("featurization", self.featurization),
        )


def _refuse_changes(config: GraphormerConfig, name: str, value: Any) -> None:
    """Allows setting a field to its current value, which Lightning does to every dataclass."""
    if getattr(config, name, MISSING) != value:
        raise FrozenInstanceError(f"cannot change {name}; use dataclasses.replace(config, ...)")


GraphormerConfig.__setattr__ = _refuse_changes  # type: ignore[assignment, method-assign]
