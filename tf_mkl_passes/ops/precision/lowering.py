"""Makes the int8 and bfloat16 forms of the op library's kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.config import Config
from ...graph import ops
from ...graph.families import CONVOLUTIONS, FAKE_QUANTS, INTEGER_PRODUCT, MATMULS
from ...graph.ir import Node, Value
from ...kernels import narrow
from ...rewriting.builder import Builder
from ...targets import blocked
from ...targets.table import HEAVY_OPS, KERNELS, LAYOUT_OPS, PATTERN_OPS, kernel
from ..decoding.weights import block_kernel
from ..dense.lowering import DENSE, Product, dense_kernel, layers_of
from ..elementwise.lowering import ACTIVATION

NARROW_CONVOLUTION = kernel(
    "_MklNarrowConv",
    "A convolution in [int8 or bfloat16](precision.md), with its epilogue",
    LAYOUT_OPS,
)
PATTERN_OPS.update(FAKE_QUANTS, [INTEGER_PRODUCT])
HEAVY_OPS.add(INTEGER_PRODUCT)
NATIVE_PRODUCTS = tuple(
    KERNELS[op].native or "" for op in (*CONVOLUTIONS, *MATMULS, "_FusedMatMul", "Einsum")
)

# No sum of this many products of bytes leaves 32 bits.
DEEPEST_PRODUCT = 1 << 16
_MOST_DIVISIONS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Quantization:
    """A tensor's format. In int8, byte b of channel c means (b - zero_points[c]) * scales[c]."""

    type: str
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    dynamic: bool = False  # each row or image then gets a range of its own, at run time
    is_from_model: bool = False  # the model came with these
    widens: bool = False  # an image that does not fit in them is computed in float32
    in_blocks: bool = False  # the weights have a scale for each block, and so does the input

    @classmethod
    def written_by(cls, node: Node) -> Quantization | None:
        """Returns the output quantization of a kernel that stands for a fake-quant op."""
        if node.attr("output_type", "float32") == "float32":
            return None
        scales, zero_points = (
            np.array(node.attr(f"output_{n}"), np.float32) for n in ("steps", "zeros")
        )
        return cls(node.attr("output_type"), scales, zero_points, is_from_model=True)

    def attrs(self, prefix: str) -> dict[str, Any]:
        attrs: dict[str, Any] = {f"{prefix}_type": self.type}
        if self.scales is not None:
            attrs[f"{prefix}_steps"] = self.scales.tolist()
        if self.widens:
            attrs[f"{prefix}_widens"] = True
        if self.zero_points is not None and self.zero_points.any():
            attrs[f"{prefix}_zeros"] = self.zero_points.tolist()
        return attrs


def products(node: Node) -> list[Product]:
    """The layers of a float32 convolution or dense kernel."""
    if node.op == DENSE:
        return layers_of(node)
    attrs = {name: node.attr(name) for name in node.attrs if name[0] != "_" and name != "T"}
    return [Product(node.inputs[0], node.inputs[1], node.inputs[2:], attrs)]


def input_channels(layer: Product) -> int:
    """The weights' shape must be known, here and for `depth`."""
    return (layer.weights.shape or ())[-1 if layer.attrs.get("transpose_b") else -2] or 0


def depth(layer: Product) -> int:
    """The number of terms in each of the layer's sums."""
    return math.prod(size or 0 for size in (layer.weights.shape or ())[:-2]) * input_channels(layer)


def _vectors(layer: Product) -> list[tuple[str, Value]]:
    pairs = zip(layer.attrs["fused_ops"], layer.args, strict=True)
    return [(name, value) for name, value in pairs if name != "Add"]


def _weights(layer: Product) -> np.ndarray:
    """The constant weights, with the output's channels last."""
    array = layer.weights.node.array
    return array.T if layer.attrs.get("transpose_b") else array


def _is_constant(layer: Product) -> bool:
    values = [layer.weights, *(value for _, value in _vectors(layer))]
    return all(value.is_constant and np.isfinite(value.node.array).all() for value in values)


def _grid(values: np.ndarray) -> float | None:
    """The scale of which all these are multiples that int8 holds, if there is one."""
    points = np.unique(np.append(values.astype(np.float64), 0))
    for parts in range(1, _MOST_DIVISIONS + 1):
        scale = np.diff(points).min() / parts if len(points) > 1 else 1
        whole = np.rint(points / scale)
        if whole[0] < -128 or whole[-1] > 127:
            break
        if np.abs(points / scale - whole).max() < 1e-2:
            return points @ whole / (whole @ whole) if whole.any() else 1
    return None


def _as_trained(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The integers and each column's scale, if a fake-quant op has rounded these weights."""
    shared, scales = _grid(matrix), []
    for column in matrix.T:
        if (scale := shared or _grid(column)) is None:
            return None
        scales.append(scale)
    return np.rint(matrix / scales).astype(np.int8), np.array(scales)


def _quantized(b: Builder, layer: Product, q: Quantization, means: np.ndarray | None) -> Product:
    """The layer with int8 weights, and with its epilogue in terms of their integer sums."""
    weights = _weights(layer)
    matrix = weights.reshape(-1, weights.shape[-1])
    terms = [(name, value.node.array.ravel().astype(np.float64)) for name, value in _vectors(layer)]
    scale = dict(terms).get("Scale", np.ones(matrix.shape[1]))
    bias = sum(v * scale if name == "Shift" else v for name, v in terms if name != "Scale")
    own_scales = q.scales if q.is_from_model else None
    if own_scales is not None and not np.ptp(own_scales) and (trained := _as_trained(matrix)):
        rounded = narrow.Rounded(trained[0], trained[1] * scale * own_scales[0], scale * 0)
    else:
        rounded = narrow.round_weights(matrix, scale, input_channels(layer), q.scales, means)
    vectors = [b.constant(v, np.float32) for v in (rounded.scales, bias + rounded.corrections)]
    addend = layer.args[len(terms) :]
    attrs = {name: value for name, value in layer.attrs.items() if name != "transpose_b"}
    attrs |= {"fused_ops": ["Scale", "Bias", *["Add"] * len(addend)], "num_args": 2 + len(addend)}
    attrs["largest_shift"] = float(np.finfo(np.float32).max)
    return Product(
        layer.x, b.constant(rounded.values.reshape(weights.shape)), [*vectors, *addend], attrs
    )


def _balanced(q: Quantization, layers: Sequence[Product]) -> Quantization:
    """Chooses the input channels' scales from the weights, when there are no samples.

    For live weights, the kernel does this itself.
    """
    matrices = (_weights(layer).reshape(depth(layer), -1) for layer in layers)
    scales = np.min([narrow.balancing_scales(m, input_channels(layers[0])) for m in matrices], 0)
    return q if (scales == 1).all() else dataclasses.replace(q, scales=scales)


def narrow_kernel(
    b: Builder,
    config: Config,
    node: Node,
    q: Quantization,
    means: np.ndarray | None,
    output: Quantization | None,
) -> Node:
    """The narrow form of a convolution, or of dense layers. Constant weights are quantized now."""
    if q.in_blocks:
        return block_kernel(b, node, q.type, packs_now=True)
    layers = products(node)
    is_constant, is_uncalibrated = all(map(_is_constant, layers)), q.dynamic and q.scales is None
    if is_uncalibrated and is_constant:
        q = _balanced(q, layers)
    attrs: dict[str, Any] = {**q.attrs("input"), "ranged": q.dynamic}
    attrs |= {"balances": True} if is_uncalibrated and not is_constant else {}
    if q.type == "int8" and not node.attr("depthwise"):
        if is_constant:
            layers = [_quantized(b, layer, q, means) for layer in layers]
        elif means is not None:
            attrs["input_means"] = means.tolist()
    if node.op == DENSE:
        return dense_kernel(b, layers, **attrs)
    (conv,) = layers
    attrs |= {name: value for name, value in conv.attrs.items() if name != "channel_blocked"}
    attrs["algorithm"] = config.algorithm  # a layer that must avoid Winograd may still use AMX
    if q.type == "bfloat16" and node.attr("algorithm") in ("auto", "winograd"):
        attrs["winograd"] = True
    attrs |= {"Tweights": conv.weights.dtype, **(output.attrs("output") if output else {})}
    return b.op(NARROW_CONVOLUTION, [conv.x, conv.weights, *conv.args], **attrs).node


def write_as(node: Node, quantization: Quantization) -> None:
    """Makes a cheap kernel give a narrow tensor."""
    node.attrs = node.attrs | ops.encode(node.op, **quantization.attrs("output"))


def quantize(b: Builder, x: Value, quantization: Quantization) -> Value:
    return b.op(ACTIVATION, [x], **quantization.attrs("output"))


def keras_layer(
    b: Builder, x: Value, weights: Value, divisors: Value, transposed: bool, epsilon: float
) -> Value:
    """Computes all that a quantized layer of Keras does before its bias, to the last bit."""
    layer = _integer_layer(x, weights, [divisors], fused_ops=["Scale"], transpose_b=transposed)
    return dense_kernel(b, [layer], input_type="int8", ranged=True, keras_epsilon=epsilon).output


def integer_product(b: Builder, x: Value, weights: Value, transposed: bool) -> Value:
    """The product of two int8 tensors, as float32."""
    layer = _integer_layer(x, weights, [], transpose_b=transposed)
    channels = input_channels(layer)
    signed = Quantization("int8", np.ones(channels), np.full(channels, 128.0))
    return dense_kernel(b, [layer], **signed.attrs("input")).output


def _integer_layer(x: Value, weights: Value, args: Sequence[Value], **attrs: Any) -> Product:
    # oneDNN's sums may pass through float32 before they are complete, so the own loops run it.
    attrs |= {"algorithm": "direct", "stable_weights": blocked.should_cache_packed_weights(weights)}
    return Product(x, weights, args, attrs)
