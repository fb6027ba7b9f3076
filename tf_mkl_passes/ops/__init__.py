"""The op families. Each folder has one family's rules, lowering, traits and examples.

Importing this package completes the tables of `targets/table.py`, so later layers take them here.
"""

from ..targets import metadata, programs
from ..targets.table import (
    HEAVY_OPS,
    KERNEL_OPS,
    KERNELS,
    LAYOUT_OPS,
    LIBRARY_OPS,
    NARROWABLE_OPS,
    NATIVE_OPS,
    PATTERN_OPS,
    PURPOSES,
    RETIRED_OPS,
)
from . import (
    attention,
    convolution,
    decoding,
    dense,
    dropout,
    elementwise,
    fusions,
    interactions,
    lookups,
    losses,
    memos,
    norms,
    pooling,
    precision,
    quantized,
    recurrence,
    resizing,
    updates,
)

__all__ = [
    "FAMILIES",
    "FUSED_OPS",
    "HEAVY_OPS",
    "KERNELS",
    "KERNEL_OPS",
    "LAYOUT_OPS",
    "LIBRARY_OPS",
    "NARROWABLE_OPS",
    "NATIVE_OPS",
    "PATTERN_OPS",
    "PURPOSES",
    "RETIRED_OPS",
    "metadata",
    "programs",
]

FUSED_OPS = fusions.steps.OPS  # the stock ops that a fusion can hold

# Within a stage, the families run in this order.
FAMILIES = [
    *(module.FAMILY for module in (convolution, dense, pooling, norms, fusions, attention)),
    *(module.FAMILY for module in (memos, elementwise, dropout, losses)),
    *(module.FAMILY for module in (interactions, lookups, updates, resizing, recurrence)),
    *(module.FAMILY for module in (decoding, quantized, precision)),
]
