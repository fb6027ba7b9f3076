"""Checks a model's checkpoint, and says where its variables are in it."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from ..base.errors import Error, first_line
from ..graph import ops
from ..graph.protos import split_name
from ..graph.walks import reach
from ..tf_private import modules
from .model_files import Model
from .paths import gfile, is_url

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def verify(model: Model) -> None:
    """Reads each tensor in turn, which checks its length and its checksum."""
    if (prefix := model.checkpoint) is None:
        if model.kind == "SavedModel" and any(map(_restored_keys, model.meta_graphs)):
            raise Error(f"{model.path} has variables, but variables/variables.index is missing")
        return
    with without_wildcards(prefix) as readable:
        try:
            types = tf.compat.v1.train.NewCheckpointReader(readable).get_variable_to_dtype_map()
            for key, dtype in types.items():
                tf.raw_ops.RestoreV2(
                    prefix=readable, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
                )
        except (ValueError, IndexError, RuntimeError, tf.errors.OpError) as error:
            reason = first_line(error).rpartition("}} ")[2].partition(" [Op:")[0]
            reason = reason.replace(readable, prefix)
            raise Error(f"the checkpoint {prefix} is cut short or damaged: {reason}") from None
    wanted = {key for meta_graph in model.meta_graphs for key in _restored_keys(meta_graph)}
    if missing := sorted(wanted - types.keys()):
        raise Error(f"the checkpoint {prefix} is damaged or another model's: it lacks {missing[0]}")


@contextlib.contextmanager
def without_wildcards(prefix: str) -> Iterator[str]:
    """TensorFlow reads a checkpoint's name as a pattern, so "[v2]/model" needs another name."""
    if is_url(prefix):
        yield prefix
        return
    folder, name = os.path.split(prefix)  # the name is empty for a prefix such as "run/"
    folder = os.path.abspath(folder)
    with tempfile.TemporaryDirectory() as links:
        for file in gfile.listdir(folder):
            if file.startswith(f"{name}."):
                os.symlink(os.path.join(folder, file), f"{links}/c{file.removeprefix(name)}")
        yield f"{links}/c"


def _restored_keys(meta_graph: Any) -> list[str]:
    """What the model's own saver reads from a checkpoint."""
    graph_def = meta_graph.graph_def
    top = {node.name: node for node in graph_def.node}
    functions = {function.signature.name: function for function in graph_def.library.function}

    def producers(names: Iterable[str]) -> list[str]:
        return [node for name in names if (node := split_name(name)[0]) in top]

    start = producers([meta_graph.saver_def.restore_op_name])
    needed = {name: top[name] for name in reach(start, lambda name: producers(top[name].input))}
    called = [f.name for node in needed.values() for f in ops.called_functions(node.attr)]
    bodies = [
        needed,
        *({n.name: n for n in functions[f].node_def} for f in called if f in functions),
    ]
    lists = [
        body.get(node.input[1].partition(":")[0])
        for body in bodies
        for node in body.values()
        if node.op == "RestoreV2" and len(node.input) > 1
    ]
    tensors = [node.attr["value"].tensor for node in lists if node and node.op == "Const"]
    keys = [key.decode(errors="replace") for tensor in tensors for key in tensor.string_val]
    return [key for key in keys if key != _OBJECT_GRAPH]


def saved_variables(meta_graph: Any) -> dict[int, str]:
    """The top-level node that each saved object is, as far as the signatures' calls show it."""
    functions = meta_graph.object_graph_def.concrete_functions
    variables = {node.name for node in meta_graph.graph_def.node if node.op in VARIABLES}
    found = {}
    for call in meta_graph.graph_def.node:
        given = [split_name(name)[0] for name in call.input if not name.startswith("^")]
        for callee in [call.op, *(function.name for function in ops.called_functions(call.attr))]:
            bound = functions[callee].bound_inputs if callee in functions else ()
            for saved_object, name in zip(reversed(bound), reversed(given), strict=False):
                if name in variables:
                    found[saved_object] = name
    return found


def object_keys(meta_graph: Any, prefix: str) -> dict[str, str]:
    """The checkpoint's key for each of those nodes, found as tf.saved_model.load finds it."""
    if not (variables := saved_variables(meta_graph)):
        return {}
    reader = tf.compat.v1.train.NewCheckpointReader(prefix)
    if not reader.has_tensor(_OBJECT_GRAPH):
        return {}
    saved = meta_graph.object_graph_def.nodes
    stored = modules.TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH)).nodes
    same, stack = {0: 0}, [0]
    while stack:
        parent = stack.pop()
        children = {child.local_name: child.node_id for child in stored[same[parent]].children}
        for child in saved[parent].children:
            if child.local_name in children and child.node_id not in same:
                same[child.node_id] = children[child.local_name]
                stack.append(child.node_id)
    return {
        variables[saved_object]: attribute.checkpoint_key
        for saved_object in sorted(variables.keys() & same.keys())
        for attribute in stored[same[saved_object]].attributes
        if attribute.name == "VARIABLE_VALUE"
    }
