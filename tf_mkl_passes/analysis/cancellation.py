"""Finds logarithms, roots and divisions that magnify the last digit of a saturated curve.

In `log(1 - sigmoid(z) + 1e-8)`, the difference has only a few significant bits once `z` is large.
Any other rounding of the curve, or of `z`, then moves the result by far more than the tolerance.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..graph.families import ADDS, RESHAPES
from ..graph.ir import Node, Value

# The range of each curve that flattens out, or that a constant is commonly subtracted from.
_CURVES = {
    **dict.fromkeys(("Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf"), (-1.0, 1.0)),
    "Erfc": (0.0, 2.0),
    "Elu": (-1.0, math.inf),
    "Exp": (0.0, math.inf),
}
_MOVES = (
    *RESHAPES,
    *"Identity IdentityN StopGradient Cast Transpose StridedSlice Slice GatherV2 GatherNd".split(),
    *"Unpack Tile BroadcastTo Max Min".split(),
)
# Where each op that is steep at a point other than zero has that point.
_POLES = {
    "Log1p": (-1.0,),
    **dict.fromkeys("Atanh Acos Asin Erfinv".split(), (-1.0, 1.0)),
    "Ndtri": (1.0,),
}
# This far from the steep point, a curve's rounding error stays within the tolerance.
_SAFE_DISTANCE = 1e-2
_LEAST_TERM = 1e-3  # a smaller constant is an epsilon


class Span(NamedTuple):
    """The values that a result can take, and the curves that it comes from."""

    low: float
    high: float
    curves: frozenset[Node] = frozenset()
    cancels: bool = False  # near zero, it is the small difference of larger terms

    def is_near(self, point: float) -> bool:
        return self.low < point + _SAFE_DISTANCE and self.high > point - _SAFE_DISTANCE


class Cancellations:
    """Finds curves whose last bit decides a later result. It must see producers before readers."""

    def __init__(self, constant: Callable[[Value], np.ndarray | None]) -> None:
        self._constant = constant
        self._spans: dict[Node, Span] = {}

    def visit(self, node: Node) -> None:
        if node.op in _CURVES and not node.is_weight:
            self._spans[node] = Span(*_CURVES[node.op], frozenset([node]))
            return
        follows = not node.fed and any(value.node in self._spans for value in node.inputs)
        if follows and (span := self._after(node)):
            self._spans[node] = span

    def magnified(self, steep: Node, operand: Value) -> frozenset[Node]:
        """The curves whose last digit the op magnifies."""
        span = self._spans.get(operand.node)
        if span is None:
            return frozenset()
        is_lost = any(map(span.is_near, _POLES.get(steep.op, ())))
        is_lost |= steep.op not in _POLES and span.cancels and span.is_near(0)
        return span.curves if is_lost else frozenset()

    def _span(self, value: Value) -> Span | None:
        if value.node in self._spans:
            return self._spans[value.node]
        if (array := self._constant(value)) is not None and array.size:
            return Span(float(array.min()), float(array.max()))
        return Span(-math.inf, math.inf) if value.node.is_weight else None

    def _after(self, node: Node) -> Span | None:
        if node.op in _MOVES:
            return self._spans.get(node.inputs[0].node)
        operands = node.inputs[1:] if node.op in ("Select", "SelectV2") else node.inputs
        spans = [self._span(value) for value in operands]
        known = [span or Span(-math.inf, math.inf) for span in spans]
        curves = frozenset().union(*(span.curves for span in known))
        # A divisor that cancels is judged at its division, and makes the quotient large, not small.
        cancels = any(span.cancels for span in known[: 1 if node.op == "RealDiv" else None])
        if node.op in (*ADDS, "Sub", "BiasAdd"):
            if None in spans:
                return None
            a, b = known[0], _negated(known[1]) if node.op == "Sub" else known[1]
            opposed = min(a.high, -b.low) >= _LEAST_TERM or min(-a.low, b.high) >= _LEAST_TERM
            return Span(a.low + b.low, a.high + b.high, curves, cancels or opposed)
        if node.op == "Mul" and node.inputs[0] is node.inputs[1]:
            return Span(*_BOUNDS["Square"](known[0]), curves, cancels)
        return Span(*_BOUNDS[node.op](*known), curves, cancels) if node.op in _BOUNDS else None


def _negated(a: Span) -> Span:
    return Span(-a.high, -a.low)


def _product(a: Span, b: Span) -> tuple[float, float]:
    corners = [x * y if x and y else 0.0 for x in a[:2] for y in b[:2]]
    return min(corners), max(corners)


def _magnitude(a: Span) -> Span:
    return Span(max(a.low, -a.high, 0), max(-a.low, a.high))


def _quotient(a: Span, b: Span) -> tuple[float, float]:
    has_sign = b.low > 0 or b.high < 0
    return _product(a, Span(1 / b.high, 1 / b.low) if has_sign else Span(-math.inf, math.inf))


def _power(a: Span, b: Span) -> tuple[float, float]:
    return _BOUNDS["Square"](a) if b[:2] == (2, 2) else (-math.inf, math.inf)


_BOUNDS: dict[str, Callable[..., tuple[float, float]]] = {
    "Mul": _product,
    "RealDiv": _quotient,
    "Pow": _power,
    "Square": lambda a: _product(_magnitude(a), _magnitude(a)),
    "Abs": lambda a: _magnitude(a)[:2],
    "Neg": lambda a: _negated(a)[:2],
    "Relu": lambda a: (max(a.low, 0), max(a.high, 0)),
    "Maximum": lambda a, b: (max(a.low, b.low), max(a.high, b.high)),
    "Minimum": lambda a, b: (min(a.low, b.low), min(a.high, b.high)),
    "ClipByValue": lambda a, low, high: (max(a.low, low.low), min(a.high, high.high)),
    **dict.fromkeys(("Select", "SelectV2"), lambda a, b: (min(a.low, b.low), max(a.high, b.high))),
}
