"""What "the same result" means."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

_DEFAULT_RTOL = 1e-4
_HALF_RTOL = 2e-2


@dataclasses.dataclass(frozen=True)
class Difference:
    largest_error: float = 0.0
    largest_magnitude: float = 0.0  # of the reference's finite values
    problem: str | None = None  # None if the two count as the same

    @property
    def relative_error(self) -> float:
        return self.largest_error / (self.largest_magnitude or 1.0)


def difference(
    expected: Any, actual: Any, rtol: float | None = None, atol: float = 0.0
) -> Difference:
    """Floats may differ by atol + rtol * the largest reference magnitude; nothing else may."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return Difference(problem=f"shape {list(actual.shape)}, not {list(expected.shape)}")
    if expected.dtype != actual.dtype and expected.dtype.kind not in "SO":
        return Difference(problem=f"type {actual.dtype}, not {expected.dtype}")
    if expected.dtype.kind not in "fc" and expected.dtype.name != "bfloat16":
        unequal = np.count_nonzero(expected != actual)
        return Difference(
            problem=f"{unequal} of {expected.size} values differ" if unequal else None
        )
    if rtol is None:
        rtol = _HALF_RTOL if expected.dtype.itemsize <= 2 else _DEFAULT_RTOL

    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(wide), actual.astype(wide)
    finite = np.isfinite(expected) & np.isfinite(actual)
    error = float(np.abs(expected[finite] - actual[finite]).max(initial=0))
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    allowed, problem = atol + rtol * magnitude, None
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        problem = "NaN or Inf in different places"
    elif error > allowed:
        problem = f"largest error {error:.3g}, more than {allowed:.3g}"
    return Difference(error, magnitude, problem)
