"""Paired timing. Contenders take turns in short bursts, so that noise hits them alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

BURST_SECONDS = 0.25
# Lets the last contender's threads stop spinning.
_PAUSE_SECONDS = 0.03


def burst(call: Callable[[], object], seconds: float = BURST_SECONDS) -> float:
    """The median time of a call. The first refills the caches, and counts only if alone."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def take_turns(
    bursts: Mapping[str, Callable[[], float]], rounds: Iterable[int]
) -> dict[str, list[float]]:
    """Returns each contender's time in each round. The order rotates from round to round."""
    names = list(bursts)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in rounds:
        for name in names[index % len(names) :] + names[: index % len(names)]:
            time.sleep(_PAUSE_SECONDS)
            times[name].append(bursts[name]())
    return times


@dataclasses.dataclass(frozen=True)
class CallTimes:
    """The median seconds of a call, and the median of the rounds' ratios."""

    stock: float
    rewritten: float
    speed_up: float

    @classmethod
    def of(
        cls, stock: Callable[[], float], rewritten: Callable[[], float], rounds: Iterable[int]
    ) -> "CallTimes":
        """Each of the two functions runs one burst."""
        before, after = take_turns({"stock": stock, "rewritten": rewritten}, rounds).values()
        return cls(statistics.median(before), statistics.median(after), speed_up(before, after))


def speed_up(baseline: Sequence[float], contender: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(baseline, contender, strict=True))
