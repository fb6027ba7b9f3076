"""What depends only on weights and sizes, which is computed once and kept."""

import tensorflow as tf

from ..family import Example, Family, Stage
from . import groups

FAMILY = Family(
    "Kept results",
    passes={Stage.KNOWN: [groups.mark], Stage.MEMOS: [groups.keep]},
    examples=[Example("_MklMemo _MklDense", lambda x, w: x @ tf.sin(w(8, 2) @ w(2, 5)))],
)
