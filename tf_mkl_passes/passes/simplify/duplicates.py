"""Computes once what a graph would compute for each variable or for each layer.

An optimizer reads its step count and learning rate, and works out its corrections, again for each
variable. TensorFlow merges no reads, and so nothing that follows from them either. A decoder works
out its mask and its rotation's angles again for each layer.
"""

from collections.abc import Hashable, Iterable

import tensorflow as tf

from ...graph import ops, shapes
from ...graph.ir import Node, Value
from ...ops.family import Run

_WHOLE = (tf.int32, tf.int64, tf.bool)
_MOST_COMPARED = 256  # numbers of a constant


def _source(value: Value) -> Hashable:
    node, is_small = value.node, value.is_static and (shapes.size(value) or 0) <= _MOST_COMPARED
    if not (value.is_constant and value.dtype != tf.string and is_small):
        return value
    return value.dtype, value.shape, node.array.tobytes(), frozenset(node.controls)


def _key(node: Node) -> Hashable:
    """Two reads that wait for the same nodes could run at one moment, so they count as equal."""
    names = sorted(name for name in node.attrs if name != "_output_shapes")
    attrs = [(name, node.attrs[name].SerializeToString(deterministic=True)) for name in names]
    return node.op, node.device, frozenset(node.controls), *map(_source, node.inputs), *attrs


def _is_pure(node: Node) -> bool:
    is_control_flow = node.op in ("Enter", "Exit", "NextIteration", "LoopCond")
    has_call = next(ops.called_functions(node.attrs), None) is not None
    return (
        len(node.outputs) == 1
        and bool(node.inputs)
        and not (node.is_root or is_control_flow or has_call)
    )


def _merge(run: Run, nodes: Iterable[Node]) -> None:
    graph, firsts = run.graph, dict[Hashable, Node]()
    for node in nodes:
        if node not in graph or not _is_pure(node) or graph.sink in node.data_readers():
            continue
        if (first := firsts.setdefault(_key(node), node)) is not node:
            run.engine.merge(node, first)
            run.engine.fired["merge-duplicate"] += 1


def merge(run: Run) -> None:
    """Merges the scalars of a training step."""
    if run.target.has_library and any(node.in_training for node in run.graph.nodes.values()):
        _merge(run, [n for n in run.graph.ordered() if n.outputs and n.output.rank == 0])


def merge_in_decoders(run: Run) -> None:
    """Merges what follows from positions and sizes alone."""
    if not any(node.generates for node in run.graph.nodes.values()):
        return
    found: dict[Node, None] = {}
    for node in run.graph.ordered():
        is_source = node.op in ("Const", "Shape") or (node.fed and node.output.dtype in _WHOLE)
        if is_source or (node.inputs and all(each in found for each in node.data_producers())):
            found[node] = None
    _merge(run, found)
