"""Losses that come with their gradient."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import rules


def _cross_entropy(x: Any, w: Any) -> Any:
    logits = x[0, 0] @ w(8, 5)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(9) % 5, logits)
    return loss, tf.gradients(loss * x[0, 1, :, 0], logits)


FAMILY = Family(
    "Losses",
    passes={Stage.BLOCKS: [rules.fuse], Stage.GROUPS: [rules.join_last_layer]},
    examples=[Example("_MklSoftmaxLoss", _cross_entropy)],
)
