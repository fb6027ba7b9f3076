"""The op library's kernels for an optimizer's step."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from ...graph import ops
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...targets import blocked
from ...targets.table import kernel
from ..elementwise.steps import Step, encode

UPDATE = kernel(
    "_MklUpdate", "[An optimizer's write](recommenders.md#training) to a variable, in place"
)
SCATTER = kernel("_MklScatter", "Adds a sparse gradient to its rows of a table, or subtracts it")
ZERO_OR_NAN = kernel("_MklHasZeroOrNan", "Finds the rows of a table that hold a zero or a NaN")


def has_zero_or_nan(b: Builder, x: Value) -> Value:
    return b.op(ZERO_OR_NAN, [x])


def scatter(b: Builder, inputs: Sequence[Value], subtracts: bool, is_read_whole: bool) -> Node:
    """The inputs are a handle, ids and rows."""
    attrs = ops.encode(SCATTER, T=tf.float32, Tids=inputs[1].dtype, subtracts=subtracts)
    attrs |= ops.encode(SCATTER, is_read_whole=True) if is_read_whole else {}
    return blocked.after_checking(b, b.node(SCATTER, inputs, attrs))


def update(
    b: Builder, handle: Value, terms: Mapping[Value, Sequence[Value]], steps: Sequence[Step]
) -> Node:
    """Writes the last step's result to the variable.

    The steps name the variable by its handle, and their other inputs by the keys of `terms`. Each
    of those is given as itself, or as the three inputs of the segment sum that computes it.
    """
    ids = [value for term in terms.values() for value in term[1:]]
    attrs = ops.encode(
        UPDATE,
        T=tf.float32,
        N=len(terms),
        Tids=[each.dtype for each in ids],
        scattered=[len(term) > 1 for term in terms.values()],
        **encode([handle, *terms], steps),
    )
    node = b.node(UPDATE, [handle, *(term[0] for term in terms.values()), *ids], attrs)
    reads_first = any(handle in step.operands for step in steps[:-1])
    return blocked.after_checking(b, node, "ReadVariableOp" if reads_first else "VariableShape")
