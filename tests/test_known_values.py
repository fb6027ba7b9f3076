"""What follows from weights and sizes alone: kept results, and conditionals that are decided."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, check_graph, conv, data, graph_of, run_graph, v1, weights
from test_changing_weights import writable_view

import tf_mkl_passes as mkl

blocked = pytest.mark.blocked


def positions(x):
    phases = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None] * np.float32([1, 0.1, 0.01, 3])
    return tf.concat([tf.sin(phases), tf.cos(phases)], -1)


@blocked
def test_a_table_of_positions_is_kept_for_each_length():
    w = weights(8, 8)
    fn = lambda x: (x + positions(x) @ w) @ w  # noqa: E731
    result = check(fn, data(2, 5, 8), shapes=[(None, None, 8)])
    assert result.ops["_MklMemo"] == result.ops["_MklDense"] == 1 and not result.ops["Sin"]
    fast = mkl.function(fn, input_signature=[tf.TensorSpec((None, None, 8))])
    for length in [5, 0, 1, 5, *range(100), 5]:
        x = data(2, length, 8)
        assert_same(fn(tf.constant(x)), fast(x))


def low_rank_layer():
    w, down, up = (tf.Variable(weights(*shape)) for shape in [(32, 32), (32, 4), (4, 32)])
    return (lambda x: tf.nn.relu(x @ (w + down @ up))), up


@blocked
def test_a_sum_of_live_kernels_follows_each_update():
    (fn, up), x = low_rank_layer(), tf.constant(data(3, 32))
    assert check(fn, x).compute == {"_Memo": 1, "_Dense": 1}
    fast = mkl.function(fn)
    updates = [
        lambda: up.assign(weights(4, 32)),
        lambda: up.assign_add(weights(4, 32)),
        lambda: up.scatter_update(tf.IndexedSlices(weights(1, 32), [2])),
    ]
    for update in updates * 2:
        fast(x)
        update()
        assert_same(fn(x), fast(x))


@blocked
def test_a_result_is_computed_once():
    w = tf.Variable(weights(32, 32))
    fast = mkl.function(lambda: tf.sin(w) * 2)
    first, second = (np.asarray(memoryview(fast())) for _ in range(2))
    assert first.ctypes.data == second.ctypes.data


@blocked
def test_weights_that_another_thread_updates():
    w, x = tf.Variable(np.ones((64, 64), np.float32)), np.ones((1, 64), np.float32)
    fast, is_done = mkl.function(lambda x: x @ tf.abs(w)), threading.Event()

    def update():
        while not is_done.is_set():
            w.assign_add(tf.ones_like(w))

    fast(x)
    (writer := threading.Thread(target=update)).start()
    try:
        results = [fast(x).numpy() for _ in range(200)]
    finally:
        is_done.set()
        writer.join()
    assert all((y == y[0, 0]).all() and y[0, 0] % 64 == 0 for y in results)
    assert_same(x @ w, fast(x))


@blocked
def test_nothing_is_kept_of_a_borrowed_buffer():
    w = tf.Variable(weights(32, 32))
    fast, x = mkl.function(lambda x: x @ tf.sin(w)), data(2, 32)
    fast(x)
    view, _capsule = writable_view(w.read_value())
    for _ in range(2):
        view += 1
        assert_same(x @ tf.sin(w), fast(x))


@blocked
def test_what_is_not_kept():
    w, x = tf.Variable(weights(32, 32)), data(2, 32)

    def updates_it(x):
        w.assign(w * 1)
        return x @ tf.sin(w)

    def trains_it(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x @ tf.sin(w)))
        return tape.gradient(loss, w)

    for fn in (updates_it, trains_it):
        assert check(fn, x).ops["Sin"] == 1
    noisy = mkl.function(lambda x: x @ tf.sin(w + tf.random.normal([32, 32])))
    assert not np.allclose(noisy(x), noisy(x))
    assert check(lambda x: x @ tf.sin(w), x, config=mkl.Config(remove_ops=["Sin"])).ops["Sin"] == 1


@blocked
def test_a_size_that_stock_refuses():
    w = weights(8, 8)
    fast = mkl.function(
        lambda x: x @ w + tf.reduce_sum(tf.sin(tf.cast(tf.range(3, tf.shape(x)[0]), tf.float32))),
        input_signature=[tf.TensorSpec((None, 8))],
    )
    assert fast.explain().report.ops_after["_MklMemo"] == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="start <= limit"):
        fast(data(2, 8))
    assert fast(data(4, 8)).shape == (4, 8)


@blocked
def test_a_damaged_graph_is_an_error():
    def build():
        tf.add(x := v1.placeholder(tf.float32, (None, None, 8), "x"), positions(x), name="y")

    result = check_graph(graph_of(build), ["y:0"], feeds := {"x:0": data(2, 5, 8)})
    (node,) = result.nodes("_MklMemo")
    node.attr["graph"].s = node.attr["graph"].s.replace(b"Sin", b"Tan")
    with pytest.raises(tf.errors.InvalidArgumentError, match="damaged"):
        run_graph(result.graph_def, "y:0", feeds)


def padded_to_windows(layer):
    """The second condition is known only once the first has been decided."""

    def fn(x):
        y = layer(x)
        window = tf.cond(tf.reduce_min(tf.shape(y)[1:3]) <= 4, lambda: 2, lambda: 4)
        extra = -tf.shape(y)[1] % window
        return layer(
            tf.cond(extra > 0, lambda: tf.pad(y, [[0, 0], [0, extra], [0, 0], [0, 0]]), lambda: y)
        )

    return fn


@pytest.mark.parametrize("height", [4, 7, 8])
def test_conditions_on_static_sizes_go(height, target):
    fn, x = padded_to_windows(conv(8, 8)), data(2, height, 6, 8)
    result = check(fn, x, shapes=[(None, height, 6, 8)], target=target)
    assert not result.report.ops_after["StatelessIf"]
    assert result.report.simplifications["fold-conditional"] == 2


def test_a_condition_on_an_unknown_size_stays():
    result = check(padded_to_windows(conv(8, 8)), data(2, 7, 6, 8), shapes=[(None, None, 6, 8)])
    assert result.report.ops_after["StatelessIf"] == 2


def test_a_branch_with_an_effect_stays():
    calls, layer = tf.Variable(0), conv(8, 8)

    def counted(x):
        calls.assign_add(1)
        return x

    fast = mkl.function(
        lambda x: tf.cond(tf.shape(x)[1] == 7, lambda: counted(layer(x)), lambda: x),
        input_signature=[tf.TensorSpec((None, 7, 6, 8))],
    )
    fast(data(2, 7, 6, 8))
    assert calls.numpy() == 1 and fast.explain().report.ops_after["If"] == 1


@pytest.fixture
def switches():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.parametrize("height", [7, 8])
def test_switches_on_static_sizes_go(height, switches):
    fn = padded_to_windows(conv(8, 8))
    graph_def = graph_of(
        lambda: tf.identity(fn(v1.placeholder(tf.float32, (None, height, 6, 8), "x")), "y")
    )
    result = check_graph(graph_def, ["y:0"], {"x:0": data(2, height, 6, 8)})
    assert not result.ops["Switch"] + result.ops["Merge"]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_known_switch_inside_an_unknown_one_or_a_loop(batch, switches):
    fn = padded_to_windows(conv(8, 8))

    def build():
        x = v1.placeholder(tf.float32, (None, 8, 6, 8), "x")
        y = tf.cond(tf.shape(x)[0] > 1, lambda: fn(x), lambda: -x)
        _, y = tf.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, tf.ensure_shape(fn(y), x.shape)), (0, y)
        )
        tf.identity(y, "y")

    graph_def = graph_of(build)
    result = check_graph(graph_def, ["y:0"], {"x:0": data(batch, 8, 6, 8)})
    assert 0 < result.ops["Merge"] < sum(node.op == "Merge" for node in graph_def.node)
