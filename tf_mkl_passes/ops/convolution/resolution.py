"""Moves strides and average pools to the side of a convolution where they save arithmetic."""

import math
from collections.abc import Iterator, Sequence

from ...graph import sizes
from ...graph.families import ACTIVATIONS, ADDS
from ...graph.ir import Exactness, Node, Shape, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import Match, X, op, weight
from ...rewriting.refusals import Refused
from ..epilogue.affine import step_of
from ..pooling.lowering import pool_of
from .lowering import Conv, conv_of

_LONGEST_CHAIN = 24


def _conv(node: Node) -> Conv | None:
    """A Conv2D with known, ungrouped weights and no dilation or explicit padding."""
    try:
        conv = conv_of(node) if node.op == "Conv2D" else None
    except Refused:
        return None
    if conv is None or any(conv.pads) or max(conv.dilations) > 1:
        return None
    weights = conv.filter
    known = weights.node.is_weight and weights.is_static and weights.rank == conv.x.rank == 4
    return conv if known and weights.shape and weights.shape[2] == conv.x.channels else None


def _window(conv: Conv) -> Sequence[int]:
    return conv.filter.shape[:2]  # type: ignore[index,return-value]


def _is_pointwise(conv: Conv | None) -> bool:
    return conv is not None and math.prod(_window(conv)) == 1


_POINTWISE = op("Conv2D", X, weight("w"), strides=[1] * 4).where(
    lambda node: _is_pointwise(_conv(node))
)


@rule(
    "pool-first",
    op("AvgPool", _POINTWISE.named("node"))
    .named("pool")
    .where(lambda pool: max(pool_of(pool).strides) > 1 and Exactness.VALUES not in pool.exactness),
)
def pool_first(node: Node, x: Value, w: Value, pool: Node) -> Result:
    """Averaging commutes with a 1x1 convolution, which then has fewer pixels to work on."""
    if not (shape := pool.output.shape):
        return None
    return lambda b: b.like(node, [b.like(pool, [x], (*shape[:3], x.channels)), w], shape)


def _chain(value: Value) -> list[Node]:
    """The convolutions and per-pixel ops that exist only to make `value`, first one first."""
    chain: list[Node] = []
    kept = 0
    while len(chain) < _LONGEST_CHAIN and (not chain or value.only_reader) and not value.index:
        node = value.node
        conv = _conv(node)
        if node.fed or node.controls or node.control_readers:
            break
        if conv and max(conv.strides) == 1 and (_is_pointwise(conv) or conv.padding == "SAME"):
            chain.append(node)
            kept = len(chain)
            if not _is_pointwise(conv):
                break
            value = conv.x
            continue
        images = [each for each in node.inputs if not each.node.is_weight]
        residual = node.op in ADDS and len(images) == 2 and sizes.same(*images)
        if not images or not (residual or node.op in ACTIVATIONS or step_of(node, images[0])):
            break
        chain.append(node)
        value = next((each for each in images if each.only_reader), images[0])
    return chain[:kept][::-1]


def _strides_of(reader: Node) -> Sequence[int] | None:
    """The strides, if the reader looks at single pixels on a grid and at nothing else."""
    if reader.rule == "split-stride" and reader.op == "AvgPool":
        return reader.attr("strides")[1:3]
    conv = _conv(reader)
    return conv.strides if conv and _is_pointwise(conv) and max(conv.strides) > 1 else None


def _thinned(value: Value, strides: Sequence[int]) -> Shape:
    assert value.shape
    sizes = (n and -(-n // stride) for n, stride in zip(value.shape[1:3], strides, strict=True))
    return value.shape[0], *sizes, value.shape[3]


def _subsample(b: Builder, value: Value, strides: Sequence[int]) -> Value:
    window = {"ksize": [1] * 4, "strides": [1, *strides, 1], "padding": "SAME"}
    return b.op("AvgPool", [value], _thinned(value, strides), **window)


@rule("split-stride", op("Conv2D", X, weight("w")).where(lambda node: _strides_of(node)))
def split_stride(node: Node, x: Value, w: Value) -> Result:
    """Makes one shared node of the subsampling, if every reader skips the same pixels."""
    strides, shape = _strides_of(node) or (), node.output.shape
    readers = [reader for reader, _ in x.uses] if len(x.uses) <= 4 else []
    if not (readers and all(_strides_of(r) == strides for r in readers) and shape and _chain(x)):
        return None
    shared = next((reader.output for reader in readers if reader.op == "AvgPool"), None)
    return lambda b: b.like(node, [shared or _subsample(b, x, strides), w], shape, strides=[1] * 4)


def _with_chain(found: Match) -> Iterator[Match]:
    if chain := _chain(found.bound["x"]):
        yield Match(found.bound).bind(chain=chain).take(*chain, *found.nodes)


@rule("hoist-stride", op("AvgPool", X).where(lambda node: _strides_of(node)).then(_with_chain))
def hoist_stride(node: Node, chain: Sequence[Node]) -> Result:
    """Does not compute the pixels that such a node skips."""
    strides, (first, *others) = _strides_of(node) or (), chain
    pads = [pad for size in _window(conv_of(first)) for pad in ((size - 1) // 2, size // 2)]
    padding = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *pads, 0, 0]}
    changes = {"strides": [1, *strides, 1], **(padding if any(pads) else {})}

    def build(b: Builder) -> Value:
        thin = {
            first.output: b.like(first, first.inputs, _thinned(first.output, strides), **changes)
        }
        for each in others:
            inputs = [
                value if value.node.is_weight else thin.get(value) or _subsample(b, value, strides)
                for value in each.inputs
            ]
            thin[each.output] = b.like(each, inputs, _thinned(each.output, strides))
        return thin[chain[-1].output]

    return build
