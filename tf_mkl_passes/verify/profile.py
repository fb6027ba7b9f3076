"""Where a graph's time goes."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from ..graph.families import CALLS
from ..graph.protos import all_nodes
from ..targets.gates import is_compiled

_RUNS = 5


@dataclasses.dataclass(frozen=True)
class NodeTime:
    node: str  # inside a function, this has the names of the calls before it
    op: str
    seconds: float


def endings(name: str) -> list[str]:
    """What a timed node may be called in its own function, longest first."""
    parts = name.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def profile(session: Any, outputs: Any, feeds: Mapping[str, Any]) -> list[NodeTime]:
    """Returns each node's median time for a run in which the nodes take turns."""
    options = tf.compat.v1.RunOptions(trace_level="SOFTWARE_TRACE", inter_op_thread_pool=-1)
    session.run(outputs, feeds)
    nodes = all_nodes(session.graph_def)
    compiled = {node.name for node in nodes if node.op in CALLS and is_compiled(node.attr)}
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * _RUNS)
    for run in range(_RUNS):
        metadata = tf.compat.v1.RunMetadata()
        session.run(outputs, feeds, options, metadata)
        for device in metadata.step_stats.dev_stats:
            for stats in device.node_stats:
                op = stats.timeline_label.partition(" = ")[2].partition("(")[0]
                # The nodes of any other function have times of their own.
                if op and (op not in CALLS or not compiled.isdisjoint(endings(stats.node_name))):
                    elapsed = stats.op_end_rel_nanos - stats.op_start_rel_nanos
                    times[stats.node_name, op][run] += elapsed / 1e9
    return [NodeTime(node, op, statistics.median(runs)) for (node, op), runs in times.items()]


def by_op(times: Iterable[NodeTime]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for entry in times:
        totals[entry.op] += entry.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
