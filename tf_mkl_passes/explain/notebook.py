"""The report as a notebook shows it."""

import contextlib
import functools
import html
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import first_line
from ..base.report import ExampleCall, Result
from ..graph import ops
from ..graph.protos import all_nodes
from ..verify import profile
from ..verify.timing import CallTimes, burst
from . import page
from .summary import Explanation, Timing

_HARMLESS = (
    *("NoOp", "ResourceGather", "StatefulPartitionedCall", "While", "If", "Assert"),
    *("LookupTableFindV2", "LookupTableSizeV2"),
)
_ROUNDS = 3


def _table_contents(handle: Any, nodes: Sequence[Any]) -> list[Any]:
    """A table's keys and values. Only the nodes that read it know their types."""
    finds = (node.attr for node in nodes if node.op == "LookupTableFindV2")
    for key, value in {(attrs["Tin"].type, attrs["Tout"].type) for attrs in finds}:
        with contextlib.suppress(tf.errors.OpError):
            parts = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value)
            return [part.numpy() for part in parts]
    raise ValueError("it uses a resource that cannot be copied")


def _copy_of_table(session: Any, contents: Sequence[Any]) -> Any:
    keys, values = map(tf.constant, contents)
    handle = tf.raw_ops.HashTableV2(
        key_dtype=keys.dtype, value_dtype=values.dtype, use_node_name_sharing=True
    )
    session.run(tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values))
    return handle


def _node_times(graph_def: Any, call: ExampleCall) -> list[profile.NodeTime]:
    """Runs a copy of the graph on copies of its variables and tables."""
    nodes, feeds = all_nodes(graph_def), call.feeds
    tables = {n: _table_contents(v, nodes) for n, v in feeds.items() if v.dtype == tf.resource}
    arrays = {name: value.numpy() for name, value in feeds.items() if name not in tables}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        copies = {name: _copy_of_table(session, contents) for name, contents in tables.items()}
        for name in [name for name, value in feeds.items() if isinstance(value, tf.Variable)]:
            copies[name] = tf.Variable(arrays.pop(name)).handle
        tf.import_graph_def(graph_def, copies, name="")
        session.run(tf.compat.v1.global_variables_initializer())
        return profile.profile(session, call.fetches, arrays)


def _timing(graph_def: Any, call: ExampleCall | None) -> Timing:
    if call is None:
        return Timing(problem="there are no input values to run it on")
    effects = (n.op for n in all_nodes(graph_def) if ops.has_effects(n.op))
    if effect := next((op for op in effects if op not in _HARMLESS), None):
        return Timing(problem=f"running it again would repeat its {effect}")
    try:
        times = _node_times(graph_def, call)
        call.stock(), call.rewritten()  # a first call traces, and packs the weights
        before, after = (functools.partial(burst, each) for each in (call.stock, call.rewritten))
        return Timing(times, calls=CallTimes.of(before, after, range(_ROUNDS)))
    except (ValueError, TypeError, tf.errors.OpError) as error:
        return Timing(problem=first_line(error))


def framed(result: Result) -> str:
    """Puts the page in an iframe, so that its styles and the notebook's stay apart."""
    timing = _timing(result.graph_def, result._call)  # noqa: SLF001
    explanation = Explanation.of(result.graph_def, result.report, timing)
    content = page.report_page("Rewritten graph", result.graph_def, explanation)
    style = "width:100%;height:700px;border:0"
    return f'<iframe sandbox srcdoc="{html.escape(content)}" style="{style}"></iframe>'
