"""A report's figures, as tables that the terminal and the page both show."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.advice import ADVICE
from ..base.report import Conversion, Layer, Refusal, Report, Rewrite
from ..ops import KERNEL_OPS
from ..verify import profile
from ..verify.timing import CallTimes
from . import costs, engines, left_stock
from .engines import ENGINES, NodeRoute, Route


@dataclasses.dataclass(frozen=True)
class Timing:
    """The time of each of the rewritten model's nodes, or why there is none."""

    times: Sequence[profile.NodeTime] = ()
    problem: str | None = None
    calls: CallTimes | None = None


@dataclasses.dataclass(frozen=True)
class Explanation:
    """A report, with what runs each node here and how long that takes."""

    report: Report
    timing: Timing
    nodes: Sequence[NodeRoute]
    seconds: Mapping[Route, float]

    @classmethod
    def of(cls, graph_def: Any, report: Report, timing: Timing) -> Explanation:
        nodes = engines.of_nodes(graph_def, report)
        return cls(report, timing, nodes, engines.seconds_by_route(nodes, timing.times))

    @property
    def share_by_engine(self) -> dict[str, float] | None:
        if not (total := sum(self.seconds.values())):
            return None
        return {
            engine: sum(s for route, s in self.seconds.items() if route.engine == engine) / total
            for engine in ENGINES
        }

    @property
    def stock_groups(self) -> list[left_stock.Group]:
        return left_stock.ranked(self.report.refusals, self.timing.times)

    @property
    def largest_costs(self) -> list[costs.Cost]:
        return costs.largest(self.report, self.nodes, self.stock_groups, self.timing.times)

    def to_dict(self) -> dict[str, Any]:
        total = sum(self.seconds.values())
        in_kernels = sum(s for route, s in self.seconds.items() if route.op in KERNEL_OPS)
        share = in_kernels / total if total else None
        calls = self.timing.calls
        return self.report.to_dict() | {
            "calls": calls and dataclasses.asdict(calls),
            "largest_costs": [*map(dataclasses.asdict, self.largest_costs)],
            "kernel_share": share,
            "share_by_engine": self.share_by_engine,
            "seconds_by_op": profile.by_op(self.timing.times),
            "left_stock": [
                {
                    "op": g.op,
                    "code": g.code,
                    "text": g.text,
                    "seconds": g.seconds,
                    "nodes": _names(g),
                }
                for g in self.stock_groups
            ],
            "nodes": [
                {
                    "node": each.node,
                    "function": engines.original_name(each.function),
                    "op": each.route.op,
                    "engine": each.route.engine,
                    "run_by": each.route.text,
                }
                for each in self.nodes
            ],
        }


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # ">" before a name aligns the column right
    rows: Sequence[Sequence[object]]  # a cell that is a list holds node names


def place(entry: Rewrite | Refusal | Conversion | Layer | NodeRoute) -> str:
    function = engines.original_name(entry.function)
    return f"{entry.node}@{function}" if function else entry.node


def verdict(explanation: Explanation) -> str:
    """The sentence that the report opens with."""
    if (calls := explanation.timing.calls) is None:
        return f"Time was not measured: {explanation.timing.problem}."
    return (
        f"A call takes {_milliseconds(calls.stock)} ms in stock TensorFlow and "
        f"{_milliseconds(calls.rewritten)} ms rewritten, a speed-up of {calls.speed_up:.2f}x."
    )


def largest_costs(explanation: Explanation) -> Table:
    rows = [
        (f"{cost.share:.0%}", cost.what, cost.reason, cost.advice)
        for cost in explanation.largest_costs
    ]
    return Table("What costs most", [">share", "ops", "reason", "what you can do"], rows)


def headline(explanation: Explanation) -> str:
    report, shares = explanation.report, explanation.share_by_engine or {}
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    parts = [f"{ENGINES[engine]} {share:.1%}" for engine, share in ranked if share]
    time = f" Share of the time: {', '.join(parts)}." * bool(parts)
    count = len(report.programs)
    programs = f", which run as {count} program{'s' * (count > 1)}" * bool(count)
    return (
        f"The {report.target} target turned {report.ops_before.total()} nodes into "
        f"{report.ops_after.total()}{programs}.{time}"
    )


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:.3f}"


def _ops(explanation: Explanation) -> Table:
    before, after = explanation.report.ops_before, explanation.report.ops_after
    seconds, used = profile.by_op(explanation.timing.times), defaultdict(set)
    for route in [*(each.route for each in explanation.nodes), *explanation.seconds]:
        used[route.op].add(route.engine)
    ranked = sorted(
        before | after, key=lambda op: (-seconds.get(op, 0), -after[op], -before[op], op)
    )
    rows = [
        (
            *(op, before[op], after[op], _milliseconds(seconds.get(op))),
            "; ".join(text for engine, text in ENGINES.items() if engine in used[op]),
        )
        for op in ranked
    ]
    return Table("Ops", ["op", ">before", ">after", ">ms", "run by"], rows)


def _routes(explanation: Explanation) -> Table:
    seconds = explanation.seconds
    names: dict[Route, list[str]] = {route: [] for route in seconds}
    for each in explanation.nodes:
        names.setdefault(each.route, []).append(place(each))
    ranked = sorted(names, key=lambda r: (-seconds.get(r, 0), -len(names[r]), r.op, r.text))
    rows = [
        (len(names[r]) or "", r.op, _milliseconds(seconds.get(r)), r.text, names[r])
        for r in ranked
        if r.engine != "stock"
    ]
    return Table("What runs the new ops", [">count", "op", ">ms", "run by", "nodes"], rows)


def _left_stock(explanation: Explanation) -> Table:
    rows = [
        (
            len(g.nodes),
            g.op,
            _milliseconds(g.seconds),
            f"{g.code}: {g.text}",
            ADVICE[g.code],
            _names(g),
        )
        for g in explanation.stock_groups
    ]
    return Table("Left stock", [">count", "op", ">ms", "reason", "what you can do", "nodes"], rows)


def _names(group: left_stock.Group) -> list[str]:
    return [node if isinstance(node, str) else place(node) for node in group.nodes]


def _by_reason(title: str, refusals: Sequence[Refusal]) -> Table:
    groups = defaultdict(list)
    for refusal in refusals:
        groups[refusal.code, refusal.text, refusal.op].append(place(refusal))
    rows = [
        (len(names), op, f"{code}: {text}", ADVICE[code], names)
        for (code, text, op), names in sorted(groups.items())
    ]
    return Table(title, [">count", "op", "reason", "what you can do", "nodes"], rows)


def _precision(report: Report) -> Table:
    rows = [
        (
            *(layer.precision, layer.ranges, "" if layer.error is None else f"{layer.error:.4f}"),
            *(_milliseconds(layer.seconds_saved), [place(layer)]),
        )
        for layer in sorted(report.layers, key=lambda layer: -(layer.error or 0))
    ]
    title = "Precision" + (
        "" if report.error is None else f" (the outputs' error: {report.error:.3g})"
    )
    title += f"; {report.outlier_note}" if report.outliers else ""
    return Table(title, ["precision", "ranges from", ">error", ">ms saved", "node"], rows)


def tables(explanation: Explanation) -> list[Table]:
    report = explanation.report
    fired = Counter(rewrite.rule for rewrite in report.rewrites) + report.simplifications
    conversions = defaultdict(list)
    for conversion in report.conversions:
        conversions[conversion.op, ", ".join(conversion.forced_by)].append(place(conversion))
    found = [
        _routes(explanation),
        _precision(report),
        _ops(explanation),
        Table("Rules", ["rule", ">times"], fired.most_common()),
        _left_stock(explanation),
        _by_reason("Rewritten, but not to the fastest form", report.declined_fusions),
        _by_reason("Stock ops that split programs", report.splits),
        Table(
            "Conversions",
            [">count", "op", "forced by", "nodes"],
            [(len(names), *key, names) for key, names in sorted(conversions.items())],
        ),
    ]
    return [table for table in found if table.rows]
