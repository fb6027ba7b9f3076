"""Decides whether the shapes recorded in `_output_shapes` can be believed.

They say more than inference can, such as what `set_shape` said. But people edit a placeholder's
shape and leave them as they were, and stock TensorFlow runs such a graph. The edit shows in the
nodes that read the placeholder: their records no longer follow from its shape. A graph that is
imported behind other ops shows it further in, where a record knows a size that its input lacks.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import tensorflow as tf

from . import families, ops, shapes
from .ir import Graph, Node, Shape, Value
from .module import Module
from .protos import SHAPES, shape_of, shapes_attr

_VARIABLES = ("ReadVariableOp", "VariableV2", "Variable", "VarHandleOp")
_SHAPED_BY_INPUTS = frozenset(
    (
        *(*families.UNARY, *families.BROADCASTING, *families.CONVOLUTIONS, *families.MATMULS),
        *(*families.POOLS, *families.BATCH_NORMS, *families.RESIZES),
        *"Identity Cast BiasAdd AddN Softmax Einsum Transpose Pad ConcatV2 ExpandDims".split(),
        *"Squeeze Mean Sum Max Min StridedSlice GatherV2 Pack PlaceholderWithDefault".split(),
    )
)


def drop_stale(module: Module, kernels: Container[str], *, traced: bool) -> set[Graph]:
    """Keeps only the ranks in graphs that show an edit, and in their callers and callees.

    In a graph that was not just `traced`, a record that cannot be checked counts as stale. That
    includes those after `kernels`, which an earlier rewrite made.
    """
    linked: dict[Graph, set[Graph]] = defaultdict(set)
    for graph in module.graphs():
        for node in graph.nodes.values():
            for callee in map(module.functions.__getitem__, module.callees(node)):
                linked[graph].add(callee)
                linked[callee].add(graph)
    stale: set[Graph] = set()
    for graph in module.graphs():
        is_edited = graph not in stale and (
            _shows_an_edit(module, graph, kernels, traced) or _gains_a_size(module, graph)
        )
        stack = [graph] * is_edited
        while stack:
            stale.add(each := stack.pop())
            stack += linked[each] - stale
    for graph in stale:
        for node in graph.nodes.values():
            _weaken(node, is_argument=bool(graph.name) and node.proto is None)
    return stale


def _recorded(value: Value) -> Shape | None:
    attrs = value.node.attrs
    listed = attrs[SHAPES].list.shape if SHAPES in attrs else ()
    return shape_of(listed[value.index]) if value.index < len(listed) else None


def _declared(node: Node) -> Shape | None:
    return shape_of(node.attrs["shape"].shape) if "shape" in node.attrs else _recorded(node.output)


def _follows(record: Shape | None, known: Shape | None) -> bool:
    """Whether the record says nothing that `known` does not. Scalars have no size to edit."""
    if not record:
        return True
    if known is None or len(known) != len(record):
        return False
    return all(size in (None, other) for size, other in zip(record, known, strict=True))


def _inputs(graph: Graph) -> Iterator[tuple[Value, Shape | None]]:
    """Yields each input of the graph, under all of its names, with the shape that it declares."""
    for node in graph.nodes.values():
        dtype = node.output.dtype if node.op in ops.PLACEHOLDERS else None
        if dtype in (None, tf.resource, tf.variant) or (graph.name and _declared(node) is None):
            continue
        values = [node.output]
        for value in values:
            yield value, _declared(node)
            values += [reader.output for reader, _ in value.uses if reader.op == "Identity"]


def _expected(callees: Sequence[Graph], call: Node, slot: int) -> list[Shape | None]:
    """The shape that each of the called functions declares for this input of the call."""
    position = slot - len(call.inputs)
    return [_declared(f.arguments[position]) for f in callees if -position <= len(f.arguments)]


def _leading(shape: Shape | None) -> Shape | None:
    """Drops the channel axis, which libraries set by hand where TensorFlow cannot infer it."""
    return shape and (*shape[:-1], None if len(shape) > 1 else shape[0])


def _gains_a_size(module: Module, graph: Graph) -> bool:
    """Whether an inner op, or a function, takes a size for known that its input leaves open."""
    suspects = []
    for node in graph.nodes.values():
        given = {slot: _recorded(v) for slot, v in enumerate(node.inputs) if v.node.op != "Const"}
        open_inputs = {slot: shape for slot, shape in given.items() if shape and None in shape}
        if open_inputs and node.op in families.CALLS:
            callees = [module.functions[name] for name in module.callees(node)]
            for slot, shape in open_inputs.items():
                if not all(_follows(_leading(s), shape) for s in _expected(callees, node, slot)):
                    return True
        elif open_inputs and (
            node.op in _SHAPED_BY_INPUTS or (node.op == "Reshape" and len(given) == 1)
        ):
            record = _recorded(node.output) or ()
            most = max(shape.count(None) for shape in open_inputs.values())
            suspects += [node] * (record.count(None) < most)
    inferred = shapes.infer_locally(suspects, _recorded) if suspects else {}
    return inferred is not None and not all(
        inferred[node.output] is None
        or _follows(_leading(_recorded(node.output)), inferred[node.output])
        for node in suspects
    )


def _shows_an_edit(module: Module, graph: Graph, kernels: Container[str], traced: bool) -> bool:
    wary = graph is module.main and not traced
    inputs, readers = dict(_inputs(graph)), dict[Node, None]()
    for value, declared in inputs.items():
        if not _follows(_recorded(value), declared):
            return True
        for reader, slot in value.uses if declared != () else ():
            callees = [module.functions[name] for name in module.callees(reader)]
            if not all(_follows(wanted, declared) for wanted in _expected(callees, reader, slot)):
                return True
            if traced and reader.op == "ResourceGather" and declared is not None:
                rank = len(declared)  # the other sizes are the table's, which its handle hides
                if not _follows((_recorded(reader.output) or ())[:rank], declared):
                    return True
            elif not callees and reader.outputs and not reader.fed:
                readers[reader] = None
    opaque = [node for node in readers if shapes.is_opaque(node) or node.op in kernels]
    if wary and any(SHAPES in node.attrs for node in opaque):
        return True
    checked = [n for n in readers if n not in opaque and any(map(_recorded, n.outputs))]
    if not checked:
        return False

    def known(value: Value) -> Shape | None:
        return inputs[value] if value in inputs else _recorded(value)

    inferred = shapes.infer_locally(checked, known)
    return inferred is None or not all(
        _follows(_recorded(value), inferred[value]) for node in checked for value in node.outputs
    )


def _weaken(node: Node, is_argument: bool) -> None:
    def rank_only(shape: Shape | None, kept: int = 0) -> Shape | None:
        return shape and (*[None] * (len(shape) - kept), *shape[len(shape) - kept :])

    if is_argument and "shape" in node.attrs:
        shape = tf.TensorShape(rank_only(_declared(node))).as_proto()
        node.attrs["shape"] = ops.AttrValue(shape=shape)
    if SHAPES not in node.attrs or node.op in ("Const", *_VARIABLES):
        return
    if node.op == "ResourceGather":  # the table gives the sizes that the indices do not
        record, indices = _recorded(node.output), _recorded(node.inputs[1])
        if indices is None and node.inputs[1].node.op in ops.PLACEHOLDERS:
            indices = _declared(node.inputs[1].node)
        kept = len(record) - len(indices) if record and indices is not None else 0
        node.attrs[SHAPES] = shapes_attr([rank_only(record, max(kept, 0))])
    elif node.op in ops.PLACEHOLDERS and _declared(node) is not None:
        node.attrs[SHAPES] = shapes_attr([_declared(node) or rank_only(_recorded(node.output))])
    else:
        node.attrs[SHAPES] = shapes_attr(rank_only(_recorded(value)) for value in node.outputs)
