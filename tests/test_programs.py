"""Neighbouring kernels run as one op, through every way in."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from helpers import (
    assert_same,
    check,
    conv,
    data,
    graph_of,
    image,
    run_graph,
    scheduled,
    v1,
    weights,
)
from reference import STOCK_ONEDNN

import tf_mkl_passes as mkl
from tf_mkl_passes.models.model_files import read_model
from tf_mkl_passes.ops import programs

pytestmark = pytest.mark.blocked


def our_ops(nodes):
    return Counter(node.op for node in nodes if "Mkl" in node.op)


def ops_that_run(function, *args):
    return our_ops(function.get_concrete_function(*args).function_def.node_def)


def dense(inputs, outputs):
    w, bias = tf.Variable(weights(inputs, outputs)), tf.Variable(data(outputs))
    return lambda x: tf.nn.relu(x @ w + bias)


def test_a_stock_op_splits_a_program_and_inner_values_can_be_results():
    first, second, third = conv(5, 8), conv(8, 8), conv(8, 8)

    def fn(x):
        inner = tf.nn.leaky_relu(first(x), 0.3)
        y = tf.nn.max_pool(second(inner), 2, 1, "SAME")
        turned = tf.cumsum(y, 1, name="turned")
        return inner, y, tf.nn.avg_pool(third(turned) * inner, 2, 1, "SAME")

    function = mkl.function(fn, input_signature=[tf.TensorSpec((None, 6, 7, 5))])
    least = int(STOCK_ONEDNN)  # With oneDNN, stock's own answer for an empty batch is wrong.
    inputs = [tf.constant(data(batch, 6, 7, 5)) for batch in (2, least, 1, 3) * 8]
    with ThreadPoolExecutor(4) as pool:
        assert_same([*map(fn, inputs)], [*pool.map(function, inputs)])
    assert ops_that_run(function) == {"_MklProgram": 2}
    result = function.explain()
    assert "_MklProgram" not in our_ops(result.graph_def.node)
    assert [(s.node, s.code) for s in result.report.splits] == [("turned", "splits-program")]
    assert "Cumsum splits a program: no program has a step" in str(result.report)


def test_results_do_not_share_planned_buffers_with_later_calls():
    layers = [dense(16, 16) for _ in range(4)]

    def fn(x):
        y = layers[1](layers[0](x))
        return tf.reshape(y, [-1]), layers[3](layers[2](y))

    function, inputs = mkl.function(fn), [*map(tf.constant, data(8, 3, 16))]
    assert_same([*map(fn, inputs)], [*map(function, inputs)])


def test_variables_stay_live_and_are_read_by_one_op():
    w, b = tf.Variable(weights(4, 4)), tf.Variable(data(4))

    def fn(x):
        return tf.nn.softmax(tf.tanh(x @ w + b) @ w)

    function, x = mkl.function(fn), tf.constant(data(3, 4))
    for _ in range(4):
        assert_same(fn(x), function(x))
        w.assign(weights(4, 4)), b.assign(data(4))
    nodes = function.get_concrete_function(x).function_def.node_def
    assert our_ops(nodes) == {"_MklProgram": 1}
    assert [node.op for node in nodes if "Read" in node.op] == ["_ReadVariablesOp"]


def test_an_error_names_the_node_and_the_next_call_works():
    w = weights(4, 4)

    def fn(x, y):
        return tf.matmul(tf.nn.softmax(tf.matmul(x, w, name="first")) * y, w, name="second")

    function = mkl.function(fn, input_signature=[tf.TensorSpec((None, None))] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="in node first"):
        function(data(2, 3), data(2, 4))
    inputs = [*map(tf.constant, data(2, 2, 4))]
    assert_same(fn(*inputs), function(*inputs))


@pytest.mark.parametrize("batch", [1, 3])
def test_both_directions_of_a_recurrent_layer(batch):
    layer = keras.layers.Bidirectional(keras.layers.LSTM(8, return_sequences=True))
    x = tf.constant(data(batch, 9, 4))
    expected, function = layer(x), mkl.function(lambda x: layer(x), freeze=True)
    for _ in range(3):
        assert_same(expected, function(x))
    assert function.explain(x).report.ops_after["_MklRecurrence"] == 2
    assert ops_that_run(function, x) == {"_MklProgram": 1}


@pytest.mark.parametrize("extra", ["random", "device", "cond"])
def test_other_ops_in_the_function_do_not_cost_it_its_programs(extra):
    first, second = dense(8, 8), dense(8, 8)

    def fn(x):
        with tf.device("/CPU:0" if extra == "device" else ""):
            y = second(first(x))
        if extra == "cond":
            return tf.cond(x[0, 0] > 0, lambda: first(second(y)), lambda: y)
        return y + 0 * tf.random.uniform(()) if extra == "random" else y

    for sign in (1, -1):
        assert check(fn, sign * np.abs(data(2, 8))).report.programs


def repeated(step, count):
    return lambda x: tf.while_loop(lambda i, h: i < count(x), lambda i, h: (i + 1, step(h)), (0, x))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_loop_of_kernels_is_one_op(freeze):
    first, second = dense(40, 40), dense(40, 40)
    fn = repeated(lambda h: tf.nn.softmax(second(first(h))) * 3 - h, lambda x: tf.shape(x)[0] - 1)
    function = mkl.function(fn, freeze=freeze, input_signature=[tf.TensorSpec((None, 40))])
    for rows in (1, 2, 5, 0, 5, 5):
        assert_same(fn(x := tf.constant(data(rows, 40))), function(x))
    assert len(function.explain().report.programs) >= 1
    nodes = [*programs.with_steps(function.get_concrete_function().function_def.node_def)]
    assert our_ops(nodes)["_MklLoop"] == 1 and not any("While" in node.op for node in nodes)


def test_a_loop_with_a_stock_op_is_one_op_only_if_it_has_dense_layers():
    first, second, x = dense(8, 8), dense(8, 8), tf.constant(data(2, 8))
    function = mkl.function(fn := repeated(lambda h: tf.sin(second(first(h))), lambda x: 3))
    assert_same(fn(x), function(x))
    nodes = [*programs.with_steps(function.get_concrete_function(x).function_def.node_def)]
    assert our_ops(nodes)["_MklLoop"] == our_ops(nodes)["_MklStockOps"] == 1
    step = lambda h: tf.sin(tf.nn.softmax(tf.nn.softmax(h)))  # noqa: E731
    report = check(repeated(step, lambda x: 3), x).report
    assert report.programs and any("a Sin" in split.text for split in report.splits)


@pytest.mark.variables
def test_each_write_of_a_program_reaches_its_own_variable():
    rows, first, found = data(3, 900), data(3, 5, 900), []
    for decorate in (tf.function, mkl.function):
        variables = [*map(tf.Variable, first)]

        def step(x, ids, variables=variables):
            with tf.name_scope("gradient_tape"):
                gradient = -x
            for variable in variables[::-1]:
                variable.scatter_add(tf.IndexedSlices(gradient, ids))
            a, b, c = (variable.read_value() for variable in variables)
            return (a - b) * c

        function = decorate(step)
        found.append([function(rows, np.int32([4, 0, 4])) for _ in range(3)])
    assert_same(*found)
    assert "_MklStatefulProgram" in ops_that_run(function, rows, np.int32([4, 0, 4]))


def test_enable_makes_programs(grappler):
    first, second, reports = dense(8, 8), dense(8, 4), grappler()
    x, function = tf.constant(data(3, 8)), tf.function(lambda x: second(first(x)))
    assert_same(second(first(x)), function(x))
    assert [len(report.programs) for report in reports] == [1]


def towers():
    for name in "ab":
        x = v1.placeholder(tf.float32, (2, 7, 6, 5), name)
        tf.identity(conv(4, 4)(tf.nn.relu(conv(5, 4)(x))), f"{name}_out")


def test_a_stored_graph_can_still_be_run_in_parts():
    graph_def, feeds = graph_of(towers), {"b:0": data(2, 7, 6, 5)}
    result = scheduled(graph_def, ["a_out:0", "b_out:0"])
    assert our_ops(result.graph_def.node) == {"_MklProgram": 2}
    assert_same(*(run_graph(each, "b_out:0", feeds) for each in (graph_def, result.graph_def)))


def test_a_branch_that_is_not_taken_does_not_run():
    def build():
        y = conv(5, 4)(image())
        untaken, taken = tf.raw_ops.Switch(data=y, pred=v1.placeholder(tf.bool, (), "which"))
        tf.raw_ops.Merge(inputs=[conv(4, 4)(untaken), conv(4, 4, 1)(taken)], name="y")

    graph_def = graph_of(build)
    result = scheduled(graph_def, ["y:0"])
    assert our_ops(result.graph_def.node) == {
        "_MklProgram": 3
    }  # before the Switch, and each branch
    for which in (False, True):
        feeds = {"x:0": data(2, 7, 6, 5), "which:0": which}
        assert_same(*(run_graph(each, "y:0", feeds) for each in (graph_def, result.graph_def)))


def test_rewriting_again_changes_nothing_and_can_go_on_from_a_program():
    graph_def, feeds = graph_of(towers), {"a:0": data(2, 7, 6, 5)}
    once = scheduled(graph_def, ["a_out:0"], config=mkl.Config(remove_ops=["Relu"]))
    twice = scheduled(once.graph_def, ["a_out:0"])
    assert once.ops["Relu"] and twice.ops["_MklBlockedConv"] == 2
    assert scheduled(twice.graph_def, ["a_out:0"]).graph_def == twice.graph_def
    assert_same(*(run_graph(each, "a_out:0", feeds) for each in (graph_def, twice.graph_def)))


def with_signatures(count, decorate=tf.function):
    root = tf.Module()
    root.weights = [tf.Variable(weights(200, 200)) for _ in range(2)]

    def call(x):
        return {"y": tf.nn.relu(x @ root.weights[0]) @ root.weights[1]}

    root.call = decorate(call)
    specs = {f"rows_{n}": tf.TensorSpec((n, 200), name="x") for n in range(1, count + 1)}
    return root, {name: root.call.get_concrete_function(spec) for name, spec in specs.items()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("way", ["command", "decorator"])
def test_frozen_weights_are_stored_once(way, tmp_path):
    for count in (1, 4):
        folder = tmp_path / str(count)
        if way == "command":
            root, signatures = with_signatures(count)
            tf.saved_model.save(root, tmp_path / f"original_{count}", signatures)
            cli("rewrite", tmp_path / f"original_{count}", "-o", folder, "--freeze")
        else:
            root, signatures = with_signatures(count, lambda fn: mkl.function(fn, freeze=True))
            tf.saved_model.save(root, folder, signatures)
    assert size_of(tmp_path / "4") < 1.1 * size_of(tmp_path / "1")
    assert (
        size_of(tmp_path / "4") < 2.2 * 2 * 200 * 200 * 4
    )  # the graph's copy and the checkpoint's
    loaded = tf.saved_model.load(folder)
    for rows in range(1, 5):
        x = tf.constant(data(rows, 200))
        assert_same(root.call.python_function(x), loaded.signatures[f"rows_{rows}"](x=x))
    (graph_def,) = read_model(str(folder)).graph_defs
    assert any(our_ops(f.node_def) == {"_MklProgram": 1} for f in graph_def.library.function)


def test_a_session_looks_up_one_handle_for_all_the_frozen_variables(tmp_path):
    root, signatures = with_signatures(1)
    tf.saved_model.save(root, tmp_path / "in", signatures)
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out", "--freeze")
    x, ran = data(1, 200), v1.RunMetadata()
    with tf.Graph().as_default(), v1.Session() as session:
        loaded = v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        signature, options = loaded.signature_def["rows_1"], {"output_partition_graphs": True}
        feeds = {signature.inputs["x"].name: x}
        y = session.run(signature.outputs["y"].name, feeds, v1.RunOptions(**options), ran)
    assert_same(root.call(x)["y"], y)
    assert sum(node.op == "VarHandleOp" for node in ran.partition_graphs[0].node) <= 1


def test_products_whose_shape_grappler_has_folded_are_computed_once(grappler):
    def fn(x):
        flat = tf.reshape(tf.matmul(x, x, transpose_b=True), (-1, 16))
        return keras.ops.take(flat, np.int32([4, 8, 9]), axis=1)

    x, reports = tf.constant(data(3, 4, 5)), grappler()
    assert_same(fn(x), tf.function(fn, input_signature=[tf.TensorSpec((None, 4, 5))])(x))
    assert reports[0].ops_after["_MklPairwiseDots"] == 1


@pytest.mark.variables
def test_independent_updates_stay_apart_so_that_they_can_run_side_by_side():
    first = data(2, 5, 900)
    tables = [*map(tf.Variable, first)]

    @mkl.function
    def step(x):
        with tf.name_scope("gradient_tape"):
            gradient = -x
        for table in tables:
            table.scatter_sub(tf.IndexedSlices(gradient, tf.range(5)))

    step(x := data(5, 900))
    assert_same(first + x, np.stack(tables))
    assert ops_that_run(step, x) == {"_MklScatter": 2}
