"""The spec of attention, and the op library's kernel for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...base.config import Config
from ...graph.ir import Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline
from ...targets import blocked
from ...targets.specs import Spec
from ...targets.table import kernel

ATTENTION = kernel("_MklAttention", "[Two products around a softmax](served.md#attention)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Spec):
    """`x` is the query. Before the softmax come any of the masks "Add", "Sub", "Scale", "Select"
    and "Causal", which has no value. After it may come "Times", or "Mul" for a tf.where."""

    key: Value
    value: Value
    masks: Sequence[tuple[str, Callable[[Builder], Value] | None]]
    scale: float
    fill: float  # what Select and Causal put in place of a score
    cap: float = 0.0  # unless it is 0, a scaled score becomes cap * tanh(score / cap)
    axes: Sequence[Sequence[int]]  # of batch, head and row, in the three inputs and the result
    repeats: Sequence[int]  # of each head of the key, and of the value
    broadcasts: Sequence[bool]  # whether each product widens a batch or a head of size 1


@blocked.lower.register
def _attention(spec: Attention, config: Config) -> Build | Decline:
    if config.exact_non_finite:
        return Decline("non-finite", "the fused kernel scales the scores in another order")

    def build(b: Builder) -> Value:
        names = ("query_axes", "key_axes", "value_axes", "output_axes")
        attrs: dict[str, Any] = dict(zip(names, spec.axes, strict=True))
        masks = [b.cast(mask(b), tf.float32) for _, mask in spec.masks if mask]
        attrs |= {"masks": [kind for kind, _ in spec.masks], "num_args": len(masks)}
        attrs |= {"repeats": spec.repeats} if max(spec.repeats) > 1 else {}
        attrs |= {"broadcasts": [*map(int, spec.broadcasts)]} if not all(spec.broadcasts) else {}
        attrs |= {"cap": spec.cap} if spec.cap else {}
        inputs = [spec.x, spec.key, spec.value, *masks]
        return b.op(ATTENTION, inputs, scale=spec.scale, fill=spec.fill, **attrs)

    return build
