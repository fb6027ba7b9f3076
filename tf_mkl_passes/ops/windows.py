"""The geometry that convolutions and pools share."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ..graph.families import VOLUMES
from ..graph.ir import Node, Value
from ..rewriting.patterns import Pattern, X, constant, either, op, tensor
from ..rewriting.refusals import require
from ..targets.specs import Spec

Pads = tuple[int, ...]  # before and after, for each spatial axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window(Spec):
    """Channels last. `pads` are zeros around the image, added before `padding` applies."""

    strides: Sequence[int]
    padding: str  # SAME or VALID
    pads: Pads


W = TypeVar("W", bound=Window)
_LARGEST_ATTRIBUTE = 1 << 20


def spatial_attr(node: Node, name: str) -> list[int]:
    """The height and width (and depth) in a strides, ksize or dilations attribute."""
    rank = 5 if node.op in VOLUMES else 4
    values = node.attr(name, [1] * rank)
    require(node.attr("data_format") in ("NHWC", "NDHWC"), "the channels are not last")
    is_valid = len(values) == rank and all(0 < value <= _LARGEST_ATTRIBUTE for value in values)
    require(is_valid, f"{name} is not valid")
    require(values[0] == values[-1] == 1, f"{name} is not 1 on the batch and channel axes")
    return values[1:-1]


def spatial_pads(pads: Sequence[int]) -> tuple[int, ...]:
    """Keeps the spatial part of a padding. The result is empty if another axis is padded."""
    inner = tuple(int(pad) for pad in pads[2:-2])
    fits = all(0 <= pad < _LARGEST_ATTRIBUTE // 2 for pad in inner)
    return inner if fits and not any([*pads[:2], *pads[-2:]]) else ()


_ZERO = tensor("", lambda value: value.is_constant and not value.node.array.any())


def padded_image(*, kept: bool = False) -> Pattern:
    """`x`, with or without zeros around it."""
    forms = [op("Pad", X, constant("pads")), op("PadV2", X, constant("pads"), _ZERO)]
    padded = either(*(form.kept() if kept else form for form in forms))
    return padded.where(lambda pads: spatial_pads(pads.ravel())) | X


PADDED_IMAGE = padded_image()


def with_padding(spec: W, x: Value, pads: np.ndarray | None) -> W:
    if pads is None:
        return spec
    more = spatial_pads(pads.ravel().tolist())
    require(len(more) == len(spec.pads), "the padding is not valid")
    return dataclasses.replace(spec, x=x, pads=tuple(map(sum, zip(more, spec.pads, strict=True))))
