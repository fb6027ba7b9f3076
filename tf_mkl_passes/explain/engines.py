"""What really runs each node of a rewritten graph, on this machine."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..base.errors import Error
from ..base.report import Report, Rewrite
from ..graph.protos import RULE, SHAPES, shape_of, split_name
from ..kernels import plans
from ..ops import KERNEL_OPS, LAYOUT_OPS, LIBRARY_OPS, NATIVE_OPS
from ..targets.metadata import RECONCILE, TO_PLAIN
from ..verify.profile import NodeTime, endings

# The keys are stable: the JSON report has them.
ENGINES = {
    "own": "own loops",
    "onednn": "oneDNN's primitive",
    "library": "own loops or oneDNN's primitive",
    "native": "TensorFlow's oneDNN kernel",
    "rule": "a stock op from your rule",
    "stock": "stock TensorFlow",
    "conversion": "layout conversion",
}
_RENAMED = re.compile(r"_mkl_[0-9a-f]{12}$")


@dataclasses.dataclass(frozen=True)
class Route:
    """An op, the engine that runs it, and that in words, with the algorithm if there is one."""

    op: str
    engine: str
    text: str


@dataclasses.dataclass(frozen=True)
class NodeRoute:
    node: str
    function: str  # as the rewritten graph names it
    route: Route
    rewrite: Rewrite | None


def by_op_alone(op: str) -> Route:
    if op in (TO_PLAIN, RECONCILE):
        engine = "conversion"
    else:
        engine = "library" if op in LIBRARY_OPS else "native" if op in NATIVE_OPS else "stock"
    return Route(op, engine, ENGINES[engine])


def any_of(routes: Iterable[Route]) -> Route:
    """Merges the routes of nodes of one op that the profile cannot tell apart."""
    first, *others = distinct = [*dict.fromkeys(routes)]
    agree = all(route.engine == first.engine for route in others)
    engine = first.engine if agree else by_op_alone(first.op).engine
    return Route(first.op, engine, "; or ".join(route.text for route in distinct))


def original_name(function: str) -> str:
    return _RENAMED.sub("", function)


def of_nodes(graph_def: Any, report: Report) -> list[NodeRoute]:
    rewrites = {(original_name(r.function), r.node, r.op): r for r in report.rewrites}
    users_rules = sorted({r.rule for r in report.rewrites if r.op not in KERNEL_OPS})
    functions = {f.signature.name: f.node_def for f in graph_def.library.function}
    found = []
    for function, nodes in {"": graph_def.node, **functions}.items():
        by_name = {node.name: node for node in nodes}
        has_blocks = any(n.op in LAYOUT_OPS and _attr(n, "channel_blocked", "b") for n in nodes)
        for node in nodes:
            route = by_op_alone(node.op)
            rewrite = rewrites.get((original_name(function), node.name, node.op))
            if route.engine == "library":
                shapes = rewrite.input_shapes if rewrite else [*_recorded_shapes(node, by_name)]
                route = _planned(node, shapes)
            elif route.engine == "conversion":
                work = _planned(node, []).text if has_blocks else "nothing, since tensors are plain"
                inputs = (by_name.get(name.partition(":")[0]) for name in node.input)
                if types := sorted({*filter(None, map(_narrow_output, inputs))}):
                    work = f"{types[0]} to float32" + ", unless both sides match" * (
                        node.op == RECONCILE
                    )
                route = Route(node.op, route.engine, f"{route.text}: {work}")
            elif route.engine == "stock":
                if names := [name for name in users_rules if _was_made_by(node, name)]:
                    route = Route(node.op, "rule", f"{ENGINES['rule']} {' and '.join(names)}")
                else:
                    rewrite = None  # a rule's result may be one of its inputs
            found.append(NodeRoute(node.name, function, route, rewrite))
    return found


def _attr(node: Any, name: str, field: str) -> Any:
    """Indexing alone would add the attribute."""
    return getattr(node.attr[name], field) if name in node.attr else None


def _narrow_output(node: Any) -> str | None:
    name = (node and _attr(node, "output_type", "s")) or b"float32"
    return None if name == b"float32" else name.decode()


def _was_made_by(node: Any, rule: str) -> bool:
    makers = (_attr(node, RULE, "s") or b"").decode(errors="replace")
    return f" + {rule} + " in f" + {makers} + "


def _recorded_shapes(node: Any, by_name: dict[str, Any]) -> Iterator[plans.Shape]:
    """Yields the input shapes of a kernel from an earlier rewrite.

    Only its constants and its plain inputs still have a shape.
    """
    for name in node.input:
        producer_name, index = split_name(name)
        producer = by_name.get(producer_name.partition(":")[0])
        if producer is None or index < 0:
            yield None
        elif tensor := producer.op == "Const" and _attr(producer, "value", "tensor"):
            yield shape_of(tensor.tensor_shape)
        elif declared := producer.op == "Placeholder" and _attr(producer, "shape", "shape"):
            yield shape_of(declared) or None  # old graphs write an unknown shape as a scalar's
        else:
            listed = _attr(producer, SHAPES, "list")
            yield shape_of(listed.shape[0]) if listed and len(listed.shape) == 1 else None


def _planned(node: Any, shapes: Sequence[plans.Shape]) -> Route:
    try:
        plan = plans.plan(node, shapes)
    except Error as error:
        return Route(node.op, "library", f"{ENGINES['library']}; there is no plan: {error}")
    may_use_own = any(f"{ENGINES['own']}: " in route for route in plan.routes)
    engine = "own" if not plan.may_use_onednn else "library" if may_use_own else "onednn"
    return Route(node.op, engine, str(plan))


def seconds_by_route(nodes: Iterable[NodeRoute], times: Iterable[NodeTime]) -> dict[Route, float]:
    named, by_op = defaultdict(list), defaultdict(list)
    for node in nodes:
        named[node.node, node.route.op].append(node.route)
        by_op[node.route.op].append(node.route)
    seconds: dict[Route, float] = defaultdict(float)
    for entry in times:
        keys = ((name, entry.op) for name in endings(entry.node))
        routes = next((named[key] for key in keys if key in named), None)
        if routes is None and entry.op in LIBRARY_OPS:  # Grappler renamed it
            routes = by_op[entry.op]
        seconds[any_of(routes) if routes else by_op_alone(entry.op)] += entry.seconds
    return dict(seconds)
