"""Takes a call's arguments apart, many times faster than tf.function does."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from .modules import EagerTensor

LITERALS = (bool, int, float, str, type(None))
_Shape = tuple[int | None, ...]


class Unusual(Exception):
    """An argument is of a kind that only tf.function knows how to dispatch on."""


def take_apart(
    values: Iterable[Any], form: list[Any], shapes: list[_Shape], tensors: list[Any]
) -> None:
    """Appends to the three lists.

    `form` and `shapes` together have all that tf.function dispatches on. A sparse or ragged tensor
    has several tensors, and one shape.
    """
    for value in values:
        kind = type(value)
        if kind is EagerTensor:
            form.append(value._datatype_enum())
            shapes.append(value._shape_tuple())
            tensors.append(value)
        elif kind is list or kind is tuple or _is_plain_named_tuple(value):
            form.append((kind, len(value)))
            take_apart(value, form, shapes, tensors)
        elif kind is dict and all(type(name) is str for name in value):
            form.append((kind, *value))
            take_apart(value.values(), form, shapes, tensors)
        elif kind in LITERALS:
            form.append((kind, value))
        elif kind is tf.SparseTensor:
            _add_parts(kind, (value.values, value.indices, value.dense_shape), form, tensors)
            shapes.append(tuple(value.shape.as_list()))
        elif (
            kind is tf.RaggedTensor and value.ragged_rank == 1 and value.uniform_row_length is None
        ):
            _add_parts(kind, (value.values, value.row_splits), form, tensors)
            rows, inner = value.row_splits._shape_tuple()[0] - 1, value.values._shape_tuple()[1:]
            form.append(value.row_splits._datatype_enum())
            shapes.append((rows, None, *inner))
        elif kind is np.ndarray and value.dtype.kind in "fiub":
            form.append(kind)
            take_apart([tf.convert_to_tensor(value)], form, shapes, tensors)
        else:
            raise Unusual


def _is_plain_named_tuple(value: Any) -> bool:
    is_named = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named and not hasattr(value, "__tf_tracing_type__")


def _add_parts(kind: type, parts: tuple[Any, ...], form: list[Any], tensors: list[Any]) -> None:
    for part in parts:
        if type(part) is not EagerTensor:
            raise Unusual
    form.append((kind, parts[0]._datatype_enum()))
    tensors += parts
