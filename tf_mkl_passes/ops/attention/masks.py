"""The masks between attention's scores and its softmax, as the kernel takes them.

A mask that is a conjunction is taken apart, so that a causal one need not be stored at all.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from ...graph import sizes
from ...graph.families import RESHAPES
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.patterns import ANY, Match, Pattern, op, optional, tensor
from ...rewriting.refusals import require

Mask = tuple[str, Build | None]
_KINDS = {"Sub": "Sub", "Mul": "Scale"}
# Libraries add 1e-9 to every score. No shift changes a softmax, and so small a one no rounding.
_NEGLIGIBLE = 1e-7


def _number(*allowed: int) -> Pattern:
    return tensor(
        "",
        lambda v: (
            v.is_constant
            and v.node.array.size > 0
            and any((v.node.array == n).all() for n in allowed)
        ),
    )


def _count(axis: int, name: str) -> Pattern:
    """Numbers that go up by one along this axis, from 1."""
    return op("Cumsum", _ONES, _number(axis), exclusive=False, reverse=False).named(name)


_ONES = op("Fill", ANY, _number(1)) | _number(1)


def _counts_each_place(rows: Node, columns: Node) -> bool:
    """Whether neither count is broadcast along the axis that it counts."""
    down, across = sizes.of(rows.output), sizes.of(columns.output)
    return (
        min(len(down), len(across)) >= 2
        and across[-2] in (1, down[-2])
        and down[-1] in (1, across[-1])
    )


_TRIANGLE = op("MatrixBandPart", _ONES, _number(-1), _number(0)) | op(
    "GreaterEqual", _count(-2, "rows"), _count(-1, "columns")
).where(_counts_each_place)
_CAUSAL = optional(_TRIANGLE, lambda mask: op("Cast", mask))


def _is(pattern: Pattern, value: Value) -> bool:
    return any(not any(node.fed for node in found.nodes) for found in pattern.match(value, Match()))


def given(kind: str, mask: Value) -> Mask:
    return kind, lambda b: mask


def _adds_axes(node: Node) -> bool:
    """Whether it does nothing else, and leaves the last axis last."""
    if node.op == "StridedSlice":
        if node.attr("shrink_axis_mask") or not _is(_number(1), node.inputs[3]):
            return False
    elif node.op not in RESHAPES:
        return False
    if node.checks_sizes:
        return False
    before, after = sizes.of(node.inputs[0]), sizes.of(node.output)
    return len(before) >= 2 and (1,) * (len(after) - len(before)) + before == after


def _factors(mask: Value, scores: Value, views: tuple[Node, ...] = ()) -> Iterator[Mask]:
    """`views` are the ExpandDims nodes that come after the mask, in order."""
    node = mask.producer("LogicalAnd", "ExpandDims")
    if (
        node
        and node.op == "LogicalAnd"
        and all(v.rank == mask.rank or not views for v in node.inputs)
    ):
        for part in node.inputs:
            yield from _factors(part, scores, views)
        return
    if node and node.op == "ExpandDims" and node.inputs[1].is_constant:
        yield from _factors(node.inputs[0], scores, (node, *views))
        return

    shape = [*sizes.of(mask)]
    for view in views:
        shape.insert(view.inputs[1].node.array.item() % (len(shape) + 1), 1)
    whole = sizes.of(scores)
    fits = mask.rank is not None and all(
        n in (1, size) for n, size in zip(shape[::-1], whole[::-1], strict=False)
    )
    source = mask
    while not source.node.fed and _adds_axes(source.node):
        source = source.node.inputs[0]
    if fits and _is(_ONES, source):
        return
    square = tuple(shape[-2:]) == whole[-2:] == sizes.of(source)[-2:]
    if fits and square and _is(_CAUSAL, source):
        yield "Causal", None
        return

    def build(b: Builder) -> Value:
        value = mask
        for view in views:
            value = b.like(view, [value, view.inputs[1]], None)
        return value

    yield "Select", build


def _negated(mask: Value, b: Builder) -> Value:
    return b.raw("LogicalNot", [mask], {}, mask.shape)


def of_steps(steps: Sequence[Node]) -> tuple[list[Mask], float]:
    """The masks that each node after the first applies, and what they put in place of a score."""
    found: list[Mask] = []
    fills = set()
    for previous, node in itertools.pairwise(steps):
        scores = previous.output
        require(
            node.inputs.count(scores) == 1,
            "attention is not fused, since an op uses its scores twice",
        )
        *condition, other = (value for value in node.inputs if value is not scores)
        require(
            node.op != "AddN" or sizes.same(scores, other),
            "an AddN may refuse the mask's shape",
            "size-check",
        )
        require(
            node.output.rank == scores.rank,
            "attention is not fused, since a mask has more axes than the scores",
        )
        if condition:
            fills.add(float(other.node.array.item()))
            if node.inputs[1] is scores:
                found += _factors(condition[0], scores)
            else:
                found.append(("Select", functools.partial(_negated, condition[0])))
        elif (
            node.op == "Mul"
            or other.shape != ()
            or not other.is_constant
            or not abs(other.node.array) <= _NEGLIGIBLE
        ):
            found.append(given(_KINDS.get(node.op, "Add"), other))
    require(
        len(fills) <= 1, "attention is not fused, since two of its masks have different fill values"
    )
    return found, fills.pop() if fills else 0.0
