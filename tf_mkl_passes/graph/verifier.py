"""Checks the graph that the passes leave. A failure here is a bug in a pass."""

from __future__ import annotations

from collections.abc import Collection

from . import ops
from .ir import Graph, Node


class BrokenGraph(AssertionError):
    pass


def verify(graph: Graph, layout_ops: Collection[str]) -> None:
    for name in graph.pinned - graph.nodes.keys():
        raise BrokenGraph(f"the output {name!r} is gone")
    for node in [*graph.ordered(), graph.sink]:
        if problem := _edge_problem(graph, node) or _layout_problem(node, layout_ops):
            raise BrokenGraph(f"{node}: {problem}")


def _edge_problem(graph: Graph, node: Node) -> str | None:
    if any(producer not in graph for producer in node.producers()):
        return "it reads a node that was removed"
    if any((node, slot) not in value.uses for slot, value in enumerate(node.inputs)):
        return "an input does not list it as a use"
    if node.proto is None and node is not graph.sink:
        wanted = ops.input_types(node.op, node.attrs, node.name)
        if len(wanted) != len(node.inputs):
            return f"it has {len(node.inputs)} inputs, not {len(wanted)}"
        for dtype, value in zip(wanted, node.inputs, strict=True):
            if value.dtype is not None and value.dtype.base_dtype != dtype:
                return f"{value.name} is {value.dtype}, not {dtype}"
    return None


def _layout_problem(node: Node, layout_ops: Collection[str]) -> str | None:
    takes_metadata = node.op in layout_ops or node.op == "_MklToTf"
    count = len(node.inputs) // 2 if takes_metadata else len(node.inputs)
    for slot, value in enumerate(node.inputs[:count]):
        producer = value.node
        if producer.op not in layout_ops:
            continue
        metadata = producer.outputs[len(producer.outputs) // 2 :]
        if not takes_metadata or node.inputs[count + slot] is not metadata[value.index]:
            return f"it reads {value.name}, which may be blocked, without its metadata"
    return None
