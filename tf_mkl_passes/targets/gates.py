"""The gates that a node passes, in order, before its own rule is asked."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..base.config import AllowList
from ..base.errors import warn_once
from ..graph.families import MATMULS, QUANTIZED
from ..graph.ir import Exactness, Node
from ..rewriting.refusals import Decline
from . import native, registry
from .table import HEAVY_OPS, KERNELS
from .target import Target

_DENSE = (*MATMULS, "_FusedMatMul", "Einsum")
_QUANTIZED_TYPE_ATTRS = (
    "Tinput",
    "Tfilter",
    "T1",
    "T2",
    "Tbias",
    "Tsummand",
    "Toutput",
    "out_type",
)
JIT_COMPILE = Decline("jit-compile", "XLA compiles it, and has no oneDNN ops")
_MEMOIZED = Decline("unsupported", "it depends only on weights and sizes")
_CANCELLATION = Decline(
    "cancellation",
    "it feeds a saturated curve whose last digit a logarithm, root or division magnifies",
)


def is_compiled(attrs: Mapping[str, Any]) -> bool:
    return any(name in attrs and attrs[name].b for name in ("_XlaMustCompile", "_XlaCompile"))


def on_cpu(node: Node) -> bool:
    if not node.device:
        return True
    try:
        return tf.DeviceSpec.from_string(node.device).device_type in (None, "CPU")
    except ValueError:
        return False


def reason_to_stay_stock(node: Node) -> Decline | None:
    """What keeps a node out of every kernel, whatever its op."""
    if Exactness.BITS in node.exactness:
        return _CANCELLATION
    if node.is_memoized:
        return _MEMOIZED
    if not on_cpu(node):
        return Decline("device", f"it is placed on {node.device}")
    return JIT_COMPILE if is_compiled(node.attrs) else None


class Gates:
    """The engine's veto: on the root of a match, then on the nodes that the match takes in."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._allowed = AllowList(target.config)

    def __call__(self, root: Node, nodes: Sequence[Node]) -> Decline | None:
        for node in nodes:
            if Exactness.BITS in node.exactness:
                return _CANCELLATION
            if node.op in self._allowed.removed:
                return Decline("not-allowed", f"{node.op} is removed from the allow-list")
        return None if nodes else self._first_failure(root)

    def allows(self, node: Node) -> bool:
        return node.op in self._allowed

    def _first_failure(self, node: Node) -> Decline | None:
        target, dtype = self._target, node.attr("T")
        if problem := reason_to_stay_stock(node):
            return problem
        if node.op in QUANTIZED:
            return self._quantized(node)
        if not dtype:
            return Decline("no-type", "it has no T attribute")
        if not target.has_blocked_kernel(node):
            if problem := native.padding_problem(node):
                return problem
            if not target.has_native_kernel(node):
                if dtype.is_integer and node.op not in HEAVY_OPS:
                    return Decline("unsupported", f"it works on {dtype.name}, as on an index")
                return Decline("no-kernel", f"the {target.name} target has none for {dtype.name}")
            if not registry.cpu_supports(dtype):
                warn_once(f"{dtype.name} ops stay stock: oneDNN needs AVX-512 for them")
                return Decline("cpu", f"oneDNN needs AVX-512 for {dtype.name}")
            is_emulated = dtype == tf.bfloat16 and not registry.multiplies_bfloat16()
            if is_emulated and node.op in _DENSE and not node.inputs[:2][-1].is_constant:
                return Decline("cpu", "oneDNN would take its reference loop for these weights")
        if node.op not in self._allowed:
            return Decline("not-allowed", f"{node.op} is not on the allow-list")
        return None

    @staticmethod
    def _quantized(node: Node) -> Decline | None:
        types = {name: node.attr(name) for name in (*_QUANTIZED_TYPE_ATTRS, "T") if node.attr(name)}
        if registry.has_kernel(KERNELS[node.op].native or "", registry.QUANTIZED, types):
            return None
        names = " and ".join(dtype.name for dtype in types.values())
        return Decline("no-kernel", f"TensorFlow has no quantized oneDNN kernel for {names}")
