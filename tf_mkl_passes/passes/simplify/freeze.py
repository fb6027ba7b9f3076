"""Replaces reads of variables that nothing writes by constants, in called functions too."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.report import Refusal, Report
from ...graph import ops
from ...graph.families import BRANCHES, CALLS, LOOPS
from ...graph.ir import Graph, Node, Value
from ...graph.module import Module
from ...graph.walks import reach
from ...rewriting.editor import Editor

Variable = Hashable  # whatever the caller knows a variable by; str() names it in the report

# How many inputs come before those that the called functions get.
_CALLS = {**dict.fromkeys((*CALLS, *LOOPS), 0), **dict.fromkeys(BRANCHES, 1)}
_HARMLESS = ("VariableShape", "VarIsInitializedOp", "DisableCopyOnRead")
_GATHERS = ("ResourceGather", "ResourceGatherNd", "Gather", "GatherV2", "GatherNd")


class Freezing:
    """Finds what can be frozen, so that the caller can fetch those values all at once."""

    def __init__(
        self,
        module: Module,
        handles: Mapping[Node, Variable],
        roots: Sequence[Node],
        entry_points: Mapping[str, Sequence[Variable | None]] = {},
    ) -> None:
        """`handles` are top-level nodes.

        Only what the top-level `roots` need counts as a use, so a saver does not keep a variable
        live. `entry_points` are functions that are called from outside, with the variable that each
        argument is.
        """
        flow = _Flow(module, roots, entry_points)
        for node, variable in handles.items():
            flow.follow(module.main, node.output, variable)
        for name, variables in entry_points.items():
            function = module.functions[name]
            for argument, variable in zip(function.arguments, variables, strict=True):
                if variable is not None:
                    flow.follow(function, argument.output, variable)
        flow.check_callers()
        self._module, self._live = module, flow.live
        self._reads = {variable: reads for variable, reads in flow.reads.items() if reads}

    def candidates(self) -> list[Variable]:
        """The variables that can be frozen."""
        return [variable for variable in self._reads if variable not in self._live]

    def dtype(self, variable: Variable) -> tf.DType:
        _, read, slot = self._reads[variable][0]
        dtype = read.inputs[slot].dtype
        return read.attr("dtype") if dtype == tf.resource else dtype.base_dtype  # type: ignore[union-attr]

    def is_table(self, variable: Variable) -> bool:
        """Whether it is only gathered from."""
        reads = [read for _, read, _ in self._reads[variable]]
        whole = [read for read in reads if read.op == "ReadVariableOp"]  # as Keras reads one
        readers = [node for read in whole for node, _ in read.output.uses if node.op != "Shape"]
        return all(node.op in _GATHERS for node in [*readers, *reads] if node not in whole)

    def leave(self, variable: Variable, reason: str) -> None:
        self._live[variable] = reason

    def apply(self, values: Mapping[Any, np.ndarray | None], report: Report) -> set[Variable]:
        """Returns the variables that were frozen, and records why the others were not."""
        frozen = set()
        for variable, reads in self._reads.items():
            if variable in self._live or (array := values.get(variable)) is None:
                text = self._live.get(variable, "it has no numeric value yet")
                refusal = Refusal("freeze", str(variable), "Variable", "not-frozen", text)
                report.refusals.append(refusal)
                continue
            frozen.add(variable)
            for graph, node, slot in reads:
                _replace_read(graph, node, slot, array)
                self._module.changed.add(graph)
        return frozen


def pass_fewer_handles(module: Module) -> None:
    """Gives a top-level call one handle for all the variables that its function no longer reads.

    A function keeps its arguments, and a session looks up each handle that is passed, at each run.
    """

    def is_ignored(call: Node, slot: int) -> bool:
        if call.op not in CALLS or call.inputs[slot].dtype != tf.resource:
            return False
        arguments = (module.functions[name].arguments[slot] for name in module.callees(call))
        return all(is_ignored(*use) for argument in arguments for use in argument.output.uses)

    for call in [node for node in module.main.nodes.values() if module.callees(node)]:
        slots = [slot for slot in range(len(call.inputs)) if is_ignored(call, slot)]
        if len(slots) > 1:
            Editor(module.main).reroute([(call, slot) for slot in slots], call.inputs[slots[0]])
            module.changed.add(module.main)


class _Flow:
    """Follows each variable's handle to the ops that read it or may write it."""

    def __init__(
        self,
        module: Module,
        roots: Sequence[Node],
        entry_points: Mapping[str, Sequence[Variable]],
    ) -> None:
        self._module = module
        self._entry_points = entry_points
        self._needed = reach(roots, Node.producers)
        self._carries: dict[Value, Variable] = {}
        self._loop_bodies = {n.attr("body").name for n in self._callers() if n.op in LOOPS}
        self.reads: dict[Variable, list[tuple[Graph, Node, int]]] = {}
        self.live: dict[Variable, str] = {}

    def follow(self, graph: Graph, value: Value, variable: Variable) -> None:
        reads = self.reads.setdefault(variable, [])
        stack = [(graph, value)]
        while stack:
            graph, value = stack.pop()
            if value in self._carries:
                if self._carries[value] != variable:
                    self._shared(variable, self._carries[value])
                continue
            self._carries[value] = variable
            for node, slot in value.uses:
                if graph is self._module.main and node not in self._needed:
                    continue
                if node is graph.sink:
                    passes_on = graph.name in self._loop_bodies
                    if not (
                        passes_on and self._carries.get(graph.arguments[slot].output) == variable
                    ):
                        self.live[variable] = "a function returns its handle"
                elif _is_read(node, slot):
                    reads.append((graph, node, slot))
                elif node.op == "Identity":
                    stack.append((graph, node.output))
                elif node.op in _CALLS:
                    stack += [
                        (g, g.arguments[slot - _CALLS[node.op]].output) for g in self._of(node)
                    ]
                    stack += [(graph, node.outputs[slot])] if node.op in LOOPS else []
                elif node.op not in _HARMLESS:
                    self.live[variable] = f"{node.op} may write it"

    def check_callers(self) -> None:
        """A body is changed in place, so every caller must pass it the same variables."""
        calls = [(self._module.functions[n], given) for n, given in self._entry_points.items()]
        for node in self._callers():
            given = [self._carries.get(value) for value in node.inputs[_CALLS.get(node.op, 0) :]]
            calls += [(graph, given if node.op in _CALLS else []) for graph in self._of(node)]
        for graph, passed in calls:
            for i, argument in enumerate(graph.arguments):
                expected = self._carries.get(argument.output)
                if expected is not None and list(passed[i : i + 1]) != [expected]:
                    self._shared(expected)

    def _shared(self, *variables: Variable) -> None:
        self.live |= dict.fromkeys(
            variables, "it is passed to a function that other calls give another variable"
        )

    def _of(self, call: Node) -> list[Graph]:
        return [self._module.functions[name] for name in self._module.callees(call)]

    def _callers(self) -> Iterator[Node]:
        module = self._module
        top = [node for node in module.main.nodes.values() if node in self._needed]
        roots = [*self._entry_points, *(name for node in top for name in module.callees(node))]
        inner = [
            n for name in module.reachable(roots) for n in module.functions[name].nodes.values()
        ]
        return (node for node in [*top, *inner] if self._of(node))


def _is_read(node: Node, slot: int) -> bool:
    if node.inputs[slot].dtype == tf.resource:
        return node.op == "ReadVariableOp" or (
            node.op == "ResourceGather" and not node.attr("batch_dims")
        )
    if ops.definition(node.op) is None:
        return False
    wanted = ops.input_types(node.op, node.attrs, node.name)[slot]
    return wanted is not None and wanted == wanted.base_dtype


def _replace_read(graph: Graph, read: Node, slot: int, array: np.ndarray) -> None:
    editor = Editor(graph)
    new = (b := editor.builder(read)).constant(array)
    if read.inputs[slot].dtype != tf.resource:
        return editor.reroute([(read, slot)], new)
    if read.op == "ResourceGather":
        attrs = ops.encode(
            "GatherV2", Tparams=new.dtype, Tindices=read.attr("Tindices"), Taxis=tf.int32
        )
        new = b.node("GatherV2", [new, read.inputs[1], b.constant(0, np.int32)], attrs).output
    new.node.sources = read.sources
    editor.replace_read(read, new.node)
