"""Takes attention's heads out of the batch, where a library has folded them in.

The Reshape that folds them moves down past each op, until it meets the one that unfolds them. A
Reshape that may refuse its input, as after a mask that could widen an axis, is kept as a check.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ...graph import sizes, symbols
from ...graph.families import ADDS, BATCH_MATMULS
from ...graph.ir import Node, Value
from ...graph.symbols import Number
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, X, constant, leaf, op, tensor


class _Unfolded(NamedTuple):
    value: Value
    sizes: tuple[Number, ...]  # batch, heads, rows and columns
    check: Value | None  # the shape that the Reshape asked for, if that may not fit


def _usual_sizes(value: Value) -> tuple[Number, ...]:
    return tuple(map(symbols.usual, sizes.of(value)))


def _readings(x: Value) -> Iterator[tuple[Number, ...]]:
    return itertools.product(*map(symbols.narrowings, _usual_sizes(x)))


def _unfolded(value: Value) -> _Unfolded | None:
    node = value.node
    if node.op != "Reshape" or node.fed or node.controls:
        return None
    x, shape = node.inputs
    if (x.rank, value.rank, value.dtype) != (4, 3, tf.float32):
        return None
    check, wanted = shape if node.checks_sizes else None, sizes.contents(shape)
    if check and (
        wanted is None or check.dtype != tf.int32 or not all(map(symbols.is_size, wanted))
    ):
        return None
    fitting = (s for s in _readings(x) if _usual_sizes(value) == (s[0] * s[1], *s[2:]))
    return next((_Unfolded(x, each, check) for each in fitting), None)


def _fold(b: Builder, node: Node, inputs: list[Value], check: Value | None) -> Value:
    """The node on unfolded inputs, with its result folded."""
    result = b.like(node, inputs, (None,) * 4)
    b.reported.append(result.node)
    given = b.op("Shape", [result], (4,))
    if not check:
        parts = [b.op("Mul", [b.part(given, 0, 1), b.part(given, 1, 2)], (1,)), b.part(given, 2, 4)]
    elif node.op in BATCH_MATMULS:
        parts = [b.part(check, 0, 2), b.part(given, 3, 4)]
    else:
        return b.op("Reshape", [result, check], node.output.shape)
    shape = b.op("ConcatV2", [*parts, b.constant(0, np.int32)], (3,), N=2)
    return b.op("Reshape", [result, shape], node.output.shape)


_X, _Y = leaf("x", _unfolded), leaf("y", _unfolded)
_NUMBER = tensor("", lambda value: value.rank == 0)


@rule("unfold-heads", op(BATCH_MATMULS, _X, _Y))
def past_product(node: Node, x: _Unfolded, y: _Unfolded) -> Result:
    fits = node.output.rank == 3 and x.sizes[:2] == y.sizes[:2]
    keeps_check = not y.check and not (x.check and node.attr("adj_x"))
    return (lambda b: _fold(b, node, [x.value, y.value], x.check)) if fits and keeps_check else None


@rule("unfold-heads", op("Softmax", _X) | op((*ADDS, "Mul", "RealDiv"), _X, _NUMBER))
def past_step(node: Node, x: _Unfolded) -> Result:
    inputs = [x.value if value.rank else value for value in node.inputs]
    return (lambda b: _fold(b, node, inputs, x.check)) if node.output.rank == 3 else None


@rule("unfold-heads", op("Reshape", _X, ANY), checks_reshapes=True)
def back_again(node: Node, x: _Unfolded) -> Result:
    if _usual_sizes(node.output) != x.sizes:
        return None
    if x.check or node.checks_sizes:  # it asks for as many elements as the one that folded
        return lambda b: b.like(node, [x.value, node.inputs[1]], node.output.shape)
    return lambda b: x.value


_CHECKED = op("Reshape", X, tensor("shape")).named("check")


@rule("unfold-heads", op("Transpose", _CHECKED, constant("order")), checks_reshapes=True)
def check_after_transpose(
    node: Node, x: Value, check: Node, shape: Value, order: np.ndarray
) -> Result:
    """Moves a reshape that only checks sizes past a transpose, so that attention can take that."""
    if (
        check.rule != "unfold-heads"
        or x.rank != 4
        or _usual_sizes(check.output) not in _readings(x)
    ):
        return None

    def build(b: Builder) -> Value:
        wanted = b.gather(shape, b.constant(order, np.int32), shape=(4,))
        return b.like(check, [b.transpose(x, order.tolist()), wanted], node.output.shape)

    return build
