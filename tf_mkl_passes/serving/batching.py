"""Joins concurrent requests into batches.

TensorFlow's own batching op fails a whole batch for one bad request, so it is not used. There are
no threads here: the request that opens a batch waits for others to join, and then runs it.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future

import numpy as np
import tensorflow as tf
from grpc import StatusCode

from ..graph.ir import Shape
from . import metrics
from .errors import RequestError
from .settings import Batching

Feeds = dict[str, np.ndarray]  # by tensor name
Run = Callable[[Feeds, Sequence[str]], Feeds]


@dataclasses.dataclass
class _Task:
    feeds: Feeds
    rows: int
    queued_at: float = dataclasses.field(default_factory=time.perf_counter)
    # The task's outputs, or None if it has to run alone.
    outputs: Future[Feeds | None] = dataclasses.field(default_factory=Future)


@dataclasses.dataclass
class _Batch:
    tasks: list[_Task] = dataclasses.field(default_factory=list)
    rows: int = 0
    is_full: threading.Event = dataclasses.field(default_factory=threading.Event)


class Batcher:
    def __init__(self, config: Batching, slots: threading.Semaphore) -> None:
        """`slots` limits the batches that run at a time, across all models."""
        self._config, self._slots, self._lock = config, slots, threading.Lock()
        self._open: dict[Hashable, _Batch] = {}
        self._waiting = 0

    def run(
        self, run: Run, feeds: Feeds, fetches: Sequence[str], declared: Mapping[str, Shape | None]
    ) -> Feeds:
        if not all(array.ndim for array in feeds.values()):
            raise RequestError(
                "Batching session Run() input tensors must have at least one dimension"
            )
        rows, *others = {len(array) for array in feeds.values()}
        if others:
            raise RequestError(
                "Batching session Run() input tensors must have equal 0th-dimension size"
            )
        if rows > (most := self._config.max_batch_size):
            raise RequestError(f"Task size {rows} is larger than maximum input batch size {most}")
        if not all(array.size for array in feeds.values()):
            return run(feeds, fetches)
        shapes = ((name, self._common_shape(feeds[name], declared[name])) for name in sorted(feeds))
        key, step, parts = (frozenset(fetches), tuple(shapes)), self._config.largest_batch, []
        for start in range(0, rows, step):
            part = {name: array[start : start + step] for name, array in feeds.items()}
            outputs = self._in_batch(key, _Task(part, min(step, rows - start)), run, fetches)
            if outputs is None:
                with self._slots:
                    return run(feeds, fetches)
            parts.append(outputs)
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _common_shape(self, array: np.ndarray, declared: Shape | None) -> Shape:
        """What the requests of one batch must agree on. Only an unknown size may be padded."""
        if not self._config.pad_variable_length_inputs:
            return array.shape[1:]
        declared = (None,) * array.ndim if declared is None else declared
        if len(declared) != array.ndim:
            return array.shape[1:]
        return tuple(n and size for n, size in zip(declared, array.shape, strict=True))[1:]

    def _in_batch(
        self, key: Hashable, task: _Task, run: Run, fetches: Sequence[str]
    ) -> Feeds | None:
        config = self._config
        with self._lock:
            batch = self._open.get(key)
            if batch is None or batch.rows + task.rows > config.largest_batch:
                if self._waiting >= config.max_enqueued_batches:
                    raise RequestError(
                        "The batch scheduling queue to which this task was submitted is full",
                        StatusCode.UNAVAILABLE,
                    )
                if batch:
                    batch.is_full.set()
                batch = self._open[key] = _Batch()
                self._waiting += 1
            batch.tasks.append(task)
            batch.rows += task.rows
            if batch.rows == config.largest_batch:
                batch.is_full.set()
        if task is batch.tasks[0]:
            batch.is_full.wait(config.batch_timeout_micros / 1e6)
            with self._slots:
                with self._lock:
                    self._waiting -= 1
                    if self._open.get(key) is batch:
                        del self._open[key]
                self._run_batch(batch, run, fetches)
        return task.outputs.result()

    def _run_batch(self, batch: _Batch, run: Run, fetches: Sequence[str]) -> None:
        """If the batch fails, or its outputs have no row for each input, each task runs alone."""
        allowed = self._config.allowed_batch_sizes
        size = next((size for size in allowed if size >= batch.rows), batch.rows)
        outputs: Feeds = {}
        try:
            for task in batch.tasks:
                metrics.count_queuing(self._config.thread_pool_name, task.queued_at)
            columns = {n: [task.feeds[n] for task in batch.tasks] for n in batch.tasks[0].feeds}
            outputs = run({name: _joined(parts, size) for name, parts in columns.items()}, fetches)
        except (RequestError, tf.errors.OpError):
            if len(batch.tasks) == 1 and size == batch.rows:
                raise
        finally:
            start, is_split = 0, outputs and all(a.shape[:1] == (size,) for a in outputs.values())
            for task in batch.tasks:
                rows = slice(start, start := start + task.rows)
                task.outputs.set_result(
                    {name: array[rows] for name, array in outputs.items()} if is_split else None
                )


def _joined(parts: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """As in TensorFlow Serving, padding repeats a tensor's first value, or the first row."""
    shape = np.max([part.shape for part in parts], 0)[1:]
    joined, start = np.empty((rows, *shape), parts[0].dtype), 0
    for part in parts:
        own = joined[start : (start := start + len(part))]
        if own.shape != part.shape:
            own.fill(part.flat[0])
        own[tuple(map(slice, part.shape))] = part
    joined[start:] = joined[:1]
    return joined
