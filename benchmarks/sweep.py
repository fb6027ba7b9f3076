"""Checks and times every model of two libraries, at a small size. See docs/performance.md."""

import functools
import statistics
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import click
import numpy as np

import tf_mkl_passes as mkl
from tf_mkl_passes.base.errors import FallbackWarning
from tf_mkl_passes.base.worker import Died, Raised, Worker
from tf_mkl_passes.verify import sensitivity, timing
from tf_mkl_passes.verify.difference import Difference, difference

_TIMEOUT, _BURST_SECONDS = 900, 0.1
_LIBRARIES = {"keras.applications": "application", "transformers": "transformer"}


class Outcome(NamedTuple):
    library: str
    name: str
    speed_up: float | None
    problem: str | None
    unfused: int = 0  # how many of its attentions are not fused


def _judged(stock: Any, example: Sequence[Any], expected: Any, actual: Any) -> Difference:
    """As in `compare`, a near miss passes if the inputs' last bits move stock about as far."""
    if not sensitivity.is_near_miss(found := difference(expected, actual), expected):
        return found
    variants = sensitivity.nudged_runs(
        lambda feeds: {"y": stock(*feeds.values()).numpy()},
        {str(i): array for i, array in enumerate(example)},
    )
    return sensitivity.judge({"y": found}, {"y": expected}, variants)["y"]


class Trial:
    """One model at a time, in a worker process."""

    def names(self, library: str) -> list[str]:
        import sweep_models

        return getattr(sweep_models, f"{_LIBRARIES[library]}_names")()

    def prepare(self, library: str, name: str, freeze: bool) -> tuple[str | None, int]:
        """Returns what is wrong with the rewritten model, and its count of unfused attentions."""
        import keras
        import sweep_models
        import tensorflow as tf

        keras.utils.set_random_seed(0)
        work = getattr(sweep_models, _LIBRARIES[library])(name)
        example = [*map(tf.constant, work.examples[0])]
        stock = tf.function(work.call, input_signature=work.signature)
        try:
            stock(*example)
        except (TypeError, ValueError, tf.errors.OpError):  # it needs to know its batch
            stock = tf.function(work.call)
        fast = mkl.function(work.call, freeze=freeze, input_signature=stock.input_signature)
        self._calls = [functools.partial(each, *example) for each in (stock, fast)]
        with warnings.catch_warnings(record=True, action="always") as caught:
            expected, actual = (np.array(call()) for call in self._calls)
        problems = [str(w.message) for w in caught if w.category is FallbackWarning]
        problems.append(_judged(stock, work.examples[0], expected, actual).problem or "")
        if np.abs(expected[0] - expected[1]).max() <= 1e-3 * np.abs(expected).max():
            problems.append("its output hardly depends on its input")
        declined = fast.explain(*example).report.declined_fusions
        return next(filter(None, problems), None), sum("not fused" in x.text for x in declined)

    def speed_up(self, rounds: int) -> float:
        stock, fast = (
            functools.partial(timing.burst, call, _BURST_SECONDS) for call in self._calls
        )
        return timing.CallTimes.of(stock, fast, range(rounds)).speed_up


def _worker() -> Worker:
    worker = Worker({"TF_ENABLE_ONEDNN_OPTS": "0"}, _TIMEOUT)
    worker.create("sweep:Trial")
    return worker


def _run_together(models: Sequence[tuple[str, str]], freeze: bool, rounds: int) -> list[Outcome]:
    """The models are built side by side, and then timed one by one."""

    def prepare(model: tuple[str, str]) -> tuple[Worker, Any]:
        worker = _worker()
        try:
            return worker, worker.call("prepare", *model, freeze)
        except (Died, Raised) as error:
            return worker, error

    with ThreadPoolExecutor() as pool:
        prepared = [*pool.map(prepare, models)]
    outcomes = []
    for model, (worker, found) in zip(models, prepared, strict=True):
        with worker:
            if isinstance(found, Exception):
                outcomes.append(Outcome(*model, None, f"it did not run: {str(found)[:200]}"))
                continue
            speed_up, (problem, unfused) = worker.call("speed_up", rounds), found
        problem = problem or ("it is slower than stock" if speed_up < 1 else None)
        outcomes.append(Outcome(*model, speed_up, problem, unfused))
    return outcomes


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = [
        "| | Models | Right, and faster | Geometric mean | Slowest | Fastest |",
        "| --- | --: | --: | --: | --- | --- |",
    ]
    for library in _LIBRARIES:
        own = [each for each in outcomes if each.library == library]
        if timed := sorted((each.speed_up, each.name) for each in own if each.speed_up):
            mean = statistics.geometric_mean(speed_up for speed_up, _ in timed)
            ends = " | ".join(f"{name} {speed_up:.2f}" for speed_up, name in (timed[0], timed[-1]))
            passed = sum(not each.problem for each in own)
            lines.append(f"| `{library}` | {len(own)} | {passed} | {mean:.2f} | {ends} |")
    lines.append("")
    lines += [f"- {each.name}: {each.problem}" for each in outcomes if each.problem]
    lines += [
        f"- {each.name}: {each.unfused} unfused attentions" for each in outcomes if each.unfused
    ]
    return "\n".join(lines)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--library", "libraries", multiple=True, type=click.Choice([*_LIBRARIES]))
@click.option("--live", is_flag=True, help="Leave the variables live.")
@click.option("--rounds", default=3, show_default=True)
def main(names: Sequence[str], libraries: Sequence[str], live: bool, rounds: int) -> None:
    """Runs all the models, or only NAMES. Fails if one is wrong, falls back, or is slower."""
    with _worker() as worker:
        models = [
            (each, name) for each in libraries or _LIBRARIES for name in worker.call("names", each)
        ]
    if unknown := {*names} - {name for _, name in models}:
        raise click.BadParameter(f"there is no model named {min(unknown)}")
    models, outcomes = [model for model in models if not names or model[1] in names], []
    for first in range(0, len(models), 2):
        for outcome in _run_together(models[first : first + 2], not live, rounds):
            outcomes.append(outcome)
            click.echo(" ".join(map(str, outcome[1:])), err=True)
    click.echo(summary(outcomes))
    sys.exit(any(outcome.problem for outcome in outcomes))


if __name__ == "__main__":
    main()
