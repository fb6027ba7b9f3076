"""Compares a Keras model's gradients on stock TensorFlow and rewritten."""

import keras
import numpy as np
import tensorflow as tf
from helpers import assert_same

import tf_mkl_passes as mkl


def gradient_function(model, signature, decorate):
    def step(x):
        with tf.GradientTape() as tape:
            outputs = tf.nest.flatten(model(x, training=True))
            loss = tf.add_n([tf.reduce_sum(tf.sin(3 * y + 1)) for y in outputs])
        found = tape.gradient(loss, model.trainable_variables)
        return outputs, [tf.convert_to_tensor(each) for each in found if each is not None]

    return decorate(step, input_signature=[signature], autograph=False)


def check_gradients(make_model, batches, shape, enable=None):
    """Returns the report. With `enable`, the function is rewritten inside Grappler."""
    found, signature = [], tf.TensorSpec(shape, batches[0].dtype)
    for is_ours in (False, True):
        keras.utils.set_random_seed(0)
        model, reports = make_model(), enable() if is_ours and enable else None
        step = gradient_function(
            model, signature, mkl.function if is_ours and not enable else tf.function
        )
        found.append([step(tf.constant(x)) for x in batches])
    for (outputs, expected), (same_outputs, actual) in zip(*found, strict=True):
        assert_same(outputs, same_outputs)
        # A gradient that is zero in theory, such as that of a key's bias, is all rounding error.
        noise = 1e-6 * max(np.abs(each).max() for each in expected)
        for a, b in zip(expected, actual, strict=True):
            np.testing.assert_allclose(b, a, rtol=0, atol=1e-4 * np.abs(a).max() + noise)
    return reports[0] if enable else step.explain().report
