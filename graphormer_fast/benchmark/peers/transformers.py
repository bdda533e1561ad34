"""transformers' own Graphormer, wherever the installed version keeps it."""

import dataclasses
import importlib
from typing import Any

from ...config import GraphormerConfig
from ..workloads import Graph


def module(part: str) -> Any:
    """`part` is "modeling", "collating" or "configuration"."""
    import transformers

    for home in ("models.deprecated.graphormer", "models.graphormer"):
        try:
            return importlib.import_module(f"transformers.{home}.{part}_graphormer")
        except ModuleNotFoundError as error:
            if not f"transformers.{home}.{part}_graphormer".startswith(str(error.name)):
                raise
    raise ImportError(f"transformers {transformers.__version__} has no Graphormer; 4.57 does")


def model(config: GraphormerConfig, weights: dict[str, Any]) -> Any:
    theirs = module("configuration").GraphormerConfig(**dataclasses.asdict(config))
    built = module("modeling").GraphormerForGraphClassification(theirs)
    built.load_state_dict(weights)
    return built


def item(graph: Graph) -> Graph:
    """transformers reads `edge_attr` alone, and needs a label."""
    return {"y": [0.0], **graph, "edge_attr": graph["edge_feat"]}


def collate(graphs: list[Graph], spatial_pos_max: int = 20) -> dict[str, Any]:
    collating = module("collating")
    items = [collating.preprocess_item(item(graph)) for graph in graphs]
    return dict(collating.GraphormerDataCollator(spatial_pos_max)(items))
