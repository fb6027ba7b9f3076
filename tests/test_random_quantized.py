"""Random layers that Keras has quantized to int8, to the last bit. `make fuzz` runs more."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from test_random_graphs import COUNT, seeds

import tf_mkl_passes as mkl

pytestmark = [pytest.mark.blocked, pytest.mark.variables]

TIED_HEAD = "abc,dc->abd"
# Those that Keras turns into a product of int8 tensors.
EQUATIONS = (
    *(TIED_HEAD, "ab,bc->ac", "ab,cb->ac", "abc,cd->abd"),
    *(f"abc,{weights}->abde" for weights in ("cde", "dce", "dec")),
    *(f"abcd,{weights}->abe" for weights in ("cde", "ced", "ecd")),
)


def compare(seed):
    random, equation = np.random.default_rng(seed), EQUATIONS[seed % len(EQUATIONS)]
    sizes = {label: int(random.choice([1, 2, 3, 8, 17])) for label in "abcde"}
    given, _, result = ([sizes[x] for x in part] for part in equation.replace("->", ",").split(","))
    print(seed, equation, sizes)
    keras.utils.set_random_seed(seed)
    if equation == TIED_HEAD:
        layer, options = keras.layers.ReversibleEmbedding(sizes["d"], sizes["c"]), {"reverse": True}
    else:
        layer, options = keras.layers.EinsumDense(equation, result[1:]), {}
    layer.build(given)
    layer.quantize("int8")
    specs = [tf.TensorSpec([None if random.integers(2) else given[0], *given[1:]])]
    stock = tf.function(lambda x: layer(x, **options), specs)
    fast = mkl.function(stock.python_function, input_signature=specs, freeze=random.random() < 0.5)
    x = np.float32(random.standard_normal(given) * 10.0 ** random.integers(-9, 9))
    x[random.random(given) < random.random()] = 0
    np.testing.assert_array_equal(fast(x), stock(x))
    assert not fast.explain().report.ops_after.get("BatchMatMulV3")


@seeds(max(len(EQUATIONS), COUNT // 20))
def test_random_quantized_layers(seeds):
    for seed in seeds:
        compare(seed)
