"""Reads the body of a gradient's loop as a cell that goes through the time steps backward.

It knows no particular layer: it reads whatever autodiff has made of the forward cell.
"""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.loop_forms import Loop, Variable, unwrapped
from ...rewriting.refusals import refuse, require
from .cells import Cell, Series, Term, constant, is_number, sliced_columns, without_tiling
from .lowering import Order
from .tapes import Forward, Recordings, Tape

_UNKNOWN_SHAPE = "the gradient's loop depends on a shape that is not known"


def is_zeros(value: Value) -> bool:
    node = unwrapped(value).node
    if node.op == "Fill":
        return is_zeros(node.inputs[1])
    return node.op == "ZerosLike" or ((array := constant(value)) is not None and not array.any())


class BackwardCell(Cell):
    def __init__(self, loop: Loop, recorded: Recordings, forward: Forward) -> None:
        super().__init__(loop)
        self._recorded, self._forward = recorded, forward
        self._firsts: dict[Variable, Build] = {}  # of the states that are no loop variables

    def tape(self, value: Value) -> Tape | None:
        """The tape from which each step pops this value."""
        value = unwrapped(value)
        pop = value.node
        items = self._loop.variable(pop.inputs[0]) if pop.op == "TensorListPopBack" else None
        if not items or value.index != 1 or unwrapped(items.next) is not pop.output:
            return None
        tape = self._recorded.tape(items.first)
        return tape if tape and tape.forward is self._forward else None

    def is_forward_step(self, value: Value) -> bool:
        """Whether it is the number of the step that is being undone."""
        return bool((tape := self.tape(value)) and self._forward.cell.is_counter(tape.pushed))

    def is_invariant(self, value: Value) -> bool:
        if tape := self.tape(value):
            return self._forward.cell.is_invariant(tape.pushed)
        return super().is_invariant(value)

    def shape_of(self, invariant: Value) -> tuple[int | None, ...] | None:
        if tape := self.tape(invariant):
            return self._forward.cell.shape_of(tape.pushed)
        return super().shape_of(invariant)

    def hoisted(self, value: Value) -> Build:
        if not (tape := self.tape(value)):
            return super().hoisted(value)
        if outside := self._forward.loop.outside(tape.pushed):
            return lambda b: outside
        require(None not in (self.shape_of(value) or [None]), _UNKNOWN_SHAPE)
        return tape.first_item

    def first(self, state: Variable, b: Builder) -> Value:
        return self._firsts[state](b) if state in self._firsts else super().first(state, b)

    def _next_state(self, state: Variable) -> Term:
        is_cleared = is_zeros(state.next) and not (state.last and state.last.uses)
        return self._zeros(state.first.channels) if is_cleared else super()._next_state(state)

    def _zeros(self, width: int | None) -> Term:
        return self._add(
            "vector", self.vectors, lambda b: b.constant(np.zeros(width or 0, "f")), width
        )

    def _own_state(self, value: Value, like: Value, following: Value, first: Build) -> Term:
        self._firsts[state := Variable(like, [value], following, None)] = first
        return self._add("state", self.states, state, like.channels)

    def _read(self, value: Value) -> Term:
        node, tape = value.node, self.tape(value)
        outside = tape and self._forward.loop.outside(tape.pushed)
        if outside and outside.rank == 2 and not self._row(value):  # such as dropout's mask
            return self._own_state(value, outside, value, lambda b: outside)
        if node.op == "TensorListGetItem" and (term := self._incoming_gradient(node)):
            return term
        if (same := self.unbroadcast(value)) is not value:
            return self.term(same)
        if node.op == "ZerosLike":
            return self._zeros(self.term(node.inputs[0]).width)
        if node.op == "StridedSliceGrad":
            return self._padded(node)
        return super()._read(value)

    def _sequence(self, value: Value) -> Series | None:
        if not (tape := self.tape(value)):
            return super()._sequence(value)
        forward, item = self._forward, tape.pushed
        item = without_tiling(item)[0] if item.dtype == tf.bool else item
        given = forward.cell.items_of(item)
        if given and given.steps == forward.steps:
            order = dataclasses.replace(given.order, reversed=not given.order.reversed)
            return dataclasses.replace(given, order=order)
        is_kept = item.dtype == tf.float32 and not self.is_invariant(value)
        return tape.stacked() if is_kept and forward.cell.term(item).has_rows else None

    def _incoming_gradient(self, read: Node) -> Term | None:
        """The gradient of the forward loop's output. Each step takes its item, and leaves zeros."""
        items, index = self._loop.variable(read.inputs[0]), unwrapped(read.inputs[1])
        clear = unwrapped(items.next).node if items else None
        if not items or not clear or clear.op != "TensorListSetItem":
            return None
        is_only = is_number(index, 0) and is_number(clear.inputs[1], 0)
        is_each = self.is_forward_step(index) and self.is_forward_step(clear.inputs[1])
        is_cleared = self._loop.variable(clear.inputs[0]) is items and is_zeros(clear.inputs[2])
        if not (is_cleared and (is_only or is_each)):
            return None
        source = unwrapped(items.first).node
        if source.op == "ZerosLike":
            return self._zeros(self._width_in(read.inputs[2]))
        whole = source.inputs[0] if source.op == "TensorListFromTensor" else None
        if not whole or whole.rank != 3:
            return None
        if is_only:
            zero, shape = np.int32(0), (whole.shape or ())[1:]
            return self._own_state(
                read.output,
                whole,
                clear.inputs[2],
                lambda b: b.gather(whole, b.constant(zero), 0, shape),
            )
        series = Series.of(whole, Order(reversed=True))
        return self._item(series) if series else None

    def _measured(self, shape: Value) -> Term | None:
        """The value of the forward cell that has this shape."""
        tape = self.tape(shape)
        shape = tape.pushed if tape else unwrapped(shape)
        if shape.node.op not in ("Shape", "ShapeN"):
            return None
        tensor = shape.node.inputs[shape.index]
        if not tape and (own := self.tape(tensor)):
            return self._forward.cell.term(own.pushed)
        return self._forward.cell.term(tensor) if tape else None

    def _width_in(self, shape: Value) -> int:
        if (array := constant(shape)) is not None and array.shape == (2,) and array[1] > 0:
            return int(array[1])
        if not (term := self._measured(shape)):
            refuse("unknown-shape", _UNKNOWN_SHAPE)
        return term.width

    def broadcast_sum(self, value: Value) -> tuple[Value, Value] | None:
        """A gradient and the shape to which autodiff sums it, in case that was broadcast."""
        back = unwrapped(value).node
        total = unwrapped(back.inputs[0]).node if back.op == "Reshape" else None
        if not total or total.op != "Sum" or self._forward.batch is None:
            return None
        axes, shape = unwrapped(total.inputs[1]), unwrapped(back.inputs[1])
        if axes.node.op != "BroadcastGradientArgs":
            return None
        own = unwrapped(axes.node.inputs[axes.index])
        is_same = own is shape or (own.is_constant and np.array_equal(own.constant, shape.constant))  # type: ignore[arg-type]
        return (total.inputs[0], shape) if is_same else None

    def unbroadcast(self, value: Value) -> Value:
        """Past such a sum, if it has nothing to add up."""
        if not (found := self.broadcast_sum(value)) or not (like := self._measured(found[1])):
            return value
        is_whole = like.has_rows and like.width == self.term(found[0]).width
        return found[0] if is_whole else value

    def _padded(self, node: Node) -> Term:
        """The gradient of a slice of columns."""
        shape, *bounds, gradient = node.inputs
        width, inner = self._width_in(shape), self.term(gradient)
        first, count = sliced_columns(node, width, [*map(constant, bounds)])
        require(count == inner.width, "the gradient of a slice does not fit that slice")
        before, after = ([self._zeros(n)] if n else [] for n in (first, width - first - count))
        return functools.reduce(self._joined, [*before, inner, *after])
