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
def test_dense_on_three_axes(shape, freeze):
    x = data(2, 5, 12)
    layer = randomised(keras.layers.Dense(12, "gelu"), x)
    assert check(lambda x: layer(x), x, shapes=[shape], freeze=freeze).compute == {
        "_PackedMatMul": 1
    }


def test_dense_on_three_axes_on_native():
    x = data(2, 5, 12)
    layer = randomised(keras.layers.Dense(12, "gelu"), x)
    result = check(lambda x: layer(x), x, shapes=[(None, 5, 12)], freeze=True, target="native")
    assert result.compute == {"_FusedMatMul": 1, "Reshape": 2}


def test_a_reshape_to_other_rows_is_kept():
    w, bias = weights(12, 7), data(7)
    result = check(
        lambda x: tf.reshape(tf.reshape(x, [-1, 12]) @ w, [5, 2, 7]) + bias, data(2, 5, 12)
    )
    assert result.ops["Reshape"] == 2 and result.ops["_MklPackedMatMul"] == 1


@SHAPES
def test_einsum_projections(shape):
    into, bias, back = weights(12, 3, 4), data(3, 4), weights(3, 4, 7)

    def fn(x):
        return tf.einsum(
            "...de,def->...f", tf.sin(tf.einsum("abc,cde->abde", x, into) + bias), back
        )

    result = check(fn, data(2, 5, 12), shapes=[shape])
    assert result.ops["_MklPackedMatMul"] == 2 and not result.nodes("Einsum") + result.nodes("Add")


@pytest.mark.parametrize("equation", ["abc,dc->abd", "abc,cd->adb", "abc,cd->ad", "abc,cc->abc"])
def test_other_einsums_are_not_projections(equation):
    w = weights(12, 12)
    result = check(lambda x: tf.einsum(equation, x, w), data(2, 5, 12), shapes=[(None, 5, 12)])
    assert result.ops["Einsum"] == 1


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
        lambda x: x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 0.01),
        lambda x: (x - tf.reduce_mean(x, -1, True)) / (tf.math.reduce_std(x, -1, True) + 0.1),
    ],
)
def test_other_normalisations_are_not_layer_norms(fn):
    assert not check(fn, data(2, 19, 19) + 3).nodes("LayerNorm")
