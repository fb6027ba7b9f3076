"""Element-wise ops and concats that are no layer's epilogue."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, conv
from . import formulas, lowering, rules, vector_math


def _after_layers(x: Any, w: Any) -> Any:
    a, b = conv(x, w), conv(x, w, 1)
    binary = tf.add, tf.subtract, tf.multiply, tf.maximum, tf.math.squared_difference
    return [
        *(op(a, b) for op in binary),
        tf.add_n([a, b, b]),
        tf.tanh(a),
        b * w(8) + w(8),
        tf.concat([a, b], -1),
    ]


_CHEAP = "Add Sub Mul Maximum SquaredDifference AddN Activation Affine Concat".split()
FAMILY = Family(
    "Element-wise ops",
    lowering.ROWS,
    rules={
        Stage.SINGLE_OPS: [rules.cheap_gradient, rules.concat, rules.pointwise],
        Stage.RENAMES: [rules.rename],
    },
    passes={
        Stage.LAYERS: [formulas.fuse_in_training],
        Stage.FORMULAS: [formulas.fuse_at_inference],
        Stage.GROUPS: [vector_math.gather, formulas.fuse_between_kernels],
    },
    examples=[
        Example(
            " ".join(["_MklInputConversion", *(f"_MklBlocked{op}" for op in _CHEAP)]), _after_layers
        ),
        Example("_MklFormula", lambda x, w: tf.abs(x) * x - tf.exp(x)),
        Example("_MklVectorMath", lambda x, w: conv(x, w) * tf.math.rsqrt(w(8) * w(8) + 1) * w(8)),
    ],
)
