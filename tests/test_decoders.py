"""The rules for loops that make tokens, their hard cases and their refusals."""

import logging
import threading

import numpy as np
import pytest
import tensorflow as tf
from decoder_forms import WORDS, Decoder, dynamic_update_slice
from helpers import Rewritten, assert_same, check, data, weights

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans

pytestmark = [pytest.mark.blocked, pytest.mark.variables]


def both(function, **options):
    stock = tf.function(lambda *x: function(*x), options.get("input_signature"), autograph=False)
    return stock, mkl.function(lambda *x: function(*x), autograph=False, **options)


def compared(function, inputs, **options):
    stock, fast = both(function, **options)
    assert_same(stock(*inputs), fast(*inputs))
    result = fast.explain(*inputs)
    return Rewritten(result.graph_def, result.report)


def assert_decodes_on_our_kernels(fast, inputs):
    before = plans.runs()
    fast(*inputs)
    assert {"block product", "attention in place"} <= {*(plans.runs() - before)}


def repeated(step, first):
    return tf.while_loop(lambda i, x: i < 4, lambda i, x: (i + 1, step(x)), (0, first))[1]


@pytest.mark.parametrize("cache", ["stacked", "apart", "appended"])
def test_a_cache_is_not_copied_for_each_token(cache):
    model, before = Decoder(cache=cache, length=40), plans.runs()
    result = compared(model, model.inputs())
    ran = plans.runs() - before
    assert ran["cache copy"] <= 5 and ran["attention in place"] == 37
    assert result.ops["_MklMostLikely"] and not result.report.ops_after["Tile"]
    assert sum(each.rule == "decoder-layer" for each in result.report.rewrites) >= 3


@pytest.mark.parametrize("way", ["decorator", "enable"])
@pytest.mark.parametrize("cache", ["grown", "grown by head"])
def test_a_cache_that_grows_is_copied_only_when_it_is_full(cache, way, grappler):
    model = Decoder(cache=cache, length=100)
    stock, fast = both(model.run)
    expected, before = stock(*model.inputs()), plans.runs()
    reports = grappler() if way == "enable" else []
    assert_same(expected, (both(model.run)[0] if way == "enable" else fast)(*model.inputs()))
    ran, report = plans.runs() - before, (reports or [fast.explain(*model.inputs()).report])[-1]
    assert ran["attention in place"] == 97 and ran["cache copy"] <= 2 * 10
    assert report.ops_after["_MklAppendRows"] == 2


@pytest.mark.parametrize("cache", ["stacked", "apart"])
def test_beams_are_reordered_in_place_once_they_share_a_past(cache):
    model, before = Decoder(cache=cache, length=90, beams=3), plans.runs()
    result = compared(model.run, model.inputs(6))
    assert result.ops["_MklReorderRows"] == 2 and (plans.runs() - before)["cache copy"] < 30


def reordered_and_written(cache, sources, starts, w):
    def step(i, cache):
        part = tf.gather(cache, sources[i])[:, 1:3, :2] @ w + tf.cast(
            tf.range(4)[:, None, None, None], tf.float32
        )
        return i + 1, tf.gather(dynamic_update_slice(cache, part[..., :5], starts[i]), sources[i])

    return tf.while_loop(lambda i, c: i < tf.shape(sources)[0], step, (0, cache))[1], cache * 2


def test_reordering_keeps_every_write_and_refuses_what_stock_refuses():
    w, cache, random = weights(16, 16) / 4, data(4, 9, 3, 16), np.random.default_rng(0)
    stock, fast = both(lambda *x: reordered_and_written(*x, w))
    for group in (1, 2, 4) * 5:
        sources = np.int32(np.arange(4) // group * group + random.integers(0, group, (12, 4)))
        sources[8] = random.permutation(4)
        inputs = [*map(tf.constant, (cache, sources, random.integers(-1, 12, (12, 4), np.int32)))]
        assert_same(stock(*inputs), fast(*inputs))
    assert fast.explain(*inputs).report.ops_after["_MklReorderRows"]
    for source in (-1, 4):
        inputs[1] = tf.tensor_scatter_nd_update(inputs[1], [[5, 2]], [source])
        for function in (stock, fast):
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(*inputs)


def test_appending_takes_any_number_of_rows_and_refuses_other_shapes():
    w = weights(8, 8)

    def decode(history, x):
        step = lambda i, h, x: (i + 1, tf.concat([h, x[:, : i % 3]], 1), tf.tanh(x @ w))  # noqa: E731
        shapes = (tf.TensorShape([]), history.shape, x.shape)
        return tf.while_loop(lambda i, *_: i < 20, step, (0, history, x), shapes)[1], history * 2

    stock, fast = both(decode, input_signature=[tf.TensorSpec([None, None, 8])] * 2)
    for batch, known, rows in [(2, 3, 2), (2, 0, 1), (0, 3, 2), (1, 3, 0)]:
        inputs = data(batch, known, 8), data(batch, rows, 8)
        assert_same(stock(*inputs), fast(*inputs))
    assert fast.explain(*inputs).report.ops_after["_MklAppendRows"]
    for function in (stock, fast):
        with pytest.raises(tf.errors.InvalidArgumentError):
            function(data(2, 3, 8), data(3, 2, 8))


def test_a_prefix_and_a_table_keep_their_stock_concat_and_gather():
    w, table = weights(8, 8), tf.Variable(data(5, 2, 8))

    def decode(x):
        step = lambda i, h, y: (i + 1, tf.concat([y @ w, h], 0), tf.gather(table + 1, [i]))  # noqa: E731
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 2, 8]), x.shape)
        return tf.while_loop(lambda i, *_: i < 3, step, (0, x, x), shapes)[1]

    result = compared(decode, [data(1, 2, 8)])
    assert result.report.simplifications["decoding-loop"]
    assert not result.ops["_MklAppendRows"] + result.ops["_MklReorderRows"]


def test_what_no_iteration_changes_runs_once_and_follows_each_call():
    w, scale = tf.Variable(weights(16, 16)), tf.Variable(data(16))

    def decode(x, context, count):
        def step(i, x, last):
            fixed = (context * (1 + scale)) @ w
            return i + 1, tf.tanh(x @ w + fixed), fixed

        return tf.while_loop(lambda i, *_: i < count, step, (0, x, x))[1:]

    stock, fast = both(decode)
    for count in (5, 0, 1, 5):
        scale.assign_add(tf.ones(16))
        inputs = [*map(tf.constant, (data(2, 16), data(2, 16) + count, count))]
        expected, before = stock(*inputs), plans.runs()
        assert_same(expected, fast(*inputs))
        ran = plans.runs() - before
        assert ran["dense"] + ran["block product"] == count + bool(count)


def test_a_cache_that_the_caller_holds_is_not_written():
    w, cache = tf.Variable(weights(16, 16)), tf.constant(data(6, 16))
    kept = cache.numpy()

    def decode(cache):
        step = lambda i, c: (i + 1, dynamic_update_slice(c, tf.gather(c, [i - 1]) @ w, [i, 0]))  # noqa: E731
        return tf.while_loop(lambda i, c: i < 7, step, (1, cache))[1], cache * 2

    assert compared(decode, [cache]).ops["_MklBlockDense"]
    np.testing.assert_array_equal(cache, kept)


class SeesTheNextRow(Decoder):
    def visible(self, positions):
        return super().visible(positions + 1)


def test_padding_is_skipped_only_where_nothing_reads_it():
    def skips(function, model):
        return compared(function, model.inputs()).report.simplifications["skip-padding"]

    plain, ahead, added = Decoder(), SeesTheNextRow(), Decoder(mask="added")
    assert skips(plain, plain)
    assert not skips(plain.run, plain)  # the caches are results
    assert not skips(ahead, ahead)
    assert not skips(added, added)  # a large score can outweigh that mask


def test_weights_that_are_not_finite():
    stock, fast = both(model := Decoder())
    for name in ("k", "v", "up", "head"):
        for value in (np.nan, np.inf, 0.0):
            model.w[name][3, 5].assign(value)
            assert_same(stock(*model.inputs()), fast(*model.inputs()))
    assert_decodes_on_our_kernels(fast, model.inputs())


def test_any_batch_and_requests_that_stock_refuses():
    model = Decoder()
    specs = [tf.TensorSpec([None, model.length], tf.int32), tf.TensorSpec([], tf.int32)]
    stock, fast = both(model, input_signature=specs)
    for inputs in (model.inputs(0), model.inputs(1, 1), model.inputs(70), model.inputs(2, 99)):
        assert_same(stock(*inputs), fast(*inputs))
    ids, known = model.inputs()
    in_padding = tf.tensor_scatter_nd_update(ids, [[1, 8]], [WORDS])
    for inputs in [(ids + WORDS, known), (in_padding, known), model.inputs(2, 0)]:
        for function in (stock, fast):
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(*inputs)
    assert_same(stock(ids, known), fast(ids, known))
    assert_decodes_on_our_kernels(fast, (ids, known))


def test_weights_that_another_thread_updates():
    model, done = Decoder(), threading.Event()
    (stock, fast), inputs, forms = both(model), model.inputs(), [weights(40, 24), weights(40, 24)]
    assert_decodes_on_our_kernels(fast, inputs)

    def update():
        while not done.is_set():
            for form in forms:
                model.w["down"].assign(form)

    (thread := threading.Thread(target=update)).start()
    try:
        assert all(np.isfinite(fast(*inputs)[1]).all() for _ in range(30))
    finally:
        done.set()
        thread.join()
    assert_same(stock(*inputs), fast(*inputs))


class Checked(Decoder):
    def watch(self, position, logits):
        with tf.control_dependencies([tf.debugging.assert_less(position, self.limit, "too long")]):
            return tf.cond(position % 2 == 0, lambda: logits * 2, lambda: -logits)


@pytest.mark.parametrize("way", ["decorator", "enable"])
def test_assertions_and_conditionals_stay_in_the_loop(way, grappler):
    model = Checked()
    model.limit = tf.Variable(99)
    stock, fast = both(model)
    expected, before = stock(*model.inputs()), plans.runs()
    if way == "enable":
        grappler()
        fast, _ = both(model)
    assert_same(expected, fast(*model.inputs()))
    assert (plans.runs() - before)["attention in place"]
    model.limit.assign(6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too long"):
        fast(*model.inputs())


class Printing(Decoder):
    def watch(self, position, logits):
        tf.print("token", position)
        return logits


class Branching(Decoder):
    def watch(self, position, logits):
        turn = np.eye(WORDS, dtype="f")[::-1]
        return tf.cond(position % 2 == 0, lambda: logits @ turn, lambda: logits)


@pytest.mark.parametrize("kind", [Printing, Branching])
def test_a_loop_that_cannot_be_rebuilt_says_why(kind):
    model = kind()
    result = compared(model, model.inputs())
    assert any(each.rule == "decoding-loop" for each in result.report.declined_fusions)


def test_a_counter_in_the_loop_is_written_once_it_ends():
    count, w = tf.Variable(0), tf.Variable(weights(16, 16))

    def step(ids):
        scale = tf.cast(count.assign(count + 1), tf.float32)
        return tf.argmax(tf.one_hot(ids, 16) @ w * tf.cos(scale), -1, tf.int32)

    stock, fast = both(lambda ids: (repeated(step, ids), count + 0))
    expected = stock(tf.constant([3, 4]))
    count.assign(0)
    assert_same(expected, fast(tf.constant([3, 4])))
    assert count == 4 and fast.explain(tf.constant([3, 4])).report.ops_after["_MklBlockDense"]


def test_work_on_weights_alone_is_done_once():
    table, a, b = (tf.Variable(weights(*shape)) for shape in [(300, 32), (32, 4), (4, 300)])

    def step(ids):
        return tf.argmax(tf.gather(table, ids) @ (tf.transpose(table) * 0.01 + a @ b), -1, tf.int32)

    ids = tf.constant([3, 7])
    result = compared(lambda ids: repeated(step, ids), [ids])
    assert result.ops["_MklMemo"] == result.ops["_MklBlockDense"] == 1
    assert not any("Transpose" in op or "MatMul" in op for op in result.report.ops_after)


def test_the_most_likely_token_is_stocks_among_ties_and_nans():
    close = np.nextafter(np.float32(1e-3), 1)
    logits = np.float32(
        [[0, 1, 1], [1e-3, close, 0], [np.nan] * 3, [0, np.nan, 5], [0, np.inf, 1], [-np.inf] * 3]
    )
    logits = np.pad(logits, [(0, 0), (0, 40)], constant_values=-np.inf)
    assert check(lambda x: tf.argmax(tf.nn.softmax(x), -1), logits).ops["_MklMostLikely"]
    assert not check(lambda x: tf.argmax(tf.nn.softmax(x), 0), data(4, 5)).ops["_MklMostLikely"]


def test_only_the_logits_that_are_read_are_computed():
    w, x = weights(16, 50), data(2, 9, 16)
    assert check(lambda x: (x @ w)[:, -1], x).report.simplifications["slice-before-layer"]
    for function in (lambda x: (x @ w)[:, -1, :7], lambda x: ((y := x @ w)[:, -1], y)):
        assert not check(function, x).report.simplifications["slice-before-layer"]


def test_the_strict_config_keeps_every_row_and_float32_weights():
    model = Decoder()
    result = compared(model, model.inputs(), config="strict")
    assert result.ops["_MklDense"]
    assert not result.report.simplifications["skip-padding"] and not result.ops["_MklBlockDense"]


def test_int4_keeps_layers_in_float32_to_stay_within_max_error():
    first, second, x = weights(64, 64), weights(64, 64) / 50, tf.constant(data(32, 64))

    def layers(x):
        return x @ first + tf.tanh(x) @ second

    errors = {}
    for limit in (None, 0.01):
        config = mkl.Config(precision="int4", max_error=limit)
        fast = mkl.function(layers, config=config, calibration=[x])
        errors[limit] = np.linalg.norm(fast(x) - layers(x)) / np.linalg.norm(layers(x))
        precisions = sorted(layer.precision for layer in fast.explain(x).report.layers)
        assert precisions == ["float32" if limit else "int4", "int4"]
    assert 0 < errors[0.01] < 0.01 < errors[None] < 0.1


def test_int4_leaves_convolutions_in_float32():
    w, config = weights(3, 3, 8, 8), mkl.Config(precision="int4")
    result = check(lambda x: tf.nn.conv2d(x, w, 1, "SAME"), data(1, 6, 6, 8), config=config)
    assert "4 bits" in str(result.report)


def test_the_decorator_logs_that_xla_has_the_function(caplog):
    def compiled_layer(x):
        return x @ x

    mkl.function(compiled_layer, jit_compile=True)(tf.constant(data(4, 4)))
    (record,) = (each for each in caplog.records if each.levelno == logging.WARNING)
    assert "compiled_layer unchanged: XLA compiles it" in record.getMessage()
