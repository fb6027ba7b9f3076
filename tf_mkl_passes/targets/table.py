"""The kernels of each target and the stock ops that they stand for.

Each op family fills in its part of these tables as `tf_mkl_passes.ops` is imported.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ..graph.families import REMAPPED


class Kernels(NamedTuple):
    blocked: str | None
    native: str | None
    is_rename: bool  # the native kernel takes the op's own inputs and attributes


KERNELS: dict[str, Kernels] = {}  # by stock op
PURPOSES: dict[str, str] = {}  # of the op library's kernels, for the manual

# Each of these sets is a trait: the ops that have it.
KERNEL_OPS: set[str] = set()  # the kernels of both targets
LIBRARY_OPS: set[str] = set()  # those that need the op library
NATIVE_OPS: set[str] = set()  # TensorFlow's own oneDNN kernels
RETIRED_OPS: set[str] = set()  # only models of an earlier format hold these
LAYOUT_OPS: set[str] = set()  # these take and give a metadata tensor for each data tensor
BINARY_OPS: set[str] = set()  # these need both inputs in one layout
ONE_FOR_ONE: set[str] = set()  # these take the inputs of their stock op and nothing else
NARROW_WRITERS: set[str] = set()  # cheap kernels that can read and write int8 or bfloat16
NARROWABLE_OPS: set[str] = set()  # float32 layers that have a form in int8
CONCAT_STARTERS: set[str] = set()  # a concat gains from our kernel if it reads one of these
OVERHEAD_BOUND: set[str] = set()  # the ops around these cost more to dispatch than to compute
KEEPS_RESULTS: set[str] = set()  # a result of these keeps its address as long as its content
LOOP_KERNELS: set[str] = set()  # each replaces a whole loop; two can run side by side
EMPTY_UNSAFE: set[str] = set()  # on an empty tensor these give a wrong shape, raise or abort
SUMS_OVER_BATCH: set[str] = set()  # those of them to which a batch of zeros adds nothing
HEAVY_OPS: set[str] = set()  # stock ops, without one of which a graph has nothing to gain
PATTERN_OPS: set[str] = set()  # stock ops that have no kernel, but at which a rule may start


def kernel(name: str, purpose: str, *traits: set[str]) -> str:
    """Declares an op of the op library, and returns its name."""
    PURPOSES[name] = purpose
    for trait in (KERNEL_OPS, LIBRARY_OPS, *traits):
        trait.add(name)
    return name


def native_kernel(name: str, *traits: set[str]) -> str:
    """Declares one of TensorFlow's oneDNN ops, and returns its name."""
    for trait in (KERNEL_OPS, NATIVE_OPS, *traits):
        trait.add(name)
    return name


@dataclasses.dataclass(frozen=True)
class Row:
    """Declares stock ops and their kernels. It is also a row of docs/ops.md.

    In a kernel's name, {} stands for the op's. A note replaces the kernel's name in the manual.
    """

    ops: str
    blocked: str | None
    native: str | None
    condition: str
    is_heavy: bool = False
    native_traits: Sequence[set[str]] = ()
    blocked_note: str | None = None
    native_note: str | None = None

    def __post_init__(self) -> None:
        for op in self.ops.split():
            blocked, native = (n and n.format(op.lstrip("_")) for n in (self.blocked, self.native))
            is_rename = "{}" in (self.native or "") and op not in REMAPPED
            KERNELS[op] = Kernels(
                blocked, native and native_kernel(native, *self.native_traits), is_rename
            )
            HEAVY_OPS.update([op] * self.is_heavy)


STAYS_STOCK, ONLY_FUSED = "Stays stock", "Only in a fusion"
