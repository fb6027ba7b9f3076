"""Scaled dot-product attention: two products around a softmax, with their transposes and masks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...graph import sizes, symbols
from ...graph.families import ADDS, BATCH_MATMULS
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, Op, Pattern, X, leaf, op, optional, repeated, tensor
from ...rewriting.refusals import Decline, require
from ...targets.target import Target
from ..dense import groups
from ..family import Run
from ..repeats import repeat
from . import masks
from .lowering import ATTENTION, Attention

_PRODUCTS = ("Einsum", *BATCH_MATMULS)
_FEATURES_NOT_LAST = "attention is not fused, since a head's features are not the last axis"
_NO_HEAD = "#"  # the label of the axis that tensors of rank 3 lack


def _number(value: Value) -> float | None:
    fits = value.is_constant and (value.rank or 0) <= 4 and value.node.array.size == 1
    return float(value.node.array.item()) if fits else None


def _order(value: Value) -> list[int] | None:
    order = value.node.array.ravel().tolist() if value.is_constant else []
    return (
        [*range(4 - len(order)), *(i + 4 - len(order) for i in order)]
        if sorted(order) in ([0, 1, 2], [0, 1, 2, 3])
        else None
    )


def _labels(node: Node) -> list[str] | None:
    """A letter for each axis of the operands and the result, if all have rank 4 or all rank 3."""
    rank = node.inputs[0].rank
    if rank not in (3, 4) or any(value.rank != rank for value in node.inputs):
        return None
    if node.op == "Einsum":
        labels = node.attr("equation").replace("->", ",").split(",")
    else:
        left = "abji" if node.attr("adj_x") else "abij"
        labels = [each[-rank:] for each in (left, "abkj" if node.attr("adj_y") else "abjk", "abik")]
    fits = len(labels) == 3 and all(len(each) == len({*each}) == rank for each in labels)
    return [each.rjust(4, _NO_HEAD) for each in labels] if fits else None


def _transposed(name: str) -> Callable[[Pattern], Pattern]:
    return lambda x: op("Transpose", x, leaf(name, _order))


_FACTOR = leaf("factors", lambda v: _number(v) or None, gathers=True)
_DIVISOR = leaf("factors", lambda v: 1 / n if (n := _number(v)) else None, gathers=True)
_ZERO, _V = tensor("", lambda value: _number(value) == 0), tensor("v")
_NUMBER = tensor("", lambda value: _number(value) is not None)


def _weights(scores: Pattern, is_mask: Callable[[Value], bool], may_cap: bool = False) -> Pattern:
    mask, kept = tensor("", is_mask), tensor("kept", is_mask)

    def masked(s: Pattern) -> Pattern:
        chosen = op("SelectV2", mask, s, _NUMBER) | op("SelectV2", mask, _NUMBER, s)
        return op((*ADDS, "AddN", "Sub", "Mul"), s, mask) | chosen

    scaled = repeated(scores, lambda s: s * _FACTOR | s / _DIVISOR)
    capped = optional(scaled, lambda s: op("Tanh", s) * leaf("cap", _number)) if may_cap else scaled
    weights = op("Softmax", repeated(capped.named("unmasked"), masked)).named("node")
    return optional(weights, lambda w: w * kept | op("SelectV2", kept, w, _ZERO))


def _masks(found: Match) -> tuple[list[masks.Mask], float] | None:
    """Returns the masks, or None if another match has the first of them among its factors."""
    bound, nodes = found.bound, found.nodes
    steps = nodes[nodes.index(bound["unmasked"]) : nodes.index(bound["node"])]
    if steps[1:] and steps[1].op == "Mul" and any(map(_number, steps[1].inputs)):
        return None
    before, fill = masks.of_steps(steps)
    if "kept" not in bound:
        return before, fill
    is_product = nodes[nodes.index(bound["node"]) + 1].op == "Mul"
    return [*before, masks.given("Times" if is_product else "Mul", bound["kept"])], fill


_WEIGHTS = _weights(
    optional(op(_PRODUCTS, ...).named("first"), _transposed("reorder")),
    lambda value: value.rank is not None and value.rank <= 4,
)
_MIXED = (op(_PRODUCTS, _WEIGHTS, _V) | op(_PRODUCTS, _V, _WEIGHTS)).named("second")

_MOVED = op("Transpose", X, leaf("order", _order)).kept()
_SCALED = (X * _FACTOR).kept() | (X / _DIVISOR).kept()
_SHARED = repeat(X, "repeat", kept=True)


class _Operand(NamedTuple):
    value: Value
    labels: str
    scale: float = 1.0
    repeats: int = 1


def _source(operand: _Operand, steps: Pattern, head: str = "") -> _Operand:
    """The operand before these steps. Of its axes, only `head` may be repeated."""
    value, labels, scale, repeats = operand
    while (step := next(steps.match(value, Match()), None)) and step.bound["x"].rank == value.rank:
        order, (axis, count) = step.bound.get("order", range(4)), step.bound.get("repeat", (0, 1))
        if count > 1 and labels[axis - (value.rank or 0)] != head:
            break
        value, labels = step.bound["x"], "".join(labels[order.index(i)] for i in range(4))
        scale, repeats = scale * math.prod(step.bound.get("factors", ())), repeats * count
    return _Operand(value, labels, scale, repeats)


def _axes(labels: str, wanted: str) -> list[int]:
    """Returns the batch, head and row axes. The kernel needs the features to be the last axis."""
    fits = len({*wanted}) == 4 and sorted(labels) == sorted(wanted) and labels[3] == wanted[3]
    require(fits, _FEATURES_NOT_LAST)
    return [labels.index(label) for label in wanted[:3]]


def _permuted(labels: str, order: Sequence[int] | None) -> str:
    return "".join(labels[i] for i in order or range(4))


@rule("attention", optional(_MIXED, _transposed("order")))
def attention(target: Target, found: Match, node: Node, first: Node, second: Node) -> Result:
    bound, first_labels, second_labels = found.bound, _labels(first), _labels(second)
    if not first_labels or not second_labels or first.output.rank != second.output.rank:
        return None
    # The scores' own axes name the roles: batch, head, query row and key row.
    scores = _permuted(first_labels[2], bound.get("reorder"))
    sides = (0, 1) if scores[2] in first_labels[0] else (1, 0)
    q, k = (_Operand(first.inputs[side], first_labels[side]) for side in sides)
    q, k = _source(q, _MOVED | _SCALED), _source(k, _MOVED | _SCALED | _SHARED, scores[1])
    side = second.inputs.index(bound["v"])
    roles = second_labels[1 - side]
    v = _source(_Operand(bound["v"], second_labels[side]), _MOVED | _SHARED, roles[1])
    depth, width = q.labels[3], v.labels[3]
    require(depth not in scores and width not in roles, _FEATURES_NOT_LAST)
    if not (masking := _masks(found)):
        return None
    spec = Attention(
        node=node,
        x=q.value,
        key=k.value,
        value=v.value,
        masks=masking[0],
        scale=math.prod(bound.get("factors", ())) * q.scale * k.scale,
        fill=masking[1],
        axes=[
            _axes(q.labels, scores[:3] + depth),
            _axes(k.labels, scores[:2] + scores[3] + depth),
            _axes(v.labels, roles[:2] + roles[3] + width),
            _axes(_permuted(second_labels[2], bound.get("order")), roles[:3] + width),
        ],
        repeats=[k.repeats, v.repeats],
        broadcasts=[product.op == "BatchMatMulV2" for product in (first, second)],
    )
    build = target.lower(spec)
    if isinstance(build, Decline) or second.output.rank == 4:
        return build
    return lambda b: b.op("Squeeze", [build(b)], squeeze_dims=[0])


def _einsum(equation: str, x: Pattern, y: Pattern) -> Pattern:
    """Matches an einsum with this equation, whatever letters it uses for the axes."""

    def form(text: str) -> list[int]:
        return [*map(text.index, text)]

    product = op("Einsum", x, y).named(equation)
    return product.then(
        lambda f: [f] * (form(f.bound[equation].attr("equation")) == form(equation))
    )


def _is_for_all_heads(mask: Value) -> bool:
    return mask.shape is not None and len(mask.shape) <= 5 and {*mask.shape[-4:-2]} <= {1}


_IN_GROUPS = op("Reshape", X, ANY).kept().named("split")
_GROUP_SCORES = _einsum("btkgd,bskd->bkgts", _IN_GROUPS, tensor("k"))
_GROUP_MIXED = _einsum("bkgts,bskd->btkgd", _weights(_GROUP_SCORES, _is_for_all_heads, True), _V)


def _moved(x: Pattern, *order: int) -> Op:
    return op("Transpose", x, tensor("", lambda v: np.array_equal(v.constant, order)))  # type: ignore[arg-type]


def _merged(x: Pattern, name: str) -> Pattern:
    """A reshape between [batch, group, head, row, n] and [batch, group, head and row, n]."""

    def fits(found: Match) -> list[Match]:
        node = found.bound[name]
        short, long = sorted(
            ([*map(symbols.usual, sizes.of(v))] for v in (node.inputs[0], node.output)), key=len
        )
        return [found] * (len(long) == 5 and short == [*long[:2], long[2] * long[3], long[4]])

    return op("Reshape", x, ANY).named(name).then(fits)


# Keras writes those two einsums as batched products.
_FLAT_QUERY = _merged(_moved(_IN_GROUPS, 0, 2, 3, 1, 4), "query")
_FLAT_SCORES = op(
    "BatchMatMulV2", _FLAT_QUERY, _moved(tensor("k"), 0, 2, 3, 1), adj_x=False, adj_y=False
)
_FLAT_WEIGHTS = _merged(
    _weights(_merged(_FLAT_SCORES, "scores"), _is_for_all_heads, True), "weights"
)
_FLAT_MIXED = op("BatchMatMulV2", _FLAT_WEIGHTS, _moved(_V, 0, 2, 1, 3), adj_x=False, adj_y=False)
_GROUP_MIXED |= _moved(_merged(_FLAT_MIXED, "mixed"), 0, 3, 1, 2, 4)


@rule("attention", op("Reshape", _GROUP_MIXED, ANY).named("joined"))
def grouped_attention(
    target: Target,
    found: Match,
    node: Node,
    x: Value,
    k: Value,
    v: Value,
    split: Node,
    joined: Node,
) -> Result:
    """The query's heads are split into a group for each head of the key, and joined afterwards."""
    if (x.rank, split.output.rank) != (4, 5) or not (masking := _masks(found)):
        return None
    batch, rows, groups, each, depth = sizes.of(split.output)
    heads = (batch, rows, groups * each)
    fits = sizes.of(x) == (*heads, depth) and sizes.of(joined.output) == (*heads, v.channels)
    if not (fits and isinstance(each, int) and each > 0):
        return None
    split_again = [found.bound[name].output for name in ("scores", "mixed") if name in found.bound]
    has_groups = all(sizes.of(value)[1:4] == (groups, each, rows) for value in split_again)
    if not has_groups or any(sizes.of(value)[2:3] != (groups,) for value in (k, v) if split_again):
        return None
    query, cap = _source(_Operand(x, "bthd"), _SCALED), found.bound.get("cap")
    if cap == 0:
        return None
    spec = Attention(
        node=node,
        x=query.value,
        key=k,
        value=v,
        masks=masking[0],
        scale=math.prod(found.bound.get("factors", ())) * query.scale * (cap or 1),
        cap=cap or 0.0,
        fill=masking[1],
        axes=[[0, 2, 1]] * 4,
        repeats=[each, each],
        broadcasts=[bool(split_again)] * 2,
    )
    build = target.lower(spec)
    if isinstance(build, Decline) or not joined.checks_sizes:
        return build
    return lambda b: b.like(joined, [build(b), joined.inputs[1]], joined.output.shape)


def join_projections(run: Run) -> None:
    """Makes one kernel of the dense layers that give an attention its query, key and value."""
    for node in [node for node in run.graph.nodes.values() if node.op == ATTENTION and node.rule]:
        groups.join_projections(run, node.inputs[:3])
