"""The specs of element-wise ops and of concats, and each target's kernels for them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.config import Config
from ...graph.families import ACTIVATION_GRADIENTS, ACTIVATIONS
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline, unsupported
from ...targets import blocked, native
from ...targets.specs import Spec
from ...targets.table import (
    BINARY_OPS,
    CONCAT_STARTERS,
    LAYOUT_OPS,
    NARROW_WRITERS,
    ONE_FOR_ONE,
    ONLY_FUSED,
    Row,
    kernel,
)
from .steps import Step, encode, numbering

_CHEAP = (LAYOUT_OPS, NARROW_WRITERS)
AFFINE = kernel("_MklBlockedAffine", "A scale, a shift and an activation for each channel", *_CHEAP)
ACTIVATION = kernel("_MklBlockedActivation", "An activation", *_CHEAP)
CONCAT = kernel("_MklBlockedConcat", "A concat, with a scale, a shift and an activation", *_CHEAP)
FORMULA = kernel("_MklFormula", "A tree of element-wise ops in one pass", CONCAT_STARTERS)
VECTOR_MATH = kernel("_MklVectorMath", "The arithmetic that folds live batch norms")
kernel("_MklBlockedAddN", "A sum of several tensors", LAYOUT_OPS, ONE_FOR_ONE)
for _op in "Add Sub Mul Maximum SquaredDifference".split():
    kernel(f"_MklBlocked{_op}", f"The binary op `{_op}`", LAYOUT_OPS, BINARY_OPS, ONE_FOR_ONE)
NARROW_WRITERS.add("_MklBlockedAdd")

_NATIVE_AFFINE = "_MklNativeFusedBatchNormV3"
_FUSED = "Fused, or a [scale or shift](#scales-and-shifts)"
_AFTER = "after a layout-dependent op"
_fused_only = functools.partial(Row, native_note=ONLY_FUSED)
ROWS = [
    _fused_only("Add AddV2", "_MklBlockedAdd", _NATIVE_AFFINE, f"{_FUSED}, or {_AFTER}"),
    _fused_only("Sub Mul", "_MklBlocked{}", _NATIVE_AFFINE, f"{_FUSED}, or {_AFTER}"),
    _fused_only("BiasAdd RealDiv", AFFINE, _NATIVE_AFFINE, _FUSED),
    _fused_only("Maximum SquaredDifference AddN", "_MklBlocked{}", None, f"Fused, or {_AFTER}"),
    Row("Concat ConcatV2", CONCAT, None, f"An int32 axis, and only {_AFTER}"),
    _fused_only(
        " ".join(ACTIVATIONS),
        ACTIVATION,
        None,
        f"Fused, or {_AFTER}. An activation made of several ops, such as swish, needs neither. "
        "On `native`, `Relu` and `Relu6` stay stock, since oneDNN's turn NaN into 0",
    ),
    _fused_only("Erf Erfc Minimum", ACTIVATION, None, "As part of an activation, such as GELU"),
    Row(" ".join(ACTIVATION_GRADIENTS), FORMULA, None, "At least 2,048 elements"),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pointwise(Spec):
    """An epilogue on its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concat(Spec):
    parts: Sequence[Value]
    axis: Value


@blocked.lower.register
def _pointwise(spec: Pointwise, config: Config) -> Build | Decline:
    affine, activation = spec.epilogue.affine, spec.epilogue.activation
    saves_a_pass = affine.passes > 1 or (activation and activation.composed)
    if not saves_a_pass and not blocked.follows_layout_op([spec.x]):
        return blocked.PLAIN_INPUT
    return blocked.with_epilogue(AFFINE if affine else ACTIVATION, [spec.x], spec.epilogue)


@blocked.lower.register
def _concat(spec: Concat, config: Config) -> Build | Decline:
    made_here = any(blocked.buffer_owner(part).op in CONCAT_STARTERS for part in spec.parts)
    if not (made_here or blocked.follows_layout_op(spec.parts)):
        return blocked.PLAIN_INPUT
    return blocked.with_epilogue(CONCAT, [*spec.parts, spec.axis], spec.epilogue, N=len(spec.parts))


def _as_convolution(b: Builder, spec: Pointwise, fused: list[str]) -> Value:
    channels = spec.x.channels or 0
    inputs, attrs = native.fold_epilogue(
        b, b.constant(np.ones((1, 1, 1, channels)), np.float32), spec.epilogue, [channels]
    )
    attrs |= {
        "strides": [1] * 4,
        "padding": "VALID",
        "is_filter_const": True,
        "TArgs": [tf.float32],
    }
    return native.kernel(b, "_MklNativeFusedConv2D", [spec.x, *inputs], fused_ops=fused, **attrs)


@native.lower_kernel.register
def _native_pointwise(spec: Pointwise, config: Config) -> Build | Decline:
    """An affine map is a 1x1 depthwise convolution, or a batch norm of mean 0 and variance 1."""
    affine, activation, channels = spec.epilogue.affine, spec.epilogue.activation, spec.x.channels
    if not (affine.scales and affine.shifts and spec.x.rank == 4 and channels):
        return unsupported("TensorFlow's only kernel for this is a batch norm on images")
    if affine.constant:  # twice as fast as the batch norm kernel
        fused = native.fused_ops("Conv2D", spec.epilogue, config)
        return fused if isinstance(fused, Decline) else lambda b: _as_convolution(b, spec, fused)
    if activation:
        return unsupported(f"TensorFlow's batch norm kernel cannot fuse {activation.name}")

    def build(b: Builder) -> Value:
        scale, bias = affine.vectors(b)
        assert scale and bias
        statistics = [b.constant(np.full(channels, value), np.float32) for value in (0, 1)]
        attrs: dict[str, Any] = {"U": tf.float32, "epsilon": 0.0, "is_training": False}
        return native.kernel(b, _NATIVE_AFFINE, [spec.x, scale, bias, *statistics], **attrs)

    return build


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """An input of a formula, which a Tile or a BroadcastTo may expand to `shape` first."""

    value: Value
    expansion: str = "None"
    shape: Value | None = None


def formula(b: Builder, leaves: Sequence[Leaf], steps: Sequence[Step], **attrs: Any) -> Value:
    shapes = [leaf.shape for leaf in leaves if leaf.shape]
    attrs |= {"N": len(leaves), "num_shapes": len(shapes), **encode(leaves, steps)}
    attrs["expansions"] = [leaf.expansion for leaf in leaves]
    return b.op(FORMULA, [*(leaf.value for leaf in leaves), *shapes], **attrs)


def vector_math(
    b: Builder, inputs: Sequence[Value], steps: Sequence[Step], results: Sequence[Step]
) -> Node:
    numbers = numbering(inputs, steps)
    attrs = {"N": len(inputs), "M": len(results), "results": [numbers[step] for step in results]}
    return b.op(VECTOR_MATH, inputs, None, **attrs, **encode(inputs, steps)).node
