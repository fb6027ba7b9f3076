"""Chooses the ops that go into each fusion.

No pattern is matched. A region starts at a result and takes in each op that only the region reads.
It also takes a copy of any view that others read, since a view costs nothing there. The kernel
works out for itself, from the shapes of a call, which of the ops can share a loop.
"""

import functools
import heapq
from collections.abc import Collection, Container, Iterable

import tensorflow as tf

from ...graph.ir import Node
from ...graph.walks import reach
from ...targets.gates import reason_to_stay_stock
from ..dropout.lowering import DROPOUT_MASK
from ..elementwise.formulas import between_kernels, is_channel_sum, is_large
from ..family import Run
from . import lowering, steps
from .lowering import Region
from .recomputing import split_long_softmax, worth_recomputing

_MOST_STEPS = 96
# Other kernels run these as well, in any combination.
_HAVE_KERNELS = (*steps.RENUMBERINGS, *steps.ARITHMETIC, *steps.KERNEL_STEPS, "Softmax")
# One of these alone is as fast in stock TensorFlow.
_PLAIN_COPIES = (*steps.SLICES, *steps.JOINS, *steps.EXPANSIONS, "Cast")
# Programs run these for small tensors.
_PROGRAM_STEPS = ("StridedSlice", "ConcatV2", "Pack")


def _holds_attention(nodes: Collection[Node]) -> bool:
    """Whether a softmax, or an exponential as in one, lies between two products."""
    products = [node for node in nodes if node.op in steps.PRODUCTS]
    after = reach(products, lambda node: (n for n in node.data_readers() if n in nodes))
    before = reach(products, lambda node: (n for n in node.data_producers() if n in nodes))
    between = after.keys() & before.keys()
    return any(node.op in ("Softmax", "Exp") for node in between)


def _repeats_along_rows(node: Node) -> bool:
    """Whether it repeats one number for each row of a large result, which a formula does slowly."""
    is_wide = is_large(node.output) and node.output.channels != 1
    columns = (value for value in steps.tensor_inputs(node) if value.channels == 1)
    return is_wide and any({*(value.shape or ())} != {1} for value in columns)


class _Finder:
    def __init__(self, run: Run, in_training: bool) -> None:
        self._run, self._between_kernels = run, between_kernels(run.graph)
        self._in_training = in_training
        self._name_results_of_splits()
        self.position = {node: i for i, node in enumerate(run.graph.ordered())}
        taken = [node for node in self.position if self.takes(node)] if in_training else []
        self._recomputed = worth_recomputing(taken)

    def _name_results_of_splits(self) -> None:
        """A fusion has one result, so each part of a split needs a node of its own to start at."""
        engine = self._run.engine
        splits = [node for node in self._run.graph.nodes.values() if node.op in steps.SPLITS]
        for split in splits:
            is_wanted = split in self._between_kernels and split.output.dtype == tf.float32
            if not (is_wanted and self.takes(split)) or self._run.graph.is_pinned(split):
                continue
            for value in split.outputs:
                if uses := [use for use in value.uses if not self.takes(use[0])]:
                    engine.reroute(uses, engine.builder(split).op("Identity", [value], value.shape))

    def takes(self, node: Node) -> bool:
        if node.fed or node.in_training != self._in_training or not steps.is_step(node):
            return False
        if node.is_weight and not node.in_training:
            return False
        is_allowed = node.op in (*steps.KERNEL_STEPS, *steps.RENUMBERINGS)
        return (is_allowed or self._run.gates.allows(node)) and not reason_to_stay_stock(node)

    def _is_private(self, node: Node, root: Node) -> bool:
        """Whether only its edges of data tie the node to the graph."""
        is_tied = node.controls or node.control_readers or self._run.graph.is_pinned(node)
        return not (is_tied or node.fed) and node.device == root.device

    def _is_free_to_copy(self, node: Node) -> bool:
        """A truth value that a fusion can compute needs its cast, since a result is a float."""
        if node in self._recomputed:
            return True
        if node.op not in ("Cast", "LogicalNot"):
            return node.op in (steps.RENUMBERINGS if self._in_training else steps.VIEWS)
        source = node.inputs[0].node
        is_stored = not self.takes(source) or source.op == DROPOUT_MASK
        return is_stored or self._is_free_to_copy(source)

    def _shapes_of(self, node: Node, root: Node) -> set[Node]:
        shapes = (n for n in node.data_readers() if n.op == "Shape" and n.output.dtype == tf.int32)
        return {shape for shape in shapes if self._is_private(shape, root)}

    def _grow(self, root: Node, left_out: Container[Node]) -> tuple[set[Node], set[Node]]:
        """Returns the nodes that only the region reads, and those that it copies."""
        owned, copied, seen = set[Node](), set[Node](), {root}
        pending = [(-self.position[root], root)]  # the latest comes first, so after all its readers
        while pending and len(owned) + len(copied) < _MOST_STEPS:
            _, node = heapq.heappop(pending)
            others = {*node.data_readers()} - owned - self._shapes_of(node, root)
            if node is root or (
                self._is_private(node, root) and not others and node not in left_out
            ):
                owned.add(node)
            elif self._is_free_to_copy(node) and not node.controls and node.device == root.device:
                copied.add(node)
            else:
                continue
            for producer in {value.node for value in steps.tensor_inputs(node)} - seen:
                seen.add(producer)
                if self.takes(producer):
                    heapq.heappush(pending, (-self.position[producer], producer))
        return owned, copied

    def _sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def region(self, root: Node) -> Region | None:
        """A value stays outside if its shape comes back in by ops that the kernel lacks."""
        left_out: set[Node] = set()
        while True:
            owned, copied = self._grow(root, left_out)
            if not self._is_worthwhile(inside := owned | copied):
                return None
            shapes = {shape for node in owned - {root} for shape in self._shapes_of(node, root)}
            size_steps, stuck = self._ways_back(owned, copied, shapes)
            if not stuck:
                break
            left_out |= {shape.inputs[0].node for shape in stuck}
        replaced = owned - {root} | shapes
        for node in reversed(self._sorted(size_steps)):
            if self._is_private(node, root) and {*node.readers()} <= replaced | {root}:
                replaced.add(node)
        return Region(
            steps=self._sorted(inside),
            shapes=self._sorted(shapes),
            size_steps=self._sorted(size_steps),
            replaced=[*self._sorted(replaced), root],
            is_attention=_holds_attention(inside),
        )

    def _ways_back(
        self, owned: set[Node], copied: set[Node], shapes: set[Node]
    ) -> tuple[set[Node], set[Node]]:
        """The arithmetic from these shapes to the region's sizes, and the shapes that reach the
        region in some other way. A copied node also stays outside, so a way may lead through it."""
        inside = owned | copied
        later = reach(shapes, lambda node: (n for n in node.readers() if n not in owned))

        def sources(node: Node) -> list[Node]:
            return [] if node in shapes else [n for n in node.producers() if n in later]

        sizes = [value.node for node in inside for value in steps.size_inputs(node)]
        arithmetic = reach((node for node in sizes if node in later), sources).keys() - shapes
        others = [v.node for n in inside for v in steps.tensor_inputs(n) if v.node not in inside]
        others += [control for node in inside for control in node.controls]
        others += [n for n in arithmetic if n not in self.position or not steps.is_size_step(n)]
        return arithmetic, shapes & reach((n for n in others if n in later), sources).keys()

    def _is_worthwhile(self, nodes: Collection[Node]) -> bool:
        working = [node for node in nodes if node.op not in steps.RENUMBERINGS]
        reasons = [node for node in working if node.op not in _HAVE_KERNELS]
        if self._in_training:
            if any(map(_repeats_along_rows, working)):
                return True
            reasons = [node for node in reasons if not is_channel_sum(node)]
        if len(working) > len(reasons) and all(node.op in steps.EXPANSIONS for node in reasons):
            return False  # a formula expands its own inputs

        def is_reason(node: Node) -> bool:
            would_split = node in self._between_kernels
            if not any(map(is_large, (*steps.tensor_inputs(node), node.output))):
                return would_split and node.op not in _PROGRAM_STEPS
            return would_split or len(working) > 1 or node.op not in _PLAIN_COPIES

        return any(map(is_reason, reasons)) or _holds_attention(nodes)


def fuse_in_training(run: Run) -> None:
    """This comes before the formulas, which get the batch norms and whatever else is left."""
    nodes = {node for node in run.graph.nodes.values() if node.in_training}
    if nodes and run.target.fuses_formulas:
        run.engine.sweep([split_long_softmax], run.gates, only=nodes)
        _fuse(run, in_training=True)


def fuse_at_inference(run: Run) -> None:
    _fuse(run, in_training=False)


def _fuse(run: Run, in_training: bool) -> None:
    """Readers come first, so that each fusion takes in all that it can."""
    if not run.target.fuses_formulas:
        return
    finder = _Finder(run, in_training)
    for root in reversed(finder.position):
        has_result = len(root.outputs) == 1 and root.output.dtype == tf.float32
        if root in run.graph and has_result and finder.takes(root):
            run.engine.attempt("fusion", root, _fuse_at, run, finder, root)


def _fuse_at(run: Run, finder: _Finder, root: Node) -> None:
    if region := finder.region(root):
        order = sorted(region.nodes, key=finder.position.__getitem__)
        build = functools.partial(lowering.fusion, region=region, order=order)
        rule = "attention" if region.is_attention else "fusion"
        run.engine.replace(rule, region.replaced, build, is_convex=True)
