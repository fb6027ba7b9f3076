"""Gives a reason for each softmax between two products that has not become attention."""

from collections.abc import Callable, Iterable

from ...graph.families import ADDS, MATMULS
from ...graph.ir import Node
from ...graph.walks import reach
from ...rewriting.refusals import Decline
from ...targets.table import HEAVY_OPS, KERNEL_OPS
from ..family import Run

_PRODUCTS = ("Einsum", *MATMULS)
_ENDS = ("Shape", "Size", "Softmax")
# What the attention rules take between the products, in some places at least.
_USUAL_STEPS = (*ADDS, *"AddN Sub Mul RealDiv SelectV2 Transpose".split())


def _way_to_product(softmax: Node, step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The shortest way from the softmax to a product of two activations, without the softmax."""
    came_from: dict[Node, Node] = {}

    def onward(node: Node) -> list[Node]:
        is_end = node.op in _ENDS or node.op in HEAVY_OPS or node.op in KERNEL_OPS
        others = [] if is_end and node is not softmax else [*step(node)]
        for other in others:
            came_from.setdefault(other, node)
        return others

    for node in reach([softmax], onward):
        if node.op in _PRODUCTS and not any(value.node.is_weight for value in node.inputs):
            return [*reach([node], lambda n: {came_from[n]} - {softmax})][::-1]
    return []


def _reason(run: Run, softmax: Node, before: list[Node], after: list[Node]) -> Decline:
    for node in [*after, *after[-1].readers()]:
        rule, reason = run.engine.refusals.get(node, ("", None))
        if rule == "attention" and reason:
            return reason
    steps = dict.fromkeys(node.op for node in [*before[-2::-1], *after[:-1]])
    if unusual := [op for op in steps if op not in _USUAL_STEPS]:
        cause = f"its kernel cannot run {', '.join(unusual)} between the two products"
    elif any(len(node.output.uses) > 1 for node in [*before, softmax, *after[:-1]]):
        text = "attention is not fused, since its scores or weights are also read elsewhere"
        return Decline("other-reader", text)
    elif (rank := softmax.output.rank) is None:
        return Decline("unknown-shape", "attention is not fused, since its rank is not known")
    elif rank not in (3, 4):
        cause = f"its scores have rank {rank}, and its kernel takes 3 or 4"
    else:
        way = " -> ".join(node.op for node in [*before[::-1], softmax, *after])
        cause = f"its kernel does not take {way} in this order, or with these operands"
    return Decline("unsupported", f"attention is not fused, since {cause}")


def record(run: Run) -> None:
    for softmax in [node for node in run.graph.nodes.values() if node.op == "Softmax"]:
        before = _way_to_product(softmax, lambda node: [value.node for value in node.inputs])
        if before and (after := _way_to_product(softmax, Node.readers)):
            reason = _reason(run, softmax, before, after)
            run.report.declined_fusions.append(run.refusal(softmax, "attention", reason))
