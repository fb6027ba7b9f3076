"""The ops that hold programs, and the stored form of a program.

A program is a serialized GraphDef of its steps in order of execution, with `_Arg` nodes for its
inputs and `_Retval` nodes for its results. kernels/program/loading.cc reads and checks it.
"""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError

from ..base.errors import Error
from ..graph import ops, protos, shapes
from ..graph.ir import Graph, Node, Value
from ..rewriting.builder import Builder
from .table import kernel

VERSION = 1
PROGRAM = kernel("_MklProgram", "A [program](programs.md): kernels and views that run as one op")
STATEFUL_PROGRAM = kernel("_MklStatefulProgram", "A program that writes variables")
LOOP = kernel("_MklLoop", "A loop whose condition and body are programs")
READ_VARIABLES = "_ReadVariablesOp"  # TensorFlow's op that reads many variables at once

# A constant up to this size is stored inside the program, and costs nothing at a call.
_LARGEST_EMBEDDED_BYTES = 1024
_EMBEDDED_TYPES = (tf.float32, tf.int32, tf.int64, tf.int8, tf.uint8, tf.bool)
_PREFIXES = {PROGRAM: [""], STATEFUL_PROGRAM: [""], LOOP: ["condition_", "body_"]}


def is_small_constant(value: Value) -> bool:
    is_known = value.is_constant and value.is_static and value.dtype in _EMBEDDED_TYPES
    return is_known and (shapes.size(value) or 0) * value.dtype.size <= _LARGEST_EMBEDDED_BYTES  # type: ignore[union-attr]


def inputs_among(values: Iterable[Value], inside: Container[Node]) -> list[Value]:
    """The values that a holder of these nodes takes as inputs. It stores small constants itself."""
    outer = dict.fromkeys(value for value in values if value.node not in inside)
    return [value for value in outer if not is_small_constant(value) or value.node.controls]


def stored_steps(
    prefix: str,
    inputs: Sequence[Sequence[Value]],
    steps: Sequence[Node],
    results: Sequence[Value],
    adjust: Callable[[Node, Any], None] = lambda node, proto: None,
) -> dict[str, Any]:
    """The attributes that hold a program. Each of its inputs stands for all of the values given.

    A small constant that the steps read need not be listed among them. `adjust` may change the
    `NodeDef` of each step.
    """
    graph_def, inside = tf.compat.v1.GraphDef(), {*steps}
    names: dict[Value, str] = {}
    for index, values in enumerate(inputs):
        attrs = ops.encode("_Arg", T=values[0].dtype.base_dtype, index=index)  # type: ignore[union-attr]
        graph_def.node.add(name=f"input {index}", op="_Arg", attr=attrs)
        names |= dict.fromkeys(values, f"input {index}")
    read = [value for step in steps for value in step.inputs if step.op != "Const"]
    constants = [v.node for v in [*read, *results] if v not in names and v.node not in inside]

    def name(value: Value) -> str:
        return names.get(value, value.name)

    written: set[Node] = set()
    for node in [*dict.fromkeys(constants), *steps]:
        proto = graph_def.node.add()
        protos.write_node(Graph(), node, proto, name, [c for c in node.controls if c in written])
        written.add(node)
        proto.ClearField("device")
        if node.op == "Const":  # the kernels read only this form of a tensor
            tensor = proto.attr["value"].tensor
            kept = {"dtype": tensor.dtype, "tensor_shape": tensor.tensor_shape}
            tensor.CopyFrom(type(tensor)(**kept, tensor_content=node.array.tobytes()))
        else:
            adjust(node, proto)
    for index, value in enumerate(results):
        attrs = ops.encode("_Retval", T=value.dtype.base_dtype, index=index)  # type: ignore[union-attr]
        graph_def.node.add(name=f"result {index}", op="_Retval", input=[name(value)], attr=attrs)
    content = graph_def.SerializeToString(deterministic=True)
    return {f"{prefix}steps": content, f"{prefix}checksum": zlib.crc32(content)}


def holder(
    b: Builder, op: str, inputs: Sequence[Value], results: Sequence[Value], **attrs: Any
) -> Node:
    types = [[value.dtype.base_dtype for value in values] for values in (inputs, results)]  # type: ignore[union-attr]
    return b.node(
        op,
        inputs,
        ops.encode(op, T=tf.float32, Tin=types[0], Tout=types[1], version=VERSION, **attrs),
    )


def program(b: Builder, steps: Sequence[Node], results: Sequence[Value]) -> Node:
    inputs = inputs_among((value for step in steps for value in step.inputs), {*steps})
    is_stateful = any(ops.definition(step.op).is_stateful for step in steps)
    attrs = stored_steps("", [[value] for value in inputs], steps, results)
    return holder(b, STATEFUL_PROGRAM if is_stateful else PROGRAM, inputs, results, **attrs)


class LoopPart(NamedTuple):
    """A loop's condition or its body."""

    steps: Sequence[Node]
    results: Sequence[Value]


def loop(
    b: Builder, inputs: Sequence[tuple[Value, Sequence[Value]]], condition: LoopPart, body: LoopPart
) -> Node:
    """Builds a loop op. Each input is a value before the loop, with its names inside.

    The inputs that the body changes come first.
    """
    firsts, inner = [first for first, _ in inputs], [values for _, values in inputs]
    attrs = stored_steps("condition_", inner, *condition) | stored_steps("body_", inner, *body)
    return holder(b, LOOP, firsts, body.results, **attrs)


def stored_graphs(node_def: Any) -> Iterator[Any]:
    """The `GraphDef` of each program that the node holds. Raises `Error` if one is damaged."""
    attrs = dict(node_def.attr) if node_def.op in _PREFIXES else {}
    for prefix in _PREFIXES.get(node_def.op, ()):
        version, steps, checksum = (
            attrs.get(key, ops.AttrValue())
            for key in ("version", f"{prefix}steps", f"{prefix}checksum")
        )
        if version.i > VERSION:
            raise Error(
                f"the program {node_def.name!r} has format version {version.i}; "
                "upgrade tf_mkl_passes"
            )
        try:
            if version.i < 1 or zlib.crc32(steps.s) != checksum.i:
                raise DecodeError
            yield tf.compat.v1.GraphDef.FromString(steps.s)
        except DecodeError:
            raise Error(
                f"the program {node_def.name!r} is damaged; "
                "rewrite the model again from its original"
            ) from None


def with_steps(node_defs: Iterable[Any]) -> Iterator[Any]:
    """Yields each of these nodes, followed by the steps of the programs that it holds."""
    for node_def in node_defs:
        yield node_def
        for graph_def in stored_graphs(node_def):
            yield from with_steps(n for n in graph_def.node if n.op not in ("_Arg", "_Retval"))


def read_steps(node_def: Any) -> Graph:
    """A straight program's steps, as the body of a function."""
    (graph_def,) = stored_graphs(node_def)
    results = [name for node in graph_def.node if node.op == "_Retval" for name in node.input]
    graph = protos.read_graph([node for node in graph_def.node if node.op != "_Retval"], results)
    graph.arguments = [node for node in graph.nodes.values() if node.op == "_Arg"]
    return graph
