"""The ops of a graph that is quantized already."""

import tensorflow as tf

from ...graph import ops
from ...graph.families import (
    QUANTIZED,
    QUANTIZED_CONTRACTIONS,
    QUANTIZED_DEPTHWISE,
    QUANTIZED_MATMULS,
)
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op
from ...rewriting.refusals import Decline
from ...targets.specs import Rename
from ...targets.target import Target

# These add into one of their inputs.
_SUMS = (
    "QuantizedConv2DWithBiasSumAndReluAndRequantize",
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize",
)


def _quantize_problem(node: Node) -> str | None:
    """TensorFlow's two kernels give the same integers only in this form."""
    if node.attr("round_mode") != "HALF_TO_EVEN":
        return "the oneDNN kernel only rounds half to even"
    if node.attr("T") != tf.quint8 or node.attr("narrow_range"):
        return "the kernels choose different scales, except for quint8 over its whole range"
    low, high = (value.constant for value in node.inputs[1:])
    if low is None or high is None or low.ndim or high.ndim:
        return "the range is not a pair of constants"
    least = max(0.01, node.attr("ensure_minimum_range")) * max(1.0, float(high))
    if not -high <= low <= 0 or high < least:
        return "the kernels choose different scales for this range"
    return None


def _problem(node: Node) -> str | None:
    if node.op in ("QuantizeV2", "Dequantize"):
        if node.attr("axis") != -1:
            return "it is not per-tensor"
        if node.attr("mode") != "SCALED":
            return "the kernels agree only in SCALED mode"
        if node.attr("dtype", tf.float32) != tf.float32 or node.inputs[0].rank not in range(1, 6):
            return "the kernel takes float32 and ranks 1 to 5"
        return _quantize_problem(node) if node.op == "QuantizeV2" else None
    if node.op in (*QUANTIZED_DEPTHWISE, "QuantizedConcatV2"):
        return "TensorFlow infers wrong shapes for its oneDNN op, so no graph can name that"
    if node.op == "QuantizedAvgPool":
        return "stock TensorFlow rounds an average down, and oneDNN to the nearest"
    if node.op == "QuantizedMaxPool" and any(
        node.attr(n)[::3] != [1, 1] for n in ("ksize", "strides")
    ):
        return "the window or stride is not 1 on the batch and channel axes"
    return None


@rule("quantized", op(QUANTIZED, X, ...).with_all_outputs())
def quantized(target: Target, node: Node, x: Value) -> Result:
    if problem := _problem(node):
        return Decline("unsupported", problem)
    attrs = {}
    if node.op in QUANTIZED_CONTRACTIONS:
        # The kernel keeps what it derives from an input, and from the ranges, if told that it may.
        weights = "is_weight_const" if node.op in QUANTIZED_MATMULS else "is_filter_const"
        attrs[weights] = node.inputs[1].is_constant
        if ops.definition(node.op).input_arg[2].name == "bias":
            attrs["is_bias_const"] = all(value.is_constant for value in node.inputs[1:7])
    return target.lower(Rename(node=node, x=x, attrs=attrs))


@rule("own-summand", op(_SUMS, ...).with_all_outputs())
def own_summand(node: Node) -> Result:
    """Gives a kernel its own copy of the summand, since it adds into that tensor in place."""
    summand = node.inputs[-3]
    if summand.only_reader is node and summand.node.op in QUANTIZED_CONTRACTIONS:
        return None

    def build(b: Builder) -> Value:
        copy = b.op("DeepCopy", [b.op("Bitcast", [summand], type=tf.uint8)])
        inputs = [*node.inputs[:-3], b.op("Bitcast", [copy], type=summand.dtype), *node.inputs[-2:]]
        return b.like(node, inputs, None)

    return build
