"""Puts the many spellings of a dense layer into one form."""

import math

import numpy as np
import tensorflow as tf

from ...graph import shapes, sizes
from ...graph.families import ADDS, BATCH_MATMULS, MATMULS
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, X, constant, op, optional, tensor, weight


def _keeps_rows(x: Value, reshape: Node) -> bool:
    """Whether `reshape`, applied to as many rows as `x` has, gives them the axes that `x` has."""
    rows, shape = (x.shape or ())[:-1], reshape.output.shape
    if shape is not None and shape[:-1] == rows and rows.count(None) <= 1 and 0 not in shape:
        return True  # the element count settles the one unknown size
    return shape is not None and sizes.of(reshape.output)[:-1] == sizes.of(x)[:-1]


_FLAT_PRODUCT = op("MatMul", op("Reshape", X, ANY).kept(), tensor("w"), transpose_a=False)

_ROW = tensor("bias", lambda v: v.node.is_weight and v.shape and v.shape[:-1] in ((), (1,)))
_FLAT_LAYER = optional(_FLAT_PRODUCT.named("node"), lambda y: y + _ROW | op("BiasAdd", y, _ROW))


@rule("unwrap-tensordot", op("Reshape", _FLAT_LAYER, ANY).named("back"))
def unwrap_tensordot(node: Node, x: Value, w: Value, bias: Value | None, back: Node) -> Result:
    """Reshape, MatMul, Reshape back is a product on the original tensor."""
    adjoint, columns = node.attr("transpose_b"), node.output.channels
    depth = w.shape[adjoint] if w.shape and w.rank == 2 else None
    fits = depth and columns and (x.channels, back.output.channels) == (depth, columns)
    if not (fits and (x.rank or 0) >= 3 and _keeps_rows(x, back)):
        return None
    if (bias and bias.channels != columns) or not (w.node.is_weight or node.generates):
        return None

    def build(b: Builder) -> Value:
        product = b.op("BatchMatMulV2", [x, w], back.output.shape, adj_y=adjoint)
        b.reported.append(product.node)
        return b.op("AddV2", [product, bias], product.shape) if bias else product

    return build


_ONE_MATRIX = op("Pack", weight("w"), axis=0).kept() | weight("w")


@rule("single-matrix", op(BATCH_MATMULS, X, _ONE_MATRIX))
def single_matrix(node: Node, x: Value, w: Value) -> Result:
    """A batch of one matrix of weights is that matrix."""
    rank, shape = node.inputs[1].rank or 0, [size or 0 for size in w.shape or ()]
    if not (2 < rank <= (x.rank or 0) and w.is_static and len(shape) >= 2 and {*shape[:-2]} <= {1}):
        return None
    return lambda b: b.op(
        "BatchMatMulV2",
        [x, b.reshape(w, shape[-2:])],
        adj_x=node.attr("adj_x"),
        adj_y=node.attr("adj_y"),
    )


_TRANSPOSED = op("Transpose", weight("w"), constant("order")).kept()


@rule("transposed-weights", op(MATMULS, X, _TRANSPOSED))
def transposed_weights(node: Node, x: Value, w: Value, order: np.ndarray) -> Result:
    """A product reads a matrix either way round, so a tied table needs no transposed copy."""
    flag = "transpose_b" if node.op == "MatMul" else "adj_y"
    if w.rank != 2 or order.tolist() != [1, 0] or w.dtype != tf.float32:
        return None
    return lambda b: b.like(node, [x, w], node.output.shape, **{flag: not node.attr(flag)})


def _contraction(equation: str) -> tuple[int, list[int]]:
    """How many of the first operand's last axes are summed over, if its others stay as they are.

    Also returns the order of the second operand's axes that puts the summed ones first.
    """
    operands, _, result = equation.replace("...", ".").partition("->")
    left, _, right = operands.partition(",")
    shared = "".join(label for label in left if label in right)
    kept = left[: len(left) - len(shared)]
    added = result[len(kept) :]
    fits = (left, sorted(right), result) == (kept + shared, sorted(shared + added), kept + added)
    labels = kept + shared + added
    if not fits or "." in right or len({*labels}) != len(labels):
        return 0, []
    return len(shared), [right.index(label) for label in shared + added]


@rule("einsum-projection", op("Einsum", X, weight("w")).where(lambda x, w: x.shape and w.is_static))
def einsum_projection(node: Node, x: Value, w: Value) -> Result:
    """An Einsum that contracts a tensor's last axes with a weight is a dense layer."""
    (count, order), shape = _contraction(node.attr("equation")), x.shape or ()
    if len(order) != w.rank:
        return None
    given: tuple[int, ...] = shapes.permuted(w.shape, order)  # type: ignore[assignment]
    # A kernel reads a transposed matrix where it lies.
    is_transposed = order[count:] + order[:count] == sorted(order) != order
    inner, outer, rows = given[:count], given[count:], shape[:-count]
    if not rows or shape[-count:] != inner or 0 in (*shape, *given):
        return None

    def with_last_axes(b: Builder, value: Value, axes: tuple[int, ...]) -> Value:
        if value.shape == (*rows, *axes):
            return value
        if rows.count(None) <= 1:
            return b.reshape(value, [*(size or -1 for size in rows), *axes])
        leading = b.part(b.op("Shape", [x], (x.rank,)), 0, len(rows))
        parts = [leading, b.constant(axes, np.int32), b.constant(0, np.int32)]
        wanted = b.op("ConcatV2", parts, (len(rows) + len(axes),), N=2)
        return b.op("Reshape", [value, wanted], (*rows, *axes))

    def build(b: Builder) -> Value:
        depth, columns = math.prod(inner), math.prod(outer)
        matrix = w if is_transposed or order == sorted(order) else b.transpose(w, order)
        matrix = b.reshape(matrix, [columns, depth] if is_transposed else [depth, columns])
        operands = [with_last_axes(b, x, (depth,)), matrix]
        product = b.op("BatchMatMulV2", operands, (*rows, columns), adj_y=is_transposed)
        return with_last_axes(b, product, outer)

    return build


_HEADS = op("Reshape", op(MATMULS, ...).named("node"), ANY).named("split")
_BIAS = tensor("bias", lambda value: value.node.is_weight and value.is_static and value.rank)


@rule("hoist-bias", op(ADDS, _HEADS, _BIAS) | op("BiasAdd", _HEADS, _BIAS, data_format="NHWC"))
def hoist_bias(node: Node, split: Node, bias: Value) -> Result:
    """Moves a bias that is added after the columns are split into heads up to the product."""
    heads: tuple[int, ...] = bias.shape  # type: ignore[assignment]
    columns = math.prod(heads)
    if (split.output.shape or ())[-len(heads) :] != heads or node.output.channels != (
        columns or -1
    ):
        return None

    def build(b: Builder) -> Value:
        product = b.like(node, node.inputs, node.output.shape)
        b.reported.append(product.node)
        biased = b.op("BiasAdd", [product, b.reshape(bias, [columns])], product.shape)
        return b.like(split, [biased, split.inputs[1]], split.output.shape)

    return build
