"""Dense layers on higher ranks, layer norm and attention."""

import keras
import pytest
import tensorflow as tf
from helpers import check, data, weights

SHAPES = pytest.mark.parametrize("shape", [(2, 5, 12), (None, 5, 12), (None, None, 12)])


def randomised(layer, *inputs):
    layer(*inputs)
    for weight in layer.weights:
        weight.assign(weights(*weight.shape))
    return layer


@SHAPES
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.blocked
def test_dense_on_three_axes(shape, freeze):
    x = data(2, 5, 12)
    layer = randomised(keras.layers.Dense(12, "gelu"), x)
    assert check(lambda x: layer(x), x, shapes=[shape], freeze=freeze).compute == {"_Dense": 1}


def test_dense_on_three_axes_on_native():
    x = data(2, 5, 12)
    layer = randomised(keras.layers.Dense(12, "gelu"), x)
    result = check(lambda x: layer(x), x, shapes=[(None, 5, 12)], freeze=True, target="native")
    assert result.compute == {"_FusedMatMul": 1, "Reshape": 2}


@pytest.mark.blocked
def test_a_reshape_to_other_rows_is_kept():
    w, bias = weights(12, 7), data(7)
    result = check(
        lambda x: tf.reshape(tf.reshape(x, [-1, 12]) @ w, [5, 2, 7]) + bias, data(2, 5, 12)
    )
    assert result.ops["Reshape"] == 2 and result.ops["_MklDense"] == 1


@SHAPES
@pytest.mark.blocked
def test_einsum_projections(shape):
    into, bias, back = weights(12, 3, 4), data(3, 4), weights(3, 4, 7)

    def fn(x):
        return tf.einsum(
            "...de,def->...f", tf.sin(tf.einsum("abc,cde->abde", x, into) + bias), back
        )

    result = check(fn, data(2, 5, 12), shapes=[shape])
    assert result.ops["_MklDense"] == 2 and not result.nodes("Einsum")
    assert not result.nodes("Add") or shape.count(None) > 1


@pytest.mark.parametrize("equation", ["abc,cd->adb", "abc,cd->ad", "abc,cc->abc"])
@pytest.mark.blocked
def test_other_einsums_are_not_projections(equation):
    w = weights(12, 12)
    result = check(lambda x: tf.einsum(equation, x, w), data(2, 5, 12), shapes=[(None, 5, 12)])
    assert result.ops["_MklEinsum"] + result.ops["_MklFusion"] == 1


@pytest.mark.parametrize(
    ("equation", "shape"),
    [("abcd,ecd->abe", (7, 3, 4)), ("abcd,dec->abe", (4, 7, 3)), ("abcd,fde->abcef", (2, 4, 5))],
)
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.blocked
def test_weights_with_their_axes_in_any_order_make_a_projection(equation, shape, live):
    w = tf.Variable(weights(*shape)) if live else weights(*shape)
    result = check(lambda x: tf.einsum(equation, x, w), data(2, 5, 3, 4), shapes=[(None, 5, 3, 4)])
    assert result.ops["_MklDense"] == 1 and not result.nodes("Transpose")


@pytest.mark.blocked
def test_a_transposed_live_table_is_read_where_it_lies():
    table = tf.Variable(weights(9, 4))
    assert check(lambda x: x @ tf.transpose(table), data(2, 5, 4)).compute == {"_Dense": 1}


def moments_norm(x, scale, bias):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), bias, scale, 0.01)


def textbook_norm(x, scale, bias):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2, -1, keepdims=True) + 0.01) * scale + bias


@pytest.mark.parametrize("norm", [moments_norm, textbook_norm])
def test_layer_norm(norm, target):
    scale, bias = data(2, 19)
    result = check(lambda x: norm(x, scale, bias), data(2, 5, 19) + 3, target=target)
    assert list(result.compute) == ["_RowLayerNorm" if target == "blocked" else "_LayerNorm"]


@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False, "epsilon": 1e-12}])
def test_keras_layer_norm(options, target):
    x = data(2, 5, 19) + 3
    layer = randomised(keras.layers.LayerNormalization(**options), x)
    result = check(lambda x: layer(x), x, target=target)
    assert len(result.compute) == len(result.nodes("LayerNorm")) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.nn.batch_normalization(
            x, *tf.nn.moments(x, [1], keepdims=True), None, None, 0.01
        ),
        lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x * x * x, -1, keepdims=True) + 0.01),
        lambda x: (x - tf.reduce_mean(x, -1, True)) / (tf.math.reduce_std(x, -1, True) + 0.1),
    ],
)
def test_other_normalisations_are_not_layer_norms(fn):
    assert not check(fn, data(2, 19, 19) + 3).nodes("LayerNorm")


@pytest.mark.parametrize("dropout", [0.0, 0.1])  # Keras spells the two differently
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.blocked
def test_keras_attention(dropout, masked):
    x, memory, mask = data(2, 53, 12), data(2, 7, 12), data(2, 53, 7) > -0.5
    mask[0, 1] = False
    layer = randomised(keras.layers.MultiHeadAttention(3, 5, 19, dropout=dropout), x, memory)

    def fn(x, memory, mask):
        return layer(x, memory, attention_mask=mask if masked else None)

    result = check(fn, x, memory, mask, freeze=True)
    assert result.ops["_MklAttention"] == 1
    assert result.dense_groups == [1, 1, 2]  # the query, the result, and the keys with the values
    assert not result.nodes("Einsum") + result.nodes("Softmax")


def transposing_attention(q, k, v, bias):
    q, k, v = (tf.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
    weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 3.0 + bias)
    return tf.transpose(weights @ v, [0, 2, 1, 3]), weights


@pytest.mark.parametrize(
    ("q", "k", "bias"),
    [
        ((2, 100, 1, 4), (2, 9, 1, 4), (2, 1, 1, 9)),
        ((2, 5, 3, 4), (1, 9, 1, 4), (1, 3, 5, 1)),
        ((1, 1, 3, 4), (1, 9, 3, 4), (2, 1, 5, 9)),
        ((2, 0, 3, 4), (2, 9, 3, 4), (1, 1, 1, 9)),
        ((2, 5, 3, 4), (2, 0, 3, 4), (1, 1, 1, 1)),
    ],
)
@pytest.mark.blocked
def test_attention_with_transposes_broadcasts_and_unknown_sizes(q, k, bias):
    inputs = data(*q), data(*k), data(*k), data(*bias)
    result = check(lambda *xs: transposing_attention(*xs)[0], *inputs, shapes=[[None] * 4] * 4)
    assert result.compute == {"_Attention": 1}


@pytest.mark.parametrize("options", [{}, {"config": "strict"}])
@pytest.mark.blocked
def test_attention_that_cannot_be_fused(options):
    def fn(*inputs):
        output, weights = transposing_attention(*inputs)
        return output if options else (output, weights)

    result = check(fn, *data(3, 2, 5, 3, 4), data(5), **options)
    assert not result.ops["_MklAttention"]
    assert result.ops["_MklFusedAttention"] == bool(options)  # which keeps the order of the ops


@pytest.mark.blocked
def test_a_row_masked_whole_with_minus_infinity_is_zero():
    def fn(q, k, v, mask):
        scores = tf.where(mask, tf.matmul(q, k, transpose_b=True), -float("inf"))
        return tf.where(mask, tf.nn.softmax(scores), 0.0) @ v

    mask = data(5, 5) > 0
    mask[2] = False
    assert check(fn, *data(3, 2, 3, 5, 4), mask).ops["_MklAttention"] == 1
