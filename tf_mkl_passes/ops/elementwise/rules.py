"""Cheap ops that no convolution or dense layer took in: affine chains, activations and concats."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from ...graph.families import ACTIVATION_GRADIENTS, ACTIVATIONS, ADDS, BATCH_NORMS
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import Match, X, op
from ...rewriting.refusals import Decline, require
from ...targets.specs import Rename
from ...targets.target import Target
from ..epilogue import activations
from ..epilogue.affine import CHAIN_OPS, step_of
from ..epilogue.matching import EpilogueMatch, epilogues
from .lowering import CONCAT, Concat, Pointwise

_OPS = (*CHAIN_OPS, *ACTIVATIONS, "Maximum", "Minimum", "Erf", "Erfc")
_MOST_PARTS = 64


def _data(node: Node) -> list[Value]:
    """Returns a list of the node's first input that is not a weight, if it has one."""
    return [value for value in node.inputs if not value.node.is_weight][:1]


def _starts(node: Node) -> list[Value]:
    """An activation may start before this node, with ops that have no kernel of their own."""
    starts = _data(node)
    while 0 < len(starts) < 4 and (before := starts[-1].producer("Neg", "Pow", "Square", "Mul")):
        starts += _data(before) or starts[:1]
    return starts


def _activation(found: Match) -> Iterator[Match]:
    if activation := activations.recognise(found.nodes, found.bound["formula"]):
        yield found.bind(
            epilogue=EpilogueMatch(found.bound["x"]).then(found.nodes, activation=activation)
        )


def _chain(found: Match) -> Iterator[Match]:
    node = found.bound["node"]
    for x in _data(node):
        if step := step_of(node, x):
            for epilogue in epilogues(EpilogueMatch(x).then([node], steps=(step,)), sums=False):
                yield found.bind(x=x, epilogue=epilogue).take(*epilogue.nodes)


def _on_last_axis(axis: Value, result: Value) -> bool:
    constant = axis.constant
    return constant is not None and constant.ravel().tolist() in ([-1], [(result.rank or 0) - 1])


def _parts_of(value: Value) -> Sequence[Value]:
    """The inputs of the concat on the last axis, just made, that `value` is; if it is one."""
    node = value.producer(CONCAT)
    if not node or not node.rule or node.attr("fused_ops") or node.attr("activation") != "None":
        return ()
    fits = len(node.inputs) <= _MOST_PARTS and _on_last_axis(node.inputs[-1], value)
    return node.inputs[:-1] if fits else ()


@rule(
    "pointwise",
    activations.through(_OPS, _starts).then(_activation)
    | op(CHAIN_OPS, ...).then(_chain)
    | op(_OPS, ...).where(lambda node: not _data(node)),
)
def pointwise(target: Target, node: Node, x: Value, epilogue: EpilogueMatch | None) -> Result:
    if epilogue is None:
        return Decline("plain-input", "it only computes weights")
    if parts := _parts_of(x):
        # Read the parts instead: that is no more work, and often leaves the concat unused.
        axis = x.node.inputs[-1]
        return target.lower(
            Concat(node=node, x=x, parts=parts, axis=axis, epilogue=epilogue.spec())
        )
    return target.lower(Pointwise(node=node, x=x, epilogue=epilogue.spec()))


def _epilogue_if_read_once(found: Match) -> Iterator[Match]:
    """Extends a concat by its epilogue. With several readers, each reads past the concat itself."""
    start = EpilogueMatch(found.bound["node"].output)
    for epilogue in epilogues(start, sums=False) if start.value.only_reader else [start]:
        yield found.bind(epilogue=epilogue).take(*epilogue.nodes)


@rule("concat", op(("Concat", "ConcatV2"), ...).then(_epilogue_if_read_once))
def concat(target: Target, node: Node, epilogue: EpilogueMatch) -> Result:
    axis, *parts = node.inputs if node.op == "Concat" else [node.inputs[-1], *node.inputs[:-1]]
    require(axis.dtype == tf.int32, "the axis is not int32")
    if _on_last_axis(axis, node.output):
        parts = [inner for part in parts for inner in _parts_of(part) or [part]]
    return target.lower(
        Concat(node=node, x=parts[0], parts=parts, axis=axis, epilogue=epilogue.spec())
    )


@rule("formula", op(("BiasAddGrad", *ACTIVATION_GRADIENTS), ...))
def cheap_gradient(target: Target) -> Result:
    """Gives the reason for one that neither a merge nor a formula took."""
    text = (
        "its tensor is too small for a kernel to be faster"
        if target.has_library
        else "it has no kernel on its own"
    )
    return Decline("unsupported", text)


_OTHERS = "Sub Mul Maximum SquaredDifference AddN Softmax Einsum Transpose ConjugateTranspose"


@rule("rename", op((*ADDS, *_OTHERS.split(), *BATCH_NORMS), X, ...).with_all_outputs())
def rename(target: Target, node: Node, x: Value) -> Result:
    has_data = not all(value.node.is_weight for value in node.inputs)
    require(has_data, "it only computes weights", "plain-input")
    return target.lower(Rename(node=node, x=x))
