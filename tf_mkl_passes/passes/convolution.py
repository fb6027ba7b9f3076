"""Convolutions, with the padding before them and the tail after them."""

from __future__ import annotations

from collections.abc import Iterator

from ..graph.engine import Decline, Match, rule
from ..graph.ir import Node
from ..targets.specs import Conv
from ..targets.target import Target
from .tails import already_fused, tails, with_tails
from .windows import spatial_attr, spatial_pads, with_padding

_CONVS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
CONV_OPS = (*_CONVS, *(f"_Fused{op}" for op in _CONVS))


def conv_of(node: Node) -> Conv | Decline:
    strides, dilations = spatial_attr(node, "strides"), spatial_attr(node, "dilations")
    if isinstance(strides, Decline):
        return strides
    if isinstance(dilations, Decline):
        return dilations
    if node.attr("filter_format", "HWIO") != "HWIO":
        return Decline("unsupported", "the filter is not HWIO")
    padding, pads = node.attr("padding"), spatial_pads([0] * (2 * len(strides) + 4), len(strides))
    if padding == "EXPLICIT":
        padding, pads = "VALID", spatial_pads(node.attr("explicit_paddings", []), len(strides))
    if pads is None or padding not in ("SAME", "VALID"):
        return Decline("unsupported", "the padding is not valid")
    return Conv(
        node=node,
        x=node.inputs[0],
        filter=node.inputs[1],
        strides=strides,
        dilations=dilations,
        padding=padding,
        pads=pads,
        depthwise="Depthwise" in node.op,
    )


@rule("convolution", CONV_OPS)
def convolution(node: Node, target: Target) -> Iterator[Match]:
    conv, start = conv_of(node), already_fused(node)
    if isinstance(conv, Decline):
        yield Match([node], conv)
    elif isinstance(start, Decline):
        yield Match([node], start)
    else:
        yield from with_tails(with_padding(conv), tails(start, sums=True), target)
