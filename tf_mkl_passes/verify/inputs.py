"""Inputs for a signature, from a file or from a seed."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from .._errors import Error, first_line, nearest
from ..frontends.model_files import Model, file_errors
from ..frontends.signatures import Input, Signature, signatures

Feeds = dict[str, np.ndarray]  # by tensor name
Case = tuple[Signature, Feeds]
# For unknown sizes: that of axis 0, and that of any other.
DEFAULT_SIZES = ((1, 96), (3, 75))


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
    found = signatures(original, outputs)
    if signature is not None:
        known = [each.name for each in found]
        if not (found := [each for each in found if each.name == signature]):
            raise Error(f"the model has no signature {signature!r}{nearest(signature, known)}")
    if inputs_path is None:
        pairs = [(size, size) for size in sizes] or DEFAULT_SIZES
        return [(each, feeds) for each in found for feeds in generated(each, seed, pairs)]
    arrays = read_arrays(inputs_path)
    return [(each, from_arrays(each, arrays)) for each in found]


def read_arrays(path: str) -> dict[str, np.ndarray]:
    """The one array of a .npy file has the key ""."""
    with file_errors("read", path), tf.io.gfile.GFile(path, "rb") as file:
        content = file.read()
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise Error(
            f"{path} is not a .npy or .npz file of plain arrays: {first_line(error)}"
        ) from None


def from_arrays(signature: Signature, arrays: Mapping[str, np.ndarray]) -> Feeds:
    """Keys are input names or tensor names. A model's only input takes a file's only array."""
    required = [key for key, wanted in signature.inputs.items() if not wanted.optional]
    if len(arrays) == len(required) == 1 and not arrays.keys() & signature.inputs.keys():
        arrays = dict(zip(required, arrays.values(), strict=True))
    feeds = {}
    for key, wanted in signature.inputs.items():
        names = (key, wanted.tensor, wanted.tensor.removesuffix(":0"))
        array = next((arrays[name] for name in names if name in arrays), None)
        if array is not None:
            feeds[wanted.tensor] = _checked(key, wanted, array)
        elif not wanted.optional:
            taker = (
                f"signature {signature.name!r} (see --signature)" if signature.name else "the model"
            )
            raise Error(f"the inputs have no array {key!r}; {taker} takes {', '.join(required)}")
    return feeds


def _checked(key: str, wanted: Input, array: np.ndarray) -> np.ndarray:
    if wanted.shape and not tf.TensorShape(wanted.shape).is_compatible_with(array.shape):
        raise Error(f"input {key!r} has shape {list(array.shape)}, not {list(wanted.shape)}")
    if wanted.dtype != tf.string and not np.can_cast(
        array, wanted.dtype.as_numpy_dtype, "same_kind"
    ):
        raise Error(f"input {key!r} is {array.dtype}, not {wanted.dtype.name}")
    return array


def generated(
    signature: Signature, seed: int, sizes: Sequence[tuple[int, int]] = DEFAULT_SIZES
) -> list[Feeds]:
    """One set for each of `sizes`, or just one if every size is known."""
    random = np.random.default_rng(seed)
    required = {key: wanted for key, wanted in signature.inputs.items() if not wanted.optional}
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
