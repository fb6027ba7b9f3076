"""Stores a constant once, however many signatures of a model use it.

Such constants move into a function of their own, which each user calls. TensorFlow inlines that
call as it prepares a signature to run, so it costs nothing then.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...graph import ops
from ...graph.ir import Graph, Node, Shape
from ...graph.module import Module
from ...rewriting.editor import Editor

_PREFIX = "mkl_shared_weights_"
_SMALLEST_BYTES = 1024
_Key = tuple[tf.DType, Shape, bytes]


def is_shared_weights(node: Node) -> bool:
    return node.op == "PartitionedCall" and "f" in node.bodies and _PREFIX in node.bodies["f"].name


def drop_unused(module: Module) -> None:
    graphs = [module.main, *module.functions.values()]
    called = {
        name for graph in graphs for node in graph.nodes.values() for name in module.callees(node)
    }
    for name in [name for name in module.functions if _PREFIX in name and name not in called]:
        module.remove_function(name)


def store_once(module: Module) -> None:
    copies: dict[_Key, dict[Graph, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for graph in [graph for graph in module.graphs() if graph in module.changed]:
        for node in graph.nodes.values():
            is_free = node.op == "Const" and not (
                node.fed or node.controls or graph.is_pinned(node)
            )
            if is_free and node.output.dtype != tf.string and node.array.nbytes > _SMALLEST_BYTES:
                digest = hashlib.sha256(np.ravel(node.array).view(np.uint8).data).digest()
                copies[node.output.dtype, node.array.shape, digest][graph].append(node)
    by_users: dict[tuple[Graph, ...], list[_Key]] = defaultdict(list)
    for key, users in copies.items():
        by_users[(*users,)] += [key] * (sum(map(len, users.values())) > 1)

    for graphs, keys in [(graphs, keys) for graphs, keys in by_users.items() if keys]:
        name = _add_function(module, keys, [copies[key][graphs[0]][0].array for key in keys])
        attrs = ops.encode("PartitionedCall", Tin=[], Tout=[dtype for dtype, _, _ in keys])
        attrs["f"] = ops.AttrValue(func={"name": name})
        for graph in graphs:
            editor = Editor(graph)
            call = editor.builder(copies[keys[0]][graph][0]).node("PartitionedCall", [], attrs)
            for key, value in zip(keys, call.outputs, strict=True):
                value.shape = key[1]
                for node in copies[key][graph]:
                    editor.reroute(node.output.uses, value)
                    editor.prune([node])


def _add_function(module: Module, keys: Sequence[_Key], arrays: Sequence[np.ndarray]) -> str:
    """The name follows from the content, so two models that are loaded together cannot clash."""
    function = tf.compat.v1.GraphDef().library.function.add()
    function.signature.name = _PREFIX + hashlib.sha256(repr(keys).encode()).hexdigest()[:16]
    for i, ((dtype, _, _), array) in enumerate(zip(keys, arrays, strict=True)):
        node = function.node_def.add(
            name=f"weights_{i}", op="Const", attr=ops.encode("Const", dtype=dtype)
        )
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(array, dtype))
        function.signature.output_arg.add(name=f"output_{i}", type=dtype.as_datatype_enum)
        function.ret[f"output_{i}"] = f"{node.name}:output:0"
    module.add_function(function)
    return function.signature.name
