"""Each reason to leave a node stock, or to keep it out of a fusion."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import ONEDNN, check, check_graph, conv, data, graph_of, image, rewritten, v1, weights

import tf_mkl_passes as mkl
from tf_mkl_passes.base import errors
from tf_mkl_passes.targets import registry

X = (2, 7, 6, 5)
ADD, REMOVE = (f"TF_MKL_LAYOUT_PASS_GRAPH_REWRITE_LIST_{end}" for end in ("ADD", "REMOVE"))


def network():
    layer, w = conv(5, 4), weights(4, 3)
    return lambda x: tf.nn.relu(tf.reduce_sum(layer(x), [1, 2]) @ w)


def test_gate_1_device(target):
    def build():
        with tf.device("/GPU:0"):
            conv(5, 4)(image())

    result = rewritten(graph_of(build), target=target, config="recommender")
    assert result.refused("Conv2D") == {"device"} and not result.nodes("_Mkl")


def test_gate_2_quantized_types(target):
    graph_def = graph_of(lambda: tf.quantization.quantize(image(), -1.0, 1.0, tf.qint16))
    assert rewritten(graph_def, target=target).refused("QuantizeV2") == {"no-kernel"}


def test_gate_3_type_attribute(target):
    graph_def = graph_of(lambda: conv(5, 4)(image()))
    del graph_def.node[-1].attr["T"]
    assert rewritten(graph_def, target=target).refused("Conv2D") == {"no-type"}


def test_gate_4_explicit_padding_in_gradients():
    def fn(x):
        pads = [[0, 0], [1, 0], [0, 1], [0, 0]]
        return v1.nn.conv2d_backprop_input(X, w, x, [1] * 4, pads)

    w = weights(2, 2, 5, 5)
    assert check(fn, data(*X), target="native").refused("Conv2DBackpropInput") == {
        "explicit-padding"
    }


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
def test_gate_5_kernel_for_the_type(dtype, target):
    x = np.round(data(4, 4)).astype(dtype)
    assert check(lambda x: x @ x, x, target=target).refused("MatMul") == {"no-kernel"}


def test_arithmetic_on_an_index_is_not_advised_to_use_float32(target):
    result = check(lambda x, i: tf.gather(x @ x, i + 1), data(4, 4), np.int32([1]), target=target)
    assert result.refused("AddV2") == {"unsupported"}


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float16])
def test_gate_5_half_precision_needs_the_cpu(dtype, target, monkeypatch):
    graph_def = graph_of(lambda: [tf.matmul(x, x) for x in [image((4, 4), dtype)] * 2])
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(registry, "cpu_supports", lambda dtype: False)
    with pytest.warns(mkl.FallbackWarning, match="AVX-512") as warned:
        assert rewritten(graph_def, target=target).refused("MatMul") == {"cpu"}
    assert len(warned) == 1
    monkeypatch.setattr(registry, "cpu_supports", lambda dtype: True)
    monkeypatch.setattr(registry, "multiplies_bfloat16", lambda: True)
    assert rewritten(graph_def, target=target).ops["_MklMatMul"] == 2


def test_gate_6_profile(target):
    result = check(network(), data(*X), target=target, config="recommender")
    assert result.refused("Conv2D") == {"not-allowed"}
    assert not result.ops["MatMul"] and result.ops["Relu"] == (target == "native")


@pytest.mark.blocked
def test_gate_6_environment(monkeypatch):
    monkeypatch.setenv(ADD, "Conv2D, MatMul")
    monkeypatch.setenv(REMOVE, "MatMul")
    result = check(network(), data(*X), config="recommender")
    assert result.ops["_MklBlockedConv"] == 1 and result.refused("MatMul") == {"not-allowed"}


@pytest.mark.blocked
def test_a_removed_op_is_not_fused():
    result = check(network(), data(*X), config=mkl.Config(remove_ops=["Relu"]))
    assert result.ops["_MklDense"] == 1 and result.refused("Relu") == {"not-allowed"}


@pytest.mark.parametrize(
    ("op", "code", "fn"),
    [
        (
            "MaxPool",
            "unsupported",
            lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 5], [1, 1, 1, 5], "VALID"),
        ),
        (
            "MaxPool",
            "unsupported",
            lambda x: tf.nn.max_pool2d(x, 3, 1, [[0, 0], [1, 0], [0, 1], [0, 0]]),
        ),
        ("Mean", "unsupported", lambda x: tf.reduce_mean(x, 1)),
        ("Relu", "plain-input", tf.nn.relu),
        ("Mul", "plain-input", lambda x: x * x),
        ("AddN", "plain-input", lambda x: tf.add_n([x, x, x])),
        ("ConcatV2", "plain-input", lambda x: tf.concat([x, x], 1)),
        (
            "ConcatV2",
            "unsupported",
            lambda x: tf.raw_ops.ConcatV2(
                values=[tf.nn.avg_pool2d(x, 1, 1, "SAME"), x], axis=tf.constant(1, tf.int64)
            ),
        ),
    ],
)
@pytest.mark.blocked
def test_gate_7_own_rule(op, code, fn):
    assert check(fn, data(*X)).refused(op) == {code}


@pytest.mark.parametrize(
    ("change", "text"),
    [({"fused_ops": ["BiasAdd", "Mish"]}, "known list"), ({"transpose_a": True}, "transpose_a")],
)
def test_gate_7_fused_matmul(change, text, target):
    from tf_mkl_passes.graph import ops

    graph_def = graph_of(
        lambda: [image((4, 4)), tf.constant(data(4, 4), name="w"), tf.constant(data(4), name="b")]
    )
    attrs = {"T": tf.float32, "num_args": 1, "fused_ops": ["BiasAdd"], **change}
    node = graph_def.node.add(name="y", op="_FusedMatMul", input=["x", "w", "b"])
    for name, value in ops.encode("_FusedMatMul", **attrs).items():
        node.attr[name].CopyFrom(value)
    (refusal,) = rewritten(graph_def, target=target).report.refusals
    assert refusal.code == "unsupported" and text in refusal.text


def test_native_never_takes_a_variable_filter():
    w = tf.Variable(weights(3, 3, 5, 4))
    result = check(lambda x: tf.nn.conv2d(x, w, 1, "SAME"), data(*X), target="native")
    assert result.refused("Conv2D") == {"variable-weights"}


def test_native_needs_the_channel_count():
    result = check(conv(5, 4), data(*X), target="native", shapes=[(2, 7, 6, None)])
    assert result.refused("Conv2D") == {"unknown-shape"}


def test_strict_native_refuses_what_may_be_empty():
    result = check(
        conv(5, 4), data(0, 7, 6, 5), target="native", config="strict", shapes=[(None, 7, 6, 5)]
    )
    assert result.refused("Conv2D") == {"maybe-empty"}


@pytest.mark.parametrize(("inner", "stays"), [(1, True), (None, True), (3, False)])
def test_one_matrix_times_a_batch_with_an_inner_axis_of_size_one(inner, stays):
    x, w = data(2, inner or 1, 9, 11), data(11, 8)
    result = check(lambda x, w: x @ w, x, w, target="native", shapes=[(2, inner, 9, 11), w.shape])
    assert result.refused("BatchMatMulV2") == ({"unsupported"} if stays else set())
    assert result.ops["_MklBatchMatMulV2"] == (not stays)


@pytest.mark.blocked
def test_an_activation_after_onednn_keeps_nan():
    layer, x = conv(5, 4), data(*X)
    x[0, 2, 2, 0] = np.nan
    assert check(lambda x: tf.nn.relu(layer(x)), x, config=ONEDNN).compute == {"_Conv": 1}


def test_an_infinite_scale_is_not_folded():
    layer, scale = conv(5, 2), np.float32([1, np.inf])
    assert check(lambda x: layer(x) * scale, data(*X)).declined("Mul") == {"precision"}


def conv_then_relu(between=lambda y: None, device=""):
    def build():
        y = tf.nn.conv2d(image(), weights(3, 3, 5, 4), 1, "SAME", name="conv")
        between(y)
        with tf.device(device):
            tf.nn.relu(y, name="out")

    return graph_of(build)


def ordered_after(y):
    with tf.control_dependencies([y]):
        tf.constant(1.0, name="other")


@pytest.mark.parametrize(
    ("code", "outputs", "options"),
    [
        ("other-reader", ["other:0"], {"between": lambda y: tf.sin(y, name="other")}),
        ("fetched", ["conv:0"], {}),
        ("control-edge", ["other:0"], {"between": ordered_after}),
        ("mixed-devices", [], {"device": "/CPU:0"}),
    ],
)
def test_the_engine_refuses_unsafe_merges(code, outputs, options, target):
    graph_def = conv_then_relu(**options)
    result = check_graph(graph_def, ["out:0", *outputs], {"x:0": data(*X)}, target=target)
    assert result.declined("Relu") == {code}
    assert len(result.nodes("Conv")) == 1 and result.nodes("Conv")[0].op.startswith("_Mkl")


def test_the_engine_refuses_mixed_types():
    graph_def = conv_then_relu()
    graph_def.node[-1].attr["T"].type = tf.float64.as_datatype_enum
    result = rewritten(graph_def)
    assert result.declined("Relu") == {"mixed-types"}
    assert [refusal.code for refusal in result.report.refusals] == ["no-shapes", "no-kernel"]


def test_every_candidate_is_accounted_for(target):
    from tf_mkl_passes.ops import KERNELS

    graph_def = graph_of(lambda: tf.sigmoid(tf.sin(network()(image()))))
    report = rewritten(graph_def, target=target).report
    accounted = [
        *(n for r in report.rewrites for n in r.sources),
        *(r.node for r in report.refusals),
    ]
    candidates = {node.name for node in graph_def.node if node.op in KERNELS}
    fused = {n for r in report.rewrites if r.op == "_MklFusion" for n in r.sources}
    assert sorted(accounted) == sorted(candidates | fused)
    assert all(refusal.advice for refusal in report.refusals)
