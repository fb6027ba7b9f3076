"""What "the same result" means."""

import dataclasses
from typing import Any

import numpy as np

_DEFAULT_RTOL = 1e-4
_HALF_RTOL = 2e-2
_TOO_FAR = "largest error"


@dataclasses.dataclass(frozen=True)
class Difference:
    largest_error: float = 0.0
    largest_magnitude: float = 0.0  # of the reference's finite values
    problem: str | None = None  # None if the two count as the same
    excuse: str | None = None  # why an error above the tolerance is no problem
    sensitivity: float | None = None  # how far rounding moves the reference, if that was measured
    # Only for a model of reduced precision.
    relative_l2: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None  # the share of rows whose largest value stays in place

    @property
    def is_too_far(self) -> bool:
        """Whether shapes, types and non-finite values agree, and only the error is too large."""
        return (self.problem or "").startswith(_TOO_FAR)

    @property
    def relative_error(self) -> float:
        return self.largest_error / (self.largest_magnitude or 1.0)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def default_rtol(expected: Any) -> float:
    return _HALF_RTOL if np.asarray(expected).dtype.itemsize <= 2 else _DEFAULT_RTOL


def proves_nothing(expected: Any) -> str | None:
    """Why matching this reference would say nothing about the arithmetic."""
    expected = np.asarray(expected)
    if not expected.size:
        return f"empty, with shape {list(expected.shape)}"
    return "all NaN or Inf" if is_float(expected) and not np.isfinite(expected).any() else None


def difference(
    expected: Any, actual: Any, rtol: float | None = None, atol: float = 0.0
) -> Difference:
    """Floats may differ by atol + rtol * the largest reference magnitude; nothing else may."""
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        return Difference(problem=f"shape {list(actual.shape)}, not {list(expected.shape)}")
    if expected.dtype != actual.dtype and expected.dtype.kind not in "SO":
        return Difference(problem=f"type {actual.dtype}, not {expected.dtype}")
    if not is_float(expected):
        unequal = np.count_nonzero(expected != actual)
        return Difference(
            problem=f"{unequal} of {expected.size} values differ" if unequal else None
        )
    if rtol is None:
        rtol = default_rtol(expected)

    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(wide), actual.astype(wide)
    finite = np.isfinite(expected) & np.isfinite(actual)
    error = float(np.abs(expected[finite] - actual[finite]).max(initial=0))
    magnitude = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    allowed, problem = atol + rtol * magnitude, None
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        problem = "NaN or Inf in different places"
    elif error > allowed:
        problem = f"{_TOO_FAR} {error:.3g}, more than {allowed:.3g}"
    return Difference(error, magnitude, problem)
