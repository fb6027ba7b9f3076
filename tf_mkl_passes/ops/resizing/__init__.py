"""Resizing and upsampling images."""

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import lowering, rules

FAMILY = Family(
    "Resizing",
    lowering.ROWS,
    rules={Stage.SINGLE_OPS: [rules.resize]},
    passes={Stage.BLOCKS: [sweep(rules.upsample)]},
    examples=[Example("_MklResize", lambda x, w: tf.image.resize(x, (7, 13)))],
)
