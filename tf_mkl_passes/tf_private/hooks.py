"""Wraps the few functions of TensorFlow that we have to hear of, since it has no callbacks.

This runs as TensorFlow's import ends, which any module of ours may have started. Such a module is
not complete yet, so the others are imported only when a wrapped function is called.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import wrapt

from ..base.errors import first_line, warn_once

_PRIVATE = "tensorflow.python"


def install(find: Callable[[], Any]) -> None:
    """`find` gives the module that listens: its `on_export` gets each tensor that is exported by
    DLPack, and its `has_kernels` and `rewritten_functions` say which loaded functions are ours."""

    def tapes() -> Any:
        return import_module(".tapes", __package__)

    def export(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        capsule = wrapped(*args, **kwargs)
        find().on_export(args[0])
        return capsule

    def load_functions(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        # The loader renames the functions in place, so they are found first.
        names = find().rewritten_functions(args[0] if args else kwargs["library"])
        functions = wrapped(*args, **kwargs)
        for name in names:
            tapes().allow_under_tape(functions[name])
        return functions

    def recreate_function(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        function = wrapped(*args, **kwargs)
        if any(map(tapes().is_allowed_under_tape, function.concrete_functions)):
            tapes().allow_traces_under_tape(function)
        return function

    def load_signatures(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        signatures = wrapped(*args, **kwargs)
        for function in signatures.values():
            if find().has_kernels(op.type for op in function.graph.get_operations()):
                tapes().allow_under_tape(function)
        return signatures

    wrappers = [
        ("pywrap_tfe", "TFE_ToDlpackCapsule", export),
        ("saved_model.function_deserialization", "load_function_def_library", load_functions),
        ("saved_model.function_deserialization", "recreate_function", recreate_function),
        (
            "saved_model.load_v1_in_v2",
            "_EagerSavedModelLoader._extract_signatures",
            load_signatures,
        ),
    ]
    try:
        # AutoGraph then calls this package's code as it is, as it does TensorFlow's own.
        autograph: Any = import_module(f"{_PRIVATE}.autograph.core.config")
        autograph.CONVERSION_RULES += (autograph.DoNotConvert(__name__.partition(".")[0]),)
        for module, name, wrapper in wrappers:
            wrapt.wrap_function_wrapper(f"{_PRIVATE}.{module}", name, wrapper)
    except (ImportError, AttributeError) as error:
        warn_once(f"DLPack exports and loaded models go unnoticed: {first_line(error)}")
