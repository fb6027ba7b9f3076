"""What works in this installation, and whether a stored model does."""

import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from ..base import versions
from ..kernels import plans
from ..kernels.loader import built_library, op_library
from ..models import needs
from ..models.model_files import Model
from ..models.signatures import signatures
from ..ops import KERNELS
from ..targets import registry


def findings() -> Iterator[tuple[str, str]]:
    library = op_library()
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "TensorFlow", versions.untested() or tf.__version__
    yield "TF_ENABLE_ONEDNN_OPTS", os.environ.get("TF_ENABLE_ONEDNN_OPTS", "not set (either works)")
    if library.problem is None:
        yield "oneDNN", f"{library.onednn_version}, from {library.onednn_path}"
        yield "instruction set", library.instruction_set
        machine = plans.this_machine()
        yield "int8", "with AMX" if machine.amx else "with VNNI" if machine.vnni else "without VNNI"
    has_bfloat16 = registry.cpu_supports(tf.bfloat16) if library.problem else machine.bfloat16
    yield "bfloat16", "supported" if has_bfloat16 else "no: this CPU has no instructions for it"
    has_kernels = registry.has_kernel(KERNELS["Conv2D"].native or "", registry.NAME_CHANGE, {})
    absent = {
        "blocked": library.problem,
        "native": None if has_kernels else "this TensorFlow has no oneDNN kernels",
        "enable": None,
    }
    try:
        built_library("libtf_mkl_hook.so")
    except OSError as error:
        absent["enable"] = str(error)
    with ThreadPoolExecutor() as pool:
        problems = pool.map(lambda each: absent[each] or versions.self_check(each), absent)
    for subject, problem in zip(
        ["blocked target", "native target", "enable()"], problems, strict=True
    ):
        yield subject, f"not available: {problem}" if problem else "available, self-check passed"
    yield "auto target", "native" if library.problem else "blocked"


def findings_on(model: Model) -> Iterator[tuple[str, str]]:
    """What a stored model needs, whether that is here, and the tensors that a server names."""
    yield "Model", f"the {model.kind} {model.path}"
    yield "Needs", needs.needs(model)
    used, missing = needs.library_ops(model), needs.unregistered_ops(model)
    if used:
        yield "Ops of the library", ", ".join(used)
    if used and (problem := op_library().problem):
        yield "Here", f"it cannot load: {problem}"
    elif missing:
        hint = "; a later tf_mkl_passes wrote it" if set(missing) <= set(used) else ""
        yield "Here", f"it cannot load: nothing registers {', '.join(missing)}{hint}"
    else:
        yield "Here", "each of its ops is registered"
    how = "with `library-path --preload` in LD_PRELOAD" if used else "as it is"
    if lacking := needs.beyond_the_c_api(model):
        how += f", but only if it has {'; and '.join(lacking)}"
    yield "tensorflow_model_server", f"should load it {how}"
    for signature in signatures(model) if model.kind == "SavedModel" else ():
        for key, wanted in signature.inputs.items():
            shape = "any shape" if wanted.shape is None else list(wanted.shape)
            tensor = f"{wanted.tensor} ({wanted.dtype.name}, {shape})"
            yield f"Input {key} of {signature.name}", tensor
        for key, tensor in signature.outputs.items():
            yield f"Output {key} of {signature.name}", tensor
