"""An optimizer's work with a sparse gradient."""

import numpy as np
import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement, Result, rule
from ...rewriting.patterns import X, constant, op, tensor
from ...targets.gates import reason_to_stay_stock
from ..family import Run
from ..forms import axis_of, number
from . import lowering
from .groups import WRITES, may_fuse_write

_SUBTRACTS = {"ResourceScatterAdd": False, "ResourceScatterSub": True}
_MATRIX = tensor("x", lambda value: value.rank == 2 and value.dtype == tf.float32)
_ZERO = tensor("", lambda value: value.rank == 0 and number(value) == 0)


@rule(
    "zero-or-nan",
    op(
        "Any",
        op("LogicalOr", op("Equal", _MATRIX, _ZERO), op("IsNan", X)),
        tensor("", lambda axis: axis_of(axis, 2) == 1),
        keep_dims=False,
    ),
)
def zero_or_nan(run: Run, node: Node, x: Value) -> Result:
    """Fuses `any((x == 0) or isnan(x), axis=1)`, which Keras runs over a whole table when it
    divides a sparse gradient by it."""
    if not run.gates.allows(node):
        return None
    return reason_to_stay_stock(node) or (lambda b: lowering.has_zero_or_nan(b, x))


_DENSE = op("UnsortedSegmentSum", _MATRIX, tensor("ids"), tensor("count")).named("spread")


@rule("sum-sparse-rows", op("Sum", _DENSE, constant("axes"), keep_dims=False))
def sum_sparse_rows(
    node: Node, spread: Node, x: Value, ids: Value, count: Value, axes: np.ndarray
) -> Result:
    """Sums each row of a sparse gradient before it is spread out, which does for a global norm."""
    is_whole = ids.rank == 1 and sorted(axes.ravel().tolist()) == [0, 1]
    if not (node.in_training and is_whole) or reason_to_stay_stock(node):
        return None

    def build(b: Builder) -> Value:
        rows = b.op("Sum", [x, b.constant([1], np.int32)], (x.shape or ())[:1])
        totals = b.like(spread, [rows, ids, count], (spread.output.shape or (None,))[:1])
        return b.op("Sum", [totals, b.constant([0], np.int32)], ())

    return build


def _fuse_scatter(run: Run, write: Node) -> None:
    handle, _, rows = write.inputs
    # Adagrad scatters into its accumulator and then reads all of it, and nothing gathers from it.
    # Keras 2's Adam also decays its slots as a whole.
    others = {node.op for node, _ in handle.uses if node is not write}
    is_read_whole = others - {*WRITES, lowering.UPDATES} == {"ReadVariableOp"}

    def build(b: Builder) -> Replacement:
        return Replacement(lowering.scatter(b, write.inputs, _SUBTRACTS[write.op], is_read_whole))

    if rows.dtype == tf.float32 and rows.rank:
        run.engine.replace("update", [write], build)


def fuse_scatters(run: Run) -> None:
    run.engine.sweep([zero_or_nan], run=run)
    for write in [node for node in run.graph.nodes.values() if node.op in _SUBTRACTS]:
        if may_fuse_write(run, write):
            _fuse_scatter(run, write)
