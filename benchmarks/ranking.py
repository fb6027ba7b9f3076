"""Ranking models, and a step of training one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from workload import Workload

NUMBERS, FIELDS, WIDTH, ROWS = 13, 26, 16, 20_000


def _tower(x: Any, *widths: int) -> Any:
    for width in widths:
        x = layers.Dense(width, "relu")(x)
    return x


def _inputs() -> tuple[Any, Any]:
    return keras.Input((NUMBERS,)), keras.Input((FIELDS,), dtype="int32")


def _embedded(ids: Any, fields: range = range(FIELDS), width: int = WIDTH) -> list[Any]:
    return [layers.Embedding(ROWS, width, "random_normal")(ids[:, k]) for k in fields]


def batch_of(size: int) -> list[np.ndarray]:
    random = np.random.default_rng(size)
    return [random.random((size, NUMBERS), "f"), random.integers(0, ROWS, (size, FIELDS), "i")]


def dlrm() -> Any:
    numbers, ids = _inputs()
    dense = _tower(numbers, 512, 256, 64, WIDTH)
    stacked, count = keras.ops.stack([dense, *_embedded(ids)], 1), FIELDS + 1
    square = keras.ops.matmul(stacked, keras.ops.transpose(stacked, (0, 2, 1)))
    below = np.ravel_multi_index(np.tril_indices(count, -1), (count, count))
    pairs = keras.ops.take(keras.ops.reshape(square, (-1, count * count)), below, axis=1)
    top = _tower(layers.concatenate([dense, pairs]), 512, 256)
    return keras.Model([numbers, ids], layers.Dense(1, "sigmoid")(top))


def deepfm() -> Any:
    numbers, ids = _inputs()
    vectors = _embedded(ids)
    stacked = keras.ops.stack(vectors, 1)
    pairs = keras.ops.square(keras.ops.sum(stacked, 1)) - keras.ops.sum(stacked * stacked, 1)
    linear = keras.ops.sum(layers.concatenate(_embedded(ids, width=1)), 1, keepdims=True)
    deep = layers.Dense(1)(_tower(layers.concatenate([*vectors, numbers]), 256, 128))
    logit = linear + 0.5 * keras.ops.sum(pairs, 1, keepdims=True) + deep
    return keras.Model([numbers, ids], keras.ops.sigmoid(logit))


def mmoe() -> Any:
    numbers, ids = _inputs()
    x = layers.concatenate([*_embedded(ids), numbers])
    experts = keras.ops.stack([_tower(x, 128, 64) for _ in range(6)], 1)
    scores = []
    for _ in range(2):
        gate = keras.ops.expand_dims(layers.Dense(6, "softmax")(x), 2)
        scores.append(layers.Dense(1, "sigmoid")(_tower(keras.ops.sum(experts * gate, 1), 32)))
    return keras.Model([numbers, ids], layers.concatenate(scores))


def two_tower() -> Any:
    numbers, ids = _inputs()
    history = layers.GlobalAveragePooling1D()(layers.Embedding(ROWS, 32)(ids[:, 10:]))
    user = layers.concatenate([*_embedded(ids, range(5), 32), history, numbers])
    item = layers.concatenate(_embedded(ids, range(5, 10), 32))
    user, item = (layers.Dense(64)(_tower(x, 256, 128)) for x in (user, item))
    return keras.Model([numbers, ids], keras.ops.sum(user * item, 1, keepdims=True))


def serving(name: str) -> Workload:
    model = {"dlrm": dlrm, "deepfm": deepfm, "mmoe": mmoe, "two_tower": two_tower}[name]()
    signature = [
        tf.TensorSpec((None, NUMBERS), name="numbers"),
        tf.TensorSpec((None, FIELDS), tf.int32, "ids"),
    ]
    examples = [batch_of(1), batch_of(128)]
    return Workload(lambda numbers, ids: model([numbers, ids]), signature, examples)


def sparse_dcn() -> Workload:
    """Bags of strings, hashed, and then cross layers and a tower."""
    random, buckets, width = np.random.default_rng(0), 50_000, FIELDS * WIDTH + NUMBERS

    def variable(*shape: int) -> tf.Variable:
        return tf.Variable(0.05 * random.standard_normal(shape, "f"))

    tables = [variable(buckets, WIDTH) for _ in range(FIELDS)]
    sizes = [*[(width, width)] * 3, (width, 512), (512, 256), (256, 1)]
    dense = [(variable(*size), variable(size[1])) for size in sizes]

    def embed(table: tf.Variable, words: tf.SparseTensor) -> tf.Tensor:
        ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, buckets))
        return tf.nn.safe_embedding_lookup_sparse(table, ids, combiner="mean")

    def call(numbers: tf.Tensor, bags: list[tf.SparseTensor]) -> tf.Tensor:
        y = x = tf.concat([*map(embed, tables, bags), numbers], 1)
        for w, b in dense[:3]:
            y = x * (y @ w + b) + y
        for (w, b), activation in zip(dense[3:], [tf.nn.relu, tf.nn.relu, tf.sigmoid], strict=True):
            y = activation(y @ w + b)
        return y

    def bag(rows: int) -> tf.SparseTensor:
        lengths = random.integers(0, 6, rows)
        words = random.integers(0, 10**6, lengths.sum()).astype(str)
        return tf.RaggedTensor.from_row_lengths(words, lengths).to_sparse()

    bags = [tf.SparseTensorSpec((None, None), tf.string)] * FIELDS
    signature: Any = [tf.TensorSpec((None, NUMBERS), name="numbers"), bags]
    examples: Any = [[batch_of(n)[0], [bag(n) for _ in range(FIELDS)]] for n in (16, 256)]
    return Workload(call, signature, examples)


def training(optimizer: str) -> Workload:
    """One step of dlrm at batch 256."""
    model, updates = dlrm(), keras.optimizers.get(optimizer)
    updates.build(weights := model.trainable_variables)

    def learn(numbers: Any, ids: Any) -> Any:
        with tf.GradientTape() as tape:
            clicks = tf.cast(ids[:, :1] % 2, tf.float32)
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(clicks, model([numbers, ids])))
        updates.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    batch = batch_of(256)
    return Workload(learn, [tf.TensorSpec(x.shape, x.dtype) for x in batch], [batch])
