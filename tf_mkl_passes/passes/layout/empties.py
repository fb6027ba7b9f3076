"""Keeps empty tensors away from those of TensorFlow's oneDNN kernels that mishandle them.

Where a size is unknown, the input is padded to the least size that is safe, and the result is cut
to its true size. On any other input both ops pass the tensor on without a copy. That needs no
control flow, no second copy of the weights, and no stock op that TensorFlow could rewrite in turn.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ...graph import ops
from ...graph.families import ACTIVATIONS
from ...graph.ir import Node, Value
from ...ops.family import Run
from ...rewriting.editor import Editor
from ...targets.table import EMPTY_UNSAFE, SUMS_OVER_BATCH


@dataclasses.dataclass(frozen=True)
class _Geometry:
    """How an op changes sizes: along each axis, the result has (size + offset) / stride."""

    offsets: Sequence[int]
    strides: Sequence[int]

    @property
    def least(self) -> list[int]:
        """The sizes that give one element."""
        return [max(1, s - o) for o, s in zip(self.offsets, self.strides, strict=True)]


def _geometry(node: Node) -> _Geometry:
    x, strides = node.inputs[0], node.attr("strides")
    if not strides:
        return _Geometry([0] * (x.rank or 0), [1] * (x.rank or 0))
    rank = len(strides)
    window = node.attr("ksize") or [1, *(node.inputs[1].shape or ())[:-2], 1]
    dilations = node.attr("dilations", [1] * rank)
    pads = node.attr("explicit_paddings") or [0] * 2 * rank
    offsets = [
        strides[i] - 1 + pads[2 * i] + pads[2 * i + 1]
        - (0 if node.attr("padding") == "SAME" else (window[i] - 1) * dilations[i])
        for i in range(rank)
    ]  # fmt: skip
    return _Geometry(offsets, strides)


def apply(run: Run) -> None:
    graph, editor = run.graph, run.engine
    # Where only the batch is unknown: each cut result, as it was before, and the sizes to cut to.
    uncut: dict[Value, tuple[Value, Value]] = {}
    for node in graph.ordered():
        if node.op in EMPTY_UNSAFE and node.rule and not node.inputs[0].is_static:
            _Guard(editor, node, uncut).apply()
        elif node.op in ACTIVATIONS and node.inputs[0] in uncut and node.inputs[0].only_reader:
            _cut_after(editor, node, uncut)
    editor.prune(value.node for value in uncut)


def _cut_after(editor: Editor, activation: Node, uncut: dict[Value, tuple[Value, Value]]) -> None:
    """Moves the cut past a stock activation, so that the next kernel needs no guard of its own."""
    cut = activation.inputs[0]
    whole, sizes = uncut.pop(cut)
    uses = list(activation.output.uses)
    editor.reroute([(activation, 0)], whole)
    editor.reroute([(cut.node, 0)], activation.output)
    editor.reroute(uses, cut)
    editor.hand_over_name(activation, cut.node)
    uncut[cut] = activation.output, sizes


class _Guard:
    def __init__(self, editor: Editor, node: Node, uncut: dict[Value, tuple[Value, Value]]) -> None:
        self._editor, self._node, self._uncut = editor, node, uncut
        self._b = editor.builder(node, "guard/")

    def apply(self) -> None:
        if self._node.op in SUMS_OVER_BATCH:
            return self._pad_inputs((0, 2), 4)
        node, b, geometry = self._node, self._b, _geometry(self._node)
        x, rank = node.inputs[0], len(geometry.strides)
        by_batch = x.shape is not None and None not in x.shape[1:]
        if by_batch and x in self._uncut and self._uncut[x][1].shape == (rank,):
            padded, sizes = self._uncut[x]
        else:
            sizes = b.op("Shape", [x], (rank,))
            padded = self._padded(x, sizes, geometry.least)
            sizes = self._result_sizes(sizes, geometry, by_batch)
        self._editor.reroute([(node, 0)], padded)
        result = self._cut(sizes, rank)
        if by_batch:
            self._uncut[result] = node.output, sizes

    def _pad_inputs(self, slots: Sequence[int], rank: int) -> None:
        for slot in slots:
            value = self._node.inputs[slot]
            sizes = self._b.op("Shape", [value], (rank,))
            self._editor.reroute([(self._node, slot)], self._padded(value, sizes, [1] * rank))

    def _integers(self, values: Sequence[int] | int) -> Value:
        return self._b.constant(values, np.int32)

    def _padded(self, value: Value, sizes: Value, least: Sequence[int]) -> Value:
        b, zeros = self._b, self._integers([0] * len(least))
        missing = b.op("Maximum", [b.op("Sub", [self._integers(least), sizes]), zeros])
        pads = b.op("Pack", [zeros, missing], (len(least), 2), N=2, axis=1)
        return b.op("Pad", [value, pads], value.shape, Tpaddings=tf.int32)

    def _result_sizes(self, sizes: Value, geometry: _Geometry, by_batch: bool) -> Value:
        """-1 keeps an axis whole."""
        b, rank = self._b, len(geometry.strides)
        if not by_batch:
            sizes = b.op("AddV2", [sizes, self._integers(geometry.offsets)])
            sizes = b.op("TruncateDiv", [sizes, self._integers(geometry.strides)])
            # Stock TensorFlow refuses a negative size, and so does the Slice unless that is -1.
            sizes = b.op("Minimum", [sizes, b.op("AddV2", [sizes, sizes])])
        shape = self._node.inputs[0].shape or [None] * rank  # a known size is never padded
        limits = [np.iinfo(np.int32).max if size is None else -1 for size in shape]
        return b.op("Minimum", [sizes, self._integers(limits)], (rank,))

    def _cut(self, sizes: Value, rank: int) -> Value:
        editor, node, whole = self._editor, self._node, self._node.output
        ranges = [value for value in node.outputs[1:] if value.dtype == tf.float32]
        uses = [(value, *use) for value in (whole, *ranges) for use in value.uses]
        inputs = [whole, self._integers([0] * rank), sizes]
        result = self._b.op("Slice", inputs, whole.shape, Index=tf.int32)
        result.sizes = whole.sizes
        outputs = [result, *ranges]
        if ranges and editor.graph.is_pinned(node):
            types = ops.encode("IdentityN", T=[value.dtype for value in outputs])
            outputs = self._b.raw("IdentityN", outputs, types, whole.shape).node.outputs
        editor.hand_over_name(node, outputs[0].node)
        for value, reader, slot in uses:
            editor.reroute([(reader, slot)], outputs[value.index])
        return result
