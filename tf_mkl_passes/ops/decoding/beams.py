"""Reorders beams by one gather of whole rows.

Keras's `take_along_axis` gives every number of a cache an index of its own, between two transposes.
"""

import numpy as np
import tensorflow as tf

from ...graph import ops, sizes, symbols
from ...graph.families import ADDS
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, Pattern, X, constant, op, optional, tensor
from ..forms import equal_to, number


def _as_matrix(x: Pattern, name: str) -> Pattern:
    swapped = op("Transpose", x, constant(f"{name} order")).kept()
    return op("Reshape", swapped, ANY).kept().named(f"{name} matrix")


_IDS = op("BroadcastTo", tensor("ids"), ANY).kept().named("spread")
_FROM_THE_END = op(ADDS, _IDS, tensor("count")).kept()
_WRAPPED = op("SelectV2", op("Less", _IDS, equal_to(0)).kept(), _FROM_THE_END, _IDS).kept()
_BY_BEAM = op("Reshape", X, ANY).kept().named("split")
_TABLE = _as_matrix(optional(_BY_BEAM, lambda x: op("BroadcastTo", x, ANY).kept()), "table")
_TAKEN = op("GatherV2", _TABLE, _as_matrix(_WRAPPED, "ids"), equal_to(1), batch_dims=1).named(
    "node"
)
_BACK = op("Transpose", op("Reshape", _TAKEN, ANY).named("unflattened"), constant("order"))


@rule("gather-rows", op("Reshape", _BACK, ANY), checks_reshapes=True)
def gather_of_rows(
    found: Match, x: Value, split: Node, ids: Value, count: Value, order: np.ndarray
) -> Result:
    """The same gather on the rows' numbers tells which rows to take, and checks the ids."""
    bound, by_beam = found.bound, sizes.of(split.output)
    assert found.value
    rank, rest = len(by_beam), by_beam[2:]
    swapped = [0, rank - 1, *range(2, rank - 1), 1]
    orders = (order, bound["table order"], bound["ids order"])
    if rank < 3 or any(each.tolist() != swapped for each in orders):
        return None
    batch, beams = by_beam[:2]

    def usual(value: Value) -> tuple[symbols.Number, ...]:
        return tuple(map(symbols.usual, sizes.of(value)))

    fits = (
        isinstance(beams, int)
        and number(count) == beams
        and sizes.of(x)[1:] == rest == sizes.of(found.value)[1:]
        and sizes.of(ids)[1:] == (beams, *[1] * len(rest))
        and usual(bound["spread"].output)[1:] == by_beam[1:]
        and usual(bound["unflattened"].output)[1:] == tuple(by_beam[i] for i in swapped[1:])
        and {bound[f"{name} matrix"].output.channels for name in ("table", "ids")} == {beams}
        and sizes.of(ids)[0] == batch
    )

    def build(b: Builder) -> Value:
        zero, one = (b.constant(n, np.int32) for n in (0, 1))
        rows = b.gather(b.op("Shape", [x], (x.rank,)), zero, shape=())
        numbers = b.raw(
            "Range", [zero, rows, one], ops.encode("Range", Tidx=tf.int32), (x.shape or ())[:1]
        )
        wanted = b.reshape(ids, [-1, beams])  # type: ignore[list-item]
        is_negative = b.op("Less", [wanted, b.constant(0, ids.dtype.as_numpy_dtype)], wanted.shape)  # type: ignore[union-attr]
        choices = [is_negative, b.op("AddV2", [wanted, count], wanted.shape), wanted]
        wrapped = b.op("SelectV2", choices, wanted.shape, T=ids.dtype)
        table = b.reshape(numbers, [-1, beams])  # type: ignore[list-item]
        taken = b.like(
            bound["node"], [table, wrapped, one], wanted.shape, Tparams=tf.int32, Taxis=tf.int32
        )
        flat = b.reshape(taken, [-1])
        sizes.assign(flat, sizes.of(x)[:1])
        return b.gather(x, flat, shape=x.shape)

    return build if fits else None
