"""Gives each cache that a loop carries a tensor of its own, which a program can write in place.

Dynamic updates write it, or else it grows on its first axis.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...graph import folding, ops, sizes
from ...graph.families import UPDATE_SLICE
from ...graph.ir import Node, Value
from ...ops.decoding.parts import can_take_apart, part_of, picked
from ...ops.forms import axis_of
from ...rewriting.builder import Builder
from .draft import Draft, Slot

# An update's start is moved back until the update fits, so this one writes the last row.
_PAST_THE_END = 1 << 30


def separate(draft: Draft) -> None:
    pending = [slot for slot in draft.slots if slot.argument.dtype in (tf.float32, tf.bfloat16)]
    for slot in pending:
        if parts := _unstack(draft, slot):
            pending += parts
        elif not _grow_on_first_axis(draft, slot):
            _carry_the_concat(draft, slot)


def _last(slot: Slot, b: Builder) -> Value:
    assert slot.last
    return slot.last(b)


def _unstack(draft: Draft, slot: Slot) -> list[Slot]:
    """Carries each part of a stack by itself, if the body only takes it apart and stacks it again.

    keras-hub has the keys and the values of all layers in one tensor.
    """
    whole, following = slot.argument, draft.next_of(slot)
    readers = [node for node, _ in whole.uses if node.op != "Shape"]
    picks = {value: picked(value) for node in readers for value in node.outputs}
    axes = {pick and pick[0] for pick in picks.values()}
    if draft.graph.sink in readers or len(axes) != 1 or (axis := axes.pop()) is None:
        return []
    count = (whole.shape or ())[axis] or 0
    if not can_take_apart(following, axis, count):
        return []
    b, parts = draft.builder(), list[Slot]()
    for index in range(count):
        parts.append(part := draft.add(part_of(draft.outside, slot.first, axis, index)))
        sizes.assign(part.argument, [n for i, n in enumerate(sizes.of(whole)) if i != axis])
        draft.set_next(part, part_of(b, following, axis, index))
    for value, pick in picks.items():
        draft.engine.reroute(value.uses, parts[pick[1]].argument)  # type: ignore[index]
    for node in [node for node, _ in whole.uses if node.op == "Shape"]:
        draft.engine.reroute(node.output.uses, _stacked_shape(b, node, parts, axis))
    draft.engine.prune([node for node, _ in whole.uses])
    draft.retire(slot, functools.partial(_stacked, parts, axis))
    return parts


def _stacked_shape(b: Builder, shape: Node, parts: Sequence[Slot], axis: int) -> Value:
    rank = parts[0].argument.rank or 0
    own = b.like(shape, [parts[0].argument], (rank,))
    count = b.constant([len(parts)], shape.attr("out_type").as_numpy_dtype)
    pieces = [b.part(own, 0, axis), count, b.part(own, axis, rank), b.constant(0, np.int32)]
    return b.op("ConcatV2", pieces, (rank + 1,), N=3)


def _stacked(parts: Sequence[Slot], axis: int, b: Builder) -> Value:
    return b.op("Pack", [_last(part, b) for part in parts], N=len(parts), axis=axis)


def _grow_on_first_axis(draft: Draft, slot: Slot) -> bool:
    """New rows then go at the buffer's end. Attention reads its axes in any order."""
    cache, longer = slot.argument, draft.next_of(slot)
    concat, rank = longer.node, cache.rank or 0
    if concat.op != "ConcatV2" or len(concat.inputs) != 3 or concat.inputs[0] is not cache:
        return False
    axis = axis_of(concat.inputs[2], rank)
    if not axis or rank < 3 or concat.inputs[1].rank != rank:
        return False
    order = [axis, *(i for i in range(rank) if i != axis)]
    back, b = np.argsort(order).tolist(), draft.builder()
    turned = draft.add(draft.outside.transpose(slot.first, order))
    turned.argument.shape = tuple((cache.shape or ())[i] for i in order)
    sizes.assign(turned.argument, [sizes.of(cache)[i] for i in order])
    parts = [turned.argument, b.transpose(concat.inputs[1], order), b.constant(0, np.int32)]
    grown = b.like(concat, parts, turned.argument.shape, Tidx=tf.int32)
    draft.set_next(turned, grown)
    draft.engine.reroute(longer.uses, b.transpose(grown, back))
    draft.engine.prune([concat])
    draft.engine.reroute(cache.uses, b.transpose(turned.argument, back))
    draft.retire(slot, lambda b: b.transpose(_last(turned, b), back))
    return True


def _is_range_of(value: Value, whole: Value, axis: int, wanted: range) -> bool:
    node = value.node
    if node.op != "StridedSlice" or node.inputs[0] is not whole or value.rank != whole.rank:
        return False
    if not all(each.is_constant for each in node.inputs[1:]):
        return False
    index = folding.slice_index(node, *(each.node.array for each in node.inputs[1:]))
    ranges = [range(n or 0) for n in whole.shape or ()]
    if not all(isinstance(each, slice) for each in index):
        return False
    taken = [*(r[cut] for r, cut in zip(ranges, index, strict=False)), *ranges[len(index) :]]
    return taken == [*ranges[:axis], wanted, *ranges[axis + 1 :]]


def _carry_the_concat(draft: Draft, slot: Slot) -> None:
    """Hugging Face appends the new row to a cache of fixed size, attends, and then moves that row
    to its place. With room for the appended row, both steps are updates."""
    cache, update = slot.argument, draft.next_of(slot).node
    concat = cache.only_reader
    if update.op != UPDATE_SLICE or not concat or concat.op != "ConcatV2":
        return
    (old, row, *rest), longer = concat.inputs, concat.output
    if old is not cache or len(rest) != 1 or not (cache.is_static and row.is_static):
        return
    shape = np.array(cache.shape)
    if (axis := axis_of(rest[0], cache.rank)) is None or not row.shape or not row.shape[axis]:
        return
    length, added = shape[axis], np.eye(len(shape), dtype=int)[axis] * row.shape[axis]
    head, tail, starts = update.inputs
    is_moved = (
        _is_range_of(head, longer, axis, range(length))
        and _is_range_of(tail, longer, axis, range(length, length + added[axis]))
        and starts.shape == (len(shape),)
        and added[axis] <= length
    )
    if not is_moved:
        return
    padding = draft.outside.constant(np.stack([0 * added, added], 1), np.int32)
    roomy = draft.add(draft.outside.op("Pad", [slot.first, padding], longer.shape))
    b, integer = draft.builder(), starts.dtype.as_numpy_dtype  # type: ignore[union-attr]
    at_the_end = b.constant(np.sign(added) * _PAST_THE_END, integer)
    appended = b.like(update, [roomy.argument, row, at_the_end], longer.shape)
    inside = b.op("Minimum", [starts, b.constant(shape - row.shape, integer)], starts.shape)
    draft.set_next(roomy, b.like(update, [appended, row, inside], longer.shape))
    draft.engine.reroute(longer.uses, appended)
    draft.engine.prune([concat])

    def without_room(b: Builder) -> Value:
        bounds = [b.constant(each, np.int32) for each in (0 * shape, shape)]
        return b.op("Slice", [_last(roomy, b), *bounds], Index=tf.int32)

    draft.retire(slot, without_room)


def carry_in_float32(draft: Draft) -> None:
    """A bfloat16 model computes in float32, and would convert its whole cache for each token."""
    caches = [slot for slot in draft.slots if slot.argument.dtype == tf.bfloat16]
    for slot in [slot for slot in caches if draft.next_of(slot) is not slot.argument]:
        wide, b = draft.add(draft.outside.cast(slot.first, tf.float32)), draft.builder()
        sizes.assign(wide.argument, sizes.of(slot.argument))
        wide.argument.shape = slot.argument.shape
        draft.set_next(wide, b.cast(draft.next_of(slot), tf.float32))
        attrs = ops.encode("Cast", SrcT=tf.float32, DstT=tf.bfloat16)
        draft.engine.reroute(
            slot.argument.uses, b.raw("Cast", [wide.argument], attrs, slot.argument.shape)
        )
        draft.retire(slot, lambda b, wide=wide: b.cast(_last(wide, b), tf.bfloat16))  # type: ignore[misc]
