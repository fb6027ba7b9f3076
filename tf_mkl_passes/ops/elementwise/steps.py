"""The one encoder of element-wise steps, for every kernel that runs the library's interpreter."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from ...graph.families import ACTIVATION_GRADIENTS

# Each implementation of these has its own last digits.
CURVES = ("Sigmoid", "Tanh", "Elu", "Exp", "Log", "Sqrt", "Rsqrt", "Reciprocal", "Erf", "Erfc")
# The interpreter's step for each stock op.
STEPS = {
    **{name: name for name in "Sub Mul Maximum Minimum SquaredDifference RealDiv".split()},
    **{name: name for name in (*CURVES, "Relu", "Relu6", "Neg", "Abs", *ACTIVATION_GRADIENTS)},
    **dict.fromkeys(("Add", "AddV2", "AddN", "BiasAdd"), "AddV2"),
    "Square": "Mul",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An op on its operands, each of which is an earlier step, an input, or a literal int.

    Anything hashable can name an input. An op of one operand gets it twice.
    """

    op: str
    operands: Sequence[Hashable]


def numbering(inputs: Sequence[Hashable], steps: Sequence[Step]) -> dict[Hashable, int]:
    """The kernels number the inputs first, and then the result of each step."""
    return {value: number for number, value in enumerate([*inputs, *steps])}


def encode(inputs: Sequence[Hashable], steps: Sequence[Step], width: int = 2) -> dict[str, Any]:
    """The attributes `ops` and `operands`, the second with `width` numbers for each step."""
    numbers = numbering(inputs, steps)
    padded = ([*step.operands, *[step.operands[-1]] * width][:width] for step in steps)
    operands = [x if isinstance(x, int) else numbers[x] for each in padded for x in each]
    return {"ops": [step.op for step in steps], "operands": operands}
