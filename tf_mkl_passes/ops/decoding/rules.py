"""Small rules for a decoder's step: its rotary embedding, its logits and its choice of a token."""

import tensorflow as tf

from ...graph import folding, shapes, sizes
from ...graph.families import ADDS, BATCH_MATMULS
from ...graph.ir import Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, Pattern, X, op, optional, tensor, weight
from ...targets.gates import reason_to_stay_stock
from ...targets.target import Target
from ..epilogue.activations import is_factor_of_activation
from ..forms import axis_of, bound, columns_of, equal_to
from .lowering import MOST_LIKELY, ROTARY

_NEAR = 3  # nodes, from a layer to the rotation of its heads


def _halves(first: Value, second: Value, whole: Value) -> bool:
    half, odd = divmod(whole.channels or 1, 2)
    return not odd and [*map(columns_of, (first, second))] == [
        (whole, 0, half),
        (whole, half, half),
    ]


def _joined(a: Pattern, b: Pattern) -> Pattern:
    stacked = op("Reshape", op("Pack", a, b).named("join"), ANY).named("flat")
    return op("ConcatV2", a, b, ANY).named("join") | stacked


_TURNED = _joined(op("Neg", tensor("second")), tensor("first"))
_ROTATED = op(ADDS, X * tensor("cosines"), _TURNED * tensor("sines")).named("node")


@rule("rotary", _ROTATED)
def rotary(found: Match, node: Node, x: Value, cosines: Value, sines: Value, join: Node) -> Result:
    """Elsewhere than in a decoder, a fusion runs this together with its neighbours."""
    parts, rank = found.bound, x.rank or 0
    if join.op == "Pack":
        is_joined = join.attr("axis") in (-2, rank - 1) and sizes.same(parts["flat"].output, x)
    else:
        is_joined = axis_of(join.inputs[2], rank) == rank - 1
    shared = (*sizes.of(x)[:-2], 1, x.channels or 0)
    fits = (
        is_joined
        and rank >= 2
        and x.dtype == tf.float32
        and _halves(parts["first"], parts["second"], x)
    )
    has_tables = (
        sizes.same(cosines, sines)
        and sizes.fits_in(cosines, shared)
        and cosines.channels == x.channels
    )
    near = [x.node]
    for _ in range(_NEAR):
        near += [each.inputs[0].node for each in near[-1:] if each.inputs]
    if not (fits and has_tables and any(each.generates for each in near)) or node.in_training:
        return None
    return reason_to_stay_stock(node) or (lambda b: b.op(ROTARY, [x, cosines, sines], x.shape))


@rule("rotary", op("Reshape", op("Pack", ANY, ANY).named("node"), ANY))
def interleaved_rotary(found: Match, node: Node) -> Result:
    """Gemma lets the two halves of its rotated heads alternate."""
    first, second = node.inputs
    whole = (columns_of(first) or [first])[0]
    rotation, result = whole.producer(ROTARY), found.value
    if not (rotation and result and _halves(first, second, whole) and sizes.same(whole, result)):
        return None
    if node.attr("axis") not in (-1, whole.rank) or rotation.attr("interleaves"):
        return None
    is_private = {*reach([rotation], lambda n: () if n is node else n.readers())} <= {
        rotation,
        first.node,
        second.node,
        node,
    }
    return (
        (lambda b: b.like(rotation, rotation.inputs, whole.shape, interleaves=True))
        if is_private
        else None
    )


@rule("gate-last", tensor("factor") * (X * tensor("gate")))
def gate_last(factor: Value, x: Value, gate: Value) -> Result:
    """Grappler may move a gate into the middle of the activation that it multiplies."""
    is_layer = x.before("BiasAdd", *ADDS).node.generates
    if not (is_layer and sizes.same(x, gate) and is_factor_of_activation(factor, x)):
        return None
    return lambda b: b.op("Mul", [b.op("Mul", [x, factor], x.shape), gate], x.shape)


_P = tensor("p", lambda value: value.node.op == "Softmax" and value.dtype == tf.float32)
_SIGN_BIT = op("BitwiseAnd", op("Bitcast", _P, type=tf.int32), equal_to(-(1 << 31)))
_IS_NEGATIVE_ZERO = op(
    "LogicalAnd", op("Equal", _P, equal_to(0)), op("Less", _SIGN_BIT, equal_to(0))
)


@rule("drop-no-op", op("SelectV2", tensor("is_zero"), tensor("", lambda v: v.rank == 0), _P))
def no_negative_zeros(is_zero: Value, p: Value) -> Result:
    """Keras moves -0 below 0 before an argmax, and a softmax gives no -0."""
    parts = bound(_IS_NEGATIVE_ZERO, is_zero)
    is_idle = parts and parts["p"] is p
    return (lambda b: p) if is_idle else None


@rule("most-likely", op("ArgMax", op("Softmax", X, T=tf.float32).named("softmax"), tensor("axis")))
def most_likely(target: Target, node: Node, softmax: Node, x: Value, axis: Value) -> Result:
    dtype = node.output.dtype
    if not x.rank or axis.rank or axis_of(axis, x.rank) != x.rank - 1 or not x.channels:
        return None
    if dtype not in (tf.int32, tf.int64) or target.config.exact_non_finite:
        return None
    return reason_to_stay_stock(softmax) or (
        lambda b: b.cast(b.op(MOST_LIKELY, [x], node.output.shape), dtype)
    )


_PRODUCT = op(BATCH_MATMULS, X, weight("w"), adj_x=False).named("node")
_LOGITS = optional(_PRODUCT, lambda y: op((*ADDS, "BiasAdd"), y, weight("bias")).named("shift"))


@rule("slice-before-layer", op("StridedSlice", _LOGITS, ...).named("cut"))
def slice_before_layer(
    node: Node, x: Value, w: Value, cut: Node, shift: Node | None, bias: Value
) -> Result:
    """A decoder computes the logits of every position, and reads only those of the last."""
    if node.in_training or w.rank != 2 or not all(each.is_constant for each in cut.inputs[1:]):
        return None
    index = [*folding.slice_index(cut, *(each.node.array for each in cut.inputs[1:]))]
    while index and index[-1] in (..., slice(None, None, 1)) and ... not in index[:-1]:
        index.pop()
    result = cut.output
    keeps_columns = len(index) < (x.rank or 0) and ... not in index and None not in index
    is_plain = not shift or (
        bias.shape == (result.channels,) and shift.attr("data_format", "NHWC") == "NHWC"
    )
    if shapes.size(result) and shapes.size(result) == shapes.size(node.output):
        return None
    if not (keeps_columns and is_plain and result.shape and len(result.shape) >= 2):
        return None

    def build(b: Builder) -> Value:
        rows = b.like(cut, [x, *cut.inputs[1:]], (*result.shape[:-1], x.channels))  # type: ignore[index]
        product = b.like(node, [rows, w], result.shape)
        b.reported.append(product.node)
        return b.like(shift, [product, bias], result.shape) if shift else product

    return build
