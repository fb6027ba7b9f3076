"""Reads a model in any supported format."""

import contextlib
import dataclasses
import io
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from ..base.errors import Error, first_line
from ..graph.protos import all_nodes
from ..targets import programs
from ..tf_private import modules
from . import io_extra, keras_files
from .paths import SAVED_MODEL_FILES, file_errors, plain

PROTOBUF_LIMIT = 2**31 - 1
_OP_NAME = re.compile(r"[\w>.\-/]+")
_MESSAGES = (tf.compat.v1.GraphDef, tf.compat.v1.MetaGraphDef, modules.SavedModel)


@dataclasses.dataclass(frozen=True)
class Model:
    proto: Any  # a GraphDef, MetaGraphDef or SavedModel
    path: str  # for a SavedModel, its folder
    is_hollow: bool = False  # its variables are to be saved without their values

    @property
    def kind(self) -> str:
        return type(self.proto).__name__

    @property
    def meta_graphs(self) -> list[Any]:
        if self.kind == "SavedModel":
            return list(self.proto.meta_graphs)
        return [self.proto] if self.kind == "MetaGraphDef" else []

    @property
    def graph_defs(self) -> list[Any]:
        return [self.proto] if self.kind == "GraphDef" else [m.graph_def for m in self.meta_graphs]

    @property
    def checkpoint(self) -> str | None:
        """The prefix of the files that hold the variables, if there are any."""
        prefix = self.path.removesuffix(".meta")
        if self.kind == "SavedModel":
            prefix = tf.io.gfile.join(self.path, "variables", "variables")
        return prefix if tf.io.gfile.exists(f"{prefix}.index") else None

    def nodes(self) -> Iterator[Any]:
        """Every `NodeDef`, with those in functions and the steps of programs."""
        for graph_def in self.graph_defs:
            yield from programs.with_steps(all_nodes(graph_def))


@contextlib.contextmanager
def open_model(path: str) -> Iterator[Model]:
    """A Keras file is exported as a SavedModel, which lasts as long as the context."""
    path = plain(path)
    with file_errors("read", path):
        if not tf.io.gfile.exists(path):
            raise Error(f"{path} does not exist")
        is_keras = path.lower().endswith(keras_files.SUFFIXES) and not tf.io.gfile.isdir(path)
    if not is_keras:
        yield read_model(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield read_model(keras_files.export(path, folder))


def read_model(path: str) -> Model:
    with file_errors("read", path):
        if tf.io.gfile.isdir(path):
            inside = [tf.io.gfile.join(path, name) for name in SAVED_MODEL_FILES]
            if not (found := [file for file in inside if tf.io.gfile.exists(file)]):
                raise Error(f"{path} is a folder with no saved_model.pb, so not a SavedModel")
            path = found[0]
        size = tf.io.gfile.stat(path).length
        if not 0 < size <= PROTOBUF_LIMIT:
            raise Error(f"{path} is {'past the 2 GB limit of protobuf' if size else 'empty'}")
        with tf.io.gfile.GFile(path, "rb") as file:
            model = _parse(file.read(), path)
    io_extra.missing_op(model.graph_defs)  # loads them; only running a graph fails without
    if model.kind != "SavedModel":
        return model
    if os.path.basename(path) not in SAVED_MODEL_FILES:
        raise Error(f"{path} is a SavedModel's graph; it must be saved_model.pb in its folder")
    return Model(model.proto, os.path.dirname(path) or ".")


def _parse(content: bytes, path: str) -> Model:
    for kind in _MESSAGES:
        with contextlib.suppress(message.DecodeError):
            if _is_plausible(model := Model(kind.FromString(content), path)):
                return model
    furthest = (0, 0), "it is cut short, or another kind of file"
    with contextlib.suppress(UnicodeDecodeError):
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
        for kind in _MESSAGES:
            try:
                if _is_plausible(model := Model(text_format.Parse(text, kind()), path)):
                    return model
            except text_format.ParseError as error:
                place = (error.GetLine() or 0, error.GetColumn() or 0)
                furthest = max(furthest, (place, f"as text, line {first_line(error)}"))
    if not furthest[0][0] and path.endswith("txt"):
        raise Error(f"{path} is not a model as UTF-8 text")
    raise Error(f"{path} is not a GraphDef, MetaGraphDef or SavedModel: {furthest[1]}")


def _is_plausible(model: Model) -> bool:
    """Protobuf has no magic number, and one message often parses as another."""
    graphs = model.graph_defs
    return bool(graphs) and all(
        graph.node and all(node.name and _OP_NAME.fullmatch(node.op) for node in graph.node)
        for graph in graphs
    )
