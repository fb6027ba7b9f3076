"""How a ranking model combines its features: dot products and factorization machines."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import rules


def _factorization(x: Any, w: Any) -> Any:
    fields = x[:, 0]
    return tf.square(tf.reduce_sum(fields, 1)) - tf.reduce_sum(tf.square(fields), 1)


FAMILY = Family(
    "Interactions",
    passes={Stage.BLOCKS: [rules.fuse_interactions]},
    examples=[
        Example("_MklPairwiseDots", lambda x, w: tf.matmul(y := x[:, 0], y, transpose_b=True)),
        Example("_MklFactorization", _factorization),
    ],
)
