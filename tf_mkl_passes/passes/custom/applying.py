"""Applies users' rules until none matches."""

from collections.abc import Sequence

from ...analysis import exactness
from ...base.rule import RuleError
from ...graph.folding import mark_weights
from ...graph.ir import Node
from ...ops.family import Run
from ...rewriting.engine import Engine, Rule
from ...rewriting.refusals import Decline
from ...targets.gates import reason_to_stay_stock
from ..simplify import tidy

_MOST_ROUNDS = 64
_MOST_FOR_EACH_NODE = 16


def _veto(anchor: Node, nodes: Sequence[Node]) -> Decline | None:
    return next(filter(None, map(reason_to_stay_stock, nodes)), None)


def until_done(engine: Engine, rules: Sequence[Rule]) -> None:
    """A replacement may be matched in turn."""
    most = _MOST_FOR_EACH_NODE * len(engine.graph.nodes)
    for _ in range(_MOST_ROUNDS):
        before = len(engine.made)
        engine.sweep(rules, _veto)
        if len(engine.made) == before:
            return
        if len(engine.made) > most:
            break
    names = " and ".join(sorted({repr(name) for name, _ in engine.made[before:]}))
    raise RuleError(f"rule {names} never stops matching: a replacement contains a pattern again")


def apply(run: Run) -> None:
    if not run.target.rules:
        return
    engine = Engine(run.graph)
    engine.sweep([tidy.separate_unary_ops])
    until_done(engine, run.target.rules)
    run.report.rewrites += [run.rewrite(node, name) for name, node in engine.made]
    refused = [(node, why) for node, why in engine.refusals.items() if node in run.graph]
    run.report.refusals += [run.refusal(node, *why) for node, why in refused]
    if engine.made:
        mark_weights(run.graph)
        exactness.mark([run.graph])
