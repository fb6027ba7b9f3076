"""An optimizer's writes to variables."""

from typing import Any

import tensorflow as tf

from ..family import EXAMPLE_SHAPE, Example, Family, Stage, sweep
from . import groups, rules


def _step(x: Any, w: Any) -> Any:
    table, moment = w(600, 8), w(*EXAMPLE_SHAPE)
    loss = tf.sin(tf.gather(table, tf.cast(tf.abs(x[..., 0]) * 9, tf.int32)) * x)
    rows, of_x = tf.gradients(loss, [table, x])
    moment.assign_add((of_x - moment) * 0.5)
    whole = table.scatter_sub(rows).read_value()
    return whole, moment * 1, tf.reduce_any(tf.equal(whole, 0.0) | tf.math.is_nan(whole), 1)


FAMILY = Family(
    "Updates",
    passes={
        Stage.CANONICAL: [sweep(rules.sum_sparse_rows)],
        Stage.BLOCKS: [groups.fuse],
        Stage.LAYERS: [rules.fuse_scatters],
    },
    examples=[Example("_MklUpdates _MklScatter _MklHasZeroOrNan", _step)],
)
