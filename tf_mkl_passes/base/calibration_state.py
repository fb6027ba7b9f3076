"""What calibration has learnt about a module, and what it wants to watch next."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Key(NamedTuple):
    """Names a kernel in each rewrite of a module, and in each trace of a function."""

    function: str
    node: str
    channels: int  # of its input


@dataclasses.dataclass
class ChannelStatistics:
    """The range, sum and sum of squares of each channel of a tensor, over all the samples."""

    low: np.ndarray
    high: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    count: int

    @classmethod
    def of(cls, array: np.ndarray) -> ChannelStatistics:
        rows = array.reshape(-1, array.shape[-1])
        squares = np.einsum("rc,rc->c", rows, rows, dtype=np.float64)
        return cls(rows.min(0), rows.max(0), rows.sum(0, np.float64), squares, len(rows))

    def __add__(self, other: ChannelStatistics) -> ChannelStatistics:
        return ChannelStatistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
        )

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def typical_mean(self) -> np.ndarray:
        """The mean, or zero for a channel whose values lie at its two extremes, far from the mean.

        That happens beside a fill value such as 1e20, and the variance is then as large as the
        range allows.
        """
        largest_variance = (self.high - self.mean) * (self.mean - self.low)
        return np.where(self.deviation**2 > 0.9 * largest_variance, 0, self.mean)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.squares / self.count - self.mean**2, 0))


class StatisticsByMagnitude:
    """A tensor's statistics, kept apart by each image's largest magnitude, so that outliers can be
    left out afterwards without a second pass over the samples."""

    # An image is an outlier if it is more than this many powers of two above the median image.
    _OCTAVES = 2
    _ZEROS = -1000  # the octave of an image that has nothing else

    def __init__(self) -> None:
        self._statistics: dict[int, ChannelStatistics] = {}
        self._images: Counter[int] = Counter()
        self._samples: dict[int, set[int]] = defaultdict(set)

    @classmethod
    def split(cls, array: np.ndarray) -> list[tuple[int, int, ChannelStatistics]]:
        """Groups a batch's images by magnitude. Returns each octave, its count and its
        statistics."""
        images = array.reshape(len(array) if array.ndim > 1 else 1, -1, array.shape[-1])
        largest = np.abs(images).max((1, 2))
        octaves = np.where(largest == 0, cls._ZEROS, np.frexp(largest)[1])
        counts = zip(*np.unique(octaves, return_counts=True), strict=True)
        return [
            (int(n), int(count), ChannelStatistics.of(images[octaves == n])) for n, count in counts
        ]

    def add(self, sample: int, octave: int, images: int, statistics: ChannelStatistics) -> None:
        known = self._statistics.get(octave)
        self._statistics[octave] = known + statistics if known else statistics
        self._images[octave] += images
        self._samples[octave].add(sample)

    def _limit(self) -> int:
        octaves = sorted(self._images.keys() - {self._ZEROS}) or [self._ZEROS]
        totals = np.cumsum([self._images[octave] for octave in octaves])
        return octaves[int(np.searchsorted(totals, totals[-1] / 2))] + self._OCTAVES

    def typical(self) -> ChannelStatistics:
        limit = self._limit()
        return functools.reduce(
            operator.add, (m for n, m in self._statistics.items() if n <= limit)
        )

    def outliers(self) -> set[int]:
        """The samples that have an image which `typical` leaves out."""
        limit = self._limit()
        return {sample for n, samples in self._samples.items() if n > limit for sample in samples}


Place = tuple[Key, str]  # a kernel, and "in" or "out"


@dataclasses.dataclass(frozen=True)
class CalibrationState:
    """What calibration has found so far.

    In a trial with `watch` or `compare`, each layer stays float32 and the graph calls back.
    """

    statistics: Mapping[Place, ChannelStatistics] = dataclasses.field(default_factory=dict)
    kept: frozenset[Key] = frozenset()  # in float32, for the sake of max_error
    errors: Mapping[Key, float] = dataclasses.field(default_factory=dict)
    savings: Mapping[Key, float] = dataclasses.field(default_factory=dict)
    error: float | None = None  # of the outputs
    outliers: tuple[int, ...] = ()  # the samples, from 1, that were left out of the statistics
    # Gets each tensor that may be quantized, and the places at which it stands.
    watch: Callable[[list[Place], np.ndarray], None] | None = None
    # Gets a layer's result in float32 and narrow, and returns the one to go on with.
    compare: Callable[[Key, np.ndarray, np.ndarray], np.ndarray] | None = None
    # Gives the name under which a layer's time is counted.
    clock: Callable[[Key], str] | None = None
    scratch: Any = None  # a TensorFlow graph, which keeps the callbacks alive

    @property
    def is_trial(self) -> bool:
        return bool(self.watch or self.compare or self.clock)
