"""Cheap ops that no convolution or dense layer took in: affine chains, activations and concats."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from ..graph.engine import Decline, Match, rule
from ..graph.ir import Node, Value
from ..targets.specs import Concat, Pointwise
from ..targets.table import ACTIVATION_OPS
from ..targets.target import Target
from .activations import activations_of
from .affine import CHAIN_OPS, step_of
from .tails import Growth, tails, with_tails

_MOST_PARTS = 64


def _keeps_its_digits(growth: Growth) -> bool:
    """Nothing says how large a live shift is, so nothing may be folded in after one."""
    live = [not all(value.is_constant for value in step.operands) for step in growth.steps]
    return not any(step.shifts for step in growth.steps[:-1]) or not any(live)


@rule("pointwise", [*CHAIN_OPS, *ACTIVATION_OPS, "Maximum", "Minimum", "Erf", "Erfc"])
def pointwise(node: Node, target: Target) -> Iterator[Match]:
    x = next((value for value in node.inputs if not value.node.is_weight), None)
    if x is None:
        yield Match([node], Decline("plain-input", "it only computes weights"))
        return
    # A formula may start before this node, with ops that have no kernel of their own.
    sources = [x]
    while len(sources) < 4 and (before := sources[-1].producer("Neg", "Pow", "Square", "Mul")):
        sources += [value for value in before.inputs if not value.node.is_weight][:1] or [x]
    found = [
        (source, Growth(source).then(nodes, activation=activation))
        for source in dict.fromkeys(sources)
        for nodes, activation in activations_of(source)
        if node in nodes
    ]
    if step := step_of(node, x):
        start = Growth(x).then([node], steps=(step,))
        found += [(x, growth) for growth in tails(start, sums=False) if _keeps_its_digits(growth)]
    for source, growth in sorted(found, key=lambda pair: -len(pair[1].nodes)):
        yield from with_tails([([], Pointwise(node=node, x=source))], [growth], target)


def _on_last_axis(axis: Value, result: Value) -> bool:
    constant = axis.constant
    return constant is not None and constant.ravel().tolist() in ([-1], [(result.rank or 0) - 1])


def _flattened(parts: Sequence[Value]) -> list[Value]:
    """Reads past inner concats on the last axis, so that a growing chain is not copied twice."""
    flat: list[Value] = []
    for part in parts:
        inner = part.producer("_MklBlockedConcat")
        bare = inner and not inner.attr("fused_ops") and inner.attr("activation") == "None"
        if inner and bare and inner.rule and _on_last_axis(inner.inputs[-1], part):
            flat += inner.inputs[:-1]
        else:
            flat.append(part)
    return flat if len(flat) <= _MOST_PARTS else list(parts)


@rule("concat", ["Concat", "ConcatV2"])
def concat(node: Node, target: Target) -> Iterator[Match]:
    axis, *parts = node.inputs if node.op == "Concat" else [node.inputs[-1], *node.inputs[:-1]]
    if axis.dtype != tf.int32:
        yield Match([node], Decline("unsupported", "the axis is not int32"))
        return
    if _on_last_axis(axis, node.output):
        parts = _flattened(parts)
    spec = Concat(node=node, x=parts[0], parts=parts, axis=axis)
    found = [
        growth for growth in tails(Growth(node.output), sums=False) if _keeps_its_digits(growth)
    ]
    yield from with_tails([([node], spec)], found, target)
