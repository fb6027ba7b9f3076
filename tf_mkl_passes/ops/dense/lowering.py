"""The specs of dense layers, and each target's kernels for them."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.config import Config
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline, unsupported
from ...targets import blocked, native
from ...targets.specs import LibraryOnly, Rename, Spec
from ...targets.table import NARROWABLE_OPS, RETIRED_OPS, Row, kernel
from ..convolution.lowering import FILTER_GRADIENT

DENSE = kernel(
    "_MklDense",
    "One or several dense layers with their epilogues, in any precision",
    NARROWABLE_OPS,
)
for _name in ("_MklPackedMatMul", "_MklProjections", "_MklSiblings", "_MklNarrowDense"):
    kernel(_name, f"An earlier form of `{DENSE}`", RETIRED_OPS)

_LAYER = (
    "`blocked` has its own kernel for a dense layer: the right side is a constant or variable "
    "matrix, and the left is not transposed. Any other product is in a fusion, or else as on "
    "`native`, where a batched one needs known ranks up to 12. No float64 or complex types"
)
_IN_A_FUSION = "A [fusion](fusions.md), or else as `native`"
ROWS = [
    Row("MatMul BatchMatMul BatchMatMulV2", DENSE, "_Mkl{}", _LAYER, True),
    Row("_FusedMatMul", DENSE, "_MklNative{}", "A known list of fused ops", True),
    Row(
        "Einsum",
        None,
        "_Mkl{}",
        "Known ranks up to 12. A product with weights becomes a dense layer instead",
        True,
        blocked_note=_IN_A_FUSION,
    ),
    Row(
        "Transpose ConjugateTranspose",
        None,
        "_Mkl{}",
        "Not of weights alone. Also float64, complex64 and complex128",
        blocked_note=_IN_A_FUSION,
    ),
]
# What a layer has unless it says otherwise. The kernel has a list of each, with an item a layer.
_LAYER_ATTRS: dict[str, Any] = {
    "activation": "None",
    "alpha": 0.0,
    "transpose_b": False,
    "stable_weights": False,
    "algorithm": "auto",
    "largest_shift": 500.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Spec):
    """[..., K] times a matrix."""

    weights: Value
    transposed: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseGradient(LibraryOnly):
    """The gradient of a dense layer's weights: `x` transposed, times the output's gradient."""


@dataclasses.dataclass(frozen=True)
class Product:
    """One convolution or dense layer of a kernel. `attrs["fused_ops"]` says what its `args` are."""

    x: Value
    weights: Value
    args: Sequence[Value]
    attrs: Mapping[str, Any]


def layers_of(node: Node) -> list[Product]:
    inputs, count = node.attr("N", 1), node.attr("layers")
    args, names, layers = iter(node.inputs[inputs + count :]), iter(node.attr("fused_ops")), []
    for i, length in enumerate(node.attr("layer_args")):
        attrs = {name: node.attr(name)[i] for name in _LAYER_ATTRS}
        attrs["fused_ops"] = [*itertools.islice(names, length)]
        own_args = [*itertools.islice(args, length)]
        layers.append(Product(node.inputs[i % inputs], node.inputs[inputs + i], own_args, attrs))
    return layers


def is_float_dense(node: Node) -> bool:
    return node.op == DENSE and node.attr("input_type") == "float32"


def layer_lists(layers: Sequence[Product]) -> tuple[list[Value], dict[str, Any]]:
    """The inputs of the layers' epilogues, and the attributes that have an item for each layer."""
    attrs: dict[str, Any] = {
        key: [x.attrs.get(key, unset) for x in layers] for key, unset in _LAYER_ATTRS.items()
    }
    attrs |= {"layers": len(layers), "layer_args": [len(layer.args) for layer in layers]}
    attrs["fused_ops"] = [name for layer in layers for name in layer.attrs.get("fused_ops", ())]
    attrs["Tweights"] = layers[0].weights.dtype.base_dtype  # type: ignore[union-attr]
    return [value for layer in layers for value in layer.args], attrs


def dense_kernel(b: Builder, layers: Sequence[Product], **quantization: Any) -> Node:
    """One kernel, with an output for each layer."""
    is_shared = all(layer.x is layers[0].x for layer in layers)
    inputs = [layer.x for layer in layers[: 1 if is_shared else None]]
    args, attrs = layer_lists(layers)
    return b.op(
        DENSE,
        [*inputs, *(layer.weights for layer in layers), *args],
        T=tf.float32,
        Ta=inputs[0].dtype.base_dtype,  # type: ignore[union-attr]
        N=len(inputs),
        num_args=len(args),
        **(quantization | attrs),
    ).node


@blocked.lower.register
def _dense(spec: Dense, config: Config) -> Build | Decline:
    if not blocked.has_stable_buffer(spec.weights):
        return unsupported("the right-hand matrix is not a constant or a variable")

    def build(b: Builder) -> Value:
        args, attrs = blocked.epilogue_inputs(b, spec.epilogue)
        attrs |= {"transpose_b": spec.transposed, "algorithm": config.algorithm}
        attrs["stable_weights"] = blocked.should_cache_packed_weights(spec.weights)
        return dense_kernel(b, [Product(spec.x, spec.weights, args, attrs)]).output

    return build


@blocked.lower.register
def _dense_gradient(spec: DenseGradient, config: Config) -> Build | Decline:
    """Lowers a dense layer's weight gradient as the filter gradient of a 1x1 convolution."""
    sizes = [value.channels or 0 for value in spec.node.inputs]

    def build(b: Builder) -> Value:
        x, gradient = (b.reshape(v, [1, 1, -1, v.channels or 0]) for v in spec.node.inputs)
        inputs = [x, b.constant([1, 1, *sizes], np.int32), gradient]
        return b.reshape(b.op(FILTER_GRADIENT, inputs, (1, 1, *sizes)), sizes)

    return build


@native.lower_kernel.register
def _native_dense(spec: Dense, config: Config) -> Build | Decline:
    x, weights, epilogue = spec.x, spec.weights, spec.epilogue
    if not epilogue and (not weights.is_constant or x.rank != 2):
        return native.rename(Rename(node=spec.node, x=x), config)
    if epilogue.affine.scales and not (weights.is_constant and epilogue.affine.constant):
        return Decline("variable-weights", "a scale folds only into constant weights")
    if not weights.is_static or x.shape is None or (x.rank != 2 and x.shape.count(None) > 1):
        return Decline("unknown-shape", "the fused kernel needs more static sizes")
    fused = native.fused_ops("MatMul", epilogue, config)
    if isinstance(fused, Decline):
        return fused
    depth, columns = weights.shape[:: -1 if spec.transposed else 1]  # type: ignore[index]
    assert depth is not None and columns is not None
    if x.rank != 2 and x.channels != depth:
        return Decline("unknown-shape", "the size of the last axis is not known")
    rows = [-1 if size is None else size for size in x.shape[:-1]]

    def build(b: Builder) -> Value:
        inputs, attrs = native.fold_epilogue(
            b, weights, epilogue, [columns, 1] if spec.transposed else [columns]
        )
        flat = x
        if x.rank != 2:
            flat = b.reshape(x, [-1, depth])
            inputs[2:] = [b.reshape(addend, [-1, columns]) for addend in inputs[2:]]
        attrs |= {"transpose_b": spec.transposed, "is_filter_const": weights.is_constant}
        product = native.kernel(
            b, "_MklNativeFusedMatMul", [flat, *inputs], fused_ops=fused, **attrs
        )
        return product if x.rank == 2 else b.reshape(product, [*rows, columns])

    return build
