"""The spec of a feature's lookup, and the op library's kernel for it."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...graph.families import GATHERS, SPARSE_SUMS
from ...graph.ir import Value
from ...graph.ops import ONLY_READ
from ...rewriting.builder import Builder
from ...targets import blocked
from ...targets.table import OVERHEAD_BOUND, PATTERN_OPS, RETIRED_OPS, kernel

LOOKUP = kernel(
    "_MklLookup",
    "[Embedding lookups](recommenders.md#lookups), and their concat or stack",
    OVERHEAD_BOUND,
)
READ_TABLES = kernel("_MklReadTables", "Gave a lookup its tables' buffers", RETIRED_OPS, ONLY_READ)
PATTERN_OPS.update(GATHERS, SPARSE_SUMS)

_COMBINERS = ("sum", "mean", "sqrtn")


@dataclasses.dataclass(frozen=True)
class Ids:
    """How to make ids of a tensor. kernels/ops/ids.h says what each field means."""

    input: Value
    columns: tuple[int, ...] = ()
    steps: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()
    boundaries: tuple[float, ...] = ()
    offsets: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """A feature. kernels/ops/lookup_op.cc and grouping.h say what each field means.

    Stored graphs hold these names. One that has its default is left out.
    """

    table: Value  # or a variable's handle
    width: int
    size: int = 0
    pitch: int | None = None
    first: int | None = None
    each: int | None = None
    ids: Ids | None = None
    distinct: bool = False
    max_norm: float | None = None
    weights: Value | None = None
    combiner: str = "sum"
    divides_by_zero: bool = False
    pooled: bool = False
    mask: Ids | None = None
    skips: bool = False
    bags: Value | None = None
    splits: bool = False
    trims: bool = False
    count: Value | None = None
    prunes_ids: bool = False
    prunes_weights: bool = False
    fills: bool = False
    default_id: int | None = None


def _text(record: Part | Ids, prefix: str, inputs: dict[Value, int]) -> Iterator[str]:
    """Pairs of a name and a number or word. Numbers the inputs as it meets them."""
    for field in dataclasses.fields(record):
        name, content = prefix + field.name, getattr(record, field.name)
        if isinstance(content, Ids):
            yield from _text(content, f"{name}/", inputs)
        elif content != field.default or field.name == "size":
            for item in content if isinstance(content, tuple) else [content]:
                if isinstance(item, Value):
                    item = inputs.setdefault(item, len(inputs))
                elif isinstance(item, float):
                    item = np.float32(item).view(np.int32)
                elif field.name == "combiner":
                    item = _COMBINERS.index(item)
                yield from (name, item if isinstance(item, str) else str(int(item)))


def lookup(b: Builder, parts: Sequence[Part], row_axes: int, inner: Sequence[int]) -> Value:
    handles = [*dict.fromkeys(part.table for part in parts if part.table.dtype == tf.resource)]
    numbers = {handle: i for i, handle in enumerate(handles)}
    text = [word for i, part in enumerate(parts) for word in _text(part, f"{i}/", numbers)]
    inputs = [*numbers]
    types = [value.dtype.base_dtype for value in inputs if value.dtype]
    attrs = {"Tin": types, "num_parts": len(parts), "parts": text, "row_axes": row_axes}
    attrs |= {"num_variables": len(handles)} if handles else {}
    result = b.op(LOOKUP, inputs, None, T=tf.float32, inner=inner, **attrs)
    b.reported.append(blocked.after_checking(b, result.node))
    return result


def hashes_ids(node_def: Any) -> bool:
    return node_def.op == LOOKUP and b"Hash" in node_def.attr["parts"].list.s
