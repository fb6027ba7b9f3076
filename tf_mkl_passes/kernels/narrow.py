"""What the passes ask the op library about narrow kernels: rounded weights, and times."""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .plans import ask

# A kernel whose node has this attribute adds the time of each run to that name.
CLOCK = "_mkl_clock"
_packed: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


class Rounded(NamedTuple):
    values: np.ndarray
    scales: np.ndarray  # of each column
    corrections: np.ndarray  # to each column's bias


def round_weights(
    matrix: np.ndarray,
    scale: np.ndarray | None,
    channels: int,
    input_scales: np.ndarray | None,
    means: np.ndarray | None,
) -> Rounded:
    """Quantizes `matrix * scale` as a kernel here would. Row k meets channel k % channels."""

    def floats(array: np.ndarray | None) -> ctypes.c_void_p | None:
        if array is None:
            return None
        return np.ascontiguousarray(array, np.float32).ctypes.data_as(ctypes.c_void_p)

    depth, columns = matrix.shape
    result = Rounded(np.empty(matrix.shape, np.int8), *np.empty((2, columns), np.float32))
    ask(
        "tf_mkl_round_weights",
        *(floats(matrix), ctypes.c_int64(depth), ctypes.c_int64(columns), floats(scale)),
        *(ctypes.c_int64(channels), floats(input_scales), floats(means)),
        *(array.ctypes.data_as(ctypes.c_void_p) for array in result),
    )
    return result


def balancing_scales(matrix: np.ndarray, channels: int) -> np.ndarray:
    """A scale for each channel of the input, which evens out what the channels add to a product."""
    matrix, scales = np.ascontiguousarray(matrix, np.float32), np.empty(channels, np.float32)
    sizes = map(ctypes.c_int64, (*matrix.shape, channels))
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (matrix, scales)]
    ask("tf_mkl_balancing_scales", pointers[0], *sizes, pointers[1])
    return scales


def pack_blocks(matrix: np.ndarray, formats: Sequence[str]) -> np.ndarray:
    """The bytes of the matrix in the first of these formats that can hold it.

    Equal matrices share one array, as those of a prompt's pass and of the loop after it do.
    """
    matrix, tried = np.ascontiguousarray(matrix, np.float32), list[np.ndarray]()
    key = (hashlib.blake2b(matrix.data).digest(), matrix.shape, *formats)
    if (known := _packed.get(key)) is not None:
        return known

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
    def allocate(size: int) -> int:
        tried[:] = [np.empty(size, np.int8)]
        return int(tried[0].ctypes.data)

    names = (ctypes.c_char_p * len(formats))(*(name.encode() for name in formats))
    data, sizes = matrix.ctypes.data_as(ctypes.c_void_p), map(ctypes.c_int64, matrix.shape)
    ask("tf_mkl_pack_blocks", data, *sizes, names, len(formats), allocate)
    return _packed.setdefault(key, tried[0])


def take_times() -> dict[str, float]:
    """Seconds by name, since the last call."""
    return {name: int(time) / 1e9 for name, (time,) in ask("tf_mkl_times").items()}
