"""Runs each tree of element-wise ops as one kernel, and in a training step its channel sums too.

Batch norms, their gradients and optimizers are such trees, however a library spells them. Each
value that anything else reads is the root of one. A cheap value that several roots need is
computed again by each, which costs less than storing it.
"""

import dataclasses
import math
from collections.abc import Collection, Container, Iterable

import tensorflow as tf

from ...base.config import AllowList
from ...graph import sizes
from ...graph.families import ACTIVATION_GRADIENTS
from ...graph.ir import Exactness, Graph, Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import op
from ...targets.gates import reason_to_stay_stock
from ...targets.table import LAYOUT_OPS, LIBRARY_OPS, OVERHEAD_BOUND
from ..family import Run
from . import lowering
from .lowering import Leaf
from .steps import CURVES, STEPS, Step

_EXPANSIONS = ("Tile", "BroadcastTo")
_REDUCTIONS = {"Sum": "Sum", "BiasAddGrad": "Sum", "Mean": "Mean"}
_FEWEST_ELEMENTS = 2048
_MOST_STEPS = 24
_MOST_SHARED_READS = 2


def is_large(value: Value) -> bool:
    if value.shape is None or value.shape.count(None) > 1:
        return True
    return math.prod(32 if size is None else size for size in value.shape) >= _FEWEST_ELEMENTS


def is_valid_bias(x: Value, bias: Value) -> bool:
    """Whether a BiasAdd is sure not to refuse what a plain sum would broadcast."""
    return (x.rank or 0) >= 2 and sizes.of(bias) == sizes.of(x)[-1:]


def is_channel_sum(node: Node) -> bool:
    """Whether it sums or averages a large tensor over all axes but the last."""
    if node.op not in _REDUCTIONS:
        return False
    x, *axes = node.inputs
    if not is_large(x) or (x.rank or 0) < 2 or not all(v.is_constant for v in axes):
        return False
    leading = [*range((x.rank or 0) - 1)]
    return all(sorted(v.node.array.ravel().tolist()) == leading for v in axes)


@dataclasses.dataclass
class Trees:
    """Decides which nodes are computed inside their readers."""

    allowed: AllowList
    nodes: Container[Node]  # those that may be part of a formula
    any_size: Container[Node] = ()  # those that are worth a kernel even if small or alone
    inner: dict[Node, tuple[int, set[Value]]] = dataclasses.field(default_factory=dict)

    def takes(self, node: Node) -> bool:
        if node.op not in (*STEPS, *_EXPANSIONS, *_REDUCTIONS) or node.op not in self.allowed:
            return False
        if (
            node not in self.nodes
            or node.attr("T") != tf.float32
            or node.fed
            or reason_to_stay_stock(node)
        ):
            return False
        if node.attr("data_format", "NHWC") != "NHWC":
            return False
        if not node.in_training and (node.is_weight or node.op in _REDUCTIONS):
            return False
        if node.op in CURVES and Exactness.VALUES in node.exactness:
            return False
        if node.op == "AddN" and not 1 < len(node.inputs) <= _MOST_STEPS:
            return False
        if node.op == "BiasAdd" and not is_valid_bias(*node.inputs):
            return False
        if node.op in _EXPANSIONS:
            return node.inputs[1].dtype == tf.int32
        if node.op not in _REDUCTIONS:
            return node in self.any_size or is_large(node.output)
        return is_channel_sum(node)

    def absorb(self, node: Node) -> bool:
        """Marks the node as inner, if all its readers can compute it and that is worth it."""
        readers = [reader for reader, _ in node.output.uses]
        if node.op in _REDUCTIONS or node.controls or node.control_readers:
            return False
        if not all(
            self.takes(r) and r.op not in _EXPANSIONS and r.device == node.device for r in readers
        ):
            return False
        steps, reads = 1, set[Value]()
        for value in node.inputs[: 1 if node.op in _EXPANSIONS else None]:
            more, theirs = self.inner.get(value.node, (0, {value} if is_large(value) else set()))
            steps, reads = steps + more, reads | theirs
        if steps > _MOST_STEPS or (len({*readers}) > 1 and len(reads) > _MOST_SHARED_READS):
            return False
        self.inner[node] = steps, reads
        return True


class _Formula:
    """Lists the leaves and the steps of one tree."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self._leaves: list[Leaf] = []
        self._steps: list[Step] = []
        self._same_shapes: list[int] = []  # the steps that must not broadcast
        self._operands: dict[Value, Leaf | Step] = {}

    def _operand(self, value: Value) -> Leaf | Step:
        if value not in self._operands:
            node, is_inner = value.node, value.node in self._trees.inner
            if is_inner and node.op not in _EXPANSIONS:
                self._operands[value] = self._compute(node)
            else:
                leaf = Leaf(node.inputs[0], node.op, node.inputs[1]) if is_inner else Leaf(value)
                self._leaves.append(leaf)
                self._operands[value] = leaf
        return self._operands[value]

    def _compute(self, node: Node) -> Leaf | Step:
        result, *others = map(self._operand, node.inputs)
        is_strict = node.op in ("AddN", *ACTIVATION_GRADIENTS)
        is_checked = is_strict and not all(sizes.same(node.inputs[0], v) for v in node.inputs)
        for other in others or [result]:
            self._same_shapes += [len(self._steps)] * is_checked
            self._steps.append(result := Step(STEPS[node.op], (result, other)))
        return result

    def build(self, root: Node, b: Builder) -> Value:
        reduction = _REDUCTIONS.get(root.op, "None")
        self._compute(root) if reduction == "None" else self._operand(root.inputs[0])
        attrs = {"reduction": reduction, "keep_dims": root.attr("keep_dims", False)}
        return lowering.formula(
            b, self._leaves, self._steps, same_shapes=self._same_shapes, **attrs
        )


@rule("formula", op((*STEPS, *_EXPANSIONS, *_REDUCTIONS), ...))
def formula(trees: Trees, node: Node) -> Result:
    if not trees.takes(node) or trees.absorb(node) or node.op in _EXPANSIONS:
        return None
    saves_a_pass = any(value.node in trees.inner for value in node.inputs)
    if saves_a_pass or node in trees.any_size or node.op in (*_REDUCTIONS, *ACTIVATION_GRADIENTS):
        return lambda b: _Formula(trees).build(node, b)
    return None


def _fuse(run: Run, nodes: Iterable[Node], any_size: Container[Node] = ()) -> None:
    if chosen := set(nodes):
        run.engine.sweep([formula], trees=Trees(AllowList(run.target.config), chosen, any_size))


def fuse_in_training(run: Run) -> None:
    """Fuses formulas where a gradient flows, before single ops can take a batch norm's parts."""
    _fuse(run, (node for node in run.graph.nodes.values() if node.in_training))


def fuse_at_inference(run: Run) -> None:
    if run.target.fuses_formulas:
        nodes = (node for node in run.graph.nodes.values() if not node.in_training)
        _fuse(run, nodes, overhead_bound(run.graph))


def overhead_bound(graph: Graph) -> Collection[Node]:
    """The nodes around embedding lookups, up to any convolution. Their number decides the time."""

    def cheap(nodes: Iterable[Node]) -> list[Node]:
        return [n for n in nodes if n.op not in LAYOUT_OPS and not n.in_training and n in graph]

    lookups = cheap(node for node in graph.nodes.values() if node.op in OVERHEAD_BOUND)
    after = reach(lookups, lambda node: cheap(node.data_readers()))
    return reach(after, lambda node: cheap(node.data_producers()))


def between_kernels(graph: Graph) -> set[Node]:
    """The nodes on a way from one kernel to another, where a stock op would split a program."""
    kernels = [n for n in graph.nodes.values() if n.op in LIBRARY_OPS and not n.is_weight]
    before = reach([*kernels, *[graph.sink] * graph.is_loop_body], Node.data_producers)
    after = before if kernels and graph.is_loop_body else reach(kernels, Node.data_readers)
    return before.keys() & after.keys()


def fuse_between_kernels(run: Run) -> None:
    between = between_kernels(run.graph)
    _fuse(run, between, between)
