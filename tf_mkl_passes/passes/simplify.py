"""Folds constants and drops nodes that do nothing, so that the fusions see through them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..graph import folding, shapes
from ..graph.engine import Match, rule
from ..graph.ir import Graph, Node, Value

_VARIABLE_READS = ("ReadVariableOp", "VariableV2", "Variable")
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_PASS_THROUGH = ("Identity", "StopGradient", "Enter")


def mark_weights(graph: Graph) -> None:
    for node in graph.ordered():
        derived = node.op in folding.EVALUATORS or node.op in _PASS_THROUGH
        node.is_weight = not node.fed and (
            node.op in ("Const", *_VARIABLE_READS)
            or (derived and all(value.node.is_weight for value in node.inputs))
        )


def _can_stand_in(source: Value, node: Node) -> bool:
    """Identity also snapshots a ref, moves data between devices, and selects a Switch's branch."""
    if source.dtype is None or source.dtype != node.output.dtype:
        return False
    same_device = source.node.device == node.device or not node.device or source.node.fed
    return same_device and source.node.op not in ("Switch", "RefSwitch")


def _bypass(node: Node, source: Value) -> Iterator[Match]:
    # The node may also carry a set_shape, which later ops and callers rely on.
    if _can_stand_in(source, node) and (source.shape == node.output.shape or source.is_static):
        yield Match([node], lambda b: source)


@rule("fold-constant", folding.EVALUATORS)
def fold_constant(node: Node, _: object) -> Iterator[Match]:
    if not all(value.is_constant for value in node.inputs):
        return
    size, read = shapes.size(node.output), sum(shapes.size(v) or 0 for v in node.inputs)
    if size is not None and size > max(read, 4096):
        return  # a broadcast would make the graph larger
    if (array := folding.evaluate(node)) is not None:
        yield Match([node], lambda b: b.constant(array))


@rule("fold-shape", ["Shape"])
def fold_shape(node: Node, _: object) -> Iterator[Match]:
    source = node.inputs[0]
    if source.is_static:
        yield Match(
            [node], lambda b: b.constant(source.shape, node.attr("out_type").as_numpy_dtype)
        )


@rule("fold-empty-product", ["MatMul"])
def fold_empty_product(node: Node, _: object) -> Iterator[Match]:
    """A sum of nothing is zero. Left in, TensorFlow's own fusion would lose the bias after it."""
    result = node.output
    if result.is_static and result.dtype and all(shapes.size(v) == 0 for v in node.inputs):
        zeros = np.zeros(result.shape, result.dtype.as_numpy_dtype)  # type: ignore[type-var]
        yield Match([node], lambda b: b.constant(zeros))


@rule("drop-identity", ["Identity", "StopGradient", "PreventGradient", "IdentityN"])
def drop_identity(node: Node, _: object) -> Iterator[Match]:
    if node.inputs:
        yield from _bypass(node, node.inputs[0])


@rule("drop-no-op", [*_RESHAPES, "Transpose", "Cast"])
def drop_no_op(node: Node, _: object) -> Iterator[Match]:
    source = node.inputs[0]
    if node.op == "Transpose":
        order = node.inputs[1].constant
        idle = order is not None and np.array_equal(order, np.arange(source.rank or 0))
    elif node.op in _RESHAPES:
        if source.shape != node.output.shape and (earlier := source.producer(*_RESHAPES)):
            source = earlier.inputs[0]  # there and back again
        idle = source.is_static and source.shape == node.output.shape
    else:
        idle = True  # if the types are equal
    if idle:
        yield from _bypass(node, source)


RULES = [fold_constant, drop_identity, drop_no_op]
SHAPE_RULES = [fold_shape, fold_empty_product]
