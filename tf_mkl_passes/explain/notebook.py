"""The report as a notebook shows it."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import first_line
from ..base.report import Result
from ..graph import ops
from ..graph.protos import all_nodes
from ..verify import profile
from . import page
from .summary import Explanation, Timing


def _timing(graph_def: Any, call: tuple[Mapping[str, Any], Sequence[str]] | None) -> Timing:
    """Runs a copy of the graph on copies of its variables."""
    if call is None:
        return Timing(problem="there are no input values to run it on")
    inputs, outputs = call
    nodes = all_nodes(graph_def)
    harmless = ("NoOp", "ResourceGather", "StatefulPartitionedCall", "While", "If", "Assert")
    if effect := next(
        (n.op for n in nodes if ops.has_effects(n.op) and n.op not in harmless), None
    ):
        return Timing(problem=f"running it again would repeat its {effect}")
    arrays = {name: value.numpy() for name, value in inputs.items()}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        copies = {
            name: tf.Variable(arrays.pop(name)).handle
            for name, value in inputs.items()
            if isinstance(value, tf.Variable)
        }
        try:
            tf.import_graph_def(graph_def, copies, name="")
            session.run(tf.compat.v1.global_variables_initializer())
            return Timing(profile.profile(session, outputs, arrays))
        except (ValueError, TypeError, tf.errors.OpError) as error:
            return Timing(problem=first_line(error))


def framed(result: Result) -> str:
    """Puts the page in an iframe, so that its styles and the notebook's stay apart."""
    timing = _timing(result.graph_def, result._call)  # noqa: SLF001
    explanation = Explanation.of(result.graph_def, result.report, timing)
    content = page.report_page("Rewritten graph", result.graph_def, explanation)
    style = "width:100%;height:700px;border:0"
    return f'<iframe sandbox srcdoc="{html.escape(content)}" style="{style}"></iframe>'
