"""A repeated eager call skips tf.function's dispatch, and must behave as if it had not."""

import collections
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, conv, data, python, weights
from lookup_forms import bags, specs_of

import tf_mkl_passes as mkl
from tf_mkl_passes.tf_private.modules import cancellation, polymorphic_function, tracing_compilation
from tf_mkl_passes.tf_private.runtime import plain_runtime

W = weights(4, 4)
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def dispatches(monkeypatch):
    """Grows with each call of ours that goes the long way."""
    calls, original = [], polymorphic_function.Function.__call__

    def counted(self, /, *args, **kwargs):
        calls.extend([self] * hasattr(self, "explain"))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(polymorphic_function.Function, "__call__", counted)
    return calls


@pytest.fixture
def plain_dispatches(monkeypatch):
    """Grows with each call of a plain tf.function that goes the long way."""
    calls, original = [], tracing_compilation.call_function
    monkeypatch.setattr(
        tracing_compilation, "call_function", lambda *args: calls.append(1) or original(*args)
    )
    return calls


def tensors(count, rows=2):
    return [tf.constant(data(rows, 4)) for _ in range(count)]


def nested(x, more, scale=2.0, *, bias=None):
    y = (x - more["b"][0] * 3 + more["a"].right * 5 - more["a"].left) @ W * scale
    return {"z": y, "a": y if bias is None else y + bias}


def test_nests_keywords_and_defaults(dispatches):
    ours, stock = mkl.function(nested), tf.function(nested)

    def calls():
        x, a, b, c, bias = tensors(5)
        yield (x, {"b": [a], "a": Pair(b, c)}), {}
        yield (x, {"a": Pair(b, c), "b": [a]}), {}
        yield (x, {"a": Pair(b, c), "b": (a,)}, 3.0), {"bias": bias}
        yield (), {"bias": bias, "more": {"a": Pair(b, c), "b": [a]}, "x": x.numpy()}
        yield (x, {"b": [a], "a": Pair(b, c)}), {"scale": 3}

    for _ in range(3):
        dispatches.clear()
        for args, kwargs in calls():
            expected, actual = stock(*args, **kwargs), ours(*args, **kwargs)
            assert_same(expected, actual)
            assert [*expected] == [*actual]
    assert not dispatches
    assert ours.experimental_get_tracing_count() == stock.experimental_get_tracing_count()


def test_one_tensor_passed_twice_and_then_two(dispatches):
    function, (x, y) = mkl.function(lambda a, b: (a @ W - b, [b])), tensors(2)
    for pair in [(x, x)] * 3 + [(x, y), (y, x)]:
        dispatches.clear()
        assert_same((pair[0] @ W - pair[1], [pair[1]]), function(*pair))
    assert not dispatches


def test_what_retraces_tf_function_retraces_this():
    def fn(x, flag):
        return tf.cast(x, tf.float32) @ W * float(type(flag) is bool) + x.shape[0]

    ours, stock = mkl.function(fn), tf.function(fn)
    cases = [
        (*tensors(1), 1),
        (*tensors(1), 2),
        (*tensors(1, 3), 2),
        (tf.ones((2, 4), tf.int32), 2),
        (*tensors(1), "a"),
        (*tensors(1), None),
    ]
    for args in cases * 3:
        assert_same(stock(*args), ours(*args))
    assert ours.experimental_get_tracing_count() == stock.experimental_get_tracing_count()


@pytest.mark.parametrize("ragged", [False, True])
def test_a_signature_takes_new_sizes_the_short_way_and_refuses_wrong_ones(ragged, dispatches):
    table, random = data(23, 4), np.random.default_rng(0)

    def fn(features):
        return tf.nn.safe_embedding_lookup_sparse(table, features["ids"]) + features["dense"]

    def case(rows, width=4):
        return {"ids": bags(random, rows, ragged)[0], "dense": tf.constant(data(rows, width))}

    function = mkl.function(fn, input_signature=[specs_of(case(2))])
    function(case(2)), function(case(2)), dispatches.clear()
    for rows in range(1, 300, 7):
        assert_same(fn(x := case(rows)), function(x))
    assert not dispatches
    for wrong in (case(2, 1), case(2) | {"dense": tf.ones(4)}, case(2) | {"more": tf.ones(4)}):
        with pytest.raises((TypeError, ValueError)):
            function(wrong)


def test_a_sparse_tensors_shape_retraces_without_a_signature():
    function = mkl.function(lambda x: tf.ones((x.shape[1], 4)) @ W)
    for width in (2, 2, 2, 3, 2):
        assert function(tf.SparseTensor([[0, 0]], [1.0], [1, width])).shape == (width, 4)


def test_casts_and_tensor_defaults_stay_with_tf_function():
    default = tf.constant(data(2, 4))
    casting = mkl.function(lambda x: x @ W, input_signature=[tf.TensorSpec((None, 4))])
    defaulting = mkl.function(lambda x, y=default: x @ W + y)
    for _ in range(3):
        x = data(2, 4)
        assert_same(x @ W, casting(np.float64(x)))
        assert_same(x @ W, casting(x.tolist()))
        assert_same(x @ W + default, defaulting(tf.constant(x)))


def test_tapes_and_eager_mode_after_the_short_way():
    ran, (x,) = [], tensors(1)
    function = mkl.function(lambda x: (ran.append(1), tf.tanh(x @ W))[1])
    function(x), function(x), function(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    assert_same((1 - y**2) @ W.T, tape.gradient(y, x))
    with tf.autodiff.ForwardAccumulator(x, x) as forward:
        again = function(x)
    assert_same((1 - y**2) * (x @ W), forward.jvp(again))
    ran.clear()
    tf.config.run_functions_eagerly(True)
    try:
        function(x)
    finally:
        tf.config.run_functions_eagerly(False)
    assert ran


@pytest.mark.blocked
@pytest.mark.parametrize("freeze", [False, True])
def test_a_lone_program_runs_without_the_runtime(freeze):
    layer, w = conv(3, 4), tf.Variable(weights(36, 2))

    def fn(x):
        return tf.squeeze(tf.expand_dims(tf.reshape(layer(x), (-1, 36)) @ w, 0), 0)

    function = mkl.function(fn, freeze=freeze, input_signature=[tf.TensorSpec((None, None, 3, 3))])
    inputs = [tf.constant(data(batch, 3, 3, 3)) for batch in (1, 5, 2) * 30]
    with ThreadPoolExecutor(8) as pool:
        assert_same([*map(fn, inputs)], results := [*pool.map(function, inputs)])
    assert results[-1].device == inputs[0].device
    with pytest.raises(tf.errors.InvalidArgumentError, match="reshape"):
        function(tf.ones((1, 2, 3, 3)))
    body = weakref.ref(function.get_concrete_function()._eager_body)
    assert body()._direct
    del function
    gc.collect()
    assert body() is None
    assert_same(fn(inputs[-1]), results[-1])


@pytest.mark.blocked
def test_with_asynchronous_ops():
    script = """
        import tensorflow as tf, tf_mkl_passes as mkl
        tf.config.experimental.set_synchronous_execution(False)
        w = tf.Variable(tf.zeros((300, 300)))
        function = mkl.function(lambda x: x @ w)
        for step in range(1, 20):
            w.assign_add(tf.ones((300, 300)))
            assert function(tf.ones((300, 300)) @ tf.eye(300))[0, 0] == 300 * step
    """
    python(script)


def test_enable_calls_the_functions_that_it_rewrites_directly(grappler, plain_dispatches):
    w, (x,) = tf.Variable(W), tensors(1)

    def layer(x):
        return tf.tanh(x @ w + 1) @ w

    rewritten, untouched = tf.function(layer), tf.function(lambda x: x + 1)
    reports = grappler("auto")
    for _ in range(3):
        rewritten(x), untouched(x)
    plain_dispatches.clear()
    w.assign(W * 2)
    assert_same(layer(x), rewritten(x))
    assert not plain_dispatches and len(reports) == 1
    assert_same(x + 1, untouched(x))
    assert len(plain_dispatches) == 1

    with tf.GradientTape(persistent=True) as tape:
        results = layer(x), rewritten(x)
    assert_same(*(tape.gradient(y, w) for y in results))
    assert_same(layer(x[:1]), rewritten(x[:1]))
    assert_same(layer(x), copy.copy(rewritten)(x))


def test_a_direct_call_under_enable_says_where_the_failing_node_was_made(grappler):
    def checked_layer(x):
        return tf.debugging.check_numerics(tf.tanh(x @ W + 1) @ W, "bad")

    grappler("auto")
    function, (x,) = tf.function(checked_layer), tensors(1)
    for _ in range(3):
        function(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)defined at.*checked_layer"):
        function(x * np.nan)


def test_a_call_that_can_be_cancelled_is_not_direct(monkeypatch):
    tf.constant(0)  # which starts the runtime
    with cancellation.CancellationManagerContext(cancellation.CancellationManager()):
        assert plain_runtime() is None
    assert plain_runtime()
    for active in (None, cancellation.CancellationManager()):  # as TensorFlow 2.20 holds it
        monkeypatch.setattr(cancellation, "_active_context", active)
        assert (plain_runtime() is None) == (active is not None)
