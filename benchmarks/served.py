"""Models as they are served: with unknown batch and length, masks, loops and dilations."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from workload import Workload

from tf_mkl_passes.verify.sample_models import calibrate


def noise(shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def _served(model: Any, *shapes: Sequence[int]) -> Workload:
    calibrate(model, noise([2, *shapes[0][1:]]))
    signature = [tf.TensorSpec(model.input_shape, name="x")]
    examples = [[noise(shape)] for shape in shapes]
    return Workload(lambda x: model(x, training=False), signature, examples)


def _recurrent(*hidden: Any) -> Workload:
    model = keras.Sequential([keras.Input((None, 64)), *hidden, layers.Dense(10)])
    return _served(model, (1, 100, 64), (32, 100, 64))


def lstm() -> Workload:
    both_ways = layers.Bidirectional(layers.LSTM(128, return_sequences=True))
    return _recurrent(both_ways, layers.LSTM(128))


def gru() -> Workload:
    return _recurrent(layers.GRU(256, return_sequences=True), layers.GRU(256))


def _normed(convolution: Any, x: Any) -> Any:
    return layers.ReLU()(layers.BatchNormalization()(convolution(x)))


def tcn() -> Workload:
    y = series = keras.Input((None, 64))
    for level in range(6):
        causal = functools.partial(layers.Conv1D, 64, 3, padding="causal", dilation_rate=2**level)
        y = layers.ReLU()(y + _normed(causal(), _normed(causal(), y)))
    return _served(keras.Model(series, layers.Dense(10)(y)), (4, 1000, 64))


def unet() -> Workload:
    def twice(y: Any, channels: int) -> Any:
        for _ in range(2):
            y = layers.GroupNormalization(8)(layers.Conv2D(channels, 3, padding="same")(y))
            y = layers.Activation("silu")(y)
        return y

    growers = {
        32: layers.UpSampling2D(),
        64: layers.UpSampling2D(interpolation="bilinear"),
        128: layers.Conv2DTranspose(128, 2, 2),
    }

    def level(y: Any, channels: int) -> Any:
        y = twice(y, channels)
        if channels not in growers:
            return y
        below = growers[channels](level(layers.MaxPool2D()(y), 2 * channels))
        return twice(layers.Concatenate()([below, y]), channels)

    image = keras.Input((192, 192, 3))
    return _served(keras.Model(image, layers.Conv2D(4, 1)(level(image, 32))), (1, 192, 192, 3))


def atrous_pyramid() -> Workload:
    conv = functools.partial(layers.Conv2D, padding="same", use_bias=False)
    grow = functools.partial(layers.UpSampling2D, interpolation="bilinear")
    features = keras.Input((8, 8, 512))
    branches = [conv(256, 1), *(conv(256, 3, dilation_rate=rate) for rate in (6, 12, 18))]
    y = _normed(conv(256, 1), layers.Concatenate()([_normed(b, features) for b in branches]))
    y = grow(8)(layers.Conv2D(21, 1)(_normed(conv(64, 3), grow(4)(y))))
    return _served(keras.Model(features, y), (1, 8, 8, 512))


def convnext() -> Workload:
    model = keras.applications.ConvNeXtTiny(
        weights=None, include_preprocessing=False, classifier_activation=None
    )
    for weight in model.weights:
        if "layer_scale" in weight.path:  # these start at 1e-6, which would hide every block
            weight.assign(np.full(weight.shape, 0.3))
    return _served(model, (1, 224, 224, 3))
