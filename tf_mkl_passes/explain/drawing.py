"""Lays out graphs for the page. Graphlay places the nodes and routes the edges."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..base.config import PRECISIONS
from ..base.errors import first_line
from ..graph.folding import mark_weights
from ..graph.ir import Graph, Node
from ..graph.protos import RULE
from ..ops import LAYOUT_OPS
from ..ops.elementwise.lowering import VECTOR_MATH
from .engines import NodeRoute, by_op_alone

MOST_NODES = 3000
_PANEL_NODES = 16
_MOST_EDGES_IN = 4
_HEIGHT, _GAP, _CHARACTER = 30, 14, 6.4
_LAYOUT = {
    "direction": "topbottom",
    "routing": {"style": "diagonal"},
    "spacing": {
        "layer_gap": _GAP,
        "node_gap": _GAP,
        "isolated_gap": _GAP,
        "dummy_gap": 8,
        "stub": 4,
    },
}
_PATTERN_NODE = re.compile(r"\d+:([^\[,]+)((?:\[[^\]]*\])*),")


@dataclasses.dataclass
class Box:
    kind: str  # a key of ENGINES
    label: str
    detail: str = ""
    tooltip: str = ""
    layout_dependent: bool = False
    narrow: bool = False  # it computes in int8 or bfloat16, or gives a tensor of those
    x: float = 0
    y: float = 0

    @property
    def width(self) -> float:
        return 12 + _CHARACTER * max(len(self.label), 0.85 * len(self.detail))


@dataclasses.dataclass(frozen=True)
class Panel:
    caption: str
    boxes: Sequence[Box]
    lines: Sequence[Sequence[tuple[float, float]]]
    width: float
    height: float


class LayoutError(Exception):
    """Graphlay is not installed, or failed."""


def _layout(boxes: Sequence[Box], pairs: Iterable[tuple[int, int]]) -> Any:
    try:
        import graphlay  # only a picture needs it

        graph = graphlay.Graph()
        for box in boxes:
            graph.node(width=box.width, height=_HEIGHT)
        for source, reader in sorted(set(pairs)):
            if source != reader:
                graph.edge(source, reader)
        return graphlay.layout(graph, options=_LAYOUT)
    except Exception as error:
        raise LayoutError(f"they need the package graphlay ({first_line(error)})") from None


def _laid_out(caption: str, boxes: Sequence[Box], pairs: Iterable[tuple[int, int]]) -> Panel:
    layout = _layout(boxes, pairs)
    corner = layout.bounds["min"]

    def placed(point: Mapping[str, float]) -> tuple[float, float]:
        return point["x"] - corner["x"] + _GAP, point["y"] - corner["y"] + _GAP / 2

    for box, node in zip(boxes, layout.nodes, strict=True):
        box.x, box.y = placed(node["center"])
    lines = [[*map(placed, edge["points"])] for edge in layout.edges]
    right, bottom = placed(layout.bounds["max"])
    return Panel(caption, boxes, lines, right + _GAP, bottom + _GAP / 2)


def graph_panels(graph: Graph, routes: Mapping[str, NodeRoute]) -> list[Panel]:
    """The computing nodes in order of execution, a few at a time, so that any size can be read."""
    mark_weights(graph)
    hidden = ("NoOp", VECTOR_MATH)
    nodes = [n for n in graph.ordered() if not n.is_weight and n.op not in hidden]
    nodes = [n for n in nodes if not n.fed or any(not r.is_weight for r in n.readers())][
        :MOST_NODES
    ]
    numbers = {node: i for i, node in enumerate(nodes)}
    panels = []
    for start in range(0, len(nodes), _PANEL_NODES):
        boxes, pairs = [], []
        for i, node in enumerate(nodes[start : start + _PANEL_NODES]):
            inputs = sorted({numbers[v.node] for v in node.inputs if v.node in numbers})
            drawn = [n for n in inputs if start <= n < start + _PANEL_NODES]
            drawn = drawn[-2:] if len(inputs) > _MOST_EDGES_IN else drawn
            pairs += [(n - start, i) for n in drawn]
            boxes.append(
                _box(
                    node,
                    start + i,
                    [n for n in inputs if n not in drawn],
                    routes.get(node.name),
                )
            )
        caption = f"{start + 1} to {start + len(boxes)}" + (
            f" of {graph.name}" if graph.name else ""
        )
        panels.append(_laid_out(caption, boxes, pairs))
    return panels


def _box(node: Node, number: int, undrawn: Sequence[int], known: NodeRoute | None) -> Box:
    route = known.route if known else by_op_alone(node.op)  # a function's argument is no node
    sources = known.rewrite.sources if known and known.rewrite else ()
    details = [f"{len(sources)} nodes"] if len(sources) > 1 else []
    taken, given = (node.attr(f"{end}_type") for end in ("input", "output"))
    types = [name if name in PRECISIONS else "float32" for name in (taken, given)]
    if narrow := types != ["float32"] * 2:
        details.append(types[1] if types[1] != "float32" else f"{types[0]} to float32")
    if undrawn:
        details.append(f"from {undrawn[-1] + 1}" + (f" +{len(undrawn) - 1}" if undrawn[1:] else ""))
    tooltip = [node.name, node.op, f"Run by {route.text}"]
    if undrawn:
        tooltip.append("Also reads " + ", ".join(str(n + 1) for n in undrawn))
    if sources:
        tooltip += [f"Made by the rule {node.attr(RULE)} from:", *sources]
    label = re.sub("^_Mkl(Blocked|Native)?", "", node.op)
    texts = f"{number + 1} {label}", ", ".join(details), "\n".join(tooltip)
    return Box(route.engine, *texts, layout_dependent=node.op in LAYOUT_OPS, narrow=narrow)


def pattern_panel(caption: str, signature: str, kinds: Mapping[str, str]) -> Panel:
    """`kinds` has the engine of each op, where that is known."""
    nodes = _PATTERN_NODE.findall(signature)
    pairs = [
        (int(rank), i)
        for i, (_, links) in enumerate(nodes)
        for rank in re.findall(r"(\d+)\]", links)
    ]
    boxes = [Box(kinds.get(op, by_op_alone(op).engine), op, tooltip=signature) for op, _ in nodes]
    return _laid_out(caption, boxes, pairs)
