"""Small questions about a value, which several op families share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..graph import folding, sizes
from ..graph.ir import Node, Value
from ..rewriting.patterns import Match, Pattern, tensor


def bound(pattern: Pattern, value: Value) -> Mapping[str, Any] | None:
    """What the pattern binds, if the value has its form and a rule may read past all its nodes."""
    for found in pattern.match(value, Match()):
        if not any(node.fed or node.controls or _fixes_a_size(node) for node in found.nodes):
            return found.bound
    return None


def _fixes_a_size(node: Node) -> bool:
    """Whether it refuses the requests that lack the shape of a constant, such as a block of ones.

    A graph that was exported for one batch size has these.
    """
    if node.op not in ("Select", "SelectV2", "UnsortedSegmentSum"):
        return False
    blocks = [x for x in node.inputs if x.is_static and x.dtype == tf.float32]
    has_shape = any(size_from(x, 0) > 1 if node.op == "SelectV2" else x.rank for x in blocks)
    return has_shape and not all(x.is_static for x in node.inputs)


def number(value: Value) -> Any:
    """The one number in a tensor, if that is known."""
    array = folding.derive(value)
    if array is None and (array := sizes.contents(value)) is None:
        return None
    return array.item() if array.size == 1 and isinstance(array.item(), int | float) else None


def equal_to(wanted: float) -> Pattern:
    return tensor("", lambda value: number(value) == wanted)


def filled_with(wanted: float) -> Pattern:
    """A tensor of any shape that has only this number."""

    def test(value: Value) -> bool:
        if fill := value.producer("Fill", "BroadcastTo"):
            return number(fill.inputs[fill.op == "Fill"]) == wanted
        if like := value.producer("ZerosLike", "OnesLike"):
            return (like.op == "OnesLike") == wanted
        return value.is_constant and bool(np.all(value.constant == wanted))

    return tensor("", test)


def axis_of(axis: Value, rank: int | None) -> int | None:
    """The one axis that it names, from the front."""
    found = number(axis)
    return found % rank if rank and found is not None and -rank <= found < rank else None


def size_from(value: Value, axis: int) -> int:
    """The number of elements in the axes from this one on, or 0 if that is not known."""
    known = value.shape is not None and axis <= len(value.shape)
    return math.prod(size or 0 for size in value.shape[axis:]) if known and value.shape else 0


def columns_of(value: Value) -> tuple[Value, int, int] | None:
    """A tensor, and the first and the count of the columns that the value takes from its last axis.

    A count of 0 stands for one column without its axis.
    """
    node = value.producer("StridedSlice", "Unpack", "Split", "GatherV2")
    x = node.inputs[node.op == "Split"] if node else None
    if not node or not x or not x.rank or not x.channels:
        return None
    if node.op == "StridedSlice":
        return _sliced_columns(node, x, x.rank, x.channels)
    if node.op == "Unpack":
        return (x, value.index, 0) if node.attr("axis") in (-1, x.rank - 1) else None
    if axis_of(node.inputs[0 if node.op == "Split" else 2], x.rank) != x.rank - 1:
        return None
    if node.op == "Split":
        count, rest = divmod(x.channels, len(node.outputs))
        return None if rest else (x, value.index * count, count)
    first = number(node.inputs[1]) if node.inputs[1].rank == 0 else -1
    return (x, first, 0) if first in range(x.channels) and not node.attr("batch_dims") else None


def _sliced_columns(node: Node, x: Value, rank: int, width: int) -> tuple[Value, int, int] | None:
    if not all(value.is_constant and value.shape != (0,) for value in node.inputs[1:]):
        return None
    *leading, last = folding.slice_index(node, *(value.node.array for value in node.inputs[1:]))
    is_whole = all(each is ... or each == slice(None, None, 1) for each in leading)
    if not is_whole or not (... in leading or len(leading) == rank - 1):
        return None
    if isinstance(last, int):
        return (x, last % width, 0) if -width <= last < width else None
    taken = range(width)[last] if isinstance(last, slice) and last.step == 1 else None
    return (x, taken[0], len(taken)) if taken else None
