"""Makes one kernel of a recurrent layer's whole loop."""

import functools
from collections.abc import Callable

import tensorflow as tf

from ...graph import folding, ops, shapes, sizes
from ...graph.ir import Node, Value
from ...rewriting import loop_forms
from ...rewriting.builder import Builder
from ...rewriting.engine import Build, Replacement
from ...rewriting.loop_forms import Loop, Variable
from ...rewriting.refusals import Refused, require
from ...targets.gates import reason_to_stay_stock
from ..family import Run
from . import building, counting, gradients, tapes
from .building import RULE
from .cells import Cell, Term
from .lowering import Order


def _has_unknown_items(stack: Node, items: Variable) -> bool:
    """Whether TensorFlow lacks the shape of an item until one is written."""

    def unknown_axes(shape: Value) -> set[int]:
        numbers = sizes.contents(shape)
        if numbers is not None and not numbers.ndim:
            return {0, 1}
        return set() if numbers is None else {i for i, n in enumerate(numbers.flat) if n == -1}

    return bool(unknown_axes(stack.inputs[1]) & unknown_axes(items.first.node.inputs[0]))


def _fuse(run: Run, loop: Loop) -> None:
    cell = Cell(loop)
    steps, after = counting.count_steps(loop, cell, loop.condition), list[Node]()
    outputs: dict[Value, tuple[Term, Order]] = {}
    invariants: dict[Value, Build] = {}
    handles: dict[Value, Value] = {}
    needs_steps = False
    for variable in [each for each in loop.variables if each.last and each.last.uses]:
        assert variable.last
        if variable.last.dtype == tf.resource and loop.outside(variable.seen[-1]):
            handles[variable.last] = variable.first
            continue
        kept = counting.pushed(loop, variable)
        if kept and cell.is_invariant(kept) and (reads := tapes.reads_of_first_item(variable.last)):
            after += reads
            invariants |= {read.output: cell.hoisted(kept) for read in reads[1::2]}
            continue
        stacks = [reader for reader, _ in variable.last.uses if reader.op == "TensorListStack"]
        if not stacks:
            is_state = (
                variable.last.dtype == tf.float32
                and cell.term(variable.seen[-1])
                and variable in cell.states
            )
            require(is_state, "a counter or a list is read after the loop", "other-reader")
        for stack in stacks:
            term, order = counting.written(loop, cell, variable, steps)
            nodes, order = counting.rearranged(run.graph, stack, order)
            after += nodes
            needs_steps |= stack.rule != RULE and _has_unknown_items(stack, variable)
            outputs[nodes[-1].output] = term, order
    building.check(run, cell, steps)

    def build(b: Builder) -> Replacement:
        kernel = building.kernel(b, cell, steps, [*outputs.values()], needs_steps)
        pairs = zip(cell.states, kernel.outputs, strict=False)
        values = {state.last: value for state, value in pairs if state.last}
        values |= zip(outputs, kernel.outputs[len(cell.states) :], strict=True)
        for last, first in handles.items():  # whatever uses the variable next must still wait
            values[last] = b.node("Identity", [first], ops.encode("Identity", T=tf.resource)).output
            b.wait_for(values[last].node, kernel)
        return Replacement(kernel, values | {old: new(b) for old, new in invariants.items()})

    loop_forms.replace(run.engine, RULE, loop, after, build)


def _is_like_a_layer(loop: Loop) -> bool:
    names = {node.op for node in loop.body}
    has_items = not names.isdisjoint(("TensorListGetItem", "TensorListPopBack"))
    return has_items and not names.isdisjoint(("MatMul", "_FusedMatMul"))


def fuse_loops(run: Run) -> None:
    """A gradient's loop goes first. It then reads whole tensors from the forward loop, in place of
    the lists through which the two were tied."""
    position = {node: i for i, node in enumerate(run.graph.ordered())}

    def loops() -> list[Loop]:
        found = filter(_is_like_a_layer, loop_forms.loops_of(run.graph))
        return sorted(found, key=lambda loop: position.get(loop.anchor, 0))

    recorded = tapes.Recordings()
    for is_wanted, change in (
        (tapes.records, recorded.add),
        (tapes.replays, functools.partial(gradients.fuse, run, recorded)),
        (lambda loop: not tapes.replays(loop), functools.partial(_fuse, run)),
    ):
        for anchor in [loop.anchor for loop in loops() if is_wanted(loop)]:
            run.engine.attempt(RULE, anchor, _change_or_decline, run, anchor, change)
    del run.engine.fired[RULE]  # the report lists it as a rewrite, and not as a simplification


def _change_or_decline(run: Run, anchor: Node, change: Callable[[Loop], None]) -> None:
    """The loop is read afresh, since an earlier change may have replaced its inputs."""
    if anchor not in run.graph or not (loop := loop_forms.loop_at(anchor)):
        return
    try:
        if problem := next(
            filter(None, map(reason_to_stay_stock, [*loop.nodes, *loop.body])), None
        ):
            raise Refused(problem)
        change(loop)
    except Refused as refusal:
        if (entry := run.refusal(anchor, RULE, refusal.reason)) not in run.report.declined_fusions:
            run.report.declined_fusions.append(entry)
    else:
        shapes.trace_sizes(run.graph)
        folding.mark_weights(run.graph)
