"""Sizes that are not known until the graph runs."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, check_graph, conv, data, graph_of, image, weights

import tf_mkl_passes as mkl
from tf_mkl_passes.graph import symbols

SEQUENCE = [(None, None, 12)]


def test_polynomials():
    a, b, c = (symbols.fresh() for _ in range(3))
    assert (a + 2) * (a - 2) - a * a == -4
    assert symbols.quotient(12 * a * b + 4 * a, 4 * a) == 3 * b + 1
    assert symbols.quotient(12 * a, 5) is symbols.quotient(a, b) is symbols.quotient(a, 0) is None
    both = symbols.broadcast([a, 1, b])
    assert both == symbols.broadcast([b, both]) != symbols.broadcast([c, both])
    assert symbols.broadcast([a, 7]) == 7 and not symbols.is_size(a - 1)


@pytest.mark.parametrize("shape", [(2, 5, 12), (1, 1, 12), (0, 5, 12), (2, 0, 12)])
@pytest.mark.blocked
def test_a_layer_that_is_asked_for_its_inner_shapes_is_still_one_kernel(shape):
    w, bias = weights(12, 8), data(8)

    def fn(x):
        size = tf.shape(x)
        flat = tf.reshape(x, [-1, 12]) @ w + bias[None]
        y = tf.reshape(flat, [size[0], size[1], 8])
        tf.debugging.assert_equal(tf.shape(y)[:2], size[:2])
        return tf.nn.relu(y), tf.shape(y)[0] * tf.shape(y)[1] + tf.size(y)

    result = check(fn, data(*shape), shapes=SEQUENCE)
    assert result.ops["_MklDense"] == result.ops["Shape"] == 1
    assert not any(result.ops[op] for op in ("Reshape", "Relu", "Assert"))


@pytest.mark.parametrize(("a", "b"), [(3, 1), (1, 3), (3, 3), (0, 1), (1, 0)])
def test_a_size_that_comes_from_broadcasting(a, b, target):
    w = weights(12, 12)

    def fn(x, y):
        total = x @ w + y
        return tf.nn.relu(total), tf.shape(total)

    result = check(fn, data(a, 12), data(b, 12), shapes=[(None, 12)] * 2, target=target)
    assert result.ops["BroadcastArgs"] == 1


def test_an_assertion_that_may_fail_stays(target):
    def fn(x, y):
        tf.debugging.assert_equal(tf.shape(x)[0], tf.shape(y)[0], "unlike")
        return x @ weights(12, 3)

    fast = mkl.function(fn, target, input_signature=[tf.TensorSpec((None, 12))] * 2)
    assert fast(data(2, 12), data(2, 12)).shape == (2, 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="unlike"):
        fast(data(2, 12), data(3, 12))


SHAPED = [
    lambda y: tf.reshape(y, [tf.shape(y)[1], tf.shape(y)[0], 12]),
    lambda y: tf.reshape(y, [tf.shape(y)[0] - 3, 12]),  # that is -1
    lambda y: tf.reshape(y, [tf.shape(y)[0], -1, 4]),
    lambda y: tf.concat([y, y[:, ::2], y[:, 1:]], 1),
    lambda y: tf.tile(tf.pad(y, [[1, 0], [2, 1], [0, 0]]), [2, tf.shape(y)[0], 1]),
    lambda y: y[None, ..., ::-1, None, :][:, 0],
    lambda y: tf.einsum("...ab,...cb->...ca", y, y[:1]),
    lambda y: tf.gather(y, tf.range(1, tf.shape(y)[0]), axis=1),
    lambda y: tf.squeeze(tf.reduce_sum(y[:1], -2, keepdims=True)),
    lambda y: tf.split(tf.transpose(y), 2, 2)[1],
    lambda y: tf.cast(tf.equal(y, y[:, :1]), tf.float32) + tf.zeros_like(y)[:, None],
]


@pytest.mark.parametrize("fn", SHAPED)
def test_each_shape_is_still_the_true_one(fn):
    w = weights(12, 12)

    def sizes(x):
        y = fn(x @ w)
        return y, tf.shape(y) + 0, tf.reshape(y, tf.reverse(tf.shape(y), [0]))

    assert check(sizes, data(2, 5, 12), shapes=SEQUENCE, target="native").report.rewrites


@pytest.mark.parametrize("batch", [2, 0])
@pytest.mark.blocked
def test_unknown_sizes_leave_nothing_stock(batch):
    def fn(x):
        y = tf.transpose(tf.matmul(x, x, transpose_b=True), [0, 2, 1, 3, 4])
        return tf.nn.avg_pool3d(tf.nn.conv3d(x, w, [1] * 5, "SAME"), 2, 2, "SAME"), y

    w = weights(2, 2, 2, 3, 4)
    result = check(fn, data(batch, 3, 4, 5, 3), shapes=[(None, None, None, None, 3)])
    assert result.compute.keys() == {"_Fusion", "_VolumeConv", "_AvgPool3D"}


@pytest.mark.blocked
def test_one_trace_serves_every_size():
    layer = conv(5, 5)
    fast = mkl.function(lambda x: layer(x), input_signature=[tf.TensorSpec((None, None, 3, 5))])
    for size in range(300):
        x = tf.constant(np.full((size % 3, 1 + size, 3, 5), size, np.float32))
        assert_same(layer(x), fast(x))
    assert fast.experimental_get_tracing_count() == 1


def test_a_size_that_tensorflow_would_refuse_to_import_stays_unknown(target):
    def build():
        x = image((None, 4, 4, 5))
        side = tf.size(x) // tf.shape(x)[0] // 80
        y = tf.reshape(conv(5, 5)(x), [-1, side, 16, 5])
        tf.identity(tf.nn.max_pool2d(y, 2, 1, "VALID"), name="y")

    check_graph(graph_of(build), ["y:0"], {"x:0": data(2, 4, 4, 5)}, target=target)


@pytest.mark.parametrize(
    ("second", "shape", "left"),
    [([0, 2, 3, 1], [None] * 4, 0), ([3, 0, 2, 1], [None] * 4, 1), ([0, 2, 3, 1], None, 2)],
)
@pytest.mark.parametrize("batch", [0, 2])
def test_two_transposes_become_one_or_none(second, shape, left, batch):
    """With an unknown rank they stay, since they check it."""

    def fn(x, y):
        return tf.transpose(tf.transpose(tf.sin(x), [0, 3, 1, 2]), second), y @ y

    result = check(fn, data(batch, 3, 4, 5), data(8, 8), shapes=[shape, (8, 8)], target="native")
    assert len(result.nodes("Transpose")) == left


def test_a_transpose_that_has_another_reader_stays_for_that_one():
    def fn(x):
        moved = tf.transpose(x @ x, [2, 0, 1])
        return tf.sin(moved), tf.cos(tf.transpose(moved, [1, 2, 0]))

    assert len(check(fn, data(3, 4, 4)).nodes("Transpose")) == 1
