"""Attention, as each library writes it."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, data, weights

pytestmark = pytest.mark.blocked
HEADS, DEPTH = 3, 4
WIDTH = HEADS * DEPTH
PROJECTIONS = np.random.default_rng(0).normal(0, 0.3, (3, WIDTH, WIDTH)).astype("f")


def heads_of(x):
    def split(w):
        y = tf.reshape(tf.tensordot(x, w, 1) + w[0], [tf.shape(x)[0], -1, HEADS, DEPTH])
        return tf.transpose(y, [0, 2, 1, 3])

    return map(split, PROJECTIONS)


def softmax(scores):
    return tf.nn.softmax(scores + 1e-9)


def bert(x, mask):
    q, k, v = heads_of(x)
    return softmax(tf.matmul(q, k, transpose_b=True) / 2 + (1 - mask[:, None, None]) * -1e4) @ v


def distilbert(x, mask):
    q, k, v = heads_of(x)
    return softmax(tf.matmul(q * 0.5, k, transpose_b=True) - 1e30 * (1 - mask[:, None, None])) @ v


def gpt2(x, mask):
    q, k, v = heads_of(x)
    scores = tf.matmul(q, k, transpose_b=True) / 2
    rows, keys = tf.shape(scores)[2], tf.shape(scores)[3]
    seen = tf.cast(tf.range(rows)[:, None] >= tf.range(keys) - keys + rows, tf.float32)
    return softmax(scores * seen - 1e4 * (1 - seen) + (1 - mask[:, None, None]) * -1e4) @ v


def t5(x, mask):
    q, k, v = heads_of(x)
    places = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)
    bias = tf.abs(places[:, None] - places) * np.float32([-0.1, -0.2, 0.3])[:, None, None]
    return softmax(tf.einsum("bnqd,bnkd->bnqk", q, k) + bias + (1 - mask[:, None, None]) * -1e9) @ v


def whisper(x, mask):
    batch, length = tf.shape(x)[0], tf.shape(x)[1]
    q, k, v = (tf.reshape(each, [batch * HEADS, length, DEPTH]) for each in heads_of(x))
    scores = tf.matmul(q, k, transpose_b=True)
    tf.debugging.assert_equal(tf.shape(scores), [batch * HEADS, length, tf.shape(k)[1]])
    scores = tf.reshape(scores, [batch, HEADS, length, length]) + (1 - mask[:, None, None]) * -1e9
    mixed = softmax(tf.reshape(scores, [batch * HEADS, length, length])) @ v
    return tf.transpose(tf.reshape(mixed, [batch, HEADS, length, DEPTH]), [0, 2, 1, 3])


def rotary_with_a_cache(x, mask):
    angles = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None] * [1, 0.1, 1, 0.1]

    def turned(y):
        return y * tf.cos(angles) + tf.concat([-y[..., 2:], y[..., :2]], -1) * tf.sin(angles)

    q, k, v = heads_of(x)
    cache = tf.ones([tf.shape(x)[0], HEADS, 2, DEPTH])
    k, v = tf.concat([cache, turned(k)], 2), tf.concat([cache, v], 2)
    hidden = tf.pad(mask, [[0, 0], [2, 0]], constant_values=1)[:, None, None] < 0.5
    return softmax(tf.where(hidden, -1e9, tf.matmul(turned(q), k, transpose_b=True))) @ v


FORMS = [bert, distilbert, gpt2, t5, whisper, rotary_with_a_cache]


def padded(batch, length):
    return data(batch, length, WIDTH), (np.arange(length) <= 2 * np.arange(batch)[:, None]).astype(
        "f"
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [(3, 21), (1, 1), (0, 4)])
@pytest.mark.parametrize("known", [False, True])
def test_each_form_is_two_kernels(form, size, known):
    shapes = None if known and size[0] else [(None, None, WIDTH), (None, None)]
    result = check(form, *padded(*size), shapes=shapes)
    assert result.ops["_MklAttention"] == 1 and max(result.dense_groups) == 3
    assert not result.nodes("Softmax") + result.nodes("MatMul") + result.nodes("Einsum")
    assert form is rotary_with_a_cache or not result.nodes("Transpose")


@pytest.mark.parametrize("form", FORMS)
def test_under_enable(form, grappler):
    inputs = padded(3, 21)
    expected, reports = form(*map(tf.constant, inputs)), grappler()
    specs = [tf.TensorSpec((None, None, WIDTH)), tf.TensorSpec((None, None))]
    assert_same(expected, tf.function(form, input_signature=specs, autograph=False)(*inputs))
    assert reports[0].ops_after["_MklAttention"] == 1


@pytest.mark.parametrize("form", [bert, whisper])
def test_gradients_are_right(form):
    def step(x, mask):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(form(x, mask)))
        return tape.gradient(loss, x)

    result = check(step, *padded(3, 7), shapes=[(None, None, WIDTH), (None, None)])
    assert (
        result.report.rewrites and not result.ops["_MklAttention"]
    )  # the gradient reads the scores


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("shape", [(2, 9, 12), (None, None, 12)])
def test_a_causal_mask_and_shared_heads_are_never_stored(grouped, shape):
    x, mask = data(2, 9, 12), np.arange(9) < np.array([[9], [4]])
    layer = (
        keras.layers.GroupQueryAttention(4, 6, 2)
        if grouped
        else keras.layers.MultiHeadAttention(3, 4)
    )
    layer(x, x)
    result = check(
        lambda x, mask: layer(x, x, value_mask=mask, use_causal_mask=True),
        x,
        mask,
        shapes=[shape, shape[:2]],
    )
    (kernel,) = result.nodes("_MklAttention")
    assert sorted(kernel.attr["masks"].list.s) == [b"Causal", b"Select"]
    assert kernel.attr["repeats"].list.i == [3, 3] * grouped
    assert not any(result.ops[op] for op in ("Tile", "Cumsum", "MatrixBandPart", "LogicalAnd"))


@pytest.mark.parametrize(
    "mask",
    [
        lambda n: tf.linalg.band_part(tf.fill([n, n], True), 2, 0),
        lambda n: tf.linalg.band_part(tf.fill([n, n], True), -1, 1),
        lambda n: tf.linalg.band_part(tf.fill([n, n], True), -1, 0)[::-1],
        lambda n: tf.linalg.band_part(tf.fill([1, n], True), -1, 0),
        lambda n: tf.linalg.band_part(tf.fill([n, n], True), -1, 0)[:, None],
    ],
)
def test_other_masks_are_not_causal(mask):
    def fn(x):
        scores = tf.matmul(x, x, transpose_b=True)
        return tf.nn.softmax(tf.where(mask(tf.shape(x)[1]), scores, -1e9)) @ x

    (kernel,) = check(fn, data(5, 5, 4), shapes=[(None, None, 4)]).nodes("_MklAttention")
    assert kernel.attr["masks"].list.s == [b"Select"]


def in_groups(q, k, v, mask, view=lambda mask: mask[:, None, None], joined=(6, 4)):
    batch, length = tf.shape(q)[0], tf.shape(q)[1]
    scores = tf.einsum("btkgh,bskh->bkgts", tf.reshape(q * 0.5, [batch, length, 2, 3, 4]), k)
    seen = view(mask)
    weights = tf.where(seen, tf.nn.softmax(tf.where(seen, scores, -1e9)), 0.0)
    return tf.reshape(tf.einsum("bkgts,bskh->btkgh", weights, v), [batch, length, *joined])


@pytest.mark.parametrize("size", [(3, 5, 9), (1, 1, 1), (0, 2, 3)])
def test_queries_in_groups_on_an_axis_of_their_own(size):
    batch, rows, keys = size
    inputs = data(batch, rows, 6, 4), *data(2, batch, keys, 2, 4), data(*size) > 0
    shapes = [(None, None, 6, 4), *[(None, None, 2, 4)] * 2, (None,) * 3]
    result = check(in_groups, *inputs, shapes=shapes)
    assert result.ops["_MklAttention"] == 1 and not result.nodes("Einsum") + result.nodes("Mul")


@pytest.mark.parametrize("change", [{"view": lambda mask: mask[:, None]}, {"joined": (4, 6)}])
def test_groups_stay_apart_under_their_own_masks_or_another_reshape(change):
    inputs = data(2, 5, 6, 4), *data(2, 2, 5, 2, 4), data(2, 5, 5) > 0
    assert not check(lambda *args: in_groups(*args, **change), *inputs).ops["_MklAttention"]


def test_masks_that_are_refused():
    def two_fills(x, a, b):
        scores = tf.where(a > 0, tf.matmul(x, x, transpose_b=True), -1.0)
        return tf.nn.softmax(tf.where(b > 0, scores, -2.0)) @ x

    def subtracted_from(x, a, b):
        return tf.nn.softmax(a - tf.matmul(x, x, transpose_b=True)) @ x

    def another_axis(x, a, b):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) + a[None, None]) @ x

    for fn in (two_fills, subtracted_from, another_axis):
        result = check(fn, data(2, 5, 4), *data(2, 5, 5))
        assert not result.ops["_MklAttention"] and result.ops["_MklRowSoftmax"] == 1


def test_projections_see_updates_and_layers_on_other_inputs_stay_apart():
    w = [tf.Variable(weights(4, 4)) for _ in range(3)]

    def fn(x, y):
        return tf.nn.softmax(tf.matmul(y @ w[0], x @ w[1], transpose_b=True)) @ tf.tanh(x @ w[2])

    for _ in range(2):
        result = check(fn, *data(2, 2, 5, 4))
        assert result.dense_groups == [1, 2]
        w[1].assign(weights(4, 4))


def test_under_enable_after_tensorflow_has_fused_the_scale():
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_under_enable[distilbert]"]
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "1 passed" in done.stdout, done.stdout


def test_a_softmax_between_dense_layers_is_not_called_attention():
    w = weights(4, 4)
    result = check(lambda x: tf.nn.softmax(x @ w) @ w, data(2, 5, 4))
    assert not [each for each in result.report.declined_fusions if each.rule == "attention"]
