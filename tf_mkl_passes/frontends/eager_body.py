"""A rewritten function as plain eager calls run it: on one thread, with its captures built in.

TensorFlow spends microseconds on each argument of a call. For the hundreds of variables in a small
network, that is a quarter of the time. Here the variables' handles are constants, and the other
captures come as a single argument. A function that is one program does without the runtime.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import Error, warn_once
from ..graph import ops, protos
from ..graph.ir import Graph, Node
from ..kernels import direct
from ..ops import LIBRARY_OPS
from ..rewriting.editor import Editor
from ..targets.programs import READ_VARIABLES
from ..tf_private import runtime
from ..tf_private.modules import EagerTensor, TensorProto

_BUNDLE = "mkl_captures"
_READS = ("ReadVariableOp", READ_VARIABLES)
# With more, an eager op that reads them costs as much as the whole function's call.
_MOST_DIRECT_VARIABLES = 10
_ONLY_EAGER = frozenset([EagerTensor])


class EagerBody:
    """Runs a concrete function that calls no other, and that suits the single-threaded executor."""

    def __init__(self, concrete: Any) -> None:
        self.captures = concrete.captured_inputs  # keeps the variables that the constants name
        graph = protos.read_function(original := concrete.function_def)
        first = len(graph.arguments) - len(self.captures)
        captured = dict(zip(graph.arguments[first:], self.captures, strict=True))
        _drop_needless_order(graph)
        self._direct: Any = None
        self._handles: list[Any] = []
        self._outputs = len(graph.sink.inputs)
        try:
            self._prepare_direct_call(graph, graph.arguments[:first], captured)
        except Error as error:
            warn_once(f"calls of small models go through TensorFlow's runtime: {error}")
        bundled = _build_in(graph, captured)
        self._bundle = [tf.raw_ops.OptionalFromValue(components=bundled)] if bundled else []
        definition = _definition(graph, original, first)
        self._name, self._owner = definition.signature.name, runtime.add_function(definition)

    def run(self, args: Sequence[Any]) -> list[Any]:
        if self._direct:
            given = tuple(args)
            if self._handles:
                given += (
                    *runtime.run_op(READ_VARIABLES, len(self._handles), self._handles, self._types),
                )
            # If a kernel fails, the function fails too, with TensorFlow's kind of error.
            if _ONLY_EAGER.issuperset(map(type, given)) and (outputs := self._direct(given)):
                return outputs if self._order is None else [outputs[i] for i in self._order]
        # Our kernels use every core, so moving between inter-op threads only costs them time.
        inputs = [*args, *self._bundle]
        return runtime.run_function(self._name, self._outputs, inputs, "SINGLE_THREADED_EXECUTOR")

    def _prepare_direct_call(
        self, graph: Graph, arguments: Sequence[Node], captured: Mapping[Node, Any]
    ) -> None:
        """Sets up a call that bypasses the runtime, if the function is one kernel or program."""
        others = [n for n in graph.nodes.values() if n.op != "Const" and n not in graph.arguments]
        reads = [node for node in others if node.op in _READS]
        computing = [node for node in others if node not in reads]
        if len(computing) != 1 or (node := computing[0]).op not in LIBRARY_OPS:
            return
        handles = [captured.get(value.node) for read in reads for value in read.inputs]
        if len(handles) > _MOST_DIRECT_VARIABLES or any(handle is None for handle in handles):
            return
        if any(v.dtype == tf.resource for v in node.inputs) or any(
            v.node is not node for v in graph.sink.inputs
        ):
            return
        values = [value for read in reads for value in read.outputs]
        given = [*(argument.output for argument in arguments), *values]
        fixed = [value for value in node.inputs if value not in given]
        places = [given.index(v) if v in given else ~fixed.index(v) for v in node.inputs]
        tensors = [
            captured[v.node] if v.node in captured else tf.constant(v.node.array) for v in fixed
        ]
        order = [value.index for value in graph.sink.inputs]
        self._order = None if order == [*range(len(node.outputs))] else order
        self._handles = handles
        self._types = ("N", len(values), "dtypes", [v.dtype.as_datatype_enum for v in values])  # type: ignore[union-attr]
        self._direct = direct.caller(node.proto, places, tensors)


def _drop_needless_order(graph: Graph) -> None:
    """Control edges only order reads against writes, and an eager call is inlined into nothing."""
    editor, nodes = Editor(graph), [n for n in graph.nodes.values() if n not in graph.arguments]
    if any(ops.has_effects(node.op) and node.op != "NoOp" for node in nodes):
        return
    graph.pinned.clear()
    for node in nodes:
        editor.release_waiters(node)
    editor.remove_unread(node for node in nodes if node.op == "NoOp")
    for node in nodes:
        if node.op == "Identity" and node.inputs[0].node not in graph.arguments:
            editor.bypass(node)
    editor.prune(nodes)


def _build_in(graph: Graph, captured: Mapping[Node, Any]) -> list[Any]:
    """Replaces the captured arguments with one, and returns the tensors that it holds."""
    editor, bundled = Editor(graph), {}
    for node, tensor in captured.items():
        # A constant finds its resource by name, which works for variables but not for every kind.
        takes_variable = (r.op in _READS or r.op in LIBRARY_OPS for r in node.data_readers())
        if tensor.dtype == tf.resource and any(takes_variable):
            handle = TensorProto.FromString(tf.io.serialize_tensor(tensor).numpy())
            attrs = ops.encode("Const", dtype=tf.resource) | {"value": ops.AttrValue(tensor=handle)}
            editor.reroute(node.output.uses, editor.builder(node).node("Const", [], attrs).output)
        else:
            bundled[node] = tensor
    graph.arguments = [node for node in graph.arguments if node not in captured]
    if bundled:
        b = editor.builder(next(iter(bundled)))
        graph.arguments.append(
            b.node("Placeholder", [], ops.encode("Placeholder", dtype=tf.variant))
        )
        editor.rename(graph.arguments[-1], _BUNDLE)
        attrs = ops.encode("OptionalGetValue", output_types=[t.dtype for t in bundled.values()])
        attrs["output_shapes"] = protos.shapes_attr(tensor.shape for tensor in bundled.values())
        unbundle = b.node("OptionalGetValue", graph.arguments[-1].outputs, attrs)
        for node, value in zip(bundled, unbundle.outputs, strict=True):
            editor.reroute(node.output.uses, value)
    for node in captured:
        editor.release_waiters(node)
    editor.remove_unread(captured)
    return [*bundled.values()]


def _definition(graph: Graph, original: Any, first_capture: int) -> Any:
    header, function = type(original)(), type(original)()
    header.CopyFrom(original)
    header.signature.name += "_eager"
    del header.signature.input_arg[first_capture:]
    for table in (header.arg_attr, header.resource_arg_unique_id):
        for index in [index for index in table if index >= first_capture]:
            del table[index]
    header.attr.pop("_input_shapes", None)
    if len(graph.arguments) > first_capture:
        header.signature.input_arg.add(name=_BUNDLE, type=tf.variant.as_datatype_enum)
    protos.write_function(graph, header, function)
    return function
