"""Layer, RMS, group and instance norms, in any of the ways that libraries spell them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from ...graph import sizes, symbols
from ...graph.families import ADDS, BATCH_NORM_GRADIENTS
from ...graph.ir import Node, Value
from ...rewriting import patterns, polynomials
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import Match, Pattern, op
from ...rewriting.polynomials import Formula, Poly, Unknown, X
from ...rewriting.refusals import Decline, require
from ...targets.specs import Affine, Epilogue, Rename
from ...targets.target import Target
from ..epilogue.affine import AffineStep, affine_of, is_per_channel
from ..epilogue.matching import EpilogueMatch
from .lowering import GroupNorm, LayerNorm

_COUNT = Poly.atom("count")  # of the numbers in one mean


def _mean(p: Poly) -> Poly:
    """Linear, and the identity on what is the same for all the numbers in one mean."""
    total = Poly({})
    for monomial, coefficient in p.terms.items():
        varying = tuple(atom for atom in monomial if atom[0] in ("x", "weight"))
        constant = Poly({tuple(atom for atom in monomial if atom not in varying): coefficient})
        total += constant * Poly.atom("mean", varying) if varying else constant
    return total


_CENTRED = X - _mean(X)
_SPREADS = {_mean(_CENTRED * _CENTRED).key: True, _mean(X * X).key: False}  # whether it is centred


def _axes(node: Node) -> list[int]:
    """Returns the axes that the node reduces while it keeps their dimensions."""
    axes, rank = node.inputs[1].constant, node.inputs[0].rank
    if axes is None or not rank or not node.attr("keep_dims"):
        return []
    return sorted(axes.ravel() % rank) if ((-rank <= axes) & (axes < rank)).all() else []


def _at_least_zero(node: Node, p: Poly, q: Poly) -> Poly:
    if p.key not in _SPREADS or q.terms:
        raise Unknown
    return p


def _root(name: str, p: Poly) -> Poly:
    if (p - p.offset).key not in _SPREADS or p.offset < 0:
        raise Unknown
    return Poly.atom(name, p.offset, _SPREADS[(p - p.offset).key])


def _divide(node: Node, p: Poly, q: Poly) -> Poly:
    match q.key:
        case (((("deviation", *details),), 1.0),) if node.op != "DivNoNan":
            return p * Poly.atom("inverse deviation", *details)
        case (((("count",),), 1.0),) if all(m.count(("count",)) == 1 for m in p.terms):
            return Poly({tuple(a for a in m if a != ("count",)): c for m, c in p.terms.items()})
    raise Unknown


def _power(node: Node, p: Poly, q: Poly) -> Poly:
    names = {0.5: "deviation", -0.5: "inverse deviation"}
    return (
        _root(names[q.number], p)
        if q.number in names
        else polynomials.ARITHMETIC["Pow"](node, p, q)
    )


def _filling(value: Value) -> float | None:
    """The number that the value is full of."""
    if node := value.producer("Reshape", "Fill"):
        return _filling(node.inputs[node.op == "Fill"])
    if node := value.producer(*ADDS):
        a, b = map(_filling, node.inputs)
        return None if a is None or b is None else a + b
    return float(value.node.array) if value.is_constant and value.rank == 0 else None


@dataclasses.dataclass(frozen=True)
class _Kind:
    """Which axes of a tensor of this rank a norm's mean takes in."""

    channel_axes: int  # at the end, which the scale and the bias may vary along
    is_rows: bool = False

    def axes(self, x: Value) -> list[int]:
        rank = x.rank or 0
        if self.is_rows:
            return [rank - 1]
        kept = rank - self.channel_axes
        return [axis for axis in range(1, rank) if axis != kept] if kept > 1 else [-1]

    def reduce(self, node: Node, p: Poly, axes: Poly) -> Poly:
        # A reduction of what is already reduced would have another count.
        whole = node.op == "Mean" or any(atom[0] == "x" for m in p.terms for atom in m)
        if _axes(node) != self.axes(node.inputs[0]) or not whole:
            raise Unknown
        return _mean(p) * (_COUNT if node.op == "Sum" else 1)

    def leaf(self, value: Value, x: Value) -> Poly | None:
        if value.is_constant and value.node.array.dtype.kind == "i":
            return Poly({})  # a reduction's axes
        if number := polynomials.scalar(value, x):
            return number
        if sizes.same(value, x) and _filling(value) == 1:
            return Poly.of(1)  # Keras 2 weighs each number
        if (total := value.producer("Sum")) and _axes(total) == self.axes(x):
            return (
                _COUNT
                if sizes.same(total.inputs[0], x) and _filling(total.inputs[0]) == 1
                else None
            )
        return Poly.atom("weight", value) if self._is_weight(value, x) else None

    def _is_weight(self, value: Value, x: Value) -> bool:
        if self.channel_axes == 1:
            return is_per_channel(value, x)
        channels = (1,) * ((x.rank or 0) - 2) + sizes.of(x)[-2:]
        return value.node.is_weight and value.is_static and sizes.fits_in(value, channels)

    def starts(self, anchor: Node) -> list[Value]:
        """A mean may be of the square."""
        x = anchor.inputs[0]
        known = all((x.shape or (None,))[-self.channel_axes :])
        if not known or (anchor.op == "Mean" and _axes(anchor) != self.axes(x)):
            return []
        before = x.producer("Square", "Mul", "Pow")
        return [x, *(v for v in (before.inputs if before else ()) if v.shape == x.shape)]

    @functools.cached_property
    def pattern(self) -> Pattern:
        expansions: polynomials.Expansions = {
            **polynomials.ARITHMETIC,
            **dict.fromkeys(("Mean", "Sum"), self.reduce),
            **dict.fromkeys(("RealDiv", "DivNoNan"), _divide),
            "Reciprocal": lambda node, p: _divide(node, Poly.of(1), p),
            "BiasAdd": lambda node, p, q: p + q,
            "Maximum": _at_least_zero,
            "Rsqrt": lambda node, p: _root("inverse deviation", p),
            "Sqrt": lambda node, p: _root("deviation", p),
            "Pow": _power,
        }
        anchors = ["Mean"] if self.is_rows else ["Mean", "SquaredDifference"]
        formula = Formula(anchors, self.starts, expansions, self.leaf)
        return formula.then(_normalised).then(lambda found: [found.bind(kind=self)])


def _normalised(found: Match) -> Iterator[Match]:
    """(x - mean) / deviation * scale + bias, with or without a mean, a scale and a bias."""
    formula = found.bound["formula"]
    atoms = {atom for monomial in formula.terms for atom in monomial}
    roots = [atom for atom in atoms if atom[0] == "inverse deviation"]
    weights = [None, *sorted((atom for atom in atoms if atom[0] == "weight"), key=repr)]
    channels_first = any(node.attr("data_format", "NHWC") != "NHWC" for node in found.nodes)
    if len(roots) != 1 or len(weights) > 3 or channels_first:
        return
    _, epsilon, centred = roots[0]
    for scale, bias in itertools.product(weights, repeat=2):
        wanted = (
            (_CENTRED if centred else X)
            * Poly.atom(*roots[0])
            * (Poly.atom(*scale) if scale else 1)
        )
        if formula.key == (wanted + (Poly.atom(*bias) if bias else 0)).key:
            yield found.bind(
                epsilon=epsilon, centred=centred, scale=scale and scale[1], bias=bias and bias[1]
            )


def _require_finite(target: Target) -> None:
    text = "the ops of a norm may treat Inf differently"
    require(not target.config.exact_non_finite, text, "non-finite")


@rule("layer-norm", _Kind(1, is_rows=True).pattern)
def layer_norm(
    target: Target,
    node: Node,
    x: Value,
    epsilon: float,
    centred: bool,
    scale: Value | None,
    bias: Value | None,
) -> Result:
    _require_finite(target)
    steps = [AffineStep(op, [value]) for op, value in (("Mul", scale), ("AddV2", bias)) if value]
    epilogue = Epilogue(affine_of(steps, x))
    return target.lower(
        LayerNorm(node=node, x=x, epsilon=epsilon, centred=centred, epilogue=epilogue)
    )


def _activated(found: Match) -> Iterator[Match]:
    """An activation may come after the groups are put back together."""
    assert found.value is not None
    reader = found.value.only_reader
    backs = [found.take(reader).bind(back=reader)] if reader and reader.op == "Reshape" else []
    for each in [found, *backs]:
        assert each.value is not None
        for epilogue in EpilogueMatch(each.value).activated():
            yield each.bind(epilogue=epilogue).take(*epilogue.nodes)


@rule("group-norm", (_Kind(1).pattern | _Kind(2).pattern).then(_activated))
def group_norm(
    target: Target,
    found: Match,
    node: Node,
    x: Value,
    kind: _Kind,
    epilogue: EpilogueMatch,
    back: Node | None,
) -> Result:
    if not (target.has_blocked_kernel(node) and found.bound["centred"]):
        return None
    _require_finite(target)
    shape = sizes.of(x)[-kind.channel_axes :]

    def vector(b: Builder, weights: Value | None) -> Value | None:
        if weights is None:
            return None
        own = (weights.shape or ())[-len(shape) :]
        if own != shape:
            inputs = [b.reshape(weights, own), b.constant(shape, np.int32)]  # type: ignore[arg-type]
            weights = b.op("BroadcastTo", inputs, shape)  # type: ignore[arg-type]
        return b.reshape(weights, [symbols.product(shape)])  # type: ignore[list-item]

    affine = Affine(
        vectors=lambda b: (vector(b, found.bound["scale"]), vector(b, found.bound["bias"]))
    )
    whole = dataclasses.replace(epilogue.spec(), affine=affine)
    build = target.lower(
        GroupNorm(
            node=node, x=x, epsilon=found.bound["epsilon"], grouped=len(shape) == 2, epilogue=whole
        )
    )
    if back is None or isinstance(build, Decline):
        return build

    def reshaped(b: Builder) -> Value:
        result = build(b)
        result.shape = x.shape
        return b.like(back, [result, back.inputs[1]], back.output.shape)

    return reshaped


@rule("batch-norm-gradient", op(BATCH_NORM_GRADIENTS, patterns.X, ...).with_all_outputs())
def batch_norm_gradient(target: Target, node: Node, x: Value) -> Result:
    return target.lower(Rename(node=node, x=x))
