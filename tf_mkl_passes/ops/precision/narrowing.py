"""Puts int8 or bfloat16 kernels in the place of float32 ones, or prepares a calibration's trial."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.calibration_state import CalibrationState, Place
from ...base.report import Layer
from ...graph import ops
from ...graph.ir import Node, Value
from ...kernels.narrow import CLOCK
from ...rewriting.builder import Builder
from ...rewriting.engine import one_for_one
from ...rewriting.refusals import Decline
from ..convolution.lowering import CHAIN, CONVOLUTION, FILTER_GRADIENT, TRANSPOSED, VOLUME
from ..dense.lowering import DENSE, is_float_dense
from ..dense.rules import dense_gradient
from ..family import Run
from . import lowering
from .regions import Regions, repays_packing

_NO_KERNEL = Decline("unsupported", "3-D and transposed convolutions have only float32 kernels")
_EARLIER = Decline("rewritten", "an earlier rewrite made it")


def apply(run: Run) -> None:
    if not run.narrows:
        return None
    regions, calibration = Regions(run), run.target.calibration
    if calibration.watch:
        return _watch(run, regions, calibration.watch)
    if calibration.compare:
        return _compare(run, regions, calibration.compare)
    for node in run.graph.nodes.values():
        if node.op in (VOLUME, TRANSPOSED):
            run.slower[node] = ("precision", _NO_KERNEL)
        elif (node.op in (CONVOLUTION, CHAIN) or is_float_dense(node)) and not node.rule:
            run.slower[node] = ("precision", _EARLIER)
    run.slower |= {node: ("precision", reason) for node, reason in regions.refused.items()}
    for value, quantization in regions.outputs.items():
        if value.node not in regions.inputs:
            lowering.write_as(value.node, quantization)
    for node in regions.layers:
        _replace(run, regions, node, calibration)
    _narrow_weight_gradients(run)


def _narrow_weight_gradients(run: Run) -> None:
    """A dense layer that trains in bfloat16 gets its weights' gradient in that type too."""
    if not run.target.has_bfloat16 or run.target.config.exact_non_finite:
        return
    for node in run.graph.nodes.values():
        is_dense = node.op == FILTER_GRADIENT and node.rule == dense_gradient.name
        came_narrow = is_dense and not run.was_bfloat16.isdisjoint(node.sources)
        if came_narrow and repays_packing(node.inputs[0]):
            node.attrs = node.attrs | ops.encode(node.op, in_bfloat16=True)


def _narrow_kernel(run: Run, regions: Regions, node: Node, b: Builder) -> Node:
    given = regions.inputs[node], regions.means(node), regions.outputs.get(node.output)
    return lowering.narrow_kernel(b, run.target.config, node, *given)


def _replace(run: Run, regions: Regions, old: Node, calibration: CalibrationState) -> None:
    key, graph, node = regions.key(old), run.graph, old
    quantization, output = regions.inputs.get(old), regions.outputs.get(old.output)
    if quantization:
        node = (
            run.engine.replace(
                old.rule, [old], lambda b: one_for_one([old], _narrow_kernel(run, regions, old, b))
            )
            or old
        )
        if node is old:
            return
        rounding = node.output.only_reader
        if output and output.is_from_model and rounding and not graph.is_pinned(rounding):
            run.engine.bypass(rounding)
    if calibration.clock:
        node.attrs = node.attrs | {CLOCK: ops.AttrValue(s=calibration.clock(key).encode())}
    if quantization or key in calibration.kept:
        run.layers[node] = Layer(
            node.name,
            quantization.type if quantization else "float32",
            _origin(quantization),
            calibration.errors.get(key),
            calibration.savings.get(key),
            graph.name,
        )


def _origin(quantization: lowering.Quantization | None) -> str:
    if not quantization or quantization.type != "int8" or quantization.in_blocks:
        return ""
    return (
        "the model"
        if quantization.is_from_model
        else "run time"
        if quantization.scales is None
        else "samples"
    )


def _call_back(
    run: Run, function: Callable[..., np.ndarray], value: Value, others: Sequence[Value] = ()
) -> None:
    """Makes all readers of `value` get function(value, *others)."""
    graph, node, inputs = run.graph, value.node, [value, *others]
    with run.target.calibration.scratch.as_default():
        given = [tf.compat.v1.placeholder(tf.float32) for _ in inputs]
        attrs: Any = tf.numpy_function(function, given, tf.float32).op.node_def.attr
    uses = list(value.uses)
    result = run.engine.builder(node).raw("PyFunc", inputs, dict(attrs), value.shape)
    if node.op in (CONVOLUTION, DENSE) and node.rule and node.attr("layers", 1) == 1:
        run.engine.hand_over_name(node, result.node)
    else:
        uses = [use for use in uses if use[0] is not graph.sink]
    run.engine.reroute(uses, result)


def _watch(run: Run, regions: Regions, watch: Callable[[list[Place], np.ndarray], None]) -> None:
    places: dict[Value, list[Place]] = defaultdict(list)
    for node in regions.layers:
        places[node.inputs[0]].append((regions.key(node), "in"))
    for value in regions.wanted:
        places[value] += [(regions.key(value.node), "out")] * bool(value.node.rule)

    def seen(where: list[Place], array: np.ndarray) -> np.ndarray:
        watch(where, array)
        return array

    for value, where in places.items():
        if where:
            _call_back(run, functools.partial(seen, where), value)


def _compare(run: Run, regions: Regions, compare: Callable[..., np.ndarray]) -> None:
    """Runs each layer's narrow form beside it, on the same input."""
    twins = [
        (regions.key(n), n, _narrow_kernel(run, regions, n, run.engine.builder(n)))
        for n in regions.inputs
    ]
    for key, node, twin in twins:
        count = len(lowering.products(node))
        for value, other in zip(node.outputs[:count], twin.outputs, strict=False):
            _call_back(run, functools.partial(compare, key), value, [other])
