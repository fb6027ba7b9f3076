"""Decides which steps may share a program.

A program runs all of its steps or none. So its steps must be on one device and in one branch and
loop, must not wait for different blocking ops, and must not make a caller feed or run any more.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence

import tensorflow as tf

from ...graph import effects
from ...graph.ir import Graph, Node, Value

_Guards = frozenset[Hashable]


def contexts(graph: Graph) -> dict[Node, Hashable]:
    """Two nodes may share a program if their contexts are equal."""
    order = graph.ordered()
    guards = _guards(order)
    demand = (
        _outputs_served(graph, order) if graph.is_fetched_by_name else _feeds_given(graph, order)
    )
    return {node: (node.device, guards[node], demand[node]) for node in order}


def _guards(order: Sequence[Node]) -> dict[Node, _Guards]:
    """Finds the branches, loops and blocking ops that decide whether and when each node runs."""
    found: dict[Node, _Guards] = {}

    def of(value: Value) -> _Guards:
        node = value.node
        is_branch = node.op in ("Switch", "RefSwitch", "_SwitchN")
        return found[node] | {(node.inputs[1], value.index)} if is_branch else found[node]

    for node in order:
        inputs = [of(value) for value in node.inputs if value.node in found]
        guards = frozenset().union(*inputs, *(found[c] for c in node.controls if c in found))
        if node.op in ("Enter", "RefEnter"):
            guards = frozenset([node.attr("frame_name")])
        elif node.op in ("Exit", "RefExit"):
            guards = frozenset([("after", *sorted(g for g in guards if isinstance(g, str)))])
        elif node.op in ("Merge", "RefMerge") and len(inputs) > 1:
            common = frozenset.intersection(*inputs)
            guards = common | {guards - common}
        elif effects.may_wait(node):
            guards |= {node}
        found[node] = guards
    return found


def _outputs_served(graph: Graph, order: Sequence[Node]) -> dict[Node, int]:
    """A bit for each node that a session may run or feed by name, and that needs this one."""
    served: dict[Node, int] = {}
    roots = itertools.count()
    for node in reversed(order):
        own = 1 << next(roots) if graph.is_pinned(node) or node.is_root else 0
        served[node] = functools.reduce(
            operator.or_, (served.get(r, 0) for r in node.readers()), own
        )
    return served


def _feeds_given(graph: Graph, order: Sequence[Node]) -> dict[Node, int]:
    """A bit for each input that is sure to be given whenever this node is needed.

    A session that inlines a function runs only the part that it fetches, such as one of two towers.
    """
    needs: dict[Node, int] = {}
    feeds = itertools.count()
    for node in order:
        is_feed = node.fed and all(value.dtype != tf.resource for value in node.outputs)
        own = 1 << next(feeds) if is_feed else 0
        needs[node] = functools.reduce(
            operator.or_, (needs.get(p, 0) for p in node.producers()), own
        )
    given: dict[Node, int] = {}
    for node in reversed(order):
        readers = [given.get(reader, needs[node]) for reader in node.readers()]
        given[node] = functools.reduce(operator.and_, readers or [needs[node]])
    return given
