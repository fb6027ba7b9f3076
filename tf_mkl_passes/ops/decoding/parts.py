"""Takes one part of a stack without making the stack."""

import numpy as np
import tensorflow as tf

from ...graph import folding, sizes
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op
from ..forms import axis_of, bound
from ..repeats import repeat

_WHOLE = slice(None, None, 1)
_REPEATED = repeat(X, "repeat", kept=True)


def picked(value: Value) -> tuple[int, int] | None:
    """The axis and the index, if the value is one entry along an axis of known size."""
    node, shape = value.node, value.node.inputs[0].shape if value.node.inputs else None
    if not shape or node.op not in ("Unpack", "StridedSlice"):
        return None
    if node.op == "Unpack":
        index = (_WHOLE,) * (node.attr("axis") % len(shape)) + (value.index,)
    elif all(each.is_constant for each in node.inputs[1:]):
        index = folding.slice_index(node, *(each.node.array for each in node.inputs[1:]))
    else:
        return None
    axis = next((i for i, each in enumerate(index) if each != _WHOLE), len(index))
    at, *rest = index[axis:] or [None]
    size = (shape[axis] or 0) if axis < len(shape) else 0
    is_one = isinstance(at, int) and -size <= at < size and value.rank == len(shape) - 1
    return (axis, at % size) if is_one and all(each in (_WHOLE, ...) for each in rest) else None


def _stack(value: Value, axis: int) -> Node | None:
    """The Pack along this axis, if its check of the parts' shapes cannot fail."""
    node = value.producer("Pack")
    is_safe = node and all(sizes.same(part, node.inputs[0]) for part in node.inputs)
    return node if node and is_safe and node.attr("axis") % (value.rank or 1) == axis else None


def _rows_gathered(value: Value, axis: int) -> Node | None:
    node = value.producer("GatherV2")
    is_plain = node and node.inputs[1].rank == 1 and not node.attr("batch_dims")
    return node if node and is_plain and axis and axis_of(node.inputs[2], value.rank) == 0 else None


def can_take_apart(value: Value, axis: int, count: int) -> bool:
    if gather := _rows_gathered(value, axis):
        return can_take_apart(gather.inputs[0], axis, count)
    stack = _stack(value, axis)
    return stack is not None and len(stack.inputs) == count


def part_of(b: Builder, value: Value, axis: int, index: int) -> Value:
    """Builds the entry with this index along the axis, which the value must have."""
    if stack := _stack(value, axis):
        return stack.inputs[index]
    rank, kept = value.rank or 0, [n for i, n in enumerate(sizes.of(value)) if i != axis]
    repeats = bound(_REPEATED, value) if axis else None
    if gather := _rows_gathered(value, axis):
        part = b.gather(part_of(b, gather.inputs[0], axis, index), gather.inputs[1])
    elif repeats and repeats["repeat"][0] == 0:
        part = _repeated(b, part_of(b, repeats["x"], axis, index), repeats["repeat"][1])
    elif fill := value.producer("Fill"):
        others = b.constant(np.delete(np.arange(rank), axis), np.int32)
        part = b.like(
            fill, [b.gather(fill.inputs[0], others, shape=(rank - 1,)), fill.inputs[1]], None
        )
    else:
        bounds = [b.constant([0] * axis + [n], np.int32) for n in (index, index + 1)]
        masks = dict.fromkeys(("begin_mask", "end_mask"), (1 << axis) - 1)
        inputs = [value, *bounds, b.constant([1] * (axis + 1), np.int32)]
        part = b.op(
            "StridedSlice", inputs, None, Index=tf.int32, shrink_axis_mask=1 << axis, **masks
        )
    sizes.assign(part, kept)
    return part


def _repeated(b: Builder, x: Value, count: int) -> Value:
    """Builds `tf.repeat(x, count, axis=0)` as a gather."""
    zero, one, times = (b.constant(n, np.int32) for n in (0, 1, count))
    rows = b.gather(b.op("Shape", [x], (x.rank,)), zero, shape=())
    limits = [zero, b.op("Mul", [rows, times], ()), one]
    numbers = b.raw(
        "Range", limits, {"Tidx": tf.compat.v1.AttrValue(type=tf.int32.as_datatype_enum)}, (None,)
    )
    return b.gather(x, b.op("FloorDiv", [numbers, times], (None,)))


@rule("part-of-a-fill", op("StridedSlice", op("Fill", ...).kept().named("fill"), ...))
def part_of_fill(node: Node, fill: Node) -> Result:
    """A decoder's empty cache is one large block of zeros, of which each layer takes a part."""
    pick = picked(node.output)
    return pick and (lambda b: part_of(b, fill.output, *pick))
