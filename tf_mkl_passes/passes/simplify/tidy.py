"""Folds constants and drops nodes that do nothing."""

import functools
from collections import Counter

import numpy as np
import tensorflow as tf

from ...graph import folding, shapes, sizes
from ...graph.families import ACTIVATION_GRADIENTS, ACTIVATIONS, ADDS, RESHAPES, UNARY_RUN
from ...graph.ir import Node, Value
from ...ops.family import Run
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, constant, op, optional, tensor
from ...targets.gates import reason_to_stay_stock
from .custom_gradients import can_be_dropped

_NOTHING = tensor("", lambda value: shapes.size(value) == 0)


@rule(
    "fold-constant",
    op(folding.FOLDED_OPS, ...).where(lambda node: all(v.is_constant for v in node.inputs)),
)
def fold_constant(node: Node) -> Result:
    size, read = shapes.size(node.output), sum(shapes.size(v) or 0 for v in node.inputs)
    if size is not None and size > max(read, 4096):
        return None  # a broadcast would make the graph larger
    array = folding.evaluate(node)
    return None if array is None else lambda b: b.constant(array)


@rule("fold-shape", op("Shape", X).where(lambda x: x.is_static))
def fold_shape(node: Node, x: Value) -> Result:
    return lambda b: b.constant(x.shape, node.attr("out_type").as_numpy_dtype)


@rule(
    "fold-empty-product", op("MatMul", _NOTHING, _NOTHING).where(lambda node: node.output.is_static)
)
def fold_empty_product(node: Node) -> Result:
    """A sum of nothing is zero. Left in, TensorFlow's own fusion would lose the bias after it."""
    return lambda b: b.constant(np.zeros(node.output.shape, node.attr("T").as_numpy_dtype))


def _bypass(node: Node, x: Value) -> Result:
    """Identity also snapshots a ref, moves data between devices, selects a Switch's branch, and
    may carry a set_shape that later ops and callers rely on."""
    same_type = x.dtype is not None and x.dtype == node.output.dtype
    same_device = x.node.device == node.device or not node.device or x.node.fed
    same_shape = x.shape == node.output.shape or x.is_static
    fits = same_type and same_device and same_shape and x.node.op not in ("Switch", "RefSwitch")
    return (lambda b: x) if fits and can_be_dropped(node) else None


drop_identity = rule(
    "drop-identity", op(("Identity", "StopGradient", "PreventGradient", "IdentityN"), X, ...)
)(_bypass)

drop_no_op = rule(
    "drop-no-op",
    op("Cast", X)
    | op("Transpose", X, constant("order")).where(
        lambda x, order: np.array_equal(order, np.arange(x.rank or 0))
    )
    | op(RESHAPES, optional(X, lambda x: op(RESHAPES, x, ...).kept()), ...).where(
        lambda node, x: x.is_static and x.shape == node.output.shape
    ),
)(_bypass)


@rule(
    "join-transposes",
    op("Transpose", op("Transpose", X, constant("first")).kept(), constant("second")),
)
def two_transposes(node: Node, x: Value, first: np.ndarray, second: np.ndarray) -> Result:
    """TensorFlow refuses an order that does not fit the rank, so such a transpose has to stay."""
    axes = [*range(x.rank or 0)]
    if not axes or any(each.ndim != 1 or sorted(each) != axes for each in (first, second)):
        return None
    if (order := first[second].tolist()) == axes:
        return _bypass(node, x)
    return lambda b: b.transpose(x, order)


_ELEMENTWISE = (
    *(*ADDS, *ACTIVATIONS, *ACTIVATION_GRADIENTS),
    *"Sub Mul Maximum SquaredDifference RealDiv AddN BiasAdd Square Neg".split(),
)


@rule("shape-of-source", op("Shape", X))
def shape_of_source(node: Node, x: Value) -> Result:
    """Asks an earlier tensor for its shape, so that a formula need not store the one in between."""
    source = x
    while (
        node.in_training
        and (step := source.producer(*_ELEMENTWISE))
        and (earlier := next((v for v in step.inputs if sizes.same(v, source)), None))
    ):
        source = earlier
    return None if source is x else lambda b: b.like(node, [source], None)


@rule("separate-unary-ops", op(UNARY_RUN, X))
def separate_unary_ops(node: Node, x: Value) -> Result:
    """Grappler makes one node of a run of unary ops, which would hide a pattern inside it."""
    return lambda b: functools.reduce(
        lambda y, name: b.op(name, [y], x.shape), node.attr("op_names"), x
    )


@rule("separate-scaled-product", op("_MklFusedBatchMatMulV2", ...))
def separate_scaled_product(node: Node) -> Result:
    """Undoes the fusion of attention's scaled product that Grappler makes in oneDNN mode."""
    names = [{"Mul": "Mul", "Add": "AddV2"}.get(name) for name in node.attr("fused_ops", [])]
    if None in names or len(names) != len(node.inputs) - 2 or node.output.dtype != tf.float32:
        return None

    def build(b: Builder) -> Value:
        flips = {name: node.attr(name, False) for name in ("adj_x", "adj_y")}
        y = b.op("BatchMatMulV2", node.inputs[:2], node.output.shape, **flips)
        for name, operand in zip(filter(None, names), node.inputs[2:], strict=True):
            y = b.op(name, [y, operand], y.shape)
        return y

    return build


RULES = [fold_constant, drop_identity, drop_no_op, separate_scaled_product]
SHAPE_RULES = [fold_shape, fold_empty_product]


def simplify(run: Run) -> None:
    graph = run.graph
    run.report.simplifications += Counter(
        {"drop-dead": len(run.engine.prune(graph.nodes.values()))}
    )
    # In TensorFlow 1 control flow a shape also says whether its branch is live.
    branches = any(node.op in ("Switch", "RefSwitch") for node in graph.nodes.values())
    run.engine.sweep(
        RULES + ([] if branches else [*SHAPE_RULES, *[shape_of_source] * run.target.has_library])
    )
    folding.mark_weights(graph)


def fold_sizes(run: Run) -> None:
    """Folds what has become constant now that the static sizes are."""
    run.engine.sweep([fold_constant])
    folding.mark_weights(run.graph)


def separate_unary_runs(run: Run) -> None:
    """Outside training, only a norm's root is worth finding in one."""
    if run.target.has_library:
        nodes = run.graph.nodes.values()
        wanted = {node for node in nodes if node.in_training or "Sqrt" in node.attr("op_names", ())}
        run.engine.sweep([separate_unary_ops], only=wanted)


def join_transposes(run: Run) -> None:
    run.engine.sweep([two_transposes], lambda node, nodes: reason_to_stay_stock(node))


def simplify_after_widening(run: Run) -> None:
    if run.engine.fired["widen"]:
        simplify(run)
