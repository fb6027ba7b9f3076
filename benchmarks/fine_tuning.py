"""Fine-tuning the published DistilBERT, whole or through low-rank adapters (LoRA)."""

from typing import Any

import numpy as np
import tf_keras
import transformers
from workload import Workload


class _LowRank(tf_keras.layers.Layer):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.down = layer, tf_keras.layers.Dense(8, use_bias=False)
        self.up = tf_keras.layers.Dense(layer.units, use_bias=False, kernel_initializer="zeros")

    def call(self, x: Any) -> Any:
        return self.layer(x) + self.up(self.down(x))


def classifier(low_rank: bool) -> Any:
    tf_keras.utils.set_random_seed(0)
    kind = transformers.TFDistilBertForSequenceClassification
    model = kind.from_pretrained("distilbert/distilbert-base-uncased")
    if low_rank:
        innermost = (layer for layer in model.distilbert.submodules if not layer.submodules)
        for layer in (model.distilbert.embeddings, *innermost):
            layer.trainable = False
        for block in model.distilbert.transformer.layer:
            attention = block.attention
            attention.q_lin, attention.v_lin = _LowRank(attention.q_lin), _LowRank(attention.v_lin)
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf_keras.optimizers.Adam(2e-5), loss)
    return model


def distilbert(low_rank: bool) -> Workload:
    ids = np.random.default_rng(0).integers(1000, 20_000, (8, 64), "i")
    return Workload(classifier(low_rank).train_on_batch, None, [[ids, np.arange(8, dtype="i") % 2]])
