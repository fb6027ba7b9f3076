"""Softmax cross-entropy, with the layer that gives its logits and the factor on its gradient."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops, sizes
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets.gates import reason_to_stay_stock
from ..dense.lowering import Product, is_float_dense, layers_of
from ..family import Run
from .lowering import SOFTMAX_LOSS

_SPARSE, _DENSE = "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"
_RULE = "cross-entropy"


def _factor(loss: Node) -> Value | None:
    """What the gradient's only reader multiplies it by, if that is one number for each row."""
    gradient, product = loss.outputs[1], loss.outputs[1].only_reader
    if not product or product.op != "Mul" or reason_to_stay_stock(product):
        return None
    (factor,) = (value for value in product.inputs if value is not gradient)
    return factor if sizes.fits_in(factor, (*sizes.of(loss.inputs[0])[:1], 1)) else None


def _build(nodes: Sequence[Node], factors: Sequence[Value], b: Builder) -> Replacement:
    loss = nodes[0]
    attrs = {"T": tf.float32, "Tlabels": loss.inputs[1].dtype, "num_factors": len(factors)}
    new = b.node(SOFTMAX_LOSS, [*loss.inputs, *factors], ops.encode(SOFTMAX_LOSS, **attrs))
    return Replacement(
        new, dict(zip((loss.output, nodes[-1].outputs[-1]), new.outputs, strict=True))
    )


def fuse(run: Run) -> None:
    """The factor stays outside if it is worked out from the loss itself."""
    for loss in [node for node in run.graph.nodes.values() if node.op in (_SPARSE, _DENSE)]:
        if not (loss.in_training and loss.attr("T") == tf.float32 and run.gates.allows(loss)):
            continue
        if reason_to_stay_stock(loss) or loss.inputs[0].rank != 2:
            continue
        if loss.op == _DENSE and not (sizes.same(*loss.inputs) and loss.inputs[0].channels):
            continue  # stock would broadcast them, and takes rows of no classes
        choices: list[tuple[list[Node], list[Value]]] = [([loss], [])]
        if factor := _factor(loss):
            choices.insert(0, ([loss, *(node for node, _ in loss.outputs[1].uses)], [factor]))
        for nodes, factors in choices:
            if run.engine.replace(_RULE, nodes, functools.partial(_build, nodes, factors)):
                break


def _last_layer(loss: Node) -> list[Node]:
    """The plain dense layer whose output only the loss reads, and any reshape between the two."""
    logits, between = loss.inputs[0], list[Node]()
    while logits.only_reader and logits.node.op == "Reshape" and not logits.node.checks_sizes:
        logits, between = logits.node.inputs[0], [logits.node, *between]
    node = logits.node
    if not (logits.only_reader and is_float_dense(node) and node.rule and len(node.outputs) == 1):
        return []
    (layer,) = layers_of(node)
    is_plain = layer.attrs["activation"] == "None" and layer.attrs["fused_ops"] in ([], ["Bias"])
    fits = layer.x.channels and logits.channels and logits.channels == loss.inputs[0].channels
    return [node, *between] if is_plain and fits and layer.attrs["algorithm"] != "onednn" else []


def _with_layer(loss: Node, layer: Product, b: Builder) -> Replacement:
    attrs = {name: bool(layer.attrs[name]) for name in ("transpose_b", "stable_weights")}
    given = loss.attrs | ops.encode(SOFTMAX_LOSS, layer_inputs=1 + len(layer.args), **attrs)
    new = b.node(SOFTMAX_LOSS, [layer.x, *loss.inputs[1:], layer.weights, *layer.args], given)
    return Replacement(new, dict(zip(loss.outputs, new.outputs, strict=True)))


def join_last_layer(run: Run) -> None:
    """The logits then need no buffer of their own."""
    for loss in [node for node in run.graph.nodes.values() if node.op == SOFTMAX_LOSS]:
        nodes = _last_layer(loss) if loss.rule else []
        if nodes and not any(map(run.graph.is_pinned, nodes)):
            build = functools.partial(_with_layer, loss, layers_of(nodes[0])[0])
            run.engine.replace(_RULE, [*nodes, loss], build)
