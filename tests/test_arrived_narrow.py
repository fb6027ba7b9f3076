"""Models that come in a lower precision: Keras's int8 and mixed_bfloat16, and fake-quant ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Rewritten, check, data, python, weights
from narrow_helpers import INT8, error, written

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans

pytestmark = pytest.mark.blocked
L = keras.layers


def as_floats(x, w, **options):
    return tf.cast(tf.raw_ops.BatchMatMulV3(x=x, y=w, Tout=tf.int32, **options), tf.float32)


def integers(*shape):
    return np.clip(data(*shape) * 150, -128, 127).astype(np.int8)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_of_int8_tensors_is_exact(transposed):
    w = tf.Variable(integers(70, 3001) if transposed else integers(3001, 70))

    def fn(x):
        return as_floats(x, w, adj_y=transposed)

    function = mkl.function(fn, input_signature=[tf.TensorSpec((None, 5, 3001), tf.int8)])
    for x in (integers(2, 5, 3001), integers(0, 5, 3001), np.full((1, 5, 3001), 127, np.int8)):
        np.testing.assert_array_equal(function(x), fn(x))
        w.assign(np.full(w.shape, -128, np.int8))
    assert function.explain().report.ops_after["_MklDense"] == 1


def test_a_product_of_two_inputs_stays_stock():
    assert check(as_floats, integers(3, 4), integers(4, 2)).refused("BatchMatMulV3") == {
        "unsupported"
    }


def quantized_model():
    hidden = [L.Dense(32, "relu"), L.EinsumDense("abc,cde->abde", (None, 2, 8), bias_axes="de")]
    model = keras.Sequential([keras.Input((5, 16)), *hidden])
    model.quantize("int8")
    return model


@pytest.mark.parametrize("freeze", [False, True])
def test_keras_int8_layers(freeze):
    model, x = quantized_model(), tf.constant(data(3, 5, 16))
    if not any(
        "MatMulV3" in op.type
        for op in tf.function(model).get_concrete_function(x).graph.get_operations()
    ):
        pytest.skip("this Keras multiplies in another type")
    result = check(lambda x: model(x), x, freeze=freeze)
    assert len(result.narrow("_MklDense")) == 2 and not result.ops["BatchMatMulV3"]
    assert not result.ops["Round"] and not result.ops["Max"]

    x = data(3, 5, 16) * np.float32([1e-9, 1, 1e9]).reshape(3, 1, 1)
    x[0, 0], x[1, 1, 3] = 0, np.nan
    function = mkl.function(model.layers[0], input_signature=[tf.TensorSpec((None, None, 16))])
    np.testing.assert_array_equal(function(x)[0], model.layers[0](x)[0])
    np.testing.assert_array_equal(function(x[2:]), model.layers[0](x[2:]))
    assert np.isnan(function(x)).sum() == 32


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("equation", "shape", "result"),
    [("btd,ndh->btnh", (5, 16), (5, 2, 8)), ("btnh,nhd->btd", (5, 2, 8), (5, 16))],
)
def test_keras_int8_layers_of_attention(equation, shape, result, freeze):
    """The first transposes its weights, and the second its scales."""
    model = keras.Sequential([keras.Input(shape), L.EinsumDense(equation, result)])
    model.quantize("int8")
    function, x = mkl.function(lambda x: model(x), freeze=freeze), tf.constant(data(3, *shape))
    np.testing.assert_array_equal(function(x), model(x))
    assert not {"BatchMatMulV3", "Round"} & {*function.explain(x).report.ops_after}
    if not freeze:
        model.set_weights([np.flip(each) for each in model.get_weights()])
        np.testing.assert_array_equal(function(x), model(x))


def test_a_tied_int8_head_reads_its_table_where_it_lies():
    layer, x = L.ReversibleEmbedding(50, 16), tf.constant(data(3, 5, 16))
    layer.build()
    layer.quantize("int8")
    function = mkl.function(lambda x: layer(x, reverse=True))
    np.testing.assert_array_equal(function(x), layer(x, reverse=True))
    assert not {"BatchMatMulV3", "Round", "_MklMemo"} & {*function.explain(x).report.ops_after}


@pytest.mark.parametrize("shows_scale", [False, True])
def test_a_scale_that_is_divided_out_magnifies_nothing(shows_scale):
    first, w, scales = weights(8, 8), integers(8, 4), 1 + np.abs(data(4))

    def fn(x):
        x = 1 + tf.tanh(x @ first)
        factor = 127 / (tf.reduce_max(tf.abs(x), -1, keepdims=True) + 1e-7)
        whole = tf.cast(tf.clip_by_value(tf.round(x * factor), -127, 127), tf.int8)
        return [as_floats(whole, w) / (factor * scales), *[factor] * shows_scale]

    result = check(fn, data(3, 8))
    assert result.refused("MatMul") == ({"cancellation"} if shows_scale else set())
    assert result.ops["MatMul"] == shows_scale and not result.ops["BatchMatMulV3"]


def test_another_scale_than_keras_has_leaves_just_the_product():
    w, scales = integers(8, 4), 1 + np.abs(data(4))

    def fn(x):
        factor = 127 / (tf.reduce_max(tf.abs(x), 0, keepdims=True) + 1e-7)
        whole = tf.cast(tf.clip_by_value(tf.round(x * factor), -127, 127), tf.int8)
        return as_floats(whole, w) / (factor[:, :1] * scales)

    result = check(fn, data(8, 8))
    assert len(result.narrow("_MklDense")) == result.ops["Round"] == 1


def test_keras_int8_layers_under_enable():
    script = """
        import tf_mkl_passes as mkl
        from helpers import assert_same, data
        from test_arrived_narrow import plans, quantized_model
        model, x = quantized_model(), data(3, 5, 16)
        expected = model(x)
        mkl.enable()
        assert_same(expected, model.predict(x, verbose=0))
        assert plans.runs()["int8 product"] == 2
    """
    python(script)


def rounded(x, low, high, **options):
    return tf.quantization.fake_quant_with_min_max_vars(x, low, high, **options)


def aware_network(wrap=np.float32):
    """As quantization-aware training leaves it: some ranges clip, and some are not filled."""
    filters = [wrap(w) for w in (weights(3, 3, 4, 16), weights(1, 1, 16, 16))]
    limits, matrix, bias = (
        np.linspace(0.3, 1.5, 16, dtype=np.float32),
        wrap(weights(16, 6)),
        data(16),
    )

    def fn(x):
        w = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            filters[0], -limits, limits, narrow_range=True
        )
        x = tf.quantization.fake_quant_with_min_max_args(x, -2, 3)
        y = rounded(tf.nn.relu(tf.nn.conv2d(x, w, 1, "SAME") + bias), 0.0, 2.513)
        y = tf.nn.max_pool(y, 2, 2, "SAME")
        z = rounded(tf.nn.conv2d(y, rounded(filters[1], -1.0, 1.0), 1, "SAME"), -3.07, 2.0)
        return rounded(y + z, -3.0, 4.191) @ rounded(matrix, -2.0, 2.0, narrow_range=True)

    return fn


@pytest.mark.parametrize("wrap", [np.float32, tf.Variable])
def test_fake_quant_ops_give_the_kernels_their_scales(wrap):
    fn, x = aware_network(wrap), tf.constant(data(2, 10, 10, 4))
    function = mkl.function(fn, config=INT8, freeze=True)
    explained = function.explain(x)
    result = Rewritten(explained.graph_def, explained.report)
    assert not result.nodes("FakeQuant")
    assert [layer.ranges for layer in result.report.layers] == ["the model"] * 3
    assert written(result).count(("NarrowConv", "int8")) == 2
    # Only a value that lies just between two levels may go the other way.
    assert np.mean(np.abs(function(x) - fn(x)) > 1e-4) < 0.05 and error(fn(x), function(x)) < 2e-3


def test_fake_quant_ops_stay_in_float32_and_with_live_ranges():
    x, high = data(2, 10, 10, 4), tf.Variable(3.0)
    kept = mkl.function(aware_network()).explain(x).report.ops_after
    assert kept["FakeQuantWithMinMaxVars"] and not kept["_MklNarrowConv"]
    for fn, code in [
        (lambda x: rounded(x, 0.0, high), "variable-weights"),
        (lambda x: rounded(x, 0.0, 1.0, num_bits=4), "unsupported"),
        (lambda x: rounded(x, 0.0, 0.0), "unsupported"),
    ]:
        assert check(fn, x, config=INT8).refused("FakeQuantWithMinMaxVars") == {code}


def mixed_model(policy):
    keras.utils.set_random_seed(0)
    x = image = keras.Input((12, 12, 3))
    for layer, arguments in [
        (L.Conv2D, (16, 3)),
        (L.BatchNormalization, ()),
        (L.ReLU, ()),
        (L.DepthwiseConv2D, (3,)),
        (L.Conv2D, (16, 1)),
        (L.MaxPool2D, ()),
        (L.Reshape, ((16, 16),)),
        (L.LayerNormalization, ()),
    ]:
        x = layer(*arguments, dtype=policy)(x)
    x = L.Add(dtype=policy)([x, L.MultiHeadAttention(2, 8, dtype=policy)(x, x)])
    return keras.Model(image, L.Dense(4, "gelu", dtype=policy)(x))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("emulated", ["0", "1"])
def test_mixed_bfloat16_runs_on_the_kernels(freeze, emulated, monkeypatch):
    monkeypatch.setenv("TF_MKL_EMULATE_BFLOAT16", emulated)
    model, wide, x = mixed_model("mixed_bfloat16"), mixed_model("float32"), data(2, 12, 12, 3)
    wide.set_weights(model.get_weights())
    function = mkl.function(lambda x: model(x), freeze=freeze)
    actual, ops = function(x), function.explain(x).report.ops_after
    assert actual.dtype == tf.bfloat16
    assert error(wide(x), actual) < max(0.01, error(wide(x), model(x)))
    narrows = emulated == "1" or plans.this_machine().bfloat16
    result = Rewritten(function.explain(x).graph_def, None)
    assert ops["_MklNarrowConv"] == len(result.narrow("_MklDense")) == 3 * narrows
    assert ops["Cast"] == ops["_MklAttention"] == ops["_MklRowLayerNorm"] == 1


@pytest.mark.filterwarnings("ignore:bfloat16 ops stay stock")
def test_weights_that_are_stored_in_bfloat16_stay_that_size():
    w = tf.Variable(tf.cast(weights(8, 4), tf.bfloat16))
    result = check(lambda x: tf.cast(x, tf.bfloat16) @ w, data(3, 8))
    (layer,) = result.nodes("Dense")
    assert (layer.op, layer.attr["formats"].list.s[0]) == ("_MklBlockDense", b"bfloat16")
