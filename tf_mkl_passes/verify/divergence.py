"""Finds the first tensor on which two models part ways, in whichever call or iteration."""

import copy
import dataclasses
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import Error
from ..base.worker import Died, Raised, Worker
from ..compile import barred_functions
from ..graph.folding import mark_weights
from ..graph.ir import Graph, Node, Value
from ..graph.module import Module
from ..graph.protos import RULE, split_name
from ..models.model_files import Model
from ..models.saving import save_model
from ..models.signatures import Signature, ancestors
from ..ops import KERNEL_OPS
from ..passes.schedule import unpacking
from ..targets.metadata import TO_PLAIN
from . import probes
from .difference import difference
from .inputs import Feeds
from .runner import ONEDNN, STOCK, Runner

Place = tuple[Graph, Value]
_ROUTING = ("NextIteration", "Enter", "Exit", "Switch", "Merge")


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
    """Raises `Error` if the search itself fails."""
    index, fetches = signature.meta_graph, list(signature.outputs.values())
    fed = {split_name(name)[0] for name in feeds}
    old, new = (Module(model.graph_defs[index], fetches, fed) for model in models)
    needed = [{n.name for n in ancestors(m.graph_defs[index], fetches, fed)} for m in models]
    new.changed |= {graph for graph in new.graphs() if unpacking.unpack(graph)}
    needed[1] |= {*new.main.nodes} - {node.name for node in models[1].graph_defs[index].node}
    pairs = list(_shared_tensors(old, new, needed[0] & needed[1]))
    makers = [_maker(value.node) for _, (_, value) in pairs]

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, side) for side in ("old", "new")]
        for side, (module, environment) in enumerate([(old, STOCK), (new, ONEDNN)]):
            folders[side].mkdir()
            targets = []
            for number, (graph, value) in enumerate(pair[side] for pair in pairs):
                writer = probes.add(graph, value, folders[side], number)
                module.changed.add(graph)
                if graph is module.main and graph.is_pinned(value.node):
                    targets.append(writer.name)
            probed = Model(copy.deepcopy(models[side].proto), models[side].path)
            probed.graph_defs[index].CopyFrom(module.to_graph_def(rename_functions=False))
            save_model(probed, path := f"{folders[side]}.model")
            with Worker(environment, timeout) as worker:
                try:
                    worker.create(Runner, path, index, False, models[0].checkpoint)
                    worker.call("run", feeds, signature.outputs, targets)
                except (Died, Raised) as error:
                    raise Error(str(error)) from None
        found = _first_unmatched(folders[0], folders[1], tolerances)
    if found is None:
        return None
    (graph, value), maker = pairs[found[0]][0], makers[found[0]]
    return Divergence(value.name, graph.name, maker.op, maker.attr(RULE), found[1])


def _first_unmatched(
    old: Path, new: Path, tolerances: tuple[float | None, float]
) -> tuple[int, str] | None:
    """Calls and iterations may run in another order, so a value may match any of its probe's."""
    references = probes.by_number(old)
    turns: Counter[int] = Counter()
    for number, file in probes.written(new):
        if not (files := references.get(number)):
            continue
        turn, actual = turns[number] % len(files), probes.read(file)
        turns[number] += 1
        problems = (
            difference(probes.read(each), actual, *tolerances).problem
            for each in files[turn:] + files[:turn]
        )
        if (problem := next(problems)) and all(problems):
            return number, problem + f", in evaluation {turn + 1} of {len(files)}" * (
                len(files) > 1
            )
    return None


def _maker(node: Node) -> Node:
    """Looks past the conversion or reshape that took a kernel's name."""
    inner = node.inputs[0].node if node.inputs else node
    is_wrapper = node.op in (TO_PLAIN, "Reshape", "Slice", "Cast") and not node.attr(RULE)
    return inner if is_wrapper and inner.op in KERNEL_OPS else node


def _shared_tensors(old: Module, new: Module, needed: set[str]) -> Iterator[tuple[Place, Place]]:
    """The computed floats that both have. Functions pair up by their callers, not by name."""
    seen = {*barred_functions(new)}  # XLA cannot write files
    stack = [(old.main, new.main)]
    while stack:
        before, after = stack.pop()
        mark_weights(after)
        for node in list(after.nodes.values()):
            twin = before.nodes.get(node.name)
            if twin is None or node.fed or (after is new.main and node.name not in needed):
                continue
            for a, b in zip(old.callees(twin), new.callees(node), strict=False):
                if b not in seen:
                    seen.add(b)
                    stack.append((old.functions[a], new.functions[b]))
            if node.is_weight or node.op in _ROUTING:
                continue
            outputs = node.outputs if node.op == twin.op else node.outputs[:1]
            for expected, actual in zip(twin.outputs, outputs, strict=False):
                dtype = actual.dtype
                is_float = dtype is not None and dtype.is_floating and dtype == dtype.base_dtype
                if is_float and dtype == expected.dtype and actual.uses and expected.uses:
                    yield (before, expected), (after, actual)
