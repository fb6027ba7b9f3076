"""Chains of per-channel multiplications and additions: biases, batch norms, scales."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from ..graph.builder import Builder
from ..graph.engine import Decline
from ..graph.folding import EVALUATORS
from ..graph.ir import Node, Value
from ..targets.specs import Affine
from ..targets.table import BATCH_NORMS

T = TypeVar("T")
CHAIN_OPS = ("BiasAdd", "Add", "AddV2", "Sub", "Mul", "RealDiv", *BATCH_NORMS)
# Folding (x - m) * s into x * s - m * s costs about 6e-8 of m * s in absolute error.
_LARGEST_FOLDED_SHIFT = 500.0


@dataclasses.dataclass(frozen=True)
class Step:
    """One of "AddV2", "Sub", "Mul" and "RealDiv" with `operands[0]`; "From", which subtracts the
    value from it; or "Norm" with scale, offset, mean and variance."""

    op: str
    operands: Sequence[Value]
    epsilon: float = 0.0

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


def step_of(node: Node, x: Value) -> Step | None:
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
        return Step("From", operands) if node.op == "Sub" else None
    if node.op in BATCH_NORMS:
        return Step("Norm", operands, node.attr("epsilon"))
    return Step("AddV2" if "Add" in node.op else node.op, operands)


def _compose(
    steps: Sequence[Step],
    read: Callable[[Value], T],
    number: Callable[[float], T],
    do: Callable[..., T],
) -> Iterator[tuple[T | None, T | None]]:
    """(scale, bias) after each operation, where None is a scale of 1 or a bias of 0."""
    scale = bias = None
    for step in steps:
        first, *rest = map(read, step.operands)
        operations = [(step.op, first)]
        if step.op == "Norm":
            offset, mean, variance = rest
            factor = do("Mul", first, do("Rsqrt", do("AddV2", variance, number(step.epsilon))))
            operations = [("Sub", mean), ("Mul", factor), ("AddV2", offset)]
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


def _numerical_problem(steps: Sequence[Step]) -> str | None:
    def do(op: str, *arrays: np.ndarray) -> np.ndarray:
        return EVALUATORS[op](None, *arrays)

    with np.errstate(all="ignore"):
        stages = list(_compose(steps, lambda v: v.node.array.ravel(), np.asarray, do))
        scale = stages[-1][0]
        if scale is not None and not (np.abs(scale) < 1e15).all():
            return "the scale is huge or not finite"
        for earlier_scale, bias in stages[:-1]:
            if bias is not None:
                later = (1 if scale is None else scale) / (
                    1 if earlier_scale is None else earlier_scale
                )
                if (np.abs(bias * later) > _LARGEST_FOLDED_SHIFT).any() or np.isinf(bias).any():
                    return "a large shift would be rounded before it cancels"
    return None


def affine_of(steps: Sequence[Step], x: Value) -> Affine | Decline:
    """The chain as one scale and one bias, unless that would change the answer."""
    if not steps:
        return Affine()
    channels = x.channels
    assert channels
    if x.dtype != tf.float32 and [step.op for step in steps] != ["AddV2"]:
        return Decline("precision", "only a bias is fused at this precision")
    constant = all(value.is_constant for step in steps for value in step.operands)
    if constant and (problem := _numerical_problem(steps)):
        return Decline("precision", problem)

    def vectors(b: Builder) -> tuple[Value | None, Value | None]:
        def spread(value: Value | None) -> Value | None:
            if value is None or value.shape == (channels,):
                return value
            shape = b.constant([channels], np.int32)
            return b.op("BroadcastTo", [value, shape], (channels,), Tidx=tf.int32)

        def read(value: Value) -> Value:
            return b.reshape(value, [value.channels or 1])

        *_, (scale, bias) = _compose(steps, read, lambda n: b.constant(n, np.float32), b.arithmetic)
        return spread(scale), spread(bias)

    scales, shifts = any(s.scales for s in steps), any(s.shifts for s in steps)
    return Affine(scales, shifts, constant, sum(1 + (s.op == "Norm") for s in steps), vectors)
