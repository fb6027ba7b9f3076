"""Rewrites a version and compares it with stock TensorFlow, in a process of its own.

There, the passes take no time from the interpreter that answers requests, their memory goes back
to the system, and a crash costs only the speed-up.
"""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..models import saving
from ..models.model_files import read_model
from ..verify import sensitivity, timing
from ..verify.closeness import Gate, precision_of
from ..verify.difference import difference, proves_nothing
from . import warmup
from .batching import Feeds
from .errors import RequestError
from .servable import Servable
from .settings import Settings

_TIMED_CASES, _ROUNDS, _BURST_SECONDS = 4, 5, 0.05
# A rewrite is slower only if it loses more than this share, and more than a thread takes to wake.
_NOISE, _NOISE_SECONDS = 0.05, 50e-6


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Which graph serves a version, and why. `reason` is a label of the metrics."""

    reason: str
    text: str
    speed_up: float | None = None
    inline: bool = False

    @property
    def takes_rewrite(self) -> bool:
        return self.reason == "faster"


def _prefers_inline(times: Mapping[str, list[float]]) -> bool:
    return timing.speed_up(times["pool"], times["inline"]) > 1 - _NOISE


class _Recorder(Servable):
    """Keeps each run that a request leads to, with its outputs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.runs: list[tuple[warmup.Case, Feeds]] = []

    def run(self, feeds: Feeds, fetches: Sequence[str], api: str = "") -> Feeds:
        self.runs.append(((feeds, fetches), outputs := self.run_alone(feeds, fetches)))
        return outputs


class Trial:
    def __init__(self, path: str, meta_graph: int, settings: Settings) -> None:
        self._model, self._index, self._settings = read_model(path), meta_graph, settings
        self._stock = _Recorder(self._model, meta_graph, settings)
        self._logs = warmup.recorded(path) if settings.flags.enable_model_warmup else []
        warmup.replay(self._stock, self._logs)

    def generate(self) -> list[warmup.Case]:
        """Without recorded requests, runs generated ones. Returns those that are safe to repeat."""
        if self._logs:
            return []
        for case in warmup.generated(self._model, self._index):
            with contextlib.suppress(RequestError, tf.errors.OpError):
                self._stock.run(*case)
        graph_def = self._model.graph_defs[self._index]
        cases = (case for case, _ in self._stock.runs)
        return [case for case in cases if not warmup.changes_state(graph_def, case[1])]

    def judge(self, destination: str) -> Verdict:
        """Writes the rewritten model, and says whether to serve it."""
        assert self._settings.rewrite
        rewritten = self._settings.rewrite(self._model)
        if rewritten is None:
            return Verdict("nothing_to_rewrite", "no op could be rewritten")
        runs = self._stock.runs
        if all(proves_nothing(array) for _, outputs in runs for array in outputs.values()):
            text = "no generated request gives an answer to compare; add a warm-up file"
            return Verdict("unchecked", text)
        saving.save_model(rewritten, destination)
        ours = Servable(read_model(destination), self._index, self._settings)
        gate = Gate.of(precision_of(self._model, rewritten), self._settings.max_error)
        if problem := next(self._problems(ours, gate), None):
            return Verdict("differs", problem)
        return self._by_speed(ours)

    def _problems(self, ours: Servable, gate: Gate | None) -> Iterator[str]:
        for number, ((feeds, fetches), expected) in enumerate(self._stock.runs, 1):
            request = f"on {'warm-up' if self._logs else 'generated'} request {number}"
            try:
                actual = ours.run_alone(feeds, fetches)
            except (RequestError, tf.errors.OpError) as error:
                yield f"{request}, the rewritten graph fails: {error}"
                continue
            compare = gate.judge if gate else difference
            found = {name: compare(expected[name], actual[name]) for name in expected}
            misses = {n: d for n, d in found.items() if sensitivity.is_near_miss(d, expected[n])}
            if misses:
                run = functools.partial(self._stock.run_alone, fetches=fetches)
                found |= sensitivity.judge(misses, expected, sensitivity.nudged_runs(run, feeds))
            yield from (f"{request}, {n} has {d.problem}" for n, d in found.items() if d.problem)

    def as_it_came(self) -> Verdict:
        """For a model that is rewritten already, only the way to run it is left to choose."""
        text = "it came rewritten, so there is no original to compare it with"
        inline = bool(self._stock.runs) and _prefers_inline(self._times(self._stock))
        return Verdict("came_rewritten", text, inline=inline)

    def _times(self, ours: Servable, **others: Servable) -> dict[str, list[float]]:
        """The seconds for a request in each round, on TensorFlow's pool and inline."""
        cases = [case for case, _ in self._stock.runs[:_TIMED_CASES]]

        def burst(servable: Servable, inline: bool) -> float:
            servable.inline = inline
            seconds = timing.burst(lambda: [servable.run_alone(*c) for c in cases], _BURST_SECONDS)
            return seconds / len(cases)

        ways = {"pool": (ours, False), "inline": (ours, True)}
        ways |= {name: (servable, False) for name, servable in others.items()}
        bursts = {name: functools.partial(burst, *way) for name, way in ways.items()}
        return timing.take_turns(bursts, range(_ROUNDS))

    def _by_speed(self, ours: Servable) -> Verdict:
        times = self._times(ours, stock=self._stock)
        inline = _prefers_inline(times)
        own = times["inline" if inline else "pool"]
        speed_up = timing.speed_up(times["stock"], own)
        lost = statistics.median(own) - statistics.median(times["stock"])
        is_slower = speed_up < 1 - _NOISE and lost > _NOISE_SECONDS
        kind = "warm-up" if self._logs else "generated"
        text = (
            f"the rewrite gives stock's answers on {len(self._stock.runs)} {kind} requests, "
            f"at {speed_up:.2f} times its speed"
        )
        return Verdict("slower" if is_slower else "faster", text, speed_up, inline)
