"""Random decoders against stock TensorFlow, through each way in. `make fuzz` runs more."""

import numpy as np
import pytest
import tensorflow as tf
from decoder_forms import CHOICES, Decoder
from helpers import assert_same
from test_random_graphs import COUNT, seeds

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import plans

pytestmark = [pytest.mark.blocked, pytest.mark.variables]


def compare(seed):
    random = np.random.default_rng(seed)
    forms = {name: options[random.integers(len(options))] for name, options in CHOICES.items()}
    print(seed, forms)
    model, way = Decoder(seed=seed, **forms), seed % 3
    batch = None if random.integers(2) else int(random.integers(1, 4))
    specs = [tf.TensorSpec([batch, model.length], tf.int32), tf.TensorSpec([], tf.int32)]
    calls = [model.inputs(batch or 2, model.length - 4), model.inputs(batch or 1, model.length)]
    calls += [model.inputs(batch or 5, max(1, model.length - 12))]
    stock = tf.function(lambda *x: model(*x), specs, autograph=False)
    expected, before = [stock(*call) for call in calls], plans.runs()
    if way:
        fast = mkl.function(
            lambda *x: model(*x), freeze=way == 2, input_signature=specs, autograph=False
        )
    else:
        mkl.enable()
        fast = tf.function(lambda *x: model(*x), specs, autograph=False)
    try:
        assert_same(expected, [fast(*call) for call in calls])
    finally:
        mkl.disable()
    assert (plans.runs() - before)["block product"]


@seeds(max(6, COUNT // 20))
def test_random_decoders(seeds):
    for seed in seeds:
        compare(seed)
