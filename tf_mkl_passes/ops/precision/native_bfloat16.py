"""Runs convolutions and dense layers in bfloat16, on the native target."""

import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op
from ...targets import registry
from ..family import Run
from .lowering import NATIVE_PRODUCTS

_WIDENED = op("Cast", X, SrcT=tf.bfloat16).where(lambda x: x.node.rule == "bfloat16")


@rule("bfloat16", op(("Relu", "Relu6"), _WIDENED, T=tf.float32).named("node"))
def narrow_activation(node: Node, x: Value) -> Result:
    """Runs an activation in bfloat16 if it rounds nothing, which saves the casts around it."""
    return lambda b: b.retyped(node, [x], tf.bfloat16)


@rule("bfloat16", op(NATIVE_PRODUCTS, ...).where(lambda node: node.rule))
def reduce_precision(node: Node) -> Result:
    """Values stay bfloat16 from one such kernel to the next, and are float32 everywhere else."""
    has_kernel = registry.has_kernel(node.op, registry.NAME_CHANGE, {"T": tf.bfloat16})
    if node.attr("T") != tf.float32 or node.in_training or not has_kernel:
        return None
    return lambda b: b.retyped(node, [b.cast(v, tf.bfloat16) for v in node.inputs], tf.bfloat16)


def apply(run: Run) -> None:
    if run.target.reduces_precision:
        run.engine.sweep([reduce_precision, narrow_activation])
