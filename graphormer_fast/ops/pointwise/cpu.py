"""The pointwise operators in C++. On a CPU, torch's dropout alone takes longer than the matmuls."""

from collections.abc import Sequence

from torch import Tensor

from ..._native import C
from ..arrays import array, dropout_options, empty
from .definition import ADD_NORM, GELU, AddNorm, Gelu, result_dtype, saved_by_norm


def _add_norm(inputs: AddNorm, save: bool) -> list[Tensor]:
    out, saved = empty(inputs.residual), saved_by_norm(inputs, save)
    normalized, inverse_std = map(array, saved) if saved else (None, None)
    C.add_norm_forward(
        residual=array(inputs.residual),
        branch=array(inputs.branch),
        weight=array(inputs.weight),
        bias=array(inputs.bias),
        out=out.numpy(),
        normalized=normalized,
        inverse_std=inverse_std,
        epsilon=inputs.eps,
        **dropout_options(inputs.dropout, inputs.seed),
    )
    return [out.to(result_dtype(inputs)), *saved]


def _add_norm_backward(
    inputs: AddNorm, outputs: Sequence[Tensor], grad_out: Tensor, needs: frozenset[str]
) -> dict[str, Tensor]:
    normalized, inverse_std = map(array, outputs[1:]) if outputs[1:] else (None, None)
    grad_residual = empty(grad_out)
    grad_branch = empty(grad_out) if inputs.dropout else None
    grad_norm = None if inputs.weight is None else empty(grad_out, 2, grad_out.shape[1])
    C.add_norm_backward(
        grad_out=array(grad_out),
        weight=array(inputs.weight),
        normalized=normalized,
        inverse_std=inverse_std,
        grad_residual=grad_residual.numpy(),
        grad_branch=array(grad_branch),
        grad_norm=array(grad_norm),
        **dropout_options(inputs.dropout, inputs.seed),
    )
    found = {
        "residual": grad_residual,
        "branch": grad_residual if grad_branch is None else grad_branch,
    }
    if grad_norm is not None:
        found["weight"], found["bias"] = grad_norm.unbind()
    return {name: found[name].to(getattr(inputs, name).dtype) for name in needs}


def _gelu(inputs: Gelu, grad_out: Tensor | None) -> Tensor:
    x, out = inputs.x, empty(inputs.x)
    C.gelu(
        x=array(x),
        grad_out=array(grad_out),
        out=out.numpy(),
        **dropout_options(inputs.dropout, inputs.seed),
    )
    return out.to(x.dtype)


ADD_NORM.register("cpu", _add_norm, _add_norm_backward)
GELU.register(
    "cpu",
    forward=lambda inputs, save: [_gelu(inputs, None)],
    backward=lambda inputs, outputs, grad_out, needs: {"x": _gelu(inputs, grad_out)},
)
