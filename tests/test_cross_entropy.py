"""Softmax cross-entropy, with its gradient."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, data

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked

KERNEL = "_MklSoftmaxLoss"


def with_gradient(weigh=lambda losses: losses):
    def fn(logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_mean(weigh(losses))
        return losses, tape.gradient(loss, logits)

    return fn


def factors(result):
    (node,) = result.nodes(KERNEL)
    return node.attr["num_factors"].i


@pytest.mark.parametrize("shape", [(1, 1), (0, 4), (7, 3), (40, 4001)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_loss_and_its_weighed_gradient(shape, offset):
    labels, weights = np.arange(shape[0]) * 97 % shape[1], np.arange(shape[0], dtype="f") % 3
    result = check(
        with_gradient(lambda x: x * weights), 5 * data(*shape) + np.float32(offset), labels
    )
    assert factors(result) == 1


def test_logits_that_are_not_finite():
    logits = data(6, 19)
    logits[0, 3], logits[1, 1], logits[2, 5], logits[3, 3], logits[4] = (
        np.nan,
        np.inf,
        *[-np.inf] * 3,
    )
    assert check(with_gradient(), logits, np.arange(6, dtype="i")).ops[KERNEL] == 1


def test_a_factor_that_follows_from_the_loss_stays_outside():
    assert factors(check(with_gradient(tf.square), data(9, 5), np.arange(9) % 5)) == 0


def test_it_refuses_what_stock_does():
    signature = [tf.TensorSpec((None, None)), tf.TensorSpec([None], tf.int32)]
    stock, ours = (
        d(with_gradient(), input_signature=signature) for d in (tf.function, mkl.function)
    )
    assert ours.explain().report.ops_after[KERNEL] == 1
    for shape, labels in (((2, 3), [0, 3]), ((2, 3), [-1, 0]), ((2, 3), [0]), ((2, 0), [0, 0])):
        for function in (stock, ours):
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(data(*shape), np.int32(labels))


def test_what_stays_stock():
    logits, labels = data(9, 5), np.arange(9) % 5
    assert not check(with_gradient(), np.float64(logits), labels).ops[KERNEL]
    config = mkl.Config(remove_ops=["SparseSoftmaxCrossEntropyWithLogits"])
    assert not check(with_gradient(), logits, labels, config=config).ops[KERNEL]


def with_layer(layer, loss=tf.nn.sparse_softmax_cross_entropy_with_logits, gives_logits=False):
    def fn(x, labels):
        with tf.GradientTape() as tape:
            tape.watch(x)
            losses = loss(labels, logits := layer(x))
            mean = tf.reduce_mean(losses)
        gradients = tape.gradient(mean, [x, *tape.watched_variables()])
        return losses, gradients, [logits] * gives_logits

    return fn


def layer_inputs(result):
    (node,) = result.nodes(KERNEL)
    return node.attr["layer_inputs"].i


@pytest.mark.parametrize("rows", [(0,), (1,), (3, 5), (4, 97)])
@pytest.mark.parametrize("is_known", [True, False])
def test_it_joins_the_last_layer(rows, is_known):
    w, bias = tf.Variable(data(12, 301)), tf.Variable(data(301) + 100)
    x, labels = data(*rows, 12), np.arange(np.prod(rows)).reshape(rows) * 97 % 301
    shapes = None if is_known else [(None, *x.shape[1:]), (None, *rows[1:])]
    fn = with_layer(lambda x: tf.nn.bias_add(x @ w, bias))
    assert layer_inputs(check(fn, x, labels, shapes=shapes)) == 2


def test_it_joins_a_tied_table_and_sees_its_updates():
    table, given = tf.Variable(data(301, 12)), (data(9, 12), np.arange(9))
    fn = with_layer(lambda x: tf.matmul(x, table, transpose_b=True))
    assert layer_inputs(check(fn, *given)) == 1
    ours = mkl.function(fn)
    for _ in range(2):
        assert_same(fn(*map(tf.constant, given)), ours(*given))
        table.assign(data(301, 12))


def test_a_layer_stays_outside_if_its_output_is_needed_or_activated():
    w, given = tf.Variable(data(12, 31)), (data(9, 12), np.arange(9))
    for fn in (
        with_layer(lambda x: x @ w, gives_logits=True),
        with_layer(lambda x: tf.tanh(x @ w)),
    ):
        assert layer_inputs(check(fn, *given)) == 0


@pytest.mark.parametrize("offset", [0, 1e4, np.inf])
def test_labels_that_are_probabilities(offset):
    def loss(labels, logits):
        return tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=labels)[0]

    w, labels = tf.Variable(data(12, 31)), np.float32(np.eye(31)[:9] * 0.9 + 0.1 / 31)
    logits = data(9, 31)
    logits[::2, 3:] -= offset
    assert check(with_layer(tf.identity, loss), logits, labels).ops[KERNEL] == 1
    assert layer_inputs(check(with_layer(lambda x: x @ w, loss), data(9, 12), labels)) == 1
    assert not check(with_layer(tf.identity, loss), logits, labels[:1]).ops[KERNEL]
