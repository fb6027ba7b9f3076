"""The engine. Rules propose; it alone checks that a change is safe, and rewires."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.errors import Error, first_line
from ..graph import ops, sizes, verifier
from ..graph.families import RESHAPES
from ..graph.ir import BACK_EDGES, Graph, Node, Value
from ..graph.walks import reach
from .builder import Builder
from .editor import Editor, move_waiters
from .loops import have_effects
from .patterns import Match, Pattern
from .refusals import Decline, Refused

Build = Callable[[Builder], Value]
# How to compute the match's value; or why not to; or None, if the rule has nothing to say.
Result = Build | Decline | None
Veto = Callable[[Node, Sequence[Node]], Decline | None]

_OTHER_READER = Decline("other-reader", "a value inside the pattern has another reader")
_FED = Decline("fed", "a node of the pattern is an input of the graph")
_MIXED_DEVICES = Decline("mixed-devices", "the pattern's nodes are on different devices")
_HAS_EFFECTS = Decline("control-edge", "a node of the pattern has an effect that would be lost")
_WAITS_FOR_ITSELF = Decline("control-edge", "the fused node would have to wait for its own result")
_SIZE_CHECK = Decline("size-check", "a reshape inside the pattern checks sizes that are not known")


@dataclasses.dataclass(frozen=True)
class Rule:
    """`decide` checks a match and gives the result. Its parameters name what it needs: anything
    that the pattern binds or the sweep provides, and `found`, the match itself."""

    name: str
    pattern: Pattern
    decide: Callable[..., Result]
    is_users: bool = False
    checks_reshapes: bool = False  # it has made sure itself that they cannot refuse their inputs

    @functools.cached_property
    def ops(self) -> Collection[str]:
        return self.pattern.ops


def rule(
    name: str, pattern: Pattern, *, checks_reshapes: bool = False
) -> Callable[[Callable[..., Result]], Rule]:
    return lambda decide: Rule(name, pattern, decide, checks_reshapes=checks_reshapes)


class Replacement(NamedTuple):
    """What takes the place of several nodes: a main new node, and a new value for each old one."""

    node: Node
    values: Mapping[Value, Value] = {}


def one_for_one(old: Sequence[Node], new: Node) -> Replacement:
    """The new node gives the outputs of the old ones, in their order."""
    outputs = [value for node in old for value in node.outputs]
    return Replacement(new, dict(zip(outputs, new.outputs, strict=True)))


class Engine(Editor):
    def __init__(self, graph: Graph, kernels: Container[str] = ()) -> None:
        """A new node whose op is one of `kernels` stands for the nodes that it replaces."""
        super().__init__(graph)
        self._kernels = kernels
        self.fired: Counter[str] = Counter()
        self.made: list[tuple[str, Node]] = []  # by users' rules
        self.refusals: dict[Node, tuple[str, Decline]] = {}  # the node's own rule said no
        self.declined: dict[Node, tuple[str, Decline]] = {}  # it could not join a neighbour
        self.failures: list[tuple[Node, str, Decline]] = []  # where a rule raised an exception

    def attempt(self, rule: str, anchor: Node, change: Callable[..., object], *args: Any) -> object:
        """Returns change(*args). If that has a bug and raises, it costs only this one change.

        The nodes that it added are removed again. A graph that it has rewired cannot be trusted,
        so then the exception goes on, as does one that is the user's to mend.
        """
        graph = self.graph
        graph.added, graph.lost_nodes = {}, False
        try:
            return change(*args)
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            added = graph.added
            if graph.lost_nodes or any(r not in added for node in added for r in node.readers()):
                raise
            for node in reversed([*added]):
                graph.remove(node)
            text = f"the rule {rule} failed: {type(error).__name__}: {first_line(error)}"
            self.failures.append((anchor, rule, Decline("failed", text)))
            return None

    def sweep(
        self,
        rules: Sequence[Rule],
        veto: Veto = lambda node, nodes: None,
        backwards: bool = False,
        only: Container[Node] | None = None,
        **context: Any,
    ) -> None:
        """Visits each node once, or `only` these, and applies the largest match that is safe.

        Producers come first, unless it goes `backwards`.
        `veto` gets the visited node, at first alone and then with the nodes of each match.
        """
        by_op: dict[str, list[Rule]] = {}
        for each in rules:
            for op in each.ops:
                by_op.setdefault(op, []).append(each)
        present = any(node.op in by_op for node in self.graph.nodes.values())
        for node in self.graph.ordered()[:: -1 if backwards else 1] if present else ():
            if (
                node.op not in by_op
                or node not in self.graph
                or (only is not None and node not in only)
            ):
                continue
            if reason := veto(node, ()):
                self.refusals[node] = (by_op[node.op][-1].name, reason)
                continue
            for each in by_op[node.op]:
                if self.attempt(each.name, node, self._try, each, node, veto, context):
                    break

    def replace(
        self,
        rule: str,
        nodes: Sequence[Node],
        build: Callable[[Builder], Replacement],
        *,
        is_convex: bool = False,
        takes_name: bool = True,
        keeps_effects: bool = False,
    ) -> Node | None:
        """Replaces these nodes, which may have several results and effects, and returns the main
        new node. If that is not safe, it records why and returns None.

        The nodes are in order of execution. `is_convex` promises that no path leaves them and
        comes back, which spares a walk over the graph. With `takes_name`, a new node that gives
        just the last one's outputs gets its name. `keeps_effects` promises that the new nodes have
        all the effects of the old ones.
        """
        result = self._check_group(nodes, is_convex)
        result = result or self.attempt(
            rule, nodes[-1], self._replace, rule, nodes, build, takes_name, keeps_effects
        )  # type: ignore[assignment]
        if isinstance(result, Decline):
            self.declined[nodes[-1]] = (rule, result)
        return result if isinstance(result, Node) else None

    def _check_group(self, nodes: Sequence[Node], is_convex: bool) -> Decline | None:
        inside = set(nodes)
        if any(node.fed for node in nodes):
            return _FED
        if len({node.device for node in nodes} - {""}) > 1:
            return _MIXED_DEVICES
        if is_convex or all(reader in inside for node in nodes[:-1] for reader in node.readers()):
            return None
        exits = [reader for node in nodes for reader in node.readers() if reader not in inside]
        later = reach(exits, lambda node: () if node.op in BACK_EDGES else node.readers())
        return None if inside.isdisjoint(later) else _WAITS_FOR_ITSELF

    def _replace(
        self,
        rule: str,
        nodes: Sequence[Node],
        build: Callable[[Builder], Replacement],
        takes_name: bool,
        keeps_effects: bool,
    ) -> Node | Decline:
        graph, inside, last = self.graph, set(nodes), nodes[-1]
        new, values = build(builder := self.builder(last))
        for node in builder.made:
            verifier.verify_node(graph, node)
        lost = (v for node in nodes for v in node.outputs if v not in values)
        problem = _OTHER_READER if any(r not in inside for v in lost for r, _ in v.uses) else None
        if have_effects(nodes) and not (new.is_root or keeps_effects):
            problem = _HAS_EFFECTS
        if problem:
            for node in reversed(builder.made):
                graph.remove(node)
            return problem

        controls = [c for node in nodes for c in node.controls if c not in inside]
        for node in builder.made:
            node.succeed(nodes, rule, False)
            node.add_controls(controls if node.op != "Const" else ())
        new.sources = {name: None for node in nodes for name in node.sources}
        for old, value in values.items():
            if value.shape is None:
                value.shape, value.sizes = old.shape, old.sizes
            self.reroute([use for use in old.uses if use[0] not in inside], value)
        takes_name = takes_name and [values.get(value) for value in last.outputs] == new.outputs
        name, orphans = last.name, [p for node in nodes for p in node.producers()]
        for node in reversed(nodes):
            if node is not last or not takes_name:
                self._keep_name(node, [values[v] for v in node.outputs if v in values], [new])
            move_waiters(node, [new])
            graph.remove(node)
        if takes_name:
            graph.rename(new, name)
        graph.prune([*orphans, *(node for node in builder.made if node is not new)])
        self.fired[rule] += 1
        return new

    def _try(self, rule: Rule, anchor: Node, veto: Veto, context: Mapping[str, Any]) -> bool:
        failed: list[tuple[Match, Decline]] = []
        taken: Sequence[Node] = ()
        for found in sorted(rule.pattern.find(anchor), key=lambda found: -len(found.nodes)):
            try:
                result = found.call(rule.decide, found=found, **context)
            except Refused as refusal:
                result = refusal.reason
            if result is None:
                continue
            if not isinstance(result, Decline):
                unsafe = veto(anchor, found.nodes) or self._check(rule, found)
                result = unsafe or self._apply(rule, found, result)
            if result is None:
                taken = found.nodes
                break
            failed.append((found, result))
        for found, reason in failed:  # the smallest match that a node was in has the last word
            for node in found.nodes:
                if node is anchor and not taken:
                    self.refusals[node] = (rule.name, reason)
                elif taken and node not in taken:
                    self.declined[node] = (rule.name, reason)
        return bool(taken)

    def _check(self, rule: Rule, found: Match) -> Decline | None:
        """Why these nodes cannot be replaced by something that computes the match's values."""
        assert found.value is not None
        nodes, last, given = set(found.nodes), found.value.node, (found.value, *found.further)
        if len({node.device for node in nodes}) > 1:
            return _MIXED_DEVICES
        types = {node.attrs["T"].type for node in nodes if "T" in node.attrs and not node.bodies}
        if len(types) > 1 and not rule.is_users and all(node.op != "Cast" for node in nodes):
            return Decline("mixed-types", "the pattern's nodes have different types")
        for node in found.nodes:
            if node.fed:
                return _FED
            if ops.has_effects(node.op) and not node.bodies:
                return _HAS_EFFECTS
            if (node is not last or found.value.index) and self.graph.is_pinned(node):
                return Decline("fetched", "a value inside the pattern is an output of the graph")
            if node is not last and any(r not in nodes for r in node.control_readers):
                return Decline("control-edge", "a node inside the pattern orders another node")
            for value in node.outputs:
                if value not in given and any(r not in nodes for r, _ in value.uses):
                    return _OTHER_READER
        return None

    def _apply(self, rule: Rule, found: Match, build: Build) -> Decline | None:
        assert found.value is not None
        graph, nodes, old, last = self.graph, found.nodes, found.value, found.value.node
        # A constant's value may end up in an attribute, so its control inputs move too.
        constants = [v.node for node in nodes for v in node.inputs if v.is_constant]
        controls = {c: None for node in [*nodes, *constants] for c in node.controls}
        controls = {c: None for c in controls if c not in nodes}
        builder = self.builder(last)
        result = build(builder)
        is_new = result.node in builder.made
        if not is_new and any(node.controls for node in nodes):
            return Decline("control-edge", "no node would be left to wait for the control inputs")
        if problem := self._problem(rule, nodes, builder.made):
            for node in reversed(builder.made):
                graph.remove(node)
            return problem
        # A rule may have read past a view whose gradient was altered.
        views = [
            v.node for node in nodes for v in node.inputs if v.node.op in (*RESHAPES, "Transpose")
        ]
        if any(node.alters_gradient for node in (*nodes, *views)) and not result.is_constant:
            for node in [result.node] if is_new else [reader for reader, _ in old.uses]:
                node.alters_gradient = True

        stays = not is_new and graph.is_pinned(last)  # to carry its name

        self.reroute([use for use in old.uses if not stays or use[0] is not graph.sink], result)
        for other, new in zip(
            found.further, builder.further or result.node.outputs[1:], strict=False
        ):
            new.shape, new.sizes = other.shape, sizes.of(other)
            self.reroute(other.uses, new)
        if stays:
            return None
        waits = result.node.op != "Const" or controls or result.node.controls or result.node.fed
        for reader in list(last.control_readers):
            reader.drop_control(last)
            reader.add_controls([result.node] if waits or reader is graph.sink else [])
        for node in builder.made:
            node.succeed(nodes, rule.name, rule.is_users)
            if node.op != "Const" or node is result.node:
                node.add_controls(controls)
        orphans = [producer for node in nodes for producer in node.producers()]
        for node in reversed(nodes):
            graph.remove(node)
        if is_new:
            graph.rename(result.node, last.name)
            result.sizes = sizes.of(old) if old.shape else result.sizes
            if result.shape is None:
                result.shape = old.shape
        pruned = graph.prune([*orphans, *(n for n in builder.made if n is not result.node)])
        if is_new and result.node.op != "Const":
            # What the rule read past, and so left unused, is part of the new node too.
            absorbed = [*(node for node in pruned if not node.is_weight), *nodes]
            for successor in (
                [result.node] if rule.is_users else self._reported(builder, last, result)
            ):
                successor.sources = {name: None for node in absorbed for name in node.sources}
        self.fired[rule.name] += 1
        self.made += [(rule.name, result.node)] * rule.is_users
        return None

    def _problem(self, rule: Rule, nodes: Sequence[Node], made: Sequence[Node]) -> Decline | None:
        """Why the nodes that a rule has built cannot take the place of the match."""
        for node in made:
            verifier.verify_node(self.graph, node)
        if any(value.node in nodes for node in made for value in node.inputs):
            return _OTHER_READER
        checks = (
            [] if rule.is_users or rule.checks_reshapes else [n for n in nodes if n.checks_sizes]
        )
        is_kept = (any((n.op, n.inputs[1:]) == (c.op, c.inputs[1:]) for n in made) for c in checks)
        return None if all(is_kept) else _SIZE_CHECK

    def _reported(self, builder: Builder, last: Node, result: Value) -> list[Node]:
        kernels = [node for node in builder.made if node.op in self._kernels]
        alike = [node for node in builder.made if node.op == last.op]
        chosen = [node for node in kernels if node in builder.reported]
        return chosen or kernels or builder.reported or alike[-1:] or [result.node]
