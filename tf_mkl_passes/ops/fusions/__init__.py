"""Views, reductions, products and gathers that run together with the formulas around them."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import regions, steps

__all__ = ["FAMILY", "steps"]


def _capped_attention(x: Any, w: Any) -> Any:
    scores = tf.tanh(tf.matmul(x @ w(8, 4), x @ w(8, 4), transpose_b=True))
    return tf.nn.softmax(scores) @ x


def _shuffled_and_normed(x: Any, w: Any) -> Any:
    y = tf.transpose(tf.reshape(x, [-1, 10, 9, 2, 4]), [0, 1, 2, 4, 3])
    return y / tf.reduce_sum(tf.abs(y), [3, 4], keepdims=True)


FAMILY = Family(
    "Fusions",
    passes={Stage.LAYERS: [regions.fuse_in_training], Stage.FUSIONS: [regions.fuse_at_inference]},
    examples=[
        Example("_MklFusedAttention", _capped_attention),
        Example("_MklFusion", _shuffled_and_normed),
    ],
)
