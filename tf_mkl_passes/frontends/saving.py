"""Writes a model so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from .. import _tf
from .._errors import Error
from .model_files import PROTOBUF_LIMIT, SAVED_MODEL_FILES, Model, file_errors

gfile = tf.io.gfile
_FINGERPRINT = "fingerprint.pb"


def _real(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(path)


def check_destination(source: str, destination: str, force: bool) -> None:
    """Refuses what would harm the input, or something that the user may not mean to lose."""
    if os.path.basename(source) in SAVED_MODEL_FILES:
        source = os.path.dirname(source) or "."
    a, b = _real(source) + "/", _real(destination) + "/"
    if a.startswith(b) or b.startswith(a):
        raise Error(f"the output {destination} would overwrite or lie inside the input {source}")
    with file_errors("write", destination):
        if not gfile.exists(destination):
            return
        if not force:
            raise Error(f"{destination} exists; pass --force to replace it")
        names = gfile.listdir(destination) if gfile.isdir(destination) else []
    if names and not set(names) & set(SAVED_MODEL_FILES):
        raise Error(f"{destination} is a folder that is not a SavedModel, so it is not replaced")


def save_model(model: Model, destination: str) -> None:
    """A SavedModel gets a copy of every other file in its folder, `model.path`."""
    as_text = model.kind != "SavedModel" and destination.endswith((".pbtxt", ".txt"))
    content = text_format.MessageToString(model.proto).encode() if as_text else _bytes(model.proto)
    with file_errors("write", destination), _staged(destination.rstrip("/")) as staging:
        if model.kind != "SavedModel":
            return _write(staging, content)
        for folder, _, names in gfile.walk(model.path):
            relative = folder.removeprefix(model.path).strip("/")
            gfile.makedirs(gfile.join(staging, relative))
            for name in names:
                if relative or name not in (*SAVED_MODEL_FILES, _FINGERPRINT):
                    gfile.copy(gfile.join(folder, name), gfile.join(staging, relative, name))
        _write(gfile.join(staging, SAVED_MODEL_FILES[0]), content)
        _write(gfile.join(staging, _FINGERPRINT), _fingerprint(staging))


def write_report(path: str, text: str) -> None:
    with file_errors("write", path):
        _write(path, text.encode())


def _bytes(proto: Any) -> bytes:
    with contextlib.suppress(message.EncodeError):
        if len(content := proto.SerializeToString(deterministic=True)) <= PROTOBUF_LIMIT:
            return content
    raise Error("the rewritten graph is past the 2 GB limit of protobuf; do not freeze it")


def _write(path: str, content: bytes) -> None:
    with gfile.GFile(path, "wb") as file:
        file.write(content)


def _fingerprint(folder: str) -> bytes:
    """TensorFlow's, except that the random id is derived from the content."""
    fingerprint = _tf.fingerprint(folder)
    if hasattr(fingerprint, "uuid"):
        fingerprint.uuid = ""
        digest = hashlib.sha256(_bytes(fingerprint)).digest()
        fingerprint.uuid = str(int.from_bytes(digest[:16]))
    return _bytes(fingerprint)


def _remove(path: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        gfile.rmtree(path) if gfile.isdir(path) else gfile.remove(path)


@contextlib.contextmanager
def _staged(destination: str) -> Iterator[str]:
    """A path beside `destination` that takes its place if the block succeeds."""
    parent, name = os.path.split(destination)
    if parent and "://" not in destination and not gfile.isdir(parent):
        raise Error(f"cannot write {destination}: there is no folder {parent}")
    prefix = destination.removesuffix(name)
    staging, aside = (f"{prefix}.{kind}-{uuid.uuid4().hex[:8]}-{name}" for kind in ("new", "old"))
    try:
        yield staging
        if gfile.exists(destination):
            _move(destination, aside)
        try:
            _move(staging, destination)
        except BaseException:
            if gfile.exists(aside):
                _move(aside, destination)
            raise
        _remove(aside)
    finally:
        _remove(staging)


def _move(source: str, destination: str) -> None:
    if "://" not in source or not gfile.isdir(source):
        return gfile.rename(source, destination)
    # Object stores have no folders to rename. Loaders look for the graph, so that moves last.
    files = [gfile.join(folder, name) for folder, _, names in gfile.walk(source) for name in names]
    for file in sorted(files, key=lambda file: os.path.basename(file) in SAVED_MODEL_FILES):
        moved = destination + file.removeprefix(source)
        gfile.makedirs(os.path.dirname(moved))
        gfile.rename(file, moved)
    _remove(source)
