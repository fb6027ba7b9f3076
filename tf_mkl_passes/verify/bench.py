"""Times an original and a rewritten model, each in its own process."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from ..base.errors import Error
from ..base.worker import Died, Raised, Worker
from ..frontends.offline import with_single_nodes
from ..models.model_files import Model
from ..models.saving import save_model
from . import profile, timing
from .closeness import Gate
from .compare import Settings, differences
from .inputs import Case
from .runner import STOCK, Runner

_ROUNDS_OF_A_REPORT = 3


@dataclasses.dataclass(frozen=True)
class Benchmark:
    speed_up: float
    seconds: dict[str, float]  # for a call, by "stock" and "rewritten"
    seconds_by_op: dict[str, dict[str, float]]
    mismatch: str | None


def bench(
    models: tuple[Model, Model],
    case: Case,
    rounds: Iterable[int],
    timeout: float,
    gate: Gate | None = None,
) -> Benchmark:
    """Times both models under the caller's environment, so "stock" is what the user has today."""
    signature, feeds = case
    run = feeds, signature.outputs
    with (
        Worker({}, timeout) as stock,
        Worker({}, timeout) as rewritten,
        tempfile.TemporaryDirectory() as folder,
    ):
        workers = {"stock": stock, "rewritten": rewritten}
        try:
            for worker, model in zip(workers.values(), models, strict=True):
                worker.create(Runner, model.path, signature.meta_graph, True, models[0].checkpoint)
            expected, actual = (worker.call("run", *run) for worker in workers.values())
            settings = Settings(
                rtol=None, atol=0.0, timeout=timeout, allow_unchanged=True, gate=gate
            )
            found = differences(models[0], stock, case, (expected, actual), settings)
            times = _call_times(stock, rewritten, case, rounds)
            # A program would hide the time of each of its kernels.
            save_model(with_single_nodes(models[1]), path := os.path.join(folder, "single"))
            rewritten.create(Runner, path, signature.meta_graph, True, models[0].checkpoint)
            by_op = {name: profile.by_op(w.call("profile", *run)) for name, w in workers.items()}
        except (Died, Raised) as error:
            raise Error(f"cannot time the model: {error}") from None
    problems = (each.problem for each in found.values())
    return Benchmark(
        times.speed_up,
        {"stock": times.stock, "rewritten": times.rewritten},
        by_op,
        next(filter(None, problems), None),
    )


def _call_times(
    stock: Worker, rewritten: Worker, case: Case, rounds: Iterable[int]
) -> timing.CallTimes:
    signature, feeds = case
    before, after = (
        functools.partial(w.call, "burst", feeds, signature.outputs) for w in (stock, rewritten)
    )
    return timing.CallTimes.of(before, after, rounds)


def call_and_node_times(
    original: Model, rewritten: Model, single_nodes: Model, case: Case, timeout: float
) -> tuple[timing.CallTimes, list[profile.NodeTime]]:
    """Times a call of both models, and then each node of the form that has no programs."""
    signature, feeds = case
    with Worker({}, timeout) as stock, Worker({}, timeout) as fast:

        def load(worker: Worker, model: Model) -> None:
            worker.create(Runner, model.path, signature.meta_graph, True, original.checkpoint)
            worker.call("run", feeds, signature.outputs)

        try:
            with ThreadPoolExecutor() as pool:
                [*pool.map(load, (stock, fast), (original, rewritten))]
            calls = _call_times(stock, fast, case, range(_ROUNDS_OF_A_REPORT))
            load(fast, single_nodes)
            return calls, fast.call("profile", feeds, signature.outputs)
        except (Died, Raised) as error:
            raise Error(f"cannot time the model: {error}") from None


def node_times(
    original: Model, rewritten: Model, case: Case, timeout: float, grappler: bool = True
) -> list[profile.NodeTime]:
    """Times each node. Without Grappler, stock nodes keep their names and are not fused."""
    signature, feeds = case
    with Worker({} if grappler else STOCK, timeout) as worker:
        try:
            worker.create(
                Runner, rewritten.path, signature.meta_graph, grappler, original.checkpoint
            )
            return worker.call("profile", feeds, signature.outputs)
        except (Died, Raised) as error:
            raise Error(f"cannot time the model: {error}") from None
