"""How many steps a loop takes, and what it writes to its lists at each."""

from ...graph import sizes
from ...graph.ir import Graph, Node, Value
from ...graph.symbols import Number
from ...rewriting.loop_forms import Loop, Variable, unwrapped
from ...rewriting.refusals import refuse, require
from .cells import Cell, Term, is_number, reordered
from .lowering import Order

UNCOUNTED = "it does not count from 0 to the length of a sequence"


def _number(value: Value) -> Number | None:
    array = value.constant if value.is_constant else sizes.contents(value)
    return None if array is None or array.ndim else array.item()


def count_steps(loop: Loop, cell: Cell, condition: Value) -> Number:
    node = unwrapped(condition).node
    if node.op == "LogicalAnd":
        a, b = (count_steps(loop, cell, part) for part in node.inputs)
        require(a == b or (isinstance(a, int) and isinstance(b, int)), UNCOUNTED)
        return a if a == b else min(a, b)
    require(node.op == "Less" and cell.is_counter(node.inputs[0]), UNCOUNTED)
    end = loop.outside(node.inputs[1]) or unwrapped(node.inputs[1])
    if (number := _number(end)) is None:
        refuse("unsupported", UNCOUNTED)
    return number


def pushed(loop: Loop, items: Variable) -> Value | None:
    """What each step appends to a list that starts empty, as autodiff does to keep a value."""
    push = unwrapped(items.next).node
    is_kept = items.first.node.op == "EmptyTensorList" and push.op == "TensorListPushBack"
    return unwrapped(push.inputs[1]) if is_kept and loop.variable(push.inputs[0]) is items else None


def written(loop: Loop, cell: Cell, items: Variable, steps: Number) -> tuple[Term, Order]:
    """What a list gets at each step."""
    if value := pushed(loop, items):
        limit = _number(items.first.node.inputs[1])
        has_room = limit in (-1, steps) or (
            isinstance(limit, int) and isinstance(steps, int) and limit > steps
        )
        require(has_room, "a list may be too short for the loop's steps")
        last_only = False
    else:
        write, empty = unwrapped(items.next).node, items.first.producer("TensorListReserve")
        if (
            not empty
            or write.op != "TensorListSetItem"
            or loop.variable(write.inputs[0]) is not items
        ):
            refuse("other-reader", "a list other than its outputs is read after the loop")
        length, index, value = _number(empty.inputs[1]), write.inputs[1], write.inputs[2]
        last_only = length == 1 and is_number(index, 0)
        require(
            last_only or (length == steps and cell.is_counter(index)),
            "the loop does not write one output for each time step",
        )
    term = cell.term(value)
    require(term.has_rows, "the loop outputs a value that has no batch axis")
    return term, Order(last_only=bool(last_only))


def rearranged(graph: Graph, stack: Node, order: Order) -> tuple[list[Node], Order]:
    """The stack, and the nodes after it whose work the kernel does as it writes."""
    nodes = [stack]
    while (reader := nodes[-1].output.only_reader) and not graph.is_pinned(nodes[-1]):
        if reader is graph.sink or not (later := reordered(reader, order)):
            break
        nodes, order = [*nodes, reader], later
    return nodes, order
