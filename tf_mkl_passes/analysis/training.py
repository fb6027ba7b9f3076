"""Marks the nodes that compute a gradient, and those that a gradient flows through."""

import re
from collections import defaultdict

import tensorflow as tf

from ..graph.families import BACKWARD_OPS, PRODUCTS, RESHAPES
from ..graph.ir import Graph, Node, Value
from ..graph.walks import reach

# TensorFlow's autodiff builds every backward op in one of these scopes, whatever the op is.
_BACKWARD_SCOPE = re.compile(r"(^|/)gradient_tape(_\d+)?/|_grad(_\d+)?/")
_VIEWS = ("Identity", "Cast", "Transpose", *RESHAPES)


def is_backward(node: Node) -> bool:
    return node.op in BACKWARD_OPS or bool(_BACKWARD_SCOPE.search(node.name))


def mark(graph: Graph) -> None:
    """Sets `in_training`. Other parts of the graph, such as a serving model, are left alone."""
    nodes = graph.nodes.values()
    backward = [*filter(is_backward, nodes)]
    products = [node for node in nodes if node.op in PRODUCTS and len(node.inputs) > 1]
    layers = [node for node in products if _source(node.inputs[1]).node.op == "ReadVariableOp"]
    backward += [*_weight_gradients(products, layers), *_saved_for_backward(graph, layers)]

    def readers(node: Node) -> list[Node]:
        return [reader for reader in node.data_readers() if reader is not graph.sink]

    needed = reach(reach(backward, readers), Node.data_producers)
    # A loss or a last layer may feed no gradient, but it reads a value that does.
    shared = [n for n in needed if n.inputs or any(v.dtype == tf.resource for v in n.outputs)]
    for node in [*needed, *reach(shared, readers)]:
        node.in_training = True


def _source(value: Value) -> Value:
    return value.before(*_VIEWS)


def _weight_gradients(products: list[Node], layers: list[Node]) -> list[Node]:
    """Finds a gradient that was written by hand: a layer's input, multiplied over its rows into
    the shape of that layer's weights."""
    weight_shapes = defaultdict(set)
    for layer in [layer for layer in layers if layer.inputs[1].is_static]:
        weight_shapes[_source(layer.inputs[0])].add(layer.inputs[1].shape)
    return [
        node
        for node in products
        if node.output.shape in weight_shapes.get(_source(node.inputs[0]), ())
        if node.attr("transpose_a") or node.op == "Einsum" or node.inputs[0].node.op == "Transpose"
        if node not in layers
    ]


def _saved_for_backward(graph: Graph, layers: list[Node]) -> list[Node]:
    """A function that is called under a tape returns its layers' weights to its gradient."""
    returns = [graph.sink, *(node for node in graph.nodes.values() if node.op == "_Retval")]
    returned = {_source(value) for node in returns for value in node.inputs}
    return [layer for layer in layers if _source(layer.inputs[1]) in returned]
