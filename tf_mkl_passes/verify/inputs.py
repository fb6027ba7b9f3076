"""Inputs for a signature, from a file or from a seed."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from ..base.errors import Error, first_line, nearest
from ..models.model_files import Model
from ..models.paths import file_errors, plain
from ..models.signatures import Input, Signature, signatures

T = TypeVar("T")
Feeds = dict[str, np.ndarray]  # by tensor name
Case = tuple[Signature, Feeds]
# For unknown sizes: that of axis 0, and that of any other.
DEFAULT_SIZES = ((1, 96), (3, 75))
_TRAINING_FLAG = re.compile("train|learning_phase", re.IGNORECASE)


def cases(
    original: Model,
    rewritten: Model,
    *,
    outputs: Sequence[str] | None,
    signature: str | None,
    inputs_path: str | None,
    seed: int,
    sizes: Sequence[int],
) -> list[Case]:
    """What to run both models on."""
    if not outputs and original.kind == "GraphDef":
        # The rewrite may have been for named outputs, and have dropped the rest.
        kept = list(signatures(rewritten)[0].outputs)
        names = {f"{node.name}:0" for node in original.proto.node}
        outputs = kept if names.issuperset(kept) else None
    found = chosen(signatures(original, outputs), signature)
    if inputs_path is None:
        pairs = [(size, size) for size in sizes] or DEFAULT_SIZES
        return [(each, feeds) for each in found for feeds in generated(each, seed, pairs)]
    arrays = read_arrays(inputs_path)
    return [(each, from_arrays(each, arrays)) for each in found]


def chosen(found: Sequence[Signature], name: str | None) -> Sequence[Signature]:
    if not (kept := [each for each in found if name in (None, each.name)]) and name is not None:
        raise Error(f"the model has no signature {name!r}{nearest(name, [x.name for x in found])}")
    return kept


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """The one array of a .npy file has the key ""."""
    with file_errors("read", path), tf.io.gfile.GFile(plain(path), "rb") as file:
        content = file.read()
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(
            f"{path} is not a .npy or .npz file of plain arrays: {first_line(error)}"
        ) from None


def _main_inputs(signature: Signature) -> dict[str, Input]:
    """Returns the inputs to generate: those with no default, or whose default is a pipeline.

    If there are none, it returns the arrays that have a default.
    """
    needed = signature.needed([key for key, wanted in signature.inputs.items() if wanted.piped])
    main = {key: wanted for key, wanted in needed.items() if wanted.piped or not wanted.optional}
    return main or {
        key: wanted for key, wanted in needed.items() if wanted.shape and wanted.dtype.is_floating
    }


def _training_flags(inputs: Mapping[str, Input]) -> dict[str, Input]:
    """A graph from training may default to dropout, which no two runs agree on."""
    return {
        key: wanted
        for key, wanted in inputs.items()
        if wanted.dtype.is_bool and not wanted.shape and _TRAINING_FLAG.search(key)
        if wanted.optional
    }


def _keys(signature: Signature) -> dict[str, str]:
    return {
        name: key
        for key, wanted in signature.inputs.items()
        for name in (wanted.tensor, wanted.tensor.removesuffix(":0"))
    } | {key: key for key in signature.inputs}


def by_input(signature: Signature, arrays: Mapping[str, T]) -> dict[str, T]:
    """Keys are input names or tensor names. A model's only input takes a file's only array."""
    main, keys = _main_inputs(signature), _keys(signature)
    if len(arrays) == len(main) == 1 and not arrays.keys() & keys.keys():
        return dict(zip(main, arrays.values(), strict=True))
    return {keys[name]: array for name, array in arrays.items() if name in keys}


def from_arrays(signature: Signature, arrays: Mapping[str, np.ndarray]) -> Feeds:
    main, given = _main_inputs(signature), by_input(signature, arrays)
    if given:
        signature.check_pipeline(given)
    needed = signature.needed(given)
    missing = [key for key, wanted in needed.items() if not wanted.optional and key not in given]
    if missing or (main and not given):
        key = next(iter([key for key in main if key not in given] or missing))
        taker = f"signature {signature.name!r} (see --signature)" if signature.name else "the model"
        raise Error(f"the inputs have no array {key!r}; {taker} takes {', '.join(main)}")
    is_matched = signature.name or len(given) == len(arrays)
    for name in () if is_matched else sorted(arrays.keys() - _keys(signature).keys()):
        warnings.warn(f"the array {name!r} is not an input{nearest(name, needed)}", stacklevel=1)
    given = dict.fromkeys(_training_flags(needed), np.array(False)) | given
    return {
        wanted.tensor: _checked(key, wanted, given[key])
        for key, wanted in needed.items()
        if key in given
    }


def _checked(key: str, wanted: Input, array: np.ndarray) -> np.ndarray:
    if wanted.shape and not tf.TensorShape(wanted.shape).is_compatible_with(array.shape):
        raise Error(f"input {key!r} has shape {list(array.shape)}, not {list(wanted.shape)}")
    if wanted.dtype != tf.string and not np.can_cast(
        array, wanted.dtype.as_numpy_dtype, "same_kind"
    ):
        raise Error(f"input {key!r} is {array.dtype}, not {wanted.dtype.name}")
    return array.astype(wanted.dtype.as_numpy_dtype) if wanted.dtype.is_floating else array


def generated(
    signature: Signature, seed: int, sizes: Sequence[tuple[int, int]] = DEFAULT_SIZES
) -> list[Feeds]:
    """One set for each of `sizes`, or just one if every size is known."""
    random = np.random.default_rng(seed)
    required = _main_inputs(signature)
    signature.check_pipeline([key for key, wanted in required.items() if wanted.dtype != tf.string])
    required |= _training_flags(signature.needed(required))
    varies = any(
        None in (wanted.likely_shape or wanted.shape or ()) for wanted in required.values()
    )

    def one(key: str, wanted: Input, size: tuple[int, int]) -> np.ndarray:
        shape = [
            size[axis > 0] if n is None else n
            for axis, n in enumerate(wanted.likely_shape or wanted.shape or ())
        ]
        dtype = wanted.dtype.as_numpy_dtype
        if not shape and (wanted.dtype.is_floating or wanted.dtype.is_bool):
            # Most likely a keep probability or a training flag.
            return np.asarray(wanted.dtype.is_floating, dtype)
        if wanted.dtype.is_floating or wanted.dtype.is_complex:
            return random.standard_normal(shape).astype(dtype)
        if wanted.dtype.is_integer or wanted.dtype.is_bool:
            # 0 and 1 are valid as ids and as masks; bytes are most likely pixels.
            return np.asarray(
                random.integers(0, 256 if wanted.dtype == tf.uint8 else 2, shape), dtype
            )
        raise Error(f"cannot generate the {wanted.dtype.name} input {key!r}; pass --inputs")

    return [
        {wanted.tensor: one(key, wanted, size) for key, wanted in required.items()}
        for size in (sizes if varies else sizes[:1])
    ]


def describe(feeds: Feeds) -> str:
    return ", ".join(f"{name.removesuffix(':0')} {list(a.shape)}" for name, a in feeds.items())
