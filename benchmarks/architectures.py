"""Architectures outside the usual families, at a small size and with random weights."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from served import noise
from workload import Workload

_BERT_SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
# The sizes of each model of `transformers`, by the stem of its class's name.
_CONFIGS: dict[str, dict[str, Any]] = {
    "DebertaV2": {
        **_BERT_SIZES,
        "vocab_size": 1000,
        "intermediate_size": 1024,
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
    },
    "XLNet": {
        **_BERT_SIZES,
        "vocab_size": 1000,
        "d_head": 64,
        "d_inner": 1024,
        "use_mems_eval": False,
    },
    "GPTJ": {
        **_BERT_SIZES,
        "vocab_size": 1000,
        "rotary_dim": 32,
        "n_positions": 512,
        "use_cache": False,
    },
    "Swin": {"image_size": 112, "embed_dim": 96, "depths": [2, 2], "num_heads": [3, 6]},
    "MobileViT": {
        "image_size": 128,
        "hidden_sizes": [64, 80, 96],
        "neck_hidden_sizes": [16, 16, 24, 48, 64, 80, 320],
        "expand_ratio": 2.0,
        "initializer_range": 0.15,
    },
}


def from_transformers(stem: str) -> Workload:
    """A text model gets two sequences of 128 tokens, one of them padded."""
    import transformers

    config = getattr(transformers, f"{stem}Config")(**_CONFIGS[stem])
    model = getattr(transformers, f"TF{stem}Model")(config)
    model.build_in_name_scope()
    random = np.random.default_rng(0)
    for weight in [w for w in model.weights if w.dtype == tf.float32]:
        spread = 0.05 if weight.shape.rank == 1 else config.initializer_range
        start = weight.numpy() if weight.shape.rank == 1 else 0
        weight.assign(start + random.normal(0, spread, weight.shape).astype(np.float32))
    if size := _CONFIGS[stem].get("image_size"):
        signature = [tf.TensorSpec((None, 3, size, size), name="x")]
        return Workload(lambda x: model(x)[0], signature, [[noise((1, 3, size, size))]])
    mask = np.int32(np.arange(128) < [[128], [98]])
    return Workload(
        lambda ids, mask: model(input_ids=ids, attention_mask=mask)[0],
        [tf.TensorSpec((None, None), tf.int32, name) for name in ("ids", "mask")],
        [[random.integers(5, 900, mask.shape, np.int32), mask]],
    )


def _lazily_built(function: Callable[..., Any], signature: Any, example: Any) -> Workload:
    """A first eager call makes the layers' weights."""
    function(*map(tf.constant, example))
    return Workload(function, signature, [example])


class _ConformerBlock:
    """Attention with Transformer-XL's relative positions, and a convolution, between two MLPs."""

    WIDTH, HEADS = 144, 4

    def __init__(self) -> None:
        def mlp() -> Any:
            hidden = layers.Dense(4 * self.WIDTH, "swish")
            return keras.Sequential([layers.LayerNormalization(), hidden, layers.Dense(self.WIDTH)])

        self._mlps, self._norms = [mlp(), mlp()], [layers.LayerNormalization() for _ in range(3)]
        self._projections = [layers.Dense(self.WIDTH) for _ in range(5)]
        self._biases = [tf.Variable(0.1 * each) for each in noise((2, self.HEADS, 36))]
        self._gate = layers.Conv1D(2 * self.WIDTH, 1)
        self._convolution = keras.Sequential(
            [
                layers.DepthwiseConv1D(31, padding="same"),
                layers.BatchNormalization(),
                layers.Activation("swish"),
                layers.Conv1D(self.WIDTH, 1),
            ]
        )

    def _attend(self, x: Any) -> Any:
        batch, length = tf.shape(x)[0], tf.shape(x)[1]
        rates = np.float32(1e4 ** -np.linspace(0, 1, self.WIDTH // 2, endpoint=False))
        phases = tf.cast(tf.range(length - 1, -1, -1), tf.float32)[:, None] * rates
        table = tf.concat([tf.sin(phases), tf.cos(phases)], -1)[None]
        q, k, v, p = (
            tf.reshape(layer(y), [tf.shape(y)[0], length, self.HEADS, 36])
            for layer, y in zip(self._projections, [x, x, x, table], strict=False)
        )
        by_offset = tf.einsum("bthd,shd->bhts", q + self._biases[0], p[0])
        padded = tf.pad(by_offset, [[0, 0], [0, 0], [0, 0], [1, 0]])
        skewed = tf.reshape(padded, [batch, self.HEADS, length + 1, length])[:, :, 1:]
        scores = tf.einsum("bthd,bshd->bhts", q + self._biases[1], k)
        scores += tf.reshape(skewed, [batch, self.HEADS, length, length])
        mixed = tf.einsum("bhts,bshd->bthd", tf.nn.softmax(scores / 6), v)
        return self._projections[4](tf.reshape(mixed, [batch, length, self.WIDTH]))

    def __call__(self, x: Any) -> Any:
        x += 0.5 * self._mlps[0](x)
        x += self._attend(self._norms[0](x))
        value, gate = tf.split(self._gate(self._norms[1](x)), 2, -1)
        x += self._convolution(value * tf.sigmoid(gate))
        return self._norms[2](x + 0.5 * self._mlps[1](x))


def conformer() -> Workload:
    """Speech recognition, from five seconds of samples."""
    strided = [layers.Conv2D(72, 3, 2, "same", activation="relu") for _ in range(2)]
    front = keras.Sequential(
        [
            keras.Input((None, 80)),
            layers.Reshape((-1, 80, 1)),
            *strided,
            layers.Reshape((-1, 20 * 72)),
            layers.Dense(144),
        ]
    )
    first, second, head = _ConformerBlock(), _ConformerBlock(), layers.Dense(256, "log_softmax")
    to_mel = tf.signal.linear_to_mel_weight_matrix(80, 257, 16000).numpy()

    def transcribe(samples: Any) -> Any:
        power = tf.abs(tf.signal.stft(samples, 400, 160, 512)) ** 2
        return head(second(first(front(tf.math.log(power @ to_mel + 1e-6)))))

    return _lazily_built(transcribe, [tf.TensorSpec((None, None), name="x")], [noise((1, 80000))])


def graph_attention() -> Workload:
    """Three rounds of message passing, over 16,000 edges between 2,000 nodes."""

    def one_round() -> Callable[..., Any]:
        message = keras.Sequential([layers.Dense(64, "relu"), layers.Dense(64)])
        score, update, norm = layers.Dense(1), layers.Dense(64, "relu"), layers.LayerNormalization()

        def apply(nodes: Any, senders: Any, receivers: Any) -> Any:
            def by_receiver(reduce: Any, edges: Any) -> Any:
                return reduce(edges, receivers, tf.shape(nodes)[0])

            sent = message(tf.concat([tf.gather(nodes, ends) for ends in (senders, receivers)], -1))
            logits = tf.nn.leaky_relu(score(sent))
            largest = by_receiver(tf.math.unsorted_segment_max, logits)
            shares = tf.exp(logits - tf.gather(largest, receivers))
            shares /= tf.gather(by_receiver(tf.math.unsorted_segment_sum, shares), receivers)
            received = by_receiver(tf.math.unsorted_segment_sum, sent * shares)
            return norm(nodes + update(tf.concat([nodes, received], -1)))

        return apply

    rounds = [one_round() for _ in range(3)]

    def propagate(nodes: Any, *edges: Any) -> Any:
        for each in rounds:
            nodes = each(nodes, *edges)
        return nodes

    ends = [tf.TensorSpec([None], tf.int32, name) for name in ("senders", "receivers")]
    edges = np.random.default_rng(0).integers(0, 2000, (2, 16000), np.int32)
    signature = [tf.TensorSpec((None, 64), name="nodes"), *ends]
    return _lazily_built(propagate, signature, [noise((2000, 64)), *edges])


def diffusion() -> Workload:
    """One denoising step of a U-Net that attends over its pixels, and to a prompt."""
    shapes = {"image": (32, 32, 4), "step": (64,), "prompt": (20, 64)}
    image, step, prompt = inputs = [keras.Input(shape, name=name) for name, shape in shapes.items()]
    embedded_step = layers.Dense(128, "swish")(step)

    def convolved(x: Any, channels: int) -> Any:
        x = keras.activations.swish(layers.GroupNormalization(8)(x))
        return layers.Conv2D(channels, 3, padding="same")(x)

    def block(x: Any, channels: int) -> Any:
        y = convolved(x, channels) + layers.Dense(channels)(embedded_step)[:, None, None]
        shortcut = x if x.shape[-1] == channels else layers.Conv2D(channels, 1)(x)
        return convolved(y, channels) + shortcut

    def transformer(x: Any) -> Any:
        pixels = layers.GroupNormalization(8)(x)
        y = x + layers.MultiHeadAttention(4, 16, attention_axes=(1, 2))(pixels, pixels)
        y = layers.Reshape((-1, 64))(y)
        y += layers.MultiHeadAttention(4, 16)(layers.LayerNormalization()(y), prompt)
        value, gate = keras.ops.split(layers.Dense(512)(layers.LayerNormalization()(y)), 2, -1)
        return layers.Reshape(x.shape[1:])(y + layers.Dense(64)(value * keras.ops.gelu(gate)))

    skip = block(layers.Conv2D(32, 3, padding="same")(image), 32)
    x = layers.Conv2D(64, 3, 2, "same")(skip)
    for _ in range(2):
        x = transformer(block(x, 64))
    x = block(layers.Concatenate()([layers.UpSampling2D()(x), skip]), 32)
    model = keras.Model(inputs, convolved(x, 4))
    signature = [tf.TensorSpec((None, *shape), name=name) for name, shape in shapes.items()]
    example = [noise((2, *shape)) for shape in shapes.values()]
    return Workload(lambda *tensors: model([*tensors]), signature, [example])
