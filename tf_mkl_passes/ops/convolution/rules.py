"""Convolutions, with the padding and reshaping around them and the epilogue after them.

TensorFlow writes a 1-D convolution as a 2-D one on an image of one row, and a dilated one as a
plain one between SpaceToBatchND and BatchToSpaceND.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...analysis.exactness import AMPLIFIED
from ...graph import sizes
from ...graph.families import CONVOLUTIONS
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import (
    ANY,
    Match,
    Pattern,
    X,
    constant,
    leaf,
    op,
    optional,
    tensor,
    weight,
)
from ...rewriting.refusals import Decline, require
from ...targets.target import Target
from ..epilogue.matching import EpilogueMatch, epilogues, with_epilogue
from ..family import Run
from ..windows import PADDED_IMAGE, padded_image, with_padding
from .lowering import CONVOLUTION, Chain, Conv, TransposedConv, conv_of, forgoes_winograd


def _conv(x: Pattern) -> Pattern:
    return op(CONVOLUTIONS, x, ...).named("node")


def _axis(*allowed: int) -> Pattern:
    return tensor(
        "",
        lambda value: (
            value.is_constant and value.node.array.ravel().tolist() in [[n] for n in allowed]
        ),
    )


def _without_row(image: Pattern) -> Pattern:
    squeezed = op("Squeeze", image).named("line")
    return squeezed.where(lambda line: line.attr("squeeze_dims") in ([1], [-3]))


def _in_one_row(x: Pattern) -> Pattern:
    image = op("ExpandDims", x, _axis(1, -3)).kept().named("row")
    return _without_row(_conv(image)).where(lambda row: row.inputs[0].rank == 3)


# Sibling layers may share what comes before them, so that is only read past.
_INPUT = padded_image(kept=True)
_SPREAD = op("SpaceToBatchND", _INPUT, constant("rates"), leaf("added", sizes.contents)).kept()
_DILATED = op(
    "BatchToSpaceND",
    _conv(_SPREAD) | _in_one_row(_SPREAD),
    constant("again"),
    leaf("cropped", sizes.contents),
)


def _dilated(conv: Conv, bound: Mapping[str, Any], axes: int) -> Conv:
    rates, pads = bound["rates"].tolist(), (bound["added"] - bound["cropped"]).ravel().tolist()
    is_plain = {*conv.strides, *conv.dilations} == {1} and not any(conv.pads)
    require(
        is_plain and conv.padding == "VALID",
        "the convolution after SpaceToBatchND has strides or padding",
    )
    require(
        rates == bound["again"].tolist() and len(rates) == axes,
        "SpaceToBatchND and BatchToSpaceND have different block shapes",
    )
    require(
        0 < min(rates) <= max(rates) <= 1 << 12, "the block shape of SpaceToBatchND is out of range"
    )
    is_padding = len(pads) == 2 * axes and all(
        isinstance(n, int) and 0 <= n < 1 << 18 for n in pads
    )
    require(is_padding, "the result is cropped by more than was added, or by an unknown amount")
    # Padding that is not worked out from the input's size may not make that a multiple of the rate.
    known = [*(bound["x"].shape or ())[1:], *[None] * axes]
    is_computed = [not all(isinstance(n, int) for n in pair) for pair in bound["added"].tolist()]
    fits = (rate == 1 or known[i] is not None or is_computed[i] for i, rate in enumerate(rates))
    require(all(fits), "SpaceToBatchND may refuse the input's size", "size-check")
    spare = len(conv.strides) - axes
    return dataclasses.replace(conv, dilations=[1] * spare + rates, pads=(0, 0) * spare + (*pads,))


@rule("convolution", (_DILATED | _in_one_row(_INPUT) | _conv(PADDED_IMAGE)).then(with_epilogue))
def convolution(
    target: Target,
    found: Match,
    node: Node,
    x: Value,
    pads: np.ndarray | None,
    epilogue: EpilogueMatch,
) -> Result:
    conv, sequence, spread = conv_of(node), "row" in found.bound, "rates" in found.bound
    if (sequence or spread) and not target.has_blocked_kernel(node):
        return None
    if sequence or spread:
        require(
            "Add" not in node.attr("fused_ops", []),
            "a residual add lies between the convolution and the reshape after it",
        )
    if sequence:
        one_row = (conv.filter.shape or ())[:1] == (1,) and not any(conv.pads[:2])
        require(one_row, "its window or padding is more than one row high")
        pads = None if pads is None else np.insert(pads, 1, 0, axis=0)
    if spread:
        conv = _dilated(conv, found.bound, len(conv.strides) - sequence)
    conv = dataclasses.replace(conv, x=x, sequence=sequence, is_stock_form=not (sequence or spread))
    conv = with_padding(conv, x, pads)
    return target.lower(dataclasses.replace(conv, epilogue=epilogue.spec(after_product=True)))


def _with_epilogue(found: Match) -> Iterator[Match]:
    assert found.value is not None
    for epilogue in epilogues(EpilogueMatch(found.value), sums=False):
        yield found.bind(epilogue=epilogue).take(*epilogue.nodes)


_TRANSPOSED = op("Conv2DBackpropInput", ANY, weight("w"), X).named("node")


@rule("transposed-convolution", optional(_TRANSPOSED, _without_row).then(_with_epilogue))
def transposed_convolution(
    target: Target, node: Node, x: Value, w: Value, line: Node | None, epilogue: EpilogueMatch
) -> Result:
    channels = node.output.channels
    fits = channels and (w.shape or ())[2:3] == (channels,)
    if node.in_training or not (fits and target.has_blocked_kernel(node)):
        return None
    spec = TransposedConv(
        node=node, x=x, conv=conv_of(node), epilogue=epilogue.spec(after_product=True)
    )
    build = target.lower(spec)
    if line is None or isinstance(build, Decline):
        return build
    return lambda b: b.like(line, [build(b)], line.output.shape)


def _is_stage(node: Node) -> bool:
    """Made in this run, on plain images, and not bound for oneDNN's primitive."""
    is_image = not (node.attr("channel_blocked") or node.attr("sequence"))
    return bool(node.rule) and is_image and node.attr("algorithm") != "onednn"


def _pointwise(x: Pattern, name: str) -> Pattern:
    return op(CONVOLUTION, x, ..., depthwise=False, strides=[1, 1], pads=[0] * 4).named(name)


_EXPANDED = optional(ANY, lambda x: _pointwise(x, "expand"))
_FILTERED = op(CONVOLUTION, _EXPANDED, ..., depthwise=True).named("node")


@rule("separable", optional(_FILTERED, lambda x: _pointwise(x, "project")))
def separable(target: Target, found: Match, node: Node) -> Result:
    """Joins a depthwise convolution and its 1x1 neighbours, so that they run row by row."""
    stages = found.nodes
    others = [stage for stage in stages if stage is not node]
    if target.calibration.is_trial:  # a calibration times each layer alone
        return None
    if not others or any((stage.inputs[1].shape or ())[:2] != (1, 1) for stage in others):
        return None
    if not all(map(_is_stage, stages)) or any("Add" in s.attr("fused_ops") for s in stages[:-1]):
        return None
    return target.lower(Chain(node=node, x=stages[0].inputs[0], stages=stages))


def report_forgone_winograd(run: Run) -> None:
    """Notes each convolution that is computed directly because its readers need exact values."""
    for node in run.graph.nodes.values():
        if node.rule and forgoes_winograd(node, run.target.config):
            run.slower.setdefault(node, ("winograd", AMPLIFIED))
