"""Recognises a formula however its ops are arranged.

The element-wise ops after a value `x` are expanded into polynomials. Their variables, or atoms,
are `x` and functions of such polynomials. Two arrangements of one formula expand alike.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from ..graph import sizes
from ..graph.ir import Node, Value
from .patterns import ANCHOR, Match, Pattern

Atom = tuple[Any, ...]  # a name, then any arguments
Monomial = tuple[Atom, ...]
_MOST_NODES = 32
_MOST_TERMS = 24


class Unknown(Exception):
    """The op cannot be expanded."""


def rounded(number: float) -> float:
    """Loses the difference between float32 and float64 constants."""
    return float(f"{number:.6g}") + 0.0


class Poly:
    def __init__(self, terms: Mapping[Monomial, float]) -> None:
        self.terms = {monomial: c for monomial, c in terms.items() if c}
        if len(self.terms) > _MOST_TERMS:
            raise Unknown

    @classmethod
    def of(cls, value: Poly | float) -> Poly:
        return value if isinstance(value, Poly) else cls({(): value})

    @classmethod
    def atom(cls, *atom: Any) -> Poly:
        return cls({(atom,): 1.0})

    @property
    def key(self) -> tuple[tuple[Monomial, float], ...]:
        return tuple(sorted(((m, rounded(c)) for m, c in self.terms.items()), key=repr))

    @property
    def offset(self) -> float:
        return self.terms.get((), 0.0)

    @property
    def number(self) -> float:
        if not self.is_number:
            raise Unknown
        return self.offset

    @property
    def is_number(self) -> bool:
        return not self.terms.keys() - {()}

    def __add__(self, other: Poly | float) -> Poly:
        terms = dict(self.terms)
        for monomial, c in Poly.of(other).terms.items():
            total = terms.get(monomial, 0.0) + c
            terms[monomial] = total if abs(total) > 2e-7 * abs(c) else 0.0
        return Poly(terms)

    def __mul__(self, other: Poly | float) -> Poly:
        product = Poly({})
        for (m, c), (n, d) in itertools.product(self.terms.items(), Poly.of(other).terms.items()):
            product += Poly({tuple(sorted(m + n, key=repr)): c * d})
        return product

    def __sub__(self, other: Poly | float) -> Poly:
        return self + Poly.of(other) * -1.0


X = Poly.atom("x")


def apply(function: str, argument: Poly) -> Poly:
    return Poly.atom(function, argument.key)


def odd(function: str, argument: Poly) -> Poly:
    """A function with f(-x) = -f(x)."""
    sign = math.copysign(1.0, argument.key[0][1]) if argument.terms else 1.0
    return apply(function, argument * sign) * sign


def clip(argument: Poly, low: float, high: float) -> Poly:
    """Normalised, so that clip(x / 6 + 0.5, 0, 1) and clip(x + 3, 0, 6) / 6 come out alike."""
    offset, rest = argument.offset, argument - argument.offset
    if len(rest.terms) != 1 or len(monomial := next(iter(rest.terms))) != 1:
        raise Unknown
    slope, (atom,) = rest.terms[monomial], monomial
    low, high = sorted(rounded((bound - offset) / slope) for bound in (low, high))
    if atom[0] == "clip":
        atom, low, high = atom[1], max(low, atom[2]), min(high, atom[3])
    if low >= high:
        raise Unknown
    if (low, high) == (-math.inf, 0):
        return (Poly.atom(*atom) - Poly.atom("clip", atom, 0.0, math.inf)) * slope + offset
    return Poly.atom("clip", atom, low, high) * slope + offset


def relu(argument: Poly) -> Poly:
    return clip(argument, 0, math.inf)


def _maximum(p: Poly, q: Poly) -> Poly:
    p, q = (q, p) if p.is_number else (p, q)
    return clip(p, q.number, math.inf) if q.is_number else q + relu(p - q)


def _power(p: Poly, q: Poly) -> Poly:
    if q.number not in (2, 3):
        raise Unknown
    return p * p * (p if q.number == 3 else 1.0)


def _divide(p: Poly, q: Poly) -> Poly:
    if q.number == 0:
        raise Unknown
    return p * (1 / q.number)


def _sum(node: Node, *terms: Poly) -> Poly:
    """An AddN refuses terms of different shapes."""
    if not all(sizes.same(value, node.output) for value in node.inputs):
        raise Unknown
    return sum(terms[1:], terms[0])


def _plain(function: Callable[..., Poly]) -> Callable[..., Poly]:
    return lambda node, *arguments: function(*arguments)


Expansions = Mapping[str, Callable[..., Poly]]
ARITHMETIC: Expansions = {
    "Add": _plain(Poly.__add__),
    "AddV2": _plain(Poly.__add__),
    "AddN": _sum,
    "Sub": _plain(Poly.__sub__),
    "Mul": _plain(Poly.__mul__),
    "RealDiv": _plain(_divide),
    "Pow": _plain(_power),
    "Neg": lambda node, p: p * -1.0,
    "Square": lambda node, p: p * p,
    "SquaredDifference": lambda node, p, q: (p - q) * (p - q),
}
FUNCTIONS: Expansions = {
    "Relu": _plain(relu),
    "Relu6": lambda node, p: clip(p, 0, 6),
    "LeakyRelu": lambda node, p: p * node.attr("alpha") + relu(p) * (1 - node.attr("alpha")),
    "Maximum": _plain(_maximum),
    "Minimum": lambda node, p, q: _maximum(p * -1.0, q * -1.0) * -1.0,
    "Elu": lambda node, p: apply("elu", p),
    "Sigmoid": lambda node, p: apply("sigmoid", p),
    "Tanh": lambda node, p: odd("tanh", p),
    "Erf": lambda node, p: odd("erf", p),
    "Erfc": lambda node, p: odd("erf", p) * -1.0 + 1.0,
}


def scalar(value: Value, x: Value) -> Poly | None:
    """A constant of one element that does not add axes to `x`.

    Large ones are left out: adding and subtracting one is a way to round, not a no-op.
    """
    if not value.is_constant or any(size != 1 for size in value.shape or ()):
        return None
    if (value.rank or 0) > (x.rank or 0) or value.node.array.dtype.kind not in "fV":
        return None
    number = float(value.node.array.item())
    return Poly.of(number) if abs(number) <= 1000 else None


def expand(
    x: Value, expansions: Expansions, leaf: Callable[[Value, Value], Poly | None] = scalar
) -> Iterator[tuple[list[Node], Poly]]:
    """Yields each formula that starts at `x`, as its nodes in order and its expansion."""
    known: dict[Value, Poly] = {x: X}
    needs: dict[Value, dict[Node, None]] = {x: {}}
    queue = [x]
    for value in queue:
        for node, _ in list(itertools.islice(value.uses, _MOST_NODES)):
            if node.op not in expansions or node.output in known or len(known) > _MOST_NODES:
                continue
            arguments = [known[v] if v in known else leaf(v, x) for v in node.inputs]
            if any(argument is None for argument in arguments):
                continue
            try:
                known[node.output] = expansions[node.op](node, *arguments)
            except Unknown:
                continue
            needs[node.output] = {n: None for v in node.inputs for n in needs.get(v, ())}
            needs[node.output][node] = None
            queue.append(node.output)
            yield list(needs[node.output]), known[node.output]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula(Pattern):
    """A pattern for any formula that has the anchor in it, and starts at one of the anchor's
    `starts`. It binds that value as `x`, and the expansion as `formula`."""

    anchor_ops: Collection[str]
    starts: Callable[[Node], Iterable[Value]]
    expansions: Expansions
    leaf: Callable[[Value, Value], Poly | None] = scalar

    @property
    def last_ops(self) -> Collection[str]:
        return self.anchor_ops

    def find(self, node: Node) -> Iterator[Match]:
        for x in dict.fromkeys(self.starts(node)) if node.op in self.anchor_ops else ():
            for nodes, formula in expand(x, self.expansions, self.leaf):
                if node in nodes:
                    yield Match({ANCHOR: node, "x": x, "formula": formula}).take(*nodes)
