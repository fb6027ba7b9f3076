"""Gathers the arithmetic on live variables' vectors into one node.

A network's batch norms come to hundreds of tiny ops, each of which costs more to schedule than
to compute.
"""

from __future__ import annotations

import tensorflow as tf

from ..graph import ops
from ..graph.ir import Graph, Node, Value
from .gates import is_compiled

_OP = "_MklVectorMath"
_STEPS = ("AddV2", "Sub", "Mul", "Rsqrt", "Neg", "Reciprocal")
_FEWEST_STEPS = 4


def _is_free(node: Node) -> bool:
    """Whether the node can run at the very start, wherever it is needed."""
    return not (node.controls or node.fed or node.device or is_compiled(node.attrs))


def _is_leaf(value: Value) -> bool:
    node = value.node
    if node.controls or value.dtype != tf.float32 or not value.is_static or (value.rank or 0) > 1:
        return False
    # Only a handle that is passed in is sure to be initialised whenever the graph runs.
    return value.is_constant or (node.op == "ReadVariableOp" and node.inputs[0].node.fed)


def gather(graph: Graph) -> None:
    steps: dict[Node, None] = {}
    for node in graph.ordered():
        movable = node.op in _STEPS and _is_free(node) and not node.control_readers
        movable = movable and node.output.rank == 1 and not graph.is_pinned(node)
        if movable and all(value.node in steps or _is_leaf(value) for value in node.inputs):
            steps[node] = None
    if len(steps) < _FEWEST_STEPS:
        return

    leaves = list(
        {value: None for node in steps for value in node.inputs if value.node not in steps}
    )
    numbers = {value: i for i, value in enumerate([*leaves, *(node.output for node in steps)])}
    results = [node.output for node in steps if any(r not in steps for r in node.readers())]
    attrs = ops.encode(
        _OP,
        T=tf.float32,
        N=len(leaves),
        M=len(results),
        ops=[node.op for node in steps],
        operands=[numbers[node.inputs[i]] for node in steps for i in (0, -1)],
        results=[numbers[value] for value in results],
    )
    gathered = graph.add(Node("mkl_vector_math", _OP, attrs))
    gathered.rule, gathered.is_weight = "vector-math", True
    gathered.sources = {name: None for node in steps for name in node.sources}
    for value in leaves:
        gathered.add_input(value)
    for old, new in zip(results, gathered.outputs, strict=True):
        new.shape = old.shape
        for reader, slot in [use for use in old.uses if use[0] not in steps]:
            reader.set_input(slot, new)
    graph.prune(steps)
