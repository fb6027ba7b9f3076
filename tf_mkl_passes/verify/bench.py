"""Times an original and a rewritten model, each in its own process."""

import dataclasses
import functools
import os
import statistics
import tempfile
from collections.abc import Iterable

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
            bursts = {name: functools.partial(w.call, "burst", *run) for name, w in workers.items()}
            times = timing.take_turns(bursts, rounds)
            # A program would hide the time of each of its kernels.
            save_model(with_single_nodes(models[1]), path := os.path.join(folder, "single"))
            rewritten.create(Runner, path, signature.meta_graph, True, models[0].checkpoint)
            by_op = {name: profile.by_op(w.call("profile", *run)) for name, w in workers.items()}
        except (Died, Raised) as error:
            raise Error(f"cannot time the model: {error}") from None
    problems = (each.problem for each in found.values())
    return Benchmark(
        timing.speed_up(times["stock"], times["rewritten"]),
        {name: statistics.median(seconds) for name, seconds in times.items()},
        by_op,
        next(filter(None, problems), None),
    )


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
