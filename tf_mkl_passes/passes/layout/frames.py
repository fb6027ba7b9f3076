"""Keeps new constants valid inside TensorFlow 1 loops.

A node with no inputs runs in the root frame, and a node may not mix inputs from two frames.
"""

from ...graph.ir import Node
from ...ops.family import Run

_ENTER, _EXIT = ("Enter", "RefEnter"), ("Exit", "RefExit")


def apply(run: Run) -> None:
    """Gives each reader in a loop its own copy of a new constant, tied to an input in the loop."""
    graph = run.graph
    if not any(node.op in _ENTER for node in graph.nodes.values()):
        return
    depth: dict[Node, int] = {}
    for node in graph.ordered():
        anchor = max(node.producers(), key=lambda p: depth.get(p, 0), default=None)
        inside = depth.get(anchor, 0) if anchor else 0
        depth[node] = inside + (node.op in _ENTER) - (node.op in _EXIT)
        for slot, value in enumerate(node.inputs):
            if anchor and inside and value.node.op == "Const" and not depth[value.node]:
                copy = run.engine.builder(node).constant(value.node.array)
                run.engine.wait_for(copy.node, anchor)
                run.engine.reroute([(node, slot)], copy)
                run.engine.prune([value.node])
