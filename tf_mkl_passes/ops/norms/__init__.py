"""Layer, group and batch norms, and the softmax."""

import functools
from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import lowering, rules


def _norm(axes: list[int], x: Any, w: Any) -> Any:
    centred = x - tf.reduce_mean(x, axes, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred**2, axes, keepdims=True) + 1e-3) * w(8)


FAMILY = Family(
    "Norms",
    lowering.ROWS,
    rules={
        Stage.BLOCKS: [rules.layer_norm, rules.group_norm],
        Stage.SINGLE_OPS: [rules.batch_norm_gradient],
    },
    examples=[
        Example("_MklRowLayerNorm", functools.partial(_norm, [3])),
        Example("_MklGroupNorm", functools.partial(_norm, [1, 2])),
        Example("_MklRowSoftmax", lambda x, w: tf.nn.softmax(x)),
    ],
)
