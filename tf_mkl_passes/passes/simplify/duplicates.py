"""Computes each scalar of a training step once.

An optimizer reads its step count and learning rate, and works out its corrections, again for each
variable. TensorFlow merges no reads, and so nothing that follows from them either.
"""

from collections.abc import Hashable

from ...graph import ops
from ...graph.ir import Node, Value
from ...ops.family import Run


def _source(value: Value) -> Hashable:
    node = value.node
    if not (value.is_constant and value.rank == 0 and value.dtype and value.dtype.is_numeric):
        return value
    return value.dtype, node.array.tobytes(), frozenset(node.controls)


def _key(node: Node) -> Hashable:
    """Two reads that wait for the same nodes could run at one moment, so they count as equal."""
    names = sorted(name for name in node.attrs if name != "_output_shapes")
    attrs = [(name, node.attrs[name].SerializeToString(deterministic=True)) for name in names]
    return node.op, node.device, frozenset(node.controls), *map(_source, node.inputs), *attrs


def _is_mergeable(node: Node) -> bool:
    is_scalar = len(node.outputs) == 1 and node.output.rank == 0 and bool(node.inputs)
    is_control_flow = node.op in ("Enter", "Exit", "NextIteration", "LoopCond")
    has_call = next(ops.called_functions(node.attrs), None) is not None
    return is_scalar and not (node.is_root or is_control_flow or has_call)


def merge(run: Run) -> None:
    graph = run.graph
    if not run.target.has_library or not any(node.in_training for node in graph.nodes.values()):
        return
    firsts: dict[Hashable, Node] = {}
    for node in graph.ordered():
        if node not in graph or not _is_mergeable(node) or graph.sink in node.data_readers():
            continue
        if (first := firsts.setdefault(_key(node), node)) is not node:
            run.engine.merge(node, first)
            run.engine.fired["merge-duplicate"] += 1
