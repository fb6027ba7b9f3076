"""Finds the ops that depend only on weights and sizes, and makes one kernel of each group.

They are marked early, so that no rule gives them a kernel. They are replaced only after the rules
for blocks, since attention must still see that a mask is causal.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops, sizes
from ...graph.families import CONVOLUTIONS, POOLS, RESHAPES
from ...graph.ir import Graph, Node, Value
from ...graph.walks import reach
from ...targets import blocked
from ...targets.gates import reason_to_stay_stock
from ..elementwise.formulas import is_large
from ..family import Run
from . import lowering

_SIZES = ("Shape", "Size", "Rank", "ShapeN")
# These have a meaning beyond their values, or our own kernel is much faster than stock's.
_NEVER_KEPT = (
    *"Switch Merge Enter Exit NextIteration LoopCond PyFuncStateless".split(),
    *(*ops.PLACEHOLDERS, *CONVOLUTIONS, *POOLS),
)
# These are cheap, and their results may be large. They are kept only on the way to another op.
_CHEAP = (*RESHAPES, *"Identity StopGradient Fill Tile BroadcastTo ZerosLike OnesLike".split())
# On live vectors, these are the arithmetic of batch norms, which kernels take as their epilogues.
_VECTOR_ARITHMETIC = tuple(
    "Add AddV2 Sub Mul RealDiv Neg Sqrt Rsqrt Reciprocal Square Cast".split()
)
_TYPES = (tf.float32, tf.int32, tf.int64, tf.int8, tf.uint8, tf.bool)

# The nodes whose results, and whose places in control flow, a value depends on besides weights.
Sources = frozenset[Node]


def _is_number(value: Value) -> bool:
    dtype = value.dtype
    is_plain = dtype is not None and dtype == dtype.base_dtype and not dtype.is_quantized
    return is_plain and (dtype.is_numeric or dtype.is_bool)  # type: ignore[union-attr]


def _is_pure(node: Node) -> bool:
    """A user's op may read a file or a clock without saying so, so only TensorFlow's count."""
    if not hasattr(tf.raw_ops, node.op) or node.op in _NEVER_KEPT or node.controls or node.fed:
        return False
    has_state = ops.definition(node.op).is_stateful or any(ops.called_functions(node.attrs))
    values = (*node.inputs, *node.outputs)
    return bool(node.inputs and node.outputs) and not has_state and all(map(_is_number, values))


def _sources_of_leaf(node: Node) -> Sources | None:
    if node.fed or not node.outputs or not _is_number(node.output):
        return None
    if node.op == "Const":
        return frozenset(node.controls)
    if node.op == "ReadVariableOp" and blocked.should_cache_packed_weights(node.output):
        is_first = not (node.controls or node.inputs[0].node.producers())
        return frozenset(() if is_first else [node])
    return frozenset([node]) if node.op in _SIZES else None


def _known(graph: Graph) -> tuple[dict[Node, Sources], set[Node]]:
    """The sources of each node that could be kept, and of what such nodes read; and those nodes."""
    sources: dict[Node, Sources] = {}
    candidates: set[Node] = set()
    sized: set[Node] = set()  # the arithmetic on shapes, which programs do themselves
    for node in graph.ordered():
        producers = node.data_producers()
        if (own := _sources_of_leaf(node)) is not None:
            sources[node] = own
            sized.update([node] * (node.op != "ReadVariableOp"))
        elif all(each in sources for each in producers) and _is_pure(node):
            is_size = sized.issuperset(producers) and sizes.contents(node.output) is not None
            is_movable = not (node.in_training or graph.is_pinned(node) or node.control_readers)
            if is_size or (is_movable and (node.is_memoized or not reason_to_stay_stock(node))):
                sources[node] = frozenset().union(*map(sources.__getitem__, producers))
                (sized if is_size else candidates).add(node)
    return sources, candidates


def _is_worth_keeping(node: Node, has_sources: bool) -> bool:
    if node.op in _CHEAP or any(value.dtype not in _TYPES for value in node.outputs):
        return False
    if node.is_weight and node.op in _VECTOR_ARITHMETIC:
        return node.output.shape is not None and any(n != 1 for n in node.output.shape[:-1])
    if node.op in ("StridedSlice", "Slice"):  # a fusion reads a part of a table where it lies
        return not has_sources and is_large(node.output)
    return True


def _chosen(graph: Graph) -> tuple[dict[Node, Sources], set[Node]]:
    sources, candidates = _known(graph)
    wanted = [node for node in candidates if _is_worth_keeping(node, bool(sources[node]))]
    return sources, {*reach(wanted, lambda node: candidates.intersection(node.data_producers()))}


def mark(run: Run) -> None:
    for node in _chosen(run.graph)[1]:
        node.is_memoized = run.gates.allows(node)


def keep(run: Run) -> None:
    """A group is connected, and has one set of sources. So it never has to wait for itself."""
    graph = run.graph
    if not any(node.is_memoized for node in graph.nodes.values()):
        return
    sources, chosen = _chosen(graph)
    order = [node for node in graph.ordered() if node in chosen and node.is_memoized]
    for node in graph.nodes.values():
        node.is_memoized = False
    left = {*order}

    def neighbours(node: Node) -> list[Node]:
        near = (n for n in (*node.data_producers(), *node.data_readers()) if n in left)
        return [n for n in near if (sources[n], n.device) == (sources[node], node.device)]

    for first in sorted(order, key=lambda node: len(sources[node])):  # inputs before readers
        if first in left:
            group = reach([first], neighbours).keys()
            left -= group
            nodes = [node for node in order if node in group]
            is_weight = not any(source.op in _SIZES for source in sources[first])
            if _has_stable_inputs(nodes):
                build = functools.partial(lowering.memo, nodes=nodes, is_weight=is_weight)
                run.engine.replace("memo", nodes, build, takes_name=False)


def keep_behind(run: Run, weights: Sequence[Value]) -> None:
    """Keeps just what these values are made from, for a rule that runs before the rest is kept."""
    behind = reach((value.node for value in weights if value.node.is_weight), Node.data_producers)
    for node in _chosen(run.graph)[1].intersection(behind) if behind else ():
        node.is_memoized = run.gates.allows(node)
    keep(run)


def _has_stable_inputs(nodes: list[Node]) -> bool:
    """Whether the kernel can tell a large input by its address, and a program can carry all."""
    inside = {*nodes}
    inputs = [value for node in nodes for value in node.inputs if value.node not in inside]
    results = [v for node in nodes for v in node.outputs if any(r not in inside for r, _ in v.uses)]
    is_stable = all(
        blocked.has_stable_buffer(v) or v.node.op == lowering.MEMO or sizes.contents(v) is not None
        for v in inputs
    )
    return is_stable and bool(results) and all(value.dtype in _TYPES for value in results)
