"""Resizing and upsampling images."""

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import lowering, rules

FAMILY = Family(
    "Resizing",
    lowering.ROWS,
    rules={Stage.SINGLE_OPS: [rules.resize]},
    passes={Stage.BLOCKS: [sweep(rules.upsample, rules.resize_bytes)]},
    examples=[
        Example("_MklResize", lambda x, w: tf.image.resize(x, (7, 13))),
        Example(
            "_MklResizeBytes",
            lambda x, w: tf.image.resize(tf.cast(tf.abs(x) * 40, tf.uint8), (7, 13)),
        ),
    ],
)
