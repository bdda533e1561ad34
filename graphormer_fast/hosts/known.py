"""The hosts that need no example: for each, how to spot it and a small call to it."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIZES, _NODES = (10, 4, 7), 10
_HF_NAMES = {"x": "input_nodes", "edge_input": "input_edges"}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Batch:
    """Three padded graphs with arbitrary features, for a module's device and dtype."""

    def __init__(self, module: nn.Module) -> None:
        self.like = next(x for x in module.parameters() if x.is_floating_point())
        self.generator = torch.Generator().manual_seed(0)
        is_node = torch.arange(_NODES, device="cpu") < torch.tensor(_SIZES, device="cpu")[:, None]
        self.is_node = is_node.to(self.like.device)
        self.is_pair = self.is_node[:, :, None] & self.is_node[:, None]

    def _padded(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * mask.view(*mask.shape, *[1] * (x.dim() - mask.dim()))

    def rows(self, table: Any, mask: Tensor, *shape: int) -> Tensor:
        count = table if isinstance(table, int) else table.weight.shape[0]
        size = (*mask.shape, *shape)
        x = torch.randint(1, max(count, 2), size, generator=self.generator, device="cpu")
        return self._padded(x.to(mask.device), mask)

    def floats(self, mask: Tensor, *shape: int) -> Tensor:
        x = torch.randn((*mask.shape, *shape), generator=self.generator, device="cpu")
        return self._padded(x.to(self.like), mask)


def _graphormer_batch(features: Any, biases: Any) -> dict[str, Tensor]:
    batch = _Batch(biases)
    nodes, pairs = batch.is_node, batch.is_pair
    is_token = F.pad(nodes, (1, 0), value=True)
    zeros = batch.like.new_zeros(3, _NODES + 1, _NODES + 1)
    tensors = {
        "x": batch.rows(features.atom_encoder, nodes, 2),
        "in_degree": batch.rows(features.in_degree_encoder, nodes),
        "out_degree": batch.rows(features.in_degree_encoder, nodes),
        "attn_bias": zeros.masked_fill(~is_token[:, None], -torch.inf),
        "spatial_pos": batch.rows(biases.spatial_pos_encoder, pairs),
        "edge_input": batch.rows(biases.edge_encoder, pairs, max(biases.multi_hop_max_dist, 1), 2),
        "attn_edge_type": batch.rows(biases.edge_encoder, pairs, 2),
    }
    if hasattr(features, "float_encoder"):  # Graphormer-IR
        first = next(x for x in features.float_encoder.modules() if isinstance(x, nn.Linear))
        tensors["x"] = batch.floats(nodes, first.in_features)
    return tensors


def _reference(module: Any) -> Iterator[Arguments]:
    tensors = _graphormer_batch(module.graph_node_feature, module.graph_attn_bias)
    yield (), {_HF_NAMES.get(name, name): x for name, x in tensors.items()}
    yield (tensors,), {}


def _first_release(module: Any) -> Iterator[Arguments]:
    yield (SimpleNamespace(**_graphormer_batch(module, module)),), {}


def _transformer_m(module: Any) -> Iterator[Arguments]:
    batch = _Batch(module)
    more = {
        "pos": batch.floats(batch.is_node, 3),
        "node_type_edge": batch.rows(9, batch.is_pair, 2),
    }
    yield (_graphormer_batch(module.atom_feature, module.molecule_attn_bias) | more,), {}


def _graphormer_3d(module: Any) -> Iterator[Arguments]:
    batch = _Batch(module)
    atoms, tags = (batch.rows(x, batch.is_node) for x in (module.atom_encoder, module.tag_encoder))
    yield (atoms, tags, batch.floats(batch.is_node, 3), batch.is_node), {}


def _dgl(module: Any) -> Iterator[Arguments]:
    batch = _Batch(module)
    x, bias = (
        batch.floats(batch.is_node, module.feat_size),
        batch.floats(batch.is_pair, module.num_heads),
    )
    yield (x, bias, (~batch.is_node)[:, None].repeat(1, _NODES, 1)), {}


def _chytorch(module: Any) -> Iterator[Arguments]:
    batch = _Batch(module)
    alone = torch.eye(_NODES, device=batch.like.device).long()
    distances = batch.rows(module.max_distance + 3, batch.is_pair).maximum(alone)
    yield ((batch.rows(100, batch.is_node), batch.rows(3, batch.is_node), distances),), {}


def _graph_gps(module: Any) -> Iterator[Arguments]:
    batch, attention = _Batch(module), module.attention
    x = batch.floats(batch.is_node, attention.embed_dim)[batch.is_node]
    bias = batch.floats(batch.is_pair, attention.num_heads).movedim(3, 1).flatten(0, 1)
    yield (SimpleNamespace(x=x, batch=batch.is_node.nonzero()[:, 0], attn_bias=bias),), {}


class Host(NamedTuple):
    name: str
    attributes: str
    """By which one of its modules is spotted, since people copy and rename the classes."""
    calls: Callable[[Any], Iterator[Arguments]]
    """Ways to call that module, or a model around it."""
    is_attention: bool = False
    """Whether that module is attention alone, so that the layer around it is tried first."""


HOSTS = (
    Host("microsoft/Graphormer", "graph_node_feature graph_attn_bias layers", _reference),
    Host(
        "Graphormer v1.0", "atom_encoder spatial_pos_encoder input_dropout layers", _first_release
    ),
    Host("Graphormer3D", "atom_encoder tag_encoder gbf bias_proj layers", _graphormer_3d),
    Host("Transformer-M", "atom_feature molecule_attn_bias layers", _transformer_m),
    Host("DGL", "attn_bias_type feat_size num_heads", _dgl, True),
    Host("chytorch", "embedding distance_encoders max_distance layers", _chytorch),
    Host("GraphGPS", "attention input_norm dropout mlp", _graph_gps),
)


def _is(module: nn.Module, host: Host) -> bool:
    return all(hasattr(module, name) for name in host.attributes.split())


def _call(module: nn.Module, host: Host, inner: nn.Module, way: int) -> Any:
    args, kwargs = list(host.calls(inner))[way]  # anew, since a host may change them
    return module(*args, **kwargs)


def _working_call(
    candidates: list[nn.Module], host: Host, inner: nn.Module
) -> tuple[Any, ...] | None:
    for module, way in itertools.product(candidates, (0, 1)):
        try:
            with torch.no_grad():
                _call(module, host, inner, way)
            return module, host, inner, way
        except Exception:  # an edited host, or a model that takes a batch of its own
            continue
    return None


def known_example(model: nn.Module) -> Callable[[], Any] | None:
    """Calls all known hosts in the model, each from as near as a made-up batch allows."""
    calls = []
    for name, module in model.named_modules():
        if host := next((host for host in HOSTS if _is(module, host)), None):
            path = name.split(".") if name else []
            outward = [model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1)]
            candidates = outward[1:2] * host.is_attention + outward
            calls.append(_working_call(candidates, host, module))
    return (lambda: [_call(*call) for call in calls if call]) if any(calls) else None


def name_bad_input(module: Any, forward: Any, args: Any, kwargs: Any) -> None:
    """After the reference's encoder has failed: raises a better error, if its input is at fault."""
    if not _is(module, HOSTS[0]):
        return
    given = inspect.signature(forward).bind(*args, **kwargs).arguments
    given = given["batched_data"] if isinstance(given.get("batched_data"), dict) else given
    names = {name: new if new in given else name for name, new in _HF_NAMES.items()}
    features, biases = module.graph_node_feature, module.graph_attn_bias
    edges = "edge_input" if getattr(biases, "edge_type", "") == "multi_hop" else "attn_edge_type"
    nodes = given.get(names["x"])
    if not isinstance(nodes, Tensor) or nodes.dim() != 3:
        return
    b, n, _ = nodes.shape
    for field, shape, owner, table_name in (
        ("x", (b, n), features, "atom_encoder"),
        ("in_degree", (b, n), features, "in_degree_encoder"),
        ("out_degree", (b, n), features, "out_degree_encoder"),
        ("attn_bias", (b, n + 1, n + 1), None, ""),
        ("spatial_pos", (b, n, n), biases, "spatial_pos_encoder"),
        (edges, (b, n, n), biases, "edge_encoder"),
    ):
        name, table = names.get(field, field), getattr(owner, table_name, None)
        if not isinstance(x := given.get(name), Tensor):
            continue
        if x.shape[: len(shape)] != shape:
            raise ValueError(f"{name} has shape {list(x.shape)} for {b} graphs of {n} nodes")
        if x.device != nodes.device:
            raise ValueError(f"{name} is on {x.device}, but {names['x']} is on {nodes.device}")
        if isinstance(table, nn.Embedding) and x.is_cpu and not x.is_floating_point():
            rows = table.num_embeddings
            for at in ((x < 0) | (x >= rows)).nonzero()[:1].tolist():
                hint = "; clamp it, as gf.collate's clamp_degrees does" if "degree" in name else ""
                raise ValueError(
                    f"graph {at[0]}: {name} holds {int(x[tuple(at)])}, but its embedding table "
                    f"has {rows} rows{hint}"
                )
