"""Joins a depthwise convolution and its 1x1 neighbours, so that the kernel can go row by row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..graph import ops
from ..graph.builder import Builder
from ..graph.engine import Match, rule
from ..graph.ir import Node, Value
from ..targets.target import Target

_CONV, _CHAIN = "_MklBlockedConv", "_MklBlockedConvChain"


def _is_stage(node: Node) -> bool:
    """Made in this run, and not bound for oneDNN's primitive."""
    if node.op != _CONV or not node.rule:
        return False
    return not node.attr("channel_blocked") and node.attr("algorithm") != "onednn"


def _is_pointwise(node: Node) -> bool:
    if not _is_stage(node) or node.attr("depthwise") or any(node.attr("pads")):
        return False
    return node.attr("strides") == [1, 1] and (node.inputs[1].shape or ())[:2] == (1, 1)


def _feeds(node: Node, reader: Node) -> bool:
    first_only = node.output.only_reader is reader and reader.inputs[0] is node.output
    return first_only and "Add" not in node.attr("fused_ops")


def _chain(nodes: Sequence[Node]) -> Match:
    def build(b: Builder) -> Value:
        args = [value for node in nodes for value in node.inputs[1:]]
        attrs = ops.encode(_CHAIN, T=nodes[0].attr("T"), stages=len(nodes), num_args=len(args))
        for i, node in enumerate(nodes):
            attrs |= {f"conv{i}_{name}": v for name, v in node.attrs.items() if name != "T"}
        return b.raw(_CHAIN, [nodes[0].inputs[0], *args], attrs)

    return Match(nodes, build)


@rule("separable", [_CONV])
def separable(node: Node, _: Target) -> Iterator[Match]:
    if not (_is_stage(node) and node.attr("depthwise")):
        return
    before, after = node.inputs[0].node, node.output.only_reader
    expand = [before] if _is_pointwise(before) and _feeds(before, node) else []
    project = [after] if after and _is_pointwise(after) and _feeds(node, after) else []
    for nodes in ([*expand, node, *project], [*expand, node], [node, *project]):
        if len(nodes) > 1:
            yield _chain(nodes)
