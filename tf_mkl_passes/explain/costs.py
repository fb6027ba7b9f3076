"""The few things that take most of a rewritten model's time, and what a user can do about each."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..base.advice import ADVICE
from ..base.report import Refusal, Report
from ..ops import KERNEL_OPS, LIBRARY_OPS, NARROWABLE_OPS
from ..verify.profile import NodeTime, endings
from .engines import NodeRoute, Route
from .left_stock import Group

_MOST_COSTS, _LEAST_SHARE = 5, 0.03
_NOTHING = "No action needed. This is the model's own work, on the fastest kernel that we have."
_NARROW = 'If the outputs may move a little, try precision="int8" with calibration samples.'
_LIBRARY = "Use the blocked target. `tf-mkl-passes doctor` says if it cannot load."


@dataclasses.dataclass(frozen=True)
class Cost:
    what: str
    seconds: float
    share: float  # of the time in all the ops
    reason: str
    advice: str


def _usual_advice(route: Route, report: Report) -> str:
    if route.op not in LIBRARY_OPS:
        return _LIBRARY if report.target == "native" else _NOTHING
    return _NARROW if route.op in NARROWABLE_OPS and not report.layers else _NOTHING


def _of_kernels(
    report: Report, nodes: Sequence[NodeRoute], times: Sequence[NodeTime]
) -> Iterator[tuple[str, float, str, str]]:
    """Kernels count together if the same algorithm runs them, for the same reason."""
    declined: Mapping[str, Refusal] = {each.node: each for each in report.declined_fusions}
    by_name = {(node.node, node.route.op): node for node in nodes}
    groups: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for entry in [entry for entry in times if entry.op in KERNEL_OPS]:
        node = next(filter(None, (by_name.get((n, entry.op)) for n in endings(entry.node))), None)
        route = node.route if node else Route(entry.op, "library", "one of our kernels")
        names = [node.node, *(node.rewrite.sources if node.rewrite else ())] if node else []
        if why := next((declined[name] for name in names if name in declined), None):
            key = entry.op, f"{route.text}, but not the fastest form: {why.text}", why.advice
        else:
            key = entry.op, route.text, _usual_advice(route, report)
        groups[key].append(entry.seconds)
    for (op, reason, advice), seconds in groups.items():
        yield f"{len(seconds)} {op}", sum(seconds), reason, advice


def largest(
    report: Report, nodes: Sequence[NodeRoute], stock: Sequence[Group], times: Sequence[NodeTime]
) -> list[Cost]:
    if not (total := sum(entry.seconds for entry in times)):
        return []
    found = [*_of_kernels(report, nodes, times)]
    found += [
        (f"{len(g.nodes)} {g.op}", g.seconds, f"left stock: {g.text}", ADVICE[g.code])
        for g in stock
        if g.seconds
    ]
    costs = [Cost(what, seconds, seconds / total, *why) for what, seconds, *why in found]
    ranked = sorted(costs, key=lambda cost: -cost.share)[:_MOST_COSTS]
    return [*ranked[:1], *(cost for cost in ranked[1:] if cost.share >= _LEAST_SHARE)]
