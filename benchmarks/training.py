"""Keras programs to train, which run on any backend. pytorch_models.py has their twins."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, optimizers
from workload import Workload

_RANDOM = np.random.default_rng


class Task(NamedTuple):
    model: Any
    optimizer: Any
    x: np.ndarray
    y: np.ndarray
    loss: Any = None  # by default, the cross-entropy of logits and labels


class _LearntPositions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.positions = self.add_weight(shape[1:], "random_normal")

    def call(self, x: Any) -> Any:
        return x + self.positions


def _norm(x: Any) -> Any:
    return layers.LayerNormalization(epsilon=1e-5)(x)


def _transformer(ids: Any, words: int, width: int, causal: bool) -> Any:
    """Two layers of four heads, with the norms first."""
    x = _LearntPositions()(layers.Embedding(words, width)(ids))
    for _ in range(2):
        attend, normed = layers.MultiHeadAttention(4, width // 4, dropout=0.1), _norm(x)
        x = layers.add([x, layers.Dropout(0.1)(attend(normed, normed, use_causal_mask=causal))])
        wide = layers.Dense(4 * width, "gelu")(_norm(x))
        x = layers.add([x, layers.Dropout(0.1)(layers.Dense(width)(wide))])
    return x


def transformer_encoder() -> Task:
    ids = keras.Input((64,), dtype="int32")
    pooled = layers.GlobalAveragePooling1D()(_transformer(ids, 8000, 256, causal=False))
    x, y = _RANDOM(0).integers(8000, size=(8, 64), dtype="i"), np.arange(8, dtype="i") % 4
    model = keras.Model(ids, layers.Dense(4)(pooled))
    return Task(model, optimizers.AdamW(1e-4, global_clipnorm=1.0), x, y)


def small_gpt() -> Task:
    ids = keras.Input((128,), dtype="int32")
    logits = layers.Dense(4000)(_norm(_transformer(ids, 4000, 128, causal=True)))
    text = _RANDOM(0).integers(4000, size=(4, 129), dtype="i")
    return Task(keras.Model(ids, logits), optimizers.AdamW(3e-4), text[:, :-1], text[:, 1:])


def lstm() -> Task:
    """Tags each word of padded sentences, from both directions."""
    stack = [keras.Input((50,), dtype="int32"), layers.Embedding(5000, 64, mask_zero=True)]
    stack += [layers.Bidirectional(layers.LSTM(128, return_sequences=True)), layers.Dense(10)]
    random = _RANDOM(0)
    words = random.integers(1, 5000, (32, 50), "i")
    words *= np.arange(50) < random.integers(20, 51, (32, 1))
    return Task(keras.Sequential(stack), optimizers.Adam(), words, words % 10)


def mlp() -> Task:
    stack = [keras.Input((256,))]
    for width in (1024, 1024, 512):
        stack += [layers.Dense(width), layers.BatchNormalization(), layers.ReLU()]
        stack += [layers.Dropout(0.2)]
    x = _RANDOM(0).standard_normal((512, 256), "f")
    model = keras.Sequential([*stack, layers.Dense(1, "sigmoid")])
    return Task(model, optimizers.Adam(), x, (x[:, :1] > 0).astype("f"), "binary_crossentropy")


def unet() -> Task:
    def level(x: Any, channels: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(channels, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    fine = level(image := keras.Input((64, 64, 3)), 16)
    medium = level(layers.MaxPooling2D()(fine), 32)
    coarse = level(layers.MaxPooling2D()(medium), 64)
    y = level(layers.concatenate([layers.Conv2DTranspose(32, 2, 2)(coarse), medium]), 32)
    y = level(layers.concatenate([layers.UpSampling2D()(y), fine]), 16)
    x = _RANDOM(0).random((4, 64, 64, 3), "f")
    model = keras.Model(image, layers.Conv2D(3, 1)(y))
    return Task(model, optimizers.Adam(), x, x.argmax(-1).astype("i"))


def small_cnn() -> Task:
    stack = [keras.Input((28, 28, 1))]
    for channels in (32, 64):
        stack += [layers.Conv2D(channels, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, "softmax")]
    x, y = _RANDOM(0).random((128, 28, 28, 1), "f"), np.arange(128, dtype="i") % 10
    return Task(keras.Sequential(stack), optimizers.Adam(), x, y, "sparse_categorical_crossentropy")


def normed_stack() -> Task:
    """Many small dense layers, with layer norms, weight decay and clipping."""
    x = features = keras.Input((256,))
    for _ in range(8):
        x = layers.add([x, layers.Dense(256, "gelu", kernel_regularizer="l2")(_norm(x))])
    data = _RANDOM(0).standard_normal((128, 256), "f")
    model, labels = keras.Model(features, layers.Dense(10)(x)), data[:, :10].argmax(1).astype("i")
    return Task(model, optimizers.AdamW(1e-3, clipnorm=1.0), data, labels)


TASKS: dict[str, Callable[[], Task]] = {
    task.__name__: task
    for task in (transformer_encoder, small_gpt, lstm, mlp, unet, small_cnn, normed_stack)
}


def workload(name: str, **options: Any) -> Workload:
    task = compiled(name, **options)
    return Workload(task.model.train_on_batch, None, [[task.x, task.y]])


def compiled(name: str, **options: Any) -> Task:
    keras.utils.set_random_seed(0)
    task = TASKS[name]()
    loss = task.loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.model.compile(task.optimizer, loss, **options)
    return task
