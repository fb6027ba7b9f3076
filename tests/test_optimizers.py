"""Each of Keras's optimizers takes one pass over a variable and its slots."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, data, graph_of, scheduled, v1
from keras import layers, optimizers
from test_updates import stepped

import tf_mkl_passes as mkl

pytestmark = [pytest.mark.blocked, pytest.mark.variables]

UPDATES = "_MklUpdates"
# Each with the number of kernels for a variable. Lamb and Adafactor sum in between.
OPTIMIZERS = {
    "momentum": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1), 1),
    "adamw": (lambda: optimizers.AdamW(0.01, 0.1, global_clipnorm=0.1, epsilon=1e-3), 1),
    "amsgrad": (lambda: optimizers.Adam(0.01, amsgrad=True, clipnorm=0.1, epsilon=1e-3), 1),
    "rmsprop": (lambda: optimizers.RMSprop(0.01, momentum=0.5, centered=True, epsilon=1e-3), 1),
    "adagrad": (lambda: optimizers.Adagrad(0.1, clipvalue=0.01), 1),
    "adadelta": (lambda: optimizers.Adadelta(1.0, epsilon=1e-3), 1),
    "adamax": (lambda: optimizers.Adamax(0.01, epsilon=1e-3), 1),
    "nadam": (lambda: optimizers.Nadam(0.01, epsilon=1e-3), 1),
    "lion": (lambda: optimizers.Lion(0.01), None),
    "lamb": (lambda: optimizers.Lamb(0.01, epsilon=1e-3), None),
    "adafactor": (lambda: optimizers.Adafactor(0.01), None),
    "ftrl": (lambda: optimizers.Ftrl(0.1, l1_regularization_strength=1e-3), None),
    "average": (lambda: optimizers.Adam(0.01, use_ema=True, epsilon=1e-3), None),
    "accumulation": (
        lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2, epsilon=1e-3),
        None,
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fit_gives_stocks_weights_and_slots(name, grappler):
    (make, each), x, y = OPTIMIZERS[name], data(32, 24), data(32, 40)

    def train():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((24,)), layers.Dense(40, "tanh", kernel_regularizer="l2")]
        )
        model.compile(make(), "mse")
        losses = [model.train_on_batch(x, y) for _ in range(4)]
        return losses, [v.numpy() for v in (*model.weights, *model.optimizer.variables)]

    expected, reports = train(), grappler()
    assert_same(expected, train())
    ops = reports[0].ops_after
    assert ops[UPDATES] and (each is None or ops[UPDATES] == 2 * each)
    assert ops["Pow"] <= 4  # the corrections are worked out once, for all variables


def test_an_old_value_is_kept_for_a_later_step():
    def write(m, g):
        old = m.read_value()
        m.assign_add(g * old, read_value=False)
        m.assign_sub(old * 0.5 + m, read_value=False)
        m.assign(old - m * g, read_value=False)
        return g

    ops = stepped(write, tf.constant(data(200, 17)))[1]
    assert (ops[UPDATES], ops["ReadVariableOp"]) == (1, 0)


def test_a_change_of_another_shape_is_refused():
    def write(m, g):
        m.assign_add(g * 2, read_value=False)
        return m.read_value()

    function, ops = stepped(write, tf.constant(data(200, 17)), shapes=[(None, None)])
    assert ops[UPDATES] == 1
    for shape in ((1, 17), (200, 1), (2, 17)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[200,17\]"):
            function(data(*shape))


def test_a_sum_between_two_writes_splits_them():
    def write(m, g):
        m.assign_add(g * 2, read_value=False)
        m.assign_sub(g / tf.reduce_sum(m * m), read_value=False)
        return g

    assert stepped(write, tf.constant(data(200, 17)))[1][UPDATES] == 2


def test_an_assignment_that_may_change_the_shape_stays_stock():
    variable = tf.Variable(data(3, 4), shape=tf.TensorShape(None))

    @mkl.function
    def step(x):
        with tf.name_scope("gradient_tape"):
            gradient = -x
        variable.assign(gradient * tf.reduce_sum(variable) + variable[0, 0])

    step(x := tf.constant(data(60, 70)))
    assert variable.numpy().shape == (60, 70) and not step.explain(x).report.ops_after[UPDATES]


def test_one_variable_passed_twice_gets_both_writes():
    found, first, x = [], data(40, 30), tf.constant(data(40, 30))
    for decorate in (tf.function, mkl.function):

        def step(a, b, x):
            with tf.name_scope("gradient_tape"):
                change = -x * x
            for handle in (a, b):
                tf.raw_ops.AssignAddVariableOp(resource=handle, value=change * 2)

        variable = tf.Variable(first)
        (function := decorate(step))(variable.handle, variable.handle, x)
        found.append(variable.numpy())
    assert_same(*found)
    assert function.explain(variable.handle, variable.handle, x).report.ops_after[UPDATES]


def test_writes_that_a_session_runs_by_name_stay_apart():
    def build():
        x = v1.placeholder(tf.float32, (8, 9), "x")
        with tf.name_scope("gradient_tape"):
            gradient = -x * x
        for name in "ab":
            tf.Variable(np.ones((8, 9), "f")).assign_add(gradient * 2, name=name, read_value=False)

    nodes = scheduled(graph_of(build), ["a", "b"]).nodes(UPDATES)
    assert [node.attr["num_variables"].i for node in nodes] == [1, 1]


def test_a_sparse_gradient_stays_sparse_through_a_global_norm(grappler):
    ids, y = np.arange(64).reshape(16, 4) % 9, data(16, 4, 8)

    def train():
        keras.utils.set_random_seed(0)
        table = [keras.Input((4,), dtype="int32"), layers.Embedding(500, 8), layers.Dense(8)]
        model = keras.Sequential(table)
        model.compile(optimizers.AdamW(0.01, global_clipnorm=1e-3, epsilon=1e-3), "mse")
        return [model.train_on_batch(ids, y) for _ in range(3)], model.get_weights()

    expected, reports = train(), grappler()
    assert_same(expected, train())
    # The update reads the sparse gradient, and the norm spreads out only one number for each row.
    inputs = [each.input_shapes for each in reports[0].rewrites if each.op == UPDATES]
    assert any((64, 8) in shapes for shapes in inputs) and not any(
        (500, 8) in shapes for shapes in inputs
    )
    assert reports[0].simplifications["sum-sparse-rows"] == 1
