"""Group, instance and RMS norms; resizing; chains of element-wise ops; tied tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, data, weights
from keras import layers

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels.loader import op_library

pytestmark = pytest.mark.blocked
IMAGE = [(None, None, None, 12)]


def randomised(layer, x):
    layer(x)
    for weight in layer.weights:
        weight.assign(data(*weight.shape))
    return layer


@pytest.mark.parametrize("groups", [1, 3, -1])
@pytest.mark.parametrize("shape", [(2, 9, 70, 12), (1, 1, 1, 12), (2, 5, 12), (0, 2, 2, 12)])
@pytest.mark.parametrize("freeze", [False, True])
def test_keras_group_norm_with_its_activation(groups, shape, freeze):
    layer, x = randomised(layers.GroupNormalization(groups), data(1, *shape[1:])), data(*shape) + 3
    shapes = [(None, *shape[1:])] if freeze or not shape[0] else [(*[None] * (len(shape) - 1), 12)]
    result = check(lambda x: keras.ops.silu(layer(x)), x, shapes=shapes, freeze=freeze)
    (kernel,) = result.nodes("GroupNorm")
    assert kernel.attr["activation"].s == b"Swish" and not result.ops["Mean"]


def by_moments(x, axes=(1, 2)):
    return tf.nn.batch_normalization(
        x, *tf.nn.moments(x, axes, keepdims=True), None, 2.0 + np.arange(12, dtype="f"), 1e-3
    )


def by_weighted_moments(x):
    """As Keras 2 has it."""
    grouped = tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], tf.shape(x)[2], 3, 4])
    ones = tf.reshape(tf.ones_like(x), tf.shape(grouped))
    mean, variance = tf.nn.weighted_moments(grouped, [1, 2, 4], ones, keepdims=True)
    scale = np.float32([[1], [2], [3]])
    return tf.reshape(
        tf.nn.batch_normalization(grouped, mean, variance, None, scale, 1e-3), tf.shape(x)
    )


@pytest.mark.parametrize("fn", [by_moments, by_weighted_moments])
def test_other_spellings(fn):
    assert check(fn, data(2, 5, 7, 12), shapes=IMAGE).ops["_MklGroupNorm"] == 1


def test_a_large_mean_and_a_blank_image():
    def fn(x):
        centred = x - tf.reduce_mean(x, [1, 2], True)
        return centred * tf.math.rsqrt(tf.reduce_mean(centred**2, [1, 2], True) + 1e-3)

    x = np.round(data(2, 8, 8, 12) * 4) + 8192  # stock TensorFlow's mean of these is exact
    x[1] = 0
    assert check(fn, x).compute == {"_GroupNorm": 1}


@pytest.mark.parametrize("axes", [(0, 1, 2), (1,), (2, 3)])
def test_other_axes_are_no_groups(axes):
    result = check(lambda x: by_moments(x, axes), data(2, 5, 12, 12))
    assert not result.ops["_MklGroupNorm"]


def test_strict_and_native_leave_a_group_norm():
    for options in ({"config": "strict"}, {"target": "native"}):
        assert not check(by_moments, data(2, 5, 7, 12), **options).nodes("Norm")


SCALE = np.linspace(-1, 2, 12, dtype="f")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-6) * SCALE,
        lambda x: SCALE * (x / tf.sqrt(tf.reduce_mean(x * x, -1, True) + 1e-6)),
        lambda x: x * (tf.reduce_mean(x**2, -1, True) + 1e-6) ** -0.5,
        lambda x: x * tf.math.reciprocal(tf.sqrt(tf.reduce_mean(x * x, -1, True) + 1e-6)) * SCALE,
    ],
)
def test_rms_norm(fn, target):
    x = data(2, 5, 12) + 100
    x[0, 1] = 0
    result = check(fn, x, shapes=[(None, None, 12)], target=target)
    assert (
        result.compute == {"_RowLayerNorm": 1} if target == "blocked" else not result.nodes("Norm")
    )


@pytest.mark.parametrize("op", [tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor])
@pytest.mark.parametrize("flag", [None, "align_corners", "half_pixel_centers"])
def test_resizing(op, flag):
    def fn(x, size):
        return op(images=x, size=size, **({flag: True} if flag else {}))

    specs = [tf.TensorSpec([None] * 4), tf.TensorSpec([2], tf.int32)]
    fast, hard = mkl.function(fn, input_signature=specs), data(2, 5, 7, 19)
    hard[0, 1, 1], hard[1, :3] = np.inf, 0
    for x in (hard, data(1, 1, 1, 1), data(1, 41, 3, 3)):
        for size in ([5, 7], [1, 1], [10, 21], [3, 40], [123, 2]):
            assert_same(fn(x, size), fast(x, size))
    assert fast(data(0, 2, 2, 3), [4, 4]).shape == (0, 4, 4, 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        fast(hard, [0, 4])
    assert fast.explain().report.ops_after["_MklResize"] == 1


@pytest.mark.parametrize("size", [(5, 40), (31, 23), (64, 3), (1, 1)])
@pytest.mark.parametrize("shape", [(2, 31, 23, 3), (0, 4, 4, 3), (1, 1, 9, 1)])
def test_a_decoded_image_is_resized_from_its_bytes(shape, size):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)

    def fn(x):
        floats = tf.cast(x, tf.float32)
        return [
            tf.image.resize(x, size),
            *(tf.image.resize(floats, size, m) for m in ("bilinear", "nearest")),
        ]

    assert check(fn, pixels, shapes=[[None] * 4]).compute == {"_ResizeBytes": 3}


def test_resizing_that_is_left():
    pixels = np.ones((1, 2, 2, 1), "uint8")
    assert check(lambda x: tf.image.resize(x, [4, 4], "nearest"), pixels).refused(
        "ResizeNearestNeighbor"
    )
    assert check(lambda x: tf.image.resize(x, [4, 4]), np.int16(pixels)).refused("ResizeBilinear")
    for axes in [(1, 3), (1, 1)]:
        result = check(
            lambda x, a=axes: tf.repeat(tf.repeat(x, 2, a[0]), 2, a[1]), data(1, 2, 3, 4)
        )
        assert result.ops["Tile"] == 2


@pytest.mark.parametrize("shape", [(2, 3, 5, 12), (0, 3, 5, 12)])
def test_keras_upsampling(shape):
    result = check(lambda x: layers.UpSampling2D((2, 3))(x), data(*shape), shapes=IMAGE)
    assert result.compute == {"_Resize": 1}


@pytest.mark.parametrize("other", [(4, 60, 12), (4, 1, 12), (60, 1), (12,), (0, 1, 1)])
def test_a_chain_is_one_pass(other):
    def fn(x, y):
        gated = tf.minimum(tf.exp(-tf.abs(x)) * y, tf.sqrt(tf.square(y) + x * x + 1))
        return tf.math.log(tf.abs(gated) + 1) - tf.math.reciprocal(2 + tf.nn.elu(x))

    x = data(*((4, 60, 12) if other[0] else (1, 60, 12)))
    x[0, 0], x[0, 1, 0], x[0, 2, 0] = 0, 1e4, np.inf
    result = check(fn, x, data(*other), shapes=[(None, None, 12), [None] * len(other)])
    assert result.ops["_MklFormula"] >= 1 and result.ops["AddV2"] <= 1


def test_a_small_chain_or_a_blocked_one_is_no_formula():
    def fn(x):
        return tf.exp(x) * x - x

    assert check(fn, data(64, 64)).compute == {"_Formula": 1}
    assert not check(fn, data(4, 4)).ops["_MklFormula"]
    assert not check(fn, data(64, 64), config=mkl.Config(layout="channel_blocked")).ops[
        "_MklFormula"
    ]


def decoder(table):
    def step(i, ids, total):
        logits = tf.matmul(tf.tanh(tf.gather(table, ids)), tf.stack([table]), transpose_b=True)
        return i + 1, tf.argmax(logits, -1, tf.int32), total + tf.reduce_sum(logits)

    return lambda ids: tf.while_loop(lambda i, *_: i < 5, step, (0, ids, 0.0))[1:]


def test_a_tied_table_is_packed_once_and_sees_updates():
    table, ids = tf.Variable(weights(50, 16)), np.int32([[3, 4]])
    fn, fast = decoder(table), mkl.function(decoder(table))
    for _ in range(2):
        expected, before = fn(ids), op_library().handle.tf_mkl_packings()
        assert_same([expected] * 2, [fast(ids), fast(ids)])
        assert op_library().handle.tf_mkl_packings() == before + 1
        table.scatter_add(tf.IndexedSlices(data(1, 16), [3]))
    assert not fast.explain(ids).report.ops_after["ResourceGather"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        fast(np.int32([[3, 50]]))


@pytest.mark.variables
def test_a_table_that_is_written_is_left_and_one_that_is_only_gathered_from_is_read_in_place():
    table, w = tf.Variable(weights(50, 16)), weights(16, 4)

    def written(ids):
        table.scatter_add(tf.IndexedSlices(tf.zeros([1, 16]), [0]))
        return tf.matmul(tf.gather(table, ids), table, transpose_b=True)

    assert check(written, np.int32([3, 4])).ops["ResourceGather"] == 1
    ops = check(lambda ids: tf.gather(table, ids) @ w, np.int32([3, 4])).ops
    assert (ops["_MklLookup"], ops["ReadVariableOp"]) == (1, 0)
