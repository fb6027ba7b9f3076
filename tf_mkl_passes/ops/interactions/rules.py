"""The dot products of an example's fields with each other, and factorization machines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ...graph import folding, sizes
from ...graph.families import BATCH_MATMULS, RESHAPES
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, X, constant, op, optional, tensor
from ...rewriting.refusals import Decline, require
from ...targets.gates import reason_to_stay_stock
from ..family import Run
from ..forms import axis_of, bound, equal_to, filled_with, number, size_from
from ..lookups.features import squared
from . import lowering

_MOST_FIELDS, _WIDEST = 256, 512
_FIELDS = tensor("x", lambda v: v.rank == 3 and v.dtype == tf.float32 and size_from(v, 1))
_SELECTS = ("Select", "SelectV2")


def _is_gram(node: Node) -> bool:
    inputs, _, output = node.attr("equation").partition("->")
    left, _, right = inputs.partition(",")
    if len({*left, *right}) != 4 or len(left) != 3 or left[::2] != right[::2]:
        return False
    return output == left[0] + left[1] + right[1]


_SWAPPED = op("Transpose", _FIELDS, constant("order")).where(lambda order: [*order] == [0, 2, 1])
_GRAM = (
    op(BATCH_MATMULS, _FIELDS, _FIELDS, adj_x=False, adj_y=True)
    | op(BATCH_MATMULS, _FIELDS, _SWAPPED, adj_x=False, adj_y=False)
    | op("Einsum", _FIELDS, _FIELDS).named("einsum").where(lambda einsum: _is_gram(einsum))
)
# tf.boolean_mask with a mask for the whole batch, and then a row for each example again.
_FLAT = op("Reshape", X, tensor("", lambda shape: shape.shape == (1,)))
_WHERE = op(
    "Squeeze",
    op("Where", op("Reshape", tensor("mask"), tensor("", lambda shape: shape.shape == (1,)))),
)
_MASKED = op("Reshape", op("GatherV2", _FLAT, _WHERE, equal_to(0)), ANY)
_ZEROS = filled_with(0)
_SELECTED = op(_SELECTS, tensor("mask"), X, _ZEROS) | op(_SELECTS, tensor("unless"), _ZEROS, X)


class _Picks(NamedTuple):
    """Says which product each number of one example is: i * fields + j, or -1 for a zero."""

    x: Value
    numbers: np.ndarray
    product: Node


def _for_each_example(mask: Value, like: Value) -> np.ndarray | None:
    """The mask of one example, if all have the same."""
    array = folding.derive(mask, batch_as_one=True)
    if array is None or not (
        sizes.same(mask, like) or mask.shape == (like.shape or ())[1:] == array.shape
    ):
        return None
    array = array.reshape(-1, *(size or 0 for size in (like.shape or ())[1:]))
    return array[0] != 0 if len(array) and (array == array[0]).all() else None


def _keeps_the_batch(reshape: Node) -> bool:
    """Whether it asks for -1 rows, or for as many as the fields' products have."""
    wanted = sizes.contents(reshape.inputs[1]) if reshape.op == "Reshape" else None
    found = bound(_MASKED, reshape.output)
    x = found["x"] if found else reshape.inputs[0]
    return wanted is not None and wanted.size > 0 and wanted.flat[0] in (-1, *sizes.of(x)[:1])


def _picks(value: Value) -> _Picks | None:
    node = value.node
    if found := bound(_GRAM, value):
        _, fields, width = found["x"].shape
        square = np.arange(fields * fields).reshape(fields, fields)
        return (
            _Picks(found["x"], square, node)
            if fields <= _MOST_FIELDS and width <= _WIDEST
            else None
        )
    if node.op not in _STEPS or node.fed or node.controls or not value.rank:
        return None
    if node.checks_sizes and not _keeps_the_batch(node):
        return None
    found = bound(_MASKED, value) or bound(_SELECTED, value) or {}
    inner = found.get("x", node.inputs[0])
    if not (picks := _picks(inner)):
        return None
    numbers = _after(node, picks.numbers, inner, found.get("mask") or found.get("unless"))
    if numbers is not None and node.op == "GatherV2":  # whose size TensorFlow may not know
        return picks._replace(numbers=numbers)
    if numbers is None or not numbers.size or numbers.size != size_from(value, 1):
        return None
    return picks._replace(numbers=numbers.reshape([size or 0 for size in (value.shape or ())[1:]]))


def _after(node: Node, numbers: np.ndarray, inner: Value, mask: Value | None) -> np.ndarray | None:
    if mask:
        broadcasts = node.op == "SelectV2"
        kept = _for_each_example(mask, inner) if broadcasts or mask.rank == inner.rank else None
        if kept is None or node.op == "Reshape":
            return None if kept is None else numbers[kept]
        is_kept = kept if node.inputs[1] is inner else ~kept
        return np.where(is_kept, numbers, -1) if sizes.same(node.output, inner) else None
    if node.op in RESHAPES:
        return numbers
    others = [folding.derive(value) for value in node.inputs[1:]]
    if any(array is None for array in others):
        return None
    if node.op == "MatrixBandPart" and numbers.ndim > 1:
        return folding.band_part(numbers + 1, *others) - 1
    if node.op == "GatherV2" and (axis := axis_of(node.inputs[2], inner.rank)):
        taken = np.asarray(others[0])
        fits = (
            not node.attr("batch_dims") and ((taken >= 0) & (taken < numbers.shape[axis - 1])).all()
        )
        return np.take(numbers, taken, axis - 1) if fits else None
    return None


_STEPS = (*RESHAPES, *_SELECTS, "GatherV2", "MatrixBandPart")


def _shaped(b: Builder, result: Value, rest: Sequence[int]) -> Value:
    return result if [*rest] == [result.channels] else b.reshape(result, [-1, *rest])


@rule("pairwise-dots", op((*_STEPS, *BATCH_MATMULS, "Einsum"), ...), checks_reshapes=True)
def pairwise_dots(run: Run, node: Node) -> Result:
    if not (picks := _picks(node.output)) or not picks.numbers.size:
        return None
    if not run.gates.allows(picks.product):
        return Decline("not-allowed", f"{picks.product.op} is not on the allow-list")
    require(
        picks.product.device == node.device, "the product is on another device", "mixed-devices"
    )
    return reason_to_stay_stock(picks.product) or (
        lambda b: _shaped(b, lowering.pairwise_dots(b, picks.x, picks.numbers), picks.numbers.shape)
    )


_OVER_FIELDS = tensor("", lambda axis: axis_of(axis, 3) == 1)
_SUM = op("Sum", _FIELDS, _OVER_FIELDS).kept().named("first")
_PAIRS = (squared(_SUM) - op("Sum", squared(_FIELDS), _OVER_FIELDS).named("second")).named("node")
_HALVED = optional(_PAIRS, lambda y: y * tensor("before", lambda value: value.rank == 0))
_SUMMED = optional(_HALVED, lambda y: op("Sum", y, tensor("axis")).named("total"))


@rule("factorization", optional(_SUMMED, lambda y: y * tensor("after", lambda v: v.rank == 0)))
def factorization(
    found: Match,
    node: Node,
    x: Value,
    first: Node,
    second: Node,
    before: Value | None,
    axis: Value | None,
    after: Value | None,
) -> Result:
    scales = [number(value) for value in (before, after) if value]
    if None in scales or len(scales) > 1 or first.attr("keep_dims") != second.attr("keep_dims"):
        return None
    rank, like = node.output.rank or 0, found.value
    if not like or not like.rank or (axis and axis_of(axis, rank) != rank - 1):
        return None
    scale = scales[0] if scales else 1.0
    rest = [size or 0 for size in (like.shape or ())[1:]]
    return lambda b: _shaped(b, lowering.factorization(b, x, scale, bool(axis)), rest)


def fuse_interactions(run: Run) -> None:
    run.engine.sweep([factorization], run.gates)
    run.engine.sweep([pairwise_dots], backwards=True, run=run)
    # Where Grappler folds the shape of the products, it leaves a control edge that keeps them.
    for node in [n for n in run.graph.nodes.values() if n.rule == "pairwise-dots" and n.outputs]:
        if node in run.graph and not (node.output.uses or run.graph.is_pinned(node)):
            for waiter in node.control_readers:
                run.engine.wait_for(waiter, *node.producers())
            run.engine.release_waiters(node)
            run.engine.prune([node])
