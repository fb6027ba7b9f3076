"""What a rule asks a target to compute. No spec names a kernel."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from ..graph.ir import Node, Shape, Value
from ..rewriting.builder import Builder


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0  # LeakyRelu's slope
    composed: bool = False  # written as several ops


@dataclasses.dataclass(frozen=True)
class Affine:
    """x * scale + bias. `vectors` builds the two, one value a channel; either may be None.

    Where live variables shift x first, they may be too large to fold into the bias. It is then
    (x + each of `early_shifts`) * scale + bias, and the kernel decides when it sees them.
    """

    scales: bool = False
    shifts: bool = False
    constant: bool = True
    passes: int = 0  # over the data, that the stock ops take
    vectors: Callable[[Builder], tuple[Value | None, Value | None]] = lambda b: (None, None)
    early_shifts: Callable[[Builder], Sequence[Value]] | None = None

    def __bool__(self) -> bool:
        return self.scales or self.shifts


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What is fused after an op: activation(affine(x) + addend)."""

    affine: Affine = Affine()
    addend: Value | None = None
    addend_fits: bool = True  # it is sure not to broadcast
    activation: Activation | None = None
    shape: Shape | None = None  # of its result

    def __bool__(self) -> bool:
        return bool(self.affine or self.addend or self.activation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    node: Node  # the op at the heart of it
    x: Value
    epilogue: Epilogue = Epilogue()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rename(Spec):
    """The node as it is, on another kernel."""

    attrs: Mapping[str, object] = dataclasses.field(default_factory=dict)  # that only it has


@dataclasses.dataclass(frozen=True, kw_only=True)
class LibraryOnly(Spec):
    """Asked only of a target that has the op library."""
