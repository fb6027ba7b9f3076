"""The geometry that convolutions and pools share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from ..graph.engine import Decline
from ..graph.ir import Node
from ..targets.specs import Window

W = TypeVar("W", bound=Window)
_LARGEST_ATTRIBUTE = 1 << 20


def spatial_attr(node: Node, name: str) -> list[int] | Decline:
    """The height and width (and depth) in a strides, ksize or dilations attribute."""
    rank = 5 if "3D" in node.op else 4
    values = node.attr(name, [1] * rank)
    if node.attr("data_format") not in ("NHWC", "NDHWC"):
        return Decline("unsupported", "the channels are not last")
    if len(values) != rank or not all(0 < value <= _LARGEST_ATTRIBUTE for value in values):
        return Decline("unsupported", f"{name} is not valid")
    if values[0] != 1 or values[-1] != 1:
        return Decline("unsupported", f"{name} is not 1 on the batch and channel axes")
    return values[1:-1]


def spatial_pads(pads: Sequence[int], spatial_axes: int) -> tuple[int, ...] | None:
    """From two numbers for each axis of the tensor, if only spatial axes are padded."""
    inner = tuple(int(pad) for pad in pads[2:-2])
    if len(inner) != 2 * spatial_axes or any(pads[:2]) or any(pads[-2:]):
        return None
    return inner if all(0 <= pad < _LARGEST_ATTRIBUTE // 2 for pad in inner) else None


def with_padding(spec: W) -> list[tuple[Sequence[Node], W]]:
    """The op with the zero Pad that feeds it, if there is one; then the op alone."""
    alone: list[tuple[Sequence[Node], W]] = [([spec.node], spec)]
    pad = spec.x.node
    if pad.op not in ("Pad", "PadV2") or not all(value.is_constant for value in pad.inputs[1:]):
        return alone
    pads = spatial_pads(pad.inputs[1].node.array.ravel().tolist(), len(spec.strides))
    if pads is None or any(v.node.array for v in pad.inputs[2:]):
        return alone
    total = tuple(a + b for a, b in zip(pads, spec.pads, strict=True))
    return [([pad, spec.node], dataclasses.replace(spec, x=pad.inputs[0], pads=total)), *alone]
