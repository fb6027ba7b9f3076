"""What the op families share to lower their specs to TensorFlow's own oneDNN kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.config import Config
from ..graph import ops
from ..graph.families import (
    BATCH_NORM_GRADIENTS,
    BATCH_NORMS,
    CONVOLUTION_GRADIENTS,
    QUANTIZED,
)
from ..graph.ir import Node, Value
from ..rewriting.builder import Builder
from ..rewriting.engine import Build
from ..rewriting.refusals import Decline, unsupported
from . import registry, specs
from .table import KERNELS

_COMMON = {"Elu": "Elu"}
_SWALLOW_NAN = ("Relu", "Relu6")  # oneDNN makes 0 of it
# Our name for an activation, and the kernel's. The convolutions can take an addend too, but then
# corrupt memory when two threads call them at once.
_ACTIVATIONS = {
    "Conv2D": _COMMON | {"LeakyRelu": "LeakyRelu", "Swish": "_MklSwish"},
    "Conv3D": _COMMON | {"LeakyRelu": "LeakyRelu"},
    "DepthwiseConv2dNative": _COMMON,
    "MatMul": _COMMON
    | {name: name for name in ("LeakyRelu", "Tanh", "Sigmoid")}
    | {"GeluErf": "GeluExact", "GeluTanh": "GeluApproximate"},
    "MatMul+Add": {},
}
_HIGHEST_RANKS = dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "Einsum"), 12)
_LIVE_SHIFT = Decline(
    "variable-weights",
    "a bias or mean is a variable, which may be too large to fold without losing digits",
)
NON_FINITE = Decline("non-finite", "TensorFlow's oneDNN kernel treats NaN and Inf differently")


def kernel(b: Builder, op: str, inputs: Sequence[Value], **attrs: Any) -> Value:
    return b.op(op, inputs, _kernel=registry.NAME_CHANGE, **attrs)


def fused_ops(family: str, epilogue: specs.Epilogue, config: Config) -> list[str] | Decline:
    """The kernels take a few fixed lists, each of which starts with a bias."""
    if epilogue.affine.early_shifts:
        return _LIVE_SHIFT
    if epilogue.addend and not epilogue.addend_fits:
        return Decline("unknown-shape", "the addend may broadcast")
    names = _ACTIVATIONS.get(family + "+Add" * bool(epilogue.addend))
    if names is None:
        return unsupported(f"TensorFlow's {family} kernel cannot safely fuse an add")
    fused = ["BiasAdd", "Add"] if epilogue.addend else ["BiasAdd"]
    if epilogue.activation is None:
        return fused
    if epilogue.activation.name not in names:
        return unsupported(
            f"TensorFlow's {family} kernel cannot fuse {epilogue.activation.name} here"
        )
    return NON_FINITE if config.exact_non_finite else [*fused, names[epilogue.activation.name]]


def fold_epilogue(
    b: Builder, weights: Value, epilogue: specs.Epilogue, scale_shape: Sequence[int]
) -> tuple[list[Value], dict[str, Any]]:
    """The weights times the scale, the bias, and any addend; and the attributes for those."""
    dtype = weights.dtype
    assert dtype is not None
    scale, bias = epilogue.affine.vectors(b)
    if scale is not None:
        weights = b.arithmetic("Mul", weights, b.reshape(scale, scale_shape))
    bias = bias or b.constant(np.zeros(np.prod(scale_shape)), dtype.as_numpy_dtype)
    args = [bias, *([epilogue.addend] if epilogue.addend else [])]
    alpha = epilogue.activation.alpha if epilogue.activation else 0.0
    return [weights, *args], {"num_args": len(args), "leakyrelu_alpha": alpha}


def lower(spec: specs.Spec, config: Config) -> Build | Decline:
    activation = spec.epilogue.activation
    if activation is None or activation.name not in _SWALLOW_NAN:
        return lower_kernel(spec, config)
    # The stock op runs after the kernel, in place.
    epilogue = dataclasses.replace(spec.epilogue, activation=None)
    build = lower_kernel(dataclasses.replace(spec, epilogue=epilogue), config)
    if isinstance(build, Decline):
        return build

    def activated(b: Builder) -> Value:
        result = build(b)
        result.shape = result.shape or spec.epilogue.shape
        return b.op(activation.name, [result], result.shape)

    return activated


@functools.singledispatch
def lower_kernel(spec: specs.Spec, config: Config) -> Build | Decline:
    return unsupported("TensorFlow has no oneDNN kernel for this form of the op")


def padding_problem(node: Node) -> Decline | None:
    ignored = node.op in CONVOLUTION_GRADIENTS and node.attr("padding") == "EXPLICIT"
    return (
        Decline("explicit-padding", "TensorFlow's gradient kernels ignore it") if ignored else None
    )


@lower_kernel.register
def rename(spec: specs.Rename, config: Config) -> Build | Decline:
    node = spec.node
    op = KERNELS[node.op].native
    if op is None or not KERNELS[node.op].is_rename:
        return unsupported("TensorFlow has no oneDNN kernel for this op on its own")
    if node.op in ("Softmax", "MaxPool3D") or (node.op == "MaxPool" and config.exact_non_finite):
        return NON_FINITE
    if highest := _HIGHEST_RANKS.get(node.op):
        ranks = [value.rank for value in (*node.inputs, node.output)]
        if None in ranks:
            return Decline("unknown-shape", f"the rank may be above the kernel's {highest}")
        if any((rank or 0) > highest for rank in ranks):
            return unsupported(f"TensorFlow's kernel takes ranks up to {highest}")
    if node.op == "BatchMatMulV2" and _may_overrun(*node.inputs):
        return unsupported("TensorFlow 2.20's kernel writes past its buffer for such a batch")
    if node.op in (*BATCH_NORMS, *BATCH_NORM_GRADIENTS) and len(node.attr("data_format")) != 4:
        return unsupported("TensorFlow's batch norm kernel takes only images")
    return as_it_is(spec, op)


def _may_overrun(left: Value, right: Value) -> bool:
    """Whether one matrix may multiply a whole batch that has an inner axis of size 1."""
    is_one_matrix = {*(right.shape or ())[:-2]} <= {1, None}
    return is_one_matrix and not {1, None}.isdisjoint((left.shape or ())[1:-2])


def as_it_is(spec: specs.Rename, op: str) -> Build:
    node, declared = spec.node, {attr.name for attr in ops.definition(op).attr}
    attrs = {name: value for name, value in node.attrs.items() if name in declared}
    label = registry.QUANTIZED if node.op in QUANTIZED else registry.NAME_CHANGE
    attrs |= ops.encode(op, _kernel=label, **spec.attrs)
    return lambda b: b.raw(op, node.inputs, attrs)
