"""Finds the first tensor on which two models part ways.

A tensor inside a function cannot be fetched, so copies of both models write theirs to files.
"""

from __future__ import annotations

import copy
import dataclasses
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from .._tf import TensorProto
from ..frontends.model_files import Model
from ..frontends.saving import save_model
from ..frontends.signatures import Signature, ancestors
from ..graph import ops
from ..graph.ir import Graph, Node, Value
from ..graph.program import Program
from ..graph.protos import RULE
from ..passes.library import barred_functions
from ..passes.simplify import mark_weights
from ..targets.table import LAYOUT_OPS
from .difference import difference
from .inputs import Feeds
from .runner import ONEDNN, STOCK, Runner
from .worker import Died, Raised, Worker

Place = tuple[str, str]  # function and node
_RENAMED = re.compile(r"(_mkl_[0-9a-f]{12})+$")


@dataclasses.dataclass(frozen=True)
class Divergence:
    tensor: str
    function: str
    op: str
    rule: str | None
    problem: str

    def __str__(self) -> str:
        where = f" in function {self.function}" if self.function else ""
        origin = f"made by rule {self.rule!r}" if self.rule else "which no rule made"
        return f"first at {self.tensor}{where} ({self.op}, {origin}): {self.problem}"


def first_divergence(
    models: tuple[Model, Model],
    signature: Signature,
    feeds: Feeds,
    tolerances: tuple[float | None, float],
    timeout: float,
) -> Divergence | None:
    fetches = list(signature.outputs.values())
    programs = [Program(model.graph_defs[signature.meta_graph], fetches) for model in models]
    old, new = (
        dict(_tensors(p, m.graph_defs[signature.meta_graph], fetches))
        for p, m in zip(programs, models, strict=True)
    )
    places = [place for place in new if place in old]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, side) for side in ("old", "new")]
        sides = zip(models, programs, (old, new), folders, (STOCK, ONEDNN), strict=True)
        for model, program, tensors, folder, environment in sides:
            folder.mkdir()
            targets = _add_probes(program, [tensors[place] for place in places], folder)
            probed = Model(copy.deepcopy(model.proto), model.path)
            graph_def = program.to_graph_def(rename_functions=False)
            probed.graph_defs[signature.meta_graph].CopyFrom(graph_def)
            save_model(probed, str(folder / "model"))
            with Worker(environment, timeout) as worker:
                try:
                    worker.create(
                        Runner,
                        str(folder / "model"),
                        signature.meta_graph,
                        False,
                        models[0].checkpoint,
                    )
                    worker.call("run", feeds, signature.outputs, targets)
                except (Died, Raised):
                    return None
        for index, place in enumerate(places):
            files = [folder / str(index) for folder in folders]
            if all(file.exists() for file in files):
                expected, actual = (
                    tf.make_ndarray(TensorProto.FromString(f.read_bytes())) for f in files
                )
                if problem := difference(expected, actual, *tolerances).problem:
                    maker = _maker(new[place][1])
                    return Divergence(place[1], place[0], maker.op, maker.attr(RULE), problem)
    return None


def _maker(node: Node) -> Node:
    """Looks past the conversion or reshape that took a kernel's name."""
    wrapped = node.inputs and node.inputs[0].node.name.startswith(f"{node.name}/Mkl")
    return node.inputs[0].node if wrapped else node


def _tensors(
    program: Program, graph_def: object, fetches: list[str]
) -> Iterator[tuple[Place, tuple[Graph, Node]]]:
    """The nodes that compute floats, in order of execution, through calls."""
    needed = {node.name for node in ancestors(graph_def, fetches)}
    seen = set(barred_functions(program))  # XLA cannot write files

    def visit(graph: Graph) -> Iterator[tuple[Place, tuple[Graph, Node]]]:
        mark_weights(graph)
        for node in graph.ordered():
            if graph is program.main and node.name not in needed:
                continue
            for callee in program.callees(node):
                if callee not in seen:
                    seen.add(callee)
                    yield from visit(program.functions[callee])
            dtype = node.output.dtype if node.outputs else None
            is_data = not (
                node.fed or node.is_weight or node.op in ("NextIteration", "Enter", "Exit")
            )
            if is_data and dtype is not None and dtype.is_floating and dtype == dtype.base_dtype:
                yield (_RENAMED.sub("", graph.name), node.name), (graph, node)

    return visit(program.main)


def _add(graph: Graph, op: str, inputs: list[Value], **attrs: object) -> Node:
    node = graph.add(Node(f"probe/{op.lstrip('_')}", op, ops.encode(op, **attrs)))
    for value in inputs:
        node.add_input(value)
    return node


def _add_probes(program: Program, tensors: list[tuple[Graph, Node]], folder: Path) -> list[str]:
    """Returns the top-level nodes to run. A function's results wait for its probes."""
    writers: dict[Graph, list[Node]] = {program.main: []}
    for index, (graph, node) in enumerate(tensors):
        value = node.output
        if node.op in LAYOUT_OPS:
            metadata = node.outputs[len(node.outputs) // 2]
            value = _add(graph, "_MklToTf", [value, metadata], T=value.dtype).output
        content = _add(graph, "SerializeTensor", [value], T=value.dtype)
        name = graph.add(Node.constant("probe/file", np.array(bytes(folder / str(index)), object)))
        name.add_controls([content])
        writers.setdefault(graph, []).append(
            _add(graph, "WriteFile", [name.output, content.output])
        )
    for graph, nodes in writers.items():
        program.changed.add(graph)
        for slot, value in enumerate(graph.sink.inputs if graph is not program.main else ()):
            if value.dtype not in (None, tf.resource):
                gate = _add(graph, "Identity", [value], T=value.dtype)
                gate.add_controls(nodes)
                graph.sink.set_input(slot, gate.output)
    return [node.name for node in writers[program.main]]
