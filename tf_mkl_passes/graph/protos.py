"""Reads a `GraphDef` or `FunctionDef` into a graph, and writes it back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import Error, nearest
from . import ops
from .ir import Graph, Node, Shape, Value

SHAPES = "_output_shapes"
RULE = "_mkl_rule"  # lets `compare` say which rule made a node
_COLOCATION = "_class"


def split_name(name: str) -> tuple[str, int]:
    """The node and output index in "node:1", "node" or "^node", where the index is -1."""
    if name.startswith("^"):
        return name[1:], -1
    node, colon, index = name.rpartition(":")
    return (node, int(index)) if colon and index.isdecimal() else (name, 0)


def all_nodes(graph_def: Any) -> list[Any]:
    """Returns the `NodeDef`s of the top-level graph and of every function."""
    return [*graph_def.node, *(node for f in graph_def.library.function for node in f.node_def)]


def unread_nodes(graph_def: Any) -> list[Any]:
    read = {split_name(name)[0] for node in graph_def.node for name in node.input}
    return [node for node in graph_def.node if node.name not in read]


def shape_of(proto: Any) -> Shape | None:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def shapes_attr(shapes: Iterable[Shape | None]) -> Any:
    protos = [tf.TensorShape(shape).as_proto() for shape in shapes]
    return ops.AttrValue(list=ops.AttrValue.ListValue(shape=protos))


def read_graph(nodes: Iterable[Any], fetches: Sequence[str], feeds: Iterable[str] = ()) -> Graph:
    """`fetches` may name tensors, or nodes that have no outputs."""
    graph = Graph()

    def find(name: str) -> Value | Node | None:
        node_name, index = split_name(name)
        node = graph.nodes.get(node_name)
        if node is None or index < 0:
            return node
        if ops.definition(node.op) is None and index < 1 << 16:
            node.outputs += [Value(node, i, None, "") for i in range(len(node.outputs), index + 1)]
        return node.outputs[index] if index < len(node.outputs) else None

    _read_nodes(graph, nodes, find)
    for name in fetches:
        found = find(name) or graph.nodes.get(name)
        if found is None:
            hint = nearest(split_name(name)[0], graph.nodes)
            raise Error(f"the graph has no output {name!r}{hint}")
        _pin(graph, found)
    for name in feeds:
        if fed := graph.nodes.get(split_name(name)[0]):
            fed.fed = True
    return graph


def read_function(function: Any) -> Graph:
    graph = Graph(function.signature.name)
    for index, argument in enumerate(function.signature.input_arg):
        node = Node(argument.name, "Placeholder", {"dtype": ops.AttrValue(type=argument.type)})
        node.fed = True
        known = function.arg_attr[index].attr if index in function.arg_attr else {}
        if SHAPES in known and known[SHAPES].list.shape:
            node.attrs["shape"] = ops.AttrValue(shape=known[SHAPES].list.shape[0])
        for held in argument.handle_data[: argument.type == tf.resource]:
            node.attrs["_handle_dtypes"] = ops.AttrValue(list={"type": [held.dtype]})
            node.attrs["_handle_shapes"] = ops.AttrValue(list={"shape": [held.shape]})
        graph.arguments.append(graph.add(node))

    def find(name: str) -> Value | Node | None:
        node_name, _, port = name.removeprefix("^").partition(":")
        node = graph.nodes.get(node_name)
        if node is None or name.startswith("^"):
            return node
        found = next((v for v in node.outputs if v.port == port or not port), None)
        if found is None and ops.definition(node.op) is None:
            node.outputs.append(found := Value(node, len(node.outputs), None, port))
        return found

    _read_nodes(graph, function.node_def, find)
    returned = [function.ret.get(argument.name, "") for argument in function.signature.output_arg]
    for name in [*returned, *(f"^{name}" for name in sorted(function.control_ret.values()))]:
        if (found := find(name)) is None:
            raise Error(f"function {graph.name!r} returns {name!r}, which it does not compute")
        _pin(graph, found)
    return graph


def _read_nodes(
    graph: Graph, protos: Iterable[Any], find: Callable[[str], Value | Node | None]
) -> None:
    nodes = []
    for proto in protos:
        if proto.name in graph.nodes:
            raise Error(f"two nodes are named {proto.name!r}")
        node = Node(proto.name, proto.op, dict(proto.attr), proto.device)
        node.proto = proto
        node.fed = node.op in ops.PLACEHOLDERS
        nodes.append(graph.add(node))
    for node in nodes:
        for name in node.proto.input:
            found = find(name)
            if found is None:
                raise Error(f"node {node.name!r} reads {name!r}, which is not in the graph")
            node.add_input(found) if isinstance(found, Value) else node.add_controls([found])
        if ops.definition(node.op):
            wanted = len(ops.input_types(node.op, node.attrs, node.name))
            if len(node.inputs) != wanted:
                raise Error(
                    f"node {node.name!r} has {len(node.inputs)} inputs; {node.op} takes {wanted}"
                )


def _pin(graph: Graph, found: Value | Node) -> None:
    if isinstance(found, Value):
        graph.sink.add_input(found)
    else:
        graph.sink.add_controls([found])
    graph.pinned.add(found.node.name if isinstance(found, Value) else found.name)


def write_graph(graph: Graph, nodes: Any) -> None:
    """Appends to `nodes`, the `node` field of a `GraphDef`."""
    for node in graph.ordered():
        write_node(graph, node, nodes.add(), lambda value: value.name, node.controls)


def signature_of(graph: Graph) -> Any:
    """A `FunctionDef` without a body, for a function that the passes have made."""
    function = tf.compat.v1.GraphDef().library.function.add()
    signature = function.signature
    signature.name, signature.is_stateful = graph.name, True
    for index, node in enumerate(graph.arguments):
        argument = signature.input_arg.add(name=node.name, type=node.attrs["dtype"].type)
        function.arg_attr[index].attr[SHAPES].CopyFrom(shapes_attr([node.output.shape]))
        for dtype, shape in zip(
            node.attr("_handle_dtypes", []), node.attr("_handle_shapes", []), strict=True
        ):
            argument.handle_data.add(dtype=dtype.as_datatype_enum, shape=shape)
    for index, value in enumerate(graph.sink.inputs):
        signature.output_arg.add(name=f"result_{index}", type=value.dtype.as_datatype_enum)  # type: ignore[union-attr]
    for index, node in enumerate(graph.sink.controls):
        signature.control_output.append(f"check_{index}")
        function.control_ret[f"check_{index}"] = node.name
    return function


def write_function(graph: Graph, original: Any, function: Any) -> None:
    """Fills the empty `function` with the original's signature and the graph as its body."""
    for field, content in original.ListFields():
        if field.name != "node_def":
            getattr(function, field.name).MergeFrom(content)
    arguments = set(graph.arguments)
    for index, node in enumerate(graph.arguments):  # a record that was stale has been weakened
        recorded = (
            function.arg_attr[index].attr[SHAPES].list.shape if "shape" in node.attrs else None
        )
        if recorded and recorded[0] != node.attrs["shape"].shape:
            recorded[0].CopyFrom(node.attrs["shape"].shape)
            function.attr.pop("_input_shapes", None)

    def name(value: Value) -> str:
        return value.node.name if value.node in arguments else f"{value.node.name}:{value.port}"

    for node in graph.ordered():
        if node not in arguments:
            write_node(graph, node, function.node_def.add(), name, node.controls)
    for argument, value in zip(original.signature.output_arg, graph.sink.inputs, strict=True):
        function.ret[argument.name] = name(value)
    for output, node_name in original.control_ret.items():
        if node_name not in graph.pinned:
            del function.control_ret[output]
            function.signature.control_output.remove(output)


def write_node(
    graph: Graph, node: Node, proto: Any, name: Callable[[Value], str], controls: Iterable[Node]
) -> None:
    """Fills the empty `NodeDef`. `name` gives the input string for a value."""
    if node.proto is not None:
        for field, content in node.proto.ListFields():
            if field.name.startswith("experimental"):
                getattr(proto, field.name).CopyFrom(content)
    proto.name, proto.op, proto.device = node.name, node.op, node.device
    proto.input.extend([*map(name, node.inputs), *(f"^{c.name}" for c in controls)])
    for key in sorted(node.attrs):
        proto.attr[key].CopyFrom(node.attrs[key])
    if _COLOCATION in node.attrs:
        # An import fails on a colocation with a node that is gone.
        groups = proto.attr[_COLOCATION].list.s
        groups[:] = [g for g in groups if g.decode().removeprefix("loc:@") in graph.nodes]
        if not groups:
            del proto.attr[_COLOCATION]
    if node.rule and (node.sources or node.users_rules):
        proto.attr[RULE].s = " + ".join(dict.fromkeys([*node.users_rules, node.rule])).encode()
    if node.proto is None and "_kernel" in node.attrs:
        # Grappler would turn a node whose value is not needed into a NoOp, which has no such label.
        proto.attr["_grappler_do_not_remove"].b = True
    if node.op == "Const" and "value" not in node.attrs:
        proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(node.array))
    elif node.proto is None and node.outputs:
        proto.attr[SHAPES].CopyFrom(shapes_attr(value.shape for value in node.outputs))
