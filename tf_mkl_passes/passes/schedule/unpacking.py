"""Takes stored programs apart again, so that the other phases see single nodes."""

import tensorflow as tf

from ...base.errors import Error
from ...graph import ops, protos
from ...graph.ir import Graph, Node
from ...rewriting.editor import Editor
from ...targets import programs
from . import sharing


def unpack(graph: Graph) -> bool:
    """Returns whether the graph had anything to unpack. A loop stays one node."""
    holders = (programs.PROGRAM, programs.STATEFUL_PROGRAM, programs.READ_VARIABLES)
    editor, is_packed = Editor(graph), False
    for node in [node for node in graph.nodes.values() if node.op in holders and not node.fed]:
        if ops.definition(node.op):
            is_read = node.op == programs.READ_VARIABLES
            steps = _single_reads(node) if is_read else programs.read_steps(node.proto)
            if (len(steps.arguments), len(steps.sink.inputs)) != (
                len(node.inputs),
                len(node.outputs),
            ):
                raise Error(f"the program {node.name!r} does not fit its node's inputs and outputs")
            editor.unpack(node, steps)
            is_packed = True
    for node in [node for node in graph.nodes.values() if sharing.is_shared_weights(node)]:
        editor.inline(node, node.bodies["f"])
        editor.remove_unread([graph.nodes[node.name]])
        is_packed = True
    return is_packed


def _single_reads(node: Node) -> Graph:
    graph_def, recorded = tf.compat.v1.GraphDef(), node.attr(protos.SHAPES, [])
    for i, value in enumerate(node.outputs):
        graph_def.node.add(
            name=f"input {i}", op="_Arg", attr=ops.encode("_Arg", T=tf.resource, index=i)
        )
        attrs = ops.encode("ReadVariableOp", dtype=value.dtype)
        attrs[protos.SHAPES] = protos.shapes_attr(
            [*map(protos.shape_of, recorded[i : i + 1])] or [None]
        )
        graph_def.node.add(
            name=f"{node.name}/{i}", op="ReadVariableOp", input=[f"input {i}"], attr=attrs
        )
    graph = protos.read_graph(graph_def.node, [read.name for read in graph_def.node[1::2]])
    graph.arguments = [*graph.nodes.values()][::2]
    return graph
