"""Makes one kernel of a recurrent layer's gradient.

Only the states' gradients stay in the loop. The weights' gradients are sums over the time steps,
and the input's is a product at each, so both become large products after the loop.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from ...graph import sizes
from ...graph.families import ADDS
from ...graph.ir import Node, Value
from ...rewriting import loop_forms
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.loop_forms import Loop, Variable, unwrapped
from ...rewriting.refusals import refuse, require
from ..family import Run
from . import building, counting
from .backward_cells import BackwardCell, is_zeros
from .cells import Cell, Term, constant
from .lowering import Order
from .tapes import Forward, Recordings

# Builds a value from the kernel's outputs.
Finish = Callable[[Builder, Sequence[Value]], Value]
_AS_TAPES = Order(reversed=True)
_SUMS = ("AddN", *ADDS)
# The inputs in which each op is linear. Its others must not change from step to step.
_LINEAR = {
    **dict.fromkeys((*_SUMS, "Pack"), slice(None)),
    **dict.fromkeys(("Reshape", "Pad", "Transpose", "Neg"), slice(1)),
    "ConcatV2": slice(-1),
    "StridedSliceGrad": slice(4, 5),
}


def _forward_of(loop: Loop, recorded: Recordings) -> Forward:
    """The gradient takes as many steps as the forward loop has counted."""
    test = unwrapped(loop.condition).node
    counts = test.op == "Less" and Cell(loop).is_counter(test.inputs[0])
    end = loop.outside(test.inputs[1]) if counts else None
    if not end or not (forward := recorded.counted_by(end)):
        refuse("unsupported", "it is not the gradient of a loop that the kernel can run")
    return forward


def _increments(loop: Loop, variable: Variable) -> list[Value]:
    """What each step adds to the variable."""
    total = unwrapped(variable.next).node
    others = [value for value in total.inputs if loop.variable(value) is not variable]
    return others if total.op in _SUMS and len(others) == len(total.inputs) - 1 else []


class _Results:
    """Works out how each value that is read after the loop follows from the kernel's outputs."""

    def __init__(self, run: Run, loop: Loop, cell: BackwardCell, forward: Forward) -> None:
        self._graph, self._loop, self._cell, self._forward = run.graph, loop, cell, forward
        self.outputs: list[tuple[Term, Order]] = []
        self.finishes: dict[Value, Finish] = {}
        self.after: list[Node] = []

    def _output(self, term: Term, order: Order = _AS_TAPES) -> int:
        require(term.has_rows, "the loop outputs a value that has no batch axis")
        if (term, order) not in self.outputs:
            self.outputs.append((term, order))
        return self.outputs.index((term, order))

    def _has_an_item_a_step(self, empty: Node) -> bool:
        tape = self._cell.tape(empty.inputs[1]) if empty.op == "TensorListReserve" else None
        length = tape.pushed.node if tape else None
        is_length = length and length.op == "TensorListLength"
        items = self._forward.loop.outside(length.inputs[0]) if length and is_length else None
        source = items.producer("TensorListFromTensor") if items else None
        return bool(source and sizes.of(source.inputs[0])[:1] == (self._forward.steps,))

    def add_list(self, variable: Variable, stack: Node) -> None:
        """The gradient of a sequence: each step adds a list that has only that step's item."""
        changes = _increments(self._loop, variable)
        write = (
            unwrapped(changes[0]).node if len(changes) == 1 and is_zeros(variable.first) else None
        )
        if not (
            write
            and (stack.op, write.op) == ("TensorListStack", "TensorListSetItem")
            and self._cell.is_forward_step(write.inputs[1])
            and self._has_an_item_a_step(unwrapped(write.inputs[0]).node)
        ):
            refuse("other-reader", "a list other than a sequence's gradient is read after the loop")
        item = unwrapped(write.inputs[2])
        matrix = self._cell.matrix(item.node) if item.node.op == "MatMul" else None
        nodes, order = (
            ([stack], _AS_TAPES) if matrix else counting.rearranged(self._graph, stack, _AS_TAPES)
        )
        self.after += nodes
        at = self._output(self._cell.term(item.node.inputs[0] if matrix else item), order)

        def finish(b: Builder, outputs: Sequence[Value]) -> Value:
            if not matrix:
                return outputs[at]
            shape = (*(outputs[at].shape or ())[:2], matrix[1])
            return b.op("BatchMatMulV2", [outputs[at], matrix[0](b)], shape)

        self.finishes[nodes[-1].output] = finish

    def _sums_rows(self, value: Value) -> bool:
        """Whether it comes by linear ops from sums over the batch."""
        node = unwrapped(value).node
        if self._summed_rows(value) or (node.op == "MatMul" and node.attr("transpose_a")):
            return not node.attr("transpose_b")
        linear = node.inputs[_LINEAR.get(node.op, slice(0))]
        fixed = (each for each in node.inputs if each not in linear)
        return (
            bool(linear)
            and all(map(self._cell.is_invariant, fixed))
            and all(map(self._sums_rows, linear))
        )

    def _summed_rows(self, value: Value) -> tuple[Value, Sequence[int]] | None:
        """The operand of a sum of rows, and the axes of size 1 that come before its columns."""
        node = unwrapped(value).node
        if node.op == "BiasAddGrad" and node.attr("data_format") == "NHWC":
            return node.inputs[0], []
        if node.op == "Sum" and (axes := constant(node.inputs[1])) is not None:
            return (
                (node.inputs[0], [1] * node.attr("keep_dims"))
                if axes.ravel().tolist() == [0]
                else None
            )
        if (found := self._cell.broadcast_sum(value)) and (shape := constant(found[1])) is not None:
            *ones, width = shape.tolist() or [0]
            return (
                (found[0], ones)
                if ones in ([], [1]) and width == self._cell.term(found[0]).width
                else None
            )
        return None

    def _rows(self, value: Value) -> Finish:
        """A matrix with a row for each step and example."""
        term = self._cell.term(value)
        series = self._cell.series_of(term)
        if series and (series.order, series.steps) == (_AS_TAPES, self._forward.steps):
            return lambda b, outputs: b.reshape(series.build(b), [-1, term.width])
        at = self._output(term)
        return lambda b, outputs: b.reshape(outputs[at], [-1, term.width])

    def _total(self, value: Value) -> Finish:
        """The sum of a value over all the steps."""
        node = unwrapped(value).node
        if summed := self._summed_rows(value):
            rows, width = self._rows(summed[0]), self._cell.term(summed[0]).width
            return lambda b, outputs: b.reshape(
                b.op("BiasAddGrad", [rows(b, outputs)], (width,)), [*summed[1], width]
            )
        if node.op == "MatMul":
            parts = [*map(self._rows, node.inputs)]
            shape = tuple(self._cell.term(each).width for each in node.inputs)
        else:
            linear, shape = node.inputs[_LINEAR[node.op]], node.output.shape  # type: ignore[assignment]
            parts = [self._total(x) if x in linear else self._fixed(x) for x in node.inputs]
        return lambda b, outputs: b.like(node, [part(b, outputs) for part in parts], shape)

    def _fixed(self, value: Value) -> Finish:
        build = self._cell.hoisted(value)
        return lambda b, outputs: build(b)

    def add_tensor(self, variable: Variable, last: Value) -> None:
        changes = _increments(self._loop, variable)
        if not (changes and is_zeros(variable.first) and all(map(self._sums_rows, changes))):
            is_state = self._cell.term(variable.seen[-1]) and variable in self._cell.states
            require(is_state, "a value that never changes is read after the loop", "other-reader")
            return
        totals = [*map(self._total, changes)]

        def finish(b: Builder, outputs: Sequence[Value]) -> Value:
            parts = [total(b, outputs) for total in totals]
            value = b.op("AddN", parts, N=len(parts)) if parts[1:] else parts[0]
            value.shape = value.shape if value.is_static else variable.first.shape
            return value

        self.finishes[last] = finish


def fuse(run: Run, recorded: Recordings, loop: Loop) -> None:
    forward = _forward_of(loop, recorded)
    cell = BackwardCell(loop, recorded, forward)
    results = _Results(run, loop, cell, forward)
    used = [(each, each.last) for each in loop.variables if each.last and each.last.uses]
    for variable, last in used:
        for reader, _ in last.uses if last.dtype != tf.float32 else ():
            results.add_list(variable, reader)
    for variable, last in used:
        if last.dtype == tf.float32:
            results.add_tensor(variable, last)
    building.check(run, cell, forward.steps)

    def build(b: Builder) -> Replacement:
        kernel = building.kernel(b, cell, forward.steps, results.outputs, needs_steps=False)
        pairs = zip(cell.states, kernel.outputs, strict=False)
        values = {state.last: value for state, value in pairs if state.last}
        outputs = kernel.outputs[len(cell.states) :]
        return Replacement(
            kernel, values | {v: end(b, outputs) for v, end in results.finishes.items()}
        )

    loop_forms.replace(run.engine, building.RULE, loop, results.after, build)
