"""Makes one program of each run of steps, and one read of the variables that programs take."""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterator, Mapping, Sequence

from ...base.report import Program
from ...graph import effects, ops
from ...graph.ir import BACK_EDGES, Graph, Node
from ...graph.walks import reach
from ...ops.family import Run
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.refusals import Decline
from ...targets import programs
from ...targets.table import LIBRARY_OPS, LOOP_KERNELS
from .contexts import contexts
from .steps import find_steps, why_not_a_step

_PLUMBING = ("Const", "NoOp", "Identity", "Enter", "Exit", "Switch", "Merge", "NextIteration")


def apply(run: Run) -> None:
    graph, steps = run.graph, find_steps(run.graph)
    context = contexts(graph)
    _report_splits(run, steps)
    if not graph.may_span_devices:
        _merge_reads(run, steps, context)
    runs = [*_Scheduler(graph, steps, context).runs()]
    for nodes in (part for each in runs for part in _independent_parts(each)):
        if len(nodes) > 1 and any(node.op in LIBRARY_OPS for node in nodes):
            _make_program(run, nodes)


def _independent_parts(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Splits a run in a training step into its connected parts.

    An optimizer has a short chain for each variable, too small to share among threads. TensorFlow
    runs those side by side, where one program would run them in turn.
    """
    if not any(node.in_training for node in nodes):
        yield nodes
        return
    left = dict.fromkeys(nodes)
    for node in reversed(nodes):  # a NoOp that only waits for all the writes would connect them
        if node.op == "NoOp" and left.keys().isdisjoint(node.readers()):
            del left[node]
    while left:
        part = reach([next(iter(left))], lambda n: left.keys() & {*n.producers(), *n.readers()})
        yield _on_demand([node for node in left if node in part])
        for node in part:
            del left[node]


def _on_demand(nodes: Sequence[Node]) -> list[Node]:
    """Orders a training step so that it holds little memory.

    A weight's gradient comes as early as it can, which frees what its layer has kept. Any other
    step comes only when one of those needs it.
    """
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = 1 + max((depths.get(each, 0) for each in node.producers()), default=0)
    order: dict[Node, None] = {}
    ends = [node for node in nodes if depths.keys().isdisjoint(node.readers())]
    pending = sorted(ends, key=depths.__getitem__, reverse=True)
    while pending:
        missing = [each for each in pending[-1].producers() if each in depths and each not in order]
        if missing:
            pending.append(max(missing, key=depths.__getitem__))
        else:
            order[pending.pop()] = None
    return [*order]


def _make_program(run: Run, nodes: Sequence[Node]) -> None:
    graph, inside = run.graph, {*nodes}
    results = [
        value
        for node in nodes
        for value in node.outputs
        if (graph.is_pinned(node) and not graph.is_function)
        or any(r not in inside for r, _ in value.uses)
    ]

    def build(b: Builder) -> Replacement:
        node = programs.program(b, nodes, results)
        return Replacement(node, dict(zip(results, node.outputs, strict=True)))

    if node := run.engine.replace("program", nodes, build, is_convex=True, takes_name=False):
        run.report.programs.append(Program(node.name, tuple(n.name for n in nodes), graph.name))


def _merge_reads(run: Run, steps: Container[Node], context: Mapping[Node, Hashable]) -> None:
    """Merges the reads that wait for nothing, since TensorFlow spends time on each op."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in run.graph.nodes.values():
        is_first = node.op == "ReadVariableOp" and not any(map(Node.producers, node.producers()))
        is_free = is_first and not (node.controls or node.fed)
        if is_free and any(reader in steps for reader in node.data_readers()):
            groups[context[node]].append(node)

    def build(reads: Sequence[Node], b: Builder) -> Replacement:
        types = {read.inputs[0]: read.output.dtype for read in reads}
        attrs = ops.encode(programs.READ_VARIABLES, N=len(types), dtypes=types.values())
        node = b.node(programs.READ_VARIABLES, [*types], attrs)
        values = dict(zip(types, node.outputs, strict=True))
        return Replacement(node, {read.output: values[read.inputs[0]] for read in reads})

    for reads in [reads for reads in groups.values() if len(reads) > 1]:
        run.engine.replace("", reads, functools.partial(build, reads), is_convex=True)


def _report_splits(run: Run, steps: Collection[Node]) -> None:
    kernels = [node for node in steps if node.op in LIBRARY_OPS]
    after, before = reach(kernels, Node.data_readers), reach(kernels, Node.data_producers)
    explained = {split.node for split in run.report.splits}
    for node in run.graph.nodes.values():
        is_between = node in after and node in before and node not in steps
        is_news = is_between and node.op not in _PLUMBING and node.name not in explained
        if is_news and (text := why_not_a_step(run.graph, node)):
            run.report.splits.append(run.refusal(node, "program", Decline("splits-program", text)))


class _Scheduler:
    """Finds an order of execution in which the steps of one context come in long runs.

    A run starts only when no stock node is ready, and goes depth first, while each input is still
    in the cache. Two kinds of step wait longer. The two directions of a recurrent layer can share
    the cores only as neighbours. And a write starts a run of its own, because a program holds its
    inputs to the end, and writing a variable whose old value is held would copy it.
    """

    def __init__(
        self, graph: Graph, steps: Container[Node], context: Mapping[Node, Hashable]
    ) -> None:
        self._steps, self._context = steps, context
        self._stock: list[Node] = []
        self._ready: dict[Hashable, list[Node]] = {}
        self._loops: dict[Hashable, list[Node]] = {}
        self._writes: dict[Hashable, list[Node]] = {}
        nodes = graph.nodes.values()
        self._waiting = {n: sum(p.op not in BACK_EDGES for p in n.producers()) for n in nodes}
        for node in [node for node, count in self._waiting.items() if not count]:
            self._enqueue(node)

    def _enqueue(self, node: Node) -> None:
        if node not in self._steps:
            return self._stock.append(node)
        late = self._loops if node.op in LOOP_KERNELS else self._ready
        queues = self._writes if effects.is_write(node) else late
        queues.setdefault(self._context[node], []).append(node)

    def _finish(self, node: Node) -> Node:
        for reader in node.readers() if node.op not in BACK_EDGES else ():
            if reader in self._waiting:
                self._waiting[reader] -= 1
                if not self._waiting[reader]:
                    self._enqueue(reader)
        return node

    def runs(self) -> Iterator[list[Node]]:
        while True:
            while self._stock:
                self._finish(self._stock.pop())
            if not (queues := self._ready or self._loops or self._writes):
                return
            yield [*self._run(next(iter(queues)), writes=queues is self._writes)]

    def _run(self, context: Hashable, writes: bool) -> Iterator[Node]:
        while True:
            if context in self._ready or (writes and context in self._writes):
                queues = self._ready if context in self._ready else self._writes
                batch = [queues[context].pop()]
                if not queues[context]:
                    del queues[context]
            elif context in self._loops and not self._stock:
                batch = self._loops.pop(context)
            else:
                return
            yield from map(self._finish, batch)
