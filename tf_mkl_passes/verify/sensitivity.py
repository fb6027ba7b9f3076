"""Judges a near miss by how far rounding alone moves the original model's own outputs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .difference import Difference, default_rtol, difference
from .inputs import Feeds

Outputs = dict[str, Any]

_NEAR = 10  # an error of more tolerances than this always fails
_MARGIN = 4  # one draw of rounding noise can be this many times another
_DRAWS = 3


def is_near_miss(found: Difference, expected: Any) -> bool:
    """Whether the size of the error is the only fault, and it is close to the default tolerance."""
    return found.is_too_far and found.relative_error <= _NEAR * default_rtol(expected)


def nudged_runs(run: Callable[[Feeds], Outputs], feeds: Feeds) -> Iterator[Outputs]:
    """Runs on inputs that have moved by one unit in the last place."""
    random = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        towards = random.choice(np.array([-np.inf, np.inf], array.dtype), array.shape)
        # Whole numbers are exact, and may be ids or masks.
        return np.where(array == np.round(array), array, np.nextafter(array, towards))

    for _ in range(_DRAWS if any(array.dtype.kind == "f" for array in feeds.values()) else 0):
        yield run({name: nudged(array) for name, array in feeds.items()})


def judge(
    misses: dict[str, Difference], expected: Outputs, variants: Iterable[Outputs]
) -> dict[str, Difference]:
    """`variants` are the original's outputs under other rounding. Only those needed are drawn."""
    moved = dict.fromkeys(misses, 0.0)

    def is_rounding(name: str) -> bool:
        return misses[name].largest_error <= _MARGIN * moved[name]

    for variant in variants:
        for name in misses:
            moved[name] = max(moved[name], difference(expected[name], variant[name]).largest_error)
        if all(map(is_rounding, misses)):
            break

    def verdict(name: str, found: Difference) -> Difference:
        text = f"rounding alone moves the original by {moved[name]:.3g}"
        if is_rounding(name):
            return dataclasses.replace(
                found, problem=None, excuse=f"{found.problem}, but {text}", sensitivity=moved[name]
            )
        problem = f"{found.problem} ({text})"
        return dataclasses.replace(found, problem=problem, sensitivity=moved[name])

    return {name: verdict(name, found) for name, found in misses.items()}
