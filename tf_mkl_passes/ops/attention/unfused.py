"""Gives a reason for each softmax between two products that has not become attention."""

from collections.abc import Callable, Iterable

from ...graph.ir import Node
from ...graph.walks import reach
from ...rewriting.refusals import Decline
from ...targets.gates import reason_to_stay_stock
from ...targets.table import HEAVY_OPS, KERNEL_OPS
from ..family import Run
from ..fusions import steps
from ..fusions.lowering import FUSED_ATTENTION

_ENDS = ("Shape", "Size", "Softmax")


def _is_softmax(node: Node) -> bool:
    """One that is written out has an exponential that is summed. One that is kept costs nothing."""
    is_summed = any(reader.op == "Sum" for reader in node.data_readers())
    return (node.op == "Softmax" or (node.op == "Exp" and is_summed)) and not node.is_memoized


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
        if node.op in steps.PRODUCTS and not any(value.node.is_weight for value in node.inputs):
            return [*reach([node], lambda n: {came_from[n]} - {softmax})][::-1]
    return []


def _cause(run: Run, way: list[Node]) -> tuple[str, str]:
    """The code and the words for the first obstacle between the two products."""
    if not run.target.has_library:
        return "no-kernel", "the native target has no kernel for it"
    for node in way:
        if problem := reason_to_stay_stock(node):
            return problem.code, f"its {node.op} stays stock: {problem.text}"
        if node.op not in steps.RENUMBERINGS and not run.gates.allows(node):
            return "not-allowed", f"{node.op} is not on the allow-list"
    if lacking := [*dict.fromkeys(node.op for node in way if not steps.is_step(node))]:
        return "unsupported", f"no kernel runs this {', '.join(lacking)} between the two products"
    if not run.target.fuses_formulas:
        return "unsupported", "a blocked layout has only the kernel for plain scores"
    if any(node.controls or node.control_readers for node in way):
        return "control-edge", "a control dependency ties an op between the two products"
    if len({node.device for node in way}) > 1:
        return "mixed-devices", "its ops are on different devices"
    if any(node.in_training for node in way):
        return "other-reader", "a gradient reads its weights, so it runs as several fusions"
    return "other-reader", "its scores or weights, or their shape, are also needed elsewhere"


def suspect(run: Run) -> None:
    """Notes a reason while the ops are still there to look at. A fusion may yet take them."""
    for softmax in [node for node in run.graph.nodes.values() if _is_softmax(node)]:
        before = _way_to_product(softmax, Node.data_producers)
        if before and (after := _way_to_product(softmax, Node.readers)):
            code, cause = _cause(run, [*reversed(before), softmax, *after])
            reason = Decline(code, f"attention is not fused, since {cause}")
            run.report.declined_fusions.append(run.refusal(softmax, "attention", reason))


def clear_fused(run: Run) -> None:
    kernels = (node for node in run.graph.nodes.values() if node.op == FUSED_ATTENTION)
    fused = {name for node in kernels for name in node.sources}
    run.report.declined_fusions = [x for x in run.report.declined_fusions if x.node not in fused]
