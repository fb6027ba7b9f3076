"""Times workloads on TensorFlow, this package and other runtimes. See docs/performance.md."""

import contextlib
import functools
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
from contenders import CONTENDERS, Contender
from suites import SUITES, WORKLOADS, Suite

from tf_mkl_passes.base.worker import Died, Raised, Worker
from tf_mkl_passes.verify import timing
from tf_mkl_passes.verify.closeness import Gate
from tf_mkl_passes.verify.difference import difference

TIMEOUT = 600
BASELINE = ", baseline"  # ends the name of a contender that runs another checkout
Row = dict[str, float]


class Race:
    """The contenders of one suite. One that fails drops out of that workload, with a note."""

    def __init__(self, suite: Suite, baseline: Path | None, rounds: int) -> None:
        self._suite, self._baseline, self._rounds = suite, baseline, rounds
        self._workers: dict[str, Worker] = {}
        self._running: list[str] = []
        self.notes: list[str] = []

    def close(self) -> None:
        for worker in self._workers.values():
            worker.__exit__()

    def _worker(self, name: str) -> Worker:
        if name not in self._workers:
            environment = {"TF_ENABLE_ONEDNN_OPTS": "0", "PYTHONSAFEPATH": "1", "NNCF_CI": "1"}
            environment |= CONTENDERS[_way(name)].environment if _way(name) in CONTENDERS else {}
            if name.endswith(BASELINE):
                environment["PYTHONPATH"] = os.pathsep.join([str(self._baseline), *sys.path])
            self._workers[name] = Worker(environment, TIMEOUT)
        return self._workers[name]

    def _attempt(self, label: str, name: str, action: Callable[[Worker], Any]) -> Any:
        try:
            return action(self._worker(name))
        except (Died, Raised) as error:
            self.notes.append(f"{label}: {name} dropped out: {str(error)[:160]}")
            self._running = [each for each in self._running if name not in (each, _export(each))]
            if isinstance(error, Died):
                self._workers.pop(name).__exit__()

    def _ask_all(self, label: str, action: Callable[[str, Worker], Any]) -> dict[str, Any]:
        def ask(name: str) -> Any:
            return self._attempt(label, name, functools.partial(action, name))

        with ThreadPoolExecutor(2) as pool:
            answers = dict(zip(names := self._running, pool.map(ask, names), strict=True))
        return {name: answers[name] for name in self._running}

    def run(self, workload: str, folder: Path) -> Iterator[tuple[str, Row]]:
        self._running = [*self._suite.contenders]

        def export(kind: str, worker: Worker) -> Any:
            worker.create("exports:Exports", workload, folder)
            worker.call(kind)
            return worker.call("inputs")

        kinds = {*filter(None, map(_export, self._running))} or {"inputs"}
        with ThreadPoolExecutor(2) as pool:
            found = pool.map(
                lambda k: self._attempt(workload, k, functools.partial(export, k)), kinds
            )
        inputs = next(filter(None, found), None)
        inputs = inputs or self._attempt(workload, "inputs", functools.partial(export, "inputs"))
        for kind in self._workers.keys() & {*kinds, "inputs"}:  # converters keep much memory
            self._workers.pop(kind).__exit__()
        if not inputs:
            return
        examples, unseen = inputs
        self._ask_all(workload, lambda name, w: w.create(Contender, _way(name), workload, folder))
        errors = self._errors(workload, unseen)
        for example in examples[: self._suite.most_examples]:
            label = f"{workload} {'x'.join(map(str, example[0].shape))}"
            yield label, self._time(label, example) | errors

    def _errors(self, workload: str, unseen: Sequence[Any]) -> Row:
        """The relative error of each lower precision, on inputs that calibration has not seen."""
        if not any(map(_is_inexact, self._running)):
            return {}
        outputs = self._ask_all(
            workload, lambda _, w: np.concatenate([w.call("output", each) for each in unseen])
        )
        expected = outputs[self._suite.contenders[0]]
        return {
            f"{name} error": Gate(math.inf).judge(expected, actual).relative_l2
            for name, actual in outputs.items()
            if _is_inexact(name)
        }

    def _time(self, label: str, example: list[Any]) -> Row:
        outputs = self._ask_all(label, lambda _, worker: worker.call("output", example))
        if (first := self._suite.contenders[0]) not in outputs:
            return {}
        for name in [
            n for n in outputs if CONTENDERS[_way(n)].is_comparable and not _is_inexact(n)
        ]:
            if problem := difference(outputs[first], outputs[name]).problem:
                self.notes.append(f"{label}: {name} is timed, but differs: {problem}")
        bursts = {name: functools.partial(self._workers[name].call, "burst") for name in outputs}
        times = timing.take_turns(bursts, range(self._rounds))
        row = {f"{first} ms": 1000 * statistics.median(times[first])}
        for column, (name, others) in self._suite.columns.items():
            sums = [each.split("+") for each in others.split("|")]
            rivals = [np.sum([times[n] for n in s], 0) for s in sums if times.keys() >= {*s}]
            if name in times and rivals:
                row[column] = min(timing.speed_up(rival, times[name]) for rival in rivals)
        return row


def _way(name: str) -> str:
    return name.removesuffix(BASELINE)


def _export(name: str) -> str | None:
    return CONTENDERS[_way(name)].export


def _is_inexact(name: str) -> bool:
    return "int8" in name or "bfloat16" in name


def table(rows: Mapping[str, Row], suite: Suite) -> str:
    """Markdown, with the geometric mean of each ratio that every row has."""
    found = dict.fromkeys(column for row in rows.values() for column in row)
    ratios = [column for column in suite.columns if column in found]
    columns = [*dict.fromkeys([*[*found][:1], *ratios, *found])]
    whole = [column for column in ratios if all(column in row for row in rows.values())]
    means = {c: statistics.geometric_mean(row[c] for row in rows.values()) for c in whole}
    lines = [["", *columns], ["---"] + ["--:"] * len(columns)]
    for label, row in {**rows, "Geometric mean": means}.items():
        cells = (f"{row[c]:.{3 if 'error' in c else 2}f}" if c in row else "" for c in columns)
        lines.append([label, *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chosen(suite: Suite, contenders: Sequence[str], has_baseline: bool) -> Suite:
    """The suite with other contenders if any are given, and each of ours against the baseline."""
    first, *others = contenders or suite.contenders
    columns = {name: (name, first) for name in others if name not in suite.contenders}
    ours = [name for name in (first, *others) if has_baseline and CONTENDERS[name].is_ours]
    columns |= {f"{name} / baseline": (name, name + BASELINE) for name in ours}
    names = [first, *others, *(name + BASELINE for name in ours)]
    return suite._replace(contenders=names, columns={**suite.columns, **columns})


@click.command()
@click.option("--suite", "suites", multiple=True, type=click.Choice([*SUITES]))
@click.option("--workload", "workloads", multiple=True, type=click.Choice([*WORKLOADS]))
@click.option("--contender", "contenders", multiple=True, type=click.Choice([*CONTENDERS]))
@click.option("--baseline", type=Path, help="Another checkout, built in place, to time as well.")
@click.option("--rounds", default=7, show_default=True)
def main(
    suites: Sequence[str],
    workloads: Sequence[str],
    contenders: Sequence[str],
    baseline: Path | None,
    rounds: int,
) -> None:
    """Prints a table for each suite. An option that is repeated gives a list."""
    for title in suites or SUITES:
        suite, rows = chosen(SUITES[title], contenders, baseline is not None), {}
        with contextlib.closing(Race(suite, baseline and baseline.resolve(), rounds)) as race:
            for workload in workloads or suite.workloads.split():
                with tempfile.TemporaryDirectory() as folder:
                    for label, row in race.run(workload, Path(folder)):
                        rows[label] = row
                        click.echo(f"{label}: {row}", err=True)
        notes = "".join(f"- {note}\n" for note in race.notes)
        click.echo(f"## {title}\n\n{table(rows, suite)}\n{notes}")


if __name__ == "__main__":
    main()
