"""The plan: which algorithm runs, what `describe` says of it, and its tasks on many threads."""

import dataclasses
import heapq
import itertools
import pickle
from pathlib import Path

import check_layers
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, data, python, v1, weights
from kernel_layers import ATTENTION, CHAIN, CONV, DENSE, Layer, layers_of
from raw_ops import call

import tf_mkl_passes as mkl
from tf_mkl_passes.graph import ops
from tf_mkl_passes.kernels import plans
from tf_mkl_passes.ops import LIBRARY_OPS, programs
from tf_mkl_passes.verify.sample_models import sample_model

pytestmark = pytest.mark.blocked

# Those of the benchmark's suite of images.
APPLICATIONS = ["ResNet50", "MobileNetV2", "DenseNet121", "InceptionV3", "EfficientNetB0"]
MODELS = [*APPLICATIONS, "Encoder", "MLP", "Small"]
MACHINES = [
    plans.Machine("AVX2", 32 << 10, 256 << 10, 1),
    plans.Machine("AVX2", 32 << 10, 512 << 10, 1),
    plans.Machine("AVX-512", 32 << 10, 1 << 20, 1),
    plans.Machine("AVX-512", 48 << 10, 2 << 20, 1),
]
# Multiply-adds that take a few microseconds, as does waking a thread.
NEGLIGIBLE = 400_000


def conv(x, w, **attrs):
    return Layer(CONV, [x, w], {"num_args": 0, "padding": "SAME", "stable_weights": True, **attrs})


def chain(size, multiplier=1):
    filters = [(1, 1, 8, 64), (3, 3, 64, multiplier), (1, 1, 64 * multiplier, 8)]
    attrs = {"stages": 3, "num_args": 3, "conv1_depthwise": True, "conv1_padding": "SAME"}
    return Layer(CHAIN, [(1, size, size, 8), *filters], attrs)


def dense(x, w, **attrs):
    return Layer(DENSE, [x, w], {"num_args": 0, **attrs})


IMAGE, FILTER = (1, 16, 16, 64), (3, 3, 64, 64)
WINOGRAD = "own loops: Winograd F(4x4, 3x3) convolution"
DIRECT, ONEDNN = "own loops: direct convolution", "oneDNN's primitive: convolution"
DEPTHWISE = "own loops: depthwise convolution"
ROW_BY_ROW = "own loops: depthwise and 1x1 convolutions together, row by row"


@pytest.mark.parametrize(
    ("layer", "ran", "text"),
    [
        (conv(IMAGE, FILTER), {"winograd": 1}, WINOGRAD),
        (conv((1, 7, 7, 256), (3, 3, 256, 256)), {"winograd": 1}, WINOGRAD.replace("4x4", "2x2")),
        (conv(IMAGE, FILTER, algorithm="direct"), {"direct": 1}, DIRECT),
        (conv(IMAGE, FILTER, strides=[2, 2]), {"direct": 1}, DIRECT),
        (conv(IMAGE, (1, 1, 64, 64)), {"direct": 1}, DIRECT),
        (conv((1, 16, 16, 3), (3, 3, 3, 8)), {"direct": 1}, DIRECT),
        (conv((1, 16, 16, 3), (3, 3, 3, 8), algorithm="winograd"), {"winograd": 1}, WINOGRAD),
        (conv(IMAGE, FILTER, stable_weights=False), {"direct": 1}, DIRECT),
        (conv((2, 16, 16, 64), FILTER, stable_weights=False), {"winograd": 1}, WINOGRAD),
        (conv(IMAGE, (3, 3, 64, 1), depthwise=True), {"depthwise": 1}, DEPTHWISE),
        (conv(IMAGE, (3, 3, 64, 2), depthwise=True), {"onednn": 1}, ONEDNN),
        (conv(IMAGE, (3, 3, 32, 64)), {"onednn": 1}, ONEDNN),
        (conv(IMAGE, FILTER, algorithm="onednn"), {"onednn": 1}, ONEDNN),
        (
            conv((0, 16, 16, 64), FILTER),
            {},
            "own loops: the epilogue alone, since a tensor is empty",
        ),
        (dense((2, 5, 64), (64, 9)), {"dense": 1}, "own loops: matrix product"),
        (dense((5, 64), (9, 64), transpose_b=True), {"dense": 1}, "own loops: matrix product"),
        (
            dense((5, 64), (64, 9), algorithm="onednn"),
            {"onednn": 1},
            "oneDNN's primitive: 1x1 convolution",
        ),
        (
            Layer(ATTENTION, [(1, 2, 9, 8)] * 3, {"num_args": 0}),
            {"attention": 1},
            "own loops: fused attention",
        ),
        (chain(256), {"row by row": 1}, ROW_BY_ROW),
        (
            chain(8),
            {"direct": 2, "depthwise": 1},
            f"{DIRECT}, then depthwise convolution, then direct convolution",
        ),
        (
            chain(8, multiplier=2),
            {"direct": 2, "onednn": 1},
            f"{DIRECT}, then {ONEDNN}, then {DIRECT}",
        ),
    ],
)
def test_what_is_described_is_what_runs(layer, ran, text):
    inputs = layer.inputs()
    result, algorithms = layer.run(inputs, threads=2)
    assert algorithms == ran
    assert_same(layer.stock(inputs), result)
    machine = dataclasses.replace(plans.this_machine(), threads=2)
    plan = plans.plan(layer.node, layer.shapes, machine)
    assert (str(plan), plan.may_use_onednn) == (text, "onednn" in ran)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_winograd_gives_way_to_direct_on_a_value_that_is_not_finite(value):
    layer = conv(IMAGE, FILTER)
    inputs = layer.inputs()
    inputs[0][0, 5, 5, 0] = value
    result, algorithms = layer.run(inputs)
    assert algorithms == {"winograd": 1, "direct after winograd": 1}
    assert (~np.isfinite(result)).any(axis=-1).sum() == 9
    assert_same(layer.stock(inputs), result)


@pytest.mark.parametrize(
    ("attrs", "size", "ran", "text"),
    [
        ({"winograd": True}, 24, {"winograd": 1}, WINOGRAD),
        ({}, 24, {"direct": 1}, DIRECT),
        ({"winograd": True, "strides": [2, 2]}, 12, {"direct": 4}, DIRECT),
    ],
)
def test_an_input_gradient_runs_as_convolutions(attrs, size, ran, text):
    op, attrs = "_MklConvInputGrad", {**attrs, "padding": "SAME"}
    inputs = [np.int32([1, 24, 24, 64]), weights(*FILTER), data(1, size, size, 64)]
    before = plans.runs()
    call(op, inputs, **attrs)
    assert plans.runs() - before == ran
    node = v1.NodeDef(op=op, attr=ops.encode(op, T=tf.float32, **attrs))
    assert plans.describe(node, [x.shape for x in inputs]) == f"{text} with the filter reversed"


def test_one_interpreter_runs_both_formula_ops():
    x, y = np.abs(data(2, 37)) + 1
    steps = {"N": 2, "ops": ["Rsqrt", "Maximum", "Neg", "Relu6", "Reciprocal", "RealDiv"]}
    steps["operands"] = [0, 0, 2, 1, 3, 3, 3, 3, 5, 5, 4, 6]
    before = plans.runs()
    (first,) = call("_MklFormula", [x, y], **steps, num_shapes=0, expansions=["None"] * 2)
    (second,) = call("_MklVectorMath", [x, y], **steps, M=1, results=[7])
    assert plans.runs() - before == {"formula": 2}
    np.testing.assert_array_equal(first, second)
    assert_same(-np.maximum(1 / np.sqrt(x), y) * np.minimum(y, 6), first)


def test_unknown_sizes_give_each_algorithm_that_may_run():
    assert conv((None, 56, 56, 64), FILTER).describe() == WINOGRAD
    assert conv((None, None, None, 64), (1, 1, 64, 64)).describe() == DIRECT
    assert conv(None, None, algorithm="onednn").describe() == ONEDNN
    assert conv(None, (3, 3, 64, 1), depthwise=True).describe() == DEPTHWISE
    assert dense(None, (64, 9)).describe() == "own loops: matrix product"
    assert conv((1, None, None, 64), FILTER).describe() == (
        f"{WINOGRAD}; or Winograd F(2x2, 3x3) convolution; or direct convolution; "
        "or tap-by-tap convolution; by the shape of the input"
    )
    assert conv((1, 8, 8, None), (1, 1, 64, 64)).describe() == (
        f"{DIRECT}; or {ONEDNN}; by the shape of the input"
    )
    assert conv(IMAGE, None).describe().endswith(f"{ONEDNN}; by the shape of the filter")
    either = chain(None).describe()
    assert ROW_BY_ROW in either and "then depthwise convolution" in either


def test_the_plan_says_why_it_passes_an_algorithm_over():
    def reason(layer):
        return [d for d in plans.plan(layer.node, layer.shapes).declined if "by tap" not in d][-1]

    assert reason(conv(IMAGE, FILTER, strides=[2, 1])) == "winograd: it is strided"
    assert reason(conv(IMAGE, (2, 2, 64, 64))) == "winograd: no tiling has this window"
    assert reason(conv(IMAGE, (3, 3, 64, 1))) == "winograd: it would not be faster"
    assert "asked for" in reason(conv(IMAGE, FILTER, algorithm="direct"))
    assert "on each call" in reason(conv(IMAGE, FILTER, stable_weights=False))
    assert reason(conv(IMAGE, (3, 3, 32, 64))) == "direct: it has groups"


def test_the_plan_follows_the_cache_size():
    layer = chain(64)
    small, large = (plans.Machine("AVX2", 32 << 10, l2, 2) for l2 in (256 << 10, 8 << 20))
    assert plans.plan(layer.node, layer.shapes, small).routes == (ROW_BY_ROW,)
    assert "then" in str(plans.plan(layer.node, layer.shapes, large))


def least(op):
    """The smallest value of each count and list that the op's definition leaves open."""
    attrs = [attr for attr in ops.definition(op).attr if not attr.HasField("default_value")]
    counts = {attr.name: attr.minimum for attr in attrs if attr.type == "int" and attr.has_minimum}
    return counts | {attr.name: [] for attr in attrs if attr.type.startswith("list")}


def test_every_op_is_described_without_any_shape():
    formula = {"N": 1, "ops": ["Neg"], "operands": [0, 0]}
    required = {
        CHAIN: chain(8).attrs,
        "_MklPackedMatMul": {"num_args": 0},
        "_MklFormula": {**formula, "num_shapes": 0, "expansions": ["None"]},
        "_MklVectorMath": {**formula, "M": 1, "results": [1]},
        "_MklRowLayerNorm": {"epsilon": 1e-3},
        "_MklGroupNorm": {"epsilon": 1e-3, "grouped": True},
        "_MklNarrowConv": {"input_type": "bfloat16"},
        "_MklNarrowDense": {"input_type": "bfloat16", "layers": 1, "num_args": 0},
        "_MklResize": {"method": "nearest"},
        "_MklResizeBytes": {"method": "bilinear"},
        "_MklLookup": {
            **{"num_parts": 1, "row_axes": 1, "inner": [1]},
            "parts": "0/table 0 0/width 1 0/size 1".split(),
        },
        "_MklPairwiseDots": {"fields": 1},
        "_MklSiblings": {"N": 4, "layers": 2},
        "_MklScatter": {"subtracts": True, "Tids": tf.int32},
        "_MklUpdate": {"N": 0, "ops": ["Neg"], "operands": [0, 0]},
        "_MklUpdates": {"N": 0, "ops": ["Neg"], "operands": [0, 0], "targets": [0]},
        "_MklDropoutMask": {"Tshape": tf.int32},
        "_MklCrossEntropy": {"Tlabels": tf.int32},
        "_MklSoftmaxLoss": {"Tlabels": tf.int32},
        "_MklReorderRows": {"Tindices": tf.int32},
        "_MklProjections": {"layers": 2, "num_args": 2},
        "_MklVolumeConv": {
            "strides": [1] * 3,
            "dilations": [1] * 3,
            "pads": [0] * 6,
            "padding": "SAME",
        },
        "_MklRecurrence": {
            **dict.fromkeys(("num_sequences", "num_states"), 1),
            **dict.fromkeys(("num_vectors", "num_weights", "num_outputs"), 0),
            **{name: [0] for name in ("sequence_orders", "next_states")},
        },
        ATTENTION: {"num_args": 0},
        **{f"_MklBlocked{kind}Pool": {"ksize": [2, 2]} for kind in ("Max", "Avg")},
    }
    holders = {programs.PROGRAM, programs.STATEFUL_PROGRAM, programs.LOOP}
    stored = (Path(__file__).with_name("stored") / "fusions_rewritten.pb").read_bytes()
    whole = {node.op: node for node in v1.GraphDef.FromString(stored).node}
    whole = {op: whole[op] for op in ("_MklFusion", "_MklFusedAttention", "_MklMemo")}
    whole[DENSE] = dense(None, None).node
    whole["_MklStockOps"] = v1.NodeDef(op="_MklStockOps", attr=whole["_MklMemo"].attr)
    decoder = (Path(__file__).with_name("stored") / "decoder_int8.pb").read_bytes()
    steps = programs.with_steps([*v1.GraphDef.FromString(decoder).node])
    whole["_MklBlockDense"] = next(node for node in steps if node.op == "_MklBlockDense")
    for op in LIBRARY_OPS - holders:
        node = whole.get(op) or v1.NodeDef(
            op=op, attr=ops.encode(op, T=tf.float32, **least(op) | required.get(op, {}))
        )
        assert plans.describe(node, []).startswith(("own loops: ", "oneDNN's primitive: "))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (conv(IMAGE, (3, 3, 5, 64)), "does not fit"),
        (conv((None, 8, 8, 7), FILTER), "do not fit"),
        (conv((8, 8), FILTER), "4-dimensional"),
        (conv((1, 2**62, 2**62, 64), FILTER), "out of range"),
        (conv(IMAGE, FILTER, strides=[0, 1]), "strides"),
        (conv(IMAGE, FILTER, algorithm="nope"), "Unknown algorithm"),
        (dense((3, 4), (5, 6)), "incompatible"),
        (Layer(CHAIN, [], {"stages": 4, "num_args": 4}), "two or three"),
        (Layer("_MklRowLayerNorm", [], {}), "epsilon"),
        (Layer("Relu", [], {}), "not an op of this version"),
    ],
)
def test_what_a_kernel_would_refuse_is_an_error(layer, message):
    with pytest.raises(mkl.Error, match=message):
        layer.describe()


@pytest.fixture(scope="module")
def benchmark_layers():
    """Each distinct product of the benchmark's models, as it is after the passes."""
    import keras

    layers = {}
    for name in MODELS:
        if name in APPLICATIONS:  # the weights do not matter, and fitting them takes long
            model = getattr(keras.applications, name)(weights=None)
        else:
            model = sample_model(name)
        x = tf.zeros([1, *model.input_shape[1:]])
        rewritten = mkl.function(model.__call__, target="blocked").explain(x).graph_def
        stock = {"Conv2D", "DepthwiseConv2dNative", "MatMul", "Einsum"}
        assert not stock & {node.op for node in rewritten.node}, name
        layers |= {repr(layer): layer for layer in layers_of(rewritten)}
    assert {layer.op for layer in layers.values()} == {CONV, CHAIN, DENSE, ATTENTION}
    return list(layers.values())


def busiest(tasks, threads):
    """The work of the thread that ends last, when each takes the next task as soon as it can."""
    loads = [0] * threads
    for work in tasks:
        heapq.heapreplace(loads, loads[0] + work)
    return max(loads)


@pytest.mark.parametrize("threads", [16, 64])
def test_plans_for_many_threads_are_balanced(benchmark_layers, threads):
    uneven = []
    for layer, machine, batch in itertools.product(benchmark_layers, MACHINES, (1, 16)):
        batched = 3 if layer.op == ATTENTION else 1
        shapes = [[batch * s[0], *s[1:]] if i < batched else s for i, s in enumerate(layer.shapes)]
        machine = dataclasses.replace(machine, threads=threads)
        plan = plans.plan(layer.node, shapes, machine, with_tasks=True)
        assert plan.rounds, layer
        for tasks in plan.rounds:
            most, share = busiest(tasks, threads), sum(tasks) / threads
            if most > max(4 / 3 * share, NEGLIGIBLE):
                uneven.append(
                    f"{most / share:.2f}: {len(tasks)} tasks, {shapes}, {plan}, {machine}"
                )
    assert not uneven, "\n".join(uneven)


def test_kernels_are_right_on_many_threads(benchmark_layers, tmp_path):
    """In a process of its own, since the threads stay."""
    (tmp_path / "layers").write_bytes(pickle.dumps(benchmark_layers))
    script = """
        import pathlib, pickle, sys
        from helpers import assert_same
        from tf_mkl_passes.kernels import plans

        plans.this_machine()  # loads the op library
        layers = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        cases = [(layer, x := layer.inputs(), layer.stock(x)) for layer in layers]
        for threads in (16, 64):
            for layer, inputs, expected in cases:
                print(threads, layer, file=sys.stderr)
                result, algorithms = layer.run(inputs, threads)
                assert_same(expected, result)
                assert algorithms and "direct after winograd" not in algorithms
            names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
            print(1 + names.count("tf_mkl_worker\\n"))
    """
    assert python(script, tmp_path / "layers").split() == ["16", "64"]


def test_the_check_of_the_layers_finds_each_kind_of_breach(tmp_path):
    files = {
        "simd/a.h": '#include "compute/plan.h"\n#include "runtime/cpu.h"\n#include <vector>',
        "compute/b.cc": '#include "tensorflow/c/kernels.h"\n#include "../ops/op.h"',
        "ops/c.cc": '#include "tensorflow/c/kernels.h"\n#include <oneapi/dnnl/dnnl.hpp>',
        "src/d.cc": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    assert [line.partition(":")[0] for line in check_layers.problems(tmp_path)] == [
        "compute/b.cc includes tensorflow/c/kernels.h",
        "compute/b.cc includes ../ops/op.h",
        "ops/c.cc includes oneapi/dnnl/dnnl.hpp",
        "simd/a.h includes compute/plan.h",
        "src/d.cc is in no layer",
    ]
