"""The ops that a fusion can hold, and which of their inputs are sizes."""

import tensorflow as tf

from ...graph import sizes
from ...graph.families import MATMULS, RESHAPES
from ...graph.ir import Exactness, Node, Value
from ...kernels import plans
from ...targets.table import KERNEL_OPS, LAYOUT_OPS
from ..dropout.lowering import DROPOUT_MASK
from ..elementwise.lowering import ACTIVATION, AFFINE, CONCAT
from ..elementwise.steps import CURVES, STEPS

RENUMBERINGS = (*RESHAPES, "Identity")  # these leave every element where it is
EXPANSIONS = ("Tile", "BroadcastTo", "Fill")
SPLITS = ("Split", "SplitV", "Unpack")
SLICES = ("StridedSlice", "Slice", *SPLITS)
# A fusion reads through these by changing strides.
VIEWS = (
    *RENUMBERINGS,
    *EXPANSIONS,
    *SLICES,
    "Transpose",
    "ReverseV2",
    "DepthToSpace",
    "SpaceToDepth",
)
# It stores the result of these, and computes each part straight into its place.
JOINS = ("ConcatV2", "Pack", "Pad", "PadV2", "Roll")
ARITHMETIC = tuple(STEPS)
_GRADIENTS = tuple("RsqrtGrad SqrtGrad ReciprocalGrad EluGrad LeakyReluGrad".split())
_SELECTS = ("Select", "SelectV2")
PRODUCTS = (*MATMULS, "Einsum")
SEGMENTS = ("UnsortedSegmentSum", "UnsortedSegmentMax", "UnsortedSegmentMin")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min")
COMPARISONS = tuple("Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite".split())
_LOGIC = ("LogicalAnd", "LogicalOr", "LogicalNot")
_SOFTMAXES = ("Softmax", "LogSoftmax")
# Kernels that earlier rules have made, and the step that each becomes.
KERNEL_STEPS = {CONCAT: "ConcatV2", ACTIVATION: "Epilogue", AFFINE: "Epilogue"}
KERNEL_STEPS[DROPOUT_MASK] = "DropoutMask"
_ON_FLOATS = (
    *(*JOINS, *ARITHMETIC, *PRODUCTS, *SEGMENTS, *_REDUCTIONS, *COMPARISONS, *_SOFTMAXES),
    *("GatherV2", "LeakyRelu", "Pow", "DivNoNan", "BiasAddGrad", *_GRADIENTS, *KERNEL_STEPS),
)
ELEMENTWISE = (*ARITHMETIC, *_GRADIENTS, *_SELECTS, *COMPARISONS, *_LOGIC)
ELEMENTWISE += ("Cast", "LeakyRelu", "Pow", "DivNoNan")
OPS = frozenset((*VIEWS, *_ON_FLOATS, *ELEMENTWISE))

_INTEGERS = (tf.int32, tf.int64)
_TYPES = (tf.float32, tf.bool, tf.uint8, tf.int8, *_INTEGERS)
# The inputs that are tensors, for each op that also takes shapes, axes or bounds.
_TENSOR_INPUTS = {
    **dict.fromkeys((*VIEWS, *_REDUCTIONS, "Pad", "Roll"), slice(1)),
    **dict.fromkeys(("ConcatV2", CONCAT), slice(-1)),
    **dict.fromkeys(("GatherV2", *SEGMENTS), slice(2)),
    **dict.fromkeys(("Split", "Fill"), slice(1, 2)),
    "PadV2": slice(0, 3, 2),
    DROPOUT_MASK: slice(1, 4),
}
_MOST_RESULTS = 64
_VERSION = tuple(map(int, tf.__version__.split(".")[:2]))


def tensor_inputs(node: Node) -> list[Value]:
    return node.inputs[_TENSOR_INPUTS.get(node.op, slice(None))]


def size_inputs(node: Node) -> list[Value]:
    slots = range(len(node.inputs))
    tensors = slots[_TENSOR_INPUTS.get(node.op, slice(None))]
    return [node.inputs[slot] for slot in slots if slot not in tensors]


def _is_contraction(equation: str) -> bool:
    """Whether an einsum has two operands, and neither takes a diagonal nor sums by itself."""
    operands, _, result = equation.partition("->")
    terms = [term.replace("...", ".") for term in (*operands.split(","), result)]
    labels = "".join(terms)
    has_no_repeats = all(len({*term}) == len(term) for term in terms)
    is_paired = all(labels.count(label) > 1 for label in labels)
    return len(terms) == 3 and labels.isascii() and has_no_repeats and is_paired


def _takes_this_form(node: Node) -> bool:
    if node.op in (CONCAT, ACTIVATION, AFFINE):
        # Between convolutions, these may keep a blocked layout or a narrow type.
        sources = {value.node.op for value in node.inputs}
        has_epilogue = node.attr("fused_ops") or node.attr("activation") != "None"
        is_plain = (sources & LAYOUT_OPS).issubset(KERNEL_STEPS) and node.proto is None
        return is_plain and not (node.op == CONCAT and has_epilogue)
    if node.op == "Fill":
        return node.in_training and node.inputs[1].rank == 0
    if node.op == "Einsum":
        return _is_contraction(node.attr("equation"))
    if node.op == "Pow":
        exponents = (1, 2) if Exactness.VALUES in node.exactness else (1, 2, 3, 4)
        return node.inputs[1].shape == () and node.inputs[1].constant in exponents
    if node.op == "Select" and not node.inputs[0].rank:
        return False  # a scalar condition lets the alternatives differ in shape
    if node.op == "Cast":
        return node.attr("DstT") in (tf.float32, tf.bool) and not node.attr("Truncate")
    if node.op in SEGMENTS[1:] and _VERSION < (2, 22):
        return False  # the kernel treats a NaN as that version does, and earlier ones may not
    if node.op == "GatherV2" or node.op in SEGMENTS:
        return node.inputs[1].dtype in _INTEGERS and node.attr("batch_dims", 0) >= 0
    if node.op in (*CURVES, "LogSoftmax") and Exactness.VALUES in node.exactness:
        return False
    is_lenient = not node.attr("incompatible_shape_error", True)
    return node.attr("data_format", "NHWC") == "NHWC" and not is_lenient


def is_step(node: Node) -> bool:
    """Whether the kernel has the op, for these types and attributes."""
    if node.op not in OPS or not 0 < len(node.outputs) <= _MOST_RESULTS:
        return False
    if node.op == DROPOUT_MASK:
        return node.proto is None
    tensors = tensor_inputs(node)
    if any(v.dtype not in _TYPES for v in tensors) or not all(
        value.dtype in _INTEGERS for value in size_inputs(node)
    ):
        return False
    if node.op in VIEWS:
        has_types = sizes.contents(node.output) is None  # or else it is arithmetic on sizes
    elif node.op in _SELECTS:
        has_types = node.output.dtype in (tf.float32, tf.bool)
    else:
        has_types = node.op not in _ON_FLOATS or tensors[0].dtype == tf.float32
    return has_types and _takes_this_form(node)


def is_size_step(node: Node) -> bool:
    """Whether it is arithmetic on shapes that the kernel can do while it plans."""
    types = {value.dtype for value in (*node.inputs, *node.outputs)}
    is_free = not (node.fed or node.controls)
    is_stock = node.op not in KERNEL_OPS
    return is_free and is_stock and types == {tf.int32} and plans.is_step(node.op, node.attrs)
