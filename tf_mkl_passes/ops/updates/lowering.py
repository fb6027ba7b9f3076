"""The op library's kernels for an optimizer's step."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from ...graph import ops
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...targets import blocked
from ...targets.table import RETIRED_OPS, kernel
from ..elementwise.steps import Step, encode

UPDATES = kernel(
    "_MklUpdates", "[An optimizer's step](training.md#optimizers) on a variable and its slots"
)
kernel("_MklUpdate", f"An earlier form of `{UPDATES}`", RETIRED_OPS)
SCATTER = kernel("_MklScatter", "Adds a sparse gradient to its rows of a table, or subtracts it")
ZERO_OR_NAN = kernel("_MklHasZeroOrNan", "Finds the rows of a table that hold a zero or a NaN")


def has_zero_or_nan(b: Builder, x: Value) -> Value:
    return b.op(ZERO_OR_NAN, [x])


def scatter(b: Builder, inputs: Sequence[Value], subtracts: bool, is_read_whole: bool) -> Node:
    """The inputs are a handle, ids and rows."""
    attrs = ops.encode(SCATTER, T=tf.float32, Tids=inputs[1].dtype, subtracts=subtracts)
    attrs |= ops.encode(SCATTER, is_read_whole=True) if is_read_whole else {}
    return blocked.after_checking(b, b.node(SCATTER, inputs, attrs))


def updates(
    b: Builder,
    handles: Sequence[Value],
    terms: Mapping[Value, Sequence[Value]],
    steps: Sequence[Step],
    targets: Mapping[Step, Value],
) -> Node:
    """Runs the steps, and writes each result that has a target over that variable.

    The steps name a variable by its handle, and their other inputs by the keys of `terms`. Each
    of those is given as itself, or as the three inputs of the segment sum that computes it.
    """
    ids = [value for term in terms.values() for value in term[1:]]
    attrs = ops.encode(
        UPDATES,
        T=tf.float32,
        num_variables=len(handles),
        N=len(terms),
        Tids=[each.dtype for each in ids],
        scattered=[len(term) > 1 for term in terms.values()],
        targets=[handles.index(targets[step]) if step in targets else -1 for step in steps],
        **encode([*handles, *terms], steps),
    )
    node = b.node(UPDATES, [*handles, *(term[0] for term in terms.values()), *ids], attrs)
    reads = (step.operands for step in steps if step not in targets)
    reads_first = any(handle in operands for operands in reads for handle in handles)
    return blocked.after_checking(b, node, "ReadVariableOp" if reads_first else "VariableShape")
