"""Makes a graph write its tensors to files, since one inside a function cannot be fetched."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import tensorflow as tf

from ..graph import ops
from ..graph.ir import Graph, Node, Value
from ..ops import LAYOUT_OPS
from ..rewriting.editor import Editor
from ..targets.metadata import TO_PLAIN, metadata_of
from ..tf_private.modules import TensorProto


def add(graph: Graph, value: Value, folder: Path, number: int) -> Node:
    """Makes each evaluation of `value` write a file before anything reads it. Returns the
    writer."""

    editor = Editor(graph)
    b = editor.builder(value.node, "probe/")

    def op(name: str, *inputs: Value, **attrs: object) -> Node:
        return b.node(name, inputs, ops.encode(name, **attrs))

    readers, plain = list(value.uses), value
    if value.node.op in LAYOUT_OPS:
        metadata = metadata_of(value)
        plain = op(TO_PLAIN, value, metadata, T=value.dtype).output
    content = op("SerializeTensor", plain, T=value.dtype)
    prefix = b.constant(bytes(folder / f"{number}-"), object).node
    now = op("Timestamp")
    for source in (prefix, now):
        editor.wait_for(source, content)
    stamp = op("AsString", now.output, T=tf.float64, precision=6)
    writer = op(
        "WriteFile", op("StringJoin", prefix.output, stamp.output, N=2).output, content.output
    )
    gate = op("Identity", value, T=value.dtype)
    editor.wait_for(gate, writer)
    editor.reroute(readers, gate.output)
    return writer


def written(folder: Path) -> list[tuple[int, Path]]:
    """Returns each probe's number and file, in the order of execution."""
    files = sorted(folder.iterdir(), key=lambda file: float(file.name.partition("-")[2]))
    return [(int(file.name.partition("-")[0]), file) for file in files]


def by_number(folder: Path) -> dict[int, list[Path]]:
    files = defaultdict(list)
    for number, file in written(folder):
        files[number].append(file)
    return files


def read(file: Path) -> np.ndarray:
    return tf.make_ndarray(TensorProto.FromString(file.read_bytes()))
