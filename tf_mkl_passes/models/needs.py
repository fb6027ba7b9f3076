"""What a program needs in order to load a model, and the note in the model that says so."""

import textwrap

import tensorflow as tf

from ..graph import ops
from ..ops import LIBRARY_OPS, NATIVE_OPS
from ..ops.lookups.lowering import hashes_ids
from .model_files import Model

# TensorFlow ignores that folder of a SavedModel, and an attribute that starts with an underscore.
NOTE_FILE = "assets.extra/tf_mkl_passes.txt"
NOTE_ATTRIBUTE = "_tf_mkl_passes_note"
_LIBRARY = (
    "TensorFlow and the op library of tf_mkl_passes: in Python, `import tf_mkl_passes`; "
    "elsewhere, TF_LoadLibrary on the file that `tf-mkl-passes library-path` prints"
)


def unregistered_ops(model: Model) -> list[str]:
    """Returns the model's ops that this process does not know."""
    called = {f.signature.name for graph in model.graph_defs for f in graph.library.function}
    used = {node.op for node in model.nodes()} - called
    return sorted(op for op in used if ops.definition(op) is None)


def library_ops(model: Model) -> list[str]:
    """Returns the model's ops of the op library, including any that a later release added."""
    later = {op for op in unregistered_ops(model) if op.startswith("_Mkl")} - NATIVE_OPS
    return sorted(later | {node.op for node in model.nodes() if node.op in LIBRARY_OPS})


def needs(model: Model) -> str:
    if library_ops(model):
        return _LIBRARY
    if any(node.op in NATIVE_OPS for node in model.nodes()):
        return "only TensorFlow, in a build with oneDNN"
    return "only TensorFlow"


def beyond_the_c_api(model: Model) -> list[str]:
    """What the model needs that a program which links TensorFlow in, statically, may not export."""
    ours = [node for node in model.nodes() if node.op in LIBRARY_OPS and ops.definition(node.op)]
    needed = {
        "the C API's experimental functions for variables (rewrite with --freeze)": any(
            tf.resource in ops.input_types(node.op, node.attr, node.name) for node in ours
        ),
        "TensorFlow's FarmHash, for hashed ids": any(map(hashes_ids, ours)),
        "TensorFlow's own oneDNN kernels": any(node.op in NATIVE_OPS for node in model.nodes()),
    }
    return [what for what, is_needed in needed.items() if is_needed]


def note(model: Model) -> str | None:
    """Returns the text that says how to load the model, or None if it needs no op library."""
    if not (used := library_ops(model)):
        return None
    paragraphs = [
        f"To load this model, a program on x86-64 Linux needs {_LIBRARY}.",
        f'Without it, TensorFlow says "Op type not registered" of one of these: {", ".join(used)}.',
        "`tf-mkl-passes doctor MODEL` checks an installation against the model.",
    ]
    lines = (textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs)
    return "\n\n".join(lines) + "\n"


def put_note_in_graph(model: Model) -> None:
    """Stores the note in the first node that needs the library, for a model that is one file."""
    text = note(model)
    for node in model.nodes():
        if NOTE_ATTRIBUTE in node.attr:
            del node.attr[NOTE_ATTRIBUTE]
        if text and node.op in LIBRARY_OPS:
            node.attr[NOTE_ATTRIBUTE].s, text = text.encode(), None
