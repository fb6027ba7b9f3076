"""A pattern for a whole loop, by what its body and its condition compute.

    loop("h", while_=op("Less", carried("i"), ANY),
         i=(ANY, carried("i") + ANY), h=(X, op("Tanh", carried("h"))))

Each variable has a pattern for its first value and one for its next. The loop may hold them in any
order, and may hold others, as long as nothing after the loop reads those.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from ..graph import ops
from ..graph.families import LOOPS
from ..graph.ir import Graph, Node, Value
from .patterns import Match, Pattern, match_all, skip_identities

_SLOTS, _ARGUMENTS = "<slots>", "<arguments>"


def _placed(found: Match, name: str, slot: int) -> Iterator[Match]:
    slots = found.bound[_SLOTS]
    if slots.get(name) == slot or (name not in slots and slot not in slots.values()):
        yield found.bind(**{_SLOTS: {**slots, name: slot}})


@dataclasses.dataclass(frozen=True, eq=False)
class _Carried(Pattern):
    name: str

    def match(self, value: Value, found: Match) -> Iterator[Match]:
        arguments, node = found.bound[_ARGUMENTS], skip_identities(value).node
        if node in arguments:
            yield from _placed(found, self.name, arguments.index(node))


def carried(name: str) -> Pattern:
    """A loop variable, as an iteration starts."""
    return _Carried(name)


def have_effects(nodes: Iterable[Node]) -> bool:
    return any(
        any(have_effects(body.nodes.values()) for body in node.bodies.values())
        if node.bodies
        else ops.has_effects(node.op) and node.op != "NoOp"
        for node in nodes
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Loop(Pattern):
    result: str
    condition: Pattern
    variables: Mapping[str, tuple[Pattern, Pattern]]

    @property
    def last_ops(self) -> Collection[str]:
        return LOOPS

    def match(self, value: Value, found: Match) -> Iterator[Match]:
        node = value.node
        if node.op not in LOOPS or found.in_body or len(node.bodies) != 2:
            return
        body, condition = node.bodies["body"], node.bodies["cond"]
        if have_effects([node]):
            return
        start = found.bind(**{_SLOTS: {self.result: value.index}, _ARGUMENTS: condition.arguments})
        start = dataclasses.replace(start, in_body=True)
        for tested in self.condition.match(condition.sink.inputs[0], start):
            for each in self._updates(body, tested.bind(**{_ARGUMENTS: body.arguments}), ()):
                slots = each.bound[_SLOTS]
                firsts = [self.variables[name][0] for name in slots]
                given = [node.inputs[slot] for slot in slots.values()]
                for whole in match_all(firsts, given, dataclasses.replace(each, in_body=False)):
                    yield whole.take(node, value=value)

    def _updates(self, body: Graph, found: Match, done: Collection[str]) -> Iterator[Match]:
        """Matches each variable that the result or the condition depends on."""
        slots = found.bound[_SLOTS]
        if (name := next((name for name in slots if name not in done), None)) is None:
            yield found
            return
        for each in self.variables[name][1].match(body.sink.inputs[slots[name]], found):
            yield from self._updates(body, each, {*done, name})


def loop(result: str, /, while_: Pattern, **variables: tuple[Pattern, Pattern]) -> Pattern:
    """The last value of the variable `result`."""
    return _Loop(result, while_, variables)
