"""Makes one kernel of a recurrent layer's whole loop."""

from collections.abc import Sequence

import tensorflow as tf

from ...base.config import AllowList
from ...graph import folding, shapes, sizes, symbols
from ...graph.ir import Node, Value
from ...graph.symbols import Number
from ...rewriting import loop_forms
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.loop_forms import Loop, Variable, unwrapped
from ...rewriting.refusals import Refused, refuse, require
from ...targets.gates import reason_to_stay_stock
from ..family import Run
from . import lowering
from .cells import Cell, Term, is_number, reordered
from .lowering import Order, Recurrence

_RULE = "recurrence"
_UNCOUNTED = "it does not count from 0 to the length of a sequence"


def _number(value: Value) -> Number | None:
    array = value.constant if value.is_constant else sizes.contents(value)
    return None if array is None or array.ndim else array.item()


def _steps(loop: Loop, cell: Cell, condition: Value) -> Number:
    node = unwrapped(condition).node
    if node.op == "LogicalAnd":
        a, b = (_steps(loop, cell, part) for part in node.inputs)
        require(a == b or (isinstance(a, int) and isinstance(b, int)), _UNCOUNTED)
        return a if a == b else min(a, b)
    require(node.op == "Less" and cell.is_counter(node.inputs[0]), _UNCOUNTED)
    end = loop.outside(node.inputs[1]) or unwrapped(node.inputs[1])
    if (number := _number(end)) is None:
        refuse("unsupported", _UNCOUNTED)
    return number


def _written(loop: Loop, cell: Cell, items: Variable, steps: Number) -> tuple[Term, Order]:
    """What a list gets at each step."""
    write, empty = unwrapped(items.next).node, items.first.producer("TensorListReserve")
    if not empty or write.op != "TensorListSetItem" or loop.variable(write.inputs[0]) is not items:
        refuse(
            "other-reader",
            "a list other than its outputs is read after the loop, as for a gradient",
        )
    length, index = _number(empty.inputs[1]), write.inputs[1]
    last_only = length == 1 and is_number(index, 0)
    require(
        last_only or (length == steps and cell.is_counter(index)),
        "the loop does not write one output for each time step",
    )
    term = cell.term(write.inputs[2])
    require(term.has_rows, "the loop outputs a value that has no batch axis")
    return term, Order(last_only=bool(last_only))


def _has_unknown_items(stack: Node, items: Variable) -> bool:
    """Whether TensorFlow lacks the shape of an item until one is written."""

    def unknown_axes(shape: Value) -> set[int]:
        numbers = sizes.contents(shape)
        if numbers is not None and not numbers.ndim:
            return {0, 1}
        return set() if numbers is None else {i for i, n in enumerate(numbers.flat) if n == -1}

    return bool(unknown_axes(stack.inputs[1]) & unknown_axes(items.first.node.inputs[0]))


def _rearranged(run: Run, stack: Node, order: Order) -> tuple[list[Node], Order]:
    """The stack, and the nodes after it whose work the kernel does as it writes."""
    nodes = [stack]
    while (reader := nodes[-1].output.only_reader) and not run.graph.is_pinned(nodes[-1]):
        if reader is run.graph.sink or not (later := reordered(reader, order)):
            break
        nodes, order = [*nodes, reader], later
    return nodes, order


def _fuse(run: Run, loop: Loop) -> None:
    cell = Cell(loop)
    steps, after = _steps(loop, cell, loop.condition), list[Node]()
    outputs: dict[Value, tuple[Term, Order]] = {}
    needs_steps = False
    for variable in [each for each in loop.variables if each.last and each.last.uses]:
        assert variable.last
        stacks = [reader for reader, _ in variable.last.uses if reader.op == "TensorListStack"]
        if not stacks:
            is_state = (
                variable.last.dtype == tf.float32
                and cell.term(variable.seen[-1])
                and variable in cell.states
            )
            require(
                is_state,
                "a counter or a list is read after the loop, as for a gradient",
                "other-reader",
            )
        for stack in stacks:
            term, order = _written(loop, cell, variable, steps)
            nodes, order = _rearranged(run, stack, order)
            after += nodes
            needs_steps |= _has_unknown_items(stack, variable)
            outputs[nodes[-1].output] = term, order
    following = [cell.term(state.next) for state in cell.states]  # which may add more states
    require(cell.states and cell.weights, "no state is multiplied by weights")
    pairs = zip(following, cell.states, strict=True)
    require(
        all(term.width == state.first.channels and term.has_rows for term, state in pairs),
        "a loop variable changes its shape between time steps",
    )
    require(any(sequence.steps == steps for sequence in cell.sequences), _UNCOUNTED)
    allowed = AllowList(run.target.config)
    is_allowed = "MatMul" in allowed and not any(op in allowed.removed for op in cell.ops)
    require(is_allowed, "an op in the loop's body is not on the allow-list", "not-allowed")
    lasts = {state.last: i for i, state in enumerate(cell.states) if state.last}
    # The kernel takes the number of steps from the first sequence.
    ranked = sorted(range(len(cell.sequences)), key=lambda i: cell.sequences[i].steps != steps)

    def build(b: Builder) -> Replacement:
        spec = Recurrence(
            sequences=[cell.sequences[i].build(b) for i in ranked],
            orders=[cell.sequences[i].order for i in ranked],
            states=[cell.first(state, b) for state in cell.states],
            vectors=[vector(b) for vector in cell.vectors],
            weights=[matrix(b) for matrix in cell.weights],
            names=[
                *(("sequence", i) for i in ranked),
                *(("state", i) for i in range(len(cell.states))),
                *(("vector", i) for i in range(len(cell.vectors))),
            ],
            steps=cell.steps,
            next_states=[term.name for term in following],
            outputs=[(term.name, order) for term, order in outputs.values()],
            needs_steps=needs_steps,
        )
        kernel = lowering.recurrence(b, spec)
        values = {last: kernel.outputs[i] for last, i in lasts.items()}
        values |= zip(outputs, kernel.outputs[len(cell.states) :], strict=True)
        _describe(spec, kernel.outputs, steps, [*following, *(t for t, _ in outputs.values())])
        return Replacement(kernel, values)

    loop_forms.replace(run.engine, _RULE, loop, after, build)
    del run.engine.fired[_RULE]  # the report lists it as a rewrite, and not as a simplification


def _describe(
    spec: Recurrence, results: Sequence[Value], steps: Number, terms: Sequence[Term]
) -> None:
    """Gives the results their sizes, which TensorFlow loses in a lowered loop."""
    batches = [
        sizes.of(x)[not order.batch_first]
        for x, order in zip(spec.sequences, spec.orders, strict=True)
    ]
    batches += [sizes.of(state)[0] for state in spec.states]
    orders = [*(None for _ in spec.states), *(order for _, order in spec.outputs)]
    for value, order, term in zip(results, orders, terms, strict=True):
        leading = [batches[0] if len({*batches}) == 1 else symbols.fresh()]
        if order:
            leading.insert(order.batch_first, 1 if order.last_only else steps)
        value.sizes = (*leading, term.width)
        value.shape = tuple(n if isinstance(n, int) else None for n in value.sizes)


def fuse_loops(run: Run) -> None:
    for loop in loop_forms.loops_of(run.graph):
        ops = {node.op for node in loop.body}
        if "TensorListGetItem" not in ops or ops.isdisjoint(("MatMul", "_FusedMatMul")):
            continue  # it is nothing like a recurrent layer
        run.engine.attempt(_RULE, loop.anchor, _fuse_or_decline, run, loop)


def _fuse_or_decline(run: Run, loop: Loop) -> None:
    try:
        if problem := next(
            filter(None, map(reason_to_stay_stock, [*loop.nodes, *loop.body])), None
        ):
            raise Refused(problem)
        _fuse(run, loop)
    except Refused as refusal:
        run.report.declined_fusions.append(run.refusal(loop.anchor, _RULE, refusal.reason))
    else:
        shapes.trace_sizes(run.graph)
        folding.mark_weights(run.graph)
