"""Writes a model or a report so that it appears whole or not at all."""

import contextlib
import hashlib
import posixpath
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from ..base.errors import Error, first_line
from ..tf_private import modules
from . import hollowing, io_extra, needs
from .destinations import is_stream
from .model_files import PROTOBUF_LIMIT, Model, read_model
from .paths import SAVED_MODEL_FILES, file_errors, gfile, plain, tree
from .staging import staged

_FINGERPRINT, _CHECKPOINT = "fingerprint.pb", "variables/variables"


def save_model(model: Model, destination: str, *, check: bool = False) -> None:
    """A SavedModel gets a copy of every other file in its folder, `model.path`, and its note.

    With `check`, nothing is written unless TensorFlow can import it.
    """
    as_text = model.kind != "SavedModel" and destination.endswith((".pbtxt", ".txt"))
    content = text_format.MessageToString(model.proto).encode() if as_text else _bytes(model.proto)
    with file_errors("write", destination), staged(destination) as staging:
        if model.kind == "SavedModel":
            _write_folder(model, staging, content)
        else:
            _write(staging, content)
        if check:
            _check_loads(staging, destination)


def _write_folder(model: Model, folder: str, content: bytes) -> None:
    gfile.makedirs(folder)
    for name, is_folder in list(tree(model.path)):
        if is_folder:
            gfile.makedirs(gfile.join(folder, name))
        elif model.is_hollow and name.startswith(f"{_CHECKPOINT}."):
            continue
        elif name not in (*SAVED_MODEL_FILES, _FINGERPRINT, needs.NOTE_FILE):
            gfile.copy(gfile.join(model.path, name), gfile.join(folder, name))
    if model.is_hollow and model.checkpoint:
        hollowing.write_checkpoint(model.checkpoint, gfile.join(folder, _CHECKPOINT))
    if note := needs.note(model):
        gfile.makedirs(gfile.join(folder, posixpath.dirname(needs.NOTE_FILE)))
        _write(gfile.join(folder, needs.NOTE_FILE), note.encode())
    _write(gfile.join(folder, SAVED_MODEL_FILES[0]), content)
    _write(gfile.join(folder, _FINGERPRINT), _fingerprint(folder))


def _check_loads(staging: str, destination: str) -> None:
    """Reads back what was written, and has TensorFlow import it."""
    try:
        graph_defs = read_model(staging).graph_defs
        # A graph with an op from another library is rewritten around it, and cannot be imported.
        for graph_def in () if io_extra.missing_op(graph_defs) else graph_defs:
            with tf.Graph().as_default():
                tf.import_graph_def(graph_def, name="")
    except (ValueError, TypeError, tf.errors.OpError) as error:
        reason = first_line(error).replace(staging, destination)
        raise Error(
            f"{destination} was not written, since it could not be loaded: {reason}"
        ) from None


def write_report(path: str, text: str) -> None:
    content = text.encode(errors="backslashreplace")
    with file_errors("write", path):
        if is_stream(path):
            with open(plain(path), "ab") as stream:
                stream.write(content)
        else:
            with staged(path) as staging:
                _write(staging, content)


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
    fingerprint = modules.fingerprint(folder)
    if hasattr(fingerprint, "uuid"):
        fingerprint.uuid = ""
        digest = hashlib.sha256(_bytes(fingerprint)).digest()
        fingerprint.uuid = str(int.from_bytes(digest[:16]))
    return _bytes(fingerprint)
