"""`mkl.function` as a drop-in for `tf.function`."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CHANNEL_BLOCKED, all_nodes, assert_same, check, conv, data, weights

import tf_mkl_passes as mkl

X = (2, 7, 6, 5)


def uses_mkl(fn, *args, **kwargs):
    return any(op.startswith("_Mkl") for op in fn.explain(*args, **kwargs).report.ops_after)


def ops_that_ran(call):
    """From the runtime, not from the graph that it was given."""
    from tensorflow.python.eager import context

    context.enable_graph_collection()
    try:
        call()
        ran = context.export_run_metadata().function_graphs
    finally:
        context.disable_graph_collection()
    graphs = [graph for function in ran for graph in function.partition_graphs]
    return {node.op for graph in graphs for node in all_nodes(graph)}


class Net(tf.Module):
    def __init__(self):
        self.w, self.scale = tf.Variable(weights(3, 3, 5, 5)), tf.Variable(data(5))
        self.big = tf.constant(weights(5, 1000))

    def stock(self, x):
        return tf.tanh(tf.nn.conv2d(x, self.w, 1, "SAME") * self.scale) @ self.big

    @mkl.function
    def live(self, x, factor=1.0, *, shift=0.0):
        return self.stock(x) * factor + shift

    @mkl.function(freeze=True)
    def frozen(self, x):
        return self.stock(x)


def test_methods_keywords_and_defaults():
    x = data(*X)
    for net in (Net(), Net()):
        assert_same(net.stock(x), net.live(x))
        assert_same(net.stock(x) * 2 + 1, net.live(shift=1.0, x=x, factor=2.0))
        assert uses_mkl(net.live, x)
    assert net.live.__name__ == "live"


def test_retracing_and_the_concrete_function(target):
    layer = conv(5, 4)
    fast = mkl.function(layer, target)
    for batch in (1, 3, 1):
        assert_same(layer(x := tf.constant(data(batch, 7, 6, 5))), fast(x))
    assert fast.experimental_get_tracing_count() == 2
    concrete = fast.get_concrete_function(tf.TensorSpec((None, 7, 6, 5)))
    assert any(op.type.startswith("_Mkl") for op in concrete.graph.get_operations())
    assert concrete.output_shapes.as_list() == [None, 7, 6, 4]
    assert_same(layer(x), concrete(x=x))


def test_nests_ragged_and_sparse():
    layer = conv(5, 4)

    def fn(inputs, extra):
        y = layer(inputs["image"])
        return {"y": (y, None), "r": inputs["ragged"] * y[0, 0, 0, 0], "s": extra[0] * 2.0}

    inputs = {"image": tf.constant(data(*X)), "ragged": tf.ragged.constant([[1.0], [2.0, 3.0]])}
    extra, fast = [tf.sparse.from_dense([[0.0, 1.0]])], mkl.function(fn)
    actual = fast(inputs, extra)
    assert_same(fn(inputs, extra), actual)
    assert isinstance(actual["r"], tf.RaggedTensor) and isinstance(actual["s"], tf.SparseTensor)
    assert uses_mkl(fast, inputs, extra)


@pytest.mark.parametrize("freeze", [False, True])
def test_variables_made_on_the_first_call(freeze):
    layer, x = keras.layers.Conv2D(4, 3), data(*X)
    fast = mkl.function(lambda x: layer(x), freeze=freeze)
    actual = fast(x)
    assert_same(layer(x), actual)
    assert (fast.explain(x).report.ops_after["ReadVariableOp"] == 0) == freeze


def test_a_variable_made_from_the_first_input():
    made, layer = [], conv(5, 4)

    @mkl.function(input_signature=[tf.TensorSpec((None, 7, 6, 5))])
    def fn(x):
        if not made:
            made.append(tf.Variable(tf.reduce_sum(x)))
        return layer(x) * made[0]

    x = data(*X)
    assert_same(layer(x) * x.sum(), fn(x))
    assert_same(layer(2 * x) * x.sum(), fn(2 * x))
    assert uses_mkl(fn, x)


@pytest.mark.parametrize(
    "update",
    [
        lambda v: v.assign(v * -2),
        lambda v: v.assign_add(tf.ones_like(v)),
        lambda v: v.scatter_add(tf.IndexedSlices(tf.ones_like(v[:1]), tf.constant([0]))),
        lambda v: tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=0.5, delta=v + 1),
    ],
)
@pytest.mark.blocked
def test_live_variables_see_every_update_and_frozen_ones_none(update):
    net, x = Net(), data(*X)
    first = net.stock(x)
    for variable in (net.w, net.scale, net.w, net.scale, net.w):
        assert_same(net.stock(x), net.live(x))
        assert_same(first, net.frozen(x))
        update(variable)
    assert net.live.explain(x).report.ops_after["_MklBlockedConv"] == 1


def test_a_variable_as_an_argument():
    fast, x = mkl.function(lambda x, w: x @ w), data(3, 5)
    for w in (tf.Variable(data(5, 4)), tf.Variable(data(5, 4))):
        assert_same(x @ w, fast(x, w))
    assert uses_mkl(fast, x, w)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.blocked
def test_stateful_ops_run_in_order(freeze):
    start = weights(3, 3, 5, 5)
    w, calls = tf.Variable(start), tf.Variable(0)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [2.0]), -1.0)

    def fn(x):
        w.assign(start)
        before = tf.nn.conv2d(x, w, 1, "SAME")
        w.assign(w * table.lookup(tf.constant("a")))
        calls.assign_add(1)
        return before, tf.nn.conv2d(x, w, 1, "SAME")

    result = check(fn, data(*X), freeze=freeze)
    assert calls.numpy() == 2 and result.ops["_MklBlockedConv"] == 2
    assert result.refused("Variable") == ({"not-frozen"} if freeze else set())


@pytest.mark.parametrize("freeze", [False, True])
def test_loops_branches_and_nested_functions(freeze, target):
    w, other = tf.Variable(weights(3, 3, 5, 5)), conv(5, 5)
    inner = tf.function(lambda x: tf.tanh(tf.nn.conv2d(x, w, 1, "SAME")))

    def fn(x, n):
        _, y = tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, inner(other(x))), [0, x])
        return tf.cond(n > 2, lambda: other(y), lambda: inner(y))

    for n in (1, 3):
        result = check(fn, data(*X), n, freeze=freeze, target=target)
        assert result.ops["Conv2D"] == (target == "native" and not freeze)
        assert bool(result.ops["ReadVariableOp"]) != freeze


@pytest.mark.blocked
def test_a_function_shared_by_two_variables_stays_live():
    a, b = tf.Variable(data(5, 5)), tf.Variable(data(5, 5))
    inner = tf.function(lambda x, w: x @ w)
    result = check(lambda x: inner(inner(x, a), b), data(3, 5), freeze=True)
    assert result.refused("Variable") == {"not-frozen"} and result.ops["_MklDense"] == 1


@pytest.mark.blocked
def test_the_rewritten_ops_are_what_runs_inside_other_functions():
    layer, x = conv(5, 5), tf.constant(data(*X))
    inner = tf.function(layer)
    inner(x)
    fast = mkl.function(lambda x: inner(x))
    outer = tf.function(lambda x: fast(x) + 1)
    ran = ops_that_ran(lambda: assert_same(layer(x) + 1, outer(x)))
    assert "_MklBlockedConv" in ran and "Conv2D" not in ran


@pytest.mark.blocked
def test_nested_in_itself_and_in_tf_data():
    net, xs = Net(), data(6, *X)
    outer = mkl.function(lambda x: tf.nn.softmax(net.frozen(x)))
    mapped = tf.data.Dataset.from_tensor_slices(xs).map(outer, num_parallel_calls=3)
    assert_same([tf.nn.softmax(net.stock(x)) for x in xs], list(mapped))
    assert outer.explain(xs[0]).report.ops_after["_MklBlockedConv"] == 1


@pytest.mark.parametrize("options", [{}, {"config": CHANNEL_BLOCKED}, {"target": "native"}])
def test_eight_threads_with_different_shapes(options):
    a, b = conv(16, 32), conv(32, 16, 1)

    def fn(x):
        return tf.nn.max_pool2d(b(tf.nn.relu(a(x))) + x, 2, 2, "SAME")

    fast = mkl.function(fn, input_signature=[tf.TensorSpec((None, None, None, 16))], **options)
    xs = [data(1 + i % 3, 4 + i, 30 - i, 16) for i in range(24)]
    with ThreadPoolExecutor(8) as pool:
        assert_same([fn(x) for x in xs] * 30, list(pool.map(fast, xs * 30)))
    assert uses_mkl(fast, xs[0])


def gradients(fn, x, variables):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(fn(x) ** 2)
    return tape.gradient(loss, [x, *variables])


@pytest.mark.parametrize("how", ["eager", "traced outer", "tape inside", "traced under the tape"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.blocked
def test_gradients(how, frozen):
    net, x = Net(), tf.constant(data(*X))
    variables = [] if frozen else [net.w, net.scale]
    expected, fast = gradients(net.stock, x, variables), net.frozen if frozen else net.live
    fast(x)
    if frozen:
        net.w.assign(net.w * 3)
    outer = tf.function(lambda x: fast(x))
    if how == "traced outer":
        assert "_MklBlockedConv" in ops_that_ran(lambda: outer(x))
    differentiate = tf.function(gradients) if how == "tape inside" else gradients
    assert_same(
        expected, differentiate(fast if how in ("eager", "tape inside") else outer, x, variables)
    )
    assert "_MklBlockedConv" in ops_that_ran(lambda: tf.function(lambda x: fast(x))(x))


def test_second_derivatives():
    net, x = Net(), tf.constant(data(*X))
    expected, actual = (
        gradients(lambda x, f=f: gradients(f, x, [])[0], x, [net.w]) for f in (net.stock, net.live)
    )
    assert_same(expected, actual)


def test_a_gradient_sees_the_dropout_mask_of_its_own_forward_pass():
    w, x = np.eye(50, dtype=np.float32), tf.ones((4, 50))
    fast = mkl.function(lambda x: tf.nn.dropout(x @ w, 0.5))
    outer = tf.function(lambda x: fast(x))
    outer(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = outer(x)
    assert_same(y, tape.gradient(y, x))
    assert uses_mkl(fast, x)


@pytest.mark.blocked
def test_xla_is_left_stock():
    layer, x = conv(5, 5), data(*X)
    assert check(layer, x, jit_compile=True).refused("Conv2D") == {"jit-compile"}
    compiled = tf.function(layer, jit_compile=True)
    result = check(lambda x: layer(compiled(x)), x)
    assert result.refused("Conv2D") == {"jit-compile"} and result.ops["_MklBlockedConv"] == 1
    net = Net()
    for fast in (net.live, net.frozen):
        fast(x)
    assert_same(net.stock(x), tf.function(lambda x: net.live(x), jit_compile=True)(x))
    assert_same(net.stock(x), tf.function(lambda x: net.frozen(x), jit_compile=True)(x))


def test_nodes_on_a_gpu_are_left_stock():
    layer = conv(5, 5)

    def fn(x):
        with tf.device("/GPU:0"):
            return layer(x)

    assert check(fn, data(*X)).refused("Conv2D") == {"device"}


def test_a_failure_in_the_passes_warns_and_runs_stock(monkeypatch):
    monkeypatch.setattr("tf_mkl_passes.passes.pipeline.rewrite", lambda *args: 1 / 0)
    with pytest.warns(mkl.FallbackWarning, match="ZeroDivisionError"):
        result = check(conv(5, 5), data(*X))
    assert result.ops["Conv2D"] == 1 and result.refused("") == {"failed"}


@pytest.mark.blocked
def test_saving_stores_the_rewritten_functions(tmp_path):
    net, x = Net(), tf.constant(data(*X))
    net.live(x)
    tf.saved_model.save(net, str(tmp_path), signatures=net.frozen.get_concrete_function(x))
    loaded, before = tf.saved_model.load(str(tmp_path)), net.stock(x)
    for module in (net, loaded):
        module.w.assign(module.w * 2)
    ran = ops_that_ran(lambda: assert_same(net.stock(x), loaded.live(x)))
    assert "_MklBlockedConv" in ran and "Conv2D" not in ran
    assert_same(before, loaded.signatures["serving_default"](x)["output_0"])


def test_assert_same_outputs(assert_same_outputs):
    layer, count, x = conv(5, 5), tf.Variable(1.0), data(*X)
    assert assert_same_outputs(lambda x: layer(x) * count.assign_add(1.0), x).rewrites
    assert assert_same_outputs(Net().frozen, x).rewrites
    with pytest.raises(AssertionError, match="output 0: largest error"):
        mkl.testing.assert_same_outputs(lambda x: layer(x) + tf.random.normal([5]), x)
    with pytest.raises(AssertionError, match="nothing was rewritten"):
        assert_same_outputs(tf.sin, x)
    assert not assert_same_outputs(tf.sin, x, allow_unchanged=True).rewrites


def test_repeated_calls_that_skip_the_dispatch_behave_the_same():
    net, x = Net(), tf.constant(data(*X))
    fast = mkl.function(lambda x: {"y": [net.stock(x)]})
    for _ in range(4):
        net.w.assign(net.w * -0.9)
        assert_same(net.stock(x), fast(x)["y"][0])
    assert len(fast._function_cache.direct_calls._by_shapes) == 1
    assert_same(net.stock(x[:1]), fast(x[:1])["y"][0])
    assert_same(gradients(net.stock, x, [net.w]), gradients(lambda x: fast(x)["y"][0], x, [net.w]))


def test_a_copy_is_rewritten_too():
    layer, x = conv(5, 4), data(*X)
    clone = copy.deepcopy(mkl.function(layer))
    assert_same(layer(x), clone(x))
    assert uses_mkl(clone, x)


def test_an_array_that_is_changed_and_assigned_again_is_seen():
    spare = np.zeros(64 * 64 + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4  # TensorFlow shares only aligned arrays
    array = spare[start : start + 64 * 64].reshape(64, 64)
    w, x = tf.Variable(array), data(3, 64)
    fast = mkl.function(lambda x: x @ w)
    for _ in range(3):
        array[5, 7] += 1
        w.assign(array)
        assert_same(x @ array, fast(x))
    assert uses_mkl(fast, x)


@pytest.mark.blocked
def test_eager_calls_read_their_variables_in_one_node_and_keep_them_alive():
    def make():
        w, unused = tf.Variable(weights(3, 3, 5, 4)), tf.Variable(1.0)
        large, bias = tf.constant(weights(4, 2000)), tf.Variable(data(4))

        def fn(x):
            unused.read_value()
            return tf.matmul(tf.nn.conv2d(x, w, 1, "SAME") + bias, large), w.read_value()

        return fn, w

    fn, w = make()
    rewritten, x = mkl.function(fn), tf.constant(data(1, 4, 4, 5))
    for _ in range(3):
        assert_same(fn(x), rewritten(x))
        w.assign(w * 2)
    concrete, expected = rewritten.get_concrete_function(x), fn(x)
    ops = [node.op for node in concrete._eager_body._owner.definition.node_def]
    assert ops.count("_ReadVariablesOp") == ops.count("ReadVariableOp") == 1  # this one is returned
    del fn, w, rewritten
    gc.collect()
    make()  # new variables of the same names
    assert_same(expected, concrete._eager_body.run([x]))


@pytest.mark.parametrize("shape", [(6,), (1, 1, 1, 6)])
@pytest.mark.blocked
def test_vector_math_sees_each_update(shape):
    layer, vectors = conv(5, 6), [tf.Variable(data(6) ** 2 + 0.5) for _ in range(4)]

    def fn(x):
        mean, variance, offset, scale = (tf.reshape(v, shape) for v in vectors)
        y = tf.nn.batch_normalization(layer(x), mean, variance, offset, scale, 1e-3)
        return y, tf.atan2(tf.math.rsqrt(variance + 1e-3) * scale, x[0, 0, 0, :1])

    rewritten, x = mkl.function(fn), tf.constant(data(2, 4, 4, 5))
    for vector in vectors:
        for _ in range(2):
            assert_same(fn(x), rewritten(x))
        vector.assign_add(tf.ones(6))
    assert_same(fn(x), rewritten(x))
    ops = rewritten.explain(x).report.ops_after
    assert (ops["_MklVectorMath"], ops["Rsqrt"], ops["Reshape"]) == (1, 0, len(shape) > 1)


@pytest.mark.blocked
def test_eager_calls_reach_a_resource_that_has_no_name():
    table = tf.lookup.experimental.MutableHashTable(
        tf.int64, tf.float32, 0.0, experimental_is_anonymous=True
    )
    layer, total, x = conv(5, 5), tf.Variable(0.0), tf.constant(data(1, 4, 4, 5))

    def fn(x):
        y = layer(layer(layer(layer(x))))
        tf.raw_ops.LookupTableInsertV2(
            table_handle=table.resource_handle, keys=np.int64([1]), values=[2.0]
        )
        tf.raw_ops.AssignAddVariableOp(resource=total.handle, value=1.0)
        return y

    rewritten = mkl.function(fn)
    results = [rewritten(x) for _ in range(2)]
    assert rewritten.get_concrete_function(x)._eager_body
    assert (float(total), float(table.lookup(np.int64(1)))) == (2, 2)
    assert_same([fn(x)] * 2, results)
