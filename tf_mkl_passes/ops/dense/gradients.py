"""Spells the gradient of a dense layer's weights as one plain product, for inputs of any rank."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...base.config import AllowList
from ...graph import sizes
from ...graph.families import BATCH_MATMULS
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, constant, op, tensor
from ...targets.gates import reason_to_stay_stock
from ...targets.target import Target

_Y = tensor("y")


def _over_rows(target: Target, node: Node, x: Value, y: Value, axes: int) -> Result:
    """Sums over the first `axes` axes, which the two operands must have in common."""
    is_wanted = node.in_training and x.dtype == tf.float32 and "MatMul" in AllowList(target.config)
    if not is_wanted or reason_to_stay_stock(node):
        return None
    kept: list[Sequence[int]] = [(value.shape or ())[axes:] for value in (x, y)]  # type: ignore[misc]
    if not (all(kept) and all(map(all, kept)) and node.output.is_static):
        return None
    if sizes.of(x)[:axes] != sizes.of(y)[:axes]:
        return None
    widths = [*map(math.prod, kept)]

    def build(b: Builder) -> Value:
        matrices = [b.reshape(value, [-1, n]) for value, n in zip((x, y), widths, strict=True)]
        product = b.op("MatMul", matrices, (*widths,), transpose_a=True)
        b.reported.append(product.node)
        return b.reshape(product, node.output.shape)  # type: ignore[arg-type]

    return build


@rule(
    "flatten-gradient",
    op("Sum", op(BATCH_MATMULS, X, _Y, adj_x=True, adj_y=False), constant("axes")),
)
def summed_products(target: Target, node: Node, x: Value, y: Value, axes: np.ndarray) -> Result:
    """TensorFlow makes a gradient for each example of the batch, and then adds those up."""
    rank = x.rank or 0
    if y.rank != rank or sorted(axes.ravel().tolist()) != [*range(rank - 2)]:
        return None
    return _over_rows(target, node, x, y, rank - 1)


@rule("flatten-gradient", op("Einsum", X, _Y))
def einsum_gradient(target: Target, node: Node, x: Value, y: Value) -> Result:
    operands, _, result = node.attr("equation").partition("->")
    left, right = operands.split(",")
    shared = sum(label in right for label in left)
    labels = left + right[shared:]
    is_plain = len({*labels}) == len(labels) and (len(left), len(right)) == (x.rank, y.rank)
    if not (shared and is_plain and left[:shared] == right[:shared]):
        return None
    if result == right[shared:] + left[shared:]:
        return _over_rows(target, node, y, x, shared)
    return _over_rows(target, node, x, y, shared) if result == labels[shared:] else None
