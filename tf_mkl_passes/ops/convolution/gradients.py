"""The gradients of convolutions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.config import AllowList
from ...graph.families import CONVOLUTION_GRADIENTS, FILTER_GRADIENTS
from ...graph.ir import Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, Match, X, op
from ...targets.target import Target
from .lowering import Conv, ConvGradient, conv_of


def _with_bias_gradient(found: Match) -> Iterator[Match]:
    """Extends a match by the BiasAddGrad of the same gradient, if one node can compute both."""
    node, readers = found.bound["node"], [reader for reader, _ in found.bound["x"].uses]
    bias = next((r for r in readers if r.op == "BiasAddGrad"), None)
    if bias and bias.attr("data_format") == "NHWC" and node.op in FILTER_GRADIENTS:
        in_order = node in reach([bias], Node.readers) or bias in reach([node], Node.readers)
        if not in_order:  # the merged node would wait for itself
            yield dataclasses.replace(found, nodes=(bias, node), further=(bias.output,))
    yield found


@rule(
    "convolution-gradient",
    op(CONVOLUTION_GRADIENTS, ANY, ANY, X).then(_with_bias_gradient),
)
def convolution_gradient(target: Target, found: Match, node: Node, x: Value) -> Result:
    conv, by_filter = conv_of(node), node.op in FILTER_GRADIENTS
    image, weights = (conv.x, node.output) if by_filter else (node.output, conv.filter)
    conv = dataclasses.replace(conv, x=image, filter=weights)
    options = {"by_filter": by_filter, "with_bias": bool(found.further)}
    return target.lower(ConvGradient(node=node, x=x, conv=conv, **options))  # type: ignore[arg-type]


def _stacked(b: Builder, conv: Conv, sizes: Sequence[int], window: int, slices: int) -> Value:
    """[batch * slices, height, width, window * channels]"""
    x, (depth, height, width, channels) = conv.x, sizes
    stride, dilation = conv.strides[0], conv.dilations[0]
    covered = (slices - 1) * stride + (window - 1) * dilation + 1
    if (missing := covered - depth) > 0:
        pads = [(0, 0), (missing // 2, missing - missing // 2), (0, 0), (0, 0), (0, 0)]
        x = b.op("Pad", [x, b.constant(pads, np.int32)], Tpaddings=tf.int32)
    parts = []
    for first in range(0, window * dilation, dilation):
        bounds = [0, first], [0, first + (slices - 1) * stride + 1], [1, stride]
        inputs = [x, *(b.constant(each, np.int32) for each in bounds)]
        parts.append(b.op("StridedSlice", inputs, Index=tf.int32, begin_mask=1, end_mask=1))
    x = b.op("ConcatV2", [*parts, b.constant(4, np.int32)], N=window) if window > 1 else parts[0]
    return b.reshape(x, [-1, height, width, window * channels])


@rule("volume-as-images", op("Conv3DBackpropFilterV2", ..., T=tf.float32))
def volume_as_images(target: Target, node: Node) -> Result:
    """Turns a 3-D filter's gradient into a 2-D one, since TensorFlow's 3-D kernel is very slow.

    Each output slice is a 2-D convolution of the input slices that it sees, laid side by side as
    channels.
    """
    conv, weights, result = conv_of(node), node.output, node.inputs[2]
    if not target.has_library or {conv.x.rank, weights.rank, result.rank} != {5}:
        return None
    sizes = [n or 0 for n in (*conv.x.shape[1:], *weights.shape, *result.shape[1:])]  # type: ignore[index,misc]
    image, (depth, height, width, channels, columns), out = sizes[:4], sizes[4:9], sizes[9:]
    if not all(sizes) or image[3] != channels or "Conv2D" not in AllowList(target.config):
        return None
    attrs: dict[str, Any] = {
        "strides": [1, *conv.strides[1:], 1],
        "dilations": [1, *conv.dilations[1:], 1],
        "padding": conv.padding,
    }
    flat = (height, width, depth * channels, columns)

    def build(b: Builder) -> Value:
        x = _stacked(b, conv, image, depth, out[0])
        inputs = [x, b.constant(flat, np.int32), b.reshape(result, [-1, *out[1:]])]
        gradient = b.op("Conv2DBackpropFilter", inputs, flat, **attrs)
        b.reported.append(gradient.node)
        split = b.reshape(gradient, [height, width, depth, channels, columns])
        return b.transpose(split, [2, 0, 1, 3, 4])

    return build
