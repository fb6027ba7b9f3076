"""Makes steps of the ops in a rebuilt loop that no step stands for, such as its sampler's.

TensorFlow still runs those, a group at a time, but the loop around them is one program.
"""

import functools
from collections import defaultdict

import tensorflow as tf

from ...graph.families import UPDATE_SLICE
from ...graph.ir import Node
from ...graph.walks import reach
from ...ops.decoding.lowering import APPEND_ROWS, REORDER_ROWS
from ...ops.family import Run
from ...ops.memos.lowering import stock_ops
from ...targets.table import LIBRARY_OPS
from .steps import why_not_a_step

_IN_PLACE = (UPDATE_SLICE, APPEND_ROWS, REORDER_ROWS)


def _is_input(node: Node) -> bool:
    """Weights and constants are read once, before the loop."""
    return node.fed or node.op == "Const" or any(v.dtype == tf.resource for v in node.inputs)


def enclose(run: Run) -> None:
    """Gives kernels even levels and stock ops odd ones, so each odd level can run as one group.

    A cheap op that either side could run stays with its inputs.
    """
    graph = run.graph
    levels: dict[Node, int] = {}
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in graph.ordered() if graph.is_rebuilt else ():
        level = max(map(levels.__getitem__, node.producers()), default=0)
        is_kernel = node.op in (*LIBRARY_OPS, UPDATE_SLICE) and not why_not_a_step(graph, node)
        if is_kernel or _is_input(node):
            level += level % 2
        elif why_not_a_step(graph, node):
            level += 1 - level % 2
        groups[level].append(node)
        levels[node] = level
    for nodes in [nodes for level, nodes in sorted(groups.items()) if level % 2]:
        build = functools.partial(stock_ops, nodes=nodes)
        run.engine.replace("", nodes, build, is_convex=True, takes_name=False)


def write_last(run: Run) -> None:
    """An update waits for the other readers of its tensor, which it can then write in place."""
    for update in [node for node in run.graph.nodes.values() if node.op in _IN_PLACE]:
        others = [n for n, _ in update.inputs[0].uses if n not in (update, run.graph.sink)]
        if others and run.graph.is_rebuilt:
            later = reach([update], Node.readers)
            run.engine.wait_for(update, *(node for node in others if node not in later))
