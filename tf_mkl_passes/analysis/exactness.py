"""Finds the values in which a rounding error would not stay small.

A comparison, rounding, root, logarithm or division can turn an error in the last bit into a wrong
answer. Their operands' needs are followed back, through calls and loops, and recorded on each node.
The rules then leave out what rounds otherwise than stock TensorFlow, above all Winograd.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..graph import families, folding
from ..graph.families import BATCH_NORMS, LOOPS, PRODUCTS
from ..graph.ir import Exactness, Graph, Node, Value
from ..graph.walks import reach
from ..rewriting.refusals import Decline
from .cancellation import Cancellations

NONE = Exactness(0)
FAR_ZEROS, ZEROS, VALUES = Exactness.FAR_ZEROS, Exactness.ZEROS, Exactness.VALUES
BITS = Exactness.BITS
_ALL = (~NONE).value
# A kernel that holds other ops lists here what those ask of each input, for a second rewrite.
INPUT_NEEDS = "_mkl_input_needs"
AMPLIFIED = Decline(
    "exact-values", "a comparison, rounding, root, logarithm or division reads the result"
)

_DISCONTINUOUS = frozenset(
    "Greater GreaterEqual Less LessEqual Equal NotEqual ApproximateEqual Sign Round Rint Floor "
    "Ceil FloorDiv FloorMod Mod TruncateDiv TruncateMod Where ArgMax ArgMin TopK TopKV2 InTopKV2 "
    "Bucketize LowerBound UpperBound Unique UniqueV2 UniqueWithCounts HistogramFixedWidth Atan2 "
    "Angle".split()
)
_DIVISIONS = ("RealDiv", "Div", "DivNoNan", "Xdivy")
_INVERSES = ("Reciprocal", "Inv", "Rsqrt")
# The input near whose zero the op is steep.
_SINGULAR = {
    **dict.fromkeys((*_INVERSES, *"Sqrt Log Log1p Pow Lgamma Digamma".split()), 0),
    **dict.fromkeys("Acos Asin Acosh Atanh Erfinv Ndtri".split(), 0),
    **dict.fromkeys((*_DIVISIONS, "Xlogy", "Xlog1py"), 1),
}
# The input whose zeros, or ties among them, switch a gradient.
_SWITCHES = {
    **dict.fromkeys(("ReluGrad", "Relu6Grad", "LeakyReluGrad", "SeluGrad"), 1),
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", "MaxPoolWithArgmax"), 0),
}
_WHOLE_IMAGE_SUMS = ("L2Loss", "BiasAddGrad", *families.FILTER_GRADIENTS)
_REDUCTIONS = ("Mean", "Sum", "Max", "Min")
_SUMS = ("Add", "AddV2", "AddN", "Sub", "BiasAdd")
_NEVER_ZERO = ("Exp", "Sigmoid", "Softmax", "LogSoftmax", "Softplus", "Cos", "Cosh", "Erfc")
_READS_NO_VALUES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_VIEWS = ("Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "Cast", "Enter")
_KEEP_POSITIVE = tuple(
    "Identity Reshape Squeeze ExpandDims Transpose StridedSlice GatherV2 Sum Mean "
    "UnsortedSegmentSum".split()
)
# A shift of this size hides the noise around a zero, and a factor of this size shows it.
_LEAST_SHIFT, _LARGE_FACTOR = 1e-4, 1e3

Callees = Callable[[Node], Sequence[Graph]]


def mark(graphs: Iterable[Graph], callees: Callees = lambda node: ()) -> None:
    """Sets each node's `exactness`."""
    _Survey([*graphs], callees).spread()


def _unviewed(value: Value) -> Value:
    return value.before(*_VIEWS)


def _constant(value: Value, depth: int = 3) -> np.ndarray | None:
    """Returns the value's numbers, in any shape, if constant folding would yield them."""
    value = _unviewed(value)
    node = value.node
    if value.is_constant:
        return node.array if node.array.dtype.kind in "fi" else None
    if not (depth and node.is_weight and node.op in ("Neg", "Sub", "AddV2", "Mul", "RealDiv")):
        return None
    arrays = [_constant(each, depth - 1) for each in node.inputs]
    if any(array is None or array.size != 1 for array in arrays):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(folding.EVALUATORS[node.op](node, *arrays))


def is_round(shift: Value) -> bool:
    """Whether it is one number or whole numbers, which data can cancel exactly."""
    if (array := _constant(shift)) is None:
        return shift.is_static and set(shift.shape or ()) <= {1}
    return bool((array == array.ravel()[:1]).all() or (array == np.round(array)).all())


def _sums_an_image(node: Node) -> bool:
    if node.op not in _REDUCTIONS:
        return node.op in _WHOLE_IMAGE_SUMS
    axes, rank = _constant(node.inputs[1]), node.inputs[0].rank
    if node.output.rank == 0 and rank != 1:
        return True
    return axes is not None and (rank or 4) >= 4 and int(np.count_nonzero(axes)) >= 2


def _is_gradient_norm(node: Node) -> bool:
    """Whether it sums all the squares of a tensor in a training step, as clipping does.

    The clipped gradient follows the norm smoothly, although comparisons pick its formula.
    """
    if not node.in_training or node.op not in ("Sum", "L2Loss"):
        return False
    terms = node.inputs[0].before("UnsortedSegmentSum").node
    is_square = terms.op == "Square" or (terms.op == "Mul" and len({*terms.inputs}) == 1)
    is_whole = node.output.shape is not None and {*node.output.shape} <= {1}
    return node.op == "L2Loss" or (is_square and is_whole)


def _is_quantizer_scale(node: Node) -> bool:
    """Whether the quotient only scales numbers for rounding, and later divides that scale out."""
    passed = (*_VIEWS, "Transpose", "Mul")
    uses = reach(node.output.uses, lambda use: use[0].output.uses if use[0].op in passed else ())
    ends = {(each.op, index) for each, index in uses if each.op not in (*passed, *_READS_NO_VALUES)}
    return ends == {("Round", 0), ("RealDiv", 1)}


def _chooses_a_gradient(node: Node) -> bool:
    """Whether it is the comparison in the gradient of a Maximum or a Minimum."""
    forward = {"GreaterEqual": "Maximum", "LessEqual": "Minimum"}.get(node.op)
    readers = node.inputs[0].uses if forward else ()
    return any(reader.op == forward and reader.inputs == node.inputs for reader, _ in readers)


class _Survey:
    def __init__(self, graphs: Sequence[Graph], callees: Callees) -> None:
        self._needs: dict[Value, Exactness] = defaultdict(lambda: NONE)
        self._pending: list[Value] = []
        self._sources: dict[Value, list[Value]] = defaultdict(list)  # across calls
        self._calls: set[Node] = set()
        self._summaries: set[Node] = set()  # the same for every pixel: weights, sizes, statistics
        self._huge: set[Node] = set()  # an inverse of what may be zero, or a multiple of one
        self._positive_sums: set[Node] = set()  # an exponential, or a sum of those
        self._cancellations = Cancellations(_constant)
        for graph in graphs:
            folding.mark_weights(graph)
            for node in graph.ordered():
                self._classify(node)
                self._cancellations.visit(node)
                for callee in callees(node):
                    self._link(node, callee)
                for value, need in self._demands(node):
                    self._require(value, need)

    def spread(self) -> None:
        while self._pending:
            value = self._pending.pop()
            node, need = value.node, self._needs[value]
            node.exactness |= need
            for source in self._sources.get(value, ()):
                self._require(source, need)
            kept = NONE if node.op in _READS_NO_VALUES or node.fed else need & BITS
            if node not in self._calls and (need := self._before(node, need & ~BITS) | kept):
                for operand in node.inputs:
                    self._require(operand, need)

    def _require(self, value: Value, need: Exactness) -> None:
        is_whole = value.dtype is not None and (value.dtype.is_integer or value.dtype.is_bool)
        if need not in self._needs[value] and not (is_whole or value.node.is_weight):
            self._needs[value] |= need
            self._pending.append(value)

    def _classify(self, node: Node) -> None:
        operands = [value.node for value in node.inputs]
        if node.op == "Exp" or (node.op in _KEEP_POSITIVE and operands[0] in self._positive_sums):
            self._positive_sums.add(node)
        derived = operands and not node.fed and all(each in self._summaries for each in operands)
        if node.is_weight or derived or node.op in _READS_NO_VALUES or _sums_an_image(node):
            self._summaries.add(node)
        elif node.op in (*_INVERSES, *_DIVISIONS):
            if operands[_SINGULAR[node.op]] not in self._summaries:
                self._huge.add(node)
        elif node.op in ("Mul", "Neg", "Tile", *_VIEWS) and self._huge.intersection(operands):
            self._huge.add(node)

    def _link(self, call: Node, callee: Graph) -> None:
        arguments, results = [node.output for node in callee.arguments], callee.sink.inputs
        given = call.inputs[len(call.inputs) - len(arguments) :]
        pairs = [*zip(arguments, given, strict=False)]
        if call.op in LOOPS:
            pairs += zip(call.outputs, given, strict=False)
            if callee.name != call.attr("body").name:
                # The condition reads what the loop gives out.
                pairs, results = [*zip(arguments, call.outputs, strict=False)], []
            pairs += zip(arguments, results, strict=False)
        for reader, source in [*pairs, *zip(call.outputs, results, strict=False)]:
            self._sources[reader].append(source)
        self._calls.add(call)

    def _demands(self, node: Node) -> Iterator[tuple[Value, Exactness]]:
        """What the node itself asks of its inputs."""
        needs = node.attr(INPUT_NEEDS, [])
        yield from zip(node.inputs, (Exactness(need & _ALL) for need in needs), strict=False)
        target = node.attr("DstT") if node.op == "Cast" else None
        if _chooses_a_gradient(node):
            yield from ((value, ZEROS) for value in node.inputs)
        elif node.op in _DISCONTINUOUS or (
            target and not (target.is_floating or target.is_complex)
        ):
            yield from ((value, VALUES | ZEROS) for value in node.inputs)
        elif node.op in _SWITCHES:
            yield node.inputs[_SWITCHES[node.op]], ZEROS
        elif node.op in _SINGULAR and not self._is_polynomial(node):
            operand = node.inputs[_SINGULAR[node.op]]
            # The relative error of a sum of exponentials stays small in its inverse.
            is_benign = node.op in (*_DIVISIONS, *_INVERSES) and operand.node in self._positive_sums
            if operand.node not in self._summaries and not is_benign:
                yield self._unguarded(operand)
            yield from self._magnified(node, operand)
        if node.op in ("Mul", *_DIVISIONS):
            for value, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "Mul")]:
                if self._magnifies(node, other):
                    yield value, ZEROS

    def _magnified(self, node: Node, operand: Value) -> Iterator[tuple[Value, Exactness]]:
        """Everything before such a curve stays stock. In a training step only the curve does, since
        two runs drift apart by their rounding in any case."""
        curves = self._cancellations.magnified(node, operand)
        if curves and _is_quantizer_scale(node):
            return
        readers = (reader for curve in curves for reader in curve.readers())
        if curves and not any(reader.op in families.ACTIVATION_GRADIENTS for reader in readers):
            node.exactness |= BITS  # so that a second rewrite still finds it
            yield operand, BITS
        elif curves:
            yield operand, VALUES | ZEROS

    @staticmethod
    def _is_polynomial(node: Node) -> bool:
        exponent = _constant(node.inputs[1]) if node.op == "Pow" else None
        return exponent is not None and bool((exponent >= 1).all() and (exponent % 1 == 0).all())

    def _magnifies(self, node: Node, other: Value) -> bool:
        if (array := _constant(other)) is None or array.size != 1:
            return other.node in self._huge if node.op == "Mul" else node in self._huge
        size = abs(array.item())
        return size >= _LARGE_FACTOR if node.op == "Mul" else size <= 1 / _LARGE_FACTOR

    @staticmethod
    def _unguarded(operand: Value) -> tuple[Value, Exactness]:
        """Behind an epsilon, only zeros matter."""
        node = _unviewed(operand).node
        for value, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
            epsilon = _constant(other) if node.op in ("Add", "AddV2", "Maximum") else None
            if epsilon is not None and (epsilon > 0).all():
                node.exactness |= ZEROS
                return value, ZEROS
        return operand, VALUES | ZEROS

    def _before(self, node: Node, need: Exactness) -> Exactness:
        """What the inputs must keep, for the result to keep `need`."""
        if node.op in _READS_NO_VALUES or node.fed or _is_gradient_norm(node):
            return NONE
        if node.op in PRODUCTS:
            if node.attr("fused_ops"):
                need = self._before_shift(node.inputs[2:], need)
            return FAR_ZEROS if need & (ZEROS | FAR_ZEROS) and not _sums_an_image(node) else NONE
        if _sums_an_image(node):
            return need & ~FAR_ZEROS if need & VALUES else NONE
        if node.op in _NEVER_ZERO or (node.op in BATCH_NORMS and node.attr("is_training")):
            return need & VALUES
        if node.op in (*_SUMS, *BATCH_NORMS):
            return self._before_shift(node.inputs, need)
        source = node.inputs[0] if node.op == "Reshape" else None
        if source and node.output.rank == 2 and source.channels not in (None, node.output.channels):
            return need & ~FAR_ZEROS  # the product after it sums over the whole image
        return need

    def _before_shift(self, terms: Sequence[Value], need: Exactness) -> Exactness:
        shifts = [value for value in terms if value.node in self._summaries]
        if len(shifts) != 1:
            return need & ~FAR_ZEROS if shifts else need
        (shift,), array = shifts, _constant(shifts[0])
        if array is not None and (np.abs(array) < _LEAST_SHIFT).any():
            return need
        if need & ZEROS and shift.node.is_weight and is_round(shift):
            need |= VALUES  # a zero after the shift is one exact value before it
        if array is not None or not shift.node.is_weight:
            return need & VALUES
        # A bias starts out as zeros. A batch norm's shift is zero only before any training.
        is_bias = len(_unviewed(shift).node.inputs) < 2
        return need if is_bias else need & ~FAR_ZEROS
