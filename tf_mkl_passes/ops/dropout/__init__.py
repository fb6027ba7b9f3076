"""Dropout's random mask."""

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import rules

FAMILY = Family(
    "Dropout",
    passes={Stage.BLOCKS: [sweep(rules.dropout_mask)]},
    examples=[
        Example(
            "_MklDropoutMask", lambda x, w: tf.nn.experimental.stateless_dropout(x, 0.3, [1, 2])
        )
    ],
)
