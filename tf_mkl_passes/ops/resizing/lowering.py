"""The spec of a resize, and the op library's kernel for it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...base.config import Config
from ...graph.families import RESIZES
from ...graph.ir import Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Build
from ...rewriting.refusals import Decline
from ...targets import blocked
from ...targets.specs import LibraryOnly
from ...targets.table import CONCAT_STARTERS, Row, kernel

RESIZE = kernel("_MklResize", "A bilinear or nearest resize, or an upsampling", CONCAT_STARTERS)
RESIZE_BYTES = kernel("_MklResizeBytes", "The same from a decoded uint8 image", CONCAT_STARTERS)
ROWS = [
    Row(
        " ".join(RESIZES),
        RESIZE,
        None,
        "A `tf.repeat` along both height and width, as in Keras's upsampling, becomes this too. "
        f"A uint8 image goes to `{RESIZE_BYTES}` if the result is float32",
        True,
    )
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resize(LibraryOnly):
    method: str  # bilinear or nearest, as the node does it; or repeat
    size: Value | Sequence[int]  # the new height and width, or the factors to repeat by


@blocked.lower.register
def _resize(spec: Resize, config: Config) -> Build | Decline:
    flags = ("align_corners", "half_pixel_centers")
    attrs = {name: spec.node.attr(name, False) for name in flags} | {"method": spec.method}

    def build(b: Builder) -> Value:
        size = spec.size if isinstance(spec.size, Value) else b.constant(spec.size, np.int32)
        op = RESIZE_BYTES if spec.x.dtype == tf.uint8 else RESIZE
        return b.op(op, [spec.x, size], None, T=tf.float32, **attrs)

    return build
