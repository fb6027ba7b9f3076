"""Gathers the arithmetic on live variables' vectors into one node.

A network's batch norms come to hundreds of tiny ops, each of which costs more to schedule than
to compute.
"""

import tensorflow as tf

from ...graph.families import RESHAPES
from ...graph.ir import Graph, Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets.gates import reason_to_stay_stock
from ...targets.table import LIBRARY_OPS
from ..family import Run
from . import lowering
from .steps import Step

_STEPS = ("AddV2", "Sub", "Mul", "Rsqrt", "Neg", "Reciprocal")
_FEWEST_STEPS = 4


def _is_free(node: Node) -> bool:
    """Whether the node can run at the very start, wherever it is needed."""
    return not (node.controls or node.fed or reason_to_stay_stock(node))


def _is_vector(value: Value) -> bool:
    """Whether every axis of the value but the last has size 1."""
    fits = value.dtype == tf.float32 and value.is_static
    return fits and all(size == 1 for size in (value.shape or ())[:-1])


def _origin(value: Value) -> Value:
    """The vector that this one is a reshaping of."""
    while value.node.op in RESHAPES and _is_free(value.node) and _is_vector(value):
        source, *shape = value.node.inputs
        if not _is_vector(source) or not all(each.is_constant for each in shape):
            break
        value = source
    return value


def _is_leaf(value: Value) -> bool:
    node = value.node
    if node.controls or node.fed or not _is_vector(value):
        return False
    # Only a handle that is passed in is sure to be initialised whenever the graph runs.
    return value.is_constant or (node.op == "ReadVariableOp" and node.inputs[0].node.fed)


def _steps(graph: Graph, device: str) -> dict[Node, list[Value]]:
    """The nodes to gather, with their operands. Equal numbers, such as epsilons, become one."""
    steps: dict[Node, list[Value]] = {}
    numbers: dict[bytes, Value] = {}

    def shared(value: Value) -> Value:
        is_number = value.is_constant and value.node.array.size == 1
        return numbers.setdefault(value.node.array.tobytes(), value) if is_number else value

    for node in graph.ordered():
        movable = node.op in _STEPS and _is_free(node) and not node.control_readers
        if (
            movable
            and node.device == device
            and _is_vector(node.output)
            and not graph.is_pinned(node)
        ):
            operands = [_origin(value) for value in node.inputs]
            if all(value.node in steps or _is_leaf(value) for value in operands):
                steps[node] = [shared(value) for value in operands]
    return steps


def gather(run: Run) -> None:
    for device in sorted({n.device for n in run.graph.nodes.values() if n.op in LIBRARY_OPS}):
        if len(operands := _steps(run.graph, device)) >= _FEWEST_STEPS:
            _gather(run, operands)


def _gather(run: Run, operands: dict[Node, list[Value]]) -> None:
    steps: dict[Node, Step] = {}
    for node, values in operands.items():
        steps[node] = Step(node.op, [steps.get(value.node, value) for value in values])
    leaves = [
        *dict.fromkeys(v for values in operands.values() for v in values if v.node not in steps)
    ]

    def is_view(node: Node) -> bool:
        is_free = node.op in RESHAPES and not node.control_readers and not run.graph.is_pinned(node)
        return (
            is_free
            and node.device == next(iter(steps)).device
            and _origin(node.output).node in steps
        )

    inside = reach(steps, lambda node: filter(is_view, node.data_readers()))
    nodes = [node for node in run.graph.ordered() if node in inside]
    read = [n.output for n in nodes if not all(r in inside for r in n.data_readers())]
    results = [*dict.fromkeys(_origin(value).node for value in read)]

    def build(b: Builder) -> Replacement:
        new = lowering.vector_math(b, leaves, [*steps.values()], [steps[node] for node in results])
        outputs = dict(zip(results, new.outputs, strict=True))
        for node, value in outputs.items():
            value.shape = (node.output.shape or (1,))[-1:]
        return Replacement(new, {v: b.reshape(outputs[_origin(v).node], v.shape) for v in read})  # type: ignore[arg-type]

    if results:
        run.engine.replace("vector-math", nodes, build, is_convex=True, takes_name=False)
