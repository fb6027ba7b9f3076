"""Reads a loop's body as a recurrent cell: products with weights, and element-wise ops on columns.

No particular cell is looked for, so an LSTM or a GRU may be written in any way, and so may a cell
of the user's own. Whatever depends on no state and can be done for all the steps at once, is.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ...analysis.exactness import AMPLIFIED
from ...graph import folding, shapes, sizes
from ...graph.families import ADDS, UNARY_RUN
from ...graph.ir import Exactness, Node, Value
from ...graph.symbols import Number
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.loop_forms import Loop, Variable, unwrapped
from ...rewriting.refusals import Refused, refuse, require
from ..elementwise.steps import CURVES, STEPS, Step
from .lowering import Order

_INVARIANT = (*folding.EVALUATORS, "Const", "ReadVariableOp", "Split", "Unpack", "Shape")
_MOST_VALUES = 200
_UNKNOWN_BOUNDS = "the loop's body has a slice whose bounds are not constant"


def _allows_items_of(shape: Value, whole: Value) -> bool:
    """Whether a list's element shape is sure to fit each slice of a tensor. -1 fits any size."""
    wanted = shape.constant if shape.is_constant else sizes.contents(shape)
    if wanted is None or not wanted.ndim:
        return True
    pairs = zip(wanted.tolist(), sizes.of(whole)[1:], strict=False)
    return all(n in (-1, size) or not isinstance(n, int) for n, size in pairs)


class Term(NamedTuple):
    """A value of the cell."""

    name: Hashable  # the Step that computes it, or the kind and the number of an input
    width: int
    has_rows: bool  # it has one for each example, unlike a vector and what is made of vectors alone


@dataclasses.dataclass(frozen=True)
class Series:
    build: Build
    order: Order
    steps: Number
    width: int
    batch: Number | None
    source: Value | None = None  # if it is just the items of this tensor, or what a loop kept of it

    @staticmethod
    def of(whole: Value, order: Order) -> "Series | None":
        """The items of a tensor, read from before any transposes and reversals of it."""
        while earlier := whole.producer("Transpose", "ReverseV2") and reordered(whole.node, order):
            whole, order = whole.node.inputs[0], earlier
        if whole.rank != 3 or not whole.channels:
            return None
        steps, batch = sizes.of(whole)[:2][:: -1 if order.batch_first else 1]
        return Series(
            lambda b: b.cast(whole, tf.float32), order, steps, whole.channels, batch, whole
        )


def reordered(node: Node, order: Order) -> Order | None:
    """The order on the other side of a node that only transposes or reverses a sequence."""
    if node.op not in ("Transpose", "ReverseV2") or node.inputs[0].rank != 3 or node.fed:
        return None
    axes = node.inputs[1].node.array.ravel().tolist() if node.inputs[1].is_constant else None
    if node.op == "Transpose":
        return (
            dataclasses.replace(order, batch_first=not order.batch_first)
            if axes == [1, 0, 2]
            else None
        )
    return (
        dataclasses.replace(order, reversed=not order.reversed)
        if axes == [order.batch_first]
        else None
    )


def constant(value: Value) -> np.ndarray | None:
    return unwrapped(value).constant


def is_number(value: Value, number: int) -> bool:
    return (array := constant(value)) is not None and array.tolist() == number


def without_tiling(mask: Value) -> tuple[Value, int]:
    """A mask before its columns are repeated, and how often they are."""
    mask, columns = unwrapped(mask), 1
    while (
        mask.node.op == "Tile"
        and (times := constant(mask.node.inputs[1])) is not None
        and times[0] == 1
    ):
        mask, columns = unwrapped(mask.node.inputs[0]), columns * int(times[-1])
    return mask, columns


def sliced_columns(node: Node, width: int, bounds: Sequence[np.ndarray | None]) -> tuple[int, int]:
    """The first column that a strided slice takes, and how many."""
    require(all(each is not None for each in bounds), _UNKNOWN_BOUNDS)
    # Each number says where it is, in a batch so large that any cut of it shows.
    places = np.broadcast_to(np.arange(width), (1 << 31, width))
    try:
        part = folding.EVALUATORS["StridedSlice"](node, places, *bounds)
    except (ValueError, IndexError):
        refuse("unsupported", "the loop's body has a slice that is out of range")
    by_one = bool(np.all(bounds[2] == 1)) and part.ndim == 2 and len(part) == 1 << 31
    require(by_one and part.size, "the loop's body slices an axis other than the last")
    return int(part[0, 0]), part.shape[1]


class Cell:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.sequences: list[Series] = []
        self.states: list[Variable] = []
        self.vectors: list[Build] = []
        self.weights: list[Build] = []
        self.steps: list[Step] = []
        self.ops: set[str] = set()  # that it has taken in
        self._terms: dict[Value, Term] = {}
        self._visits = 0
        self._copies: dict[Value, Value] = {}
        self.is_invariant = functools.cache(self.is_invariant)  # type: ignore[method-assign]
        self.shape_of = functools.cache(self.shape_of)  # type: ignore[method-assign]

    def is_counter(self, value: Value) -> bool:
        """Whether it is the number of the step."""
        variable = self._loop.variable(value)
        step = unwrapped(variable.next).node if variable else None
        if not variable or not step or step.op not in ADDS or not is_number(variable.first, 0):
            return False
        pairs = (step.inputs, step.inputs[::-1])
        return any(self._loop.variable(a) is variable and is_number(b, 1) for a, b in pairs)

    def term(self, value: Value) -> Term:
        value = unwrapped(value)
        if value not in self._terms:
            self._visits += 1
            require(self._visits < _MOST_VALUES, "the loop's body has too many ops")
            self._terms[value] = self._read(value)
        return self._terms[value]

    def first(self, state: Variable, b: Builder) -> Value:
        return state.first if state in self._loop.variables else self.hoisted(state.first)(b)

    def next_states(self) -> list[Term]:
        """The value that each state takes. Reading those may find more states."""
        return [self._next_state(state) for state in self.states]

    def _next_state(self, state: Variable) -> Term:
        term = self.term(state.next)
        is_alike = term.width == state.first.channels and term.has_rows
        require(is_alike, "a loop variable changes its shape between time steps")
        return term

    def _item(self, series: Series) -> Term:
        for number, other in enumerate(self.sequences):
            if series.source and (series.source, series.order) == (other.source, other.order):
                return Term(("sequence", number), other.width, True)
        once = dataclasses.replace(series, build=functools.cache(series.build))
        return self._add("sequence", self.sequences, once, series.width)

    def series_of(self, term: Term) -> Series | None:
        numbered = enumerate(self.sequences)
        return next((each for i, each in numbered if term.name == ("sequence", i)), None)

    def _joined(self, left: Term, right: Term) -> Term:
        return self._do("Concat", left, right, width=left.width + right.width)

    def _add(
        self, group: str, items: list, item: object, width: int | None, has_rows: bool = True
    ) -> Term:
        require(
            width, "a tensor in the loop's body has an empty or unknown last axis", "unknown-shape"
        )
        items.append(item)
        name = item if isinstance(item, Step) else (group, len(items) - 1)
        return Term(name, width or 0, has_rows and group != "vector")

    def _do(self, op: str, *operands: Term | int, width: int | None = None) -> Term:
        terms = [each for each in operands if isinstance(each, Term)]
        width = max(term.width for term in terms) if width is None else width
        has_rows = any(term.has_rows for term in terms)
        step = Step(op, [x.name if isinstance(x, Term) else x for x in operands])
        return self._add("step", self.steps, step, width, has_rows)

    def _read(self, value: Value) -> Term:
        node = value.node
        require(value.dtype == tf.float32, "the loop's body has a tensor that is not float32")
        if width := self._row(value):
            return self._add("vector", self.vectors, self.hoisted(value), width)
        variable = self._loop.variable(value)
        if not variable and self.is_invariant(value):  # a state that never changes
            variable = Variable(value, [value], value, None)
        if variable:
            require(variable.first.rank == 2, "a loop variable does not have rank 2")
            return self._add("state", self.states, variable, variable.first.channels)
        if sequence := self._sequence(value):
            return self._item(sequence)
        self.ops.add(node.op)
        if node.op in ("MatMul", "_FusedMatMul"):
            return self._product(node)
        if node.op in ("Split", "SplitV", "StridedSlice"):
            return self._columns(value)
        if node.op in ("Select", "SelectV2"):
            return self._select(node)
        if node.op == "ConcatV2" and constant(node.inputs[-1]) in (1, -1):
            parts = [*map(self.term, node.inputs[:-1])]
            require(all(part.has_rows for part in parts), "its ConcatV2 would broadcast")
            return functools.reduce(self._joined, parts)
        if node.op == UNARY_RUN:
            return functools.reduce(
                lambda x, op: self._step(op, node, [x]),
                node.attr("op_names"),
                self.term(node.inputs[0]),
            )
        if node.op not in STEPS:
            refuse("unsupported", f"the loop's body has a {node.op}, which the kernel lacks")
        return self._step(node.op, node, [*map(self.term, node.inputs)])

    def _step(self, op: str, node: Node, operands: list[Term]) -> Term:
        require(
            op in STEPS and node.attr("data_format", "NHWC") == "NHWC",
            f"the loop's body has a {op}, which the kernel lacks",
        )
        if op in CURVES and Exactness.VALUES in node.exactness:
            raise Refused(AMPLIFIED)
        if op in ("AddN", "BiasAdd"):  # they refuse to broadcast
            require(len({term.width for term in operands}) == 1, f"its {op} would broadcast")
        operands *= 1 + (len(operands) == 1 and op != "AddN")
        return functools.reduce(lambda a, b: self._do(STEPS[op], a, b), operands)

    def is_invariant(self, value: Value) -> bool:
        value = unwrapped(value)
        if self._loop.variable(value):
            return self._loop.outside(value) is not None
        node = value.node
        if node.op not in _INVARIANT or not all(map(self.is_invariant, node.inputs)):
            return False
        return node.op != "Split" or (
            constant(node.inputs[0]) is not None
            and None not in (self.shape_of(node.inputs[1]) or [None])
        )

    def hoisted(self, value: Value) -> Build:
        """An invariant, computed before the loop."""
        value = unwrapped(value)

        def build(b: Builder) -> Value:
            if outside := self._loop.outside(value):
                return outside
            if value.is_constant:
                self._copies[value] = self._copies.get(value) or b.constant(value.node.array)
            elif value not in self._copies and value.node.op in ("Split", "Unpack"):
                self._copies[value] = self._part(b, value)
            elif value not in self._copies:
                inputs = [self.hoisted(each)(b) for each in value.node.inputs]
                made = b.like(value.node, inputs, value.node.output.shape).node
                made.is_weight |= made.op == "ReadVariableOp"
                for old, new in zip(value.node.outputs, made.outputs, strict=True):
                    self._copies[old], new.shape = new, self.shape_of(old)
            return self._copies[value]

        return build

    def _part(self, b: Builder, value: Value) -> Value:
        """Builds a slice as an op with one output, which constant folding can evaluate."""
        node, inputs = value.node, [self.hoisted(each)(b) for each in value.node.inputs]
        if node.op == "Unpack":
            axis, places = node.attr("axis"), np.array(value.index)
        else:
            axis = inputs[0].node.array.item()
            size = (self.shape_of(value) or ())[axis] or 0
            places = np.arange(size) + size * value.index
        return b.gather(inputs[-1], b.constant(places, np.int32), axis, self.shape_of(value))

    def shape_of(self, invariant: Value) -> tuple[int | None, ...] | None:
        """Freezing leaves a body without the shapes of its weights, so those come from outside."""
        value = unwrapped(invariant)
        if outside := self._loop.outside(value):
            return outside.shape
        if value.is_static or not value.node.inputs or not self.is_invariant(value):
            return value.shape
        return (shapes.infer_locally([value.node], self.shape_of) or {}).get(value, value.shape)

    def _row(self, value: Value) -> int | None:
        """The width of an invariant that is the same for the whole batch."""
        shape = self.shape_of(value) if self.is_invariant(value) else None
        return (shape or (1,))[-1] if shape is not None and shape[:-1] in ((), (1,)) else None

    def matrix(self, product: Node) -> tuple[Build, int] | None:
        """The weights, and their number of columns."""
        w, flipped = product.inputs[1], product.attr("transpose_b")
        shape = (
            self.shape_of(w) if self.is_invariant(w) and not product.attr("transpose_a") else None
        )
        if not shape or len(shape) != 2 or not all(shape):
            return None
        build = self.hoisted(w)
        return (lambda b: b.transpose(build(b), [1, 0])) if flipped else build, shape[
            not flipped
        ] or 0

    def items_of(self, value: Value) -> Series | None:
        """The tensor of which the value is this step's item."""
        node = unwrapped(value).node
        is_item = node.op == "TensorListGetItem" and self.is_counter(node.inputs[1])
        items = self._loop.outside(node.inputs[0]) if is_item else None
        if not items or not (source := items.producer("TensorListFromTensor")):
            return None
        for shape in (source.inputs[1], node.inputs[2]):
            require(
                _allows_items_of(shape, source.inputs[0]),
                "a tensor list's element shape may not fit the sequence",
            )
        return Series.of(source.inputs[0], Order())

    def _sequence(self, value: Value) -> Series | None:
        """Returns a value for all time steps, if it is an item of a tensor or a dense layer of
        one."""
        node = unwrapped(value).node
        if node.op == "TensorListGetItem":
            return self.items_of(value)
        if node.op in ("MatMul", "_FusedMatMul") and node.attr("fused_ops", []) in (
            [],
            ["BiasAdd"],
        ):
            if not (x := self._sequence(node.inputs[0])) or not (matrix := self.matrix(node)):
                return None
            product = self._then(x, "BatchMatMulV2", *matrix)
            return self._biased(product, node.inputs[2]) if node.inputs[2:] else product
        if node.op in (*ADDS, "BiasAdd") and node.attr("data_format", "NHWC") == "NHWC":
            for a, bias in (node.inputs, node.inputs[::-1]):
                if self.is_invariant(bias) and (x := self._sequence(a)):
                    return self._biased(x, bias)
        return None

    def _biased(self, x: Series, bias: Value) -> Series | None:
        return (
            self._then(x, "AddV2", self.hoisted(bias), x.width)
            if self._row(bias) == x.width
            else None
        )

    @staticmethod
    def _then(x: Series, op: str, operand: Build, width: int) -> Series:
        def build(b: Builder) -> Value:
            whole = x.build(b)
            result = b.op(op, [whole, operand(b)], (*(whole.shape or ())[:2], width))
            result.node.sources = {result.node.name: None}
            return result

        return dataclasses.replace(x, build=build, width=width, source=None)

    def _product(self, node: Node) -> Term:
        if not (matrix := self.matrix(node)):
            refuse(
                "unsupported", "the loop's body has a MatMul whose right side is not a fixed matrix"
            )
        x = self.term(node.inputs[0])
        self.weights.append(matrix[0])
        result, args = (
            self._do("MatMul", x, len(self.weights) - 1, width=matrix[1]),
            iter(node.inputs[2:]),
        )
        for name in node.attr("fused_ops", []):
            if name in ("BiasAdd", "Add"):
                result = self._do("AddV2", result, self.term(next(args)))
            else:
                result = self._step(name, node, [result])
        return result

    def _columns(self, value: Value) -> Term:
        node = value.node
        whole = node.inputs[node.op == "Split"]
        x, arrays = self.term(whole), [constant(v) for v in node.inputs if v is not whole]
        require(all(array is not None for array in arrays), _UNKNOWN_BOUNDS)
        if node.op == "StridedSlice":
            first, width = sliced_columns(node, x.width, arrays)
            return self._do("Columns", x, first, width, width=width)
        require(arrays[-1] in (1, -1), "the loop's body splits the batch axis")
        count = len(node.outputs)
        widths = [x.width // count] * count if node.op == "Split" else arrays[0].tolist()  # type: ignore[union-attr]
        widths = [x.width - sum(widths) - 1 if width == -1 else width for width in widths]
        require(sum(widths) == x.width, "the loop's body has a split whose sizes do not add up")
        return self._do(
            "Columns", x, sum(widths[: value.index]), widths[value.index], width=widths[value.index]
        )

    def _select(self, node: Node) -> Term:
        (mask, columns), options = (
            without_tiling(node.inputs[0]),
            [*map(unwrapped, node.inputs[1:])],
        )
        if mask not in self._terms:
            sequence = self._sequence(mask)
            if not sequence or sequence.width != 1:
                refuse(
                    "unsupported",
                    "the loop's body has a tf.where whose condition is not a sequence mask",
                )
            self._terms[mask] = self._item(sequence)
        terms = [self._option(*pair) for pair in (options, options[::-1])]
        require(
            columns in (1, max(term.width for term in terms)),
            "a sequence mask is wider than the values that it selects",
        )
        return self._do("Select", self._terms[mask], *terms)

    def _option(self, value: Value, other: Value) -> Term:
        if value.node.op == "ZerosLike" and unwrapped(value.node.inputs[0]) is other:
            return self._add("vector", self.vectors, lambda b: b.constant(0, np.float32), 1)
        return self.term(value)
