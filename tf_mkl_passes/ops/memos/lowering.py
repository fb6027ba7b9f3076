"""The kernels that hold a graph of stock ops, which TensorFlow runs for them."""

import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...graph import ops
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets import programs
from ...targets.table import KEEPS_RESULTS, kernel

MEMO = kernel(
    "_MklMemo", "[What depends only on weights and sizes](fusions.md#kept-results)", KEEPS_RESULTS
)
STOCK_OPS = kernel("_MklStockOps", "Stock ops [as a step of a loop](programs.md#loops)")


def _session_config() -> bytes:
    """The graph runs as it is written, on the calling thread.

    A session that named no pool would create the process's own, and so fix its size for all others.
    """
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    config.session_inter_op_thread_pool.add(num_threads=1, global_name="tf_mkl_passes")
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config.SerializeToString(deterministic=True)


def _graph_def(
    inputs: Sequence[Value], nodes: Sequence[Node], results: Sequence[Value], library: Sequence[Any]
) -> Any:
    """The nodes are numbered, so that two groups that do the same have equal graphs."""
    graph_def = tf.compat.v1.GraphDef(library={"function": library})
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    names = {value: f"input_{i}" for i, value in enumerate(inputs)}
    for value, name in names.items():
        graph_def.node.add(
            name=name, op="Placeholder", attr=ops.encode("Placeholder", dtype=value.dtype)
        )
    constants = (v.node for node in nodes for v in node.inputs if v.is_constant and v not in names)
    numbers = {node: i for i, node in enumerate(dict.fromkeys([*constants, *nodes]))}
    names |= {v: f"op_{i}:{v.index}" for node, i in numbers.items() for v in node.outputs}
    for node, number in numbers.items():
        proto = graph_def.node.add(
            name=f"op_{number}", op=node.op, input=map(names.get, node.inputs)
        )
        proto.input.extend(f"^op_{numbers[each]}" for each in node.controls if each in numbers)
        # Stored graphs leave out defaults, so that an older TensorFlow can run them.
        for key, value in node.attrs.items():
            if not key.startswith("_") and value != ops.defaults(node.op).get(key):
                proto.attr[key].CopyFrom(value)
        if node.op == "Const":
            proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(node.array, node.output.dtype))
    # Each result waits for the assertions. Those in a lowered conditional come before its Merge.
    is_lowered = any(node.op == "Merge" for node in nodes)
    ends = [f"^op_{numbers[n]}" for n in nodes if (n.op == "Merge" if is_lowered else n.is_root)]
    for i, value in enumerate(results):
        attrs = ops.encode("Identity", T=value.dtype)
        graph_def.node.add(
            name=f"result_{i}", op="Identity", input=[names[value], *ends], attr=attrs
        )
    return graph_def


def _holder(b: Builder, op: str, nodes: Sequence[Node], library: Sequence[Any] = ()) -> Replacement:
    """The nodes are in order of execution."""
    inside = {*nodes}
    read = [value for node in nodes for value in node.inputs]
    texts = {value.node for value in read if value.is_constant and value.dtype == tf.string}
    inputs = programs.inputs_among(read, inside | texts)
    results = [v for node in nodes for v in node.outputs if any(r not in inside for r, _ in v.uses)]
    # An op needs a result, even if it is run only for its assertions.
    spare = [] if results else [b.constant(True)]
    graph_def = _graph_def(inputs, [*nodes, *(v.node for v in spare)], results or spare, library)
    content = graph_def.SerializeToString(deterministic=True)
    attrs = ops.encode(
        op,
        T=tf.float32,
        Tin=[value.dtype for value in inputs],
        Tout=[value.dtype for value in results or spare],
        graph=content,
        checksum=zlib.crc32(content),
        config=_session_config(),
    )
    node = b.node(op, inputs, attrs)
    return Replacement(node, dict(zip(results, node.outputs, strict=False)))


def memo(b: Builder, nodes: Sequence[Node], is_weight: bool) -> Replacement:
    replacement = _holder(b, MEMO, nodes)
    replacement.node.is_weight = is_weight
    return replacement


def stock_ops(b: Builder, nodes: Sequence[Node], library: Sequence[Any] = ()) -> Replacement:
    """`library` has the `FunctionDef` of each function that the nodes call."""
    return _holder(b, STOCK_OPS, nodes, library)
