"""One view of a loop, whether it is a While node or has been lowered to Switch and Merge."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from ..graph.families import LOOPS
from ..graph.ir import Graph, Node, Value
from ..graph.walks import reach
from .builder import Builder
from .engine import Engine, Replacement
from .loops import have_effects
from .refusals import Refused, require


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    first: Value  # outside the loop
    seen: Sequence[Value]  # by the condition and by the body
    next: Value
    last: Value | None  # outside the loop


@dataclasses.dataclass(frozen=True)
class Loop:
    anchor: Node
    condition: Value
    variables: Sequence[Variable]
    nodes: Sequence[Node]  # those of the graph that make up the loop
    body: Sequence[Node]  # those that run in it, wherever they are

    def variable(self, value: Value) -> Variable | None:
        value = unwrapped(value)
        return next((each for each in self.variables if value in each.seen), None)

    def outside(self, value: Value) -> Value | None:
        """What a value is before the loop, if it is a variable that the loop never changes."""
        variable = self.variable(value)
        return variable.first if variable and self.variable(variable.next) is variable else None


def unwrapped(value: Value) -> Value:
    """Past any Identity. In a loop without effects, control edges mean nothing."""
    while value.node.op in ("Identity", "IdentityN", "StopGradient"):
        value = value.node.inputs[value.index]
    return value


def loops_of(graph: Graph) -> Iterator[Loop]:
    for node in [node for node in graph.nodes.values() if node.op in (*LOOPS, "LoopCond")]:
        if node in graph and (loop := loop_at(node)):
            yield loop


def loop_at(anchor: Node) -> Loop | None:
    return _lowered(anchor) if anchor.op == "LoopCond" else _functional(anchor)


def _functional(node: Node) -> Loop | None:
    if len(node.bodies) != 2:
        return None
    body, condition = node.bodies["body"], node.bodies["cond"]
    seen = [(a.output, b.output) for a, b in zip(condition.arguments, body.arguments, strict=True)]
    parts = zip(node.inputs, seen, body.sink.inputs, node.outputs, strict=True)
    inner = [*condition.nodes.values(), *body.nodes.values()]
    return Loop(node, condition.sink.inputs[0], [Variable(*each) for each in parts], [node], inner)


def _lowered(pivot: Node) -> Loop | None:
    def neighbours(node: Node) -> list[Node]:
        before = [] if node.op == "Enter" else node.producers()
        return [*before, *([] if node.op == "Exit" else node.readers())]

    # With a loop inside it, this finds only a part, in which some Enter has no Merge of ours.
    nodes, variables = [*reach([pivot], neighbours)], []
    for enter in [node for node in nodes if node.op == "Enter"]:
        if enter.attr("is_constant"):
            variables.append(Variable(enter.inputs[0], [enter.output], enter.output, None))
            continue
        merge = enter.output.only_reader
        steps = [v.node for v in merge.inputs if v.node.op == "NextIteration"] if merge else []
        if not merge or merge.op != "Merge" or len(steps) != 1:
            return None
        switches = [
            r for r, _ in merge.output.uses if r.op == "Switch" and r.inputs[1].node is pivot
        ]
        exits = [reader for switch in switches for reader, _ in switch.output.uses]
        if len(switches) != 1 or [node.op for node in exits] not in ([], ["Exit"]):
            return None
        seen, last = [merge.output, switches[0].outputs[1]], exits[0].output if exits else None
        variables.append(Variable(enter.inputs[0], seen, steps[0].inputs[0], last))
    ends = {variable.last for variable in variables}
    if len({n.attr("frame_name") for n in nodes if n.op == "Enter"}) != 1:
        return None
    if any(node.op == "Exit" and node.output not in ends for node in nodes):
        return None
    return Loop(pivot, pivot.inputs[0], variables, nodes, nodes)


def replace(
    engine: Engine,
    rule: str,
    loop: Loop,
    after: Collection[Node],
    build: Callable[[Builder], Replacement],
    *,
    keeps_effects: bool = False,
) -> Node | None:
    """Replaces the loop and the nodes `after` it. Raises `Refused` if that is not safe."""
    graph, name = engine.graph, loop.anchor.name
    nodes = [*(node for node in (*loop.nodes, *after) if node is not loop.anchor), loop.anchor]
    require(keeps_effects or not have_effects(loop.body), "the loop has side effects")
    on_one_device = len({node.device for node in nodes}) == 1
    require(on_one_device, "the loop is on several devices", "mixed-devices")
    results = {node for node in after if {*node.readers()}.isdisjoint(after)}
    for node in [node for node in nodes if node.op != "Exit" and node not in results]:
        is_named = graph.is_pinned(node) and node is not loop.anchor
        is_fetched = is_named or graph.sink in node.data_readers()
        require(not is_fetched, "a value inside the loop is an output of the graph", "fetched")
    kernel = engine.replace(rule, nodes, build, takes_name=False, keeps_effects=keeps_effects)
    if loop.anchor in engine.declined:
        raise Refused(engine.declined.pop(loop.anchor)[1])
    if kernel and kernel.outputs and name not in graph.nodes:
        engine.rename(kernel, name)
    return kernel
