"""Makes one op of a loop whose condition and body consist of steps."""

from collections.abc import Sequence

import tensorflow as tf

from ...base.report import Program
from ...graph import folding, shapes
from ...graph.ir import Graph, Node, Value
from ...ops.family import Run
from ...rewriting import loop_forms
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.loop_forms import Loop
from ...rewriting.refusals import Decline, Refused, require
from ...targets import programs
from ...targets.gates import is_compiled
from ...targets.table import LIBRARY_OPS
from .steps import why_not_a_step

_READS = ("ReadVariableOp", programs.READ_VARIABLES)


def apply(run: Run) -> None:
    for loop in loop_forms.loops_of(run.graph):
        if any(node.op in LIBRARY_OPS for node in loop.body):
            run.engine.attempt("loop", loop.anchor, _enclose_or_report, run, loop)


def _enclose_or_report(run: Run, loop: Loop) -> None:
    try:
        _enclose(run, loop)
    except Refused as refusal:
        reason = Decline("splits-program", f"the loop stays TensorFlow's: {refusal.reason.text}")
        run.report.splits.append(run.refusal(loop.anchor, "program", reason))


def _is_large_constant(node: Node) -> bool:
    return node.op == "Const" and not (node.fed or programs.is_small_constant(node.output))


def _enclose(run: Run, loop: Loop) -> None:
    if condition := loop.anchor.bodies.get("cond"):
        shapes.infer(condition)
    # A lowered loop refuses any condition but a scalar bool, as ours does. `While` takes others.
    is_lowered = loop.anchor.attr("_lower_using_switch_merge") or not loop.anchor.bodies
    is_scalar = is_lowered or loop.condition.shape == ()
    require(is_scalar and loop.condition.dtype == tf.bool, "its condition may be no scalar bool")
    require(not is_compiled(loop.anchor.attrs), "XLA compiles it")
    carried = [v for v in loop.variables if loop.variable(v.next) is not v]
    kept = [variable for variable in loop.variables if variable not in carried]
    inside = _Inside(run.graph, loop)
    body = loop.anchor.bodies.get("body")
    checks = [*body.sink.controls] if body and body.is_rebuilt else []
    parts = inside.part([loop.condition]), inside.part([each.next for each in carried], checks)
    require(
        all(v.first.dtype not in (None, tf.resource, tf.variant) for v in carried),
        "it carries a list or a variable",
    )
    used = [variable for variable in kept if not inside.read.isdisjoint(variable.seen)]

    nodes = run.graph.nodes.values()
    outer = {
        (n.output.shape, folding.fingerprint(n.array)): n
        for n in nodes
        if _is_large_constant(n) and not n.controls and n.device == loop.anchor.device
    }

    def constant(b: Builder, node: Node) -> Value:
        """The prompt's pass may have the same weights."""
        like = outer.get((node.output.shape, folding.fingerprint(node.array)))
        is_same = like and like.array.tobytes() == node.array.tobytes()
        return like.output if like and is_same else b.constant(node.array)

    def build(b: Builder) -> Replacement:
        inputs = [(variable.first, variable.seen) for variable in [*carried, *used]]
        for node in inside.hoisted:
            outside = [loop.outside(value) or value for value in node.inputs]
            made = constant(b, node) if node.op == "Const" else b.like(node, outside, None)
            for old, new in zip(node.outputs, made.node.outputs, strict=True):
                new.shape = old.shape
                inputs.append((new, [old]))
        kernel = programs.loop(b, inputs, *parts)
        values = {v.last: new for v, new in zip(carried, kernel.outputs, strict=True) if v.last}
        return Replacement(kernel, values | {v.last: v.first for v in kept if v.last})

    if kernel := loop_forms.replace(run.engine, "loop", loop, (), build):
        steps = tuple(node.name for part in parts for node in part.steps)
        run.report.programs.append(Program(kernel.name, steps, run.graph.name))


class _Inside:
    """Sorts the nodes in a loop into steps, and weights that are read once before the loop."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self._graph, self._loop = graph, loop
        self._variables = {value for variable in loop.variables for value in variable.seen}
        self.read: set[Value] = set()  # the loop's variables that a step reads
        self.hoisted: dict[Node, None] = {}

    def part(self, results: Sequence[Value], checks: Sequence[Node] = ()) -> programs.LoopPart:
        """Only a rebuilt loop has checks, and control edges that order its steps."""
        steps: dict[Node, None] = {}
        is_ordered = any(each.is_rebuilt for each in self._loop.anchor.bodies.values())
        ends: list[Value | Node] = [*checks, *results]
        stack = [(each, False) for each in reversed(ends)]
        while stack:
            item, has_inputs = stack.pop()
            node = item.node if isinstance(item, Value) else item
            if item in self._variables:
                self.read.add(item)
            elif has_inputs:
                steps[node] = None
            elif self._is_weight(node):
                self.hoisted[node] = None
            elif node not in steps:
                problem = why_not_a_step(self._graph, node)
                require(not problem, f"at {node.name}, a {node.op}, {problem}")
                earlier = [*node.inputs, *(node.controls if is_ordered else ())]
                stack += [(node, True), *((each, False) for each in reversed(earlier))]
        return programs.LoopPart([*steps], results)

    def _is_weight(self, node: Node) -> bool:
        is_read = node.op in _READS and all(map(self._loop.outside, node.inputs))
        return is_read or _is_large_constant(node)
