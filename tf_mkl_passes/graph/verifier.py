"""Checks a graph between the phases. A failure here is a bug in a pass."""

from collections.abc import Callable

from . import ops
from .ir import Graph, Node


class BrokenGraph(AssertionError):
    pass


def verify(graph: Graph, phase: str, invariant: Callable[[Node], str | None]) -> None:
    """Checks that there is no cycle, that the edges agree, and that the invariant holds."""
    for name in graph.pinned - graph.nodes.keys():
        raise BrokenGraph(f"after {phase}, the output {name!r} is gone")
    for node in [*graph.ordered(), graph.sink]:
        if problem := _edge_problem(graph, node) or invariant(node):
            raise BrokenGraph(f"after {phase}, {node}: {problem}")


def verify_node(graph: Graph, node: Node) -> None:
    """Checks a node that was just built, which may still lack its metadata inputs."""
    if any(producer not in graph for producer in node.producers()):
        raise BrokenGraph(f"{node}: it reads a node that is not in the graph")
    if problem := _type_problem(node):
        raise BrokenGraph(f"{node}: {problem}")


def _type_problem(node: Node) -> str | None:
    wanted = ops.input_types(node.op, node.attrs, node.name)
    for dtype, value in zip(wanted, node.inputs, strict=False):
        if value.dtype is not None and value.dtype.base_dtype != dtype:
            return f"{value.name} is {value.dtype}, not {dtype}"
    return None


def _edge_problem(graph: Graph, node: Node) -> str | None:
    for slot, value in enumerate(node.inputs):
        if value.node not in graph or (node, slot) not in value.uses:
            return f"its input {value.name} was removed, or does not list it as a use"
    return next(
        (f"it waits for {c}, which was removed" for c in node.controls if c not in graph), None
    )


def signature_problem(node: Node) -> str | None:
    """What is wrong, if a node that the passes made does not have the inputs that its op takes."""
    if node.proto is not None or not node.inputs or node.op == "NoOp":
        return None
    wanted = len(ops.input_types(node.op, node.attrs, node.name))
    is_complete = len(node.inputs) == wanted
    return _type_problem(node) if is_complete else f"it has {len(node.inputs)} inputs, not {wanted}"
