"""Adds the metadata edges between layout-dependent ops, and conversions where layouts meet."""

from collections.abc import Sequence

import tensorflow as tf

from ...base.report import Conversion
from ...graph.ir import Graph, Node, Value
from ...ops import LAYOUT_OPS
from ...ops.family import Run
from ...rewriting.editor import Editor
from ...targets.metadata import PLAIN, RECONCILE, TO_PLAIN, metadata_of
from ...targets.table import BINARY_OPS


def apply(run: Run) -> None:
    _add_metadata(run.engine)
    run.report.conversions = _convert_inputs(run.engine) + _convert_outputs(run.engine)


def _new_layout_ops(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes.values() if node.op in LAYOUT_OPS and node.proto is None]


def _conversion(editor: Editor, op: str, beside: Node, inputs: Sequence[Value]) -> Node:
    formats = [value.node.attr("data_format") for value in inputs if value.node.op in LAYOUT_OPS]
    attrs = {"T": tf.float32, "data_format": next(filter(None, formats), "NHWC")}
    return editor.builder(beside).op(op, inputs, None, **attrs).node


def _add_metadata(editor: Editor) -> None:
    graph = editor.graph
    plain: dict[str, Value] = {}  # by device

    def metadata(value: Value, reader: Node) -> Value:
        if value.node.op in LAYOUT_OPS:
            return metadata_of(value)
        if reader.device not in plain:
            plain[reader.device] = editor.builder(reader, "plain_metadata/").constant(PLAIN)
        return plain[reader.device]

    for node in _new_layout_ops(graph):
        metadata_of(node.output).shape = PLAIN.shape
        editor.append_inputs(node, [metadata(value, node) for value in node.inputs])
    # An op from an earlier rewrite was told that what is now such an op's result is plain.
    for node in [n for n in graph.nodes.values() if n.op in LAYOUT_OPS and n.proto is not None]:
        count = len(node.inputs) // 2
        for slot, value in enumerate(node.inputs[:count]):
            if value.node.op in LAYOUT_OPS and value.node.proto is None:
                told = node.inputs[count + slot].node
                editor.reroute([(node, count + slot)], metadata_of(value))
                editor.prune([told])


def _convert_inputs(editor: Editor) -> list[Conversion]:
    """Puts a conversion before each binary op that has none."""
    graph, conversions = editor.graph, []
    for node in [n for n in graph.nodes.values() if n.op in BINARY_OPS]:
        first = node.inputs[0].node
        if first.op == RECONCILE and first.outputs == node.inputs:
            continue
        conversion = _conversion(editor, RECONCILE, node, node.inputs)
        for slot, value in enumerate(conversion.outputs):
            value.shape = node.inputs[slot].shape
            editor.reroute([(node, slot)], value)
        editor.move_controls(node, conversion)
        conversions.append(Conversion(conversion.name, conversion.op, (node.op,), graph.name))
    return conversions


def _convert_outputs(editor: Editor) -> list[Conversion]:
    """Puts one conversion after each tensor that a stock op reads or a caller fetches."""
    graph, conversions = editor.graph, []
    for node in _new_layout_ops(graph):
        value = node.output
        if uses := [(reader, slot) for reader, slot in value.uses if reader.op not in LAYOUT_OPS]:
            conversion = _conversion(editor, TO_PLAIN, node, [value, metadata_of(value)])
            conversion.output.shape = value.shape
            editor.reroute(uses, conversion.output)
            editor.hand_over_name(node, conversion)
            readers = sorted({"an output" if r is graph.sink else r.op for r, _ in uses})
            conversions.append(Conversion(conversion.name, TO_PLAIN, (*readers,), graph.name))
        # The buffer of a blocked tensor has another shape, which only the kernel knows.
        for data in node.outputs[: len(node.outputs) // 2]:
            data.shape = None
    return conversions


def escape(node: Node) -> str | None:
    """What is wrong, if the node could take a blocked tensor for a plain one."""
    takes_metadata = node.op in LAYOUT_OPS or node.op == TO_PLAIN
    count = len(node.inputs) // 2 if takes_metadata else len(node.inputs)
    for slot, value in enumerate(node.inputs[:count]):
        if value.node.op in LAYOUT_OPS and not (
            takes_metadata and node.inputs[count + slot] is metadata_of(value)
        ):
            return f"it reads {value.name}, which may be blocked, without its metadata"
    return None
