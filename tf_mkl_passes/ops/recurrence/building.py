"""Builds the kernel for a cell, whether that runs forward or backward."""

from collections.abc import Sequence

from ...base.config import AllowList
from ...graph import sizes, symbols
from ...graph.ir import Node
from ...graph.symbols import Number
from ...rewriting.builder import Builder
from ...rewriting.refusals import require
from ..family import Run
from . import lowering
from .cells import Cell, Term
from .counting import UNCOUNTED
from .lowering import Order, Recurrence

RULE = "recurrence"


def check(run: Run, cell: Cell, steps: Number) -> None:
    """Raises `Refused` unless the kernel can run the cell, whose outputs must have been read."""
    cell.next_states()
    require(cell.states and cell.weights, "no state is multiplied by weights")
    require(any(sequence.steps == steps for sequence in cell.sequences), UNCOUNTED)
    allowed = AllowList(run.target.config)
    is_allowed = "MatMul" in allowed and not any(op in allowed.removed for op in cell.ops)
    require(is_allowed, "an op in the loop's body is not on the allow-list", "not-allowed")


def kernel(
    b: Builder, cell: Cell, steps: Number, outputs: Sequence[tuple[Term, Order]], needs_steps: bool
) -> Node:
    """Its results are the last value of each state, and then these outputs."""
    # The kernel takes the number of steps from the first sequence.
    ranked = sorted(range(len(cell.sequences)), key=lambda i: cell.sequences[i].steps != steps)
    following = cell.next_states()
    spec = Recurrence(
        sequences=[cell.sequences[i].build(b) for i in ranked],
        orders=[cell.sequences[i].order for i in ranked],
        states=[cell.first(state, b) for state in cell.states],
        vectors=[vector(b) for vector in cell.vectors],
        weights=[matrix(b) for matrix in cell.weights],
        names=[
            *(("sequence", i) for i in ranked),
            *(("state", i) for i in range(len(cell.states))),
            *(("vector", i) for i in range(len(cell.vectors))),
        ],
        steps=cell.steps,
        next_states=[term.name for term in following],
        outputs=[(term.name, order) for term, order in outputs],
        needs_steps=needs_steps,
    )
    node = lowering.recurrence(b, spec)
    _describe(spec, node, steps, [*following, *(term for term, _ in outputs)])
    return node


def _describe(spec: Recurrence, node: Node, steps: Number, terms: Sequence[Term]) -> None:
    """Gives the results their sizes, which TensorFlow loses in a lowered loop."""
    batches = [
        sizes.of(x)[not order.batch_first]
        for x, order in zip(spec.sequences, spec.orders, strict=True)
    ]
    batches += [sizes.of(state)[0] for state in spec.states]
    orders = [*(None for _ in spec.states), *(order for _, order in spec.outputs)]
    for value, order, term in zip(node.outputs, orders, terms, strict=True):
        leading = [batches[0] if len({*batches}) == 1 and term.has_rows else symbols.fresh()]
        if order:
            leading.insert(order.batch_first, 1 if order.last_only else steps)
        sizes.assign(value, (*leading, term.width))
