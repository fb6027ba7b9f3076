"""Embedding lookups: their forms, their errors, and tables that stay where they are."""

import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from helpers import Rewritten, assert_same, check, check_graph, data, graph_of, python, v1, weights
from lookup_forms import BAG_FORMS, ROWS, bags, look_up, specs_of, table_of
from reference import run_here
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked
layers = keras.layers
IDS = np.int32([[3, 0, 22, 7], [0, 0, 0, 0], [5, 5, 1, 0]])
ALONE = {"_Lookup": 1}


def agree(fn, *cases, **options):
    """With an unknown batch, and twice, since the second call takes a shorter way."""
    traced = {"input_signature": specs_of(cases[0]), "autograph": False}
    stock, function = tf.function(fn, **traced), mkl.function(fn, **traced, **options)
    for args in cases * 2:
        assert_same(stock(*args), function(*args))
    result = function.explain()
    return Rewritten(result.graph_def, result.report)


@pytest.mark.parametrize("index", range(0, len(BAG_FORMS), 6))
def test_each_form_of_bag_is_one_kernel(index):
    random, table = np.random.default_rng(index), table_of(data(ROWS, 5))
    for number, form in enumerate(BAG_FORMS[index : index + 6]):
        least, freeze = -2 * form["safe"], number % 2 == 1
        # Stock TensorFlow's safe lookup fails on a ragged tensor with no rows.
        sizes = (9, 1, 2 * (form["safe"] and form["ragged"]))
        cases = [bags(random, batch, form["ragged"], least) for batch in sizes]
        result = agree(lambda *x, f=form: look_up(table, *x, **f), *cases, freeze=freeze)
        assert result.compute == ({"_Lookup": 1} if freeze else ALONE), form


@pytest.mark.parametrize("way", ["decorator", "function", "session"])
@pytest.mark.variables
def test_a_gather_at_an_input_is_no_sign_of_an_edit(way):
    def pooled(table):
        return lambda ids: tf.reduce_sum(tf.gather(table, ids), 1, name="y")

    fn, spec = pooled(tf.Variable(data(ROWS, 5))), tf.TensorSpec((None, 4), tf.int32)
    if way == "decorator":
        report = agree(fn, [IDS]).report
    else:
        with tf.Graph().as_default() as graph:
            table = tf.Variable(data(ROWS, 5))
            fn = tf.function(pooled(table), [spec]) if way == "function" else pooled(table)
            y = fn(v1.placeholder(spec.dtype, spec.shape, "ids"))
        graph_def, setup = graph.as_graph_def(add_shapes=True), [table.initializer.name]
        result = mkl.rewrite(graph_def, [y.name, *setup])
        assert_same(
            *(
                run_here(g, y.name, [{"ids:0": IDS}], True, setup)
                for g in (graph_def, result.graph_def)
            )
        )
        report = result.report
    assert report.ops_after["_MklLookup"] == 1 and not report.ops_after["Sum"]
    assert not report.refusals


@pytest.mark.variables
def test_a_saved_model_reads_its_live_tables_in_one_kernel(tmp_path):
    module = tf.Module()
    module.tables = [tf.Variable(data(ROWS, 5)) for _ in range(2)]

    @tf.function(input_signature=[tf.TensorSpec((None, 4), tf.int32)] * 2)
    def serve(a, b):
        rows = map(tf.gather, module.tables, (a, b))
        return {"y": tf.concat([tf.reduce_mean(each, 1) for each in rows], 1)}

    tf.saved_model.save(module, str(tmp_path / "in"), serve)
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out")
    stored = (tmp_path / "out/saved_model.pb").read_bytes()
    functions = SavedModel.FromString(stored).meta_graphs[0].graph_def.library.function
    ops = [node.op for function in functions for node in function.node_def]
    assert ops.count("_MklLookup") == 1 and not {"ResourceGather", "Mean", "ConcatV2"} & {*ops}
    loaded, ids = tf.saved_model.load(str(tmp_path / "out")), tf.constant(IDS)
    for each in (module, loaded):
        each.tables[1].scatter_add(tf.IndexedSlices(tf.ones([1, 5]), [5]))
    assert_same(serve(ids, ids), loaded.signatures["serving_default"](a=ids, b=ids))


def test_all_features_go_into_their_concat_with_their_hashing():
    random, tables = np.random.default_rng(0), [table_of(data(ROWS, n)) for n in (1, 19, 4, 8)]
    w = weights(1 + 19 + 4 + 8 + 2, 3)

    def fn(words, ragged, numbers):
        hashed = words.with_values(tf.strings.to_hash_bucket_fast(words.values, ROWS))
        buckets = tf.raw_ops.Bucketize(input=numbers[:, 1], boundaries=[-0.5, 0.0, 0.0, 1.0])
        features = [
            *(tf.nn.safe_embedding_lookup_sparse(table, hashed) for table in tables[:2]),
            tf.reduce_sum(tf.nn.embedding_lookup(tables[2], ragged % ROWS), 1),
            tf.gather(tables[3], buckets),
            numbers[:, 2:],
        ]
        return tf.concat(features, -1) @ w

    cases = [
        (bags(random, n, words=True)[0], bags(random, n, True, -40)[0], tf.constant(data(n, 4)))
        for n in (5, 1, 700)
    ]
    assert agree(fn, *cases).compute == {**ALONE, "_Dense": 1}


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda x: x[:, 2], IDS),
        (lambda x: x[..., -1], IDS - 23),
        (lambda x: x[:, 1:3], np.int64(IDS)),
        (lambda x: tf.unstack(x, axis=1)[3], IDS),
        (lambda x: tf.split(x, 2, 1)[1], IDS),
        (lambda x: tf.gather(x, 2, axis=1), IDS),
        (lambda x: x, np.float32(IDS) + 0.75),
        (lambda x: (x % 5 + [0, 5, 10, 15])[:, 1:], IDS - 9),
        (lambda x: tf.cast(x, tf.int32), np.int64(IDS) + 2**32),
        (layers.Hashing(ROWS), np.int64(IDS) * -(10**12)),
        (layers.Hashing(ROWS), np.array([["", "a", "é" * 20, "word " * 40]] * 2)),
        (layers.Discretization([-1.0, 0.0, 2.0]), np.float32([[np.nan, -np.inf, 0, 2, -0.0]])),
        (layers.Discretization([1.0, 5.0]), IDS),
    ],
)
def test_the_steps_that_make_ids_join_a_keras_embedding(make, x):
    embedding = layers.Embedding(ROWS, 6)
    result = agree(lambda x: embedding(make(x)), (tf.constant(x),), (tf.constant(x[:0]),))
    assert result.compute == {"_Lookup": 1}


@pytest.mark.parametrize("mask_zero", [False, True])
def test_keras_pooling_and_its_nan_for_a_row_that_is_all_masked(mask_zero):
    embedding = layers.Embedding(ROWS, 20, mask_zero=mask_zero, weights=[data(ROWS, 20)])
    result = agree(lambda x: layers.GlobalAveragePooling1D()(embedding(x)), (tf.constant(IDS),))
    assert result.compute == {"_Lookup": 1}


def test_hard_values_pass_as_in_stock():
    table = np.float32([[np.inf, 1], [0, -0.0], [np.nan, 1e30], [1e6, 1e-30], [-1e6, 2]])
    ids = np.int32([[0, 1, 1], [1, 1, 1], [3, 4, 1], [2, 3, 3]])
    ragged = tf.ragged.constant([[], [3, 4], [0], []], tf.int64)

    def fn(x, ragged):
        rows, mask = tf.gather(table, x), tf.cast(tf.not_equal(x, 0)[..., None], tf.float32)
        return [
            tf.reduce_mean(tf.gather(table, x), 1, keepdims=True),
            tf.reduce_sum(rows * tf.cast(tf.expand_dims(tf.not_equal(x, 0), 2), tf.float32), 1),
            tf.reduce_mean(tf.gather(table, ragged), 1),
            tf.nn.embedding_lookup(table, x, max_norm=2.0) * mask,
        ]

    result = agree(fn, (tf.constant(ids), ragged))
    assert result.ops["_MklLookup"] == 4 and not result.ops["GatherV2"]
    signs = mkl.function(lambda x: tf.gather(table, x))(ids)
    assert np.array_equal(np.signbit(signs), np.signbit(table[ids]))


@pytest.mark.parametrize(
    ("join", "shape"),
    [
        (lambda *x: tf.stack(x, 1), (3,)),
        (lambda *x: tf.stack(x, 2), (3, 2)),
        (lambda *x: tf.concat(x, 1), (3, 2)),
        (lambda *x: tf.concat(x, -1), (3, 1)),
        (lambda *x: tf.concat(x, -1), (3, 2, 2)),
        (
            lambda a, b: tf.concat(
                [layers.Flatten()(tf.concat([a, b], 1)), layers.Flatten()(a)], 1
            ),
            (3, 2),
        ),
    ],
)
def test_stacks_and_concats(join, shape):
    tables, x = data(2, ROWS, 3), IDS.ravel()[: np.prod(shape)].reshape(shape)
    result = agree(lambda x: join(*(tf.gather(table, x) for table in tables)), (tf.constant(x),))
    assert result.compute == {"_Lookup": 1}


def test_the_safe_lookup_takes_ids_out_of_order_and_of_a_higher_rank():
    table = table_of(data(ROWS, 4))
    unordered = tf.SparseTensor([[2, 0], [0, 1], [2, 1], [0, 0]], np.int64([1, 2, -1, 4]), [4, 2])
    cube = tf.sparse.reshape(tf.sparse.reorder(unordered), [2, 2, 2])
    for ids in (unordered, cube):
        result = agree(lambda x: tf.nn.safe_embedding_lookup_sparse(table, x), (ids,))
        assert result.ops["_MklLookup"] == 1 and not result.ops["SparseFillEmptyRows"]


def errors(fn, *args):
    found = []
    for function in (tf.function(fn), ours := mkl.function(fn), ours):
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            function(*args)
        found.append(caught.value.message)
    assert ours.explain(*args).report.ops_after["_MklLookup"]
    return found


@pytest.mark.parametrize("bad", [ROWS, -1, 2**40])
@pytest.mark.variables
def test_an_id_out_of_range_gives_stocks_error(bad):
    table, ids = tf.Variable(data(ROWS, 4)), np.int64([[4, 4], [1, bad]])
    for fn, x in [
        (lambda x: tf.gather(table, x), tf.constant(ids)),
        (lambda x: tf.reduce_sum(tf.gather(table, x[:, 1]), 0), tf.constant(ids)),
        (lambda x: tf.nn.embedding_lookup_sparse(table, x, None), tf.sparse.from_dense(ids)),
    ]:
        stock, *ours = (re.search(r"indices\[.*\)", text)[0] for text in errors(fn, x))
        assert all(text.startswith(stock) for text in ours)


def test_malformed_bags_are_errors():
    table = table_of(data(ROWS, 4))
    backwards = tf.SparseTensor([[1, 0], [0, 0]], np.int64([1, 2]), [2, 1])
    found = errors(lambda x: tf.nn.embedding_lookup_sparse(table, x, None), backwards)
    assert all("not increasing" in text or "out of range" in text for text in found)
    errors(
        lambda x: tf.nn.safe_embedding_lookup_sparse(table, x),
        tf.SparseTensor([[5, 0]], np.int64([1]), [2, 1]),
    )
    joined = mkl.function(
        lambda x, y: tf.concat([tf.gather(table, x), y], 1),
        input_signature=specs_of([tf.constant([1]), tf.ones((1, 2))]),
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot join"):
        joined(tf.constant([1, 2]), tf.ones((3, 2)))


@pytest.mark.parametrize("through_keras", [False, True])
def test_each_kind_of_update_is_seen_at_the_next_call(through_keras):
    embedding = layers.Embedding(400, 8)
    embedding.build()
    table, x = embedding.embeddings.value, tf.constant(IDS)
    function = mkl.function(embedding.call if through_keras else lambda x: tf.gather(table, x))
    rows = tf.IndexedSlices(data(2, 8), [0, 5])
    for update in [
        table.scatter_add,
        lambda _: table.assign(data(400, 8)),
        table.scatter_update,
    ] * 2:
        update(rows)
        assert_same(table.numpy()[IDS], function(x))
        table.assign_add(data(400, 8))
        assert_same(table.numpy()[IDS], function(x))


@pytest.mark.variables
def test_a_large_table_is_never_copied_while_it_is_served_and_updated():
    script = """
        import resource, keras, tensorflow as tf, tf_mkl_passes as mkl
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        layer = keras.layers.Embedding(1 << 22, 32, "zeros")
        layer.build()
        table, ids = layer.embeddings.value, tf.constant([[1, 4_000_000]])
        table.scatter_add(tf.IndexedSlices(tf.zeros((1, 32)), [1]))
        before = peak()
        for function in map(mkl.function, (layer.call, lambda x: tf.gather(table, x))):
            for _ in range(3):
                old = function(ids)[0, 1, 0]
                table.scatter_add(tf.IndexedSlices(tf.ones((1, 32)), [4_000_000]))
                assert function(ids)[0, 1, 0] == old + 1
        assert peak() - before < 250, (before, peak())
    """
    python(script)


def test_callers_and_a_writer_at_once():
    table, w = tf.Variable(np.zeros((ROWS, 4), "f")), np.ones((4, 2), "f")
    function, x = mkl.function(lambda x: tf.gather(table, x) @ w), tf.constant(IDS[0])

    def work(i):
        if i % 4 == 0:
            return table.assign(np.full((ROWS, 4), i, "f"))[0, 0] * 0
        if i % 4 == 1:
            tf.raw_ops.DisableCopyOnRead(resource=table.handle)
        return np.ptp(function(x))

    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(work, range(400)))


def test_a_write_by_the_caller_waits_for_the_lookup():
    table = tf.Variable(np.zeros((ROWS, 64), "f"))
    inner = mkl.function(lambda x: tf.reduce_sum(tf.gather(table, x), 1))

    @tf.function
    def outer(x):
        before = inner(x)
        table.scatter_add(tf.IndexedSlices(tf.ones((1, 64)), [0]))
        return before

    for step in range(20):
        assert np.all(outer(tf.zeros((200, 50), tf.int32)) == 50 * step)


@pytest.mark.variables
def test_a_gather_after_a_write_stays_stock():
    table, w = tf.Variable(data(ROWS, 4)), weights(4, 2)

    def fn(x):
        before = tf.gather(table, x)
        table.scatter_add(tf.IndexedSlices(tf.ones((1, 4)), [3]))
        return (tf.gather(table, x) - before) @ w

    result = check(fn, IDS[0])
    assert result.ops["ResourceGather"] == result.ops["_MklLookup"] == 1
    assert result.refused("ResourceGather") == {"control-edge"}


def test_refusals():
    table, w = data(ROWS, 4), weights(4, 2)
    config = mkl.Config(remove_ops=["GatherV2"])
    assert check(lambda x: tf.gather(table, x) @ w, IDS, config=config).refused("GatherV2") == {
        "not-allowed"
    }
    for fn in (
        lambda x: tf.gather(table, x % 4, axis=1),
        lambda x: tf.gather(table[:3], x % 4, batch_dims=1),
        lambda x: tf.gather(np.float64(table), x),
        lambda x: tf.gather(table.ravel(), x),
        lambda x: tf.gather(tf.cast(x, tf.float32), x % 3),
    ):
        assert not check(fn, IDS).ops["_MklLookup"]
    assert not check(lambda x: tf.gather(table, x) @ w, IDS, target="native").ops["_MklLookup"]


def test_near_misses_keep_the_ops_that_differ():
    table = data(ROWS, 4)
    salted = layers.Hashing(ROWS, salt=7)
    assert check(lambda x: tf.gather(table, salted(x)), IDS).ops["StringToHashBucketStrong"] == 1
    padded = check(
        lambda x: tf.gather(table, tf.strings.to_hash_bucket_fast(tf.as_string(x, width=4), ROWS)),
        IDS,
    )
    assert padded.ops["AsString"] == 1
    assert check(lambda x: tf.gather(table, x[:, ::2]), IDS).ops["StridedSlice"] == 1
    assert check(lambda x: tf.reduce_sum(tf.gather(table, x), 0), IDS).ops["Sum"] == 1
    assert check(lambda x: tf.reduce_max(tf.gather(table, x), 1), IDS).ops["Max"] == 1
    assert check(lambda x: tf.concat([tf.gather(table, x)] * 2, 0), IDS).ops["ConcatV2"] == 1


def test_a_feature_that_is_fetched_too_and_segment_sums_written_by_hand():
    def build():
        ids, rows = (v1.placeholder(tf.int32, [None], name) for name in ("ids", "rows"))
        table = tf.constant(data(ROWS, 4))
        first = tf.math.segment_sum(tf.gather(table, ids), rows, name="first")
        second = tf.sparse.segment_sqrt_n(table, ids, rows)
        tf.concat([first, second], 1, name="y")
        tf.sparse.segment_mean(table, ids, rows, num_segments=6, name="padded")

    feeds = {"ids:0": [1, 2, 2, 9], "rows:0": [1, 1, 1, 3]}
    result = check_graph(graph_of(build), ["y:0", "first:0", "padded:0"], feeds)
    assert result.compute == {"_Lookup": 3}


@pytest.mark.variables
def test_under_enable():
    script = """
        import numpy as np, tensorflow as tf, tf_mkl_passes as mkl
        from helpers import assert_same, data
        from lookup_forms import BAG_FORMS, ROWS, bags, look_up, specs_of
        from tf_mkl_passes.kernels import plans
        table, w, random = tf.Variable(data(ROWS, 4)), data(4, 2), np.random.default_rng(0)
        mkl.enable()
        for form in BAG_FORMS[::11]:
            args = bags(random, 6, form["ragged"], -2 * form["safe"])
            fn = lambda *x: look_up(table, *x, **form) @ w
            before = plans.runs()["lookup"]
            assert_same(fn(*args), tf.function(fn, input_signature=specs_of(args))(*args))
            assert plans.runs()["lookup"] > before, form
    """
    python(script)
