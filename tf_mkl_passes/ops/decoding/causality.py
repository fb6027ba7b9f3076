"""Proves which rows of its caches a decoding loop never reads.

If each iteration writes row p and attends to no later row, and p goes up by one, then all rows from
the first p on are written before they are read.
"""

import numpy as np
import tensorflow as tf

from ...graph import sizes
from ...graph.families import ADDS, RESHAPES, UPDATE_SLICE
from ...graph.ir import Graph, Node, Overwritten, Value
from ...graph.symbols import Number
from ..attention.lowering import ATTENTION
from ..family import Run
from ..forms import axis_of, number


def _before_views(value: Value) -> Value:
    """Goes back through the ops that only add or drop axes of size 1."""
    while node := value.producer(*RESHAPES, "StridedSlice", "Identity"):
        is_forward = node.op != "StridedSlice" or np.all(node.inputs[3].constant == 1)
        source, result = ([n for n in sizes.of(v) if n != 1] for v in (node.inputs[0], value))
        if not is_forward or node.inputs[0].rank is None or source != result:
            break
        value = node.inputs[0]
    return value


def _start_of_count(value: Value) -> Number | None:
    """The first of the numbers that the value holds, if each is one more than the last."""
    value = _before_views(value)
    node = value.node
    if value.is_constant:
        numbers = node.array.ravel()
        counts = numbers.size and np.array_equal(numbers, np.arange(numbers.size))
        return 0 if counts else None
    if value.producer("Range"):
        return 0 if (number(node.inputs[0]), number(node.inputs[2])) == (0, 1) else None
    if value.producer("BroadcastTo") and {*(value.shape or [0])} == {1}:
        return _start_of_count(node.inputs[0])
    if (
        value.producer("Cast") and value.dtype == tf.float32
    ):  # exact, for any cache that fits memory
        known = sizes.contents(node.inputs[0])
        return known.item() if known is not None and known.size == 1 else None
    if value.producer(*ADDS):
        for counted, shift in (node.inputs, node.inputs[::-1]):
            starts = [*map(_start_of_count, (counted, shift))]
            if shift.shape is not None and {*shift.shape} <= {1} and None not in starts:
                return sum(starts)  # type: ignore[arg-type]
    known = sizes.contents(value)
    return known.item() if known is not None and known.size == 1 else None


def _offsets(mask: Value) -> set[Number]:
    """Each p for which the mask is sure to be 0 wherever a column is after its row plus p."""
    node, last = mask.node, sizes.of(mask)[-2:]
    if len(last) < 2:
        return set()
    if mask.is_constant:
        return set() if np.triu(node.array, 1).any() else {0}
    if mask.producer("GreaterEqual"):
        rows, columns = node.inputs
        is_outer = rows.rank and rows.channels == 1 and sizes.of(columns)[-1:] == last[1:]
        is_plain = {*sizes.of(rows)[:-2], *sizes.of(columns)[:-1]} <= {1}
        start = _start_of_count(rows) if is_outer and is_plain else None
        return {start} if start is not None and _start_of_count(columns) == 0 else set()
    if mask.producer("LogicalAnd", "Cast", "BroadcastTo"):
        sources = node.inputs if node.op == "LogicalAnd" else node.inputs[:1]
    else:
        sources = [source] if (source := _before_views(mask)) is not mask else []
    return {p for each in sources if sizes.of(each)[-2:] == last for p in _offsets(each)}


def hides_later_keys(attention: Node, offset: Number) -> bool:
    """Whether no key or value after a query's row plus the offset can change its result.

    Their scores are replaced, so they do not change the sum, and their weights are then made 0.
    """
    kinds, masks = attention.attr("masks"), iter(attention.inputs[3:])
    offsets = [{0} if kind == "Causal" else _offsets(next(masks)) for kind in kinds]
    hiding = [kind for kind, found in zip(kinds, offsets, strict=True) if offset in found]
    is_replaced = "Select" in hiding or "Causal" in hiding
    return is_replaced and ("Mul" in hiding or "Times" in hiding)


def row_axis(attention: Node, slot: int) -> int:
    """The axis of the rows in the query, the key or the value, or with slot 3 in the result."""
    axes = attention.attr(("query_axes", "key_axes", "value_axes", "output_axes")[slot])
    return int(axes[2]) - 4 + ((attention.inputs[slot] if slot < 3 else attention.output).rank or 4)


def keeps_rows(node: Node, slot: int, axis: int) -> bool:
    """Whether it only reorders the examples of a cache, as a beam search does."""
    is_gather = node.op == "GatherV2" and slot == 0 and node.inputs[1].rank == 1 and axis > 0
    return (
        is_gather and axis_of(node.inputs[2], node.output.rank) == 0 and not node.attr("batch_dims")
    )


def _is_read_up_to(graph: Graph, cache: Value, index: int, axis: int, position: Number) -> bool:
    def is_harmless(reader: Node, slot: int) -> bool:
        if reader is graph.sink:
            return slot == index
        if keeps_rows(reader, slot, axis):
            return _is_read_up_to(graph, reader.output, index, axis, position)
        if reader.op != ATTENTION or slot not in (1, 2) or row_axis(reader, slot) != axis:
            return reader.op == "Shape"
        has_one_row = sizes.of(reader.output)[row_axis(reader, 3) :][:1] == (1,)
        return has_one_row and hides_later_keys(reader, position)

    return all(is_harmless(*use) for use in cache.uses)


def _overwritten(graph: Graph, index: int) -> Overwritten | None:
    cache = graph.arguments[index].output
    readers = [node for node, _ in cache.uses if node.op != "Shape"]
    if [node.op for node in readers] != [UPDATE_SLICE] or readers[0].inputs[0] is not cache:
        return None
    _, row, starts = readers[0].inputs
    known = sizes.contents(starts)
    if known is None or not cache.rank or not cache.rank == row.rank == known.size:
        return None
    short = [
        i for i, (a, b) in enumerate(zip(sizes.of(cache), sizes.of(row), strict=True)) if a != b
    ]
    if len(short) != 1 or sizes.of(row)[axis := short[0]] != 1:
        return None
    following = graph.sink.inputs[index]
    while keeps_rows(following.node, 0, axis):
        following = following.node.inputs[0]
    if following is not readers[0].output:
        return None
    if not _is_read_up_to(graph, following, index, axis, position := known[axis]):
        return None
    for counter, (argument, after) in enumerate(
        zip(graph.arguments, graph.sink.inputs, strict=True)
    ):
        if argument.output.shape == () == after.shape and after.dtype == tf.int32:
            now, then = (sizes.contents(each).item() for each in (argument.output, after))  # type: ignore[union-attr]
            if then - now == 1 and isinstance(offset := position - now, int):
                return Overwritten(axis, counter, offset)
    return None


def find_overwritten_rows(run: Run) -> None:
    graph = run.graph
    if graph.is_rebuilt and graph.is_loop_body:
        found = {index: _overwritten(graph, index) for index in range(len(graph.arguments))}
        graph.overwritten = {index: rows for index, rows in found.items() if rows}
