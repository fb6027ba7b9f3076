"""A region of ops, and the kernel that runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...analysis.exactness import INPUT_NEEDS
from ...graph import ops
from ...graph.ir import Node
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets import programs
from ...targets.table import kernel
from . import steps

FUSION = kernel("_MklFusion", "A [fusion](fusions.md): views, formulas, reductions and products")
FUSED_ATTENTION = kernel("_MklFusedAttention", "A fusion that holds attention, with any scores")


@dataclasses.dataclass(frozen=True)
class Region:
    """Ops that lead to one result. Each list is in order of execution."""

    steps: Sequence[Node]  # the last one gives the result
    shapes: Sequence[Node]  # the Shape nodes that read a value inside
    size_steps: Sequence[Node]  # the arithmetic from those to the steps' sizes
    replaced: Sequence[Node]  # those of all three that the graph no longer needs
    is_attention: bool

    @property
    def nodes(self) -> set[Node]:
        return {*self.steps, *self.shapes, *self.size_steps}


def _write_step(region: Region, node: Node, proto: Any) -> None:
    """The kernel reads each attribute as it is written, so the defaults are written too."""
    for name in [name for name in proto.attr if name.startswith("_")]:
        del proto.attr[name]
    for name in ops.defaults(node.op).keys() - node.attrs.keys():
        proto.attr[name].CopyFrom(ops.defaults(node.op)[name])
    proto.op = steps.KERNEL_STEPS.get(node.op, node.op)
    if node.op == "Pow":
        proto.attr["_exponent"].i = int(node.inputs[1].node.array)
    if node in region.size_steps:
        proto.attr["_computes_size"].b = True


def fusion(b: Builder, region: Region, order: Sequence[Node]) -> Replacement:
    """`order` has all of the region's nodes in order of execution."""
    inside, replaced = region.nodes, {*region.replaced}
    sizes = [value for node in region.steps for value in steps.size_inputs(node)]
    sizes += [value for node in region.size_steps for value in node.inputs]
    tensors = [value for node in region.steps for value in steps.tensor_inputs(node)]
    sizes, tensors = (programs.inputs_among(values, inside) for values in (sizes, tensors))
    inputs = [*(value for value in tensors if value not in sizes), *sizes]
    shapes = [node for node in region.shapes if not replaced.issuperset(node.readers())]
    results = [node.output for node in (region.steps[-1], *shapes)]
    attrs = programs.stored_steps(
        "",
        [[value] for value in inputs],
        order,
        results,
        lambda node, proto: _write_step(region, node, proto),
    )
    op = FUSED_ATTENTION if region.is_attention else FUSION
    node = programs.holder(b, op, inputs, results, num_sizes=len(sizes), **attrs)
    if any(needs := [value.node.exactness.value for value in inputs]):
        node.attrs[INPUT_NEEDS] = ops.AttrValue(list=ops.AttrValue.ListValue(i=needs))
    return Replacement(node, dict(zip(results, node.outputs, strict=True)))
