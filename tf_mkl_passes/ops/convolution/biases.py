"""Puts a bias back beside its layer, where it was added after or to the residual instead.

Grappler regroups additions that way, and a fused epilogue takes the bias first.
"""

from ...analysis.exactness import is_round
from ...graph import sizes
from ...graph.families import ADDS, CONVOLUTIONS
from ...graph.ir import Exactness, Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import op, tensor, weight
from ..epilogue.affine import is_per_channel, step_of

_SUMS = (*ADDS, "AddN")
_LONGEST_CHAIN = 4


def _ends_a_layer(value: Value) -> bool:
    """Whether it is a convolution and then affine steps, which nothing else reads."""
    for _ in range(_LONGEST_CHAIN):
        node = value.node
        if not value.only_reader or not node.inputs:
            return False
        if node.op in CONVOLUTIONS:
            return node.attr("fused_ops", []) in ([], ["BiasAdd"])
        value = next((each for each in node.inputs if not each.node.is_weight), value)
        if not step_of(node, value):
            return False
    return False


_LAYER, _BIAS = tensor("layer", _ends_a_layer), weight("bias")
_RESIDUAL = tensor("residual", lambda value: not value.node.is_weight)


@rule(
    "regroup-bias",
    op(_SUMS, op(_SUMS, _RESIDUAL, _LAYER).named("inner"), _BIAS)
    | op(_SUMS, op(_SUMS, _RESIDUAL, _BIAS).named("inner"), _LAYER).where(
        lambda inner: not _ends_a_layer(inner.output)
    ),
)
def regroup_bias(node: Node, inner: Node, layer: Value, bias: Value, residual: Value) -> Result:
    if not is_per_channel(bias, node.output) or not sizes.same(layer, residual):
        return None
    if any(n.op == "AddN" and not sizes.same(*n.inputs) for n in (node, inner)):
        return None  # it refuses to broadcast
    if node.exactness & (Exactness.VALUES | Exactness.ZEROS) and is_round(bias):
        return None  # it may be an epsilon, which the other terms would swallow
    return lambda b: b.op("AddV2", [b.op("AddV2", [layer, bias], node.output.shape), residual])
