"""Recurrent layers' loops as one kernel."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, check_graph, data, graph_of, python, v1, weights
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_mkl_passes as mkl

pytestmark = [pytest.mark.blocked, pytest.mark.filterwarnings("ignore:Layer .* mask")]
KERNEL = "_MklRecurrence"
LAYERS = {
    "lstm": lambda **k: layers.LSTM(19, **k),
    "lstm by gates": lambda **k: layers.LSTM(5, implementation=1, use_bias=False, **k),
    "gru": lambda **k: layers.GRU(19, **k),
    "gru reset before": lambda **k: layers.GRU(7, reset_after=False, activation="relu", **k),
    "gru hard": lambda **k: layers.GRU(7, recurrent_activation="hard_sigmoid", **k),
    "simple": lambda **k: layers.SimpleRNN(33, **k),
    "stacked": lambda **k: layers.RNN([layers.LSTMCell(6), layers.GRUCell(9)], **k),
}


def built(layer, *inputs):
    layer(*inputs)
    for weight in layer.weights:
        weight.assign(weights(*weight.shape))
    return layer


def is_fused(result, count=1):
    return result.ops[KERNEL] == count and not result.report.ops_after.keys() & {"While", "Switch"}


def why(result):
    return [r.text for r in result.report.declined_fusions if r.rule == "recurrence"]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("options", "shape", "freeze"),
    [
        ({}, (3, 7, 6), False),
        ({"return_sequences": True, "return_state": True}, (None, None, 6), True),
        ({"return_sequences": True, "go_backwards": True}, (None, 7, 6), False),
    ],
)
def test_keras_layers(name, options, shape, freeze):
    x = data(3, 7, 6)
    layer = built(LAYERS[name](**options), x)
    result = check(lambda x: layer(x), x, shapes=[shape], freeze=freeze)
    assert is_fused(result), why(result)
    assert not {"Transpose", "_MklTranspose", "ReverseV2"} & result.report.ops_after.keys()
    assert result.ops["_MklDense"] or result.nodes("MatMul")  # the input's, for all the steps


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("batch", [None, 4])
def test_both_directions_with_masks_and_states(name, sequences, batch):
    x, mask = data(4, 7, 6), data(4, 7) > -0.3
    mask[1], mask[2, :3] = False, False
    layer = layers.Bidirectional(LAYERS[name](return_sequences=sequences, return_state=True))
    states = [*data(4 if name == "lstm" else 2, 4, 19)]
    built(layer, x)
    shapes = [(batch, None, 6), (batch, None), *[(batch, 19)] * len(states)]
    result = check(
        lambda x, mask, *s: layer(x, mask=mask, initial_state=[*s]), x, mask, *states, shapes=shapes
    )
    assert is_fused(result, 2), why(result)


@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_body_that_has_lost_its_shapes(name):
    x = data(3, 7, 6)
    layer = built(LAYERS[name](), x)
    traced = tf.function(lambda x: tf.identity(layer(x), name="y")).get_concrete_function(
        tf.TensorSpec((None, None, 6), name="x")
    )
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    result = check_graph(frozen.graph.as_graph_def(), ["y:0"], {"x:0": x})
    assert is_fused(result), why(result)


def scan(step, x, h, steps=None, also=lambda loop: ()):
    """Over the first axis."""
    items = tf.TensorArray(tf.float32, tf.shape(x)[0]).unstack(x)
    count = tf.shape(x)[0] if steps is None else steps

    def body(i, h, outputs):
        h = step(items.read(i), h)
        return i + 1, h, outputs.write(i, h)

    empty = tf.TensorArray(tf.float32, count, element_shape=(None, 5))
    loop = tf.while_loop(lambda i, *_: i < count, body, (0, h, empty))
    return loop[1], loop[2].stack(), *also(loop)


U, W = (np.random.default_rng(n).normal(0, 0.3, (5, 5)).astype("f") for n in (0, 1))


def own_cell(x, h):
    return tf.tanh(x @ W + tf.matmul(h, U, transpose_b=True)) * tf.exp(-tf.abs(x)) + 0.1 * h


@pytest.mark.parametrize(
    ("x", "h"),
    [
        ((4, 3, 5), 3),
        ((1, 1, 5), 1),
        ((4, 0, 5), 0),
        ((4, 1, 5), 3),
        ((4, 3, 5), 1),
        ((2, 90, 5), 90),
    ],
)
def test_a_cell_of_ones_own_on_any_sizes(x, h):
    shapes = [(None, None, 5), (None, 5)]
    assert is_fused(check(lambda x, h: scan(own_cell, x, h), data(*x), data(h, 5), shapes=shapes))


def test_a_step_may_read_a_tensor_with_a_row_for_each_item():
    def fn(x, context):
        return scan(lambda x, h: tf.tanh(x * context + h @ U) + 2 * context, x, context)

    assert is_fused(check(fn, data(4, 3, 5), data(3, 5)))


def test_no_steps_infinities_and_large_offsets():
    specs = [tf.TensorSpec((None, 2, 5)), tf.TensorSpec((2, 5))]
    stock, fast = (
        wrap(lambda x, h: scan(own_cell, x, h), input_signature=specs)
        for wrap in (tf.function, mkl.function)
    )
    hard = data(3, 2, 5) * 1e4
    hard[1, 0, 0], hard[0, 1] = np.inf, 0
    for x in (data(0, 2, 5), hard):
        assert_same(stock(x, U[:2]), fast(x, U[:2]))
    assert fast.explain().report.ops_after[KERNEL] == 1


def test_sizes_that_do_not_fit_are_an_error():
    fast = mkl.function(
        lambda x, h: scan(own_cell, x, h),
        input_signature=[tf.TensorSpec((None, None, 5)), tf.TensorSpec((None, 5))],
    )
    with pytest.raises(tf.errors.InvalidArgumentError):
        fast(data(4, 3, 5), data(2, 5))


COUNT = tf.Variable(0.0)
REFUSED = {
    "has a Sin": lambda x, h: scan(lambda x, h: tf.sin(x + h @ U), x, h),
    "has side effects": lambda x, h: scan(lambda x, h: (COUNT.assign_add(1), x + h @ U)[1], x, h),
    "length of a sequence": lambda x, h: scan(own_cell, x, h, 2),
    "a counter": lambda x, h: scan(own_cell, x, h, also=lambda loop: [loop[0]]),
    "not a fixed matrix": lambda x, h: scan(lambda x, h: tf.tanh(h @ x), x, h),
    "an axis other than the last": lambda x, h: scan(lambda x, h: x + h[::-1] @ U, x, h),
    "not a sequence mask": lambda x, h: scan(lambda x, h: tf.where(x > 0, x, h @ U), x, h),
    "comparison": lambda x, h: tf.floor(scan(lambda x, h: tf.tanh(x * 50 + h @ U), x, h)[0]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_loops_stay(reason):
    result = check(REFUSED[reason], data(4, 5, 5), data(5, 5))
    assert not result.ops[KERNEL] and reason in why(result)[0]


def test_the_allow_list_and_native():
    x, h, config = data(4, 3, 5), data(3, 5), mkl.Config(remove_ops=["Tanh"])
    assert "allow-list" in why(check(lambda x, h: scan(own_cell, x, h), x, h, config=config))[0]
    assert not check(lambda x, h: scan(own_cell, x, h), x, h, target="native").ops[KERNEL]


def test_updates_are_seen_and_training_is_right():
    x = tf.constant(data(3, 7, 6))
    layer = built(layers.LSTM(5), x)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x) ** 2)
        return tape.gradient(loss, layer.trainable_variables)

    assert check(step, x).ops[KERNEL] == 2
    fast = mkl.function(lambda x: layer(x))
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(fast(x) ** 2)
        assert_same(step(x), tape.gradient(loss, layer.trainable_variables))
        assert_same(layer(x), fast(x))
        built(layer, x)


@pytest.mark.parametrize("name", ["lstm", "gru", "simple"])
@pytest.mark.parametrize("batch", [None, 3])
def test_lowered_loops_under_enable_and_in_a_frozen_graph(name, batch, grappler):
    x = np.maximum(data(3, 7, 6), 0) * (data(3, 7, 1) > -0.5)
    both = layers.Bidirectional(LAYERS[name](return_sequences=True))
    model = built(keras.Sequential([layers.Masking(), both, LAYERS[name](), layers.Dense(2)]), x)
    spec = tf.TensorSpec((batch, None, 6), name="x")
    frozen = convert_variables_to_constants_v2(
        tf.function(lambda x: model(x)).get_concrete_function(spec)
    )
    result = check_graph(frozen.graph.as_graph_def(), ["Identity:0"], {"x:0": x})
    assert is_fused(result, 3), why(result)

    expected, reports = model(x), grappler()
    assert_same(expected, tf.function(lambda x: model(x), input_signature=[spec])(x))
    assert reports[-1].ops_after[KERNEL] == 3 and not reports[-1].ops_after["Switch"]


def test_fetched_values_keep_their_names():
    def build():
        last, every = scan(own_cell, v1.placeholder(tf.float32, (4, 3, 5), "x"), tf.zeros((3, 5)))
        names.extend(
            [every.name, tf.identity(last).name, every.op.inputs[0].op.inputs[0].op.outputs[0].name]
        )

    names, feeds = [], {"x:0": data(4, 3, 5)}
    graph_def = graph_of(build)
    assert is_fused(check_graph(graph_def, names[:2], feeds))
    assert not check_graph(graph_def, names, feeds).ops[KERNEL]


def test_keras_2():
    pytest.importorskip("tf_keras")
    python("""
        import numpy as np, tensorflow as tf, tf_keras as k
        from helpers import check, data
        x, mask = data(3, 7, 6), data(3, 7) > -0.5
        for cell in (k.layers.LSTM, k.layers.GRU):
            both = k.layers.Bidirectional(cell(5, return_sequences=True))
            for layer in (cell(5), cell(5, "relu"), both):
                layer(x)
                for fn in (lambda x, m: layer(x), lambda x, m: layer(x, mask=m)):
                    result = check(fn, x, mask, shapes=[(None, None, 6), (None, None)])
                    assert "_MklRecurrence" in {n.op for n in result.graph_def.node}, result.report
    """)
