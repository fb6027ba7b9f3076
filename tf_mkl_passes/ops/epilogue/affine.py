"""Chains of per-channel multiplications and additions: biases, batch norms, scales."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from ...analysis.exactness import AMPLIFIED, is_round
from ...graph.families import ADDS, BATCH_NORMS
from ...graph.folding import EVALUATORS
from ...graph.ir import Exactness, Node, Value
from ...rewriting.builder import Builder
from ...rewriting.refusals import Refused, refuse
from ...targets.specs import Affine

T = TypeVar("T")
CHAIN_OPS = ("BiasAdd", "Add", "AddV2", "Sub", "Mul", "RealDiv", *BATCH_NORMS)
# Folding (x - m) * s into x * s - m * s costs about 6e-8 of m * s in absolute error.
_LARGEST_FOLDED_SHIFT = 500.0
_LARGEST_EPSILON = 1e-3
_NONE = Exactness(0)


@dataclasses.dataclass(frozen=True)
class AffineStep:
    """One of "AddV2", "Sub", "Mul" and "RealDiv" with `operands[0]`; "From", which subtracts the
    value from it; "Norm" with scale, offset, mean and variance; or "Rescale", a Norm with no mean.
    """

    op: str
    operands: Sequence[Value]
    epsilon: float = 0.0
    exactness: Exactness = _NONE  # of its result

    @property
    def scales(self) -> bool:
        return self.op not in ("AddV2", "Sub")

    @property
    def shifts(self) -> bool:
        return self.op not in ("Mul", "RealDiv")


def is_per_channel(operand: Value, x: Value) -> bool:
    """Whether `operand` is a weight that varies along the last axis of `x` at most."""
    if not operand.node.is_weight or operand.shape is None or not x.channels:
        return False
    fits = len(operand.shape) <= (x.rank or 0) and all(size == 1 for size in operand.shape[:-1])
    return fits and operand.shape[-1:] in ((), (1,), (x.channels,))


def step_of(node: Node, x: Value) -> AffineStep | None:
    """The step that `node` applies to `x`, if it is one."""
    if node.op not in CHAIN_OPS or node.attr("data_format", "NHWC") not in ("NHWC", "NDHWC"):
        return None
    operands = [value for value in node.inputs if value is not x]
    first = node.inputs[0] is x
    if len(operands) != len(node.inputs) - 1 or not all(is_per_channel(v, x) for v in operands):
        return None
    if node.op == "BiasAdd" or node.op in BATCH_NORMS:
        if not first or node.attr("is_training") or any(v.shape != (x.channels,) for v in operands):
            return None
    elif not first and node.op in ("Sub", "RealDiv"):
        return AffineStep("From", operands, exactness=node.exactness) if node.op == "Sub" else None
    if node.op in BATCH_NORMS:
        return AffineStep("Norm", operands, node.attr("epsilon"), node.exactness)
    return AffineStep(
        "AddV2" if node.op in (*ADDS, "BiasAdd") else node.op, operands, exactness=node.exactness
    )


def _compose(
    steps: Sequence[AffineStep],
    read: Callable[[Value], T],
    number: Callable[[float], T],
    do: Callable[..., T],
) -> Iterator[tuple[T | None, T | None]]:
    """(scale, bias) after each operation, where None is a scale of 1 or a bias of 0."""
    scale = bias = None
    for step in steps:
        first, *rest = map(read, step.operands)
        operations = [(step.op, first)]
        if step.op in ("Norm", "Rescale"):
            offset, *means, variance = rest
            factor = do("Mul", first, do("Rsqrt", do("AddV2", variance, number(step.epsilon))))
            operations = [*(("Sub", mean) for mean in means), ("Mul", factor), ("AddV2", offset)]
        elif step.op == "From":
            operations = [("Mul", number(-1)), ("AddV2", first)]
        elif step.op == "RealDiv":
            operations = [("Mul", do("Reciprocal", first))]
        for op, operand in operations:
            if op == "Mul":
                scale = operand if scale is None else do(op, scale, operand)
            if bias is not None:
                bias = do(op, bias, operand)
            elif op != "Mul":
                bias = operand if op == "AddV2" else do("Neg", operand)
            yield scale, bias


def _numerical_problem(steps: Sequence[AffineStep]) -> str | None:
    def do(op: str, *arrays: np.ndarray) -> np.ndarray:
        return EVALUATORS[op](None, *arrays)

    with np.errstate(all="ignore"):
        stages = list(_compose(steps, lambda v: v.node.array.ravel(), np.asarray, do))
        scale = stages[-1][0]
        if scale is not None and not (np.abs(scale) < 1e15).all():
            return "the scale is huge or not finite"
        # A last shift cancels a large product, whose rounding the scale then changes.
        for earlier_scale, bias in stages[: -1 if scale is None else None]:
            if bias is not None:
                later = (1 if scale is None else scale) / (
                    1 if earlier_scale is None else earlier_scale
                )
                if (np.abs(bias * later) > _LARGEST_FOLDED_SHIFT).any() or np.isinf(bias).any():
                    return "folding a large bias or mean into the layer would lose digits"
    for index, step in enumerate(steps):
        size = np.abs(step.operands[0].node.array).max() if step.op in ("AddV2", "Sub") else 0
        if 0 < size < _LARGEST_EPSILON and any(earlier.shifts for earlier in steps[:index]):
            return "folding would round away an epsilon that follows a larger bias"
    return None


def _rounds_as_stock(steps: Sequence[AffineStep], after_product: bool) -> bool:
    """Whether the steps whose results must be exact still are, once the chain is folded."""

    def is_critical(step: AffineStep) -> bool:
        is_zero = (
            step.op == "AddV2"
            and step.operands[0].is_constant
            and not step.operands[0].node.array.any()
        )
        cancels = step.shifts and not is_zero
        cancels &= not after_product or all(map(is_round, step.operands))
        return bool(step.exactness & (Exactness.VALUES | (Exactness.ZEROS if cancels else _NONE)))

    if not any(map(is_critical, steps)):
        return True
    (first, *others), alone = steps, ("AddV2", "Sub")
    if after_product:  # the sum starts from the bias, and the scale goes into the weights
        return not others and first.op in alone and not _may_be_epsilon(first.operands[0])
    return not others and first.op in (*alone, "Mul")


def _may_be_epsilon(shift: Value) -> bool:
    array = shift.constant
    return is_round(shift) and (array is None or bool((array != np.round(array)).any()))


def _split_live(steps: Sequence[AffineStep]) -> tuple[list[AffineStep], list[AffineStep]]:
    """The shifts that come first, and the rest."""
    count = next((i for i, step in enumerate(steps[:-1]) if step.scales), len(steps) - 1)
    early, rest = [*steps[:count]], [*steps[count:]]
    if rest[0].op == "Norm":
        scale, offset, mean, variance = rest[0].operands
        early.append(AffineStep("Sub", [mean]))
        rest[0] = AffineStep("Rescale", [scale, offset, variance], rest[0].epsilon)
    return early, rest


def affine_of(steps: Sequence[AffineStep], x: Value, after_product: bool = False) -> Affine:
    """The chain as one scale and one bias. Refuses if that would change the answer."""
    if not steps:
        return Affine()
    channels = x.channels
    assert channels
    if x.dtype != tf.float32 and [step.op for step in steps] != ["AddV2"]:
        refuse("precision", "only a bias is fused at this precision")
    constant = all(value.is_constant for step in steps for value in step.operands)
    if constant and (problem := _numerical_problem(steps)):
        refuse("precision", problem)
    if not _rounds_as_stock(steps, after_product):
        raise Refused(AMPLIFIED)
    # Nothing says how large a live shift is. Only a product's kernel looks before it folds one.
    early, rest = ([], [*steps]) if constant else _split_live(steps)
    late = not constant and (any(step.shifts for step in rest[:-1]) or rest[-1].op == "Norm")
    if late or (early and not after_product):
        refuse(
            "precision",
            "a bias or mean is a variable, which may be too large to fold without losing digits",
        )

    def vectors(
        b: Builder, chain: Sequence[AffineStep] = rest
    ) -> tuple[Value | None, Value | None]:
        def spread(value: Value | None) -> Value | None:
            if value is None or value.shape == (channels,):
                return value
            shape = b.constant([channels], np.int32)
            return b.op("BroadcastTo", [value, shape], (channels,), Tidx=tf.int32)

        def read(value: Value) -> Value:
            return b.reshape(value, [value.channels or 1])

        *_, (scale, bias) = _compose(chain, read, lambda n: b.constant(n, np.float32), b.arithmetic)
        return spread(scale), spread(bias)

    def early_shifts(b: Builder) -> list[Value]:
        return [shift for step in early if (shift := vectors(b, [step])[1])]

    scales, shifts = any(s.scales for s in steps), any(s.shifts for s in steps)
    passes = sum(1 + (step.op == "Norm") for step in steps)
    return Affine(scales, shifts, constant, passes, vectors, early_shifts if early else None)
