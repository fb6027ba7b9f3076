"""Recurrent layers, each as one kernel for its whole loop."""

from typing import Any

import tensorflow as tf

from ..family import Example, Family, Stage
from . import rules


def _simple_rnn(x: Any, w: Any) -> Any:
    return tf.scan(lambda state, item: tf.tanh(item + state @ w(8, 8)), x[0], x[1, 0])


FAMILY = Family(
    "Recurrences",
    passes={Stage.LOOPS: [rules.fuse_loops]},
    examples=[Example("_MklRecurrence", _simple_rnn)],
)
