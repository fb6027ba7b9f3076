"""Embedding lookups, with the ids before them and the bags and concats after them."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import rules, tied_tables


def _hashed_and_pooled(x: Any, w: Any) -> Any:
    ids = tf.strings.to_hash_bucket_fast(tf.strings.as_string(tf.cast(x[:, 0] * 9, tf.int32)), 50)
    return tf.reduce_sum(tf.gather(tf.convert_to_tensor(w(50, 4)), ids), 2)


FAMILY = Family(
    "Lookups",
    passes={
        Stage.LOOPS: [tied_tables.read_whole],
        Stage.BLOCKS: [rules.fuse_lookups],
        Stage.FORMULAS: [rules.take_small_ops],
    },
    examples=[Example("_MklLookup", _hashed_and_pooled)],
)
