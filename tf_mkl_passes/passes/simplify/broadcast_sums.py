"""Works out which axes a gradient is summed over, although some sizes are not known.

Without static shapes, autodiff asks at run time which axes of each operand were broadcast. That
would hide every pattern, and `model.fit` leaves the batch unknown unless it divides the data.
"""

import itertools

import numpy as np

from ...graph import sizes, symbols
from ...graph.ir import Node, Value
from ...graph.symbols import Number
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op, tensor


def _vector(value: Value) -> list[Number] | None:
    known = sizes.contents(value)
    return known.tolist() if known is not None and known.ndim == 1 else None


def _widened_axes(own: list[Number], other: list[Number], gradient: Value) -> list[int] | None:
    """The axes on which an operand has size 1, if it cannot have been widened on any other.

    The gradient can be wider than both operands, if the op that would refuse that is never run.
    """
    pairs = [*itertools.zip_longest(own[::-1], other[::-1], fillvalue=1)][::-1]
    if not all(1 in (mine, theirs) or theirs in symbols.narrowings(mine) for mine, theirs in pairs):
        return None
    given = sizes.of(gradient)
    return [axis for axis, (mine, _) in enumerate(pairs) if mine == 1 != given[axis]]


_AXES = tensor("axes", lambda value: value.producer("BroadcastGradientArgs"))


_TOTAL = op("Sum", X, _AXES)


@rule("fold-broadcast-axes", op("Reshape", _TOTAL.kept(), tensor("shape")) | _TOTAL)
def fold_broadcast_axes(node: Node, x: Value, axes: Value, shape: Value | None) -> Result:
    """TensorFlow also sums over the gradient's own axes of size 1, which changes nothing."""
    own, other = map(_vector, axes.node.inputs[:: -1 if axes.index else 1])
    if own is None or other is None or (x.rank or 0) < max(len(own), len(other)):
        return None
    if (found := _widened_axes(own, other, x)) is None or not (shape or node.output.is_static):
        return None

    def build(b: Builder) -> Value:
        total = b.op("Sum", [x, b.constant(found, np.int32)], keep_dims=True) if found else x
        if shape:
            return b.like(node, [total, shape], node.output.shape)
        return b.reshape(total, node.output.shape)  # type: ignore[arg-type]

    return build
