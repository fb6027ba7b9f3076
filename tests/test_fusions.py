"""Views, reductions, gathers and attention with any scores, as models spell them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, check, data, graph_of, rewritten, v1, weights

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans

pytestmark = pytest.mark.blocked

HEADS = (2, 4, 24, 16)
ANY_LENGTH = (None, 4, None, 16)


def loops_of(fn, *inputs):
    """How many loops over tiles one call runs, which is how many tensors it stores."""
    fast = mkl.function(fn, autograph=False)
    before = plans.runs()["tile loop"]
    fast(*inputs)
    return plans.runs()["tile loop"] - before


def dots(q, k):
    return tf.matmul(q, k, transpose_b=True)


def capped(q, k, v):
    return tf.nn.softmax(30 * tf.tanh(dots(q, k) / 30)) @ v


def select_then_scale(q, k, v):
    return tf.nn.softmax(tf.tanh(tf.where(q[..., :1] > -2, dots(q, k), -1e9) / 4)) @ v


def window_mask(q, k, v):
    """Swin's: the scores are reshaped, so that each window gets its own mask."""
    shape = tf.shape(scores := dots(q, k))
    windows = tf.reshape(scores, [-1, 2, 2, shape[2], shape[3]]) + k[:1, :2, None, :, :1]
    return tf.nn.softmax(tf.reshape(windows, shape)) @ v


def keys_first(q, k, v):
    """XLNet's: the softmax is not over the last axis."""
    shares = tf.nn.softmax(tf.tanh(tf.einsum("bhid,bhjd->ijbh", q, k)), 1)
    return tf.einsum("ijbh,bhjd->ibhd", shares, v)


def softmax_by_hand(q, k, v):
    powers = tf.exp((scores := dots(q, k)) - tf.reduce_max(scores, -1, keepdims=True))
    return powers / tf.reduce_sum(powers, -1, keepdims=True) @ v


def groups_of_heads(q, k, v):
    grouped = tf.reshape(q, [tf.shape(q)[0], 2, 2, tf.shape(q)[2], 16])
    shares = tf.nn.softmax(tf.tanh(tf.einsum("bkgid,bkjd->bkgij", grouped, k[:, :2])))
    return tf.einsum("bkgij,bkjd->bkgid", shares, v[:, 2:])


def shifted(q, k, v):
    """Transformer-XL's relative positions."""
    shape = tf.shape(by_offset := dots(q, v))
    padded = tf.pad(by_offset, [[0, 0], [0, 0], [0, 0], [1, 0]])
    skewed = tf.reshape(padded, [shape[0], 4, shape[3] + 1, shape[2]])[:, :, 1:]
    return tf.nn.softmax(tf.tanh(dots(q, k) + tf.reshape(skewed, shape))) @ v


def disentangled(q, k, v):
    """DeBERTa's: a term from each side's content to the other's position."""
    places = tf.range(tf.shape(q)[2])
    offsets = tf.broadcast_to(tf.abs(places[:, None] - places), tf.shape(scores := dots(q, k)))
    first, second = (tf.gather(dots(x, v), offsets, batch_dims=3) for x in (q, k))
    return tf.nn.softmax(tf.tanh(scores + first + tf.transpose(second, [0, 1, 3, 2]))) @ v


IN_ONE_LOOP = [capped, keys_first, softmax_by_hand, groups_of_heads]
ATTENTIONS = [*IN_ONE_LOOP, select_then_scale, window_mask, shifted, disentangled]


@pytest.mark.parametrize("fn", ATTENTIONS)
@pytest.mark.parametrize("shape", [HEADS, ANY_LENGTH])
def test_attention_with_any_scores(fn, shape):
    result = check(fn, *data(3, *HEADS), shapes=[shape] * 3)
    assert result.ops["_MklFusedAttention"] == 1
    assert not [op for op in result.ops if "MatMul" in op or "Einsum" in op or "Softmax" in op]
    assert not [each for each in result.report.declined_fusions if "not fused" in each.text]


@pytest.mark.parametrize("fn", IN_ONE_LOOP)
def test_the_scores_are_never_stored(fn):
    assert loops_of(fn, *data(3, *HEADS)) == 1


@pytest.mark.parametrize("fn", ATTENTIONS)
def test_attention_on_hard_requests(fn):
    fast = mkl.function(fn, autograph=False, input_signature=[tf.TensorSpec(ANY_LENGTH)] * 3)
    spoilt, offset = data(2, 3, *HEADS)
    spoilt[0, 1, 2, 3, 4], spoilt[2, 0, 0, 5, 1] = np.nan, np.inf
    offset[2] += 1e4 * (fn not in (shifted, disentangled))
    sized = [data(3, batch, 4, length, 16) for batch, length in [(0, 5), (1, 1), (1, 130)]]
    for request in [spoilt, offset, np.zeros_like(offset), *sized]:
        assert_same(fn(*map(tf.constant, request)), fast(*request))
    with pytest.raises(tf.errors.InvalidArgumentError):
        fast(*data(2, *HEADS), data(2, 4, 23, 16))


def test_keras_attention_over_height_and_width():
    layer, x = keras.layers.MultiHeadAttention(4, 16, attention_axes=(1, 2)), data(2, 8, 7, 64)
    layer(x, x)
    result = check(lambda x: layer(x, x), x, shapes=[(None, 8, 7, 64)])
    assert result.ops["_MklFusedAttention"] == 1 and not result.ops["Exp"]


def with_its_weights(q, k, v):
    shares = tf.nn.softmax(tf.tanh(dots(q, k)))
    return shares @ v, shares


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (lambda q, k, v: tf.nn.softmax(tf.sin(dots(q, k))) @ v, {}, "no kernel runs this Sin"),
        (with_its_weights, {}, "also needed elsewhere"),
        (capped, {"config": mkl.Config(remove_ops=["Tanh"])}, "Tanh is not on the allow-list"),
        (capped, {"config": mkl.Config(layout="channel_blocked")}, "a blocked layout"),
        (capped, {"target": "native"}, "the native target"),
    ],
)
def test_attention_that_is_not_fused_has_a_reason(fn, options, words):
    result = check(fn, *data(3, *HEADS), **options)
    assert not result.nodes("Attention")
    assert [each for each in result.report.declined_fusions if words in each.text]


def windows(x):
    parts = tf.transpose(tf.reshape(x, [-1, 3, 4, 2, 5, 24]), [0, 1, 3, 2, 4, 5])
    return tf.reshape(parts, [-1, 20, 24])


def channel_shuffle(x):
    return tf.reshape(tf.transpose(tf.reshape(x, [-1, 12, 10, 3, 8]), [0, 1, 2, 4, 3]), tf.shape(x))


def there_and_back(x):
    first = tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [-1, 24, 120])
    return tf.transpose(first, [0, 2, 1])


def unknown_norm(x):
    centred = x - tf.reduce_min(x, -1, keepdims=True)
    return centred / (1 + tf.reduce_mean(tf.abs(centred), -1, keepdims=True))


def gate(x):
    value, switch = tf.split(x, 2, -1)
    return tf.where(switch > 0, value, value * tf.sigmoid(switch))


def rotary(x):
    return x * 0.6 + tf.concat([-x[..., 12:], x[..., :12]], -1) * 0.8


@pytest.mark.parametrize(
    ("fn", "loops"),
    [
        (windows, 1),
        (channel_shuffle, 1),
        (there_and_back, 0),
        (unknown_norm, 1),
        (gate, 1),
        (rotary, 3),
        (lambda x: tf.nn.log_softmax(x[:, ::-1, 1::2] * 2), 1),
    ],
)
def test_many_ops_take_one_pass(fn, loops):
    x = data(2, 12, 10, 24)
    result = check(fn, x, shapes=[(None, 12, 10, 24)])
    assert result.compute.keys() - {"_Fusion"} <= {"Shape", "StridedSlice", "Pack"}
    assert result.ops["_MklFusion"] == 1 and loops_of(fn, x) == loops


@pytest.mark.parametrize(
    ("equation", "first", "second"),
    [
        ("ki,kj->ij", (9000, 7), (9000, 20)),  # in pieces
        ("ki,kj->ij", (700, 50), (700, 530)),  # in chunks of columns
        ("bk,bkj->bj", (5, 300), (5, 300, 24)),
        ("bik,bk->bi", (5, 300, 24), (5, 24)),
        ("bij,bjk->bik", (900, 3, 2), (900, 2, 3)),
        ("ik,kj->ji", (70, 0), (0, 70)),
    ],
)
def test_products_of_every_proportion(equation, first, second):
    result = check(lambda x, y: tf.einsum(equation, x, y), data(*first), data(*second))
    assert result.compute == {"_Fusion": 1}


def messages(nodes, senders, receivers):
    sent = tf.tanh(tf.gather(nodes, senders)) * tf.gather(nodes, receivers)
    return tf.math.unsorted_segment_sum(sent, receivers, tf.shape(nodes)[0])


def test_a_round_of_message_passing():
    nodes, ends = data(50, 32), np.random.default_rng(0).integers(0, 50, (2, 900), np.int32)
    shapes = [(None, None), (None,), (None,)]
    result = check(messages, nodes, *ends, shapes=shapes)
    assert result.ops["_MklFusion"] == 1 and not result.ops["GatherV2"]
    fast = mkl.function(messages)
    for wrong in (50, -1):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            fast(nodes, np.append(ends[0, 1:], np.int32(wrong)), ends[1])


def test_a_shape_that_comes_back_by_other_ops_ends_the_region():
    def fn(x):
        y = tf.transpose(x * 2, [0, 2, 1])
        return tf.transpose(y + tf.linalg.band_part(tf.ones(tf.shape(y[:, ::2])[2:]) + y, -1, 0))

    assert check(fn, data(3, 40, 40), shapes=[(None, None, None)]).ops["_MklFusion"] >= 2


def test_the_shape_of_an_inner_value_is_a_result():
    def fn(x):
        y = tf.transpose(x, [1, 0])[::2] * 2
        return tf.reshape(tf.reduce_sum(y, 1), [tf.shape(y)[0], 1]), tf.shape(y) + 1

    (node,) = check(fn, data(70, 90), shapes=[(None, None)]).nodes("_MklFusion")
    assert len(node.attr["Tout"].list.type) > 1


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: tf.einsum("bii,bij->bj", x, x), "Einsum"),
        (lambda x: tf.cast(tf.transpose(tf.cast(x, tf.float64)), tf.float32), "Transpose"),
        (lambda x: tf.cast(tf.transpose(tf.exp(x)) > 1, tf.float32), "Exp"),
    ],
)
def test_what_a_fusion_does_not_take(fn, op):
    ops = check(fn, data(3, 40, 40)).ops
    assert ops[op] + ops[f"_Mkl{op}"] == 1


def test_a_value_that_is_fetched_is_stored():
    def build():
        y = tf.transpose(tf.nn.relu(v1.placeholder(tf.float32, [64, 64]) * 2), name="inner")
        tf.reduce_sum(tf.transpose(y * y), 1, name="outer")

    result = rewritten(graph_of(build), ["inner:0", "outer:0"])
    assert {result.node(name).op for name in ("inner", "outer")} == {"_MklFusion"}


def test_a_second_rewrite_keeps_what_a_comparison_inside_needs():
    def build():
        x = v1.placeholder(tf.float32, [64, 64])
        tf.where(tf.transpose(tf.tanh(x @ weights(64, 64))) > 0.5, x, -x, name="y")

    once = rewritten(graph_of(build), ["y:0"])
    assert once.ops["Tanh"] == once.ops["_MklFusion"] == 1
    assert rewritten(once.graph_def, ["y:0"]).ops == once.ops
