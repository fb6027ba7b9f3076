"""Convolutions and their gradients."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, conv, sweep
from . import biases, gradients, lowering, resolution, rules


def _separable(x: Any, w: Any) -> Any:
    return conv(tf.nn.depthwise_conv2d(x, w(3, 3, 8, 1), [1] * 4, "SAME"), w, 1)


def _gradients(x: Any, w: Any) -> Any:
    kernel = w(3, 3, 8, 8)
    return tf.gradients(tf.sin(tf.nn.conv2d(x, kernel, 1, "SAME")), [x, kernel])


FAMILY = Family(
    "Convolutions",
    lowering.ROWS,
    rules={
        Stage.CANONICAL: [
            gradients.volume_as_images,
            resolution.pool_first,
            resolution.split_stride,
        ],
        Stage.HOIST: [resolution.hoist_stride, biases.regroup_bias],
        Stage.LAYERS: [
            rules.convolution,
            rules.transposed_convolution,
            gradients.convolution_gradient,
        ],
    },
    passes={Stage.GROUPS: [sweep(rules.separable), rules.report_forgone_winograd]},
    examples=[
        Example("_MklBlockedConv _MklToTf", lambda x, w: tf.nn.relu(conv(x, w) + w(8))),
        Example("_MklBlockedConvChain", _separable),
        Example(
            "_MklVolumeConv", lambda x, w: tf.nn.conv3d(x[None], w(2, 3, 3, 8, 4), [1] * 5, "SAME")
        ),
        Example(
            "_MklTransposedConv",
            lambda x, w: tf.nn.conv2d_transpose(x, w(3, 3, 4, 8), (3, 20, 18, 4), 2),
        ),
        Example("_MklConvInputGrad _MklConvFilterGrad", _gradients),
    ],
)
