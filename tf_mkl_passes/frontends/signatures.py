"""What a model takes and gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from .._errors import Error, nearest
from ..graph import ops
from ..graph.ir import Shape
from ..graph.protos import shape_of, split_name
from .graph_def import unread_nodes
from .model_files import Model

_NOT_CALLABLE = ("__saved_model_init_op", "__saved_model_train_op")
_PLUMBING = ("Const", "Identity", "ReadVariableOp", *ops.PLACEHOLDERS)


@dataclasses.dataclass(frozen=True)
class Input:
    tensor: str
    dtype: tf.DType
    shape: Shape | None
    optional: bool = False
    likely_shape: Shape | None = None  # where `shape` says nothing


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    meta_graph: int
    inputs: dict[str, Input]
    outputs: dict[str, str]  # tensor names


def components(key: str, info: Any) -> Iterator[tuple[str, Any]]:
    """The dense `TensorInfo`s that make up a signature's dense, sparse or composite one."""
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            name = getattr(info.coo_sparse, f"{part}_tensor_name")
            dense = type(info)(name=name, dtype=info.dtype if part == "values" else "DT_INT64")
            dense.tensor_shape.unknown_rank = True
            yield f"{key}.{part}", dense
    elif info.HasField("composite_tensor"):
        for index, part in enumerate(info.composite_tensor.components):
            yield from components(f"{key}.{index}", part)
    else:
        yield key, info


def signatures(model: Model, outputs: Sequence[str] | None = None) -> list[Signature]:
    """The declared ones; or if there are none, or `outputs` is given, one from the graph."""
    declared = [
        _declared(name, index, definition)
        for index, meta_graph in enumerate(model.meta_graphs)
        for name, definition in sorted(meta_graph.signature_def.items())
        if name not in _NOT_CALLABLE
    ]
    if declared and not outputs:
        return declared
    graph_def = model.graph_defs[0]
    return [_from_graph(graph_def, outputs or _inferred_outputs(graph_def))]


def _declared(name: str, meta_graph: int, definition: Any) -> Signature:
    def dense(infos: Any) -> dict[str, Any]:
        return dict(part for key in sorted(infos) for part in components(key, infos[key]))

    inputs = {
        key: Input(info.name, tf.as_dtype(info.dtype).base_dtype, shape_of(info.tensor_shape))
        for key, info in dense(definition.inputs).items()
    }
    outputs = {key: info.name for key, info in dense(definition.outputs).items()}
    return Signature(name, meta_graph, inputs, outputs)


def ancestors(graph_def: Any, tensors: Sequence[str]) -> list[Any]:
    """The `NodeDef`s that these tensors need, in the graph's order."""
    nodes = {node.name: node for node in graph_def.node}
    found: set[str] = set()
    stack = list(tensors)
    while stack:
        name = split_name(tensor := stack.pop())[0]
        if name not in nodes:
            raise Error(f"the graph has no tensor {tensor!r}{nearest(name, nodes)}")
        if name not in found:
            found.add(name)
            stack += nodes[name].input
    return [node for node in graph_def.node if node.name in found]


def _inferred_outputs(graph_def: Any) -> list[str]:
    """What nothing reads, less initialisers, savers and leftovers that depend on no input."""
    names = []
    for node in unread_nodes(graph_def):
        known = ops.definition(node.op)
        if known is None or (known.output_arg and not any(a.is_ref for a in known.output_arg)):
            names.append(node.name)
    computed = []
    for name in names if len(names) <= 256 else ():
        needed = {node.op for node in ancestors(graph_def, [name])}
        if needed & set(ops.PLACEHOLDERS) and needed - set(_PLUMBING) and "SaveV2" not in needed:
            computed.append(name)
    return [f"{name}:0" for name in computed or names]


def _shape_for_readers(graph_def: Any, name: str) -> Shape | None:
    """A shape that suits an input which declares none, judged by the constants that it meets."""
    nodes = {node.name: node for node in graph_def.node}
    for reader in graph_def.node:
        if len(reader.input) < 2 or split_name(reader.input[0]) != (name, 0):
            continue
        other = nodes.get(split_name(reader.input[1])[0])
        while other is not None and other.op == "Identity":
            other = nodes.get(split_name(other.input[0])[0])
        if other is not None and (reader.op, other.op) == ("Reshape", "Pack"):
            parts = [nodes.get(split_name(part)[0]) for part in other.input]
            known = [p.attr["value"].tensor if p and p.op == "Const" else None for p in parts]
            found = [-1 if part is None else int(tf.make_ndarray(part)) for part in known]
            return tuple(None if n < 0 else n for n in found)
        if other is None or other.op != "Const":
            continue
        tensor = other.attr["value"].tensor
        sizes = shape_of(tensor.tensor_shape) or ()
        if reader.op == "Reshape":
            return tuple(None if n < 0 else n for n in tf.make_ndarray(tensor).ravel().tolist())
        if reader.op == "MatMul" and len(sizes) == 2:
            return None, sizes["transpose_b" in reader.attr and reader.attr["transpose_b"].b]
        if reader.op == "Conv2D" and len(sizes) == 4:
            return None, None, None, sizes[2]
    return None


def _from_graph(graph_def: Any, outputs: Sequence[str]) -> Signature:
    inputs = {}
    for node in ancestors(graph_def, outputs):
        if node.op in ops.PLACEHOLDERS:
            shape = shape_of(node.attr["shape"].shape) if "shape" in node.attr else None
            dtype, optional = tf.as_dtype(node.attr["dtype"].type), bool(node.input)
            guess = None if shape else _shape_for_readers(graph_def, node.name)
            inputs[node.name] = Input(f"{node.name}:0", dtype, shape, optional, guess)
    return Signature(
        "", 0, inputs, {name: name if ":" in name else f"{name}:0" for name in outputs}
    )
