"""Calibration samples, max_error, and the report on them."""

import copy
import itertools
import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from helpers import Rewritten, conv, data, graph_of, image, run_graph, weights
from narrow_helpers import INT8, error, samples, stays_wide

import tf_mkl_passes as mkl
from tf_mkl_passes.calibration import samples as sample_reading

pytestmark = pytest.mark.blocked


def network():
    first, second, w = conv(3, 8), conv(8, 8), weights(8, 5)
    return lambda x: tf.reduce_max(second(tf.nn.relu(first(x))), [1, 2]) @ w


def ranges(function, *args):
    return [layer.ranges for layer in function.explain(*args).report.layers]


@pytest.mark.parametrize(
    "form",
    [
        lambda xs: [(x,) for x in xs],
        lambda xs: ((tf.constant(x),) for x in xs),
        lambda xs: [x.astype(np.float64) for x in xs],
        lambda xs: [(x.tolist(),) for x in xs],
        lambda xs: xs,
        lambda xs: tf.data.Dataset.from_tensor_slices(np.concatenate(xs)).batch(3),
    ],
)
def test_samples_in_any_form_serve_every_trace(form, capsys):
    fn = network()
    function = mkl.function(fn, config=INT8, calibration=form(data(4, 2, 8, 8, 3)))
    for shape in ((2, 8, 8, 3), (5, 6, 9, 3)):
        x = tf.constant(data(*shape))
        assert error(fn(x), function(x)) < 0.05 and ranges(function, x) == ["samples"] * 3
    assert "Calibrating: ranges" in capsys.readouterr().err


def test_nests_python_values_methods_and_copies():
    w = weights(8, 4)

    class Model(tf.Module):
        @mkl.function(config=INT8, calibration=[({"a": data(9, 8), "b": data(8)},)])
        def call(self, inputs, scale=1.0):
            return (inputs["a"] + inputs["b"]) @ w * scale

    model, inputs = Model(), {"a": data(3, 8), "b": data(8)}
    expected = (inputs["a"] + inputs["b"]) @ w
    assert error(2 * expected, model.call(inputs, scale=2.0)) < 0.03
    assert ranges(model.call, inputs) == ["samples"]
    function = mkl.function(lambda x: x @ w, config=INT8, calibration=samples(9, 8))
    assert ranges(copy.deepcopy(function), data(2, 8)) == ["samples"]


def test_layers_in_loops_and_called_functions_are_calibrated():
    w, inner = weights(8, 8), tf.function(conv(8, 8))

    def fn(x):
        for _ in tf.range(3):
            x = tf.tanh(x @ w)
        return inner(x) if x[0, 0, 0, 0] < 2 else x @ (w + 1)

    function, x = mkl.function(fn, config=INT8, calibration=samples(1, 5, 5, 8)), data(2, 5, 5, 8)
    assert error(tf.function(fn)(x), function(x)) < 0.05
    assert sorted(ranges(function, x)) == ["run time", "samples", "samples"]


def test_calibration_leaves_variables_as_they_were():
    w, calls = weights(8, 4), tf.Variable(0)

    @mkl.function(config=INT8, calibration=samples(2, 8))
    def function(x):
        calls.assign_add(1)
        return x @ w

    function(data(2, 8))
    assert calls.numpy() == 1


def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        layer, endless = conv(3, 4, 1), (data(1, 128, 128, 3) for _ in itertools.count())
        tracemalloc.start()
        calibration = itertools.islice(endless, count)
        mkl.function(layer, config=INT8, calibration=calibration)(data(1, 128, 128, 3))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(2)
    assert peak(80) < peak(8) + 2e6  # they hold 14 MB more, and so do the outputs


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "no calibration samples"),
        ([(np.zeros((0, 8, 8, 3)),)], "samples are empty"),
        ([(data(1, 8, 8, 3),), (data(1, 8, 8, 3) * np.nan,)], "sample 2 holds a NaN"),
        ([(np.ones((1, 8, 8, 3)),)] * 2, "constant"),
        (data(4, 8, 8, 3), "sample 1 does not fit.*a sample is a batch"),
        ([(data(1, 8, 8, 4),)], r"does not take the calibration samples, of shapes \(1, 8, 8, 4\)"),
        ([(data(1, 8, 8, 3), data(1))], "has 2 of them, and the function takes 1"),
        ([(np.sign(data(1, 8, 8, 3)) * 3e38,)], "gives a NaN or an infinity"),
        ("samples.npz", "a list or a dataset"),
        (tf.data.Dataset.from_tensors(data(1, 8, 8, 3)).repeat(), "never ends"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_samples_get_a_clear_error(calibration, message):
    with pytest.raises(mkl.Error, match=message):
        mkl.function(network(), config=INT8, calibration=calibration)(data(1, 8, 8, 3))


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr(sample_reading, "MOST_SAMPLES", 20)
    with pytest.raises(mkl.Error, match="at most 20 samples"):
        mkl.function(config=INT8, calibration=(data(2) for _ in itertools.count()))


def test_settings_that_do_not_go_together():
    budget = mkl.Config(precision="int8", max_error=0.1)
    for start in (mkl.function, mkl.enable):
        with pytest.raises(mkl.Error, match="max_error needs calibration samples"):
            start(config=budget)
    with pytest.raises(mkl.Error, match="int8, int4 and bfloat16"):
        mkl.function(calibration=samples(2))
    for value in (-1, True, "0.1", float("nan")):
        with pytest.raises(mkl.Error, match="max_error must be"):
            mkl.Config(max_error=value)


@pytest.mark.parametrize(("precision", "budget"), [("int8", 0.05), ("bfloat16", 0.02)])
def test_max_error_sends_the_worst_layer_back(precision, budget, monkeypatch):
    monkeypatch.setenv("TF_MKL_EMULATE_BFLOAT16", "1")
    good, other, w = weights(16, 16), weights(16, 16), weights(16, 16)

    def fn(x):
        y = x @ good
        # Its own error is small, but the next step takes nearly all of its result away again.
        fragile = tf.matmul(y, w + 100 * np.eye(16, dtype=np.float32), name="fragile")
        return (fragile + tf.sin(y) * 0 - 100 * y) @ other

    inputs, config = samples(40, 16), mkl.Config(precision=precision, max_error=budget)
    function = mkl.function(fn, config=config, calibration=inputs)
    x = tf.constant(np.concatenate([x for (x,) in inputs]))
    result = function.explain(x)
    report = result.report
    worst_row = max(map(error, fn(x).numpy(), function(x).numpy()))
    assert 1e-4 < report.error == pytest.approx(worst_row, rel=0.05)
    assert report.error <= budget
    assert [layer.precision for layer in report.layers] == [precision, "float32", precision]
    assert stays_wide(Rewritten(result.graph_def, report)) == ["max-error"]
    assert all(0 < x.error < 0.03 and abs(x.seconds_saved) < 1 for x in report.layers)
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["error"] == report.layers[0].error
    assert str(report).count("saves") == 3


def test_a_budget_of_zero_gives_float32():
    fn, x = network(), tf.constant(data(2, 8, 8, 3))
    config = mkl.Config(precision="int8", max_error=0)
    function = mkl.function(fn, config=config, calibration=samples(2, 8, 8, 3))
    assert error(fn(x), function(x)) < 1e-5
    assert {layer.precision for layer in function.explain(x).report.layers} == {"float32"}


def test_a_graph_takes_feed_dicts():
    fn = network()
    graph_def = graph_of(lambda: tf.identity(fn(image((None, 8, 8, 3))), "y"))
    feeds = [{"x:0": data(2, 8, 8, 3)}, {"x": data(5, 8, 8, 3)}]
    result = mkl.rewrite(graph_def, ["y:0"], config=INT8, calibration=iter(feeds))
    assert [layer.ranges for layer in result.report.layers] == ["samples"] * 3
    assert not any(
        node.op == "PyFunc" or "_mkl_clock" in node.attr for node in result.graph_def.node
    )
    outputs = [run_graph(each, "y:0", feeds[0]) for each in (graph_def, result.graph_def)]
    assert 1e-4 < error(*outputs) < 0.04
    again = mkl.rewrite(result.graph_def, ["y:0"], config=INT8).graph_def
    np.testing.assert_array_equal(run_graph(again, "y:0", feeds[0]), outputs[1])
    earlier = mkl.rewrite(mkl.rewrite(graph_def).graph_def, config=INT8)
    assert stays_wide(Rewritten(earlier.graph_def, earlier.report)) == ["rewritten"] * 3

    for bad, message in [
        ([(data(1),)], "a feed dict"),
        ([{"x": data(1, 8)}], "fails on calibration sample 1"),
        ([{"z": data(3)}], "fails on"),
    ]:
        with pytest.raises(mkl.Error, match=message):
            mkl.rewrite(graph_def, config=INT8, calibration=bad)
