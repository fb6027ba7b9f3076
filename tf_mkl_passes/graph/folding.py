"""Evaluates cheap ops on NumPy arrays."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from .ir import Graph, Node, Value

Array = np.ndarray


def slice_index(node: Node, begin: Array, end: Array, strides: Array) -> tuple[Any, ...]:
    """What stands between the brackets of a StridedSlice."""

    def one(i: int) -> Any:
        def has(mask: str) -> bool:
            return bool(node.attr(f"{mask}_mask") >> i & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return int(begin[i])
        return slice(None if has("begin") else begin[i], None if has("end") else end[i], strides[i])

    return (*map(one, range(len(begin))),)


def _gather(node: Node, x: Array, indices: Array, axis: Array) -> Array:
    if node.attr("batch_dims") or (indices < 0).any():
        raise ValueError("NumPy's take differs from GatherV2 here")
    return np.take(x, indices, int(axis))


def _cast(node: Node, x: Array) -> Array:
    dtype = np.dtype(node.attr("DstT").as_numpy_dtype)
    # These limits leave out NaN, and the denormal numbers that TensorFlow takes for zeros.
    is_ordinary = ((x == 0) | ((np.abs(x) > 1e-30) & (np.abs(x) < 2**31))).all()
    if node.attr("Truncate") or (x.dtype.kind == "f" and dtype.kind != "f" and not is_ordinary):
        raise ValueError("out-of-range values differ from platform to platform")
    return x.astype(dtype)


def _on_integers(function: Callable[..., Any], divides: bool = False) -> Callable[..., Any]:
    """For floats, NumPy and TensorFlow differ in the last digit, or on NaN and denormal numbers."""

    def evaluate(node: Node, *arrays: Array) -> Any:
        if arrays[0].dtype.kind == "f" or (divides and not arrays[1].all()):
            raise ValueError("TensorFlow may give another result, or refuse")
        return function(*arrays)

    return evaluate


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(node: Node, x: Array, axes: Array) -> Any:
        options = {"axis": tuple(axes.ravel()), "keepdims": node.attr("keep_dims")}
        return _on_integers(functools.partial(function, **options))(node, x)

    return evaluate


def _range(start: Array, limit: Array, step: Array) -> Array:
    count = (int(limit) - int(start)) / int(step) if step else -1
    if not 0 <= count <= 1 << 16 or start.ndim + limit.ndim + step.ndim:
        raise ValueError("TensorFlow refuses it, or it would make the graph large")
    return np.arange(int(start), int(limit), int(step), dtype=start.dtype)


def _inverted(order: Array) -> Array:
    if order.ndim != 1 or sorted(order) != [*range(order.size)]:
        raise ValueError("TensorFlow refuses it")
    return np.argsort(order).astype(order.dtype)


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *arrays: function(*arrays)


EVALUATORS: dict[str, Callable[..., Any]] = {
    "Reshape": _plain(np.reshape),
    "Transpose": _plain(np.transpose),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: np.squeeze(x, tuple(node.attr("squeeze_dims")) or None),
    "Pack": lambda node, *xs: np.stack(xs, node.attr("axis")),
    "ConcatV2": lambda node, *xs: np.concatenate(xs[:-1], xs[-1].item()),
    "StridedSlice": lambda node, x, *bounds: x[slice_index(node, *bounds)],
    "GatherV2": _gather,
    "Add": _plain(np.add),
    "AddV2": _plain(np.add),
    "AddN": lambda node, *xs: np.sum(np.stack(xs), 0, xs[0].dtype),
    "Sub": _plain(np.subtract),
    "Mul": _plain(np.multiply),
    "RealDiv": _plain(np.divide),
    "Maximum": _plain(np.maximum),
    "Minimum": _plain(np.minimum),
    "Neg": _plain(np.negative),
    "Square": _plain(np.square),
    "Sqrt": _plain(np.sqrt),
    "Rsqrt": lambda node, x: 1 / np.sqrt(x),
    "Reciprocal": lambda node, x: 1 / x,
    "Prod": lambda node, x, axes: np.prod(
        x, tuple(axes.ravel()), x.dtype, keepdims=node.attr("keep_dims")
    ),
    "BroadcastTo": _plain(np.broadcast_to),
    "Cast": _cast,
}
# The rest of the arithmetic and the logic that models do on their sizes.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "InvertPermutation": _plain(_inverted),
    "Range": _on_integers(_range),
    "FloorDiv": _on_integers(np.floor_divide, divides=True),
    "FloorMod": _on_integers(np.mod, divides=True),
    "Abs": _on_integers(np.abs),
    "Floor": _plain(np.floor),
    "Ceil": _plain(np.ceil),
    "Equal": _on_integers(np.equal),
    "NotEqual": _on_integers(np.not_equal),
    "Less": _on_integers(np.less),
    "LessEqual": _on_integers(np.less_equal),
    "Greater": _on_integers(np.greater),
    "GreaterEqual": _on_integers(np.greater_equal),
    "LogicalAnd": _plain(np.logical_and),
    "LogicalOr": _plain(np.logical_or),
    "LogicalNot": _plain(np.logical_not),
    "SelectV2": _plain(np.where),
    "Min": _reduction(np.min),
    "Max": _reduction(np.max),
    "All": _reduction(np.all),
    "Any": _reduction(np.any),
}
FOLDED_OPS = EVALUATORS | _ON_SIZES
_FOLDED_TYPES = ("float32", "float64", "int32", "int64", "bool")


def evaluate(node: Node) -> Array | None:
    """The node's value, if its inputs are constants and NumPy gives what TensorFlow would."""
    if node.op not in FOLDED_OPS or not all(value.is_constant for value in node.inputs):
        return None
    return evaluate_on(node, [value.node.array for value in node.inputs])


def evaluate_on(node: Node, arrays: Sequence[Array]) -> Array | None:
    dtype = node.output.dtype if node.op in FOLDED_OPS else None
    if dtype is None or any(
        v.dtype is None or v.dtype.name not in _FOLDED_TYPES for v in [node.output, *node.inputs]
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(FOLDED_OPS[node.op](node, *arrays))
    except (ValueError, IndexError, TypeError):
        return None  # TensorFlow will run the node, and report the error if it is one
    return result if result.dtype == dtype.as_numpy_dtype else None


def band_part(x: Array, below: Any, above: Any) -> Array:
    rows, columns = np.indices(x.shape[-2:])
    inside = ((below < 0) | (rows - columns <= below)) & ((above < 0) | (columns - rows <= above))
    return np.where(inside, x, np.zeros((), x.dtype))


# These treat each example of a batch alone.
_BY_EXAMPLE: dict[str, Callable[..., Any]] = {
    **{name: EVALUATORS[name] for name in ("AddV2", "Sub", "Mul")},
    "Cast": lambda node, x: x != 0 if node.attr("DstT").is_bool else _cast(node, x),
    "MatrixBandPart": _plain(band_part),
    "LogicalNot": _plain(np.logical_not),
    "Less": _plain(np.less),
    "Greater": _plain(np.greater),
    "Equal": _plain(np.equal),
    "SelectV2": _plain(np.where),
}
_DERIVED = {
    **EVALUATORS,
    **_BY_EXAMPLE,
    "Where": _plain(np.argwhere),
    "Fill": lambda node, shape, x: np.broadcast_to(x, shape),
}
_MOST_DERIVED, _DEEPEST = 1 << 22, 10


def derive(value: Value, batch_as_one: bool = False, depth: int = _DEEPEST) -> Array | None:
    """The value, if it follows from small constants, by ops that need not be worth folding.

    With `batch_as_one`, a tensor of unknown batch that is alike for all examples has a batch of 1.
    """
    node, shape = value.node, value.shape or ()
    if value.is_constant or not depth or node.fed or not value.dtype:
        return value.constant
    if math.prod(size or 1 for size in shape) > _MOST_DERIVED:
        return None
    is_batch = batch_as_one and shape[:1] == (None,) and None not in shape[1:]
    if is_batch and node.op in ("OnesLike", "ZerosLike", "Fill", "BroadcastTo"):
        x: Any = np.array(node.op == "OnesLike", value.dtype.as_numpy_dtype)
        if len(node.inputs) == 2:
            x = derive(node.inputs[node.op == "Fill"], False, depth - 1)
        is_alike = x is not None and (x.ndim < len(shape) or len(x) == 1)
        return np.broadcast_to(x, (1, *shape[1:])) if is_alike else None  # type: ignore[arg-type]
    if node.op not in _DERIVED:
        return None
    arrays = []
    for each in node.inputs:
        arrays.append(derive(each, is_batch and node.op in _BY_EXAMPLE, depth - 1))
        if arrays[-1] is None:
            return None
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_DERIVED[node.op](node, *arrays))
    except (ValueError, IndexError, TypeError):
        return None


def mark_weights(graph: Graph) -> None:
    for node in graph.ordered():
        derived = node.op in EVALUATORS or node.op in ("Identity", "StopGradient", "Enter")
        node.is_weight = not node.fed and (
            node.op in ("Const", "ReadVariableOp", "VariableV2", "Variable")
            or (derived and all(value.node.is_weight for value in node.inputs))
        )


def fingerprint(array: np.ndarray) -> Hashable:
    """Equal for two arrays of the same numbers in any shape and order, and rarely for others."""
    if array.dtype.kind in "OSUc":
        return id(array)
    return array.dtype, array.size, int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))
