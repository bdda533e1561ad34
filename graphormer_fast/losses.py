"""The loss that the model returns beside its logits when it is given labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .config import GraphormerConfig

# The label that torch's `cross_entropy`, and transformers, treat as missing.
IGNORE_INDEX = -100


def _problem_type(config: GraphormerConfig, labels: Tensor) -> str:
    """The config's `problem_type`, or else the one that transformers would infer."""
    if config.problem_type is not None:
        return config.problem_type
    if config.num_classes == 1 or config.target_mean is not None:
        return "regression"
    return "single_label_classification" if labels.shape[1] == 1 else "multi_label_classification"


def compute_loss(
    logits: Tensor, labels: Tensor, config: GraphormerConfig, graph_mask: Tensor | None = None
) -> Tensor:
    """The mean squared error or cross-entropy of logits [graphs, classes], over the known labels.

    A label is unknown if it is NaN, if its graph is False in `graph_mask` [graphs], or, in
    classification, if it is -100.
    """
    graphs, classes = logits.shape
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = labels[:, None] if labels.dim() == 1 else labels
    problem = _problem_type(config, labels)
    one_class = problem == "single_label_classification"
    shape = (graphs, 1 if one_class else classes)
    if labels.shape != shape:
        raise ValueError(f"labels for {problem} must be {list(shape)}, not {list(labels.shape)}")
    labels = labels.to(logits.dtype)
    known = ~labels.isnan()
    if problem != "regression":
        known = known & (labels != IGNORE_INDEX)
    if graph_mask is not None:
        known = known & graph_mask[:, None]
    targets = labels.masked_fill(~known, 0)
    if one_class:
        torch._assert_async((targets == targets.round()).all(), "a class must be a whole number")
        losses = F.cross_entropy(logits, targets[:, 0].long(), reduction="none")[:, None]
    elif problem == "regression":
        losses = (logits - targets).square()
    else:
        torch._assert_async(
            ((targets >= 0) & (targets <= 1)).all(),
            'labels must be 0 to 1; for other numbers, set problem_type="regression"',
        )
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (losses * known).sum() / known.sum().clamp(min=1)
