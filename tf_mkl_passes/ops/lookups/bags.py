"""Follows a segment sum's inputs back to the sparse or ragged tensor that they came from."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from ...graph import sizes
from ...graph.families import RESHAPES
from ...graph.ir import Node, Value
from ...rewriting.patterns import ANY, X, constant, op, optional, tensor
from ..forms import bound, equal_to, filled_with, number
from .ids import source_of
from .lowering import Part

_FILLS = ("SparseFillEmptyRows", "RaggedFillEmptyRows")
_ZERO, _ONE = equal_to(0), equal_to(1)

# x[tested >= 0] or x[tested > 0].
_TEST = op(("GreaterEqual", "Greater"), tensor("tested"), _ZERO).named("test")
_MASK = optional(_TEST, lambda y: op("LogicalAnd", y, filled_with(1)))
_RETAINED = op("GatherV2", X, op(RESHAPES, op("Where", _MASK), ...), _ZERO, batch_dims=0).where(
    lambda tested: tested.rank == 1
)

# RaggedTensor.value_rowids: each row's number, as often as the row is long.
_SPLITS = tensor("splits", lambda value: value.rank == 1)
_ENDS = op("StridedSlice", _SPLITS, _ONE, ANY, _ONE, begin_mask=0, end_mask=1, shrink_axis_mask=0)
_STARTS = op(
    "StridedSlice", _SPLITS, ANY, equal_to(-1), _ONE, begin_mask=1, end_mask=0, shrink_axis_mask=0
)
_LENGTHS = optional(
    optional(_ENDS - _STARTS, lambda y: op("Cast", y)), lambda y: op("BroadcastTo", y, ANY)
)
_LONGEST = op("Maximum", _ZERO, op("Max", _LENGTHS, _ZERO))
_NUMBERS = op("ExpandDims", op("Range", _ZERO, tensor("count"), _ONE), _ONE)
_INSIDE = op("Less", op("Range", _ZERO, _LONGEST, _ONE), op("ExpandDims", _LENGTHS, equal_to(-1)))
_ROW_IDS = op(
    "GatherV2",
    op("Reshape", op("Tile", _NUMBERS, op("Pack", _ONE, _LONGEST)), equal_to(-1)),
    op("Squeeze", op("Where", op("Reshape", _INSIDE, equal_to(-1)))),
    _ZERO,
)

# The safe lookup reshapes its ids to a matrix, even if they are one.
_SHAPE = tensor("shape", lambda value: value.shape == (2,))
_HEIGHT = op("Prod", op("Slice", _SHAPE, _ZERO, _ONE), _ZERO)
_AS_MATRIX = op("Pack", _HEIGHT, op("GatherV2", _SHAPE, _ONE, _ZERO))


class _Retained(NamedTuple):
    """The entries of `whole` that pass these comparisons with zero, one after another."""

    whole: Value
    tests: tuple[tuple[str, Value], ...] = ()  # each an op, and the whole that it looks at


def _retained(value: Value) -> _Retained:
    if found := bound(_RETAINED, value):
        x, tested = _retained(found["x"]), _retained(found["tested"])
        if x.tests == tested.tests:
            return _Retained(x.whole, (*x.tests, (found["test"].op, tested.whole)))
    return _Retained(value)


def _has_rows(count: Value, splits: Value) -> bool:
    while cast := count.producer("Cast"):
        count = cast.inputs[0]
    contents = sizes.contents(count)
    return contents is not None and [*contents.flat] == [sizes.of(splits)[0] - 1]


def splits_of(bags: Value, count: Value | None = None) -> Value | None:
    """The row splits that these are the row numbers of."""
    found = bound(optional(_ROW_IDS, lambda y: op("Cast", y)), bags)
    counts = [found["count"], *filter(None, [count])] if found else []
    return found["splits"] if found and all(_has_rows(n, found["splits"]) for n in counts) else None


def _unreshaped(value: Value) -> Value:
    node = value.producer("SparseReshape")
    if not node:
        return value
    _, old, new = node.inputs
    found = bound(_AS_MATRIX, new)
    same = (
        old.is_constant and new.is_constant and old.node.array.tolist() == new.node.array.tolist()
    )
    return node.inputs[value.index] if same or (found and found["shape"] is old) else value


def _uncast(bags: Value) -> Value:
    """A segment id past int32 would need an output of many gigabytes."""
    cast = bags.producer("Cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype in (tf.int32, tf.int64) else bags


def _first_column(bags: Value) -> Value:
    """The kernel takes a sparse tensor's indices for their first column."""
    node = bags.producer("StridedSlice")
    if node and node.inputs[0].rank == 2:
        wanted = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2, "ellipsis_mask": 0}
        pattern = op(
            "StridedSlice", X, constant("begin"), ANY, constant("steps"), new_axis_mask=0, **wanted
        )
        found = bound(pattern, bags)
        if found and found["begin"].tolist() == [0, 0] and found["steps"].tolist() == [1, 1]:
            return node.inputs[0]
    return bags


def filler(ids: Value) -> Node | None:
    return ids.producer(*_FILLS) if ids.index == 1 else None


def grouped(
    part: Part, ids: Value, bags: Value, weights: Value | None, zeroes: bool = False
) -> Part | None:
    """The part, on these ids in these bags. With `zeroes`, the bags that were filled are zeros."""
    bags = _first_column(_uncast(bags))
    fill = filler(ids)
    if fill and bags is fill.output and (filled := _filled(part, fill, weights, zeroes)):
        return filled
    if zeroes:
        return None
    splits = splits_of(bags) if part.count is None else None
    part = dataclasses.replace(part, ids=source_of(ids), weights=weights, bags=splits or bags)
    return dataclasses.replace(part, splits=bool(splits), trims=bool(splits))


def _filled(part: Part, fill: Node, weights: Value | None, zeroes: bool) -> Part | None:
    bags, ids, count, default = fill.inputs
    if number(default) is None or part.count:
        return None
    if weights:
        twin = filler(weights)
        if not twin or twin.op != fill.op or number(twin.inputs[3]) != 1:
            return None
        if _retained(twin.inputs[0]) != _retained(bags) or twin.inputs[2] is not count:
            return None
        weights = twin.inputs[1]
    kept = [_retained(value) for value in (bags, ids, weights) if value]
    tests = {*kept[0].tests}
    known = {("GreaterEqual", kept[1].whole), *(("Greater", each.whole) for each in kept[2:])}
    if tests <= known and all(each.tests == kept[0].tests for each in kept):
        bags, ids, weights = kept[0].whole, kept[1].whole, weights and kept[2].whole
    else:
        tests = set()
    splits = splits_of(bags, count)
    return dataclasses.replace(
        part,
        ids=source_of(ids),
        weights=weights,
        bags=splits or _unreshaped(bags),
        splits=bool(splits),
        count=None if splits else _unreshaped(count),
        prunes_ids=("GreaterEqual", ids) in tests,
        prunes_weights=("Greater", weights) in tests,
        fills=True,
        default_id=None if zeroes else number(default),
    )
