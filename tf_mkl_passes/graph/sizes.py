"""Follows unknown sizes through the graph, and through the arithmetic that it does on shapes.

Each value of known rank has `sizes`, and each small integer tensor has `contents`. Equal numbers
are equal whenever the graph runs without an error. Tracing also finds reshapes that cannot fail.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from . import families, folding, symbols
from .ir import Node, Value
from .symbols import Number

# None where a size follows from nothing.
Sizes = Sequence[Number | None]
_MOST_CONTENTS, _MOST_TERMS = 16, 8
_LIKE_INPUT = (
    *(*families.UNARY, *families.ACTIVATION_GRADIENTS, *families.BATCH_NORMS),
    *"Identity StopGradient Cast BiasAdd Softmax LogSoftmax ZerosLike OnesLike ReverseV2 Cumsum "
    "MatrixBandPart LogicalNot AddN StringToHashBucketFast AsString Bucketize".split(),
    *"RsqrtGrad SqrtGrad ReciprocalGrad EluGrad LeakyReluGrad MaxPoolGrad".split(),
    *(families.UPDATE_SLICE, "EnsureShape"),
)


def of(value: Value) -> tuple[Number, ...]:
    """Empty if the rank is not known."""
    shape, traced = value.shape or (), value.sizes
    if len(traced) != len(shape):
        traced = (0,) * len(shape)
    pairs = zip(shape, traced, strict=True)
    # A size that was traced as a plain number has been written into the shape.
    value.sizes = tuple(
        n if n is not None else symbols.fresh() if isinstance(size, int) else size
        for n, size in pairs
    )
    return value.sizes


def assign(value: Value, known: Sequence[Number]) -> None:
    value.sizes = tuple(known)
    value.shape = tuple(n if isinstance(n, int) else None for n in known)


def contents(value: Value) -> np.ndarray | None:
    """The numbers in a small integer tensor, as an array of objects."""
    if value.contents is None and _is_small(value):
        shape: Any = value.shape
        unknown = [symbols.fresh(is_size=False) for _ in np.ndindex(shape)]
        value.contents = _objects(value.node.array if value.is_constant else unknown).reshape(shape)
    return value.contents


def same(x: Value, y: Value) -> bool:
    """Whether the two are sure to have one shape at run time."""
    return x.shape is not None and y.shape is not None and of(x) == of(y)


def fits_in(part: Value, whole: Sequence[Number]) -> bool:
    """Whether broadcasting `part` against these sizes is sure to leave them as they are."""
    pairs = zip(reversed(of(part)), reversed(whole), strict=False)
    fits = all(symbols.broadcast(pair) == pair[1] for pair in pairs)
    return part.rank is not None and part.rank <= len(whole) and fits


def trace(node: Node) -> None:
    """Sets the node's symbolic sizes. Its inputs must already have theirs, and their shapes."""
    if node.fed or not node.outputs:
        return
    try:
        _trace_sizes(node)
        _trace_contents(node)
        node.checks_sizes = node.checks_sizes and not _cannot_fail(node)
    except (ValueError, IndexError, TypeError):
        pass  # nothing follows, or TensorFlow will refuse the node


def _cannot_fail(reshape: Node) -> bool:
    x, out = reshape.inputs[0], reshape.output
    if reshape.op == "Squeeze":
        return all(_ranked(x)[axis] == 1 for axis in reshape.attr("squeeze_dims"))
    if reshape.inputs[1].is_constant and sorted(_numbers(reshape.inputs[1])) in ([-1], [-1, 1]):
        return True
    before, after = (symbols.usual(symbols.product(_ranked(value))) for value in (x, out))
    return before == after


def _objects(numbers: Any) -> np.ndarray:
    array = np.array(numbers, object)
    plain = [int(n) if isinstance(n, np.integer) else n for n in array.flat]
    return np.array(plain, object).reshape(array.shape)


def _is_small(value: Value) -> bool:
    small = value.is_static and symbols.product(of(value)) in range(_MOST_CONTENTS + 1)
    return small and value.dtype in (tf.int32, tf.int64)


def _is_simple(number: Number) -> bool:
    terms = symbols.terms(number)
    return len(terms) <= _MOST_TERMS and all(
        len(m) <= _MOST_TERMS and abs(c) < 1 << 31 for m, c in terms
    )


def _trace_sizes(node: Node) -> None:
    if node.op not in _RULES or (found := _RULES[node.op](node, *node.inputs)) is None:
        return

    def is_usable(size: Number | None) -> bool:
        return size >= 0 if isinstance(size, int) else size is not None and _is_simple(size)

    for value in node.outputs if node.op in ("Split", "SplitV") else node.outputs[:1]:
        if value.rank is None:
            value.shape = (None,) * len(found)
        if value.rank == len(found):
            value.sizes = tuple(
                new if is_usable(new) and not isinstance(old, int) else old  # type: ignore[misc]
                for old, new in zip(of(value), found, strict=True)
            )
            value.shape = tuple(n if isinstance(n, int) else None for n in value.sizes)


def _trace_contents(node: Node) -> None:
    x, result = node.inputs[:1], node.output
    if not x or not _is_small(result):
        return
    if node.op == "Unpack":
        for value, part in zip(
            node.outputs, np.moveaxis(_known(x[0]), node.attr("axis"), 0), strict=True
        ):
            value.contents = _objects(part)
        return
    if node.op in ("Shape", "Size"):
        found: Any = _ranked(x[0]) if node.op == "Shape" else symbols.product(_ranked(x[0]))
    elif node.op in _ARITHMETIC:
        found = _ARITHMETIC[node.op](node, *map(_known, node.inputs))
    else:
        return
    array = _objects(found)
    if array.shape == result.shape and all(n is not None and _is_simple(n) for n in array.flat):
        result.contents = array


def _ranked(value: Value) -> list[Number]:
    if value.rank is None:
        raise ValueError("its rank is not known")
    return [*of(value)]


def _known(value: Value) -> np.ndarray:
    """Returns the value's contents as plain integers, if none of them is symbolic."""
    if (array := contents(value)) is None:
        raise ValueError("it is no small integer tensor")
    return array.astype(np.int64) if all(isinstance(n, int) for n in array.flat) else array


def _numbers(value: Value) -> list[Any]:
    return _known(value).ravel().tolist()


def _part(node: Node, x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> np.ndarray | None:
    is_known = x.ndim == 1 and begin.dtype != object and size.dtype != object
    return x[begin.item() :][: None if size.item() < 0 else size.item()] if is_known else None


def _reduce_nothing(node: Node, x: np.ndarray, axes: np.ndarray) -> np.ndarray | None:
    return None if axes.size else x


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        op: folding.EVALUATORS[op]
        for op in "Reshape Transpose ExpandDims Squeeze Pack ConcatV2 StridedSlice GatherV2 Add "
        "AddV2 Sub Mul Neg Prod".split()
    },
    "Identity": lambda node, x: x,
    "Slice": _part,
    "Cast": lambda node, x: x if node.attr("DstT") == tf.int64 else None,
    "Max": _reduce_nothing,
    "Range": lambda node, start, limit, step: [*range(start, limit, step)],
    "FloorDiv": lambda node, x, y: np.frompyfunc(symbols.quotient, 2, 1)(x, y),
}


def _broadcast(*shapes: Sequence[Number]) -> list[Number]:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [*map(symbols.broadcast, axes)][::-1]


def _element_wise(node: Node, *operands: Value) -> Sizes | None:
    # Without that error, a comparison of unlike shapes gives one truth value.
    return (
        _broadcast(*map(_ranked, operands)) if node.attr("incompatible_shape_error", True) else None
    )


def _reshape(node: Node, x: Value, shape: Value) -> Sizes:
    wanted = _numbers(shape)
    # A number that may be -1 says nothing about the size.
    found = [n if symbols.is_size(n) else None for n in wanted]
    if found.count(None) == 1 and x.rank is not None:
        others = [n for n in found if n is not None]
        if wanted[found.index(None)] == -1:
            found[found.index(None)] = symbols.wildcard(of(x), others)
    return found


def _expand_dims(node: Node, x: Value, axis: Value) -> Sizes:
    sizes = _ranked(x)
    sizes.insert(_numbers(axis)[0] % (len(sizes) + 1), 1)
    return sizes


def _without(x: Value, axes: Sequence[int], keep: bool) -> Sizes:
    sizes = _ranked(x)
    gone = {axis % max(len(sizes), 1) for axis in axes}
    return [1 if i in gone else n for i, n in enumerate(sizes) if keep or i not in gone]


def _concat(node: Node, *inputs: Value) -> Sizes:
    *parts, axis = inputs
    sizes, at = _ranked(parts[0]), _numbers(axis)[0]
    sizes[at] = sum(_ranked(part)[at] for part in parts)
    return sizes


def _pack(node: Node, *parts: Value) -> Sizes:
    sizes = _ranked(parts[0])
    sizes.insert(node.attr("axis") % (len(sizes) + 1), len(parts))
    return sizes


def _sized_slice(node: Node, x: Value, begin: Value, size: Value) -> Sizes:
    return [n if symbols.is_size(n) else None for n in _numbers(size)]


def _split(x: Value, axis: Value) -> Sizes:
    sizes: list[Number | None] = [*_ranked(x)]
    sizes[_numbers(axis)[0]] = None
    return sizes


def _product(node: Node, x: Value, y: Value, *args: Value) -> Sizes:
    a, b = _ranked(x), _ranked(y)
    rows = a[-1 if node.attr("transpose_a") or node.attr("adj_x") else -2]
    columns = b[-2 if node.attr("transpose_b") or node.attr("adj_y") else -1]
    return [*_broadcast(a[:-2], b[:-2]), rows, columns]


def _einsum(node: Node, *operands: Value) -> Sizes:
    equation, _, result = node.attr("equation").replace("...", ".").partition("->")
    known: dict[str, Sequence[Number]] = {}
    for labels, operand in zip(equation.split(","), operands, strict=True):
        sizes = _ranked(operand)
        for label in labels:
            count = (operand.rank or 0) - len(labels) + 1 if label == "." else 1
            known[label], sizes = _broadcast(known.get(label, ()), sizes[:count]), sizes[count:]
    return [n for label in result for n in known.get(label, ())]


def _slice(node: Node, x: Value, begin: Value, end: Value, strides: Value) -> Sizes:
    """The size of an axis follows if it is taken whole, or if it and its bounds are known."""
    sizes, found = _ranked(x), list[Number | None]()

    def has(mask: str, i: int) -> bool:
        return bool(node.attr(f"{mask}_mask") >> i & 1)

    steps = _numbers(strides)
    named = sum(not has("new_axis", i) and not has("ellipsis", i) for i in range(len(steps)))
    skipped = len(sizes) - named
    for i, step in enumerate(steps):
        if has("ellipsis", i):
            found, sizes = found + sizes[:skipped], sizes[skipped:]
        elif has("new_axis", i):
            found.append(1)
        else:
            size, whole = sizes.pop(0), has("begin", i) and has("end", i) and step in (1, -1)
            if has("shrink_axis", i):
                continue
            if isinstance(size, int) and all(v.is_constant for v in (begin, end, strides)):
                index = folding.slice_index(node, *(v.node.array for v in (begin, end, strides)))
                found.append(len(range(size)[index[i]]))
            else:
                found.append(size if whole else None)
    return found + sizes


def _window(node: Node, x: Value, *others: Value) -> Sizes:
    sizes: list[Number | None] = [*_ranked(x)]
    channels = 1 if node.attr("data_format") in ("NCHW", "NCDHW") else len(sizes) - 1
    same = node.attr("padding") == "SAME"
    pairs = zip(sizes, node.attr("strides"), strict=True)
    return [
        n if stride == 1 and i != channels and (same or i == 0) else None
        for i, (n, stride) in enumerate(pairs)
    ]


def _gather(node: Node, table: Value, ids: Value, axis: Value | None = None) -> Sizes | None:
    if node.attr("batch_dims"):
        return None
    if axis is None:  # from a variable
        return [*_ranked(ids), *[None] * (len(_ranked(node.output)) - (ids.rank or 0))]
    sizes, at = _ranked(table), _numbers(axis)[0] % max(table.rank or 0, 1)
    return [*sizes[:at], *_ranked(ids), *sizes[at + 1 :]]


def _range(node: Node, start: Value, limit: Value, step: Value) -> Sizes | None:
    # TensorFlow refuses a limit below the start.
    return [_numbers(limit)[0] - _numbers(start)[0]] if _numbers(step) == [1] else None


def _pad(node: Node, x: Value, pads: Value, *fill: Value) -> Sizes:
    pairs = zip(_ranked(x), _known(pads).tolist(), strict=True)
    return [n + before + after for n, (before, after) in pairs]


_RULES: dict[str, Callable[..., Sizes | None]] = {
    **dict.fromkeys(_LIKE_INPUT, lambda node, x, *others: _ranked(x)),
    **dict.fromkeys(families.BROADCASTING, _element_wise),
    **dict.fromkeys((*families.MATMULS, "_FusedMatMul"), _product),
    **dict.fromkeys((*families.CONVOLUTIONS, *families.POOLS), _window),
    **dict.fromkeys(
        ("Mean", "Sum", "Max", "Min", "Prod", "All", "Any"),
        lambda node, x, axes: _without(x, _numbers(axes), node.attr("keep_dims")),
    ),
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    **dict.fromkeys(("GatherV2", "ResourceGather"), _gather),
    **dict.fromkeys(
        families.RESIZES, lambda node, x, size: [_ranked(x)[0], *_numbers(size), _ranked(x)[3]]
    ),
    "Reshape": _reshape,
    "ExpandDims": _expand_dims,
    "Squeeze": lambda node, x: (
        _without(x, axes, False) if (axes := node.attr("squeeze_dims")) else None
    ),
    "Transpose": lambda node, x, order: [_ranked(x)[i] for i in _numbers(order)],
    "ConcatV2": _concat,
    "Pack": _pack,
    "Slice": _sized_slice,
    "Split": lambda node, axis, x: _split(x, axis),
    "SplitV": lambda node, x, lengths, axis: _split(x, axis),
    "StridedSlice": _slice,
    "Einsum": _einsum,
    "Range": _range,
    "Tile": lambda node, x, times: [
        n * k for n, k in zip(_ranked(x), _numbers(times), strict=True)
    ],
    "Fill": lambda node, shape, number: _numbers(shape),
    **dict.fromkeys(
        ("RandomUniform", "StatelessRandomUniformV2"), lambda node, shape, *seeds: _numbers(shape)
    ),
    "BroadcastTo": lambda node, x, shape: _numbers(shape),
}
