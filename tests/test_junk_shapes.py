"""Every op of the library, given tensors of the wrong shapes. `make asan` runs this too.

The nodes come from rewritten graphs, so their attributes are real, and only one or two inputs of a
call are wrong. Such a call gets much further into a kernel than one whose inputs are all random.
"""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from decoder_forms import Decoder
from helpers import CHANNEL_BLOCKED, data, scheduled, v1, weights
from narrow_helpers import BFLOAT16, INT8
from random_layers import LAYERS, Grower
from test_stored_graphs import RANKING_FEEDS, STORED

import tf_mkl_passes as mkl
from tf_mkl_passes.graph import ops
from tf_mkl_passes.graph.protos import unread_nodes
from tf_mkl_passes.ops import FAMILIES, LIBRARY_OPS

pytestmark = [pytest.mark.blocked, pytest.mark.variables]

SHAPE = (3, 10, 9, 8)
CALLS_OF_A_NODE, NODES_OF_AN_OP = 60, 6


def rewritten(build, config=None, calibrate=False):
    """A graph and its feeds."""
    feeds = {"x:0": data(*SHAPE), "counts:0": np.abs(data(*SHAPE)).round() % 4}
    with tf.Graph().as_default() as graph:
        results = build(*(v1.placeholder(tf.float32, SHAPE, name) for name in ("x", "counts")))
        outputs = [each.name for each in (*results, v1.global_variables_initializer())]
    samples = [feeds] if calibrate else None
    result = mkl.rewrite(graph.as_graph_def(), outputs, config=config, calibration=samples)
    return result.graph_def, feeds


def random_layers(seed, names, live=False):
    def build(x, counts):
        grower = Grower(np.random.default_rng(seed), x, counts, live)
        return [getattr(grower, name)(x) for name in names]

    return build


def example_of(family_example):
    def build(x, _):
        return tf.nest.flatten(family_example.function(x, lambda *s: tf.Variable(weights(*s))))

    return build


def loop(x, _):
    first, second = weights(2, 8, 8)
    step = lambda i, h: (i + 1, tf.nn.softmax(h @ first) @ second)  # noqa: E731
    return tf.while_loop(lambda i, h: tf.logical_and(i < 3, i > -3), step, (0, x))


def vector_math():
    """The passes make this op only in functions."""
    steps = {"ops": ["Neg", "Mul"], "operands": [0, 0, 2, 1], "results": [3]}
    with tf.Graph().as_default() as graph:
        attrs = ops.encode("_MklVectorMath", T=tf.float32, N=2, M=1, **steps)
        graph.create_op("_MklVectorMath", [*map(tf.constant, data(2, 8))], attrs=attrs, name="math")
        tf.no_op("init")
    return graph.as_graph_def(), {}


def cache_ops():
    """The passes make these only in loops."""
    with tf.Graph().as_default() as graph:
        cache, ids = tf.constant(data(3, 4, 2)), tf.constant([2, 0, 0])
        for op, other, types in [
            ("_MklAppendRows", cache, {}),
            ("_MklReorderRows", ids, {"Tindices": tf.int32}),
        ]:
            graph.create_op(
                op, [cache, other], attrs=ops.encode(op, T=tf.float32, **types), name=op[1:]
            )
    return graph.as_graph_def(), {}


def decoder(x, _):
    return Decoder(live=False)(tf.argmax(x[:, 0], -1, tf.int32), tf.constant(3))


def stored(name, feeds):
    return v1.GraphDef.FromString((STORED / f"{name}.pb").read_bytes()), feeds


def graphs():
    for example in (example for family in FAMILIES for example in family.examples):
        graph_def, feeds = rewritten(example_of(example))
        yield graph_def, feeds
        if {"_MklUpdates", "_MklInputConversion"} & {*example.kernels.split()}:
            yield rewritten(example_of(example), CHANNEL_BLOCKED)
            yield scheduled(graph_def, [n.name for n in unread_nodes(graph_def)]).graph_def, feeds
    graph_def, feeds = rewritten(loop)
    in_programs = scheduled(graph_def, [n.name for n in unread_nodes(graph_def)]).graph_def
    yield mkl.rewrite(in_programs).graph_def, feeds  # this takes the loop out of any program
    yield vector_math()
    yield cache_ops()
    yield rewritten(decoder, mkl.Config(precision="int4"))
    layers = [name for name in LAYERS if name != "checked"]
    for seed in range(3):
        yield rewritten(random_layers(seed, layers, live=seed == 0))
    narrow = random_layers(0, ["conv", "bottleneck", "downsample", "dense", "attention"])
    for config, calibrate in [(INT8, True), (INT8, False), (BFLOAT16, False)]:
        yield rewritten(narrow, config, calibrate)
    # These hold the ops that only earlier formats have.
    yield stored("live_tables_rewritten", {"ids:0": [[1, 2, 3]]})
    yield stored("update_rewritten", {"x:0": data(40, 60)})
    yield stored("training_rewritten", {"x:0": data(40, 60)})
    yield stored("rewritten", {"x:0": data(2, 8, 8, 3)})
    yield stored("sequence_rewritten", {"x:0": data(2, 8, 6)})
    yield stored("ranking_rewritten", RANKING_FEEDS)
    yield stored("int8", {"x:0": np.load(STORED / "narrow_answers.npz")["x"]})


def session_of(graph):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


def calls_in(graph_def, feeds):
    """Each node of the library, with the arrays that it gets. A variable gives its value."""
    with tf.Graph().as_default() as graph, session_of(graph) as session:
        tf.import_graph_def(graph_def, name="")
        session.run([op for op in graph.get_operations() if op.name == "init"])
        nodes = [op for op in graph.get_operations() if op.type in LIBRARY_OPS]
        nodes = [op for op in nodes if op._control_flow_context is None and op.inputs]

        def value(x):
            is_variable = x.dtype == tf.resource
            return tf.raw_ops.ReadVariableOp(resource=x, dtype=tf.float32) if is_variable else x

        arrays = session.run([[*map(value, op.inputs)] for op in nodes], feeds)
    return zip(nodes, arrays, strict=True)


def junk(array, random):
    """The same numbers, repeated or cut to a shape with one axis changed, dropped or added."""
    shape = [*np.shape(array)]
    axis = random.integers(len(shape) + 1)
    size = shape[axis] if axis < len(shape) else 1
    sizes = [[], [0], [1], [size + 1], [max(size - 1, 0)], [2 * size], [1, size], [size]]
    shape[axis : axis + 1] = sizes[random.integers(len(sizes))]
    result = np.array(np.resize(array, shape))
    if result.size and result.dtype.kind == "i" and random.integers(2):  # an id, a size or an axis
        np.put(result, random.integers(result.size), random.choice([-1000, -1, 0, 1000]))
    return result


def outcomes(op, node, arrays, random):
    with tf.Graph().as_default() as graph, session_of(graph) as session:
        fed = [v1.placeholder(np.asarray(array).dtype) for array in arrays]
        inputs, assignments = [*fed], []
        for i in [i for i, x in enumerate(node.inputs) if x.dtype == tf.resource]:
            inputs[i] = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=None, shared_name=f"v{i}")
            assignments.append(tf.raw_ops.AssignVariableOp(resource=inputs[i], value=fed[i]))
        declared = {attr.name for attr in ops.definition(op).attr}
        attrs = {name: value for name, value in node.node_def.attr.items() if name in declared}
        with tf.control_dependencies(assignments):
            call = graph.create_op(op, inputs, attrs=attrs, name="call")
        session.run(call, dict(zip(fed, arrays, strict=True)))
        for _ in range(CALLS_OF_A_NODE):
            given = [*arrays]
            for i in random.integers(len(arrays), size=random.integers(1, 3)):
                given[i] = junk(arrays[i], random)
            try:
                session.run(call, dict(zip(fed, given, strict=True)))
                yield "ran"
            except tf.errors.InvalidArgumentError:
                yield "refused"


def test_every_op_gives_a_result_or_an_error(monkeypatch):
    monkeypatch.setenv("TF_MKL_EMULATE_BFLOAT16", "1")
    random, seen, tried = np.random.default_rng(0), Counter(), Counter()
    for graph_def, feeds in graphs():
        in_this_graph = Counter()
        for node, arrays in calls_in(graph_def, feeds):
            in_this_graph[node.type] += 1
            if in_this_graph[node.type] <= NODES_OF_AN_OP:
                # The passes make _MklStockOps only in loops. It holds a graph as _MklMemo does.
                is_graph = node.type == "_MklMemo" and not node.get_attr("matrices")
                for op in [node.type, *["_MklStockOps"] * is_graph]:
                    tried[op] += 1
                    seen.update(outcomes(op, node, arrays, random))
    assert LIBRARY_OPS - tried.keys() == set()
    assert min(seen["ran"], seen["refused"]) > 1000
