"""Scaled dot-product attention."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import heads, rules, unfused


def _attention(x: Any, w: Any) -> Any:
    scores = tf.matmul(x @ w(8, 4), (x @ w(8, 4)) * 0.5, transpose_b=True) + w(9, 9)
    return tf.nn.softmax(scores) @ (x @ w(8, 6))


_UNFOLD_HEADS = sweep(
    heads.past_product, heads.past_step, heads.back_again, heads.check_after_transpose
)
FAMILY = Family(
    "Attention",
    rules={Stage.BLOCKS: [rules.attention, rules.grouped_attention]},
    passes={
        Stage.HOIST: [_UNFOLD_HEADS],
        Stage.BLOCKS: [unfused.suspect],
        Stage.LAYERS: [rules.join_projections],
        Stage.FUSIONS: [unfused.clear_fused],
    },
    native_passes={Stage.BLOCKS: [unfused.suspect]},
    examples=[Example("_MklAttention _MklDense", _attention)],
)
