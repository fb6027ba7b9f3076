"""Norms, attention, activations and dropout in a training step, as Keras's layers write them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Rewritten, assert_same, check, data, weights
from keras import layers
from narrow_helpers import error
from training_helpers import check_gradients, gradient_function

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans

pytestmark = pytest.mark.blocked

# These would each take a pass over a large tensor.
UNFUSED = ("Softmax", "SelectV2", "Erfc", "RsqrtGrad", "BatchMatMulV2", "Einsum", "Mean", "Tile")


def attention(x):
    return x + layers.MultiHeadAttention(4, 8, dropout=0.2)(x, x, use_causal_mask=True)


def grouped_attention(x):
    return x + layers.GroupQueryAttention(8, 4, 2, dropout=0.2)(x, x)


BLOCKS = {
    "attention": lambda x: attention(layers.LayerNormalization()(x)),
    "grouped attention": lambda x: grouped_attention(layers.RMSNormalization()(x)),
    "gelu": lambda x: layers.Dropout(0.3)(layers.Dense(32)(layers.Dense(64, "gelu")(x))),
    "group norm": lambda x: layers.Dense(32, "silu")(layers.GroupNormalization(4)(x)),
}


@pytest.mark.parametrize(
    ("batch", "in_grappler"), [(6, False), (6, True), (None, False), (None, True)]
)
@pytest.mark.parametrize("name", BLOCKS)
def test_keras_layers(name, batch, in_grappler, grappler):
    def make():
        x = keras.Input((24, 12))
        return keras.Model(x, BLOCKS[name](layers.Dense(32)(x)))

    batches = [data(6, 24, 12), data(batch or 1, 24, 12)]
    ops = check_gradients(
        make, batches, (batch, 24, 12), grappler if in_grappler else None
    ).ops_after
    assert not {op: ops[op] for op in UNFUSED if ops[op]}
    assert ops["_MklConvFilterGrad"] and not ops["BroadcastGradientArgs"]


EDGES = np.float32([0, -0.0, 1e-20, -1, 0.3, 7, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("name", "Rsqrt Sqrt Reciprocal Elu LeakyRelu Relu Tanh Sigmoid".split())
def test_a_gradient_op_at_poles_zeros_and_nan(name):
    def fn(x, y):
        with tf.name_scope("gradient_tape"):
            takes_output = name in ("Rsqrt", "Sqrt", "Reciprocal", "Tanh", "Sigmoid")
            names = (
                ("y", "dy")
                if takes_output
                else ("gradients", "outputs" if name == "Elu" else "features")
            )
            gradient = getattr(tf.raw_ops, f"{name}Grad")(**dict(zip(names, (x, y), strict=True)))
            return tf.transpose(gradient)

    x, y = np.meshgrid(np.tile(EDGES[np.float32(1e-20) != EDGES], 8), np.tile(EDGES, 8))
    assert check(fn, x, y).ops["_MklFusion"] == 1


@pytest.mark.parametrize("curve", [tf.math.erf, tf.math.erfc])
def test_the_error_functions_keep_their_relative_accuracy(curve):
    x = np.geomspace(1e-20, 9, 2048, dtype="f")
    x = np.concatenate([x, -x, EDGES[:2], EDGES[-3:]])

    function = mkl.function(lambda x: curve(x) * 2)
    np.testing.assert_allclose(function(x), curve(x) * 2, rtol=2e-5)
    assert function.explain(x).report.ops_after["_MklFormula"] == 1


def test_an_operand_that_may_have_been_broadcast_is_summed_at_run_time():
    def fn(x, y):
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            loss = tf.sin(x * y)
        return tape.gradient(loss, [x, y])

    result = check(fn, data(1, 70), data(60, 70), shapes=[(None, 70), (None, 70)])
    assert result.ops["BroadcastGradientArgs"] == 1


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_gradient_that_an_einsum_makes_wider_than_both_operands(rows):
    def fn(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            unread = tf.einsum("abc,ab->bc", x - tf.reduce_mean(x, 2, keepdims=True), y)
        return tape.gradient(unread, x, output_gradients=tf.sin(x[0]))

    x, y, shapes = data(1, 6, 500), data(rows, 6), [(1, None, 500), (None, None)]
    stock = tf.function(fn, input_signature=[*map(tf.TensorSpec, shapes)])
    ours = mkl.function(fn, input_signature=stock.input_signature)
    assert_same(stock(x, y), ours(x, y))
    assert ours.explain().report.simplifications["fold-broadcast-axes"]


def test_a_gradient_penalty_and_a_custom_gradient():
    w, scale = tf.Variable(weights(48, 48)), tf.Variable(data(48))

    @tf.custom_gradient
    def clipped(x):
        return x, lambda gradient: tf.clip_by_value(gradient, -0.5, 0.5)

    def fn(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                mean, variance = tf.nn.moments(y := clipped(x) @ w, [2], keepdims=True)
                score = tf.nn.softmax(tf.tanh((y - mean) * tf.math.rsqrt(variance + 1e-3) * scale))[
                    ..., 0
                ]
            penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
        return outer.gradient(penalty, [w, scale])

    assert check(fn, data(4, 20, 48)).ops["_MklFusion"] > 3


@pytest.mark.parametrize("rate", [0, 0.25])
def test_attention_over_a_long_sequence_stores_no_scores(rate):
    def fn(q, k, v):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v])
            shares = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * 0.5)
            y = tf.sin(tf.nn.experimental.stateless_dropout(shares, rate, [4, 5]) @ v)
        return [y, *tape.gradient(y, [q, k, v])]

    def largest_result(length):
        result = check(fn, *data(3, 2, length, 8))
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(result.graph_def)
        results = (each for op in graph.get_operations() for each in op.outputs)
        return max(each.shape.num_elements() or 0 for each in results)

    assert largest_result(1024) == 2 * 1024 * 8
    assert largest_result(512) == 2 * 512 * 512


def mixed_convolutions(x):
    x = layers.BatchNormalization()(layers.Conv2D(8, 3)(layers.Reshape((24, 4, 8))(x)))
    return layers.AveragePooling2D(2)(layers.Activation("tanh")(x))


@pytest.mark.parametrize("emulated", ["0", "1"])
@pytest.mark.parametrize("batch", [6, None])
@pytest.mark.parametrize(
    "block",
    [
        lambda x: layers.MultiHeadAttention(4, 8)(*[layers.LayerNormalization()(x)] * 2),
        mixed_convolutions,
    ],
)
def test_mixed_bfloat16_trains_on_our_kernels(block, batch, emulated, monkeypatch):
    monkeypatch.setenv("TF_MKL_EMULATE_BFLOAT16", emulated)
    x = tf.constant(data(6, 24, 12))

    def gradients(policy, decorate):
        keras.utils.set_random_seed(0)
        keras.mixed_precision.set_global_policy(policy)
        try:
            y = block(layers.Dense(32)(inputs := keras.Input((24, 12))))
            model = keras.Model(inputs, layers.Dense(3, dtype="float32")(y))
        finally:
            keras.mixed_precision.set_global_policy("float32")
        step = gradient_function(model, tf.TensorSpec((batch, 24, 12)), decorate)
        return np.concatenate([np.ravel(each) for each in step(x)[1]]), step

    exact, stock = (gradients(each, tf.function)[0] for each in ("float32", "mixed_bfloat16"))
    actual, step = gradients("mixed_bfloat16", mkl.function)
    assert error(exact, actual) <= error(exact, stock) < 0.1
    result = Rewritten((explained := step.explain()).graph_def, explained.report)
    is_narrow = emulated == "1" or plans.this_machine().bfloat16
    assert bool(result.narrow("_MklDense")) == is_narrow and not result.narrow("Conv")
    assert any(n.attr["in_bfloat16"].b for n in result.nodes("FilterGrad")) == is_narrow
    ops = result.ops
    heavy = "MatMul BatchMatMulV2 Einsum Softmax Conv2D Conv2DBackpropFilter Conv2DBackpropInput"
    assert not {op for op in heavy.split() if ops[op]}


@pytest.mark.parametrize(("rows", "is_narrow"), [(67, True), (63, False)])
def test_a_bfloat16_layer_needs_rows_enough_to_train_narrow(rows, is_narrow, monkeypatch):
    """Small whole numbers are exact in bfloat16."""
    monkeypatch.setenv("TF_MKL_EMULATE_BFLOAT16", "1")
    w = tf.Variable(np.sign(data(19, 35)))

    def fn(x, factors):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cast(tf.cast(x, tf.bfloat16) @ tf.cast(w, tf.bfloat16), tf.float32) * factors
        return y, tape.gradient(y, [x, w])

    result = check(fn, np.sign(data(rows, 19)), np.sign(data(rows, 35)))
    assert len(result.narrow("_MklDense")) == 2 * is_narrow
    assert [n.attr["in_bfloat16"].b for n in result.nodes("FilterGrad")] == [is_narrow]
    assert result.declined("_MklDense") == (set() if is_narrow else {"no-gain"})
