"""Refuses graphs that were made differently from those that a model was trained on.

A graph names how it was made under the key "featurization", and a config in the property of that
name. Features of different origins have the same shapes, so nothing else can tell them apart.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from .config import OGB, GraphormerConfig, featurization_name

KEY = "featurization"
# How to make the graphs that `train` uses.
_MAKERS = {
    OGB: "gf.from_smiles(smiles), or gf.from_mol(mol) without AddHs or Kekulize",
    featurization_name(OGB, canonical=True): "gf.from_smiles or gf.from_mol, and canonical=True",
}


def check_featurization(
    graphs: Iterable[Mapping[str, Any]], config: GraphormerConfig, declared: str | None = None
) -> None:
    """`declared` applies to the graphs that do not name a featurization themselves."""
    if (wanted := config.featurization) is None:
        return
    for position, graph in enumerate(graphs):
        found = graph.get(KEY)
        found = declared if found is None else found
        if found == wanted:
            continue
        problem = "does not say how it was made" if found is None else f"was made as {found!r}"
        advice = f"Make it with {_MAKERS[wanted]}. " if wanted in _MAKERS else ""
        if found is None:
            advice += (
                f"If it was made exactly so, declare that with graph | {{{KEY!r}: {wanted!r}}} or "
                f"collate(..., {KEY}={wanted!r}). PyG's from_smiles has other features than OGB's. "
            )
        raise ValueError(
            f"graph {position}: it {problem}, but the model takes graphs with the featurization "
            f"{wanted!r}. {advice}To train on other graphs, change the config's feature_set and "
            "canonical"
        )


def check_ogb(config: GraphormerConfig, source: object = "the model") -> None:
    """Refuses a model that is known not to take the graphs of `from_smiles`."""
    if config.feature_set not in (None, OGB):
        raise ValueError(
            f"{source} was trained on {config.feature_set!r} features, but molecules are read with "
            "OGB's; make such graphs yourself, and pass them to the model in Python"
        )
