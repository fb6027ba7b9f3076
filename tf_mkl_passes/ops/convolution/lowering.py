"""The specs of convolutions, and each target's kernels for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.config import Config
from ...graph import ops
from ...graph.families import DEPTHWISE
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline, require, unsupported
from ...targets import blocked, native
from ...targets.specs import LibraryOnly, Rename, Spec
from ...targets.table import (
    CONCAT_STARTERS,
    EMPTY_UNSAFE,
    KERNELS,
    LAYOUT_OPS,
    NARROWABLE_OPS,
    STAYS_STOCK,
    SUMS_OVER_BATCH,
    Row,
    kernel,
    native_kernel,
)
from ..elementwise.lowering import FORMULA
from ..windows import Window, spatial_attr, spatial_pads

CONVOLUTION = kernel(
    "_MklBlockedConv", "A 1-D or 2-D convolution with its epilogue", LAYOUT_OPS, NARROWABLE_OPS
)
CHAIN = kernel(
    "_MklBlockedConvChain",
    "A depthwise convolution and its 1x1 neighbours",
    LAYOUT_OPS,
    NARROWABLE_OPS,
)
VOLUME = kernel("_MklVolumeConv", "A 3-D convolution with its epilogue")
TRANSPOSED = kernel(
    "_MklTransposedConv",
    "A transposed convolution with its epilogue, but no addend",
    CONCAT_STARTERS,
)
INPUT_GRADIENT = kernel("_MklConvInputGrad", "The gradient of a convolution's input")
FILTER_GRADIENT = kernel(
    "_MklConvFilterGrad", "The gradient of a filter, or of a dense layer's weights"
)
_WITH_BIAS_GRADIENT = native_kernel(
    "_MklNativeConv2DBackpropFilterWithBias", EMPTY_UNSAFE, SUMS_OVER_BATCH
)

_NATIVE = "_MklNative{}"
_STATIC = "static image and filter sizes, and no explicit padding or dilation"
_SLOW = "TensorFlow's kernel can be very slow"
ROWS = [
    Row(
        "Conv2D _FusedConv2D DepthwiseConv2dNative _FusedDepthwiseConv2dNative",
        CONVOLUTION,
        _NATIVE,
        "A known list of fused ops. On `native`: a constant filter, a known number of channels, "
        "less explicit padding than the window, and no addend",
        True,
        [EMPTY_UNSAFE],
    ),
    Row(
        "Conv3D _FusedConv3D",
        VOLUME,
        _NATIVE,
        "A known number of channels, and no groups. On `native`, a constant filter",
        True,
        [EMPTY_UNSAFE],
    ),
    Row(
        "Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput",
        INPUT_GRADIENT,
        _NATIVE,
        f"Known numbers of channels, and no groups or depth multiplier. On `native`: {_STATIC}. "
        f"As a layer at inference, the first is `{TRANSPOSED}`",
        True,
    ),
    Row(
        "Conv2DBackpropFilter",
        FILTER_GRADIENT,
        _NATIVE,
        f"Known numbers of channels, and no groups. On `native`: {_STATIC}; a window up to 11 that "
        "fits in the image and is not a strided 1x1",
        True,
    ),
    Row(
        "DepthwiseConv2dNativeBackpropFilter",
        FILTER_GRADIENT,
        _NATIVE,
        f"Known numbers of channels, and no depth multiplier. {_SLOW}",
        True,
        native_note=STAYS_STOCK,
    ),
    Row("Conv3DBackpropInputV2", None, _NATIVE, f"No groups, {_STATIC}", True),
    Row(
        "Conv3DBackpropFilterV2",
        None,
        _NATIVE,
        f"As a 2-D gradient, for a static image size and no groups. {_SLOW}",
        True,
        (),
        f"`{FILTER_GRADIENT}`",
        STAYS_STOCK,
    ),
    Row(
        "BiasAddGrad",
        FORMULA,
        _WITH_BIAS_GRADIENT,
        "Merged with a filter gradient; on `native`, only where the convolution keeps its number "
        "of channels. Otherwise a formula, from 2,048 elements",
    ),
]
_WIDEST_GRADIENT_WINDOW = 11


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conv(Window):
    filter: Value
    dilations: Sequence[int]
    depthwise: bool
    sequence: bool = False  # `x` and the result are images of one row, without that axis
    is_stock_form: bool = True  # the node itself reads `x`, padded or not, and has these dilations


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvGradient(Spec):
    """`x` is the gradient of the output of `conv`. The node's result is its image or its filter."""

    conv: Conv
    by_filter: bool
    with_bias: bool = False  # a second result is the sum of `x` for each channel


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedConv(LibraryOnly):
    """The node is an input gradient of `conv`, and `x` stands for the output's gradient."""

    conv: Conv


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chain(LibraryOnly):
    """Convolution kernels, each of which reads the one before."""

    stages: Sequence[Node]


def conv_of(node: Node) -> Conv:
    strides, dilations = spatial_attr(node, "strides"), spatial_attr(node, "dilations")
    require(node.attr("filter_format", "HWIO") == "HWIO", "the filter is not HWIO")
    padding, pads = node.attr("padding"), (0, 0) * len(strides)
    if padding == "EXPLICIT":
        padding, pads = "VALID", spatial_pads(node.attr("explicit_paddings", []))
    is_valid = len(pads) == 2 * len(strides) and padding in ("SAME", "VALID")
    require(is_valid, "the padding is not valid")
    return Conv(
        node=node,
        x=node.inputs[0],
        filter=node.inputs[1],
        strides=strides,
        dilations=dilations,
        padding=padding,
        pads=pads,
        depthwise=node.op in DEPTHWISE,
    )


def _window(conv: Conv) -> dict[str, Any]:
    return {
        name: getattr(conv, name)
        for name in ("strides", "dilations", "padding", "pads", "depthwise")
    }


def _algorithm(node: Node, config: Config) -> str:
    """Winograd leaves noise where a window of zeros or of whole numbers has an exact sum."""
    may_be_winograd = config.algorithm in ("auto", "winograd")
    return "direct" if may_be_winograd and node.exactness else config.algorithm


def forgoes_winograd(node: Node, config: Config) -> bool:
    """Whether a convolution that was just built is direct for its readers' sake."""
    if (
        node.op != CONVOLUTION
        or node.attr("sequence")
        or node.attr("algorithm") == config.algorithm
    ):
        return False
    dense = max(node.attr("strides")) == 1
    shape = node.inputs[1].shape or ()
    by_channel = node.attr("depthwise") or shape[2:3] == (1,)
    return dense and not by_channel and shape[:2] != (1, 1)


@blocked.lower.register
def _conv(spec: Conv, config: Config) -> Build | Decline:
    if len(spec.strides) == 3:
        return _volume(spec)
    # Along one axis, Winograd saves little and rounds worse.
    channel_blocked = config.layout == "channel_blocked" and not spec.sequence
    return blocked.with_epilogue(
        CONVOLUTION,
        [spec.x, spec.filter],
        spec.epilogue,
        **_window(spec),
        stable_weights=blocked.should_cache_packed_weights(spec.filter),
        algorithm="direct"
        if spec.sequence and config.algorithm == "auto"
        else _algorithm(spec.node, config),
        channel_blocked=channel_blocked,
        **({"sequence": True} if spec.sequence else {}),
    )


def _volume(spec: Conv) -> Build | Decline:
    if not spec.x.channels or (spec.filter.shape or ())[3:4] != (spec.x.channels,):
        return unsupported("it has groups, or an unknown number of channels")
    window = {name: value for name, value in _window(spec).items() if name != "depthwise"}
    stable = blocked.should_cache_packed_weights(spec.filter)
    return blocked.with_epilogue(
        VOLUME, [spec.x, spec.filter], spec.epilogue, **window, stable_weights=stable
    )


@blocked.lower.register
def _transposed(spec: TransposedConv, config: Config) -> Build | Decline:
    inputs = [spec.x, spec.conv.filter, spec.node.inputs[0]]
    stable = blocked.should_cache_packed_weights(spec.conv.filter)
    return blocked.with_epilogue(
        TRANSPOSED, inputs, spec.epilogue, **_window(spec.conv), stable_weights=stable
    )


@blocked.lower.register
def _conv_gradient(spec: ConvGradient, config: Config) -> Build | Decline:
    conv, shape = spec.conv, spec.conv.filter.shape
    if (
        shape is None
        or len(shape) != 4
        or not (shape[3] if conv.depthwise else shape[2] and conv.x.channels)
    ):
        return Decline("unknown-shape", "the numbers of channels are not known")
    if not (shape[3] == 1 if conv.depthwise else shape[2] == conv.x.channels):
        return unsupported("the op library's gradients have no groups")
    attrs: dict[str, Any] = {"T": tf.float32, **_window(conv)}
    if spec.by_filter:
        attrs["with_bias"] = spec.with_bias
    else:
        attrs["winograd"] = _algorithm(spec.node, config) in ("auto", "winograd")
    return lambda b: b.op(KERNELS[spec.node.op].blocked or "", spec.node.inputs, **attrs)


@blocked.lower.register
def _chain(spec: Chain, config: Config) -> Build | Decline:
    args = [value for node in spec.stages for value in node.inputs[1:]]
    attrs = ops.encode(CHAIN, T=tf.float32, stages=len(spec.stages), num_args=len(args))
    for i, node in enumerate(spec.stages):
        attrs |= {f"conv{i}_{name}": value for name, value in node.attrs.items() if name != "T"}
    return lambda b: b.raw(CHAIN, [spec.x, *args], attrs)


def _padding(spec: Conv, window: Sequence[int]) -> dict[str, Any] | Decline:
    if not any(spec.pads):
        return {"padding": spec.padding}
    pads = list(spec.pads)
    for axis in range(len(window) if spec.padding == "SAME" else 0):
        size = spec.x.shape and spec.x.shape[1 + axis]
        if not size:
            return Decline("unknown-shape", "SAME padding after a Pad needs a static image size")
        size, stride = size + pads[2 * axis] + pads[2 * axis + 1], spec.strides[axis]
        span = (window[axis] - 1) * spec.dilations[axis] + 1
        missing = max(0, (size - 1) // stride * stride + span - size)
        pads[2 * axis] += missing // 2
        pads[2 * axis + 1] += missing - missing // 2
    # oneDNN falls to its reference kernel when a window can lie wholly in the padding.
    if len(window) != 2 or any(pad >= window[i // 2] for i, pad in enumerate(pads)):
        return unsupported("TensorFlow's kernel is slow or wrong with this much padding")
    return {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *pads, 0, 0]}


@native.lower_kernel.register
def _native_conv(spec: Conv, config: Config) -> Build | Decline:
    if not spec.is_stock_form:
        return unsupported(
            "only the blocked target fuses the reshapes around a 1-D or dilated convolution"
        )
    weights = spec.filter.constant
    if weights is None or (spec.epilogue.affine.scales and not spec.epilogue.affine.constant):
        # With is_filter_const=false the kernel may fall to ref:any, some 400 times slower.
        return Decline("variable-weights", "TensorFlow's kernel is safe only on a constant filter")
    if not np.isfinite(weights).all():  # it skips the padding, whose zeros would give NaN
        return native.NON_FINITE
    if spec.x.channels is None:
        return Decline("unknown-shape", "the number of input channels is not known")
    spatial = weights.ndim - 2
    family = "DepthwiseConv2dNative" if spec.depthwise else f"Conv{spatial}D"
    if spatial == 3 and spec.x.channels != weights.shape[-2]:
        return unsupported("TensorFlow's Conv3D kernel has no groups")
    padding = _padding(spec, weights.shape[:spatial])
    if isinstance(padding, Decline):
        return padding
    attrs = padding | {
        "strides": [1, *spec.strides, 1],
        "dilations": [1, *spec.dilations, 1],
        "is_filter_const": True,
    }
    if not spec.epilogue:
        return lambda b: native.kernel(b, f"_MklNative{family}", [spec.x, spec.filter], **attrs)

    # The fused depthwise op has no explicit padding and few activations. As groups it has both.
    as_groups = spec.depthwise and spec.x.channels == weights.shape[2]
    family = "Conv2D" if as_groups else family
    fused = native.fused_ops(family, spec.epilogue, config)
    if isinstance(fused, Decline):
        return fused
    shape = (*weights.shape[:2], 1, weights[0, 0].size) if as_groups else weights.shape

    def build(b: Builder) -> Value:
        inputs, extra = native.fold_epilogue(
            b, b.reshape(spec.filter, shape), spec.epilogue, shape[-1:]
        )
        if family == "Conv2D":
            extra["TArgs"] = [spec.filter.dtype] * extra["num_args"]
        op = f"_MklNativeFused{family}"
        return native.kernel(b, op, [spec.x, *inputs], fused_ops=fused, **attrs, **extra)

    return build


def _avoids_reference_kernel(spec: ConvGradient) -> bool:
    conv = spec.conv
    *window, channels, multiplier = (size or 0 for size in conv.filter.shape or ())
    if channels != conv.x.channels or max(conv.dilations) > 1:
        return False
    if not spec.by_filter:
        return not conv.depthwise or multiplier == 1
    sizes = (conv.x.shape or ())[1:]
    fits = all(
        k <= min(size or 0, _WIDEST_GRADIENT_WINDOW) for k, size in zip(window, sizes, strict=False)
    )
    return fits and not conv.depthwise and len(window) == 2


@native.lower_kernel.register
def _native_conv_gradient(spec: ConvGradient, config: Config) -> Build | Decline:
    node, conv = spec.node, spec.conv
    if problem := native.padding_problem(node):
        return problem
    if not (all((conv.x.shape or [0, 0])[1:]) and conv.filter.is_static) or node.inputs[
        spec.by_filter
    ].shape != (conv.x.rank,):
        return Decline("unknown-shape", "the sizes of the image or the filter are not known")
    if not _avoids_reference_kernel(spec):
        return unsupported("TensorFlow's kernel can fall to oneDNN's very slow reference one here")
    if spec.by_filter and max((conv.filter.shape or ())[:2]) == 1 < max(conv.strides):  # type: ignore[type-var]
        return unsupported("oneDNN's AVX-512 kernel for a strided 1x1 filter overruns its buffer")
    if not spec.with_bias:
        return native.rename(Rename(node=node, x=spec.x), config)
    if conv.x.channels != spec.x.channels:
        return unsupported("TensorFlow's merged op gives the bias the input's number of channels")
    return native.as_it_is(Rename(node=node, x=spec.x), _WITH_BIAS_GRADIENT)
