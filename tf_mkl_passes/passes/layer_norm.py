"""Layer normalisation over the last axis, in any of the ways that libraries spell it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..graph.engine import Decline, Match, rule
from ..graph.ir import Node, Value
from ..targets.specs import LayerNorm, Tail
from ..targets.target import Target
from . import algebra
from .affine import Step, affine_of, is_per_channel
from .algebra import Poly, Unknown, X


def _mean(p: Poly) -> Poly:
    """Linear, and the identity on what is already constant along a row."""
    total = Poly({})
    for monomial, coefficient in p.terms.items():
        varying = tuple(atom for atom in monomial if atom[0] in ("x", "weight"))
        constant = Poly({tuple(atom for atom in monomial if atom not in varying): coefficient})
        total += constant * Poly.atom("mean", varying) if varying else constant
    return total


_CENTRED = X - _mean(X)
_VARIANCE = _mean(_CENTRED * _CENTRED)


def _reduces_rows(node: Node) -> bool:
    axes, rank = node.inputs[1].constant, node.inputs[0].rank
    keeps = node.op == "Mean" and node.attr("keep_dims") and axes is not None and rank
    return bool(keeps) and axes.ravel().tolist() in ([-1], [rank - 1])  # type: ignore[union-attr,operator]


def _row_mean(node: Node, p: Poly, axes: Poly) -> Poly:
    if not _reduces_rows(node):
        raise Unknown
    return _mean(p)


def _at_least_zero(node: Node, p: Poly, q: Poly) -> Poly:
    if p.key != _VARIANCE.key or q.terms:
        raise Unknown
    return p


def _root(name: str, p: Poly) -> Poly:
    if (p - p.offset).key != _VARIANCE.key or p.offset < 0:
        raise Unknown
    return Poly.atom(name, p.offset)


def _divide(node: Node, p: Poly, q: Poly) -> Poly:
    match q.key:
        case (((("deviation", epsilon),), 1.0),):
            return p * Poly.atom("inverse deviation", epsilon)
    raise Unknown


_EXPANSIONS: algebra.Expansions = {
    **algebra.ARITHMETIC,
    "BiasAdd": lambda node, p, q: p + q,
    "Mean": _row_mean,
    "Maximum": _at_least_zero,
    "Rsqrt": lambda node, p: _root("inverse deviation", p),
    "Sqrt": lambda node, p: _root("deviation", p),
    "RealDiv": _divide,
}


@rule("layer-norm", ["Mean"])
def layer_norm(mean: Node, target: Target) -> Iterator[Match]:
    x = mean.inputs[0]
    if not _reduces_rows(mean) or not x.channels:
        return
    weights: dict[str, Value] = {}

    def leaf(value: Value, x: Value) -> Poly | None:
        if value.is_constant and value.node.array.dtype.kind == "i":
            return Poly({})  # a Mean's axes
        if number := algebra.scalar(value, x):
            return number
        if is_per_channel(value, x):
            weights[value.name] = value
            return Poly.atom("weight", value.name)
        return None

    for nodes, formula in reversed(list(algebra.expand(x, _EXPANSIONS, leaf))):
        atoms = {atom for monomial in formula.terms for atom in monomial}
        roots = [atom for atom in atoms if atom[0] == "inverse deviation"]
        names = [None, *sorted(atom[1] for atom in atoms if atom[0] == "weight")]
        channels_first = any(node.attr("data_format", "NHWC") != "NHWC" for node in nodes)
        if len(roots) != 1 or len(names) > 3 or mean not in nodes or channels_first:
            continue
        for scale, bias in itertools.product(names, repeat=2):
            wanted = _CENTRED * Poly.atom(*roots[0]) * (Poly.atom("weight", scale) if scale else 1)
            if formula.key != (wanted + (Poly.atom("weight", bias) if bias else 0)).key:
                continue
            steps = [Step(op, [weights[n]]) for op, n in (("Mul", scale), ("AddV2", bias)) if n]
            affine = affine_of(steps, x)
            if target.config.exact_non_finite:
                affine = Decline("non-finite", "the ops of a layer norm may treat Inf differently")
            if isinstance(affine, Decline):
                yield Match(nodes, affine)
            else:
                spec = LayerNorm(node=mean, x=x, epsilon=roots[0][1], tail=Tail(affine))
                yield Match(nodes, target.lower(spec))
