"""Graphs that compute in bfloat16 on float32 weights, as under Keras's mixed_bfloat16.

Their ops are put back in float32, so that every rule applies. Where the CPU has bfloat16, the
layers that had it then get it again, with float32 sums and epilogues. In training, only
dense layers do.
"""

import tensorflow as tf

from ...graph import families
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, X, op
from ...targets import blocked
from ...targets.gates import reason_to_stay_stock
from ...targets.table import KERNELS
from ..family import Run
from ..fusions import steps

_WIDEN = "widen"
_LAYERS = (*families.CONVOLUTIONS, *families.MATMULS, "_FusedMatMul", "Einsum")
_OPS = {
    *(
        KERNELS.keys()
        - {
            *families.BACKWARD_OPS,
            *families.INPUT_GRADIENTS,
            *families.QUANTIZED,
            *families.BATCH_NORMS,
        }
    ),
    *(*families.UNARY, *families.BROADCASTING, *families.RESHAPES),
    *"Identity StopGradient Pad Sum StridedSlice SpaceToBatchND BatchToSpaceND".split(),
}
_TRAINING_OPS = {
    *_OPS,
    *families.BACKWARD_OPS,
    *families.INPUT_GRADIENTS,
    families.UPDATE_SLICE,
    *steps.OPS - {"Cast", *steps.KERNEL_STEPS},
}


def _before_rounding(value: Value) -> Value | None:
    cast = value.producer("Cast")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == tf.float32 else None


@rule(_WIDEN, op(sorted(_TRAINING_OPS), ..., T=tf.bfloat16).named("node"))
def _widen(run: Run, is_decoder: bool, node: Node) -> Result:
    halves = [value for value in node.inputs if value.dtype == tf.bfloat16]
    if [value.dtype for value in node.outputs] != [tf.bfloat16] or reason_to_stay_stock(node):
        return None
    if not (node.op in _OPS or node.in_training or is_decoder):
        return None
    if node.op in _LAYERS:  # only a dense layer can read weights that are stored in bfloat16
        weights = [v for v in halves if blocked.has_stable_buffer(v) and not v.is_constant]
        is_mixed = any(_before_rounding(v) or v.is_constant for v in halves)
        is_dense = node.op not in families.CONVOLUTIONS and not node.in_training
        gains = (is_dense if weights else is_mixed) and run.gates.allows(node)
    else:
        gains = any(map(_before_rounding, halves))
    if not gains:
        return None

    def build(b: Builder) -> Value:
        run.was_bfloat16.update(node.sources if node.op in _LAYERS else ())
        inputs = [
            _before_rounding(v) or b.cast(v, tf.float32) if v in halves else v for v in node.inputs
        ]
        return b.retyped(node, inputs, tf.float32)

    return build


_ROUNDED = op("Cast", X, SrcT=tf.float32).kept().where(lambda x: x.node.rule == _WIDEN)


@rule(_WIDEN, op("Cast", _ROUNDED, SrcT=tf.bfloat16, DstT=tf.float32))
def _there_and_back(x: Value) -> Result:
    return lambda b: x


@rule(_WIDEN, op("Split", ANY, _ROUNDED).with_all_outputs())
def _widen_part(is_decoder: bool, node: Node, x: Value) -> Result:
    def build(b: Builder) -> Value:
        parts = b.like(node, [node.inputs[0], x], None, T=tf.float32).node.outputs
        for old, part in zip(node.outputs, parts, strict=True):
            part.shape, part.sizes = old.shape, old.sizes
        first, *b.further = (b.cast(part, tf.bfloat16) for part in parts)
        return first

    return build if is_decoder else None


@rule(_WIDEN, op("Shape", _ROUNDED).named("node"))
def _shape_before_rounding(node: Node, x: Value) -> Result:
    return lambda b: b.like(node, [x], node.output.shape, T=tf.float32)


def widen(run: Run) -> None:
    layers = (node for node in run.graph.nodes.values() if node.op in _LAYERS)
    if (
        any(node.attr("T") == tf.bfloat16 for node in layers)
        and not run.target.config.exact_non_finite
    ):
        is_decoder = any(node.generates for node in run.graph.nodes.values())
        rules = [_widen, _widen_part, _there_and_back, _shape_before_rounding]
        run.engine.sweep(rules, run=run, is_decoder=is_decoder)
