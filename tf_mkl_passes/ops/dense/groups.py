"""Joins dense layers into one kernel: attention's projections, and small layers side by side."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import tensorflow as tf

from ...graph import shapes
from ...graph.families import RESHAPES
from ...graph.ir import Graph, Node, Value
from ...rewriting.engine import one_for_one
from ...rewriting.loops import have_effects
from ..family import Run
from .lowering import DENSE, dense_kernel, is_float_dense, layers_of

# A larger layer keeps the threads busy by itself.
_MOST_WEIGHTS = 1 << 17


# These may lie between a projection and its attention, for heads, caches and rotary embeddings.
_MOST_STEPS = 8


def _can_join(node: Node, graph: Graph) -> bool:
    is_new = is_float_dense(node) and node.rule and node.attr("layers") == 1
    is_new = is_new and not node.generates  # those are joined once their weights are in blocks
    return bool(is_new) and not (node.controls or node.control_readers or graph.is_pinned(node))


def _join(run: Run, rule: str, nodes: Sequence[Node]) -> None:
    layers = [layer for node in nodes for layer in layers_of(node)]
    if len(nodes) > 1:
        run.engine.replace(rule, nodes, lambda b: one_for_one(nodes, dense_kernel(b, layers)))


def _layer_behind(value: Value) -> Node | None:
    level = [value.node]
    for _ in range(_MOST_STEPS):
        if layer := next((node for node in level if node.op == DENSE), None):
            return layer
        inputs = (v for node in level for v in node.inputs[: 1 if node.op in RESHAPES else None])
        level = [*dict.fromkeys(v.node for v in inputs if v.dtype == value.dtype and v.rank)]
    return None


def join_projections(run: Run, values: Sequence[Value]) -> None:
    """Joins the layers on one input that these values come from."""
    found = dict.fromkeys(filter(None, map(_layer_behind, values)))
    nodes = [node for node in found if _can_join(node, run.graph)]
    _join(run, "projections", [node for node in nodes if node.inputs[0] is nodes[-1].inputs[0]])


def _is_sibling(node: Node, graph: Graph) -> bool:
    if not _can_join(node, graph) or node.in_training or node.inputs[0].rank != 2:
        return False
    return (shapes.size(node.inputs[1]) or _MOST_WEIGHTS + 1) <= _MOST_WEIGHTS


def join_siblings(run: Run) -> None:
    """Joins small layers at one depth, as towers and experts have.

    They must need the same feeds or serve the same outputs, so that a caller who fetches only one
    has no more to feed. In TensorFlow 1 control flow, one might be in a branch that is not taken.
    """
    names = [node.op for node in run.graph.nodes.values()]
    if names.count(DENSE) < 2 or "Switch" in names or run.narrows:
        return
    graph, order = run.graph, run.graph.ordered()
    depth: dict[Node, int] = {}
    feeds: dict[Node, int] = {}  # a bit for each
    for bit, node in enumerate(order):
        before = [each for each in node.producers() if each in depth]
        depth[node] = max((depth[each] + (each.op == DENSE) for each in before), default=0)
        is_handle = any(value.dtype == tf.resource for value in node.outputs)
        feeds[node] = (not is_handle and (node.fed or have_effects([node]))) << bit
        for each in before:
            feeds[node] |= feeds[each]
    outputs: dict[Node, int] = defaultdict(int)
    for bit, node in reversed([*enumerate(order)]):
        for reader in node.readers():
            outputs[node] |= 1 << bit if reader is graph.sink else outputs[reader]

    layers = [node for node in order if _is_sibling(node, graph)]
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in layers:
        attrs = sorted((name, value.SerializeToString()) for name, value in node.attrs.items())
        groups[depth[node], node.device, *attrs].append(node)
    for group in groups.values():
        for shared in (outputs, feeds):
            for key in dict.fromkeys(shared[node] for node in group):
                alike = [node for node in group if shared[node] == key and node in graph]
                _join(run, "siblings", alike)
