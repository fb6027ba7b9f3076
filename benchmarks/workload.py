"""What the benchmark runs, and the common ways to make that of a Keras model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_mkl_passes.verify.sample_models import sample_input, sample_model

Example = list[Any]  # the arguments of one call


@dataclasses.dataclass
class Workload:
    call: Callable[..., Any]
    signature: Any  # None for a Keras program, which makes its own tf.function
    examples: list[Example]
    # For lower precisions: samples to calibrate on, and others on which to measure the error.
    calibration: Sequence[Example] = ()
    unseen: Sequence[Example] = ()
    is_transformer: bool = False


def sample(name: str, batches: Sequence[int] = (1, 16)) -> Workload:
    """A model with random weights and calibrated batch norms."""
    model = sample_model(name)
    signature = [tf.TensorSpec((None, *model.input_shape[1:]), name="x")]
    examples = [[sample_input(model, batch)] for batch in batches]
    others = [[sample_input(model, 1, seed)] for seed in range(1, 11)]
    return Workload(
        lambda x: model(x), signature, examples, others[2:], others[:2], name == "Encoder"
    )


def fitting(name: str, batch: int, shape: Sequence[int] = ()) -> Workload:
    """One step of Keras's own training loop."""
    model = sample_model(name, **({"input_shape": shape, "classes": 10} if shape else {}))
    model.compile(keras.optimizers.SGD(1e-4, momentum=0.9), "mse")
    targets = np.random.default_rng(0).random((batch, model.output_shape[-1]), np.float32)
    return Workload(model.train_on_batch, None, [[sample_input(model, batch), targets]])
