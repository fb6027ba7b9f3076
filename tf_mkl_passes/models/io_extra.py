"""Loads tensorflow-io when a path or an op needs it, or says why it cannot."""

import importlib
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from ..base.errors import Error, first_line
from ..graph import ops
from ..graph.protos import all_nodes


def _problem(is_there: Callable[[], bool]) -> str | None:
    if is_there():
        return None
    # Where its libraries do not fit this TensorFlow, it warns on import and raises on first use.
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("tensorflow_io")
            dir(importlib.import_module("tensorflow_io.python.ops").core_ops)
    except ModuleNotFoundError as error:
        failure = "is not installed" if error.name == "tensorflow_io" else f"cannot load: {error}"
    except (ImportError, OSError, NotImplementedError, tf.errors.OpError) as error:
        failure = f"cannot load beside TensorFlow {tf.__version__}: {first_line(error)[:120]}"
    else:
        failure = "does not have it"
    hint = "the `io` extra installs it, and it works with TensorFlow 2.16"
    return None if is_there() else f"needs tensorflow-io, which {failure}; {hint}"


def require_file_system(path: str) -> None:
    scheme = re.match(r"([a-zA-Z][\w.+-]*)://", path)
    if scheme and (problem := _problem(lambda: scheme[1] in tf.io.gfile.get_registered_schemes())):
        raise Error(f"{path}: the {scheme[0]} file system {problem}")


def missing_op(graph_defs: Iterable[Any]) -> str | None:
    """Loads the ops that these graphs need. Says what is wrong if one stays unknown."""
    used = {node.op for graph_def in graph_defs for node in all_nodes(graph_def)}
    for op in sorted(op for op in used if op.startswith("IO>")):
        if problem := _problem(lambda op=op: ops.definition(op) is not None):  # type: ignore[misc]
            return f"the op {op} {problem}"
    return None
