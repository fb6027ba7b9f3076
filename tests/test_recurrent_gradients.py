"""A recurrent layer that trains is one kernel forward and one backward."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, data, weights
from keras import layers
from training_helpers import check_gradients

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked

LOOPS = ("While", "StatelessWhile", "LoopCond")
STACKS = {
    "lstm": lambda: [layers.LSTM(9)],
    "both directions": lambda: [layers.Bidirectional(layers.LSTM(9, return_sequences=True))],
    "gru with dropout": lambda: [layers.GRU(9, dropout=0.3, recurrent_dropout=0.2)],
    "gru that resets first": lambda: [layers.GRU(9, reset_after=False, return_sequences=True)],
    "stacked": lambda: [
        layers.SimpleRNN(7, return_sequences=True),
        layers.LSTM(9, return_state=True),
    ],
}


def sentences(batch, length):
    ids = np.random.default_rng(batch).integers(1, 30, (batch, length), "i")
    return ids * (np.arange(length) <= 2 * np.arange(batch)[:, None])


@pytest.mark.parametrize(
    ("shape", "is_masked", "in_grappler"),
    [((5, 6), True, True), ((None, None), True, False), ((None, 6), False, True)],
)
@pytest.mark.parametrize("name", STACKS)
def test_keras_layers(name, shape, is_masked, in_grappler, grappler):
    def make():
        x = ids = keras.Input(shape[1:], dtype="int32")
        for layer in (
            layers.Embedding(30, 8, "random_normal", mask_zero=is_masked),
            *STACKS[name](),
        ):
            x = layer(x)
        return keras.Model(ids, x)

    batches = [sentences(5, 6), sentences(shape[0] or 1, shape[1] or 1)]
    report = check_gradients(make, batches, shape, grappler if in_grappler else None)
    loops = 2 if name in ("both directions", "stacked") else 1
    assert report.ops_after["_MklRecurrence"] == 2 * loops, report.declined_fusions
    assert not any(report.ops_after[op] for op in (*LOOPS, "TensorListStack"))


def scanned(cell, w):
    def fn(x, first):
        with tf.GradientTape() as tape:
            tape.watch([x, first])
            y = tf.scan(lambda state, item: cell(item + state @ w), x, first)
            loss = tf.reduce_sum(tf.sin(y))
        return y, tape.gradient(loss, [x, first, w])

    return fn


def test_a_cell_of_ones_own_with_a_trained_first_state():
    fn = scanned(lambda x: x * tf.sigmoid(x), tf.Variable(weights(8, 8)))
    x = data(5, 3, 8)
    assert check(fn, x, data(3, 8)).ops["_MklRecurrence"] == 2
    x[2, 1, 4] = np.nan
    assert check(fn, x, data(3, 8)).ops["_MklRecurrence"] == 2


def test_the_gradient_sees_the_weights_that_the_forward_loop_saw():
    first, found = weights(8, 8), []
    inputs = tf.constant(data(5, 3, 8)), tf.constant(data(3, 8))
    for decorate in (tf.function, mkl.function):

        def fn(x, state, w=tf.Variable(first)):  # noqa: B008
            with tf.GradientTape() as tape:
                y = tf.scan(lambda state, item: tf.tanh(item + state @ w), x, state)
            w.assign(w * 3)
            return tape.gradient(y, w)

        function = decorate(fn)
        found.append([function(*inputs), function(*inputs)])
    assert_same(*found)
    assert function.explain(*inputs).report.ops_after["_MklRecurrence"] == 2


def reasons(result):
    return {each.text for each in result.report.declined_fusions if each.rule == "recurrence"}


def test_a_cell_with_another_op_keeps_both_loops():
    result = check(scanned(tf.sin, tf.Variable(weights(8, 8))), data(5, 3, 8), data(3, 8))
    assert not result.ops["_MklRecurrence"]
    assert "the loop's body has a Sin, which the kernel lacks" in reasons(result)


def test_a_state_that_may_be_broadcast_keeps_both_loops():
    fn, shapes = scanned(tf.tanh, tf.Variable(weights(8, 8))), [(5, None, 8), (None, 8)]
    result = check(fn, data(5, 1, 8), data(3, 8), shapes=shapes)
    assert not result.ops["_MklRecurrence"] and reasons(result)


def test_a_second_derivative_is_right():
    w = tf.Variable(weights(8, 8))

    def fn(x, first):
        with tf.GradientTape() as outer:
            loss = tf.reduce_sum(scanned(tf.tanh, w)(x, first)[1][2] ** 2)
        return outer.gradient(loss, w)

    result = check(fn, data(4, 3, 8), data(3, 8))
    assert result.report.rewrites and not result.ops["_MklRecurrence"]
    assert "recurrence" in {each.rule for each in result.report.declined_fusions}
