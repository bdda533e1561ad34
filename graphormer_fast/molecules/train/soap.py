"""SOAP (Vyas et al. 2024): Adam in the eigenbases of a matrix's row and column covariances."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BETA1, _BETA2, _EPSILON = 0.95, 0.99, 1e-8
_STEPS_PER_BASIS = 20
# Finding an eigenbasis takes time cubic in the matrix's side, so larger matrices use AdamW.
_LONGEST_SIDE = 1024


def suits_soap(parameter: Tensor) -> bool:
    is_matrix = parameter.dim() == 2 and all(1 < n <= _LONGEST_SIDE for n in parameter.shape)
    return is_matrix and parameter.requires_grad


class Soap:
    """Matrices of one shape are updated as one stack, to save the overhead of many small ops."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        shapes: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            shapes.setdefault(matrix.shape, []).append(matrix)
        self._stacks = list(shapes.values())
        self._weight_decay = weight_decay
        self.state: dict[str, Any] = {"steps": 0, "stacks": [{} for _ in self._stacks]}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Updates the matrices from their gradients. The first call only finds the bases."""
        steps = self.state["steps"]
        for matrices, state in zip(self._stacks, self.state["stacks"], strict=True):
            g = torch.stack([torch.zeros_like(m) if m.grad is None else m.grad for m in matrices])
            if steps == 0:
                _start(state, g)
                continue
            left, right = state["left"], state["right"]
            rotated = left.mT @ g @ right
            state["mean"].lerp_(rotated, 1 - _BETA1)
            state["square"].lerp_(rotated.square_(), 1 - _BETA2)
            update = left @ (state["mean"] / state["square"].sqrt().add_(_EPSILON)) @ right.mT
            size = lr * (1 - _BETA2**steps) ** 0.5 / (1 - _BETA1**steps)
            torch._foreach_mul_(matrices, 1 - lr * self._weight_decay)
            torch._foreach_add_(matrices, update.unbind(), alpha=-size)
            state["rows"].baddbmm_(g, g.mT, beta=_BETA2)
            state["columns"].baddbmm_(g.mT, g, beta=_BETA2)
            if steps % _STEPS_PER_BASIS == 0:
                _update_bases(state)
        self.state["steps"] += 1


def _start(state: dict[str, Tensor], g: Tensor) -> None:
    """`g` is [matrices, rows, columns]. Both moments are kept in the rotated space."""
    state.update(rows=g @ g.mT, columns=g.mT @ g)
    state.update(mean=torch.zeros_like(g), square=torch.zeros_like(g))
    left, _, right = torch.linalg.svd(g.double())
    state.update(left=left.to(g.dtype).contiguous(), right=right.mT.to(g.dtype).contiguous())


def _update_bases(state: dict[str, Tensor]) -> None:
    """One step of power iteration per side, with the strongest directions first."""
    mean = state["left"] @ state["mean"] @ state["right"].mT
    for side, covariance, axis in (("left", "rows", 1), ("right", "columns", 2)):
        product = state[covariance] @ state[side]
        order = (state[side] * product).sum(1).argsort(dim=1, descending=True, stable=True)
        state["square"] = state["square"].take_along_dim(order.unsqueeze(3 - axis), axis)
        state[side] = torch.linalg.qr(product.take_along_dim(order[:, None], 2)).Q.contiguous()
    state["mean"] = state["left"].mT @ mean @ state["right"]
