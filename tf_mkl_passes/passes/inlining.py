"""Inlines the two kinds of function that Keras wraps around a single layer.

One is a convolution that it hands to XLA because TensorFlow's CPU kernel lacks groups or channels
first. The other is Keras 2's portable form of an LSTM or GRU. A function that a user marked for XLA
has another name, and stays XLA's.
"""

import re
from collections.abc import Mapping
from typing import Any

from ..analysis import exactness
from ..graph import protos
from ..graph.families import CALLS, PRODUCTS
from ..graph.ir import Graph, Node
from ..ops import KERNEL_OPS
from ..rewriting import loops
from ..rewriting.editor import Editor
from ..targets.gates import is_compiled, on_cpu
from ..targets.target import Target
from ..tf_private import runtime
from . import pipeline

# Nothing but its name tells Keras's function from a user's. Each save and load adds a number.
KERAS_XLA_WRAPPERS = ("_conv_xla", "_run_conv", "_jit_compiled_convolution_op")
_KERAS_CONVOLUTION = re.compile(rf"__inference_({'|'.join(KERAS_XLA_WRAPPERS)})(_\d+)+")


def _runs_all_of(definition: Any, target: Target) -> bool:
    trial = protos.read_function(definition)
    pipeline.infer_shapes(trial)
    exactness.mark([trial])
    pipeline.rewrite(trial, target)
    return not any(node.op in PRODUCTS for node in trial.nodes.values())


def _is_wrapper(call: Node, definition: Any, target: Target) -> bool:
    attrs = definition.attr
    if _KERAS_CONVOLUTION.fullmatch(definition.signature.name):
        return _runs_all_of(definition, target)
    # In training, Grappler may swap it together with its gradient.
    alone = "api_implements" in attrs and not {
        "backward_function_name",
        "forward_function_name",
    } & {*attrs}
    return alone and not is_compiled(attrs) and not is_compiled(call.attrs)


def _definition(name: str, definitions: Mapping[str, Any]) -> Any:
    """Grappler shows a plug-in only the signatures of functions, but the eager runtime has them."""
    if name in definitions or not _KERAS_CONVOLUTION.fullmatch(name):
        return definitions.get(name)
    return runtime.function_def(name)


def apply(graph: Graph, target: Target, definitions: Mapping[str, Any]) -> None:
    for call in [node for node in graph.nodes.values() if node.op in CALLS]:
        fetched = any(reader is graph.sink for value in call.outputs for reader, _ in value.uses)
        if not target.has_library or call.fed or fetched or not on_cpu(call):
            continue
        definition = _definition(call.attr("f").name, definitions)
        if definition is None or not _is_wrapper(call, definition, target):
            continue
        body = call.bodies.get("f") or protos.read_function(definition)
        nodes = body.nodes.values()
        if not loops.have_effects(nodes) and not any(node.op in KERNEL_OPS for node in nodes):
            Editor(graph).inline(call, body)
