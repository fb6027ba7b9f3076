"""Computes each size once, from the earliest tensor that has it.

Libraries ask inner values for their shapes, to build masks, to reshape and to check themselves.
Each such reader would keep a value from being fused away, and costs a few ops on every call.
"""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...graph import shapes, sizes, symbols
from ...graph.families import RESHAPES, UNARY
from ...graph.ir import Graph, Node, Value
from ...graph.symbols import Number, Unknown
from ...graph.walks import reach
from ...ops.family import Run
from ...rewriting.editor import Editor
from ...rewriting.engine import Replacement, Result, rule
from ...rewriting.patterns import ANY, X, op, repeated
from ...rewriting.refusals import Decline
from ...targets.gates import reason_to_stay_stock
from .broadcast_sums import fold_broadcast_axes

_CONDITIONAL = Decline("control-edge", "it is placed elsewhere, or inside control flow")


_NEVER_REFUSE = (
    *UNARY,
    *RESHAPES,
    *"Identity Cast Transpose ZerosLike OnesLike Shape Size".split(),
)


def _is_true(value: Value) -> bool:
    node = value.producer("All", "Equal")
    if node and node.op == "Equal":
        a, b = map(sizes.contents, node.inputs)
        return a is not None and b is not None and a.tolist() == b.tolist()
    return _is_true(node.inputs[0]) if node else value.is_constant and bool(value.node.array.all())


@rule(
    "fill-like",
    op(("ZerosLike", "OnesLike"), X).where(lambda x: x.rank is not None and x.dtype == tf.float32),
)
def fill_like(node: Node, x: Value) -> Result:
    """Replaces `zeros_like` and `ones_like` by a fill, so that `x` is not run for its shape."""
    return lambda b: b.op(
        "Fill",
        [b.op("Shape", [x], (x.rank,)), b.constant(node.op == "OnesLike", np.float32)],
        x.shape,
        T=tf.float32,
    )


@rule(
    "drop-no-op",
    op("Reshape", repeated(X, lambda x: op(RESHAPES, x, ...).kept()), ANY).where(
        lambda node, x: sizes.same(x, node.output)
    ),
)
def drop_reshapes(x: Value) -> Result:
    return lambda b: x


def _made_of(unknown: Unknown) -> Sequence[Number]:
    return (
        (*unknown.wildcard.given, *unknown.wildcard.others) if unknown.wildcard else unknown.parts
    )


class _Rebuilder:
    def __init__(self, graph: Graph) -> None:
        self._editor = Editor(graph)
        self._sources: dict[Unknown, tuple[Value, int]] = {}  # a tensor, and the axis
        self._built: dict[object, Value] = {}

    def offer(self, value: Value) -> None:
        for axis, size in enumerate(sizes.of(value)):
            if (unknown := symbols.alone(size)) and not self.can_build(size):
                self._sources[unknown] = value, axis

    def can_build(self, number: Number) -> bool:
        return all(
            u in self._sources or (_made_of(u) and all(map(self.can_build, _made_of(u))))
            for monomial, _ in symbols.terms(number)
            for u in monomial
        )

    def can_replace(self, value: Value) -> bool:
        known = value.contents if value.dtype == tf.int32 else None
        return known is not None and all(map(self.can_build, known.flat))

    def build(self, beside: Node, array: np.ndarray) -> Value:
        """Builds the nodes that compute these symbolic sizes, as int32."""
        self._b = self._editor.builder(beside)
        result = self._tensor(array)
        self._editor.prune(n for n in self._b.made if n.op == "Const" and n is not result.node)
        return result

    def _op(
        self, name: str, inputs: Sequence[Value], shape: tuple[int | None, ...], **attrs: object
    ) -> Value:
        key = (name, *(v.node.array.tobytes() if v.is_constant else v for v in inputs), *attrs)
        if key not in self._built:
            self._built[key] = self._b.op(name, inputs, shape, **attrs)
        return self._built[key]

    def _tensor(self, array: np.ndarray) -> Value:
        if all(isinstance(n, int) for n in array.flat):
            return self._b.constant(array, np.int32)
        if array.ndim:
            parts = [self._tensor(np.array(part, object)) for part in array]
            return self._op("Pack", parts, array.shape, N=len(parts))
        addends = []
        for monomial, coefficient in symbols.terms(array.item()):
            factors = [*map(self._unknown, monomial)]
            factors += (
                [self._b.constant(coefficient, np.int32)] if coefficient != 1 or not factors else []
            )
            addends.append(functools.reduce(lambda *pair: self._op("Mul", pair, ()), factors))
        return functools.reduce(lambda *pair: self._op("AddV2", pair, ()), addends)

    def _wildcard(self, wildcard: symbols.Wildcard) -> Value:
        """The arithmetic of TensorFlow's Reshape, in which a 0 counts as 1 if it is asked for."""
        given, others = (self._tensor(np.array(numbers, object)) for numbers in wildcard[:2])
        zero, one = (self._b.constant(n, np.int32) for n in (0, 1))

        def product(vector: Value, least: Value) -> Value:
            return self._op(
                "Prod", [self._op("Maximum", [vector, least], vector.shape or ()), zero], ()
            )

        least = self._op("Sub", [one, self._op("Minimum", [product(others, zero), one], ())], ())
        return self._op("FloorDiv", [product(given, least), product(others, one)], ())

    def _unknown(self, unknown: Unknown) -> Value:
        if unknown.wildcard and unknown not in self._sources:
            return self._wildcard(unknown.wildcard)
        if unknown in self._sources:
            tensor, axis = self._sources[unknown]
            vector = self._op("Shape", [tensor], (tensor.rank or 0,))
        else:
            parts = [self._tensor(np.array([part], object)) for part in unknown.parts]
            vector, axis = (
                functools.reduce(lambda *two: self._op("BroadcastArgs", two, (1,)), parts),
                0,
            )
        bounds = [self._b.constant([n], np.int32) for n in (axis, axis + 1, 1)]
        return self._op("StridedSlice", [vector, *bounds], (), Index=tf.int32, shrink_axis_mask=1)


def _wanted(reader: Node, slot: int, array: np.ndarray) -> np.ndarray:
    """A Reshape works out a single unknown size by itself, if that drops no check."""
    unknown = [not isinstance(n, int) or n <= 0 for n in array.flat]
    if (reader.op, slot, array.ndim, sum(unknown)) != ("Reshape", 1, 1, 1):
        return array
    x = reader.inputs[0]
    fits = x.rank is not None and symbols.product(sizes.of(x)) == symbols.product(array.flat)
    return np.where(unknown, -1, array) if fits else array


def _unchecked_if_dropped(graph: Graph) -> set[Node]:
    """Finds the nodes that only a Shape or Size needs, but whose removal would lose a check."""

    def values_read(node: Node) -> list[Node]:
        return [*node.controls] if node.op in ("Shape", "Size") else node.producers()

    roots = [node for node in graph.nodes.values() if node.is_root]
    needed, found = reach([graph.sink, *roots], values_read), set[Node]()
    for node in [node for node in graph.ordered() if node not in needed]:
        is_safe = node.op in _NEVER_REFUSE and not node.checks_sizes
        may_refuse = not is_safe and not all(value.is_static for value in node.inputs)
        if may_refuse or not found.isdisjoint(node.producers()):
            found.add(node)
    return found


def _rebuild(graph: Graph, nodes: Sequence[Node]) -> None:
    rebuilder, computed = _Rebuilder(graph), dict[Node, None]()
    editor, checks = Editor(graph), _unchecked_if_dropped(graph)
    for node in nodes:
        if node.fed and node.outputs:
            rebuilder.offer(node.output)
    for node in nodes:
        if node.op == "Shape" and not node.controls:
            # That one is read anyway. A Pad's input is stored even if the Pad is fused away.
            padding = node.inputs[0].producer("Pad", "PadV2")
            rebuilder.offer((padding or node).inputs[0])
        derived = node.op in ("Shape", "Size") or any(v.node in computed for v in node.inputs)
        keeps_a_check = node.op in ("Shape", "Size") and node.inputs[0].node in checks
        is_free = not (node.fed or node.controls or graph.is_pinned(node) or keeps_a_check)
        if derived and is_free and node.outputs and all(map(rebuilder.can_replace, node.outputs)):
            computed[node] = None
            continue
        for slot, value in enumerate(node.inputs):
            if value.node in computed and value.contents is not None:
                new = rebuilder.build(value.node, _wanted(node, slot, value.contents))
                editor.reroute([(node, slot)], new)
    editor.prune(computed)


def apply(run: Run) -> None:
    graph = run.graph
    if not shapes.trace_sizes(graph):  # again, with the constants that have been folded
        return
    # In TensorFlow 1 control flow, a shape also says whether its branch is live.
    switches = [
        node for node in graph.nodes.values() if node.op in ("Switch", "RefSwitch", "Enter")
    ]
    conditional = reach(switches, Node.readers)

    def free(node: Node) -> bool:
        return node not in conditional and not reason_to_stay_stock(node)

    for node in [n for n in graph.nodes.values() if n.op == "Assert" and free(n)]:
        if _is_true(node.inputs[0]):
            run.engine.replace(
                "drop-true-assertion", [node], lambda b: Replacement(b.node("NoOp", [], {}))
            )
    for rules in ([fold_broadcast_axes] * run.target.has_library, [fill_like, drop_reshapes]):
        run.engine.sweep(rules, lambda node, nodes: None if free(node) else _CONDITIONAL)
    if any(node.op in ("Shape", "Size") for node in graph.nodes.values()):
        _rebuild(graph, [*filter(free, graph.ordered())])
