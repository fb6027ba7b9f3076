"""Max and average pools, and their gradients."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import lowering, rules


def _pools(x: Any, w: Any) -> Any:
    return [pool(x, 3, 2, "SAME") for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]


FAMILY = Family(
    "Pools",
    lowering.ROWS,
    rules={
        Stage.SINGLE_OPS: [
            rules.max_pool_gradient,
            rules.average_pool_gradient,
            rules.pool,
            rules.global_pool,
        ]
    },
    examples=[
        Example("_MklBlockedMaxPool _MklBlockedAvgPool", _pools),
        Example("_MklBlockedGlobalMaxPool", lambda x, w: tf.reduce_max(x, [1, 2])),
        Example("_MklBlockedGlobalAvgPool", lambda x, w: tf.reduce_mean(x, [1, 2])),
        Example("_MklMaxPoolGradient", lambda x, w: tf.gradients(tf.sin(_pools(x, w)[0]), x)),
    ],
)
