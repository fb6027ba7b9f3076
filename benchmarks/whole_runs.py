"""Measures what the time of one training step does not show, on stock TensorFlow and rewritten.

Each measurement runs in a process of its own, since `enable()` and peak memory belong to one.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import keras
import numpy as np
import tensorflow as tf
import training
from keras import layers

import tf_mkl_passes as mkl

_ROUNDS, _STEPS = 5, 10
_TIMEOUT_SECONDS = 600


def _seconds(call: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fit(name: str) -> tuple[float, float]:
    """Returns the speed of `fit` over that of the bare step, and the process's peak memory."""
    task = training.compiled(name)
    batch = tf.constant(task.x), tf.constant(task.y)
    batches = tf.data.Dataset.from_tensors(batch).repeat()
    task.model.fit(batches, steps_per_epoch=_STEPS, verbose=0)
    peak, step = _peak_megabytes(), tf.function(task.model.train_step)
    step(batch)
    steps = round(0.5 / min(_seconds(step, batch) for _ in range(3)))

    def share() -> float:
        bare, ends = _seconds(lambda: [step(batch) for _ in range(steps)]), list[float]()
        # The clock stops before tf.data shuts its iterator down, which can take a second.
        stop = keras.callbacks.LambdaCallback(
            on_train_end=lambda _: ends.append(time.perf_counter())
        )
        start = time.perf_counter()
        task.model.fit(batches, steps_per_epoch=steps, verbose=0, callbacks=[stop])
        return bare / (ends[0] - start)

    return statistics.median(share() for _ in range(_ROUNDS)), peak


def digits(seed: int) -> tuple[float, float]:
    """Learns to read handwritten digits row by row. Returns the test accuracy and the seconds."""
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    x, y = (data.images[order] / 16).astype("f"), data.target[order]
    keras.utils.set_random_seed(seed)
    rows = layers.Bidirectional(layers.LSTM(64, return_sequences=True))(
        image := keras.Input((8, 8))
    )
    normed = layers.LayerNormalization()(rows)
    rows += layers.MultiHeadAttention(4, 32, dropout=0.1)(normed, normed)
    wide = layers.Dropout(0.1)(layers.Dense(256, "gelu")(layers.LayerNormalization()(rows)))
    model = keras.Model(image, layers.Dense(10)(layers.GlobalAveragePooling1D()(wide)))
    rate = keras.optimizers.schedules.CosineDecay(3e-3, 40 * 22)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(rate, global_clipnorm=1.0), loss)
    seconds = _seconds(model.fit, x[:1400], y[:1400], 64, epochs=40, verbose=0)
    return np.mean(np.argmax(model(x[1400:]), 1) == y[1400:]), seconds


def worker(name: str, addresses: list[str], index: int) -> tuple[float, float]:
    """Trains on one core, with a batch for each worker. Returns a step's seconds and the loss."""
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    os.environ.update(TF_CONFIG=json.dumps(cluster), no_grpc_proxy="127.0.0.1")
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[index % len(cores)]])
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        task = training.compiled(name)
    batch = tf.constant(task.x), tf.constant(task.y)
    step = tf.function(lambda: strategy.run(task.model.train_step, [batch])["loss"])
    seconds = statistics.median(_seconds(step) for _ in range(3 * _STEPS))
    return seconds, float(strategy.experimental_local_results(step())[0])


def _run(is_ours: bool, measure: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if is_ours:
        mkl.enable()
    return measure(*arguments)


def _in_processes(is_ours: bool, measure: Callable[..., Any], *calls: tuple[Any, ...]) -> Any:
    """Makes the calls side by side, and returns the first one's result."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_run, is_ours, measure, arguments) for arguments in calls]
        results = [future.result(_TIMEOUT_SECONDS) for future in futures]
    return results[0]


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def report_fit() -> None:
    print("| | fit / bare step | stock MB | enable MB |\n| --- | --: | --: | --: |")
    for name in training.TASKS:
        (_, theirs), (share, ours) = (_in_processes(x, fit, (name,)) for x in (False, True))
        print(f"| {name} | {share:.2f} | {theirs:.0f} | {ours:.0f} |", flush=True)


def report_digits() -> None:
    for is_ours in (False, True):
        accuracy, seconds = _in_processes(is_ours, digits, (0,))
        print(f"digits, {'enable' if is_ours else 'stock'}: {accuracy:.1%} in {seconds:.0f} s")


def report_workers() -> None:
    def two(is_ours: bool, name: str) -> Any:
        addresses = _free_addresses(2)
        return _in_processes(is_ours, worker, *((name, addresses, i) for i in range(2)))

    for name in ("small_gpt", "small_cnn"):
        (theirs, expected), (ours, loss) = two(False, name), two(True, name)
        print(f"{name} on two workers: {theirs / ours:.2f}x, loss {loss:.4f} for {expected:.4f}")


if __name__ == "__main__":
    reports = {"fit": report_fit, "digits": report_digits, "workers": report_workers}
    for chosen in sys.argv[1:] or reports:
        reports[chosen]()
