"""Decides which values of a training step are computed again by each fusion that needs them.

A gradient reads most of the forward pass's values a second time, and sums many of its own in
several ways. Storing each of those would cost a pass over memory, and the memory to hold it.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...graph.ir import Exactness, Node, Value
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op
from ..dropout.lowering import DROPOUT_MASK
from ..elementwise.formulas import is_large
from ..elementwise.steps import CURVES
from . import steps

# What an op costs, where reading or writing a large tensor costs 1.
_ARITHMETIC_COST, _CURVE_COST = 0.3, 2
_LONG_SEQUENCE = 1024


def _is_long_scores(value: Value) -> bool:
    """Whether it has the shape of attention's scores over a sequence that may be long."""
    shape = value.shape or ()
    return len(shape) >= 3 and all(size is None or size >= _LONG_SEQUENCE for size in shape[-2:])


@rule("split-softmax", op("Softmax", X, T=tf.float32).where(lambda x: _is_long_scores(x)))
def split_long_softmax(node: Node, x: Value) -> Result:
    """Only each row's maximum and sum are then kept for the gradient."""

    def build(b: Builder) -> Value:
        def of_rows(name: str, rows: Value) -> Value:
            return b.op(name, [rows, b.constant([-1], np.int32)], keep_dims=True)

        powers = b.op("Exp", [b.op("Sub", [x, of_rows("Max", x)], x.shape)], x.shape)
        return b.op("Mul", [powers, b.op("Reciprocal", [of_rows("Sum", powers)])], x.shape)

    return None if Exactness.VALUES in node.exactness else build


def _long_scores(nodes: Sequence[Node]) -> set[Node]:
    """The ops around each split softmax whose results are as large, as far as the products."""
    kinds = (*steps.ELEMENTWISE, *steps.VIEWS, *steps.PRODUCTS, DROPOUT_MASK)
    large = {node for node in nodes if node.op in kinds and _is_long_scores(node.output)}

    def neighbours(node: Node) -> list[Node]:
        before = [] if node.op in steps.PRODUCTS else node.data_producers()
        after = [reader for reader in node.data_readers() if reader.op not in steps.PRODUCTS]
        return [each for each in (*before, *after) if each in large]

    return {*reach((node for node in large if node.rule == split_long_softmax.name), neighbours)}


def _is_cheaper_than_storing(node: Node, passes: int) -> bool:
    if node.op == DROPOUT_MASK:  # drawing a number takes several times as long as reading a byte
        return False
    if node.op in steps.VIEWS or node.output.dtype == tf.bool:  # no fusion could store a bool
        return True
    if node.op not in steps.ELEMENTWISE or not is_large(node.output):
        return False
    reads = sum(is_large(x) and x.node.op not in steps.EXPANSIONS for x in {*node.inputs})
    work = _CURVE_COST if node.op in CURVES else _ARITHMETIC_COST
    return passes * (reads + work) <= reads + work + 1 + passes


def worth_recomputing(nodes: Sequence[Node]) -> set[Node]:
    """`nodes` are all that fusions can hold, in order of execution."""
    computed_by: dict[Node, set[Node]] = {}  # the stored values whose loops compute each node
    # Long scores are never stored, although that takes longer, so that memory grows linearly.
    recomputed, scores = set[Node](), _long_scores(nodes)
    for node in reversed(nodes):
        readers = [reader for reader in node.data_readers() if reader.op != "Shape"]
        roots = {root for reader in readers for root in computed_by.get(reader, ())}
        is_inner = roots and all(reader in computed_by for reader in readers)
        if node.op in steps.RENUMBERINGS and not is_inner:
            continue  # it has no loop, so its input is stored
        is_shared = is_inner and len(roots) > 1
        if is_shared and (node in scores or _is_cheaper_than_storing(node, len(roots))):
            recomputed.add(node)
        elif not is_inner or len(roots) > 1:
            roots = {node}
        computed_by[node] = roots
    return recomputed
