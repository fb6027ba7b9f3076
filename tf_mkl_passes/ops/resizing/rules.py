"""Resizing images, by an op for that or by repeating their pixels."""

import tensorflow as tf

from ...base.config import AllowList
from ...graph.families import RESIZES
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op, tensor
from ...rewriting.refusals import require
from ...targets.gates import reason_to_stay_stock
from ...targets.target import Target
from ..repeats import repeat
from .lowering import Resize


@rule("resize", op(RESIZES, X, tensor("size")))
def resize(target: Target, node: Node, x: Value, size: Value) -> Result:
    both = node.attr("align_corners") and node.attr("half_pixel_centers")
    require(not both, "it both aligns the corners and has half-pixel centres")
    method = "bilinear" if node.op == "ResizeBilinear" else "nearest"
    return target.lower(Resize(node=node, x=x, method=method, size=size))


_BYTES = tensor("x", lambda value: value.dtype == tf.uint8)
_DECODED = op("Cast", _BYTES, DstT=tf.float32).kept() | _BYTES


@rule("resize", op(RESIZES, _DECODED, tensor("size")))
def resize_bytes(target: Target, node: Node, x: Value, size: Value) -> Result:
    """Only the pixels that the result needs are converted, and a photograph has many more."""
    is_ours = node.op in AllowList(target.config) and not reason_to_stay_stock(node)
    return (
        resize.decide(target, node, x, size)
        if is_ours and node.output.dtype == tf.float32
        else None
    )


Repeat = tuple[int, int]


@rule("upsample", repeat(repeat(X, "first"), "second"))
def upsample(target: Target, node: Node, x: Value, first: Repeat, second: Repeat) -> Result:
    factors = dict([first, second])
    if (
        x.rank != 4
        or x.dtype != tf.float32
        or factors.keys() != {1, 2}
        or reason_to_stay_stock(node)
    ):
        return None
    if "ResizeNearestNeighbor" not in AllowList(target.config):
        return None
    return target.lower(Resize(node=node, x=x, method="repeat", size=[factors[1], factors[2]]))
