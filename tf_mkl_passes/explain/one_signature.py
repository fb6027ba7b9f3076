"""Narrows a model's graph, and the report on it, to what one signature runs."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ..base.report import Report
from ..graph import ops
from ..graph.protos import all_nodes
from ..graph.walks import reach
from ..models.signatures import ancestors
from .engines import original_name


def needed_part(graph_def: Any, outputs: Iterable[str]) -> Any:
    """The nodes that these tensors need, and the functions that those call."""
    functions = {each.signature.name: each for each in graph_def.library.function}

    def callees(node_defs: Iterable[Any]) -> list[str]:
        names = (
            name
            for node in node_defs
            for name in (node.op, *(function.name for function in ops.called_functions(node.attr)))
        )
        return [name for name in names if name in functions]

    part = tf.compat.v1.GraphDef(node=ancestors(graph_def, outputs, ()))
    called = reach(callees(part.node), lambda name: callees(functions[name].node_def))
    part.library.function.extend(functions[name] for name in called)
    return part


def report_on(report: Report, before: Any, after: Any) -> Report:
    """The entries on these parts of the original and of the rewritten graph.

    A simplification is not recorded with its place, so none is counted.
    """
    parts = (before, after)
    functions = {original_name(f.signature.name) for part in parts for f in part.library.function}
    top_level = {node.name for part in parts for node in part.node}

    def within(entries: Iterable[Any]) -> list[Any]:
        return [
            entry
            for entry in entries
            if original_name(entry.function) in functions
            or (not entry.function and top_level & {entry.node, *getattr(entry, "steps", ())})
        ]

    lists = ("rewrites", "refusals", "declined_fusions", "conversions", "programs", "splits")
    return dataclasses.replace(
        report,
        ops_before=Counter(node.op for node in all_nodes(before)),
        ops_after=Counter(node.op for node in all_nodes(after)),
        simplifications=Counter(),
        layers=tuple(within(report.layers)),
        **{name: within(getattr(report, name)) for name in lists},  # type: ignore[arg-type]
    )
