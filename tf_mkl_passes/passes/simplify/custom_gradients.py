"""Keeps a rewritten graph from giving a wrong gradient after StopGradient and its kin are dropped.

They hide patterns, so they go, and the engine marks the nodes that read them. Our kernels have no
gradient. A marked node that stays stock gets none either, so differentiating it raises LookupError.
"""

from ...graph import ops
from ...graph.ir import Node
from ...ops import KERNEL_OPS
from ...ops.family import Run

_GRADIENT = "_gradient_op_type"
_NO_GRADIENT = b"LostInRewriteByTfMklPasses"  # no gradient is registered under this name


def _alters_gradient(node: Node) -> bool:
    is_custom = node.op in ("Identity", "IdentityN") and _GRADIENT in node.attrs
    return is_custom or node.op in ("StopGradient", "PreventGradient")


def can_be_dropped(node: Node) -> bool:
    """A call has its own gradient, so it could not carry the mark."""
    return not node.alters_gradient or not any(reader.bodies for reader in node.readers())


def mark(run: Run) -> None:
    for node in run.graph.nodes.values():
        is_lost = node.attr(_GRADIENT) == _NO_GRADIENT.decode()
        node.alters_gradient = is_lost or _alters_gradient(node)


def refuse_lost(run: Run) -> None:
    for node in run.graph.nodes.values():
        is_stock = node.op not in KERNEL_OPS and not node.bodies
        is_float = any(value.dtype and value.dtype.is_floating for value in node.outputs)
        if (
            node.alters_gradient
            and is_stock
            and is_float
            and node.inputs
            and not _alters_gradient(node)
        ):
            node.attrs = node.attrs | {_GRADIENT: ops.AttrValue(s=_NO_GRADIENT)}
