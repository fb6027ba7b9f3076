"""Ops that move to a oneDNN kernel one for one."""

from __future__ import annotations

from collections.abc import Iterator

from ..graph.engine import Decline, Match, rule
from ..graph.ir import Node
from ..targets.specs import Rename
from ..targets.table import BATCH_NORMS, QUANTIZED
from ..targets.target import Target

_BINARY = ("Add", "AddV2", "Sub", "Mul", "Maximum", "SquaredDifference")


@rule("rename", [*_BINARY, "AddN", "Softmax", "Einsum", "Transpose", *BATCH_NORMS])
def rename(node: Node, target: Target) -> Iterator[Match]:
    if all(value.node.is_weight for value in node.inputs):
        yield Match([node], Decline("plain-input", "it only computes weights"))
    else:
        yield Match([node], target.lower(Rename(node=node, x=node.inputs[0])))


@rule("gradient", ["Conv2DBackpropInput", "Conv2DBackpropFilter"])
def gradient(node: Node, target: Target) -> Iterator[Match]:
    yield Match([node], Decline("unsupported", "gradients are not rewritten"))


@rule("quantized", QUANTIZED)
def quantized(node: Node, target: Target) -> Iterator[Match]:
    yield Match([node], Decline("unsupported", "its oneDNN kernel rounds differently"))
