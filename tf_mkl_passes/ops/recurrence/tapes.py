"""What a forward loop keeps for its gradient.

Autodiff makes the loop push each value that the gradient needs on a list of its own, a *tape*. The
gradient is a second loop, which pops one item from each tape at each step.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ...graph import ops, sizes, symbols
from ...graph.ir import Node, Value
from ...graph.symbols import Number
from ...rewriting.builder import Builder
from ...rewriting.loop_forms import Loop, unwrapped
from . import counting
from .cells import Cell, Series, is_number
from .lowering import Order


def records(loop: Loop) -> bool:
    return any(node.op == "TensorListPushBack" for node in loop.body)


def replays(loop: Loop) -> bool:
    return any(node.op == "TensorListPopBack" for node in loop.body)


@dataclasses.dataclass(frozen=True)
class Forward:
    loop: Loop
    cell: Cell
    steps: Number
    batch: Number | None  # if all of the cell's sequences and states are sure to have that size


class Tape(NamedTuple):
    forward: Forward
    items: Value  # the list, after the loop
    pushed: Value  # inside the loop

    def stacked(self) -> Series:
        """All of its items, from the last to the first."""
        forward, width = self.forward, self.forward.cell.term(self.pushed).width

        def build(b: Builder) -> Value:
            shape = b.constant([-1, width], np.int32)
            attrs = ops.encode("TensorListStack", element_dtype=tf.float32)
            whole = b.node("TensorListStack", [self.items, shape], attrs).output
            batch = symbols.fresh() if forward.batch is None else forward.batch
            sizes.assign(whole, (forward.steps, batch, width))
            return whole

        return Series(build, Order(reversed=True), forward.steps, width, forward.batch, self.pushed)

    def first_item(self, b: Builder) -> Value:
        """The value, if all items are equal. Reading a variable again could see a later write."""
        shape = self.forward.cell.shape_of(self.pushed)
        zero, one, wanted = (b.constant(n, np.int32) for n in (0, 1, shape))
        never_empty = b.node("TensorListResize", [self.items, one], {}).output
        attrs = ops.encode("TensorListGetItem", element_dtype=self.pushed.dtype)
        item = b.node("TensorListGetItem", [never_empty, zero, wanted], attrs).output
        item.shape = shape
        return item


def reads_of_first_item(items: Value) -> list[Node]:
    """The pairs of nodes that `Tape.first_item` has made, if nothing else reads the list."""
    found = []
    for resize, _ in items.uses:
        read = resize.output.only_reader if resize.op == "TensorListResize" else None
        if not (
            read and read.rule and read.op == "TensorListGetItem" and is_number(read.inputs[1], 0)
        ):
            return []
        found += [resize, read]
    return found


class Recordings:
    """The forward loops of a graph, by the values that they give."""

    def __init__(self) -> None:
        self._tapes: dict[Value, Tape] = {}
        self._counts: dict[Value, Forward] = {}

    def tape(self, items: Value) -> Tape | None:
        return self._tapes.get(unwrapped(items))

    def counted_by(self, count: Value) -> Forward | None:
        return self._counts.get(unwrapped(count))

    def add(self, loop: Loop) -> None:
        """Also gives the loop's outputs their sizes, for the sake of a later layer."""
        cell = Cell(loop)
        steps = counting.count_steps(loop, cell, loop.condition)
        lists = [each for each in loop.variables if each.first.node.op == "TensorListReserve"]
        outputs = {each: counting.written(loop, cell, each, steps) for each in lists}
        for each in loop.variables:
            if (
                each.last
                and each.last.uses
                and each.first.dtype == tf.float32
                and not loop.outside(each.seen[-1])
            ):
                cell.term(each.seen[-1])
        cell.next_states()
        batches = {
            *(each.batch for each in cell.sequences),
            *(sizes.of(state.first)[0] for state in cell.states),
        }
        forward = Forward(loop, cell, steps, batches.pop() if len(batches) == 1 else None)
        for each in loop.variables:
            if each.last and (value := counting.pushed(loop, each)):
                self._tapes[each.last] = Tape(forward, each.last, value)
            elif each.last and cell.is_counter(each.seen[-1]):
                self._counts[each.last] = forward
        if forward.batch is None:
            return
        for state in cell.states:
            if state.last:
                sizes.assign(state.last, (forward.batch, state.first.channels or 0))
        for items, (term, order) in outputs.items():
            for reader, _ in items.last.uses if items.last else ():
                if reader.op == "TensorListStack":
                    length = 1 if order.last_only else steps
                    sizes.assign(reader.output, (length, forward.batch, term.width))
