"""The patterns that still run as stock ops, by the time that they take."""

from collections import defaultdict
from collections.abc import Iterable

from ..ops import KERNEL_OPS
from ..verify.profile import NodeTime, endings
from .links import LinkGraph


def stock_seconds(graph: LinkGraph, times: Iterable[NodeTime]) -> dict[int, float]:
    """Leaves the oneDNN ops out of the graph, and returns the time of each node that is left."""
    graph.leave_out(lambda op: op in KERNEL_OPS)
    numbers = defaultdict(list)
    for number, (name, op) in enumerate(zip(graph.names, graph.ops, strict=True)):
        numbers[name.partition("@")[0], op].append(number)
    seconds: dict[int, float] = defaultdict(float)
    for entry in times:
        keys = ((name, entry.op) for name in endings(entry.node))
        candidates = next((numbers[key] for key in keys if key in numbers), [])
        for number in candidates:
            seconds[number] += entry.seconds / len(candidates)
    return seconds
