"""An optimizer's step: each write in one pass, and no sparse gradient spread out."""

import tensorflow as tf

from ...graph.ir import Node, Value
from ...kernels.loader import op_library
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement, Result, rule
from ...rewriting.patterns import X, op, tensor
from ...targets.gates import reason_to_stay_stock
from ..elementwise.lowering import FORMULA
from ..elementwise.steps import Step, decode
from ..family import Run
from ..forms import axis_of, number
from ..lookups import variables
from . import lowering

_WRITES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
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


def _is_inner(value: Value, write: Node, reader: Node) -> bool:
    """Whether nothing but the write needs its node."""
    node = value.node
    waiting = [each for each in node.control_readers if each is not write]
    is_alone = all(each is reader for each, _ in value.uses) and variables.only_end(waiting)
    return is_alone and not node.fed and node.device in ("", write.device)


def _is_own_read(value: Value, write: Node, formula: Node) -> bool:
    """Whether the value is a read of the written variable that only this update uses.

    No other write can then come between the two, since it would wait for the read too.
    """
    read = value.node
    return (
        read.op == "ReadVariableOp"
        and read.inputs == write.inputs[:1]
        and _is_inner(value, write, formula)
    )


def _parts(value: Value, write: Node, formula: Node) -> list[Value]:
    """The inputs of the segment sum that makes a sparse gradient dense, or else the value."""
    node = value.producer("UnsortedSegmentSum")
    is_inner = node and not node.control_readers and _is_inner(value, write, formula)
    return node.inputs if node and is_inner and value.rank == 2 else [value]


def _fuse_update(run: Run, write: Node) -> None:
    """Makes one kernel of a write and the formula that computes its change."""
    handle, change = write.inputs
    formula = change.node
    if formula.op != FORMULA or not formula.rule or run.graph.is_pinned(formula):
        return
    if (
        formula.attr("num_shapes")
        or formula.attr("same_shapes")
        or formula.attr("reduction") != "None"
        or not _is_inner(change, write, write)
    ):
        return
    own = [v for v in formula.inputs if _is_own_read(v, write, formula)]
    others = [v for v in formula.inputs if v not in own]
    if any(v.node.inputs[:1] == [handle] for v in others):
        return  # a read that stays would force a copy of the variable
    terms = {value: _parts(value, write, formula) for value in others}
    steps = decode(formula, [handle if value in own else value for value in formula.inputs])
    steps.append(Step(_WRITES[write.op], (handle, steps[-1])))
    sums = [value.node for value, parts in terms.items() if parts != [value]]
    nodes = [*sums, *(value.node for value in own), formula, write]
    run.engine.replace(
        "update", nodes, lambda b: Replacement(lowering.update(b, handle, terms, steps))
    )


def _fuse_scatter(run: Run, write: Node) -> None:
    handle, _, rows = write.inputs
    # Adagrad scatters into its accumulator and then reads all of it, and nothing gathers from it.
    others = {node.op for node, _ in handle.uses if node is not write}
    is_read_whole = others == {"ReadVariableOp"}

    def build(b: Builder) -> Replacement:
        return Replacement(lowering.scatter(b, write.inputs, _SUBTRACTS[write.op], is_read_whole))

    if rows.dtype == tf.float32 and rows.rank:
        run.engine.replace("update", [write], build)


def fuse_writes(run: Run) -> None:
    run.engine.sweep([zero_or_nan], run=run)
    for write in [node for node in run.graph.nodes.values() if node.op in (*_WRITES, *_SUBTRACTS)]:
        is_wanted = write.in_training and run.gates.allows(write) and op_library().reaches_variables
        if is_wanted and not reason_to_stay_stock(write):
            (_fuse_update if write.op in _WRITES else _fuse_scatter)(run, write)
