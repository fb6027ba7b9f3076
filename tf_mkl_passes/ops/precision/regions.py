"""Decides which layers run in a narrow type, and which tensors stay in it between them.

A region is a connected set of such kernels. Convolutions start one, and cheap kernels continue it.
Dense layers take and give float32, since norms and attention lie between them.
"""

import math
import re

import numpy as np

from ...base.calibration_state import Key
from ...graph.ir import Exactness, Node, Value
from ...rewriting.refusals import Decline
from ...targets.table import NARROW_WRITERS
from ..convolution.lowering import CONVOLUTION
from ..decoding.weights import is_kept_exact
from ..dense.lowering import is_float_dense
from ..family import Run
from ..pooling.lowering import MAX_POOL
from . import lowering, ranges
from .lowering import Quantization

_FEWEST_CHANNELS, _FEWEST_TRAINING_ROWS = 8, 64
_NO_GAIN = Decline(
    "no-gain", "converting its input would cost as much time as the lower precision saves"
)
_UNCALIBRATED = Decline("uncalibrated", "without calibration samples, it is faster in float32")


def _is_layer(node: Node) -> bool:
    return node.op == CONVOLUTION or is_float_dense(node)


def repays_packing(x: Value) -> bool:
    """Whether a layer's input has enough rows to round its weights again on each training step."""
    rows = (x.shape or ())[:-1]
    return None in rows or math.prod(size or 0 for size in rows) >= _FEWEST_TRAINING_ROWS


class Regions:
    def __init__(self, run: Run) -> None:
        self._run, self._calibration = run, run.target.calibration
        is_asked = run.target.narrows
        self._type = run.target.config.precision if is_asked else "bfloat16"
        nodes = [node for node in run.graph.ordered() if node.rule]
        self.layers = [
            node
            for node in nodes
            if _is_layer(node)
            and (is_asked or (self._came_narrow(node) and not is_kept_exact(run, node)))
        ]
        self.refused = {node: why for node in self.layers if (why := self._obstacle(node))}
        self._candidates = set(self.layers) - self.refused.keys()
        self.wanted: set[Value] = set()  # what reaches such a convolution through cheap kernels
        for node in reversed(nodes):
            continues = node.op in NARROW_WRITERS and node.output in self.wanted
            if continues or self._is_convolution(node):
                self.wanted.update(self._data(node))
        self.inputs: dict[Node, Quantization] = {}  # of each narrow layer
        self.outputs: dict[Value, Quantization] = {}
        for node in nodes:
            self._visit(node)

    def key(self, node: Node) -> Key:
        function = re.sub(r"_\d+$", "", self._run.graph.name)  # each trace has another number
        known = _is_layer(node) and node.inputs[1].is_static
        channels = (
            lowering.input_channels(lowering.products(node)[0]) if known else node.output.channels
        )
        return Key(function, node.name, channels or 0)

    def means(self, node: Node) -> np.ndarray | None:
        if node.op == CONVOLUTION and node.exactness & (Exactness.ZEROS | Exactness.FAR_ZEROS):
            return None  # a corrected bias would turn the zeros that are read into small numbers
        statistics = self._calibration.statistics.get((self.key(node), "in"))
        return statistics.typical_mean if statistics else None

    def _came_narrow(self, node: Node) -> bool:
        """Whether the model itself computes the layer in the type that is being chosen."""
        return self._type == "bfloat16" and not self._run.was_bfloat16.isdisjoint(node.sources)

    def _is_convolution(self, node: Node) -> bool:
        return node.op == CONVOLUTION and node in self._candidates

    @staticmethod
    def _data(node: Node) -> list[Value]:
        """The inputs that the kernel can read narrow."""
        if node.op == CONVOLUTION:
            return [node.inputs[0], *node.inputs[-1:] * ("Add" in node.attr("fused_ops"))]
        return node.inputs[: node.attr("N") or len(node.inputs) - node.attr("num_args", 0)]

    def _obstacle(self, node: Node) -> Decline | None:
        layers, config = lowering.products(node), self._run.target.config
        if node.in_training and (node.op == CONVOLUTION or not self._came_narrow(node)):
            return Decline("training", "a gradient flows through it")
        if node.in_training and not repays_packing(node.inputs[0]):
            return _NO_GAIN
        if node.op == CONVOLUTION and self._type == "int4":
            return Decline("unsupported", "only dense layers have weights of 4 bits")
        if config.exact_non_finite:
            return Decline("non-finite", "a narrow type does not keep NaN and Inf in their places")
        if node.attr("channel_blocked"):
            return Decline("unsupported", "a channel-blocked tensor is always float32")
        if not all(layer.weights.is_static for layer in layers):
            return Decline("unknown-shape", "the shape of its weights is not known")
        if any(0 in (layer.weights.shape or ()) for layer in layers):
            return _NO_GAIN
        if node.op == CONVOLUTION:
            shape = node.inputs[1].shape or ()
            plain = shape[3] == 1 if node.attr("depthwise") else shape[2] == node.inputs[0].channels
            if not plain:
                return Decline("unsupported", "it has groups, or an unknown number of channels")
        is_packed_once = all(x.attrs["stable_weights"] for x in layers)
        if not (is_packed_once or node.attr("depthwise") or node.in_training):
            return Decline(
                "variable-weights",
                "its weights can change, so they would be quantized again on each call",
            )
        if (
            self._type == "int8"
            and not node.generates
            and lowering.depth(layers[0]) > lowering.DEEPEST_PRODUCT
        ):
            return Decline("unsupported", "its sums could overflow 32 bits")
        if self.key(node) in self._calibration.kept:
            return Decline("max-error", "it is among the layers that move the outputs most")
        return None

    def _visit(self, node: Node) -> None:
        if node in self._candidates:
            taken = self._taken_as(node)
            if isinstance(taken, Decline):
                self.refused[node] = taken
            else:
                self.inputs[node] = taken
        if written := node.outputs and (Quantization.written_by(node) or self._written_as(node)):
            self.outputs[node.output] = written

    def _taken_as(self, node: Node) -> Quantization | Decline:
        x, is_conv = node.inputs[0], node.op == CONVOLUTION
        held = self.outputs.get(x)
        if not is_conv and (self._type == "int4" or (self._type == "int8" and node.generates)):
            return Quantization(self._type, in_blocks=True)
        if held and (is_conv or held.is_from_model):
            return held
        channels = self.key(node).channels
        if self._type == "bfloat16":
            gains = not node.attr("depthwise") and channels >= _FEWEST_CHANNELS
            return (
                Quantization("bfloat16")
                if gains or (is_conv and self._leads_on(node))
                else _NO_GAIN
            )
        if statistics := self._calibration.statistics.get((self.key(node), "in")):
            by_channel = bool(node.attr("depthwise"))
            return (
                ranges.fixed(statistics, by_channel=by_channel)
                if is_conv
                else ranges.for_rows(statistics)
            )
        if is_conv and (node.attr("depthwise") or channels < _FEWEST_CHANNELS):
            return _UNCALIBRATED
        return Quantization("int8", dynamic=True)

    def _leads_on(self, node: Node) -> bool:
        return node.output in self.wanted and not self._run.graph.is_pinned(node)

    def _written_as(self, node: Node) -> Quantization | None:
        readers = [reader for reader, _ in node.output.uses]
        if node.op == CONVOLUTION:
            can = node in self.inputs and not self.inputs[node].dynamic
            own = node.output.only_reader and self.stands_for_rounding(readers[0])
            if can and own and not self._run.graph.is_pinned(node):
                return own
        else:
            continues = any(value in self.outputs for value in self._data(node))
            can = node.op in NARROW_WRITERS and (
                continues or any(map(self._is_convolution, readers))
            )
        if not can or not self._leads_on(node):
            return None
        selects = node.op == MAX_POOL or node.attr("ksize") == [1, 1]
        if selects and node.inputs[0] in self.outputs:
            return self.outputs[node.inputs[0]]
        if self._type == "bfloat16":
            return Quantization("bfloat16")
        statistics = self._calibration.statistics.get((self.key(node), "out"))
        by_channel = all(reader.attr("depthwise") for reader in readers)
        return ranges.fixed(statistics, by_channel=by_channel) if statistics else None

    @staticmethod
    def stands_for_rounding(node: Node) -> Quantization | None:
        """Returns the quantization that a kernel applies, if it does nothing else."""
        is_idle = node.rule and not node.attr("num_args") and node.attr("activation") == "None"
        return Quantization.written_by(node) if is_idle and node.op in NARROW_WRITERS else None
