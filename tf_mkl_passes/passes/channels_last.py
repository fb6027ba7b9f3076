"""Turns NCHW ops into NHWC ones between transposes, and cancels the transposes that then meet."""

from collections.abc import Sequence

import numpy as np

from ..graph import families, shapes, sizes
from ..graph.families import BATCH_NORMS, CONVOLUTION_GRADIENTS, FILTER_GRADIENTS, POOL_GRADIENTS
from ..graph.ir import Node, Value
from ..ops.family import Run
from ..rewriting.builder import Builder
from ..rewriting.engine import Result, rule
from ..rewriting.patterns import ANY, X, op
from ..rewriting.refusals import Decline
from ..targets.gates import reason_to_stay_stock

_WINDOWS = (*families.CONVOLUTIONS, *families.POOLS)
_PER_CHANNEL = ("BiasAdd", *BATCH_NORMS)
_ELEMENTWISE = (
    *families.ACTIVATIONS,
    *"Add AddV2 AddN Sub Mul RealDiv Maximum Minimum Neg Erf Erfc".split(),
)
_MADE_HERE = ("channels-last", "sink-transpose")


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _before(value: Value, order: Sequence[int]) -> Value | None:
    """The tensor that `value` is this transpose of, if it is one."""
    node = value.producer("Transpose")
    found = node and node.inputs[1].is_constant and node.inputs[1].node.array.tolist() == [*order]
    return node.inputs[0] if node and found else None


def _transpose(b: Builder, value: Value, order: Sequence[int]) -> Value:
    if undone := _before(value, np.argsort(order).tolist()):
        return undone
    return b.transpose(value, order)


def _between_transposes(
    b: Builder, node: Node, inputs: Sequence[Value], rank: int, **changes: object
) -> Value:
    """The node on channels-last inputs, and its result channels first again."""
    if node.op in FILTER_GRADIENTS:
        return b.like(node, inputs, None, **changes)
    result = b.like(node, inputs, shapes.permuted(node.output.shape, _to_last(rank)), **changes)
    if node.output.rank == rank:
        result.sizes = tuple(sizes.of(node.output)[axis] for axis in _to_last(rank))
    return _transpose(b, result, _to_first(rank))


def _roles(node: Node) -> str:
    """A letter for each input: "i" for an image, "s" for an image's shape, "-" for any other."""
    if node.op in CONVOLUTION_GRADIENTS:
        return "i-i" if node.op in FILTER_GRADIENTS else "s-i"
    if node.op in POOL_GRADIENTS:
        return "iii" if node.op in families.MAX_POOL_GRADIENTS else "si"
    adds = "Add" in node.attr("fused_ops", [])
    return "i".ljust(len(node.inputs) - adds, "-") + "i" * adds


@rule(
    "channels-last",
    op((*_WINDOWS, *CONVOLUTION_GRADIENTS, *POOL_GRADIENTS, *_PER_CHANNEL), X, ...).where(
        lambda node: node.attr("data_format") in ("NCHW", "NCDHW")
    ),
)
def channels_last(node: Node, x: Value) -> Result:
    rank, roles = 5 if node.op in families.VOLUMES else 4, _roles(node)
    if node.op in _PER_CHANNEL:  # worth it only where a transpose cancels
        rank = x.rank or 0
        if rank not in (4, 5) or not _before(x, _to_first(rank)):
            return None
    if any(role == "s" and v.shape != (rank,) for role, v in zip(roles, node.inputs, strict=True)):
        return None
    order = _to_last(rank)
    changes: dict[str, object] = {
        "data_format": "NDHWC" if rank == 5 and node.op != "BiasAdd" else "NHWC"
    }
    for name in ("strides", "dilations", "ksize", "explicit_paddings"):
        if values := node.attr(name):
            if len(values) % rank:
                return None
            changes[name] = np.reshape(values, (rank, -1))[order].ravel().tolist()

    def build(b: Builder) -> Value:
        def moved(role: str, value: Value) -> Value:
            if role != "s":
                return _transpose(b, value, order) if role == "i" else value
            return b.gather(value, b.constant(order, np.int32), shape=(rank,))

        return _between_transposes(b, node, [*map(moved, roles, node.inputs)], rank, **changes)

    return build


def _source(value: Value, rank: int) -> Value | None:
    """The channels-last result of a convolution or pool, that `value` is the transpose of."""
    source = _before(value, _to_first(rank))
    return (
        source
        if source and (source.node.op in _WINDOWS or source.node.rule in _MADE_HERE)
        else None
    )


def _is_movable(node: Node) -> bool:
    return node.output.rank in (4, 5) and not reason_to_stay_stock(node)


@rule("sink-transpose", op("Transpose", X, ANY).where(_is_movable))
def cancel_transposes(node: Node, x: Value) -> Result:
    rank = node.output.rank or 0
    if not _before(node.output, _to_last(rank)) or not (undone := _source(x, rank)):
        return None
    pinned = not any(reader.outputs for reader, _ in node.output.uses)
    return lambda b: b.op("Identity", [undone]) if pinned else undone


@rule("sink-transpose", op((*_ELEMENTWISE, "ConcatV2", "Pad"), ...).where(_is_movable))
def sink_transpose(node: Node) -> Result:
    """Moves such a transpose down past a cheap op, toward the one that undoes it."""
    rank = node.output.rank or 0
    order = _to_last(rank)
    images, extra = node.inputs, None
    if node.op in ("ConcatV2", "Pad"):
        *images, last = node.inputs
        if (extra := last.constant) is None or extra.size != (2 * rank if node.op == "Pad" else 1):
            return None
        extra = extra[order] if node.op == "Pad" else np.argsort(order)[extra.item() % rank]

    def per_channel(value: Value) -> int | None:
        shape = (1,) * (rank - (value.rank or 0)) + (value.shape or ())
        fits = extra is None and value.is_static and all(n == 1 for n in (shape[0], *shape[2:]))
        return shape[1] if fits else None

    sources = [_source(value, rank) for value in images]
    if not any(sources) or not all(
        s or per_channel(v) for s, v in zip(sources, images, strict=True)
    ):
        return None

    def build(b: Builder) -> Value:
        inputs = [
            source or (b.reshape(value, [per_channel(value) or 1]) if value.rank else value)
            for source, value in zip(sources, images, strict=True)
        ]
        if extra is not None:
            inputs.append(b.constant(extra, node.inputs[-1].node.array.dtype))
        return _between_transposes(b, node, inputs, rank)

    return build if node.op != "AddN" or all(sources) else None


def apply(run: Run) -> None:
    def gate_layout_ops(anchor: Node, nodes: Sequence[Node]) -> Decline | None:
        return run.gates(anchor, nodes) if anchor.attr("data_format") else None

    run.engine.sweep([channels_last, cancel_transposes, sink_transpose], gate_layout_ops)
