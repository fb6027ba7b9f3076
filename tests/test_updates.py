"""Training a model with tables: sparse gradients, and an optimizer's writes in place."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import REACHES_VARIABLES
from helpers import assert_same, data, python, weights
from lookup_forms import ROWS, bags

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked


def train(decorate, optimizer, steps=4):
    keras.utils.set_random_seed(0)
    ids = keras.Input((3,), dtype="int32")
    fields = [keras.layers.Embedding(300, 12, "random_normal")(ids[:, k]) for k in range(3)]
    hidden = keras.layers.Dense(64, "tanh")(keras.layers.concatenate(fields))
    model, updates = (
        keras.Model(ids, keras.layers.Dense(1)(hidden)),
        keras.optimizers.get(optimizer),
    )
    updates.build(model.trainable_variables)

    @decorate
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - 1) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        assert sum(isinstance(each, tf.IndexedSlices) for each in gradients) == 3
        updates.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    batches = np.random.default_rng(0).integers(0, 40, (steps, 32, 3), "i") * 7
    results = [step(tf.constant(x)) for x in batches]
    return step, [results, [v.numpy() for v in (*model.weights, *updates.variables)]]


@pytest.mark.parametrize(
    ("optimizer", "wanted"),
    [
        ("sgd", {"_MklScatter": 3, "UnsortedSegmentSum": 0}),
        ("adagrad", {"_MklScatter": 6, "ResourceScatterSub": 0, "_MklHasZeroOrNan": 3}),
        ("adam", {"_MklUpdates": 7, "UnsortedSegmentSum": 0}),
        ("rmsprop", {}),
    ],
)
def test_steps_give_stocks_weights(optimizer, wanted):
    (_, expected), (step, actual) = (train(d, optimizer) for d in (tf.function, mkl.function))
    assert_same(expected, actual)
    ops = step.explain(tf.zeros((32, 3), tf.int32)).report.ops_after
    wanted = wanted if REACHES_VARIABLES else {"_MklUpdates": 0, "_MklScatter": 0}
    assert ops["_MklLookup"] == 1 and {name: ops[name] for name in wanted} == wanted


@pytest.mark.variables
def test_under_a_mirrored_strategy():
    script = """
        import keras, numpy as np, tensorflow as tf, tf_mkl_passes as mkl
        from helpers import assert_same
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy, L = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), keras.layers
        ids, found = tf.constant([[1, 7], [7, 299]]), []
        for decorate in (tf.function, mkl.function):
            with strategy.scope():
                keras.utils.set_random_seed(0)
                parts = [keras.Input((2,), dtype="int32"), L.Embedding(300, 12), L.Flatten()]
                model, adam = keras.Sequential([*parts, L.Dense(3)]), keras.optimizers.Adam()
                adam.build(model.weights)
            def learn(x):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - 1) ** 2)
                adam.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
            step = decorate(lambda x: strategy.run(learn, (x,)))
            [step(ids) for _ in range(3)]
            found.append(model.get_weights())
        assert_same(*found)
        ops = step.explain(ids).report.ops_after
        assert (ops["_MklLookup"], ops["_MklUpdates"]) == (2, 18), ops
        assert not ops["AssignSubVariableOp"], ops
    """
    python(script)


def test_a_tape_around_the_call_gets_a_sparse_gradient():
    table, w = tf.Variable(data(ROWS, 4)), weights(4, 2)
    ids = bags(np.random.default_rng(0), 5)[0]

    def fn(x):
        return tf.nn.safe_embedding_lookup_sparse(table, x) @ w

    found = []
    for function in (fn, mkl.function(fn)):
        function(ids), function(ids)
        with tf.GradientTape() as tape:
            loss = function(ids) ** 2
        found.append(tape.gradient(loss, table))
    assert isinstance(found[1], tf.IndexedSlices)
    assert_same(*map(tf.convert_to_tensor, found))


def stepped(write, *inputs, shapes=None, shape=(200, 17)):
    """`write` is part of a training step. Returns the rewritten function, and its ops."""
    first, found = data(*shape), []
    signature = shapes and [tf.TensorSpec(s, x.dtype) for s, x in zip(shapes, inputs, strict=True)]
    for decorate in (tf.function, mkl.function):
        variable = tf.Variable(first)

        def step(*args, variable=variable):
            with tf.name_scope("gradient_tape"):  # as autodiff names what it computes
                gradient = tf.negative(args[0])
            return write(variable, gradient, *args[1:])

        function = decorate(step, input_signature=signature)
        found.append([function(*inputs), function(*inputs), variable.numpy()])
    assert_same(*found)
    return function, function.explain(*inputs).report.ops_after


def _moment(m, rows, ids, count):
    m.assign_add((tf.math.unsorted_segment_sum(rows, ids, count) - m) * 0.25, read_value=False)
    return count


@pytest.mark.parametrize(
    ("rows", "ids", "count"),
    [
        ((4, 17), [199, -1, 0, 199], 200),
        ((0, 17), [], 200),
        ((2, 1), [3, 3], 200),
        ((2, 17), [0, 0], 1),
    ],
)
@pytest.mark.variables
def test_a_sparse_gradient_with_repeats_gaps_and_broadcasting(rows, ids, count):
    inputs = map(tf.constant, (data(*rows), np.int64(ids), np.int32(count)))
    function, ops = stepped(_moment, *inputs, shapes=[(None, None), (None,), ()])
    assert ops["_MklUpdates"] == 1 and not ops["UnsortedSegmentSum"]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"segment_ids\[0\] = 200 is out of"):
        function(data(1, 17), np.int64([200]), np.int32(200))


@pytest.mark.parametrize("name", ["ResourceScatterAdd", "ResourceScatterSub"])
@pytest.mark.parametrize("shape", [(4,), (0,), (3, 2), (40_000,)])
@pytest.mark.variables
def test_a_scatter_with_repeats_leaves_earlier_reads_alone(name, shape):
    def write(m, rows, ids):
        before = m.read_value()
        getattr(tf.raw_ops, name)(resource=m.handle, indices=ids, updates=rows)
        return before, m.read_value()

    ids, rows = np.random.default_rng(0).choice([0, 7, 8, 199], shape), data(*shape, 17)
    shapes = [[None] * rows.ndim, [None] * ids.ndim]
    function, ops = stepped(write, tf.constant(rows), tf.constant(ids), shapes=shapes)
    assert ops["_MklScatter"] == 1 and not ops[name]
    if ids.size:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 200 is not in \[0, 200\)"):
            function(rows, ids + 200 - ids.flat[0])
        with pytest.raises(tf.errors.InvalidArgumentError, match="Must have updates"):
            function(rows[..., 1:], ids)


@pytest.mark.variables
def test_packed_weights_see_a_scatter():
    def write(m, x):
        before = x @ m
        m.scatter_add(tf.IndexedSlices(x[:, :17], [3, 5]))
        return before, x @ m

    ops = stepped(write, tf.constant(data(2, 200)))[1]
    assert (ops["_MklScatter"], ops["_MklDense"]) == (1, 2)


def test_a_scatter_of_one_number_stays_stock():
    def write(m, _):
        tf.raw_ops.ResourceScatterAdd(resource=m.handle, indices=[1, 3], updates=2.0)
        return m.read_value()

    assert stepped(write, tf.constant(data(2, 2)))[1]["ResourceScatterAdd"] == 1


def test_values_that_others_need_are_not_overwritten():
    def keeps_old(m, g):
        old = m.read_value()
        m.assign_add((g - old) * 0.5, read_value=False)
        return old

    def keeps_change(m, g):
        change = (g - m) * 0.5
        m.assign_sub(change, read_value=False)
        return change

    def writes_between(m, g):
        change = (g - m) * 0.5
        m.assign(g * g, read_value=False)
        m.assign_add(change, read_value=False)
        return g

    fused = (1, 0, 1) if REACHES_VARIABLES else (0, 0, 0)
    for write, count in zip((keeps_old, keeps_change, writes_between), fused, strict=True):
        assert stepped(write, tf.constant(data(200, 17)))[1]["_MklUpdates"] == count


def test_the_search_for_zeros_and_nans():
    x = data(6, 19)
    x[0, 18], x[2, 0], x[3, 5], x[4, 1] = 0, np.nan, -0.0, np.inf

    def search(other):
        return lambda _, x: tf.reduce_any(tf.equal(x, other) | tf.math.is_nan(x), 1)

    assert stepped(search(0.0), tf.constant(x))[1]["_MklHasZeroOrNan"] == 1
    assert not stepped(search(1.0), tf.constant(x))[1]["_MklHasZeroOrNan"]


@pytest.mark.variables
@pytest.mark.parametrize(("is_gathered", "decays"), [(False, False), (False, True), (True, False)])
def test_a_scatter_leaves_whole_reads_free_unless_the_table_is_gathered_from(is_gathered, decays):
    def make(decorate):
        table, w = tf.Variable(np.ones((50, 4), "f")), tf.Variable(np.eye(4, dtype="f"))

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.sin(x @ w)
            if decays:
                table.assign_sub(0.1 * table * tf.reduce_mean(loss))
            table.scatter_add(tf.IndexedSlices(tape.gradient(loss, x), tf.constant([1, 7])))
            return table.read_value(), tf.gather(table, [7]) if is_gathered else x

        return table, decorate(step)

    (_, stock), (table, ours), x = make(tf.function), make(mkl.function), tf.constant(data(2, 4))
    # A result that is still held must not see the later writes.
    assert_same([stock(x) for _ in range(3)], [ours(x) for _ in range(3)])
    (scatter,) = [n for n in ours.explain(x).graph_def.node if n.op == "_MklScatter"]
    assert scatter.attr["is_read_whole"].b != is_gathered
    first, second = (np.asarray(memoryview(table.value())) for _ in range(2))
    assert np.shares_memory(first, second) != is_gathered
