"""Exports a Keras file as a SavedModel, or says what to do instead."""

import contextlib
import importlib.util
import io
import json
import os
import re
import shutil
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ..base.errors import Error, first_line
from . import keras_2
from .paths import file_errors, gfile

SUFFIXES = (".keras", ".h5", ".hdf5")
_BY_HAND = "call model.export(FOLDER), and pass that folder"
_UNKNOWN = re.compile(
    r"(?:Unknown [\w ]+:|Could not (?:locate (?:class|function)|interpret [\w ]+:|"
    r"deserialize class)|Cannot deserialize object of type) ['`]?([\w.>]+)"
)


def export(path: str, folder: str) -> str:
    """Returns the SavedModel's path, which is inside `folder`."""
    import keras

    exported = os.path.join(folder, "exported")
    # Keras and its dependencies each raise their own types, and talk while they work.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        local, config, version = _fetch(path, folder)
        is_old = version.startswith(("1.", "2."))
        if _has_code(config, named_too=is_old):
            raise Error(
                f"{path} has a Lambda layer, whose code is not run in safe mode; "
                f"if you trust the file, load it in Python, {_BY_HAND}"
            )
        try:
            readable = keras_2.upgraded(local, config) if is_old else local
            with keras.saving.custom_object_scope(keras_2.OBJECTS):
                model = keras.saving.load_model(readable, compile=False, safe_mode=True)
                model.export(exported, verbose=False)
            return exported
        except Exception as error:
            failure = error
        has_keras_2 = importlib.util.find_spec("tf_keras") is not None
        if is_old and has_keras_2:
            try:
                shutil.rmtree(exported, ignore_errors=True)
                models = importlib.import_module("tf_keras").models
                models.load_model(local, compile=False, safe_mode=True).export(exported)
                return exported
            except Exception as error:
                failure = error
    problem = _advice(failure, config, try_keras_2=is_old and not has_keras_2)
    raise Error(f"Keras cannot load {path}: {problem.replace(local, path)}")


def _fetch(path: str, folder: str) -> tuple[str, Any, str]:
    """A local copy named for its true format, the model's config, and the version of Keras."""
    import h5py

    copy = os.path.join(folder, "model")
    with file_errors("read", path), gfile.GFile(path, "rb") as source, open(copy, "wb") as file:
        shutil.copyfileobj(source, file, 1 << 24)
    try:
        is_hdf5 = h5py.is_hdf5(copy)
        config, version = (_read_hdf5 if is_hdf5 else _read_archive)(copy, path)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"Keras cannot load {path}: it is cut short, damaged or another kind of file "
            f"({first_line(error).replace(copy, path)})"
        ) from None
    os.rename(copy, local := copy + (".h5" if is_hdf5 else ".keras"))
    return local, config, version


def _read_hdf5(copy: str, path: str) -> tuple[Any, str]:
    import h5py

    with h5py.File(copy, "r") as file:
        config, version, backend = (
            tf.compat.as_str(file.attrs.get(key, ""))
            for key in ("model_config", "keras_version", "backend")
        )
    if not config:
        raise Error(
            f"{path} holds weights or other data, but no model; "
            f"build the model in Python, load its weights, {_BY_HAND}"
        )
    if backend == "theano" and re.search(r'"class_name": "\w*Conv', config):
        raise Error(
            f"{path} is from Theano, whose convolutions are mirrored; "
            "load it in Keras 2.2 on TensorFlow and save it again"
        )
    return json.loads(config), version


def _read_archive(copy: str, path: str) -> tuple[Any, str]:
    with zipfile.ZipFile(copy) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} has the wrong checksum")
        config, metadata = (json.loads(archive.read(f"{n}.json")) for n in ("config", "metadata"))
    return config, metadata.get("keras_version", "")


def _has_code(config: Any, named_too: bool) -> bool:
    """Keras 2, and Keras 3 before 3.11.3, run the code in a .h5 file even in safe mode.

    Keras 2 also calls any function that a Lambda layer names.
    """
    return any(
        entry.get("class_name") in ("__lambda__", *["Lambda"] * named_too)
        or "lambda" in (entry.get("function_type"), entry.get("output_shape_type"))
        for entry in keras_2.entries(config)
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _advice(error: Exception, config: Any, try_keras_2: bool) -> str:
    causes = list(_causes(error))
    unknown = next(filter(None, (_UNKNOWN.search(str(cause)) for cause in causes[::-1])), None)
    old = "`pip install tf-keras` and try again, since the file is from Keras 2; or "
    if unknown and not keras_2.is_built_in(unknown[1], config):
        return (
            f"it uses {unknown[1]!r}, which is not part of Keras; "
            f"load it in Python with custom_objects, {_BY_HAND}"
        )
    reason = f"it uses {unknown[1]!r}" if unknown else first_line(causes[-1]).split(". ")[0]
    return f"{reason.rstrip('.:')}; {old * try_keras_2}load it where it was made, {_BY_HAND}"
