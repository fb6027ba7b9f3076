"""The pattern language, and the limits that keep the parts of the package apart."""

import ast
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, data, graph_of, image, run_graph

import tf_mkl_passes as mkl
from tf_mkl_passes.graph.module import Module
from tf_mkl_passes.ops import KERNEL_OPS
from tf_mkl_passes.rewriting.engine import Engine, one_for_one
from tf_mkl_passes.rewriting.loops import carried, loop
from tf_mkl_passes.rewriting.patterns import ANY, X, constant, op, optional, repeated, tensor


def matches(pattern, fn):
    """The ops of each match, in any order of matches."""
    graph = Module(graph_of(lambda: tf.identity(fn(image()), name="y")), ["y"]).main
    anchors = [node for node in graph.nodes.values() if node.op in pattern.ops]
    return sorted(" ".join(n.op for n in m.nodes) for a in anchors for m in pattern.find(a))


@pytest.mark.parametrize(
    ("pattern", "fn", "expected"),
    [
        (op("Sin", X) * constant("c"), lambda x: 2 * tf.sin(x), ["Sin Mul"]),
        (op("Sin", X) - constant("c"), lambda x: 2 - tf.sin(x), []),
        (op("Sin", X) + X, lambda x: x + tf.sin(x), ["Sin AddV2"]),
        (op("Sin", X) + X, lambda x: -x + tf.sin(x), []),
        (op("Exp", op("Sin", X) | op("Cos", X)), lambda x: tf.exp(tf.cos(x)), ["Cos Exp"]),
        (op("Exp", op("Sin", X).kept()), lambda x: tf.exp(tf.sin(x)), ["Exp"]),
        (op("LeakyRelu", X, alpha=0.5), lambda x: tf.nn.leaky_relu(x, 0.25), []),
        (op("Sin", X).where(lambda x: x.node.fed), lambda x: tf.sin(tf.sin(x)), ["Sin"]),
        (
            optional(op("Sin", X).named("node"), lambda y: op("Exp", y)),
            lambda x: tf.exp(tf.sin(x)),
            ["Sin", "Sin Exp"],
        ),
        (
            op("Exp", repeated(op("Sin", X), lambda y: op("Neg", y))),
            lambda x: tf.exp(tf.negative(-tf.sin(x))),
            ["Sin Neg Neg Exp"],
        ),
    ],
)
def test_patterns(pattern, fn, expected):
    assert matches(pattern, fn) == expected


@pytest.mark.parametrize(("step", "count"), [(tf.tanh, 1), (tf.sin, 0)])
def test_a_loop_is_matched_by_its_body(step, count):
    pattern = loop(
        "h",
        while_=op("Less", carried("i"), ANY),
        i=(constant("start"), carried("i") + ANY),
        h=(tensor("first", lambda value: value.node.fed), op("Tanh", carried("h"))),
    )

    def fn(x):
        return tf.while_loop(lambda h, i: i < 5, lambda h, i: (step(h), i + 1), (x, 0))[0]

    assert matches(pattern, fn) == ["StatelessWhile"] * count


def syntax_outside(*parts):
    root = Path(mkl.__file__).parent
    for path in root.rglob("*.py"):
        if path.relative_to(root).parts[0] not in parts:
            yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_only_a_target_names_a_kernel():
    """A family's part of the targets is its lowering.py. Its __init__.py has the examples."""
    constants = [
        (file, node.value)
        for file, node in syntax_outside("targets", "kernels")
        if type(node) is ast.Constant and file not in ("lowering.py", "__init__.py")
    ]
    assert constants and not [pair for pair in constants if pair[1] in KERNEL_OPS]


def test_only_the_engine_rewires():
    calls = [
        (f, n.attr) for f, n in syntax_outside("graph", "rewriting") if type(n) is ast.Attribute
    ]
    rewiring = ("set_input", "add_input", "add_controls", "drop_control")
    assert calls and not [pair for pair in calls if pair[1] in rewiring]


def loss_and_gradient(between):
    """A cross-entropy and its gradient, each spelt out."""
    logits, labels = image((4, 5)), tf.constant(np.eye(4, 5, dtype=np.float32))
    loss = tf.raw_ops.Neg(x=tf.reduce_sum(labels * tf.nn.log_softmax(logits), 1), name="forward")
    with tf.control_dependencies([tf.sin(loss)] if between else []):
        gradient = tf.raw_ops.Sub(x=tf.nn.softmax(logits), y=labels, name="backward")
    tf.identity(loss, name="loss"), tf.identity(gradient, name="gradient")


@pytest.mark.parametrize("between", [False, True])
def test_the_engine_replaces_an_op_together_with_its_gradient(between):
    graph_def, outputs = graph_of(lambda: loss_and_gradient(between)), ["loss:0", "gradient:0"]
    module = Module(graph_def, outputs)
    graph, engine = module.main, Engine(module.main)
    pair = [graph.nodes["forward"], graph.nodes["backward"]]
    inputs = [graph.nodes["x"].output, pair[1].inputs[1]]
    fused = engine.replace(
        "cross-entropy",
        pair,
        lambda b: one_for_one(pair, b.op("SoftmaxCrossEntropyWithLogits", inputs).node),
    )
    if between:  # one node cannot both feed the sine and wait for it
        assert fused is None and engine.declined[pair[1]][1].code == "control-edge"
        return
    module.changed.add(graph)
    result, feeds = module.to_graph_def(rename_functions=False), {"x:0": data(4, 5)}
    computing = {node.op for node in result.node} - {"Const", "Placeholder", "Identity"}
    assert computing == {"SoftmaxCrossEntropyWithLogits"}
    assert_same(run_graph(graph_def, outputs, feeds), run_graph(result, outputs, feeds))
