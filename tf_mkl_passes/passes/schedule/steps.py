"""Decides which nodes a program can hold."""

import math

import tensorflow as tf

from ...graph import effects
from ...graph.families import RESHAPES, UPDATE_SLICE
from ...graph.ir import Graph, Node
from ...kernels import plans
from ...targets import programs
from ...targets.gates import is_compiled, on_cpu
from ...targets.table import LIBRARY_OPS

# A step copies on one thread where TensorFlow may only make a view, so it takes small tensors. This
# is the most elements that they may have, with each unknown size counted as 1.
_MOST_ELEMENTS = 1 << 14
_ANY_SIZE = (*RESHAPES, "Identity", "Shape", UPDATE_SLICE)


def why_not_a_step(graph: Graph, node: Node) -> str | None:
    if node.fed or any(value.dtype is None for value in (*node.inputs, *node.outputs)):
        return "a caller may feed it, or its types are not known"
    if not on_cpu(node) or is_compiled(node.attrs):
        return "it does not run on this CPU's kernels"
    if graph.may_span_devices and any(value.dtype == tf.resource for value in node.inputs):
        return "its variable may lie on another device"
    is_small = bool(node.outputs) and programs.is_small_constant(node.output)
    if node.op in LIBRARY_OPS or node.op == "NoOp" or is_small:
        return None
    reads_reference = any(v.dtype and v.dtype != v.dtype.base_dtype for v in node.inputs)
    if node.op == "Const" or reads_reference or not plans.is_step(node.op, node.attrs):
        return "no program has a step for this op"
    if node.op == "ReadVariableOp" and not _follows_our_write(node):
        return "TensorFlow reads the variable"
    shape = node.output.shape
    is_large = (
        node.output.dtype == tf.float32
        if shape is None
        else math.prod(n or 1 for n in shape) > _MOST_ELEMENTS
    )
    return "its result may be large" if is_large and node.op not in _ANY_SIZE else None


def _follows_our_write(read: Node) -> bool:
    """Whether it is the only read after one of our writes to its variable.

    A step reaches a variable as a writer does, and so copies one that anything else holds. Right
    after a write, nothing does.
    """
    writes = [node for node in read.controls if node.op in LIBRARY_OPS and effects.is_write(node)]
    own = [write for write in writes if read.inputs[0] in write.inputs]
    reads = [node for write in own for node in write.control_readers if node.op == read.op]
    return bool(own) and all(node is read or node.inputs != read.inputs for node in reads)


def find_steps(graph: Graph) -> set[Node]:
    """Our kernels, and the cheap stock ops that follow one or that only our kernels need."""
    order = graph.ordered()
    steps = {node for node in order if node.op in LIBRARY_OPS and not why_not_a_step(graph, node)}

    def can_join(node: Node) -> bool:
        # An Identity after a Switch is what the constants of that branch wait for.
        is_pivot = node.op == "Identity" and node.inputs[0].node.op == "Switch"
        # A function only waits for its reads, while callers may fetch any other pinned node.
        is_awaited = node.op == "ReadVariableOp" and graph.sink not in node.data_readers()
        is_fetched = graph.is_pinned(node) and (graph.is_fetched_by_name or not is_awaited)
        return not (node in steps or is_pivot or is_fetched or why_not_a_step(graph, node))

    for node in order:
        if not steps.isdisjoint(node.producers()) and can_join(node):
            steps.add(node)
    for node in reversed(order):
        readers = {*node.readers()}
        only_serves_steps = readers and readers <= steps and node.producers()
        if only_serves_steps and node.op != "NoOp" and can_join(node):
            steps.add(node)
    return steps
