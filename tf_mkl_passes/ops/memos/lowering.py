"""The kernel that keeps the results of a graph, which TensorFlow runs for it."""

import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...graph import ops, protos
from ...graph.ir import Graph, Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets import programs
from ...targets.table import KEEPS_RESULTS, kernel

MEMO = kernel(
    "_MklMemo", "[What depends only on weights and sizes](fusions.md#kept-results)", KEEPS_RESULTS
)


def _session_config() -> bytes:
    """The graph runs as it is written, on the calling thread.

    A session that named no pool would create the process's own, and so fix its size for all others.
    """
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    config.session_inter_op_thread_pool.add(num_threads=1, global_name="tf_mkl_passes")
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config.SerializeToString(deterministic=True)


def _graph_def(inputs: Sequence[Value], nodes: Sequence[Node], results: Sequence[Value]) -> Any:
    graph_def = tf.compat.v1.GraphDef()
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    names = {value: f"input_{i}" for i, value in enumerate(inputs)}
    for value, name in names.items():
        graph_def.node.add(
            name=name, op="Placeholder", attr=ops.encode("Placeholder", dtype=value.dtype)
        )
    constants = (v.node for node in nodes for v in node.inputs if v.is_constant and v not in names)
    for node in [*dict.fromkeys(constants), *nodes]:
        proto = graph_def.node.add()
        protos.write_node(Graph(), node, proto, names.__getitem__, ())
        proto.name, proto.device = f"kept/{node.name}", ""
        names |= {value: f"{proto.name}:{value.index}" for value in node.outputs}
        # Stored graphs leave out defaults, so that an older TensorFlow can run them.
        for key in [*proto.attr]:
            if key.startswith("_") or proto.attr[key] == ops.defaults(node.op).get(key):
                del proto.attr[key]
    for i, value in enumerate(results):
        attrs = ops.encode("Identity", T=value.dtype)
        graph_def.node.add(name=f"result_{i}", op="Identity", input=[names[value]], attr=attrs)
    return graph_def


def memo(b: Builder, nodes: Sequence[Node], is_weight: bool) -> Replacement:
    """The nodes are in order of execution."""
    inside = {*nodes}
    inputs = programs.inputs_among((value for node in nodes for value in node.inputs), inside)
    results = [v for node in nodes for v in node.outputs if any(r not in inside for r, _ in v.uses)]
    content = _graph_def(inputs, nodes, results).SerializeToString(deterministic=True)
    attrs = ops.encode(
        MEMO,
        T=tf.float32,
        Tin=[value.dtype for value in inputs],
        Tout=[value.dtype for value in results],
        graph=content,
        checksum=zlib.crc32(content),
        config=_session_config(),
    )
    node = b.node(MEMO, inputs, attrs)
    node.is_weight = is_weight
    return Replacement(node, dict(zip(results, node.outputs, strict=True)))
