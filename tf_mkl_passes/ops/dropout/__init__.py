"""Dropout's random mask."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import rules


def _dropout(x: Any, w: Any) -> Any:
    seed = tf.cast(x[0, 0, 0, :2] > 0, tf.int32)
    return tf.random.stateless_uniform(x.shape, seed, alg="philox") >= 0.3


FAMILY = Family(
    "Dropout",
    passes={Stage.BLOCKS: [sweep(rules.dropout_mask)]},
    examples=[Example("_MklDropoutMask", _dropout)],
)
