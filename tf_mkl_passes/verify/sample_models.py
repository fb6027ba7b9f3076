"""Models with random weights whose outputs depend on their inputs, for demos and benchmarks."""

from typing import Any

import numpy as np

from ..base.errors import Error, nearest


def calibrate(model: Any, batch: Any) -> None:
    """Randomises biases and batch norm parameters, and fits the statistics to `batch`.

    With fresh statistics, activations vanish within a few layers and any rewrite looks right.
    """
    import keras

    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta", "gamma"):
            centre = 1.0 if weight.name == "gamma" else 0.0
            weight.assign(random.normal(centre, 0.1, weight.shape).astype(np.float32))
    layers = model._flatten_layers()  # noqa: SLF001
    norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(batch, training=True)
    for norm in norms:  # a channel that this batch left silent must not amplify rounding errors
        variance = norm.moving_variance.numpy()
        norm.moving_variance.assign(variance + 0.1 * variance.mean())


def _encoder() -> Any:
    import keras
    from keras import layers

    x = tokens = keras.Input((128, 768))
    for _ in range(6):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(12, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(768)(layers.Dense(3072, "gelu")(x)))
    return keras.Model(tokens, x)


def _mlp() -> Any:
    import keras

    hidden = [keras.layers.Dense(width, "relu") for width in (1024, 512, 256)]
    return keras.Sequential([keras.Input((512,)), *hidden, keras.layers.Dense(1, "sigmoid")])


def _small() -> Any:
    import keras

    layers = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Dense(4)])


def _resnet20() -> Any:
    import keras
    from keras import layers

    def normed(x: Any, channels: int, window: int = 3, stride: int = 1) -> Any:
        conv = layers.Conv2D(channels, window, stride, "same", use_bias=False)
        return layers.BatchNormalization()(conv(x))

    image = keras.Input((32, 32, 3))
    x = layers.ReLU()(normed(image, 16))
    for channels in [16] * 3 + [32] * 3 + [64] * 3:
        stride = channels // x.shape[-1]
        y = normed(layers.ReLU()(normed(x, channels, 3, stride)), channels)
        x = layers.ReLU()(y + (normed(x, channels, 1, stride) if stride > 1 else x))
    return keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


_BUILT_HERE = {"ResNet20": _resnet20, "Encoder": _encoder, "MLP": _mlp, "Small": _small}


def sample_input(model: Any, batch: int, seed: int = 1) -> np.ndarray:
    shape = [batch, *(size or 224 for size in model.input_shape[1:])]
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sample_model(name: str, **options: Any) -> Any:
    """One that is built here or any of `keras.applications`, with logits as its output."""
    import keras

    keras.utils.set_random_seed(0)
    if name in _BUILT_HERE:
        model = _BUILT_HERE[name]()
    elif name[:1].isupper() and hasattr(keras.applications, name):
        model = getattr(keras.applications, name)(
            weights=None, classifier_activation=None, **options
        )
    else:
        known = [n for n in dir(keras.applications) if n[:1].isupper()]
        raise Error(f"{name!r} is not a Keras application{nearest(name, [*known, *_BUILT_HERE])}")
    calibrate(model, sample_input(model, 2, seed=0))
    return model
