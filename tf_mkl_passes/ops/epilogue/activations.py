"""The activations that can be fused. A new one is a row here and a case in the kernels."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...graph import folding
from ...graph.families import ACTIVATIONS
from ...graph.ir import Node, Value
from ...rewriting.polynomials import (
    ARITHMETIC,
    FUNCTIONS,
    Formula,
    Poly,
    X,
    apply,
    clip,
    expand,
    odd,
    relu,
    scalar,
)
from ...targets.specs import Activation

_HARD_SIGMOID = clip(X + 3, 0, 6) * (1 / 6)
_FORMULAS = {
    "Relu": relu(X),
    "Relu6": clip(X, 0, 6),
    "Elu": apply("elu", X),
    "Tanh": odd("tanh", X),
    "Sigmoid": apply("sigmoid", X),
    "Swish": X * apply("sigmoid", X),
    "HardSigmoid": _HARD_SIGMOID,
    "HardSwish": X * _HARD_SIGMOID,
    "GeluErf": X * 0.5 * (odd("erf", X * math.sqrt(0.5)) + 1),
    "GeluTanh": X * 0.5 * (odd("tanh", (X + X * X * X * 0.044715) * math.sqrt(2 / math.pi)) + 1),
}
_BY_EXPANSION = {formula.key: name for name, formula in _FORMULAS.items()}
_EXPANSIONS = {**ARITHMETIC, **FUNCTIONS}
_INFINITIES = np.array([-math.inf, math.inf])
# What the kernels give for those. LeakyRelu's follow from its slope.
_LIMITS = {
    "Relu": (0, math.inf),
    "Relu6": (0, 6),
    "Elu": (-1, math.inf),
    "Tanh": (-1, 1),
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), (0, 1)),
    **dict.fromkeys(("Swish", "HardSwish", "GeluErf", "GeluTanh"), (math.nan, math.inf)),
}
_EVALUATORS: dict[str, Callable[..., Any]] = {
    **folding.EVALUATORS,
    "Pow": lambda node, x, y: x**y,
    "SquaredDifference": lambda node, x, y: (x - y) ** 2,
    "Relu": lambda node, x: np.maximum(x, 0),
    "Relu6": lambda node, x: np.clip(x, 0, 6),
    "LeakyRelu": lambda node, x: x * np.where(x > 0, 1, node.attr("alpha")),
    "Elu": lambda node, x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": lambda node, x: 1 / (1 + np.exp(-x)),
    "Tanh": lambda node, x: np.tanh(x),
    "Erf": lambda node, x: np.vectorize(math.erf)(x),
    "Erfc": lambda node, x: np.vectorize(math.erfc)(x),
}


def _coefficient(value: Value, x: Value) -> Poly | None:
    """Formulas are compared to six digits, which would lose an epsilon, or the one in 1 - 1e-7."""
    found = scalar(value, x)
    return None if found and 0 < abs(found.offset - round(found.offset)) < 1e-4 else found


def recognise(nodes: Sequence[Node], formula: Poly) -> Activation | None:
    last, slope = nodes[-1], formula.terms.get((("x",),), 0.0)
    if len(nodes) == 1 and last.op in ACTIVATIONS:
        return Activation(last.op, last.attr("alpha", 0.0))
    if formula.key in _BY_EXPANSION:
        found = Activation(_BY_EXPANSION[formula.key], composed=True)
    elif slope not in (0, 1) and formula.key == (X * slope + relu(X) * (1 - slope)).key:
        found = Activation("LeakyRelu", slope, composed=True)
    else:
        return None
    limits = _LIMITS.get(found.name, (-math.inf * slope, math.inf))
    return found if np.allclose(_at_infinities(nodes), limits, equal_nan=True) else None


def _at_infinities(nodes: Sequence[Node]) -> np.ndarray:
    """What the ops give for -Inf and Inf. Spellings of one formula differ there: x - x is NaN."""
    known: dict[Value, np.ndarray] = {}
    for node in nodes:
        operands = [
            known[v]
            if v in known
            else v.node.array.ravel().astype(float)
            if v.is_constant
            else _INFINITIES
            for v in node.inputs
        ]
        with np.errstate(all="ignore"):
            known[node.output] = _EVALUATORS[node.op](node, *operands)
    return known[nodes[-1].output]


def activations_of(x: Value) -> Iterator[tuple[list[Node], Activation]]:
    """Yields each activation that is applied to `x`, with the nodes that compute it."""
    for nodes, formula in expand(x, _EXPANSIONS, _coefficient):
        if activation := recognise(nodes, formula):
            yield nodes, activation


def is_factor_of_activation(factor: Value, x: Value) -> bool:
    """Whether it is a function of `x` that becomes an activation when multiplied by `x`."""
    found = expand(x, _EXPANSIONS, _coefficient)
    return any(nodes[-1].output is factor and (f * X).key in _BY_EXPANSION for nodes, f in found)


def through(ops: Collection[str], starts: Callable[[Node], Iterable[Value]]) -> Formula:
    """The pattern for a formula that may be an activation, and has one of these ops in it."""
    return Formula(ops, starts, _EXPANSIONS, _coefficient)
