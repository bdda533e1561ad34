"""Recognises Graphormer's layer in a program, so that the whole-layer kernels can run. Internal."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.description import ACTIVATIONS, Layer, LinearWeights, Norm, SelfAttention
from .calls import Declined
from .program import Apply, Attend, Output, Program, Rows, Side


class _Weight(NamedTuple):
    side: Side
    rows: Rows | None = None
    """Of a joint projection."""


class _Matcher:
    def __init__(self, program: Program) -> None:
        self.program = program

    def is_whole(self, rows: Any) -> bool:
        return isinstance(rows, Rows) and (
            rows.columns == tuple(range(self.program.widths[rows.registers[0]]))
            and len(rows.registers) == 1
        )

    def step(self, rows: Any, *names: str) -> Any:
        step = self.program.steps.get(rows.registers[0]) if self.is_whole(rows) else None
        if not isinstance(step, Apply) or step.name not in names:
            return None
        is_grouped = step.group is not None and step.group != len(step.args[0].columns)
        return None if is_grouped else step

    def expect(self, rows: Any, name: str) -> Any:
        if step := self.step(rows, name):
            return step
        found = self.program.steps.get(rows.registers[0]) if isinstance(rows, Rows) else None
        has = getattr(found, "name", "attention" if found else "nothing")
        raise Declined(f"has {has} where Graphormer's layer has {name}")

    def dropout(self, rows: Rows) -> tuple[Rows, float]:
        step = self.step(rows, "dropout")
        return (step.args[0], float(step.args[1])) if step else (rows, 0.0)

    def affine(self, rows: Rows) -> tuple[Rows, Any]:
        part = None
        if len(rows.registers) == 1 and not self.is_whole(rows):
            width = self.program.widths[rows.registers[0]]
            rows, part = Rows(rows.registers, tuple(range(width))), rows
        args: Any = (*self.expect(rows, "linear").args, None)
        x, weight, bias = args[:3]
        weights: Any = _Weight(weight, part), bias and _Weight(bias, part)
        return x, LinearWeights(*weights)

    def norm(self, rows: Rows) -> tuple[Rows, Any]:
        args: Any = self.expect(rows, "layer_norm").args
        args += (None, None, None, None, 1e-5)[len(args) :]
        x, _, weight, bias, eps = args[:5]
        if weight is None or bias is None:
            raise Declined("has a LayerNorm without a weight or a bias")
        weights: Any = _Weight(weight), _Weight(bias)
        return x, Norm(weights[0], weights[1], eps)

    def residual(self, rows: Rows) -> tuple[Rows, Rows, float, Any]:
        """The stream, the input of the branch's last projection, its dropout and the projection."""
        step = self.expect(rows, "add")
        if step.kwargs or not all(map(self.is_whole, step.args)):
            raise Declined("adds something else than a branch to its residual stream")
        stream, branch = sorted(step.args, key=lambda rows: rows.registers)
        branch, rate = self.dropout(branch)
        inner, affine = self.affine(branch)
        return stream, inner, rate, affine

    def activation(self, rows: Rows) -> tuple[Rows, str]:
        step = self.step(rows, *ACTIVATIONS)
        if step is None:
            return rows, "linear"
        is_tanh = step.kwargs.get("approximate") == "tanh"
        return step.args[0], "gelu_tanh" if is_tanh else step.name


def sketch_layer(program: Program) -> Layer:
    """The description with placeholders for its weights. Declines any other kind of layer."""
    match = _Matcher(program)
    outputs = [output for output in program.outputs if isinstance(output, Output)]
    if len(outputs) != 1:
        raise Declined("returns more than one state per token")
    out = outputs[0].rows
    is_pre = not match.step(out, "layer_norm")

    def post(rows: Rows) -> tuple[Rows, Any]:
        return (rows, None) if is_pre else match.norm(rows)

    def pre(rows: Rows) -> tuple[Rows, Any]:
        return match.norm(rows) if is_pre else (rows, None)

    out, last_norm = post(out)
    middle, hidden, ffn_rate, contract = match.residual(out)
    hidden, hidden_rate = match.dropout(hidden)
    hidden, activation = match.activation(hidden)
    ffn_input, expand = match.affine(hidden)
    ffn_input, ffn_norm = pre(ffn_input)
    summed, middle_norm = post(middle)
    x, attended, rate, out_projection = match.residual(summed)
    attend = program.steps.get(attended.registers[0])
    if not isinstance(attend, Attend) or not match.is_whole(attended):
        raise Declined("changes attention's result before its projection")
    (source, q), (k_source, k), (v_source, v) = map(match.affine, attend[:3])
    attention_input, attention_norm = pre(source)
    is_wired = (ffn_input, attention_input, k_source, v_source) == (middle, x, source, source)
    if not is_wired or x.registers != (0,) or not match.is_whole(source):
        raise Declined("is wired otherwise than Graphormer's layer")
    if rate != ffn_rate:
        raise Declined("has another dropout rate after attention than after its feed-forward part")
    if any(term.operand and term.kind in ("multiply", "divide") for term in attend.terms):
        raise Declined("multiplies its attention scores by a tensor")
    return Layer(
        attention=SelfAttention(
            q, k, v, out_projection, float(attend.dropout_p), attend.heads, float(attend.scale)
        ),
        attn_norm=attention_norm or middle_norm,
        fc1=expand,
        activation=activation,
        activation_dropout=hidden_rate,
        fc2=contract,
        ffn_norm=ffn_norm or last_norm,
        dropout=rate,
        pre_norm=is_pre,
    )


def with_weights(sketch: Any, operand: Callable[[Side], Tensor], dropout: bool) -> Layer:
    """The sketch with its tensors, and with its rates or none."""

    def weight(part: Any) -> Any:
        if part is None:
            return None
        return operand(part.side) if part.rows is None else part.rows.take(operand(part.side), 0)

    def affine(part: Any) -> LinearWeights:
        return LinearWeights(weight(part.weight), weight(part.bias))

    def norm(part: Any) -> Norm:
        return Norm(weight(part.weight), weight(part.bias), part.eps)

    attention = sketch.attention
    q, k, v, out = map(affine, attention[:4])
    return Layer(
        attention=SelfAttention(
            q, k, v, out, attention.dropout * dropout, attention.heads, attention.scale
        ),
        attn_norm=norm(sketch.attn_norm),
        fc1=affine(sketch.fc1),
        activation=sketch.activation,
        activation_dropout=sketch.activation_dropout * dropout,
        fc2=affine(sketch.fc2),
        ffn_norm=norm(sketch.ffn_norm),
        dropout=sketch.dropout * dropout,
        pre_norm=sketch.pre_norm,
    )
