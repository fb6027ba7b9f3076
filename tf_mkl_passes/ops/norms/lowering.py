"""The specs of norms and of the softmax, and each target's kernels for them."""

import dataclasses

import numpy as np

from ...base.config import Config
from ...graph.families import BATCH_NORM_GRADIENTS, BATCH_NORMS
from ...graph.ir import Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline, unsupported
from ...targets import blocked, native, registry
from ...targets.specs import LibraryOnly, Spec
from ...targets.table import (
    CONCAT_STARTERS,
    ONE_FOR_ONE,
    RETIRED_OPS,
    STAYS_STOCK,
    Row,
    kernel,
    native_kernel,
)
from ..elementwise.lowering import AFFINE

LAYER_NORM = kernel("_MklRowLayerNorm", "Layer or RMS normalisation over the last axis")
GROUP_NORM = kernel(
    "_MklGroupNorm", "Group or instance normalisation, and the activation after it", CONCAT_STARTERS
)
SOFTMAX = kernel("_MklRowSoftmax", "A softmax over the last axis", ONE_FOR_ONE)
_NATIVE_LAYER_NORM = native_kernel("_MklLayerNorm")
native_kernel("_MklNativeFusedBatchNormEx", RETIRED_OPS)

ROWS = [
    Row(
        " ".join(BATCH_NORMS),
        AFFINE,
        "_MklNative{}",
        "At inference it is a [scale and shift](#scales-and-shifts). In training, or if its "
        "statistics are read, both targets use the `native` kernel, for rank 4 only",
        True,
    ),
    Row(" ".join(BATCH_NORM_GRADIENTS), None, "_MklNative{}", "Rank 4", True),
    Row(
        "Softmax",
        SOFTMAX,
        "_Mkl{}",
        "Between two products, it becomes attention. "
        "TensorFlow's oneDNN kernel differs on NaN and Inf",
        True,
        native_note=STAYS_STOCK,
    ),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNorm(Spec):
    epsilon: float
    centred: bool = True  # or else an RMS norm


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNorm(LibraryOnly):
    """`x` is [image, pixels..., group, channel of the group], or unless `grouped` lacks that."""

    epsilon: float
    grouped: bool


@blocked.lower.register
def _layer_norm(spec: LayerNorm, config: Config) -> Build | Decline:
    rms = {} if spec.centred else {"centred": False}
    return blocked.with_epilogue(LAYER_NORM, [spec.x], spec.epilogue, epsilon=spec.epsilon, **rms)


@blocked.lower.register
def _group_norm(spec: GroupNorm, config: Config) -> Build | Decline:
    return blocked.with_epilogue(
        GROUP_NORM, [spec.x], spec.epilogue, epsilon=spec.epsilon, grouped=spec.grouped
    )


@native.lower_kernel.register
def _native_layer_norm(spec: LayerNorm, config: Config) -> Build | Decline:
    if not spec.centred:
        return unsupported("TensorFlow has no oneDNN kernel for an RMS norm")
    if spec.x.rank not in (2, 3) or not registry.has_kernel(_NATIVE_LAYER_NORM, "", {}):
        return unsupported("TensorFlow's layer norm kernel takes only ranks 2 and 3")

    def build(b: Builder) -> Value:
        vectors = [
            given or b.constant(np.full(spec.x.channels or 0, neutral), np.float32)
            for given, neutral in zip(spec.epilogue.affine.vectors(b), (1, 0), strict=True)
        ]
        return b.op(_NATIVE_LAYER_NORM, [spec.x, *vectors], epsilon=spec.epsilon)

    return build
