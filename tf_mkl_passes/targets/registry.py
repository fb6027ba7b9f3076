"""What this TensorFlow and this CPU can run."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__

from ..tf_private import modules

NAME_CHANGE = "MklNameChangeOp"
QUANTIZED = "QuantizedMklOp"
_BELOW_AVX512 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2")
# The CPU feature that oneDNN needs for a type, and the values of its limit that rule that out.
_HALF_TYPES = {
    tf.bfloat16: ("AVX512BW", _BELOW_AVX512),
    tf.float16: (
        "AVX512FP16",
        (*_BELOW_AVX512, "AVX512_CORE", "AVX512_CORE_VNNI", "AVX512_CORE_BF16"),
    ),
}


@functools.cache
def _cpu_kernels(op: str, label: str) -> list[dict[str, set[int]]]:
    return [
        {c.name: set(c.allowed_values.list.type) for c in kernel.constraint}
        for kernel in modules.registered_kernels(op)
        if kernel.device_type == "CPU" and kernel.label == label
    ]


def has_kernel(op: str, label: str, types: Mapping[str, tf.DType]) -> bool:
    """Whether a CPU kernel with this label takes these values of the type attributes."""
    return any(
        all(t.as_datatype_enum in allowed[name] for name, t in types.items() if name in allowed)
        for allowed in _cpu_kernels(op, label)
    )


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the CPU has instructions for that. Without them, oneDNN emulates it."""
    facts = Path("/proc/cpuinfo")
    return facts.exists() and b"avx512_bf16" in facts.read_bytes()


def lowered_math_mode() -> str | None:
    """The environment variable, if any, that makes TensorFlow's oneDNN lower float32."""
    names = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE", "TF_SET_ONEDNN_FPMATH_MODE")
    return next((n for n in names if os.environ.get(n, "").upper() not in ("", "STRICT")), None)


def cpu_supports(dtype: tf.DType) -> bool:
    """oneDNN has no fast kernel for 16-bit floats without these extensions."""
    if dtype not in _HALF_TYPES:
        return True
    feature, too_low = _HALF_TYPES[dtype]
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return bool(__cpu_features__.get(feature)) and limit.upper() not in too_low
