"""Choosing a target, and asking it for a kernel."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings

import tensorflow as tf

from ..base import versions
from ..base.calibration_state import CalibrationState
from ..base.config import INTEGERS, Config
from ..base.errors import Error, nearest, warn_once
from ..graph import ops
from ..graph.families import BATCH_NORM_GRADIENTS, QUANTIZED_CONTRACTIONS
from ..graph.ir import Node, Value
from ..kernels import plans
from ..kernels.loader import op_library
from ..rewriting.engine import Build, Rule
from ..rewriting.refusals import Decline
from . import blocked, native, registry, specs
from .table import KERNELS

TARGETS = ("auto", "blocked", "native")
# Listed by the recommender profile, though not every TensorFlow build defines them.
_PSEUDO_OPS = ("Gelu", "GeluGrad", "_MklFusedBatchMatMulV2")
_NAME_CHANGE_TYPES = (tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bfloat16, tf.float16)


@functools.cache
def _mention_version() -> None:
    if problem := versions.problem("native"):
        warn_once(f"TensorFlow's own oneDNN kernels are not used: {problem}")
    elif message := versions.untested():
        warnings.warn(f"{message}, but the self-check passed", stacklevel=4)


def _data_inputs(node: Node) -> list[Value]:
    """Returns the inputs less a batch norm's reserve spaces and unused statistics.

    Those may be empty in a valid graph.
    """
    if node.op in BATCH_NORM_GRADIENTS:
        return node.inputs[:5]
    unused = node.attr("is_training") and node.attr("exponential_avg_factor") == 1
    return node.inputs[: 3 if unused else None]


@dataclasses.dataclass(frozen=True)
class Target:
    """What the rules consult. `blocked` falls to `native` for whatever it lacks."""

    name: str
    config: Config
    rules: tuple[Rule, ...] = ()  # the user's own
    calibration: CalibrationState = dataclasses.field(default_factory=CalibrationState)

    @classmethod
    def named(cls, name: str, config: Config) -> Target:
        """The target that `name` means on this machine."""
        if name not in TARGETS:
            raise Error(f"target must be one of {', '.join(TARGETS)}, not {name!r}")
        for op in (
            *config.add_ops,
            *config.remove_ops,
            *(config.ops if config.ops != "all" else ()),
        ):
            if op not in _PSEUDO_OPS and ops.definition(op) is None:
                raise Error(f"the config names {op!r}, which is not an op{nearest(op, KERNELS)}")
        _mention_version()
        problem = None if name == "native" else op_library().problem
        if problem and name == "blocked":
            raise Error(f"the blocked target is not available: {problem}")
        if problem:
            warn_once(f"using the slower native target: {problem}")
        target = cls("native" if problem or name == "native" else "blocked", config)
        if config.precision in INTEGERS and not target.has_library:
            raise Error(
                f"{config.precision} needs the blocked target{f': {problem}' if problem else ''}"
            )
        if config.precision == "bfloat16" and not (target.narrows or target.reduces_precision):
            needed = "AVX-512's instructions" if target.has_library else "AVX-512"
            warn_once(f"computing in float32: this CPU lacks {needed} for bfloat16")
        return target

    @property
    def has_library(self) -> bool:
        return self.name == "blocked"

    @property
    def has_bfloat16(self) -> bool:
        """Whether the op library's bfloat16 kernels gain here, or are wanted all the same."""
        emulated = os.environ.get("TF_MKL_EMULATE_BFLOAT16") == "1"
        return self.has_library and (emulated or plans.this_machine().bfloat16)

    @property
    def narrows(self) -> bool:
        """Whether the op library's kernels run in a lower precision."""
        precision = self.config.precision
        return precision in INTEGERS or (precision == "bfloat16" and self.has_bfloat16)

    @property
    def reduces_precision(self) -> bool:
        """Whether TensorFlow's kernels do."""
        is_asked = self.config.precision == "bfloat16" and not self.has_library
        return is_asked and registry.cpu_supports(tf.bfloat16)

    @property
    def fuses_formulas(self) -> bool:
        """False under a blocked layout, which a formula would take its tensors out of."""
        return self.has_library and self.config.layout != "channel_blocked"

    def has_blocked_kernel(self, node: Node) -> bool:
        listed = KERNELS[node.op].blocked is not None
        return self.has_library and listed and node.attr("T") == tf.float32

    def has_native_kernel(self, node: Node) -> bool:
        op, dtype = KERNELS[node.op].native, node.attr("T")
        if op is None or dtype not in _NAME_CHANGE_TYPES:
            return False
        return registry.has_kernel(op, registry.NAME_CHANGE, {"T": dtype})

    def lower(self, spec: specs.Spec) -> Build | Decline:
        activation = spec.epilogue.activation
        if activation and activation.composed and self.config.exact_non_finite:
            return Decline("non-finite", "the ops of this activation may treat Inf differently")
        if isinstance(spec, specs.LibraryOnly):
            return blocked.lower(spec, self.config)
        if not self.has_blocked_kernel(spec.node):
            return self._native(spec)
        first = blocked.lower(spec, self.config)
        if not isinstance(first, Decline) or first.code != "unsupported":
            return first
        return self._native(spec) if self.has_native_kernel(spec.node) else first

    def _native(self, spec: specs.Spec) -> Build | Decline:
        if problem := versions.problem("native"):
            return Decline("no-kernel", problem)
        if spec.node.attr("T") == tf.float32 and (variable := registry.lowered_math_mode()):
            return Decline("math-mode", f"{variable} lowers the precision of TensorFlow's kernel")
        build = native.lower(spec, self.config)
        if isinstance(build, Decline):
            return build
        # TensorFlow's kernels raise, abort or answer wrongly on some empty tensors.
        values = [spec.x, *_data_inputs(spec.node), spec.node.output]
        if any(0 in (value.shape or ()) for value in values):
            return Decline("unsupported", "TensorFlow's oneDNN kernels mishandle empty tensors")
        # For these types, the stock kernels of these ops are stubs.
        only_kernel = spec.node.op in QUANTIZED_CONTRACTIONS
        guarded = self.config.guard_empty and not only_kernel
        if guarded and not all(value.is_static for value in values):
            return Decline("maybe-empty", "TensorFlow's kernel is unsafe if a tensor is empty")
        return build
