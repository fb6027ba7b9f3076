"""The rewrites of gradient ops, one at a time. test_training.py has whole steps."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, check_graph, data, graph_of, image, python, v1, weights

import tf_mkl_passes as mkl
from tf_mkl_passes.ops import KERNELS


def with_gradients(fn):
    """`fn`'s result, and its gradient by each argument."""

    def both(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = fn(*inputs)
        return y, *tape.gradient(y, inputs, tf.sin(y * 3.0))

    return both


def stock_gradients(result):
    return [op for op in result.ops if op in KERNELS and ("Grad" in op or "Backprop" in op)]


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((1, 1), 1, "SAME"),
        ((1, 1), 2, "VALID"),
        ((3, 3), 1, "SAME"),
        ((3, 3), 2, "SAME"),
        ((3, 2), (3, 1), "VALID"),
        ((2, 5), (4, 2), "SAME"),
    ],
)
@pytest.mark.parametrize("channels", [(3, 19), (35, 8)])
def test_convolution(window, strides, padding, channels, target):
    fn = with_gradients(lambda x, w: tf.nn.conv2d(x, w, strides, padding))
    result = check(fn, data(3, 14, 17, channels[0]), weights(*window, *channels), target=target)
    names = {
        "blocked": ["_MklConvInputGrad", "_MklConvFilterGrad"],
        "native": ["_MklNativeConv2DBackpropInput", "_MklNativeConv2DBackpropFilter"],
    }[target]
    unsafe = (target, window, strides) == ("native", (1, 1), 2)
    assert [result.ops[name] for name in names] == [1, 1 - unsafe]
    assert stock_gradients(result) == ["Conv2DBackpropFilter"] * unsafe


@pytest.mark.blocked
def test_dilations():
    """Stock TensorFlow has this gradient on a CPU only by way of its space-to-batch form."""
    inputs = [tf.constant(x) for x in (data(2, 11, 12, 5), weights(3, 2, 5, 4))]
    fn = with_gradients(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", dilations=(2, 3)))
    reference = with_gradients(lambda x, w: tf.nn.convolution(x, w, 1, "SAME", dilations=(2, 3)))
    blocked = mkl.function(fn)
    assert_same(reference(*inputs), blocked(*inputs))
    ops = blocked.explain(*inputs).report.ops_after
    assert ops["_MklConvInputGrad"] == ops["_MklConvFilterGrad"] == 1
    refusals = mkl.function(fn, "native").explain(*inputs).report.refusals
    assert [r.code for r in refusals if "Backprop" in r.op] == ["unsupported"] * 2


@pytest.mark.blocked
@pytest.mark.parametrize("strides", [1, 2, 3])
@pytest.mark.parametrize("pads", [(1, 0, 0, 2), (5, 4, 3, 7)])
def test_explicit_padding_and_unknown_sizes(strides, pads):
    padding = [[0, 0], pads[:2], pads[2:], [0, 0]]
    fn = with_gradients(lambda x, w: tf.nn.conv2d(x, w, strides, padding))
    for batch in (2, 0):
        shapes = [(None, None, None, 5), (2, 3, 5, 4)]
        inputs = data(batch, 6, 7, 5), weights(2, 3, 5, 4)
        assert not stock_gradients(check(fn, *inputs, shapes=shapes))


@pytest.mark.blocked
@pytest.mark.parametrize("shape", [(4, 20, 20, 32, 48), (1, 4, 4, 200, 170), (9, 31, 33, 2, 3)])
def test_sizes_that_take_other_paths(shape):
    """Winograd; a filter that threads share by columns; sums in several parts."""
    fn = with_gradients(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"))
    assert not stock_gradients(check(fn, data(*shape[:4]), weights(3, 3, *shape[3:])))


@pytest.mark.parametrize(
    ("window", "stride", "padding"), itertools.product([2, 3, 5], [1, 2], ["SAME", "VALID"])
)
def test_depthwise(window, stride, padding, target):
    fn = with_gradients(lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], padding))
    inputs = data(2, 9, 18, 43), data(window, window, 43, 1) / window
    left = ["DepthwiseConv2dNativeBackpropFilter"] if target == "native" else []
    assert stock_gradients(check(fn, *inputs, target=target)) == left


def test_a_depth_multiplier(target):
    fn = with_gradients(lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"))
    result = check(fn, data(2, 6, 7, 5), data(3, 3, 5, 2) / 3, target=target)
    assert result.refused("DepthwiseConv2dNativeBackpropInput") == {"unsupported"}


@pytest.mark.parametrize("sizes", [(2, 9, 12, 5), (9, 12)])
def test_transposed_convolution(sizes, target):
    w = weights(3, 3, 5, 4)

    def fn(x):
        return v1.nn.conv2d_backprop_input(sizes, w, x, [1, 2, 2, 1], "SAME")

    refused = check(fn, data(2, 5, 6, 4), target=target).refused("Conv2DBackpropInput")
    assert refused == ({"unknown-shape"} if (target, len(sizes)) == ("native", 2) else set())


@pytest.mark.parametrize("strides", [[1, 1, 1, 1, 1], [1, 2, 1, 2, 1], [1, 4, 2, 1, 1]])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_conv3d(strides, padding, depth, target):
    fn = with_gradients(lambda x, w: tf.nn.conv3d(x, w, strides, padding))
    result = check(fn, data(2, 6, 5, 7, 3), weights(depth, 2, 3, 3, 11), target=target)
    assert result.compute["_Conv3DBackpropInputV2"] == 1
    if target == "blocked":
        assert result.compute["_VolumeConv"] == result.compute["_ConvFilterGrad"] == 1
    else:
        assert result.refused("Conv3DBackpropFilterV2") == {"unsupported"}


@pytest.mark.parametrize("channels", [5, 19])
def test_the_filter_and_bias_gradients_merge(channels, target):
    fn = with_gradients(lambda x, w, b: tf.nn.bias_add(tf.nn.conv2d(x, w, 2, "SAME"), b))
    result = check(
        fn, data(3, 30, 27, channels), weights(3, 3, channels, 19), data(19), target=target
    )
    (merged,) = result.nodes("Filter")
    if (target, channels) == ("native", 5):
        assert result.declined("BiasAddGrad") == {"unsupported"}
    else:
        assert merged.attr["with_bias"].b or merged.op.endswith("WithBias")
        assert not stock_gradients(result)


@pytest.mark.blocked
def test_a_depthwise_filter_and_bias_gradient_merge():
    fn = with_gradients(
        lambda x, w, b: tf.nn.bias_add(tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"), b)
    )
    result = check(fn, data(3, 8, 7, 11), data(3, 3, 11, 1) / 3, data(11))
    assert result.nodes("FilterGrad")[0].attr["with_bias"].b and not stock_gradients(result)


@pytest.mark.parametrize("obstacle", ["fetched", "ordered"])
def test_gradients_that_must_not_merge(obstacle, target):
    def build():
        x = image()
        bias = tf.raw_ops.BiasAddGrad(out_backprop=x, name="bias")
        with tf.control_dependencies([tf.sin(bias)] if obstacle == "ordered" else []):
            v1.nn.conv2d_backprop_filter(x, (3, 3, 5, 5), x, [1] * 4, "SAME", name="filter")

    outputs = ["filter:0", "bias:0" if obstacle == "fetched" else "Sin:0"]
    result = check_graph(graph_of(build), outputs, {"x:0": data(2, 7, 6, 5)}, target=target)
    assert result.node("filter").op.startswith("_Mkl")
    assert any(result.node("bias").op == op for op in ("BiasAddGrad", "_MklFusion"))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pools(kind, rank, padding, target):
    pool = getattr(tf.nn, f"{kind}_pool{rank}d")
    # Rounding makes ties, whose gradient goes to the first.
    x = np.round(data(2, *(7, 8, 6)[:rank], 11))
    result = check(with_gradients(lambda x: pool(x, 3, 2, padding)), x, target=target)
    (gradient,) = result.nodes("Grad")
    if (kind, rank) == ("max", 3):
        assert result.refused("MaxPool3DGrad") == {"unsupported"}
    elif kind == "avg":
        assert gradient.op.startswith("_MklNative")
    elif target == "blocked":
        assert gradient.op == "_MklMaxPoolGradient"
    else:
        assert result.refused("MaxPoolGrad") == {"non-finite"}


def test_a_max_pool_gradient_finds_the_maxima_in_its_own_input(target):
    def fn(x, y):
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
        pooled = tf.nn.max_pool2d(y, **window)
        return tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=pooled, grad=pooled, **window)

    result = check(fn, data(2, 6, 6, 5), data(2, 6, 6, 5), target=target)
    assert result.ops["_MklMaxPoolGradient"] == (target == "blocked")


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("training", [True, False])
def test_fused_batch_norm(training, layout, target):
    mean, variance, statistics = data(6), data(6) ** 2 + 0.5, []

    def norm(x, scale, offset):
        y, *statistics[:] = v1.nn.fused_batch_norm(
            x, scale, offset, mean, variance, 0.01, layout, training, exponential_avg_factor=0.3
        )
        return y

    def fn(*inputs):
        return with_gradients(norm)(*inputs), statistics[: 2 * training]

    result = check(fn, data(3, 6, 5, 6) * 2 + 1, data(6), data(6), target=target)
    assert {"_FusedBatchNormV3", "_FusedBatchNormGradV3"} <= result.compute.keys()


def test_fused_batch_norm_without_moving_statistics(target):
    fn = with_gradients(lambda *inputs: v1.nn.fused_batch_norm(*inputs)[0])
    result = check(fn, data(3, 6, 5, 7) * 2 + 1, data(7), data(7), target=target)
    assert {"_FusedBatchNormV3", "_FusedBatchNormGradV3"} <= result.compute.keys()


@pytest.mark.blocked
@pytest.mark.parametrize("rows", [300, 1, 0])
def test_a_dense_layer(rows):
    shapes = [(None, 70), (70, 90), (90,)]
    fn = with_gradients(lambda x, w, b: tf.tanh(tf.nn.bias_add(x @ w, b)))
    result = check(fn, data(rows, 70), weights(70, 90), data(90), shapes=shapes)
    assert result.ops["_MklConvFilterGrad"] == 1 and not stock_gradients(result)


def test_native_gradients_never_take_the_reference_kernel():
    script = """
        import itertools, tensorflow as tf, tf_mkl_passes as mkl
        from helpers import data
        from test_gradients import with_gradients
        def fn(x, y):
            results = []
            for c, k, s in itertools.product([3, 16], [1, 3], [1, 2]):
                for conv, image, w in [
                    (tf.nn.conv2d, x, data(k, k, c, 24)),
                    (tf.nn.depthwise_conv2d, x, data(k, k, c, 1)),
                    (tf.nn.conv3d, y, data(k, k, k, c, 24)),
                ]:
                    strides = [1, *[s] * (w.ndim - 2), 1]
                    both = with_gradients(lambda x, w: conv(x, w, strides, "SAME"))
                    results += both(image[..., :c], tf.constant(w))[1:]
            return results
        mkl.function(fn, "native", autograph=False)(data(2, 9, 9, 16), data(2, 5, 5, 5, 16))
    """
    lines = [
        x
        for x in python(script, ONEDNN_VERBOSE="1", TF_ENABLE_ONEDNN_OPTS="0").splitlines()
        if ",backward" in x
    ]
    assert len(lines) == 30 and not [line for line in lines if ",ref" in line]


def formula_ops(result):
    return [[op.decode() for op in node.attr["ops"].list.s] for node in result.nodes("Formula")]


@pytest.mark.blocked
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6, tf.tanh, tf.sigmoid])
@pytest.mark.parametrize("shape", [(4, 13, 11, 19), (90, 700), (40, 90, 1)])
def test_a_batch_norm_and_its_gradient_become_formulas(activation, shape):
    def norm(x, scale, offset):
        mean, variance = tf.nn.moments(x, [*range(len(shape) - 1)])
        return activation(tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3))

    inputs = data(*shape) + 2, 3 * data(shape[-1]), data(shape[-1])
    result = check(with_gradients(norm), *inputs)
    assert not stock_gradients(result) and not result.ops["Mean"] and not result.ops["Tile"]
    formulas = [each for each in result.report.rewrites if each.op == "_MklFormula"]
    assert 4 <= sum(shape in each.input_shapes for each in formulas) <= 9  # passes over the tensor
    result = check(with_gradients(norm), *inputs, shapes=[(None, *shape[1:]), *[shape[-1:]] * 2])
    assert not stock_gradients(result)


@pytest.mark.blocked
@pytest.mark.parametrize(
    "other", [(), (40,), (9, 1), (8, 1, 40), (1, 9, 40), (2, 8, 9, 40), (0, 1, 1, 1)]
)
def test_formulas_broadcast_as_tensorflow_does(other):
    def fn(x, y, tiles):
        masked = tf.raw_ops.ReluGrad(gradients=x, features=x - 0.5)
        grown = tf.tile(x[:2, :3, :8], tiles) * tf.broadcast_to(x[0, 0], tf.shape(x))
        z = -tf.math.squared_difference(tf.maximum(masked, y), grown) / (tf.square(y) + 1.0)
        return tf.add_n([z, z, z]), tf.reduce_mean(masked * grown, [0, 1], keepdims=True)

    inputs = data(8, 9, 40), data(*other), np.int32([4, 3, 5])
    shapes = [(None, None, None), None, (3,)]
    assert check(fn, *inputs, shapes=shapes).ops["_MklFusion"]
    result = check(fn, *inputs, shapes=shapes, config=mkl.Config(layout="channel_blocked"))
    assert len(formula_ops(result)) >= 2 and not result.ops["Tile"] + result.ops["BroadcastTo"]


@pytest.mark.blocked
def test_formulas_pass_nan_and_inf_as_tensorflow_does():
    special = np.float32([np.nan, np.inf, -np.inf, 0, 6, 1, -1])
    x, y = (np.tile(grid.ravel(), 50) for grid in np.meshgrid(special, special))

    def fn(x, y):
        grads = tf.raw_ops.ReluGrad, tf.raw_ops.Relu6Grad
        values = [grad(gradients=x, features=y) for grad in grads]
        return [
            -value for value in [*values, tf.maximum(x, y), x / y, tf.nn.relu(x), tf.nn.relu6(x)]
        ]

    assert len(formula_ops(check(fn, x, y, config="strict"))) == 6


@pytest.mark.blocked
def test_formulas_respect_the_allow_list_and_leave_sums_at_inference_to_fusions():
    def fn(x):
        return tf.raw_ops.ReluGrad(gradients=x * 2.0, features=x)

    x = data(64, 64)
    assert formula_ops(check(fn, x)) == [["Mul", "ReluGrad"]]
    assert formula_ops(check(fn, x, config=mkl.Config(remove_ops=["Mul"]))) == [["ReluGrad"]]
    assert check(fn, x, config=mkl.Config(remove_ops=["ReluGrad"])).refused("ReluGrad") == {
        "not-allowed"
    }
    inference = check(lambda x: tf.reduce_sum(x * x - x, 0), x)
    assert inference.compute == {"_Fusion": 1}
    assert_same(fn(x[:2]), mkl.function(fn)(x[:2]))


def test_an_average_pool_wider_than_its_image_has_the_true_gradient(target):
    """Stock TensorFlow's is wrong here, so the reference is the pool of each single pixel."""
    window, gradient = (
        {"ksize": [1, 1, 6, 1], "strides": [1] * 4, "padding": "SAME"},
        data(1, 1, 5, 1),
    )
    pixels = tf.raw_ops.AvgPool(value=np.eye(5, dtype="f").reshape(5, 1, 5, 1), **window)
    fast = mkl.function(
        lambda g: tf.raw_ops.AvgPoolGrad(orig_input_shape=g.shape, grad=g, **window), target
    )
    assert_same(np.sum(pixels * gradient, (1, 2, 3)).reshape(1, 1, 5, 1), fast(gradient))
    assert fast.explain(gradient).report.ops_after["_MklNativeAvgPoolGrad"] == 1


@pytest.mark.blocked
def test_a_dilated_depthwise_convolution_has_the_true_gradients():
    """Stock TensorFlow's ignore the dilation, so the reference is a filter with holes."""
    x, gradient, w = data(1, 6, 6, 2), data(1, 6, 6, 2), data(3, 3, 2, 1)
    wide = np.zeros((5, 5, 2, 1), np.float32)
    wide[::2, ::2] = w

    def gradients(g, w, **options):
        options |= {"out_backprop": g, "strides": [1] * 4, "padding": "SAME"}
        return (
            tf.raw_ops.DepthwiseConv2dNativeBackpropInput(input_sizes=x.shape, filter=w, **options),
            tf.raw_ops.DepthwiseConv2dNativeBackpropFilter(
                input=x, filter_sizes=w.shape, **options
            ),
        )

    by_input, by_filter = gradients(gradient, wide)
    fast = mkl.function(lambda g: gradients(g, w, dilations=[1, 2, 2, 1]))
    assert_same([by_input, by_filter[::2, ::2]], fast(gradient))
    assert len(fast.explain(gradient).report.rewrites) == 2
