"""Follows ids back through the slicing, casting, hashing and bucketing that made them."""

import dataclasses

import tensorflow as tf

from ...graph import folding, ops
from ...graph.families import ADDS
from ...graph.ir import Value
from ...rewriting.patterns import X, op, tensor
from ..forms import bound, columns_of, equal_to, number
from .lowering import Ids

_INTEGERS = (tf.int32, tf.int64)
_NUMBERS = (*_INTEGERS, tf.float32)
_N = tensor("n", lambda value: value.rank == 0 and (number(value) or 0) > 0)
# Keras counts a negative id from the end of the table.
_WRAP = op(("SelectV2", "Select"), op("Less", X, equal_to(0)), X + _N, X)
_NON_ZERO = op("NotEqual", X, tensor("", lambda value: value.rank == 0 and number(value) == 0))


def source_of(value: Value) -> Ids:
    """Traces integer ids, or a mask, back to the tensor that they are computed from."""
    ids = Ids(value)
    while earlier := _before(ids):
        ids = earlier
    return ids


def _step(ids: Ids, x: Value, name: str, n: int = 1) -> Ids:
    return dataclasses.replace(ids, input=x, steps=(name, *ids.steps), numbers=(n, *ids.numbers))


def _before(ids: Ids) -> Ids | None:
    value = ids.input
    node = value.node
    if not ids.columns and (taken := columns_of(value)):
        return dataclasses.replace(ids, input=taken[0], columns=taken[1:])
    if (cast := value.producer("Cast")) and ids.steps[:1] == ("Bucketize",):
        is_widened = value.dtype == tf.float32 and cast.inputs[0].dtype in _INTEGERS
        if is_widened and not cast.attr("Truncate"):  # which that step does itself
            return dataclasses.replace(ids, input=cast.inputs[0])
    if node.fed or node.controls or value.dtype not in (*_INTEGERS, tf.bool) or not node.inputs:
        return None
    x = node.inputs[0]
    if (found := bound(_NON_ZERO, value)) and found["x"].dtype in _NUMBERS:
        return _step(ids, found["x"], "NonZero")
    if value.dtype == tf.bool:
        return None
    if node.op == "Cast" and x.dtype in _NUMBERS and not node.attr("Truncate"):
        return _step(ids, x, "Cast", 8 * value.dtype.size)
    if node.op == "StringToHashBucketFast":
        digits = x.producer("AsString")
        plain = digits and all(
            digits.attr(k) == ops.decode(v) for k, v in ops.defaults("AsString").items()
        )
        if digits and plain and digits.inputs[0].dtype in _INTEGERS:
            x = digits.inputs[0]
        return _step(ids, x, "Hash", node.attr("num_buckets"))
    if node.op == "Bucketize" and x.dtype in _NUMBERS and "Bucketize" not in ids.steps:
        edges = tuple(node.attr("boundaries"))
        if [*edges] == sorted(edges):
            return dataclasses.replace(_step(ids, x, "Bucketize"), boundaries=edges)
    for name, pattern in (("Wrap", _WRAP), ("Mod", op("FloorMod", X, _N))):
        if found := bound(pattern, value):
            return _step(ids, found["x"], name, number(found["n"]))
    return _without_offsets(ids) if node.op in ADDS and not ids.offsets else None


def _without_offsets(ids: Ids) -> Ids | None:
    """Fields that share one table each add where their rows start."""
    value = ids.input
    for x, other in (value.node.inputs, value.node.inputs[::-1]):
        array = folding.derive(other)
        if array is None or x.rank is None or array.ndim > x.rank:
            continue
        if array.size == 1 or array.shape[-1:] == (x.channels or -1,) == (array.size,):
            wrapped = _step(ids, x, "Cast", 32) if value.dtype == tf.int32 else ids
            offsets = tuple(array.ravel().tolist())
            if ids.columns and array.size > 1:
                offsets = offsets[ids.columns[0] :][: ids.columns[1] or 1]
            return dataclasses.replace(_step(wrapped, x, "Offset"), offsets=offsets)
    return None
