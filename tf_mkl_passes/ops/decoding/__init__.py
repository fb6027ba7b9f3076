"""What a decoder needs besides attention: its layers, its prompt and its choice of tokens."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage, sweep
from . import beams, causality, groups, in_place, parts, prompts, rules


def _decode(x: Any, w: Any) -> Any:
    table, weights, angles = w(12, 8), w(8, 16), tf.range(8.0)

    def step(i: Any, ids: Any) -> Any:
        y = tf.reshape(tf.gather(table, ids) @ weights, [3, 2, 8]) * 2
        turn = tf.cast(i + 1, tf.float32) * angles
        y = y * tf.cos(turn) + tf.concat([-y[..., 4:], y[..., :4]], -1) * tf.sin(turn)
        logits = tf.matmul(y[:, 0] + y[:, 1], table, transpose_b=True)
        return i + 1, tf.argmax(tf.nn.softmax(logits), -1, tf.int32)

    def checked_step(i: Any, ids: Any) -> Any:
        with tf.control_dependencies([tf.Assert(i > 0, [i])]):
            return step(tf.identity(i), ids)

    first = step(tf.constant(0), tf.argmax(x[:, 0, 0], -1, tf.int32))
    return tf.cast(tf.while_loop(lambda i, ids: i < 3, checked_step, first)[1], tf.float32)


def _keep_rows(x: Any, w: Any) -> Any:
    weights = w(x.shape[-1], x.shape[-1])

    def step(i: Any, beams: Any, history: Any) -> Any:
        beams = tf.gather(tf.tanh(beams @ weights), tf.fill(tf.shape(beams)[:1], i % 2))
        return i + 1, beams, tf.concat([history, beams], 0)

    invariants = tf.TensorShape([]), x.shape, tf.TensorShape([None, *x.shape[1:]])
    return tf.while_loop(lambda i, *_: i < 3, step, (0, x, x), invariants)[2]


FAMILY = Family(
    "Decoders",
    passes={
        Stage.CANONICAL: [sweep(parts.part_of_fill, beams.gather_of_rows, rules.no_negative_zeros)],
        Stage.HOIST: [sweep(rules.slice_before_layer, rules.gate_last)],
        Stage.BLOCKS: [
            sweep(rules.rotary, rules.interleaved_rotary, rules.most_likely),
            causality.find_overwritten_rows,
            prompts.skip_padding,
            in_place.apply,
        ],
        Stage.GROUPS: [groups.join],
    },
    examples=[
        Example("_MklBlockDense _MklRotary _MklMostLikely _MklStockOps", _decode),
        Example("_MklAppendRows _MklReorderRows", _keep_rows),
    ],
)
