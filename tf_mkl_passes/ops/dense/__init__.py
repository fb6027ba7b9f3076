"""Dense layers, and other matrix products."""

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import canonical, gradients, groups, lowering, rules

FAMILY = Family(
    "Products and transposes",
    lowering.ROWS,
    rules={
        Stage.CANONICAL: [
            canonical.unwrap_tensordot,
            canonical.einsum_projection,
            canonical.single_matrix,
            canonical.transposed_weights,
        ],
        Stage.HOIST: [canonical.hoist_bias],
        Stage.BLOCKS: [rules.dense_gradient],
        Stage.LAYERS: [rules.dense],
        Stage.RENAMES: [rules.other_product],
    },
    passes={
        Stage.CANONICAL: [sweep(gradients.summed_products, gradients.einsum_gradient)],
        Stage.GROUPS: [groups.join_siblings],
    },
    examples=[
        Example("_MklDense", lambda x, w: tf.tanh(x @ w(8, 5) + w(5))),
        Example("_MklDense", lambda x, w: [x[:, 0, i] @ w(8, 4) for i in range(2)]),
    ],
)
