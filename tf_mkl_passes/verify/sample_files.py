"""Calibration samples from a .npy or .npz file, whose arrays are cut along their first axis."""

import contextlib
import dataclasses
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import tensorflow as tf

from ..base.errors import CalibrationError, Error, first_line
from ..models.model_files import Model
from ..models.paths import file_errors, plain
from ..models.signatures import Signature, signatures
from . import inputs

_FORMAT = np.lib.format


@dataclasses.dataclass
class _Stream:
    """An array that is read a few rows at a time, so that a file may be larger than memory."""

    file: IO[bytes]

    def __post_init__(self) -> None:
        is_old = _FORMAT.read_magic(self.file) == (1, 0)
        header = _FORMAT.read_array_header_1_0 if is_old else _FORMAT.read_array_header_2_0
        self.shape, is_fortran, self._dtype = header(self.file)
        self._whole = None
        if is_fortran or not self.shape or self._dtype.hasobject:
            self.file.seek(0)
            self._whole = _FORMAT.read_array(self.file, allow_pickle=False)

    def take(self, start: int, count: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start : start + count] if self.shape else self._whole
        content = self.file.read(count * math.prod(self.shape[1:]) * self._dtype.itemsize)
        return np.frombuffer(content, self._dtype).reshape(count, *self.shape[1:])


@contextlib.contextmanager
def _streams(path: str) -> Iterator[dict[str, _Stream]]:
    with file_errors("read", path), tf.io.gfile.GFile(plain(path), "rb") as file:
        try:
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if not is_archive:
                yield {"": _Stream(file)}
                return
            with zipfile.ZipFile(file) as archive:
                yield {n.removesuffix(".npy"): _Stream(archive.open(n)) for n in archive.namelist()}
        except Error:
            raise
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CalibrationError(
                f"{path} is not a .npy or .npz file of plain arrays: {first_line(error)}"
            ) from None


def _samples(path: str, signature: Signature, batch: int) -> Iterator[inputs.Feeds]:
    with _streams(path) as streams:
        named = inputs.by_input(signature, streams)
        counts = {stream.shape[0] for stream in named.values() if stream.shape}
        if len(counts) > 1:
            raise CalibrationError(f"the arrays of {path} hold different numbers of samples")
        count = next(iter(counts), 1)
        shapes = {key: signature.inputs[key].shape or () for key in named}
        for key in [key for key in named if signature.name and signature.inputs[key].shape == ()]:
            if len(named[key].shape) > 1:
                raise Error(f"input {key!r} is a scalar, not {list(named[key].shape[1:])}")
        # With an axis more than the input has, each row is a whole batch.
        stacked = {key for key, shape in shapes.items() if len(named[key].shape) == len(shape) + 1}
        fixed = next((shape[0] for shape in shapes.values() if shape and shape[0]), None)
        size = 1 if stacked else fixed or max(1, min(batch, count))
        if 0 < count < size:
            raise CalibrationError(
                f"{path} has {count} samples, and the model takes {size} at once"
            )
        for start in range(0, count - size + 1, size):
            arrays = {key: stream.take(start, size) for key, stream in named.items()}
            yield inputs.from_arrays(
                signature, {k: a[0] if k in stacked else a for k, a in arrays.items()}
            )


def cases(
    path: str, model: Model, outputs: Sequence[str] | None, only: str | None, batch: int = 1
) -> Iterator[inputs.Case]:
    """Yields a case for each signature that takes these arrays, or for the one that `only`
    names."""
    problems, any_fits = [], False
    for signature in inputs.chosen(signatures(model, outputs), only):
        samples = _samples(path, signature, batch)
        try:
            first = next(samples, None)
        except Error as error:
            problems.append(error)
            continue
        if first is not None:
            any_fits = True
            yield signature, first
            yield from ((signature, feeds) for feeds in samples)
    if problems and not any_fits:
        raise CalibrationError(f"cannot calibrate on {path}: {problems[0]}")
