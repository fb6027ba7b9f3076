"""Softmax cross-entropy, together with the product that weighs its gradient."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops, sizes
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets.gates import reason_to_stay_stock
from ..family import Run
from .lowering import CROSS_ENTROPY

_STOCK, _RULE = "SparseSoftmaxCrossEntropyWithLogits", "cross-entropy"


def _factor(loss: Node) -> Value | None:
    """What the gradient's only reader multiplies it by, if that is one number for each row."""
    gradient, product = loss.outputs[1], loss.outputs[1].only_reader
    if not product or product.op != "Mul" or reason_to_stay_stock(product):
        return None
    (factor,) = (value for value in product.inputs if value is not gradient)
    return factor if sizes.fits_in(factor, (*sizes.of(loss.inputs[0])[:1], 1)) else None


def _build(nodes: Sequence[Node], factors: Sequence[Value], b: Builder) -> Replacement:
    loss = nodes[0]
    attrs = {"T": tf.float32, "Tlabels": loss.attr("Tlabels"), "num_factors": len(factors)}
    new = b.node(CROSS_ENTROPY, [*loss.inputs, *factors], ops.encode(CROSS_ENTROPY, **attrs))
    return Replacement(
        new, dict(zip((loss.output, nodes[-1].outputs[-1]), new.outputs, strict=True))
    )


def fuse(run: Run) -> None:
    """The factor stays outside if it is worked out from the loss itself."""
    for loss in [node for node in run.graph.nodes.values() if node.op == _STOCK]:
        if not (loss.in_training and loss.attr("T") == tf.float32 and run.gates.allows(loss)):
            continue
        if reason_to_stay_stock(loss) or loss.inputs[0].rank != 2:
            continue
        choices: list[tuple[list[Node], list[Value]]] = [([loss], [])]
        if factor := _factor(loss):
            choices.insert(0, ([loss, *(node for node, _ in loss.outputs[1].uses)], [factor]))
        for nodes, factors in choices:
            if run.engine.replace(_RULE, nodes, functools.partial(_build, nodes, factors)):
                break
