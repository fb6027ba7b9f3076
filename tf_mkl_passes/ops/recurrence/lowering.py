"""The spec of a recurrent loop, and the op library's kernel for it."""

import dataclasses
from collections.abc import Hashable, Sequence

import tensorflow as tf

from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...targets import blocked
from ...targets.table import LOOP_KERNELS, kernel
from ..elementwise.steps import Step, encode, numbering

RECURRENCE = kernel(
    "_MklRecurrence", "[A recurrent layer's whole loop](served.md#recurrent-layers)", LOOP_KERNELS
)


@dataclasses.dataclass(frozen=True)
class Order:
    """How a sequence is stored. By default it is [step, batch, column]."""

    batch_first: bool = False
    reversed: bool = False
    last_only: bool = False  # of an output


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A loop over the items of the first sequence.

    The inputs of its steps are an item of each sequence, the states and the vectors, which `names`
    lists in that order. Beside the element-wise ops, a step can be "MatMul" of a with the weights
    numbered b, c "Columns" of a from b on, "Concat" of a and b, or "Select" of b or c
    by the one column of a.
    """

    sequences: Sequence[Value]
    orders: Sequence[Order]
    states: Sequence[Value]  # their first values
    vectors: Sequence[Value]
    weights: Sequence[Value]
    names: Sequence[Hashable]
    steps: Sequence[Step]
    next_states: Sequence[Hashable]
    outputs: Sequence[tuple[Hashable, Order]]
    needs_steps: bool  # stock TensorFlow refuses an empty sequence


def recurrence(b: Builder, spec: Recurrence) -> Node:
    """The kernel's outputs are the last states, and then the spec's outputs."""

    def order(layout: Order) -> int:
        return layout.batch_first + 2 * layout.reversed + 4 * layout.last_only

    groups = {name: getattr(spec, name) for name in ("sequences", "states", "vectors", "weights")}
    numbers = numbering(spec.names, spec.steps)
    return b.op(
        RECURRENCE,
        [value for group in groups.values() for value in group],
        None,
        T=tf.float32,
        **{f"num_{name}": len(group) for name, group in groups.items()},
        **encode(spec.names, spec.steps, width=3),
        num_outputs=len(spec.outputs),
        sequence_orders=[*map(order, spec.orders)],
        stable_weights=[*map(blocked.should_cache_packed_weights, spec.weights)],
        next_states=[numbers[name] for name in spec.next_states],
        needs_steps=spec.needs_steps,
        outputs=[numbers[name] for name, _ in spec.outputs],
        output_orders=[order(layout) for _, layout in spec.outputs],
    ).node
