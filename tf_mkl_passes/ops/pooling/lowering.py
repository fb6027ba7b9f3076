"""The specs of pools, and each target's kernels for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...base.config import Config
from ...graph.families import MAX_POOLS
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline, refuse, unsupported
from ...targets import blocked, native
from ...targets.specs import LibraryOnly, Rename, Spec
from ...targets.table import EMPTY_UNSAFE, LAYOUT_OPS, NARROW_WRITERS, STAYS_STOCK, Row, kernel
from ..windows import Window, spatial_attr

MAX_POOL = kernel("_MklBlockedMaxPool", "A max pool", LAYOUT_OPS, NARROW_WRITERS)
AVERAGE_POOL = kernel("_MklBlockedAvgPool", "An average pool", LAYOUT_OPS, NARROW_WRITERS)
GLOBAL_MAX = kernel("_MklBlockedGlobalMaxPool", "The maximum over an image", LAYOUT_OPS)
GLOBAL_AVERAGE = kernel("_MklBlockedGlobalAvgPool", "The mean over an image", LAYOUT_OPS)
MAX_POOL_GRADIENT = kernel("_MklMaxPoolGradient", "The gradient of a max pool")

_NATIVE = "_MklNative{}"
_WINDOW = "A window and stride of 1 on batch and channels, and no explicit padding"
ROWS = [
    Row("MaxPool AvgPool", "_MklBlocked{}", _NATIVE, _WINDOW, True, [EMPTY_UNSAFE]),
    Row("AvgPool3D", None, _NATIVE, _WINDOW, True, [EMPTY_UNSAFE]),
    Row(
        "Mean",
        GLOBAL_AVERAGE,
        "_MklNativeAvgPool",
        "Over the height and width of a rank-4 image, whose size is static on `native`. "
        "Or as part of a norm",
    ),
    Row("Max", GLOBAL_MAX, None, "Over the height and width of a rank-4 image"),
    Row(
        "MaxPoolGrad",
        MAX_POOL_GRADIENT,
        _NATIVE,
        f"{_WINDOW}. TensorFlow's oneDNN kernel differs on NaN",
        True,
        native_note=STAYS_STOCK,
    ),
    Row("AvgPoolGrad AvgPool3DGrad", None, _NATIVE, _WINDOW, True),
    Row(
        "MaxPool3D MaxPool3DGrad",
        None,
        _NATIVE,
        "TensorFlow's oneDNN kernel loses NaN, and passes the gradient to only one of equal maxima",
        True,
        (),
        STAYS_STOCK,
        STAYS_STOCK,
    ),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool(Window):
    kind: str  # Max or Avg
    window: Sequence[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlobalPool(Spec):
    kind: str
    keep_dims: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxPoolGradient(LibraryOnly):
    pool: Pool


def pool_of(node: Node) -> Pool:
    window, strides = spatial_attr(node, "ksize"), spatial_attr(node, "strides")
    if node.attr("padding") not in ("SAME", "VALID"):
        refuse("unsupported", "the kernels have no explicit padding for pools")
    return Pool(
        node=node,
        x=node.inputs[0],
        kind="Max" if node.op in MAX_POOLS else "Avg",
        window=window,
        strides=strides,
        padding=node.attr("padding"),
        pads=(0, 0) * len(window),
    )


@blocked.lower.register
def _pool(spec: Pool, config: Config) -> Build | Decline:
    attrs: dict[str, Any] = {"strides": spec.strides, "padding": spec.padding, "pads": spec.pads}
    return lambda b: b.op(f"_MklBlocked{spec.kind}Pool", [spec.x], ksize=spec.window, **attrs)


@blocked.lower.register
def _max_pool_gradient(spec: MaxPoolGradient, config: Config) -> Build | Decline:
    pool = spec.pool
    attrs: dict[str, Any] = {"ksize": pool.window, "strides": pool.strides, "padding": pool.padding}
    return lambda b: b.op(MAX_POOL_GRADIENT, spec.node.inputs, **attrs)


@blocked.lower.register
def _global_pool(spec: GlobalPool, config: Config) -> Build | Decline:
    return lambda b: b.op(f"_MklBlockedGlobal{spec.kind}Pool", [spec.x], keep_dims=spec.keep_dims)


@native.lower_kernel.register
def _native_pool(spec: Pool, config: Config) -> Build | Decline:
    if any(spec.pads):
        return unsupported("TensorFlow's pooling kernel does not count padding as zeros")
    return native.rename(Rename(node=spec.node, x=spec.x), config)


@native.lower_kernel.register
def _native_global_pool(spec: GlobalPool, config: Config) -> Build | Decline:
    _, height, width, channels = spec.x.shape or (None,) * 4
    if not (height and width and channels):
        return Decline("unknown-shape", "TensorFlow's pooling kernel needs a static image size")

    def build(b: Builder) -> Value:
        window = {"ksize": [1, height, width, 1], "strides": [1] * 4, "padding": "VALID"}
        pooled = native.kernel(b, "_MklNativeAvgPool", [spec.x], **window)
        return pooled if spec.keep_dims else b.reshape(pooled, [-1, channels])

    return build
