"""How close a model of reduced precision must stay to its original."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.row_errors import RowErrors
from ..graph.families import PRODUCTS
from ..models.model_files import Model
from ..ops import LIBRARY_OPS
from ..ops.precision.lowering import NATIVE_PRODUCTS
from .difference import Difference, difference, is_float

_PRODUCTS = (*PRODUCTS, *NATIVE_PRODUCTS)
_DEFAULT_ERRORS = {"int4": 0.3, "int8": 0.1, "bfloat16": 0.03}


def _types(model: Model) -> set[str]:
    found = set()
    for node in model.nodes():
        attrs = dict(node.attr)
        if node.op in LIBRARY_OPS:
            found |= {
                attrs[key].s.decode() for key in ("input_type", "output_type") if key in attrs
            }
            if "formats" in attrs:  # only the last of them can round
                found |= {name.decode() for name in attrs["formats"].list.s[-1:]}
        elif node.op in _PRODUCTS and "T" in attrs and attrs["T"].type == tf.bfloat16:
            found.add("bfloat16")
    return found


def precision_of(*models: Model) -> str | None:
    """The lowest that their layers compute in, if that is not float32."""
    found = {name for model in models for name in _types(model)}
    return next((name for name in _DEFAULT_ERRORS if name in found), None)


@dataclasses.dataclass(frozen=True)
class Gate:
    max_error: float
    min_cosine: float | None = None
    min_top1: float | None = None

    @classmethod
    def of(
        cls, precision: str | None, max_error: float | None, **others: float | None
    ) -> Gate | None:
        """Returns the gate for a precision, or None if outputs are judged element by element."""
        if max_error is None and precision:
            max_error = _DEFAULT_ERRORS[precision]
        if max_error is None and all(limit is None for limit in others.values()):
            return None
        return cls(np.inf if max_error is None else max_error, **others)

    def judge(self, expected: Any, actual: Any) -> Difference:
        expected, actual = np.asarray(expected), np.asarray(actual)
        found = difference(expected, actual, rtol=0, atol=np.inf)
        if is_float(expected):
            found = found if found.problem else dataclasses.replace(found, **_of(expected, actual))
            error, name = found.relative_l2, "relative L2 error"
        elif (expected.shape, expected.dtype.kind) == (actual.shape, actual.dtype.kind):
            error, name = (
                float(np.mean(expected != actual)) if actual.size else 0,
                "share that differs",
            )
            found = Difference(top1_agreement=1 - error)
        else:
            return found
        problems = [found.problem] if found.problem else []
        if error is not None and error > self.max_error:
            problems.append(f"{name} {error:.3g}, more than {self.max_error:.3g}")
        elif found.relative_l2 is not None:
            # One large row can make the error of the whole batch look small.
            median = np.median(RowErrors().add(expected, actual).relative())
            if median > self.max_error:
                problems.append(
                    f"{name} {median:.3g} in the median row, more than {self.max_error:.3g}"
                )
        for what, value, least in [
            ("cosine", found.cosine, self.min_cosine),
            ("top-1 agreement", found.top1_agreement, self.min_top1),
        ]:
            if value is not None and least is not None and value < least:
                problems.append(f"{what} {value:.5g}, less than {least:.5g}")
        return dataclasses.replace(found, problem="; ".join(problems) or None)


def _of(expected: np.ndarray, actual: np.ndarray) -> dict[str, Any]:
    a, b = (np.where(np.isfinite(expected), x, 0) for x in (expected, actual))
    a, b = (x.astype(np.promote_types(x.dtype, np.float64)) for x in (a, b))
    norms = float(np.linalg.norm(a)), float(np.linalg.norm(b))
    has_classes = a.size and a.ndim and a.shape[-1] > 1
    return {
        "relative_l2": float(np.linalg.norm(a - b)) / (norms[0] or 1),
        "cosine": float(np.vdot(a, b).real / np.prod(norms))
        if all(norms)
        else float(not any(norms)),
        "top1_agreement": float(np.mean(a.argmax(-1) == b.argmax(-1))) if has_classes else None,
    }
