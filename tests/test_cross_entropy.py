"""Sparse softmax cross-entropy, with its gradient."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import check, data

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked

KERNEL = "_MklCrossEntropy"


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
