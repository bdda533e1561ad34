"""`SdpaLayers` as an ONNX graph with the inputs `x` and `bias`, both of any size.

It is written node by node, since an export takes minutes and names none of the fused operators.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .sdpa import SdpaLayers

_MICROSOFT = "com.microsoft"

# The smallest and the largest input of each linear map.
Ranges = Mapping[nn.Module, tuple[float, float]]


class _Graph:
    def __init__(self, fused: bool, int8: bool, ranges: Ranges | None) -> None:
        self.fused, self.int8, self.ranges = fused, int8, ranges
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def _name(self, value: Any) -> str:
        import onnx

        if isinstance(value, str):
            return value
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        import onnx

        outputs = [f"t{len(self.nodes)}_{i}" for i in range(count)]
        names = list(map(self._name, inputs))
        self.nodes.append(onnx.helper.make_node(op, names, outputs, **attributes))
        return outputs

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def linear(self, x: str, module: Any) -> str:
        weight = module.weight.detach().T
        if self.int8:
            steps = weight.abs().amax(0) / 127
            weight = (weight / steps).round().to(torch.int8)
            zeros = torch.zeros_like(steps, dtype=torch.int8)
            if self.ranges is None:
                operands = (x, weight, steps, zeros, module.bias)
                return self.node("DynamicQuantizeMatMul", *operands, domain=_MICROSOFT)
            low, high = self.ranges[module]
            grid = np.float32((high - low) / 255), np.uint8(round(-low * 255 / (high - low)))
            x = self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)
            weight = self.node("DequantizeLinear", weight, steps, zeros, axis=1)
        return self.node("Add", self.node("MatMul", x, weight), module.bias)

    def attention(self, x: str, layer: Any) -> str:
        fused = {"domain": _MICROSOFT, "num_heads": layer.heads, "scale": layer.scale}
        if self.fused and not self.int8:
            weight, bias = layer.qkv.weight.T, layer.qkv.bias
            return self.node("Attention", x, weight, bias, "", "", "bias", **fused)
        qkv = self.several(3, "Split", self.linear(x, layer.qkv), axis=-1, num_outputs=3)
        if self.fused:
            return self.node("MultiHeadAttention", *qkv, "", "", "bias", **fused)
        width = layer.out_proj.in_features
        by_head = [0, 0, layer.heads, width // layer.heads]
        q, k, v = (
            self.node("Transpose", self.node("Reshape", part, by_head), perm=order)
            for part, order in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self.node("Mul", self.node("MatMul", q, k), np.float32(layer.scale))
        weights = self.node("Softmax", self.node("Add", scores, "bias"), axis=-1)
        mixed = self.node("Transpose", self.node("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.node("Reshape", mixed, [0, 0, width])

    def add_norm(self, x: str, branch: str, norm: Any) -> str:
        total = self.node("Add", branch, x)
        return self.node("LayerNormalization", total, norm.weight, norm.bias, epsilon=norm.eps)

    def layer(self, x: str, layer: Any) -> str:
        x = self.add_norm(x, self.linear(self.attention(x, layer), layer.out_proj), layer.attn_norm)
        hidden = self.node("Gelu", self.linear(x, layer.fc1))
        return self.add_norm(x, self.linear(hidden, layer.fc2), layer.ffn_norm)


@torch.no_grad()
def calibrate(layers: SdpaLayers, x: Tensor, bias: Tensor) -> Ranges:
    ranges = {}

    def record(module: nn.Module, inputs: tuple[Tensor]) -> None:
        ranges[module] = min(float(inputs[0].min()), 0.0), max(float(inputs[0].max()), 0.0)

    maps = [module for module in layers.modules() if isinstance(module, nn.Linear)]
    hooks = [module.register_forward_pre_hook(record) for module in maps]
    layers(x, bias)
    for hook in hooks:
        hook.remove()
    return ranges


def serialized(
    layers: SdpaLayers, fused: bool = False, int8: bool = False, ranges: Ranges | None = None
) -> bytes:
    """`fused` takes ONNX Runtime's own attention operators.

    With `int8`, weights have a scale per output. Inputs take theirs from `ranges` or, without
    those, at run time.
    """
    from onnx import TensorProto, helper

    graph, x = _Graph(fused, int8, ranges), "x"
    layer: Any
    for layer in layers.layers:
        x = graph.layer(x, layer)
    states = ["graphs", "tokens", layer.qkv.in_features]
    shapes = {"x": states, "bias": ["graphs", layer.heads, "tokens", "tokens"], x: states}
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "layers", inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid(_MICROSOFT, 1)],
        ir_version=9,
    )
    return bytes(model.SerializeToString())
