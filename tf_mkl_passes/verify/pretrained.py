"""ResNet-18 with its published weights, and photographs for it. These need the `demo` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.errors import Error, first_line

WEIGHTS = "timm/resnet18.a1_in1k"
# These come with scikit-image.
CALIBRATION_PHOTOGRAPHS = ("astronaut", "coffee", "brick", "hubble_deep_field", "camera", "grass")
UNSEEN_PHOTOGRAPHS = ("chelsea", "rocket", "coins", "clock")


def resnet18() -> Any:
    """Raises `Error` if the extra or the weights cannot be had."""
    try:
        import skimage.data  # noqa: F401
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError as error:
        raise Error(f"{error.name} is not installed; the `demo` extra has it") from None
    try:
        weights = load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    except Exception as error:  # the hub's client, its HTTP library and the reader share no base
        raise Error(f"{WEIGHTS} cannot be downloaded: {first_line(error)}") from None
    return _network(weights)


def _network(weights: Mapping[str, np.ndarray]) -> Any:
    import keras
    from keras import layers

    def filled(layer: Any, x: Any, *values: np.ndarray) -> Any:
        y = layer(x)
        layer.set_weights(values)
        return y

    def normed(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        if (window := len(kernel)) > 1:
            x = layers.ZeroPadding2D(window // 2)(x)
        x = filled(layers.Conv2D(kernel.shape[-1], window, stride, use_bias=False), x, kernel)
        parts = (weights[f"{norm}.{p}"] for p in ("weight", "bias", "running_mean", "running_var"))
        return filled(layers.BatchNormalization(epsilon=1e-5), x, *parts)

    image = keras.Input((224, 224, 3))
    x = layers.ReLU()(normed(image, "conv1", "bn1", 2))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layers.ReLU()(normed(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        if shrinks:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = layers.ReLU()(x + normed(y, f"{block}.conv2", f"{block}.bn2"))
    x = layers.GlobalAveragePooling2D()(x)
    logits = filled(layers.Dense(1000), x, weights["fc.weight"].T, weights["fc.bias"])
    return keras.Model(image, logits)


def crops(photographs: Sequence[str], each: int) -> list[np.ndarray]:
    """Batches of one image, scaled as the network expects."""
    import skimage.data

    random, batches = np.random.default_rng(0), []
    for name in photographs:
        image = np.atleast_3d(getattr(skimage.data, name)()) * np.ones(3) / 255
        image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        for _ in range(each):
            size = int(min(image.shape[:2]) * random.uniform(0.7, 1))
            y, x = (random.integers(n - size + 1) for n in image.shape[:2])
            crop = image[None, y : y + size, x : x + size]
            batches.append(tf.image.resize(crop, (224, 224), antialias=True).numpy())
    return batches
