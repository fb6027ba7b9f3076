"""Drops the control edges of a training step that order nothing, since no fusion could hold them.

The gradient of a square makes its own factor wait for the incoming gradient, only to save memory.
And where Grappler has folded a size, it leaves an edge from the op that asked for it.
"""

import functools
import operator
from collections.abc import Sequence

from ...graph import ops, sizes
from ...graph.ir import Node
from ...graph.walks import reach
from ...ops.family import Run

_MOST_NODES = 8
_NEVER_FAIL = ("NoOp", "Shape", "ShapeN", "Const")


def _is_pure(node: Node) -> bool:
    known = ops.definition(node.op)
    return bool(known and node.outputs and not known.is_stateful and not node.is_root)


class _Dependencies:
    def __init__(self, order: Sequence[Node]) -> None:
        self._bits = {node: 1 << i for i, node in enumerate(order)}
        self._needs: dict[Node, int] = {}  # a bit for each node whose value it needs
        for node in order:
            # A Merge needs only one of its inputs.
            inputs = [] if node.op in ("Merge", "RefMerge") else node.data_producers()
            parts = (self._needs.get(each, 0) for each in inputs)
            self._needs[node] = functools.reduce(operator.or_, parts, self._bits[node])

    def could_have_run(self, earlier: Node, node: Node) -> bool:
        """Whether the node's inputs alone make it wait for all that matters of the earlier one."""
        if self._needs.get(node, 0) & self._bits[earlier]:
            return True
        is_trivial = earlier.op in _NEVER_FAIL and not earlier.fed
        return is_trivial and all(self.could_have_run(each, node) for each in earlier.producers())

    def only_delays(self, earlier: Node, node: Node) -> bool:
        """Whether all that follows from the node soon has to wait for the earlier one anyway."""
        delayed = [node]
        for each in delayed:
            if not _is_pure(each) or len(delayed) > _MOST_NODES:
                return False
            delayed += [] if self.could_have_run(earlier, each) else each.readers()
        return True


def _wait_later(run: Run, shape: Node) -> None:
    """Moves a shape's control inputs on to the first ops that use its numbers on real tensors."""

    def is_size(node: Node) -> bool:
        is_free = _is_pure(node) and not (node.control_readers or run.graph.is_pinned(node))
        return is_free and all(sizes.contents(value) is not None for value in node.outputs)

    found = reach([shape], lambda node: node.data_readers() if is_size(node) else ())
    if is_size(shape) and run.graph.sink not in found:
        for user in [node for node in found if not is_size(node)]:
            run.engine.wait_for(user, *shape.controls)
        for earlier in [*shape.controls]:
            run.engine.stop_waiting(shape, earlier)


def drop(run: Run) -> None:
    """In TensorFlow 1 control flow, such an edge also places a constant in its loop or branch."""
    graph, nodes = run.graph, run.graph.nodes.values()
    if not run.target.has_library or not any(node.in_training for node in nodes):
        return
    conditional = reach(
        (n for n in nodes if n.op in ("Switch", "RefSwitch", "Enter")), Node.readers
    )
    for node in [node for node in nodes if node.op == "Shape" and node not in conditional]:
        if node.in_training and node.controls and all(c.op == "Assert" for c in node.controls):
            _wait_later(run, node)
    dependencies, freed = _Dependencies(order := graph.ordered()), list[Node]()
    for node in [node for node in order if node.in_training and not graph.is_pinned(node)]:
        for earlier in [each for each in node.controls if each not in conditional]:
            if dependencies.only_delays(earlier, node):
                run.engine.stop_waiting(node, earlier)
                freed.append(earlier)
    unread = run.engine.remove_unread(
        n for n in dict.fromkeys(freed) if n.op == "NoOp" and not n.fed
    )
    run.engine.prune([*freed, *(order if unread else ())])
