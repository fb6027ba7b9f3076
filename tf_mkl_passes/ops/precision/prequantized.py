"""Models that arrive quantized: products of int8 tensors, and fake-quant ops."""

import math

import numpy as np
import tensorflow as tf

from ...analysis import generation
from ...base.config import AllowList
from ...graph import sizes
from ...graph.families import ADDS, FAKE_QUANTS, INTEGER_PRODUCT
from ...graph.ir import Exactness, Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, Pattern, X, constant, op, optional, tensor, weight
from ...rewriting.refusals import Refused, require
from ...targets import blocked
from ...targets.gates import reason_to_stay_stock
from ...targets.target import Target
from ..family import Run
from ..memos import groups as memos
from . import lowering


def _product(x: Pattern) -> Pattern:
    types = {"Ta": tf.int8, "Tb": tf.int8, "Tout": tf.int32}
    product = op(INTEGER_PRODUCT, x, tensor("w"), adj_x=False, **types).named("node")
    reshaped = optional(product, lambda y: op("Reshape", y, ANY).named("reshape"))
    return op("Cast", reshaped, DstT=tf.float32, Truncate=False)


_TRANSPOSED = op("Transpose", weight("w"), constant("order")).kept()


@rule("transposed-weights", op(INTEGER_PRODUCT, X, _TRANSPOSED, Tb=tf.int8).named("node"))
def tied_table(node: Node, x: Value, w: Value, order: np.ndarray) -> Result:
    """The kernel reads a matrix either way round, so a tied table needs no transposed copy."""
    if order.tolist() != [1, 0] or reason_to_stay_stock(node):
        return None
    return lambda b: b.like(node, [x, w], node.output.shape, adj_y=not node.attr("adj_y"))


def _check_layer(target: Target, node: Node, w: Value) -> None:
    if problem := reason_to_stay_stock(node):
        raise Refused(problem)
    require(node.op in AllowList(target.config), "it is not on the allow-list", "not-allowed")
    is_dense = w.rank == 2 and w.is_static and (node.inputs[0].rank or 0) >= 2
    require(is_dense, "it is not a dense layer")
    require(blocked.has_stable_buffer(w), "the right-hand matrix is not a constant or a variable")
    depth = (w.shape or ())[node.attr("adj_y")] or 0
    require(0 < depth <= lowering.DEEPEST_PRODUCT, "its sums are empty, or could overflow 32 bits")


def _reshaped(b: Builder, y: Value, reshape: Node | None) -> Value:
    shape = reshape and reshape.output.shape
    return b.like(reshape, [y, reshape.inputs[1]], shape or None, T=tf.float32) if reshape else y


@rule("integer-product", _product(X))
def integer_product(target: Target, node: Node, x: Value, w: Value, reshape: Node | None) -> Result:
    """The sums are exact, so this needs no lower precision."""
    _check_layer(target, node, w)

    def build(b: Builder) -> Value:
        y = lowering.integer_product(b, x, w, node.attr("adj_y"))
        y.shape = node.output.shape
        return _reshaped(b, y, reshape)

    return build


def _shared(name: str | tuple[str, ...], *inputs: Pattern, **attrs: object) -> Pattern:
    """The query, key and value of an attention may have one rounded input."""
    return op(name, *inputs, **attrs).kept()


def _number(value: float) -> Pattern:
    return tensor("", lambda v: v.is_constant and v.shape == () and v.node.array == value)


_LARGEST = _shared("Max", _shared("Abs", X), constant("axes"), keep_dims=True)
_FACTOR = _shared("RealDiv", _number(127), _shared(ADDS, _LARGEST, constant("epsilon")))
_WHOLE = _shared("Round", _shared("Mul", X, _FACTOR.named("factor")))
_BYTES = _shared(
    "Cast", _shared("Maximum", _shared("Minimum", _WHOLE, _number(127)), _number(-127))
)
_ROWS = optional(_BYTES, lambda q: _shared("Reshape", q, ANY).named("rows"))


def _past_views(value: Value) -> Value:
    def keeps_order(node: Node) -> bool:
        order = node.inputs[1].constant if node.op == "Transpose" else ()
        shape = node.inputs[0].shape
        if order is None or shape is None:
            return False
        moved = [axis % len(shape) for axis in order if shape[axis] != 1]
        return moved == sorted(moved)

    while (view := value.producer("ExpandDims", "Squeeze", "Transpose")) and keeps_order(view):
        value = view.inputs[0]
    return value


@rule(
    "keras-int8", op("RealDiv", _product(_ROWS), op("Mul", tensor("by_row"), weight("by_column")))
)
def keras_layer(
    target: Target, found: Match, node: Node, x: Value, w: Value, by_row: Value, by_column: Value
) -> Result:
    """Keras rounds each row by its largest magnitude, multiplies, and divides by both scales."""
    _check_layer(target, node, w)
    factor, axes, epsilon = (found.bound[name] for name in ("factor", "axes", "epsilon"))
    rows, reshape, y = found.bound.get("rows"), found.bound.get("reshape"), found.value
    if not (y and y.shape and x.shape and by_column.is_static) or target.config.exact_non_finite:
        return None
    lead, transposed = len(x.shape) - axes.size, node.attr("adj_y")
    depth, columns = (w.shape or ())[:: -1 if transposed else 1]
    fits = (
        x.dtype == tf.float32
        and epsilon.shape == ()
        and 1e-30 < epsilon < 1
        and sorted(axes.ravel() % len(x.shape)) == [*range(lead, len(x.shape))]
        and _past_views(by_row) is factor.output
        and by_row.shape == x.shape[:lead] + (1,) * (len(y.shape) - lead)
        and sizes.of(y)[:lead] == sizes.of(x)[:lead]
        and by_column.shape in (y.shape[lead:], (1,) * lead + y.shape[lead:])
        and (depth, columns) == (math.prod(sizes.of(x)[lead:]), math.prod(sizes.of(y)[lead:]))
    )

    def build(b: Builder) -> Value:
        inputs = _reshaped(b, x, rows), w, b.reshape(by_column, [columns or 0])
        result = lowering.keras_layer(b, *inputs, transposed, float(epsilon))
        result.shape = node.output.shape
        return _reshaped(b, result, reshape)

    return build if fits else None


def _grid(node: Node) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The scale and the zero as TensorFlow nudges them, and the least and the largest integer."""
    bounds = [v.constant for v in node.inputs[1:]] or [node.attr("min"), node.attr("max")]
    require(all(x is not None for x in bounds), "its range is not constant", "variable-weights")
    low, high = (np.asarray(x, np.float32) for x in bounds)
    first, last = int(node.attr("narrow_range")), (1 << node.attr("num_bits")) - 1
    scale = (high - low) / np.float32(last - first)
    require(bool(np.all((scale > 1e-30) & (scale < 1e30))), "its range is empty, or not finite")
    return scale, np.clip(np.floor(first - low / scale + np.float32(0.5)), first, last), first, last


@rule("fake-quant", op(FAKE_QUANTS, X, ...).named("node"))
def fake_quant(node: Node, x: Value) -> Result:
    """Weights are rounded now. Anything else becomes a tensor of bytes."""
    scale, zero, first, last = _grid(node)
    require(scale.shape in ((), (x.channels,)), "its ranges do not fit its input")
    if (weights := x.constant) is not None:
        clamped = np.clip(weights, (first - zero) * scale, (last - zero) * scale)
        whole = np.floor(clamped * (1 / scale) + (np.float32(0.5)))
        return lambda b: b.constant(whole * scale, np.float32)
    require(not x.node.is_weight, "it quantizes a variable that is not frozen", "variable-weights")
    require((first, last) == (0, 255), "it has fewer than 8 bits, or narrow_range=True")
    require(bool(x.channels), "the number of channels is not known", "unknown-shape")
    scales, zero_points = (np.broadcast_to(each, x.channels or 0) for each in (scale, zero))
    quantization = lowering.Quantization("int8", scales, zero_points)
    return reason_to_stay_stock(node) or (lambda b: lowering.quantize(b, x, quantization))


def take_quantized_ops(run: Run) -> None:
    run.engine.sweep([tied_table])
    products = (node for node in run.graph.nodes.values() if node.op == INTEGER_PRODUCT)
    memos.keep_behind(run, [node.inputs[1] for node in products if node.attr("Tb") == tf.int8])
    run.engine.sweep([keras_layer, integer_product], target=run.target)
    config = run.target.config
    if config.precision == "int8":
        generation.mark_causal(run.graph)
    if config.precision == "int8" and not config.exact_non_finite:
        nodes = {node for node in run.graph.nodes.values() if not node.in_training}
        for node in nodes:  # in int8 no result is exact, except for its zeros
            node.exactness &= ~(Exactness.VALUES | Exactness.BITS)
        run.engine.sweep([fake_quant], only=nodes)
