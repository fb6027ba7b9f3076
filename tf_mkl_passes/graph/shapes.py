"""Static shapes, from TensorFlow's own shape functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import first_line
from . import ops, sizes
from .ir import Graph, Node, Shape, Value
from .protos import SHAPES, shape_of, shapes_attr

# Shape functions read constants up to this size. Larger ones would only be copied about.
_LARGEST_USEFUL_CONSTANT = 64
BROADCASTS = frozenset("Add AddV2 Sub Mul RealDiv Maximum Minimum".split())


def infer(graph: Graph, *, afresh: bool = False) -> str | None:
    """Fills in each value's shape. Returns what went wrong if TensorFlow rejects the graph.

    Where every node has a record, that is taken as it is, unless `afresh` renews them.
    """
    order = graph.ordered()
    for node in order:
        _read_annotation(node)
    problem = None
    if afresh or any(n.outputs and SHAPES not in n.attrs and not _is_leaf(n) for n in order):
        try:
            opaque = {node for node in order if is_opaque(node)}
            for value, shape in _imported(order, opaque, lambda v: v.shape, hints=True).items():
                value.shape = shape
            for node in order if afresh else ():
                if SHAPES in node.attrs:
                    node.attrs[SHAPES] = shapes_attr(value.shape for value in node.outputs)
        except (ValueError, tf.errors.OpError) as error:
            problem = first_line(error)
    trace_sizes(graph)
    return problem


def trace_sizes(graph: Graph) -> bool:
    """Follows symbolic sizes, which may reveal some that TensorFlow's shape functions miss.

    If those functions then reject the graph, as for a window that leaves nothing, it could not be
    imported. In that case this undoes its work and returns False.
    """
    order = graph.ordered()
    before = {value: value.shape for node in order for value in node.outputs}
    for node in order:
        sizes.trace(node)
    if all(value.shape == shape for value, shape in before.items()):
        return True
    try:
        _imported(order, {*filter(is_opaque, order)}, lambda value: value.shape, hints=True)
    except (ValueError, tf.errors.OpError):
        for value, shape in before.items():
            value.shape, value.sizes, value.contents = shape, (), None
        return False
    return True


def infer_locally(
    nodes: Sequence[Node], known: Callable[[Value], Shape | None]
) -> dict[Value, Shape | None] | None:
    """Infers these nodes' shapes from their inputs' `known` shapes. Returns None on a conflict."""
    computed, stubs = dict.fromkeys(nodes), dict[Node, None]()
    stack = list(nodes)
    while stack:
        for value in stack.pop().inputs:
            if (node := value.node).op == "Const":
                _read_annotation(node)
            if value.dtype not in (tf.int32, tf.int64) or is_opaque(node) or node.op == "Merge":
                stubs[node] = None
            elif node not in computed:  # it may be a shape
                computed[node] = None
                stack.append(node)

    def given(value: Value) -> Shape | None:
        return value.shape if value.node.op == "Const" else known(value)

    try:
        return _imported([*computed | stubs], stubs.keys() - computed.keys(), given, hints=False)
    except (ValueError, tf.errors.OpError):
        return None


def may_be_equal(x: Value, y: Value) -> bool:
    return bool(tf.TensorShape(x.shape).is_compatible_with(y.shape))


def size(value: Value) -> int | None:
    return math.prod(value.shape) if value.is_static else None  # type: ignore[arg-type]


def permuted(shape: Shape | None, order: Sequence[int]) -> Shape:
    return tuple(shape[i] if shape and len(shape) == len(order) else None for i in order)


def _is_leaf(node: Node) -> bool:
    return node.op in ("Const", "Placeholder")


def _read_annotation(node: Node) -> None:
    if node.op == "Const":
        if "value" in node.attrs:
            node.output.shape = shape_of(node.attrs["value"].tensor.tensor_shape)
    elif SHAPES in node.attrs:
        for value, shape in zip(node.outputs, node.attrs[SHAPES].list.shape, strict=False):
            value.shape = shape_of(shape)
    elif node.op == "ReadVariableOp":
        node.output.shape = _declared_shape(node.inputs[0])
    elif node.op == "Placeholder" and "shape" in node.attrs:
        # Old graphs write an unknown shape as a scalar's. Unknown is safe for both.
        node.output.shape = shape_of(node.attrs["shape"].shape) or None


def held_by(handle: Value) -> tuple[tf.DType, Shape | None] | None:
    """The type and the shape of the variable that this is the handle of."""
    node = handle.before("Identity", "Enter").node
    if node.op == "VarHandleOp" and not node.fed:
        return node.attr("dtype"), shape_of(node.attr("shape"))
    types = node.attr("_handle_dtypes", [])
    return (types[0], _declared_shape(node.output)) if len(types) == 1 else None


def _declared_shape(handle: Value) -> Shape | None:
    """The shape of a variable that is an argument of a function, or of a graph in Grappler."""
    while handle.node.op in ("Identity", "Enter", "Switch", "Merge") and not handle.node.fed:
        if handle.node.op == "Merge" and not any(
            v.node.op == "NextIteration" for v in handle.node.inputs[1:]
        ):
            return None  # either of two variables
        handle = handle.node.inputs[0]
    shapes = handle.node.attr("_handle_shapes", [])
    return shape_of(shapes[0]) if len(shapes) == 1 else None


def is_opaque(node: Node) -> bool:
    """Whether placeholders should stand in for the node while shapes are inferred."""
    if node.op == "Const":
        return node.fed or (size(node.output) or 0) > _LARGEST_USEFUL_CONSTANT
    if node.fed or ops.definition(node.op) is None:
        return True
    untyped = any(value.dtype is None for value in [*node.inputs, *node.outputs])
    return untyped or next(ops.called_functions(node.attrs), None) is not None


def _imported(
    order: Sequence[Node], opaque: set[Node], known: Callable[[Value], Shape | None], hints: bool
) -> dict[Value, Shape | None]:
    """Has TensorFlow infer the shapes. With `hints`, the `known` shapes also refine the result."""
    outline = tf.compat.v1.GraphDef()
    outline.versions.producer = tf.version.GRAPH_DEF_VERSION
    names = {node: f"n{i}" for i, node in enumerate(order)}

    def name(value: Value) -> str:
        return f"{names[value.node]}{'_' if value.node in opaque else ':'}{value.index}"

    for node in order:
        if node in opaque:
            for value in node.outputs:
                if value.dtype is not None:
                    _add_placeholder(outline, name(value), value, known(value))
            continue
        proto = outline.node.add(name=names[node], op=node.op, input=map(name, node.inputs))
        for declared in ops.definition(node.op).attr:
            if declared.name in node.attrs:
                proto.attr[declared.name].CopyFrom(node.attrs[declared.name])
        if node.op == "Const" and "value" not in node.attrs:
            proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(node.array))
        elif hints and any(known(value) is not None for value in node.outputs):
            proto.attr[SHAPES].CopyFrom(shapes_attr(map(known, node.outputs)))

    with tf.Graph().as_default() as imported:
        tf.import_graph_def(outline, name="")
    return {
        value: None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
        for node in order
        if node not in opaque
        for value, tensor in zip(
            node.outputs, imported.get_operation_by_name(names[node]).outputs, strict=True
        )
    }


def _add_placeholder(outline: Any, name: str, value: Value, shape: Shape | None) -> None:
    assert value.dtype is not None
    dtype = value.dtype.base_dtype
    op = "Placeholder" if dtype == value.dtype else "VariableV2"
    # A handle says what it holds, so that a gather has its shape.
    held = value.node.attr("_handle_dtypes", []) if dtype == tf.resource else []
    if value.node.op == "VarHandleOp" and not value.node.fed:
        op, dtype = "VarHandleOp", value.node.attr("dtype")
        shape = shape_of(value.node.attr("shape"))
    elif len(held) == 1:
        op, dtype, shape = "VarHandleOp", held[0], _declared_shape(value)
    proto = outline.node.add(name=name, op=op)
    proto.attr["dtype"].type = dtype.as_datatype_enum
    proto.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
