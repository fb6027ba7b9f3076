"""The op library's kernels for decoders."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...targets.table import kernel
from ..dense.lowering import Product, layer_lists

BLOCK_DENSE = kernel(
    "_MklBlockDense",
    "A decoder's dense layers on [weights in blocks](generation.md#weights), with their norm, "
    "rotary embedding or gate",
)
ROTARY = kernel("_MklRotary", "A rotary embedding")
MOST_LIKELY = kernel("_MklMostLikely", "The argmax of a softmax")
APPEND_ROWS = kernel("_MklAppendRows", "A concat onto a decoder's cache, in place")
REORDER_ROWS = kernel("_MklReorderRows", "A beam search's gather of its cache, in place")


class Norm(NamedTuple):
    kind: str
    epsilon: float
    scale: Value | None
    bias: Value | None


class Rotation(NamedTuple):
    cosines: Value
    sines: Value
    interleaves: bool


@dataclasses.dataclass(frozen=True)
class BlockDense:
    """Dense layers on one input. Their weights are floats, or all are packed already."""

    x: Value
    layers: Sequence[Product]
    formats: Sequence[str]  # floats are packed in the first of these that can hold them
    norm: Norm | None = None
    rotation: Rotation | None = None
    rotated_sizes: Sequence[int] = ()  # of each layer's heads, or 0
    is_gated: bool = False  # the one result is then the product of the two layers'

    def build(self, b: Builder) -> Node:
        args, attrs = layer_lists(self.layers)
        more: dict[str, Any] = {"rotated_size": self.rotated_sizes or [0] * len(self.layers)}
        if norm := self.norm:
            args += filter(None, (norm.scale, norm.bias))
            more |= {"norm": norm.kind, "norm_epsilon": norm.epsilon}
            more |= {"norm_scales": bool(norm.scale), "norm_shifts": bool(norm.bias)}
        if self.rotation:
            args += self.rotation[:2]
            more["interleaves"] = self.rotation.interleaves
        return b.op(
            BLOCK_DENSE,
            [self.x, *(layer.weights for layer in self.layers), *args],
            T=tf.float32,
            formats=self.formats,
            gated=self.is_gated,
            results=1 if self.is_gated else len(self.layers),
            num_args=len(args),
            **attrs,
            **more,
        ).node
