"""The one entry through which every front end rewrites a module."""

import enum
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import tensorflow as tf

from .analysis import exactness, training
from .base.report import Refusal, Report
from .graph import recorded_shapes
from .graph.families import LOOPS
from .graph.ir import Graph
from .graph.module import Module
from .ops import KERNEL_OPS, KERNELS, LIBRARY_OPS, PATTERN_OPS
from .ops.family import Run
from .passes import conditionals, inlining, pipeline, reporting
from .passes.decoding import rebuilding
from .passes.schedule import sharing, unpacking
from .rewriting.refusals import Decline
from .targets.gates import JIT_COMPILE, is_compiled, on_cpu
from .targets.target import Target

# The refusals of these rules are reported even for a graph in which nothing else has changed.
_ALWAYS_REPORTED = ("precision", "recurrence")


class Origin(enum.Enum):
    """Where a module comes from, which says how far its recorded shapes can be trusted."""

    TRACE = "a tf.function that has just been traced"
    XLA_TRACE = "the same, for a function that XLA compiles"
    FILE = "a stored graph, which someone may have edited"
    GRAPPLER = "a graph that TensorFlow is about to run"


def compile_module(
    module: Module,
    target: Target,
    origin: Origin,
    report: Report | None = None,
    *,
    freeze: Callable[[Report], None] | None = None,
    before_programs: Callable[[Report], None] | None = None,
    rebuilds_loops: bool = True,
) -> Report:
    """Rewrites the module in place, and returns the report, which may go on from an earlier one.

    `freeze` makes constants of variables before the first phase. `before_programs` sees the module
    while its kernels are still single nodes.
    """
    report = report or Report(target.name)
    packed = {graph.name for graph in module.graphs() if unpacking.unpack(graph)}
    report.ops_before += count_ops(module.graphs())
    barred = barred_functions(module)
    if origin is Origin.XLA_TRACE:
        barred = dict.fromkeys(["", *module.functions], JIT_COMPILE)
    elif freeze:
        freeze(report)
    module.main.is_fetched_by_name = origin is Origin.FILE
    _mark_device_span(module, origin)
    _lower(module, target, origin, barred, report, rebuilds_loops)

    is_edited = bool(module.changed)
    module.link_bodies()
    for graph in [graph for graph in module.graphs() if graph.name in packed]:
        if unpacking.unpack(graph):  # it has been restored
            pipeline.infer_shapes(graph)
        module.changed.add(graph)
    sharing.drop_unused(module)
    report.ops_after += count_ops(module.graphs())
    report.error, report.outliers = target.calibration.error, target.calibration.outliers
    if before_programs:
        before_programs(report)
    if target.has_library and not target.calibration.is_trial:
        module.main.is_fetched_by_name = origin is Origin.FILE  # it may have been restored
        _mark_device_span(module, origin)
        _schedule(module, target, barred, report)
    if packed and not is_edited:
        module.reset()
    return report


def count_ops(graphs: Iterable[Graph]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for graph in graphs:
        counts.update(node.op for node in graph.nodes.values())
        counts.subtract(node.op for node in graph.arguments)
    return +counts


def _callers_first(module: Module) -> list[Graph]:
    functions = reversed(module.reachable(sorted(module.functions, reverse=True)))
    in_use = {*module.graphs()}
    return [
        graph for graph in [module.main, *map(module.functions.get, functions)] if graph in in_use
    ]


def _callees(module: Module, graphs: Iterable[Graph]) -> set[str]:
    nodes = (node for graph in graphs for node in graph.nodes.values())
    return {name for node in nodes for name in module.callees(node)}


def _lower(
    module: Module,
    target: Target,
    origin: Origin,
    barred: Mapping[str, Decline],
    report: Report,
    rebuilds_loops: bool,
) -> None:
    """Runs all the phases but the last. Callers come first, so that a rule for a whole loop sees
    its body as it was written."""
    was_called, is_called = _callees(module, _callers_first(module)), set[str]()
    stale: set[Graph] = set()
    if origin in (Origin.TRACE, Origin.FILE):
        stale = recorded_shapes.drop_stale(module, KERNEL_OPS, traced=origin is Origin.TRACE)
    if target.has_library and rebuilds_loops:
        _rebuild_loops(module, target, barred.keys() | {graph.name for graph in stale}, report)
    graphs = _callers_first(module)
    was_called |= _callees(module, graphs)
    wanted = {*KERNELS, *LOOPS, *PATTERN_OPS, *(op for rule in target.rules for op in rule.ops)}
    chosen, folded = set(), Counter[Graph]()
    for graph in [graph for graph in graphs if graph.name not in barred]:
        inlining.apply(graph, target, module.definitions)
        if graph is module.main or any(node.op in wanted for node in graph.nodes.values()):
            chosen.add(graph)
            report.refusals += (problems := pipeline.infer_shapes(graph, afresh=graph in stale))
            while not problems and (count := conditionals.fold(graph)):
                folded[graph] += count
                problems = pipeline.infer_shapes(graph, afresh=True)
    _mark_training(module, graphs[1:] if origin is Origin.FILE else graphs, graphs)
    exactness.mark(graphs, lambda node: [module.functions[name] for name in module.callees(node)])

    # What a rebuilt loop leaves unread is known only after its body's phases, so it goes first.
    for graph in sorted(graphs, key=lambda graph: not graph.is_rebuilt):
        is_dropped = graph.name in was_called and graph.name not in is_called  # inlined or fused
        if is_dropped and not graph.is_rebuilt:
            module.retire(graph)
            continue
        if reason := barred.get(graph.name):
            refuse_all(graph, reason, report)
        elif graph in chosen and _lower_one(module, graph, target, report):
            report.simplifications += Counter({"fold-conditional": folded[graph]})
            if graph in stale:
                text = "the recorded shapes may not follow from the inputs', so only ranks are used"
                report.refusals.append(Refusal("shapes", "", "", "stale-shapes", text, graph.name))
        is_called |= _callees(module, [module.functions.get(graph.name, module.main)])


def _rebuild_loops(module: Module, target: Target, skipped: Container[str], report: Report) -> None:
    for graph in _callers_first(module):
        is_whole = graph.name not in skipped and rebuilding.loops_in(graph)
        if is_whole and not pipeline.infer_shapes(graph):
            run = Run(graph, target)
            if rebuilding.apply(module, run):
                module.changed.add(graph)
            report.simplifications += run.report.simplifications + run.engine.fired
            reporting.record_failures(run)
            report.refusals += run.report.refusals
            report.declined_fusions += run.report.declined_fusions


def _mark_training(module: Module, callers: Sequence[Graph], graphs: Sequence[Graph]) -> None:
    """A stored model's top-level graph calls every signature, so it is not among the `callers`."""
    for graph in graphs:
        training.mark(graph)
    calls = [node for graph in callers for node in graph.nodes.values() if node.in_training]
    for name in module.reachable(name for node in calls for name in module.callees(node)):
        for node in module.functions[name].nodes.values():
            node.in_training = True


def _lower_one(module: Module, graph: Graph, target: Target, report: Report) -> bool:
    """Returns whether the graph changed."""
    was_rewritten = any(node.op in KERNEL_OPS for node in graph.nodes.values())
    part = pipeline.rewrite(graph, target)
    # Tidying alone is no reason to touch a function, or a graph that was rewritten before.
    tidied = part.simplifications and graph is module.main and not was_rewritten
    if part.rewrites or part.conversions or tidied or graph in module.changed:
        module.changed.add(graph)
        report.rewrites += part.rewrites
        report.conversions += part.conversions
        report.layers += part.layers
        report.declined_fusions += part.declined_fusions
        report.simplifications += part.simplifications
    else:
        module.restore(graph)
        report.declined_fusions += [x for x in part.declined_fusions if x.rule in _ALWAYS_REPORTED]
    report.refusals += part.refusals
    return graph in module.changed


def _may_span_devices(module: Module, origin: Origin) -> bool:
    """An op runs where its variables lie, so one op cannot take variables from two devices."""
    if origin is Origin.FILE:
        return len({n.device for n in module.main.nodes.values() if n.op == "VarHandleOp"}) > 1
    # Grappler's graphs have been placed, so each node names its device.
    return origin is not Origin.GRAPPLER and len(tf.config.list_logical_devices()) > 1


def _mark_device_span(module: Module, origin: Origin) -> None:
    may_span_devices = _may_span_devices(module, origin)
    for graph in module.graphs():
        graph.may_span_devices = may_span_devices


def _schedule(module: Module, target: Target, barred: Container[str], report: Report) -> None:
    graphs = _callers_first(module)
    was_called, parts = _callees(module, graphs), {}
    for graph in reversed(graphs):
        bodies = [body for node in graph.nodes.values() for body in node.bodies.values()]
        nodes = (node for each in [graph, *bodies] for node in each.nodes.values())
        has_kernels = graph.is_rebuilt or any(node.op in LIBRARY_OPS for node in nodes)
        if graph.name not in barred and has_kernels:
            if graph not in module.changed:
                pipeline.infer_shapes(graph)
            parts[graph] = pipeline.rewrite(graph, target, [pipeline.SCHEDULE])
            module.changed |= {graph} if parts[graph].programs else set()
    is_called: set[str] = set()
    for graph in graphs:
        if graph.name in was_called and graph.name not in is_called:  # its loop is one op now
            module.retire(graph)
            continue
        is_called |= _callees(module, [graph])
        if graph in parts:
            report.programs += parts[graph].programs
            report.splits += parts[graph].splits
            report.refusals += parts[graph].refusals


def refuse_all(graph: Graph, reason: Decline, report: Report) -> None:
    report.refusals += [
        Refusal("select", node.name, node.op, reason.code, reason.text, graph.name)
        for node in graph.nodes.values()
        if node.op in KERNELS
    ]


def barred_functions(module: Module) -> dict[str, Decline]:
    roots: dict[Decline, list[str]] = {JIT_COMPILE: []}
    for name, definition in module.definitions.items():
        if is_compiled(definition.attr):
            roots[JIT_COMPILE].append(name)
    for graph in module.graphs():
        for node in graph.nodes.values():
            for callee in module.callees(node):
                if is_compiled(node.attrs):
                    roots[JIT_COMPILE].append(callee)
                elif not on_cpu(node):
                    reason = Decline("device", f"its function is called on {node.device}")
                    roots.setdefault(reason, []).append(callee)
    return {name: reason for reason, names in roots.items() for name in module.reachable(names)}
