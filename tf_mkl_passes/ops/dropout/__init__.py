"""Dropout's random mask."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import rules


def _dropout(x: Any, w: Any) -> Any:
    seed = tf.cast(x[0, 0, 0, :2] > 0, tf.int32)
    return tf.nn.experimental.stateless_dropout(x, 0.3, seed, "philox")


FAMILY = Family(
    "Dropout",
    passes={Stage.BLOCKS: [sweep(rules.dropout_mask)]},
    examples=[Example("_MklDropoutMask", _dropout)],
)
