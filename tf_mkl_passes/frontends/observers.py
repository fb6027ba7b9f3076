"""What the package does when TensorFlow exports a tensor or loads a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..graph import ops
from ..graph.walks import reach
from ..ops import KERNEL_OPS
from .captured import note_export

on_export = note_export


def has_kernels(ops_used: Iterable[str]) -> bool:
    return not KERNEL_OPS.isdisjoint(ops_used)


def rewritten_functions(library: Any) -> Mapping[str, None]:
    """The names of the functions that hold one of our kernels, and of all that call those."""
    holders = [f.signature.name for f in library.function if has_kernels(n.op for n in f.node_def)]
    callers: dict[str, list[str]] = {}
    for function in library.function if holders else ():
        for node in function.node_def:
            for name in (node.op, *(callee.name for callee in ops.called_functions(node.attr))):
                callers.setdefault(name, []).append(function.signature.name)
    return reach(holders, lambda name: callers.get(name, ()))
