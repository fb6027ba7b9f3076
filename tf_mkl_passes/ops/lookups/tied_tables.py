"""Reads a table whole where a graph both gathers from it and multiplies by it.

A gather puts its variable in a mode in which each whole read makes a copy. A decoder whose
embedding is also its output layer would copy and pack that again at every step.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops
from ...graph.effects import FORWARDS_HANDLE
from ...graph.families import PRODUCTS
from ...graph.ir import Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement, one_for_one
from ...targets.gates import reason_to_stay_stock
from ..family import Run


def _is_multiplied_by(read: Node) -> bool:
    derived = reach([read], lambda node: [reader for reader in node.readers() if reader.is_weight])
    return any(
        r.op in PRODUCTS for node in derived for value in node.outputs for r, _ in value.uses
    )


def read_whole(run: Run) -> None:
    graph, users = run.graph, defaultdict[Value, list[Node]](list)
    for node in graph.nodes.values():
        for value in node.inputs if node.op not in FORWARDS_HANDLE else ():
            if value.dtype == tf.resource:
                users[value.before(*FORWARDS_HANDLE)].append(node)
    for nodes in users.values():
        reads = [n for n in nodes if n.op == "ReadVariableOp" and _is_multiplied_by(n)]
        gathers = [n for n in nodes if n.op == "ResourceGather" and not n.attr("batch_dims")]
        is_left = any(
            not n.outputs or n.fed or reason_to_stay_stock(n) for n in nodes
        )  # or written
        if not reads or not gathers or is_left:
            continue
        for gather in gathers:
            build = functools.partial(_gather_from_read, gather, reads)
            run.engine.replace("read-table-whole", [gather], build)


def _gather_from_read(gather: Node, reads: Sequence[Node], b: Builder) -> Replacement:
    """Builds a gather from a whole read. Sharing a read shows the graph one version of the
    table."""
    handle, ids = gather.inputs
    same = [
        r.output for r in reads if r.inputs == [handle] and not r.controls and not gather.controls
    ]
    attrs = ops.encode("ReadVariableOp", dtype=gather.attr("dtype"))
    table = same[0] if same else b.raw("ReadVariableOp", [handle], attrs, reads[0].output.shape)
    return one_for_one([gather], b.gather(table, ids).node)
