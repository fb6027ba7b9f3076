"""Takes the values out of a SavedModel's variables, once nothing but its saver reads them.

The variables themselves stay, with no elements, so that its objects and functions still load.
"""

from typing import Any

import tensorflow as tf

from ..graph import ops
from ..graph.walks import reach
from .checkpoints import without_wildcards

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_USES = ("ResourceGather", "ResourceGatherNd", "VariableShape", "ReadVariableOp")


def can_be_hollow(meta_graph: Any) -> bool:
    """Whether the checkpoint can drop its values: it is from TensorFlow 2, and all are frozen."""
    functions = {f.signature.name: f.node_def for f in meta_graph.graph_def.library.function}

    def callees(name: str) -> list[str]:
        nodes = functions.get(name, ())
        return [
            *(n.op for n in nodes),
            *(f.name for n in nodes for f in ops.called_functions(n.attr)),
        ]

    def is_use(op: str) -> bool:
        return op in _USES or bool(
            ops.definition(op) and not ops.definition(op).output_arg and _takes_handle(op)
        )

    exposed = meta_graph.object_graph_def.concrete_functions
    is_sliced = any(
        any(node.attr["value"].tensor.string_val)
        for nodes in functions.values()
        for restore in nodes
        if restore.op == "RestoreV2"
        for node in nodes
        if node.op == "Const" and node.name == restore.input[2].partition(":")[0]
    )
    return bool(exposed) and not is_sliced and not any(map(is_use, reach(exposed, callees)))


def _takes_handle(op: str) -> bool:
    """A variable's, as opposed to a table's."""
    first = ops.definition(op).input_arg[:1]
    return op != "DisableCopyOnRead" and any(x.name in ("resource", "var", "ref") for x in first)


def hollow_out(meta_graph: Any) -> None:
    for saved in meta_graph.object_graph_def.nodes:
        if saved.HasField("variable"):
            saved.variable.shape.CopyFrom(tf.TensorShape([0]).as_proto())
    for node in meta_graph.graph_def.node:
        if node.op == "VarHandleOp":
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())


def write_checkpoint(source: str, destination: str) -> None:
    """A copy in which each variable is empty."""
    with without_wildcards(source) as readable:
        reader = tf.compat.v1.train.NewCheckpointReader(readable)
        types = dict(sorted(reader.get_variable_to_dtype_map().items()))
        tensors = [
            tf.zeros([0], dtype) if key.endswith(_VALUE) else tf.constant(reader.get_tensor(key))
            for key, dtype in types.items()
        ]
    tf.raw_ops.SaveV2(
        prefix=destination,
        tensor_names=[*types],
        shape_and_slices=[""] * len(types),
        tensors=tensors,
    )
