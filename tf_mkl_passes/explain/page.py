"""One HTML file that needs no network and runs no script."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from ..analyzer import patterns as analyzer
from ..base.errors import Error
from ..graph.module import Module
from . import drawing, engines, summary

_DRAWN_PATTERNS = 8


def _render(**content: Any) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    return (
        jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        .get_template("page.html")
        .render(content)
    )


class _Pictures:
    """Draws what it can: a layout library that is missing or fails costs only the pictures."""

    problem = ""

    def draw(self, panels: Callable[[], list[drawing.Panel]]) -> list[drawing.Panel]:
        try:
            return panels()
        except drawing.LayoutError as error:
            self.problem = str(error)
            return []


def _pattern_panels(
    pictures: _Pictures, patterns: Sequence[analyzer.Pattern], kinds: Mapping[str, str]
) -> list[drawing.Panel]:
    def caption(p: analyzer.Pattern) -> str:
        return f"{p.count} times" + (
            f", {p.seconds * 1000:.3f} ms" if p.seconds is not None else ""
        )

    shown = patterns[:_DRAWN_PATTERNS]
    return pictures.draw(
        lambda: [drawing.pattern_panel(caption(p), p.signature, kinds) for p in shown]
    )


def patterns_page(title: str, patterns: Sequence[analyzer.Pattern], total: int) -> str:
    rows = [(p.count, p.signature, [", ".join(names) for names in p.examples]) for p in patterns]
    pictures = _Pictures()
    table = summary.Table("Patterns", [">count", "signature", "examples"], rows)
    return _render(
        title=title,
        headline=f"Total: {total}",
        tables=[table],
        patterns=_pattern_panels(pictures, patterns, {}),
        pictures=pictures,
    )


def report_page(title: str, graph_def: Any, explanation: summary.Explanation) -> str:
    report = explanation.report
    nodes: dict[str, dict[str, engines.NodeRoute]] = defaultdict(dict)
    routes = defaultdict(list)
    for each in explanation.nodes:
        nodes[each.function][each.node] = each
        routes[each.route.op].append(each.route)
    changed = {engines.original_name(entry.function) for entry in report.rewrites}
    refused = {engines.original_name(entry.function) for entry in report.refusals}
    pictures, panels, cut_short = _Pictures(), [], False
    for graph in Module(graph_def, []).graphs():
        # Savers and wrappers are functions too. Draw what has something to show.
        if engines.original_name(graph.name) in changed | refused or not (graph.name or changed):
            drawn = pictures.draw(functools.partial(drawing.graph_panels, graph, nodes[graph.name]))
            cut_short |= sum(len(panel.boxes) for panel in drawn) == drawing.MOST_NODES
            panels += drawn
    patterns: list[analyzer.Pattern] = []
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):  # past the budget
        patterns = analyzer.analyze(graph_def, 3, compute_only=True)
    made = [
        (summary.place(each), each.route.op, each.route.text, r.rule, list(r.sources))
        for each in explanation.nodes
        if (r := each.rewrite)
    ]
    kinds = {op: engines.any_of(found).engine for op, found in routes.items()}
    shown = {box.kind for panel in panels for box in panel.boxes}
    return _render(
        title=title,
        verdict=summary.verdict(explanation),
        costs=summary.largest_costs(explanation),
        headline=summary.headline(explanation),
        tables=summary.tables(explanation),
        panels=panels,
        legend={kind: text for kind, text in engines.ENGINES.items() if kind in shown},
        most_nodes=cut_short and drawing.MOST_NODES,
        patterns=_pattern_panels(pictures, patterns, kinds),
        pictures=pictures,
        appendix=summary.Table(
            "What went into each new op", ["node", "op", "run by", "rule", "made from"], made
        ),
    )
