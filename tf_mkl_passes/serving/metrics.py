"""Prometheus metrics, under TensorFlow Serving's names. Its latencies are in microseconds."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from .errors import code_of

prometheus.disable_created_metrics()
REGISTRY = prometheus.CollectorRegistry()
prometheus.ProcessCollector(registry=REGISTRY)


def _histogram(name: str, text: str, labels: str, first: float, factor: float, count: int) -> Any:
    buckets = [first * factor**i for i in range(count)]
    made = prometheus.Histogram(
        f":tensorflow:serving:{name}", text, labels.split(), buckets=buckets, registry=REGISTRY
    )
    return functools.cache(made.labels)


# It is a gauge, since the client library would add "_total" to a counter's name.
_requests = functools.cache(
    prometheus.Gauge(
        ":tensorflow:serving:request_count", "Requests", ["model_name", "status"], registry=REGISTRY
    ).labels
)
_latency = _histogram("request_latency", "Whole requests", "model_name API entrypoint", 10, 1.8, 33)
_runtime = _histogram("runtime_latency", "Runs of a graph", "model_name API runtime", 10, 1.8, 33)
_queuing = _histogram(
    "batching_session:queuing_latency", "Waits for a batch", "thread_pool_name", 100, 1.2, 52
)


def _since(start: float) -> float:
    return (time.perf_counter() - start) * 1e6


@contextlib.contextmanager
def counted(model: str, api: str, entrypoint: str) -> Iterator[None]:
    """Counts a request. `model` is empty unless it is configured, since clients choose names."""
    start = time.perf_counter()
    try:
        yield
    except Exception as error:
        _requests(model, code_of(error).name).inc()
        raise
    _requests(model, "OK").inc()
    _latency(model, api, entrypoint).observe(_since(start))


def count_run(model: str, api: str, start: float) -> None:
    """A version has no name yet while it warms up, and those runs are left out."""
    if model:
        _runtime(model, api, "TF1").observe(_since(start))


def count_queuing(pool: str, start: float) -> None:
    _queuing(pool).observe(_since(start))


class VersionCollector:
    """Says which graph each loaded version serves."""

    def __init__(self, versions: Callable[[], Iterable[tuple[str, int, Any]]]) -> None:
        self._versions = versions

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["model_name", "version"]
        graphs = GaugeMetricFamily(
            "tf_mkl_passes_rewritten",
            "1 if the version serves a rewritten graph, and 0 if the stock one",
            labels=[*labels, "reason"],
        )
        speeds = GaugeMetricFamily(
            "tf_mkl_passes_speed_up", "The rewrite's speed over stock's, at load", labels=labels
        )
        for name, number, version in self._versions():
            if version.servable:
                verdict, key = version.verdict, [name, str(number)]
                graphs.add_metric([*key, verdict.reason], float(version.servable.is_rewritten))
                if verdict.speed_up is not None:
                    speeds.add_metric(key, verdict.speed_up)
        yield from (graphs, speeds)
