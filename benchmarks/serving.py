"""Times `tf-mkl-passes serve` with the real gRPC client on loopback. See docs/performance.md."""

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import grpc
import numpy as np
import suites
import tensorflow as tf
from exports import Exports
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

import tf_mkl_passes as mkl
from tf_mkl_passes.base.worker import Worker
from tf_mkl_passes.verify import timing

CLIENTS = {"dlrm": 1, "MobileNetV2": 8, "hf_minilm": 8}
PORT, TIMEOUT = 18500, 300


def stub_at(port: int) -> Any:
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.max_reconnect_backoff_ms", 200)])
    grpc.channel_ready_future(channel).result(TIMEOUT)
    return PredictionServiceStub(channel)


@contextlib.contextmanager
def served(base: Path, port: int, *flags: str) -> Iterator[tuple[Any, int]]:
    """Gives a client's stub, and the server's process id."""
    command = ["-m", "tf_mkl_passes", "serve", f"--port={port}", f"--model_base_path={base}"]
    with subprocess.Popen([sys.executable, *command, *flags]) as process:
        try:
            yield stub_at(port), process.pid
        finally:
            process.terminate()


def empty_server(port: int) -> Any:
    """A gRPC server whose Predict does nothing, not even parse the request."""
    server, nothing = grpc.server(ThreadPoolExecutor(8)), lambda request, context: b""
    methods = {"Predict": grpc.unary_unary_rpc_method_handler(nothing)}
    service = grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", methods)
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    return server


def exported(name: str, folder: Path) -> tuple[Path, Any]:
    """Writes version 1 of the workload. Returns its base path, and a request."""
    Exports(name, folder).stock_model(folder / "base/1")
    arrays = tf.nest.flatten(suites.build(name).examples[0])
    inputs = {f"x{i}": tf.make_tensor_proto(array) for i, array in enumerate(arrays)}
    return folder / "base", PredictRequest(model_spec={"name": "default"}, inputs=inputs)


def load(call: Callable[[], Any], clients: int, latencies: list[float]) -> float:
    """Calls from that many threads for a second, and returns the seconds for each call."""
    start, before = time.perf_counter(), len(latencies)

    def client(_: int) -> None:
        while (sent := time.perf_counter()) < start + 1:
            call()
            latencies.append(time.perf_counter() - sent)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return (time.perf_counter() - start) / (len(latencies) - before)


def speed(name: str, folder: Path, rounds: int) -> None:
    (base, request), work, clients = exported(name, folder), suites.build(name), CLIENTS[name]
    frozen = mkl.function(work.call, freeze=True, input_signature=work.signature)
    tensors = tf.nest.map_structure(tf.constant, work.examples[0])
    servers = ["serve", "serve --stock", *["serve --enable_batching"] * (clients > 1)]
    with contextlib.ExitStack() as stack:
        stubs = {
            command: stack.enter_context(served(base, port, *command.split()[1:]))[0]
            for port, command in enumerate(servers, PORT + 1)
        }
        stack.enter_context(Worker({}, TIMEOUT)).create("serving:empty_server", PORT)
        stubs["empty gRPC call"] = stub_at(PORT)
        calls = {key: functools.partial(s.Predict, request, TIMEOUT) for key, s in stubs.items()}
        calls["in process"] = lambda: frozen(*tensors)
        for call in [*calls.values()] * 3:
            call()
        latencies: dict[str, list[float]] = {key: [] for key in calls}
        bursts = {k: functools.partial(load, c, clients, latencies[k]) for k, c in calls.items()}
        times = timing.take_turns(bursts, range(rounds))
    # One client waits for the network and the model in turn, whereas several keep the cores busy.
    bound = np.add(times["in process"], times["empty gRPC call"] if clients == 1 else 0)
    for key, seconds in times.items():
        median, p99 = np.percentile(latencies[key], [50, 99]) * 1000
        share = f"{timing.speed_up([*bound], seconds):.2f}" if "serve" in key else ""
        rate = 1 / statistics.median(seconds)
        click.echo(
            f"| {name} | {clients} | {key} | {rate:.0f} | {median:.2f} | {p99:.2f} | {share} |"
        )


def memory(folder: Path, requests: int, versions: int) -> None:
    """Prints the server's resident memory, while a client calls through each change of version."""
    base, request = exported("dlrm", folder)
    with served(base, PORT) as (stub, pid):

        def report(when: str) -> None:
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            click.echo(f"| {when} | {pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MB |")

        for count in range(1, requests + 1):
            stub.Predict(request, TIMEOUT)
            if count in (requests // 100, requests // 2, requests):
                report(f"{count} requests")
        for version in range(2, versions + 2):
            shutil.copytree(base / str(version - 1), base / "staging")
            (base / "staging").rename(base / str(version))
            while stub.Predict(request, TIMEOUT).model_spec.version.value != version:
                time.sleep(0.01)
            shutil.rmtree(base / str(version - 1))
            if version % 10 == 1 or version == 2:
                time.sleep(2)
                report(f"{version - 1} changes of version")


@click.command()
@click.option("--workload", "workloads", multiple=True, type=click.Choice([*CLIENTS, "memory"]))
@click.option("--rounds", default=9, show_default=True)
@click.option("--requests", default=100_000, show_default=True)
@click.option("--versions", default=50, show_default=True)
def main(workloads: Sequence[str], rounds: int, requests: int, versions: int) -> None:
    """Prints requests a second, the median and 99th percentile, and the share of the bound."""
    for name in workloads or [*CLIENTS, "memory"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "memory":
                memory(Path(folder), requests, versions)
            else:
                speed(name, Path(folder), rounds)


if __name__ == "__main__":
    main()
