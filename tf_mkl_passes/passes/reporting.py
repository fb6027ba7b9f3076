"""Fills in the report on one graph."""

import dataclasses
import warnings

from ..base.errors import FallbackWarning
from ..base.report import Refusal
from ..ops.family import Run
from ..rewriting.refusals import Decline
from ..targets.table import KERNEL_OPS, KERNELS, LIBRARY_OPS, PATTERN_OPS

_ALONE = ("select", Decline("unsupported", "it has a kernel only as part of a larger pattern"))


def count_simplifications(run: Run) -> None:
    """What was refused so far is asked again by the rules that choose kernels."""
    run.report.simplifications += run.engine.fired
    run.engine.refusals.clear()
    run.engine.declined.clear()


def note_shapes(run: Run) -> None:
    """Keeps the shapes of the kernels' inputs, some of which the layout phase erases."""
    kernels = [node for node in run.graph.nodes.values() if node.op in LIBRARY_OPS]
    run.input_shapes = {node: tuple(value.shape for value in node.inputs) for node in kernels}


def record_failures(run: Run) -> None:
    for failure in run.engine.failures:
        run.report.refusals.append(run.refusal(*failure))
        warn_of_failure(run.report.refusals[-1])


def warn_of_failure(failure: Refusal) -> None:
    text = f"a node stays stock, since {failure.text} (at {failure.node})"
    warnings.warn(text, FallbackWarning, stacklevel=2)


def record(run: Run) -> None:
    engine, report = run.engine, run.report
    record_failures(run)
    for node in run.graph.ordered():
        if node.rule and node.op in KERNEL_OPS:
            report.rewrites.append(run.rewrite(node, node.rule))
        elif node.sources and (
            node.op in KERNELS or (node.op in PATTERN_OPS and node in engine.refusals)
        ):
            reason = engine.refusals.get(node) or engine.declined.get(node) or _ALONE
            report.refusals.append(run.refusal(node, *reason))
    report.layers = tuple(dataclasses.replace(x, node=n.name) for n, x in run.layers.items())
    report.declined_fusions += [run.refusal(node, *why) for node, why in run.slower.items()]
    report.declined_fusions += [
        run.refusal(node, *reason)
        for node, reason in engine.declined.items()
        if node.op not in KERNEL_OPS
    ]
