"""Describes a value as a feature: rows of one table, alone or combined in bags."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from ...graph import sizes
from ...graph.families import GATHERS, RESHAPES, SPARSE_SUMS
from ...graph.ir import Node, Value
from ...rewriting.patterns import ANY, Pattern, X, op, optional, tensor
from ..forms import axis_of, bound, equal_to, filled_with, number
from . import bags
from .ids import source_of
from .lowering import Part

_SELECTS = ("Select", "SelectV2")
# The ops that a feature can end in.
LAST_OPS = (
    *(*GATHERS, *SPARSE_SUMS, "SegmentSum", "UnsortedSegmentSum"),
    *("Sum", "Mean", "RealDiv", "DivNoNan", "Select", "Reshape"),
)

_ZERO, _ZEROS, _ONES = equal_to(0), filled_with(0), filled_with(1)
_BAGS = tensor("bags", lambda value: value.rank == 1)


def squared(y: Pattern) -> Pattern:
    two = tensor("", lambda value: value.rank == 0 and number(value) == 2)
    return op("Square", y) | y * y | op("Pow", y, two)


# tf.clip_by_norm.
_SQUARES = op("Sum", squared(X), tensor("axis"), keep_dims=True)
_POSITIVE = op("Greater", _SQUARES, _ZERO)
_NORM = op(_SELECTS, _POSITIVE, op("Sqrt", op(_SELECTS, _POSITIVE, _SQUARES, _ONES)), _SQUARES)
_CLIPPED = optional(X, lambda y: y * tensor("limit")) / op("Maximum", _NORM, tensor("bound"))

_COLUMN = op(RESHAPES, tensor("weights", lambda value: value.rank == 1), ...).named("column")
_WEIGHTED = op("SegmentSum", X * _COLUMN, _BAGS)
_DIVISOR = op("SegmentSum", _COLUMN, _BAGS) | op(
    "Sqrt", op("SegmentSum", squared(_COLUMN), _BAGS)
).named("root")
_WEIGHTED_BAGS = optional(_WEIGHTED, lambda y: op(("DivNoNan", "RealDiv"), y, _DIVISOR))

_RAGGED = op("UnsortedSegmentSum", X, _BAGS, tensor("count"))
_LENGTHS = op("UnsortedSegmentSum", _ONES, tensor("same_bags"), tensor("same_count"))

_EMPTY = op("Tile", op("Reshape", tensor("empty", lambda value: value.index == 2), ANY), ANY)
_ZEROED = op("Select", _EMPTY, _ZEROS, X)

_MASK = op("ExpandDims", tensor("mask"), tensor("mask_axis"))
_FACTOR = op("Cast", _MASK) | op("ExpandDims", op("Cast", tensor("mask")), tensor("mask_axis"))
_MASKED = op("SelectV2", _MASK, X, tensor("zero", lambda v: v.rank == 0 and number(v) == 0)) | (
    X * _FACTOR
)
_MASKED_POOL = optional(
    op("Sum", _MASKED, tensor("axis")).named("sum"),
    lambda y: op(
        ("RealDiv", "DivNoNan"), y, op("Sum", _FACTOR, tensor("same_axis")).named("count")
    ),
)


class Feature(NamedTuple):
    part: Part
    row_axes: int  # how many axes the kernel has before the table's columns
    gather: Node  # the op that reads the table


class _Rows(NamedTuple):
    part: Part  # without its ids
    ids: Value
    gather: Node


def describe(value: Value) -> Feature | None:
    if value.dtype != tf.float32 or value.node.fed or value.node.op not in LAST_OPS:
        return None
    if value.node.op == "Reshape":  # the safe lookup ends in one that does nothing
        x = value.node.inputs[0]
        feature = (
            describe(x) if (x.rank, value.rank, x.channels) == (2, 2, value.channels) else None
        )
        return feature if feature and _keeps_the_rows(value.node, feature.part) else None
    if found := bound(_ZEROED, value):
        return _in_bags(found["x"], found["empty"].node)
    if (rows := _rows(value)) and rows.ids.rank is not None:
        part = dataclasses.replace(rows.part, ids=source_of(rows.ids))
        return Feature(part, rows.ids.rank, rows.gather)
    return _in_bags(value) or _ragged(value) or _pooled(value)


def _first_number(vector: Value) -> Value | int | None:
    """The vector whose first number this one starts with, or that number itself."""
    if vector.is_constant:
        return int(vector.node.array.flat[0]) if vector.node.array.size else None
    node = vector.producer("Cast", "ConcatV2", "Slice")
    is_same = (
        node
        and (node.op != "Slice" or number(node.inputs[1]) == 0)
        and node.inputs[0].shape != (0,)
    )
    return _first_number(node.inputs[0]) if node and is_same else vector


def _keeps_the_rows(reshape: Node, part: Part) -> bool:
    """Whether it is sure to ask for as many rows as the feature has."""
    if not reshape.checks_sizes:
        return True
    return part.count is not None and _first_number(reshape.inputs[1]) == _first_number(part.count)


def _table(value: Value) -> Part | None:
    is_table = value.node.is_weight and value.rank == 2 and value.dtype == tf.float32
    return Part(table=value, width=value.channels) if is_table and value.channels else None


def _rows(value: Value) -> _Rows | None:
    """One row for each id."""
    if found := bound(_CLIPPED, value):
        return _clipped(found)
    node = value.node
    if node.op not in GATHERS or node.fed or node.attr("batch_dims"):
        return None
    table, ids = node.inputs[:2]
    if ids.dtype not in (tf.int32, tf.int64) or ids.node.is_weight:
        return None
    if node.op == "ResourceGather":  # `LiveTables` judges its control edges
        is_matrix = value.channels and ids.rank is not None and value.rank == ids.rank + 1
        return _Rows(Part(table=table, width=value.channels or 0), ids, node) if is_matrix else None
    if node.controls or (node.op == "GatherV2" and axis_of(node.inputs[2], table.rank) != 0):
        return None
    return _rows_at(table, ids, node)


def _rows_at(x: Value, ids: Value, reader: Node) -> _Rows | None:
    """x[ids], where x is a table, or the rows of the distinct ids."""
    if part := _table(x):
        return _Rows(part, ids, reader)
    unique = ids.producer("Unique") if ids.index == 1 else None
    if unique and (rows := _rows(x)) and rows.ids is unique.output:
        return _Rows(dataclasses.replace(rows.part, distinct=True), unique.inputs[0], rows.gather)
    return None


def _clipped(found: Mapping[str, Any]) -> _Rows | None:
    x, limit = found["x"], number(found["bound"])
    factor = number(found["limit"]) if "limit" in found else 1
    if limit != factor or not 0 < (limit or 0) < math.inf or not x.rank:
        return None
    if any(found[name].rank for name in ("bound", "limit") if name in found):
        return None
    rows = _rows(x) if axis_of(found["axis"], x.rank) == x.rank - 1 else None
    if not rows or rows.part.max_norm:
        return None
    return rows._replace(part=dataclasses.replace(rows.part, max_norm=float(limit)))


def _in_bags(value: Value, zeroed: Node | None = None) -> Feature | None:
    """`zeroed` is the node that fills empty rows, if those are then set to zero."""
    node, weights, changes = value.node, None, dict[str, Any]()
    if value.producer(*SPARSE_SUMS):
        x, ids, segments, *count = node.inputs
        rows = _rows_at(x, ids, node)
        changes = {"combiner": SPARSE_SUMS[node.op], "count": next(iter(count), None)}
    elif (found := bound(_WEIGHTED_BAGS, value)) and _is_column(found["column"]):
        rows, segments, weights = _rows(found["x"]), found["bags"], found["weights"]
        if node.op != "SegmentSum":
            changes = {"combiner": "sqrtn" if "root" in found else "mean"}
            changes["divides_by_zero"] = node.op == "RealDiv" and not zeroed
            rows = None if node.op == "RealDiv" and zeroed else rows
    elif found := bound(op("SegmentSum", X, _BAGS), value):
        rows, segments = _rows(found["x"]), found["bags"]
    else:
        return None
    if not rows or rows.ids.rank != 1 or (zeroed and bags.filler(rows.ids) is not zeroed):
        return None
    part = dataclasses.replace(rows.part, **changes)
    grouped = bags.grouped(part, rows.ids, segments, weights, zeroes=bool(zeroed))
    return Feature(grouped, 1, rows.gather) if grouped else None


def _is_column(reshape: Node) -> bool:
    if reshape.output.shape is not None and reshape.output.shape[1:] == (1,):
        return True
    ones = bound(
        op("ConcatV2", tensor("", lambda v: v.shape == (1,)), equal_to(1), _ZERO),
        reshape.inputs[-1],
    )
    return reshape.op == "Reshape" and ones is not None


def _ragged(value: Value) -> Feature | None:
    """A sum or mean over the rows of a ragged tensor."""
    found = bound(optional(_RAGGED, lambda y: y / _LENGTHS), value)
    rows = _rows(found["x"]) if found else None
    if not found or not rows or rows.ids.rank != 1 or value.rank != 2:
        return None
    splits, is_mean = bags.splits_of(found["bags"], found["count"]), "same_bags" in found
    if not splits or (
        is_mean and bags.splits_of(found["same_bags"], found["same_count"]) is not splits
    ):
        return None
    if is_mean and value.node.inputs[1].rank != 2:
        return None
    part = dataclasses.replace(rows.part, ids=source_of(rows.ids), bags=splits, splits=True)
    part = dataclasses.replace(part, combiner="mean" if is_mean else "sum", divides_by_zero=True)
    return Feature(part, 1, rows.gather)


def _pooled(value: Value) -> Feature | None:
    """A sum or mean over the last axis of the ids, with or without a mask."""
    node = value.node
    plain = op(("Sum", "Mean"), X, tensor("axis"))
    found = bound(_MASKED_POOL, value) or bound(plain, value)
    rows = _rows(found["x"]) if found else None
    if not found or not rows or not (rank := rows.ids.rank):
        return None
    names = [name for name in ("axis", "same_axis") if name in found]
    if any(axis_of(found[name], rank + 1) != rank - 1 for name in names):
        return None
    part = dataclasses.replace(
        rows.part,
        ids=source_of(rows.ids),
        pooled=True,
        combiner="sum" if node.op == "Sum" else "mean",
        divides_by_zero=node.op != "DivNoNan",
    )
    if mask := found.get("mask"):
        if (
            mask.dtype != tf.bool
            or not sizes.same(mask, rows.ids)
            or axis_of(found["mask_axis"], rank + 1) != rank
        ):
            return None
        if "count" in found and found["count"].attr("keep_dims") != found["sum"].attr("keep_dims"):
            return None
        part = dataclasses.replace(part, mask=source_of(mask), skips="zero" in found)
    return Feature(part, rank - 1, rows.gather)
