"""Runs trial rewrites on samples, to find int8 ranges and the layers that must stay float32."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from rich.console import Console
from rich.progress import track

from ..base.calibration_state import CalibrationState, Key, Place, StatisticsByMagnitude
from ..base.errors import CalibrationError, first_line
from ..base.row_errors import RowErrors
from ..kernels.narrow import take_times
from ..targets.target import Target
from .samples import Spool

Outputs = Sequence[Any]
# Rewrites the program for a target, and gives a function from a sample to the flat outputs.
Start = Callable[[Target], contextlib.AbstractContextManager[Callable[[Any], Outputs]]]
T = TypeVar("T")

_FOR_LAYER_ERRORS, _FOR_RANKING, _TIMED_RUNS = 8, 2, 5
_one_at_a_time = threading.RLock()  # the op library has one table of times


def check_request(target: Target, samples: object) -> None:
    config = target.config
    if samples is None:
        if config.max_error is not None:
            raise CalibrationError("max_error needs calibration samples to measure the error on")
    elif config.precision == "float32":
        raise CalibrationError("calibration is for the precisions int8, int4 and bfloat16")
    elif not target.has_library:
        raise CalibrationError("calibration needs the blocked target")


def calibrated(target: Target, samples: Spool, start: Start) -> Target:
    """The target, with what the samples have shown."""
    if not target.narrows:
        return target
    with _one_at_a_time:
        return dataclasses.replace(target, calibration=_Calibration(target, samples, start).state())


def _progress(items: Iterable[T], what: str, total: int) -> Iterable[T]:
    return track(items, f"Calibrating: {what}", total, console=Console(stderr=True))


class _Error:
    """The largest relative L2 error of any output's row. For integers, the share that differ."""

    def __init__(self) -> None:
        self._floats: dict[int, RowErrors] = defaultdict(RowErrors)
        self._counts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, expected: Outputs, actual: Outputs) -> _Error:
        for i, pair in enumerate(zip(expected, actual, strict=True)):
            a, b = map(np.asarray, pair)
            if a.shape != b.shape:
                self._counts[i] += math.inf, 1
            elif a.dtype.kind == "f" or a.dtype.name == "bfloat16":
                self._floats[i].add(a, b)
            else:
                self._counts[i] += np.count_nonzero(a != b), a.size
        return self

    def __float__(self) -> float:
        shares = (wrong / (whole or 1) for wrong, whole in self._counts.values())
        return float(max([0, *shares, *(rows.relative().max() for rows in self._floats.values())]))


class _Calibration:
    def __init__(self, target: Target, samples: Spool, start: Start) -> None:
        self._target, self._samples, self._start = target, samples, start
        self._known = CalibrationState()
        self._expected = Spool()
        self._lock = threading.Lock()  # TensorFlow calls back from many threads

    def state(self) -> CalibrationState:
        if self._target.config.precision == "int8":
            self._known = self._ranges()
        errors = self._layer_errors()
        wide = self._reference(frozenset(errors))
        kept: frozenset[Key] = frozenset()
        error, narrow = self._measure(kept)
        if (budget := self._target.config.max_error) is not None and error > budget:
            kept, error = self._fewest(self._by_effect(errors), budget)
        savings = {key: wide[key] - narrow[key] for key in wide.keys() & narrow.keys()}
        return dataclasses.replace(
            self._known, kept=kept, errors=errors, savings=savings, error=float(error)
        )

    @contextlib.contextmanager
    def _trial(self, **changes: Any) -> Iterator[Callable[[int], Outputs]]:
        state = dataclasses.replace(self._known, **changes)
        with self._start(dataclasses.replace(self._target, calibration=state)) as call:

            def run(index: int) -> Outputs:
                try:
                    return call(self._samples[index])
                except (tf.errors.OpError, ValueError, TypeError) as error:
                    raise CalibrationError(
                        f"the model fails on calibration sample {index + 1}: {first_line(error)}"
                    ) from None

            yield run

    def _some(self, most: int) -> range:
        return range(0, len(self._samples), -(-len(self._samples) // most))

    def _each(self, what: str) -> Iterable[int]:
        return _progress(range(len(self._samples)), what, len(self._samples))

    def _ranges(self) -> CalibrationState:
        statistics: dict[Place, StatisticsByMagnitude] = defaultdict(StatisticsByMagnitude)
        non_finite: list[Place] = []

        def watch(places: list[Place], array: np.ndarray) -> None:
            if not array.size or not array.ndim:
                return
            with np.errstate(all="ignore"):
                parts = StatisticsByMagnitude.split(array)
            fitting = [p for p in places if p[1] == "out" or p[0].channels == array.shape[-1]]
            with self._lock:
                for octave, images, seen in parts:
                    non_finite.extend(() if np.isfinite(seen.squares).all() else places)
                    for place in fitting:
                        statistics[place].add(index + 1, octave, images, seen)

        with self._trial(watch=watch, scratch=tf.Graph()) as run:
            for index in self._each("ranges"):
                run(index)
                if non_finite:
                    raise CalibrationError(
                        f"calibration sample {index + 1} gives a NaN or an infinity at "
                        f"{non_finite[0][0].node}"
                    )
        # An ordinary sample may stand out at a few places, as one token does among the others.
        counts = Counter(sample for each in statistics.values() for sample in each.outliers())
        outliers = sorted(
            sample for sample, count in counts.items() if 4 * count >= len(statistics)
        )
        return CalibrationState(
            {place: each.typical() for place, each in statistics.items()}, outliers=(*outliers,)
        )

    def _layer_errors(self) -> dict[Key, float]:
        errors: dict[Key, _Error] = defaultdict(_Error)

        def compare(key: Key, wide: np.ndarray, narrow: np.ndarray) -> np.ndarray:
            with self._lock:
                errors[key].add([wide], [narrow])
            return wide

        some = self._some(_FOR_LAYER_ERRORS)
        with self._trial(compare=compare, scratch=tf.Graph()) as run:
            for index in _progress(some, "each layer's error", len(some)):
                run(index)
        return {key: float(error) for key, error in errors.items()}

    @contextlib.contextmanager
    def _timed(self, times: dict[Key, float], **changes: Any) -> Iterator[Callable[[int], Outputs]]:
        """Fills in each layer's shortest time for the first sample."""
        names: dict[Key, str] = {}
        with self._trial(
            clock=lambda key: names.setdefault(key, str(len(names))), **changes
        ) as run:
            yield run
            for _ in range(_TIMED_RUNS):
                take_times()
                run(0)
                taken = take_times()
                for key in [key for key, name in names.items() if name in taken]:
                    times[key] = min(times.get(key, math.inf), taken[names[key]])

    def _reference(self, layers: frozenset[Key]) -> dict[Key, float]:
        times: dict[Key, float] = {}
        with self._timed(times, kept=layers) as run:
            for index in self._each("float32"):
                self._expected.append(run(index))
        return times

    def _measure(self, kept: frozenset[Key]) -> tuple[float, dict[Key, float]]:
        times: dict[Key, float] = {}
        error, what = _Error(), self._target.config.precision
        with self._timed(times, kept=kept) as run:
            for index in self._each(what + f", but for {len(kept)} layers" * bool(kept)):
                error.add(self._expected[index], run(index))
        return float(error), times

    def _by_effect(self, layers: Iterable[Key]) -> list[Key]:
        """Sorts the layers by how far each moves the outputs when it alone is narrow, worst
        first."""
        effects: dict[Key, float] = dict.fromkeys(layers, 0)
        chosen = None
        with self._trial(
            compare=lambda key, wide, narrow: narrow if key == chosen else wide, scratch=tf.Graph()
        ) as run:
            for chosen in _progress([*effects], "each layer's effect", len(effects)):
                error = _Error()
                for index in self._some(_FOR_RANKING):
                    error.add(self._expected[index], run(index))
                effects[chosen] = float(error)
        return sorted(effects, key=lambda key: -effects[key])

    def _fewest(self, ranked: list[Key], budget: float) -> tuple[frozenset[Key], float]:
        """Bisects for the fewest layers that must stay float32 to meet the error budget.

        The result has been measured, or is the float32 model itself.
        """
        failing, holding, least = 0, len(ranked), 0.0
        while holding - failing > 1:
            middle = (failing + holding) // 2
            error, _ = self._measure(frozenset(ranked[:middle]))
            if error <= budget:
                holding, least = middle, error
            else:
                failing = middle
        return frozenset(ranked[:holding]), least
