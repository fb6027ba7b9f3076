"""Marks the dense layers of language models, which keep their weights in blocks.

A loop that makes tokens is bound by reading its weights. The prompt's pass shares those, and takes
the same form of them, so that there is one packed copy.
"""

import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from ..graph import folding, ops, shapes
from ..graph.effects import FORWARDS_HANDLE
from ..graph.families import INTEGER_PRODUCT, MATMULS, UPDATE_SLICE
from ..graph.ir import Graph, Node, Value
from ..graph.walks import reach

DENSE_PRODUCTS = (*MATMULS, "_FusedMatMul", "Einsum", INTEGER_PRODUCT)
_MAKES_TOKENS = (UPDATE_SLICE, *"ArgMax TopKV2 Multinomial StatelessMultinomial".split())
_ORDERS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_MOST_ROWS, _SMALLEST_WEIGHTS = 64, 256

Sources = frozenset[Hashable]


def _layers(graph: Graph, handles: Mapping[Value, Value]) -> dict[Node, Sources]:
    """The variables and large constants behind each product with weights."""
    sources: dict[Node, Sources] = {}
    layers = {}
    for node in graph.ordered():
        operands = [sources.get(value.node) for value in node.inputs]
        if node.op == "Const":
            is_large = (shapes.size(node.output) or 0) >= _SMALLEST_WEIGHTS
            sources[node] = frozenset([folding.fingerprint(node.array)] if is_large else ())
        elif node.op == "ReadVariableOp":
            handle = node.inputs[0].before(*FORWARDS_HANDLE)
            sources[node] = frozenset([handles.get(handle, handle).before(*FORWARDS_HANDLE)])
        elif operands and None not in operands and not ops.has_effects(node.op):
            sources[node] = frozenset().union(*filter(None, operands))
        elif node.op in DENSE_PRODUCTS and operands[1:] and operands[1]:
            layers[node] = operands[1]
    return layers


def _has_few_rows(product: Node) -> bool:
    rows = (product.inputs[0].shape or ())[: -1 - (product.op == "Einsum")]
    return math.prod(size or 1 for size in rows) <= _MOST_ROWS


def mark(graph: Graph, loops: Iterable[Node]) -> None:
    """Sets `generates` in these loops of the graph, and on the layers that share their weights."""
    streamed: set[Hashable] = set()
    for loop in [loop for loop in loops if "body" in loop.bodies]:
        body = loop.bodies["body"]
        if any(node.op in _MAKES_TOKENS for node in body.nodes.values()):
            handles = dict(zip((each.output for each in body.arguments), loop.inputs, strict=True))
            for node, sources in _layers(body, handles).items():
                node.generates = _has_few_rows(node)
                streamed.update(sources if node.generates else ())
    for node, sources in _layers(graph, {}).items() if streamed else ():
        node.generates |= not streamed.isdisjoint(sources)


def _is_triangle(node: Node) -> bool:
    """Whether it looks like a causal mask. Only speed and rounding depend on the answer."""
    shape = (node.outputs and node.output.shape) or ()
    if len(shape) < 2 or 1 in shape[-2:]:
        return False
    if node.op in _ORDERS:
        if not all(x.shape and 1 in (1, *x.shape)[-2:] for x in node.inputs):
            return False
        inputs = reach(node.data_producers(), Node.data_producers)
        return any(each.op in ("Range", "Cumsum") or each.is_weight for each in inputs)
    if node.op == "Const" and shape[-1] == shape[-2] and node.output.dtype != tf.string:
        matrix = node.array.reshape(-1, *node.array.shape[-2:])[:1]
        hidden = matrix == matrix[:, :1, -1:]
        return bool(matrix.size and (hidden == ~np.tri(len(hidden[0]), dtype=bool)).all())
    return node.op == "MatrixBandPart"


def mark_causal(graph: Graph) -> None:
    """Marks every layer of a language model that is run on whole sequences."""
    nodes = graph.nodes.values()
    if any(node.generates for node in nodes):
        return
    softmaxes = [node for node in nodes if node.op == "Softmax"]
    before = reach(
        softmaxes, lambda node: () if node.op in DENSE_PRODUCTS else node.data_producers()
    )
    if any(map(_is_triangle, before)):
        for node in _layers(graph, {}):
            node.generates = True
