"""Gives the concats and gathers that make a loop's next caches kernels that work in place."""

import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op, tensor
from ..family import Run
from ..forms import axis_of
from .lowering import APPEND_ROWS, REORDER_ROWS


@rule("append-rows", op("ConcatV2", X, tensor("rows"), tensor("axis"), T=tf.float32))
def append_rows(node: Node, x: Value, rows: Value, axis: Value) -> Result:
    fits = x.node.fed and x.rank and axis_of(axis, x.rank) == 0
    return (lambda b: b.op(APPEND_ROWS, [x, rows], node.output.shape)) if fits else None


@rule(
    "reorder-rows",
    op("GatherV2", X, tensor("ids"), tensor("axis"), Tparams=tf.float32, batch_dims=0),
)
def reorder_rows(node: Node, x: Value, ids: Value, axis: Value) -> Result:
    is_cache = (x.rank or 0) > 2 and not x.node.is_weight and axis_of(axis, x.rank) == 0
    if not is_cache or ids.rank != 1 or ids.dtype not in (tf.int32, tf.int64):
        return None
    return lambda b: b.op(REORDER_ROWS, [x, ids], node.output.shape, Tindices=ids.dtype)


def apply(run: Run) -> None:
    graph = run.graph
    if graph.is_rebuilt and graph.is_loop_body:
        carried = {value.node for value in graph.sink.inputs if not value.node.in_training}
        run.engine.sweep([append_rows, reorder_rows], only=carried)
