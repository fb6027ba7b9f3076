"""Dropout's mask has stock's random numbers, bit for bit."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import check, data, python

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked

MASK = "_MklDropoutMask"


def mask(shape, key, counter, rate, algorithm=1, dtype=tf.float32):
    drawn = tf.raw_ops.StatelessRandomUniformV2(
        shape=shape, key=key, counter=counter, alg=algorithm, dtype=dtype
    )
    return drawn >= rate


def arguments(shape=(37, 301), counter=(5, 7), rate=0.25):
    return np.int64(shape), np.uint64([0x0123456789ABCDEF]), np.uint64(counter), np.float32(rate)


def assert_stocks_bits(function, given):
    np.testing.assert_array_equal(function(*map(tf.constant, given)), mask(*given))


def test_every_size_counter_and_rate():
    specs = [([None], tf.int64), ([None], tf.uint64), ([None], tf.uint64), ([], tf.float32)]
    function = mkl.function(
        lambda shape, key, counter, rate: mask(shape, key, counter, rate),
        input_signature=[tf.TensorSpec(*each) for each in specs],
    )
    for shape in ([], [0, 3], [1], [31], [33], [1024], [3, 70_001]):
        assert_stocks_bits(function, arguments(shape))
    # The counter carries from each of its words into the next.
    for counter in ([2**32 - 9, 0], [2**64 - 9, 1], [2**64 - 9, 2**64 - 1], [2**63 - 9, 0, 8]):
        assert_stocks_bits(function, arguments(counter=counter))
    drawn = tf.raw_ops.StatelessRandomUniformV2(
        **dict(zip(("shape", "key", "counter"), arguments(), strict=False)), alg=1
    ).numpy()[0, 0]
    for rate in (0, 1, -2, 7, np.nan, np.inf, 1e-30, drawn, np.nextafter(drawn, np.float32(1))):
        assert_stocks_bits(function, arguments(rate=rate))
    assert function.explain().report.ops_after[MASK] == 1
    negative, short = arguments([-1]), arguments(counter=[1])
    refused = [(mask, negative), (function, negative), (function, short)]
    if not tf.__version__.startswith("2.20."):  # that version accepts a short counter
        refused.append((mask, short))
    for each, wrong in refused:
        with pytest.raises(tf.errors.InvalidArgumentError):
            each(*map(tf.constant, wrong))


@pytest.mark.parametrize("isa", ["AVX2", "SSE41"])
def test_on_older_instruction_sets(isa):
    script = """
        import tf_mkl_passes as mkl
        from test_dropout import arguments, assert_stocks_bits, mask
        function, given = mkl.function(mask), arguments(counter=[2**64 - 99, 3])
        assert_stocks_bits(function, given)
        assert function.explain(*given).report.ops_after["_MklDropoutMask"] == 1
    """
    python(script, ONEDNN_MAX_CPU_ISA=isa)


def test_a_dropout_and_its_gradient_share_one_mask():
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.tanh(tf.nn.experimental.stateless_dropout(x, 0.3, [4, 5]))
        return y, tape.gradient(y, x)

    ops = check(fn, data(64, 96)).ops
    assert (ops[MASK], ops["StatelessRandomUniformV2"], ops["SelectV2"]) == (1, 0, 0)


def test_other_numbers_stay_stock():
    def keeps_numbers(x):
        drawn = tf.random.stateless_uniform(x.shape, [1, 2])
        return tf.where(drawn >= 0.5, x, drawn)

    def stretched(x):
        return tf.where(tf.random.stateless_uniform(x.shape, [1, 2], 0, 2) >= 0.5, x, 0.0)

    def a_rate_each(x):
        return tf.random.stateless_uniform(x.shape, [1, 2]) >= x

    def doubles(x):
        return mask(*arguments()[:3], 0.5, dtype=tf.float64)

    for fn in (keeps_numbers, stretched, a_rate_each, doubles):
        assert not check(fn, data(64, 96)).ops[MASK]
    other = mkl.function(lambda: mask(*arguments(), algorithm=2)).explain().report
    assert not other.ops_after[MASK]
    config = mkl.Config(remove_ops=["StatelessRandomUniformV2"])
    assert not check(lambda: mask(*arguments()), config=config).ops[MASK]


@pytest.mark.parametrize(
    "view",
    [lambda m: m, tf.transpose, lambda m: m[3:, 5:], lambda m: m[::-2, ::3], lambda m: m[:, :1]],
)
def test_a_mask_that_one_fusion_reads_is_drawn_inside_it(view):
    def fn(x, key, counter):
        return tf.where(view(mask([67, 1101], key, counter, 0.25)), x, -x)

    shape = np.broadcast_shapes(view(tf.zeros((67, 1101))).shape, (2, 1, 1))
    ops = check(fn, data(*shape), *arguments(counter=[2**64 - 99, 3])[1:3]).ops
    assert (ops["_MklFusion"], ops[MASK], ops["StatelessRandomUniformV2"]) == (1, 0, 0)
