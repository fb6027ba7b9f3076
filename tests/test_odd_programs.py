"""Valid programs in unusual forms, and what a rule's own failure costs."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, conv, data, v1, weights

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked


def attend(q, change):
    return tf.nn.softmax(change(tf.matmul(q[..., :1, :], q, transpose_b=True))) @ q


def test_a_rule_that_fails_costs_only_its_match(monkeypatch, rule_failures):
    def broken(*_):
        raise KeyError("a bug")

    monkeypatch.setattr("tf_mkl_passes.ops.recurrence.lowering.recurrence", broken)
    w, layer = weights(4, 4), conv(4, 4)

    def fn(x):
        return tf.foldl(lambda h, item: tf.tanh(item + h @ w), layer(x)[0], tf.zeros((5, 4)))

    with pytest.warns(mkl.FallbackWarning, match="the rule recurrence failed: KeyError"):
        result = check(fn, data(1, 3, 5, 4))
    assert result.ops["_MklBlockedConv"] and not result.ops["_MklRecurrence"]
    assert [r.rule for r in result.report.refusals if r.code == "failed"] == ["recurrence"]
    rule_failures.clear()


def test_a_captured_int8_tensor():
    stored = tf.constant(np.int8(data(16, 70) * 30))
    result = check(lambda x: x @ (tf.cast(stored, tf.float32) / 64), data(3, 16))
    assert result.report.rewrites and not result.ops["MatMul"]


def test_scores_that_are_squared():
    assert not check(lambda q: attend(q, lambda s: s * s), data(2, 5, 4)).ops["Softmax"]


def test_a_causal_mask_of_one_row_that_a_bias_widens():
    bias = data(3, 6)

    def change(scores):
        return tf.where(tf.linalg.band_part(tf.fill((1, 6), True), -1, 0), scores, -1e9) + bias

    assert not check(lambda q: attend(q, change), data(2, 2, 6, 8)).ops["Softmax"]


@pytest.mark.variables
def test_a_slice_of_flattened_embeddings():
    table = tf.Variable(data(20, 4))

    def fn(ids):
        return tf.tanh(tf.reshape(tf.gather(table, ids), [tf.shape(ids)[0], -1])[:, 2:7])

    for rows in (3, 1):
        assert check(fn, np.int32([[1, 19, 4]] * rows), shapes=[(None, 3)]).ops["_MklLookup"]


@pytest.mark.variables
def test_one_id_that_is_broadcast_against_its_weights():
    table = tf.Variable(data(20, 4))

    def fn(ids, factors, bags):
        return tf.math.segment_sum(tf.gather(table, ids) * tf.expand_dims(factors, 1), bags)

    result = check(fn, np.int32([7]), data(4), np.int32([0, 1, 1, 3]), shapes=[(None,)] * 3)
    assert result.ops["_MklLookup"]


def test_a_loop_with_a_shared_state_on_an_empty_batch():
    w, u = weights(3, 5), weights(5, 5)

    def fn(x):
        def step(state, item):
            return tf.tanh(item @ w + state[0] @ u + state[1]), state[1] * 0.9

        return tf.foldl(step, x, (tf.zeros((tf.shape(x)[1], 5)), tf.ones((1, 5))))

    for batch in (0, 2):
        assert check(fn, data(4, batch, 3), shapes=[(None, None, 3)]).ops["_MklRecurrence"]


def test_a_loop_that_records_a_vector_stays_a_loop():
    w, vector = weights(6, 6), tf.Variable(data(6))

    def fn(x):
        def step(state, item):
            return tf.tanh(item + state[0] @ w), vector + 1

        return tf.scan(step, x, (tf.zeros((2, 6)), tf.zeros(6)))

    assert not check(fn, data(3, 2, 6)).ops["_MklRecurrence"]


def test_an_imported_graph_with_switch_and_merge(target):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            y = v1.placeholder(tf.float32, (None, 6), "x") @ weights(6, 6)
            y = tf.cond(v1.placeholder_with_default(True, ()), lambda: -y, lambda: y)
            for _ in range(6):
                y = tf.tanh(y @ weights(6, 6) + 1)
    finally:
        v1.enable_control_flow_v2()

    def fn(x):
        return tf.graph_util.import_graph_def(graph.as_graph_def(), {"x": x}, [y.name])[0]

    x, fast = data(3, 6), mkl.function(fn, target)
    assert_same(tf.function(fn)(x), fast(x))
    assert fast.explain(x).report.ops_after["Switch"] and fast.explain(x).report.rewrites


@pytest.mark.parametrize("prepare", [lambda x: x / 255, lambda x: tf.abs(x - 1) * 2])
def test_shapes_recorded_for_one_example_are_not_trusted_behind_other_ops(prepare):
    w = weights(6, 6)
    with tf.Graph().as_default() as graph:
        y = tf.nn.relu(v1.placeholder(tf.float32, (1, 6), "x") @ w + 1)
        tf.divide(tf.reduce_sum(y, 0), tf.cast(tf.raw_ops.Shape(input=y)[0], tf.float32), "y")
    graph_def = graph.as_graph_def(add_shapes=True)
    imported = v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])
    model, x = imported.prune("x:0", "y:0"), data(5, 6)
    fast = mkl.function(lambda x: model(prepare(x)), input_signature=[tf.TensorSpec((None, 6))])
    assert_same(tf.reduce_mean(tf.nn.relu(prepare(x) @ w + 1), 0), fast(x))
    assert fast.explain().report.ops_after["_MklDense"]


def test_autograph_leaves_a_decorated_function_alone(caplog):
    w, x = weights(6, 6), data(2, 6)
    inner = mkl.function(lambda x: x @ w)

    @tf.function
    def outer(x):
        return -inner(x)

    with caplog.at_level(logging.WARNING, tf.get_logger().name):
        assert_same(-x @ w, outer(x))
    assert "AutoGraph" not in caplog.text
    assert inner.explain(x).report.ops_after["_MklDense"]
