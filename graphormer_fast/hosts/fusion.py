"""Recognises Graphormer's layer in a packed graph, so that the whole-layer kernels can run it."""

from typing import Any

from torch.fx import Graph, GraphModule, Node

from ..ops.description import ACTIVATIONS, Layer, LinearWeights, Norm, SelfAttention
from .arguments import Unsupported
from .matching import Matcher, Output
from .registers import take_columns
from .tracing import compile_graph, name_of, named_arguments


def _uncast(node: Any) -> Any:
    """The kernels compute activations and norms in fp32 anyway."""
    return _uncast(node.args[0]) if node.target == "to" else node


def _expect(node: Node, name: str) -> Any:
    node = _uncast(node)
    if name_of(node) != name:
        found = "attention" if "scores" in node.meta else name_of(node) or node.target
        found = "nothing" if found == "getitem" else found
        raise Unsupported(f"has {found} where Graphormer's layer has {name}")
    return node


def _dropout(node: Node) -> tuple[Node, float]:
    step = _uncast(node)
    return (step.args[0], float(step.args[1])) if name_of(step) == "dropout" else (node, 0.0)


def _activation(node: Node) -> tuple[Node, str]:
    step = _uncast(node)
    if name_of(step) not in ACTIVATIONS.keys() - {"linear"}:
        return node, "linear"
    return step.args[0], "gelu_tanh" if step.kwargs.get("approximate") == "tanh" else name_of(step)


class _Describer:
    """Each method takes a step's result, and returns its input and its part of the description."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.operands = self.graph.placeholder("operands")
        self.drops = self.graph.placeholder("drops", default_value=1.0)
        self.dtypes: set[Any] = set()

    def weight(self, node: Any, rows: Any = None) -> Node | None:
        if node is None:
            return None
        self.dtypes.add(node.meta["operand"].meta["value"].dtype)
        weight = self.graph.node_copy(node, lambda _: self.operands)
        return weight if rows is None else self.graph.call_function(take_columns, (weight, rows, 0))

    def rate(self, rate: float) -> Any:
        return rate and self.graph.call_method("__rmul__", (self.drops, rate))

    def linear(self, node: Any) -> tuple[Node, Node]:
        node, rows = node.args if node.target is take_columns else (node, None)  # joint q, k and v
        x, weight, bias = [*_expect(node, "linear").args, None][:3]
        weights = self.weight(weight, rows), self.weight(bias, rows)
        return _uncast(x), self.graph.call_function(LinearWeights, weights)

    def norm(self, node: Node) -> tuple[Node, Node]:
        given = named_arguments(_expect(node, "layer_norm"))
        x, weight, bias = given["input"], given.get("weight"), given.get("bias")
        eps = given.get("eps", 1e-5)
        if weight is None or bias is None:
            raise Unsupported("has a LayerNorm without a weight or a bias")
        return _uncast(x), self.graph.call_function(
            Norm, (self.weight(weight), self.weight(bias), eps)
        )

    def residual(self, node: Node) -> tuple[Node, Node, float, Node]:
        """The stream, the input of the branch's last projection, its dropout and the projection."""
        step = _expect(node, "add")
        if step.kwargs or not all(isinstance(x, Node) for x in step.args):
            raise Unsupported("adds something else than a branch to its residual stream")
        stream, branch = sorted(map(_uncast, step.args))
        branch, rate = _dropout(branch)
        inner, projection = self.linear(branch)
        return stream, inner, rate, projection


def describer_of(matched: Matcher) -> GraphModule:
    """A function from the whole operands, and a factor for the dropout rates, to the `Layer`.

    Raises `Unsupported` for any other kind of layer.
    """
    outputs = [x.node for x in matched.outputs if isinstance(x, Output)]
    if len(outputs) != 1:
        raise Unsupported("returns more than one state per token")
    part, scores = _Describer(), matched.scores
    is_pre = name_of(_uncast(outputs[0])) != "layer_norm"

    def norm(node: Node, comes_first: bool) -> tuple[Node, Node | None]:
        return part.norm(node) if comes_first == is_pre else (node, None)

    out, last_norm = norm(outputs[0], False)
    middle, hidden, ffn_rate, fc2 = part.residual(out)
    hidden, hidden_rate = _dropout(hidden)
    hidden, activation = _activation(hidden)
    ffn_input, fc1 = part.linear(hidden)
    ffn_input, ffn_norm = norm(ffn_input, True)
    summed, middle_norm = norm(middle, False)
    x, attended, rate, out_proj = part.residual(summed)
    if attended is not matched.attention:
        raise Unsupported("changes attention's result before its projection")
    sources, projections = zip(*map(part.linear, attended.args[1:]), strict=True)
    attention_input, attn_norm = norm(sources[0], True)
    is_wired = (ffn_input, attention_input) == (middle, x) and len(set(sources)) == 1
    if not is_wired or len(matched.token_operands) > 1 or name_of(x) != "getitem":
        raise Unsupported("is wired otherwise than Graphormer's layer")
    if rate != ffn_rate:
        raise Unsupported(
            "has another dropout rate after attention than after its feed-forward part"
        )
    if len(part.dtypes) > 1:
        raise Unsupported("has weights of several dtypes")
    if any(term.operand and term.kind in ("multiply", "weigh") for term in scores.terms):
        raise Unsupported("multiplies its attention scores or weights by a tensor")
    settings = part.rate(scores.dropout), scores.heads, float(scores.scale)
    fields = {
        "attention": part.graph.call_function(SelfAttention, (*projections, out_proj, *settings)),
        "attn_norm": attn_norm or middle_norm,
        "fc1": fc1,
        "activation": activation,
        "activation_dropout": part.rate(hidden_rate),
        "fc2": fc2,
        "ffn_norm": ffn_norm or last_norm,
        "dropout": part.rate(rate),
        "pre_norm": is_pre,
    }
    part.graph.output(part.graph.call_function(Layer, (), fields))
    return compile_graph(part.graph)
