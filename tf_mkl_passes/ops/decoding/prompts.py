"""Runs a prompt's pass only on the rows that the loop after it will read.

keras-hub pads the prompt to the whole length of the text, and fills the caches for all of that. The
loop needs just their first rows. That need is followed back, for as long as no other reader wants
more of a value, and the ops on the way then get a slice of their inputs.
"""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ...graph import protos, sizes, symbols
from ...graph.families import BATCH_MATMULS, BROADCASTING, UNARY, UPDATE_SLICE
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.editor import Use
from ...targets.gates import reason_to_stay_stock
from ..attention.lowering import ATTENTION
from ..dense.lowering import DENSE
from ..elementwise.lowering import ACTIVATION
from ..family import Run
from ..norms.lowering import LAYER_NORM
from . import causality
from .lowering import ROTARY

_ELEMENTWISE = (*UNARY, *BROADCASTING, "Cast", "Identity", "AddN", ACTIVATION)
# These treat each row of their last axis alone, and broadcast their other inputs.
_ROW_WISE = ("BiasAdd", "Softmax", LAYER_NORM, ROTARY)


class _Need(NamedTuple):
    """Only the first rows along this axis matter."""

    axis: int
    is_cut: bool  # the reader takes just those, or else a tensor of the whole shape


def _aligned(value: Value, result: Value, axis: int) -> _Need | None:
    """Raises ValueError unless the value is sure to either have the axis or broadcast along it."""
    own = axis - (result.rank or 0) + (value.rank or 0)
    if value.rank is not None and (own < 0 or sizes.of(value)[own] == 1):
        return None
    if value.rank is None or sizes.of(value)[own] != sizes.of(result)[axis]:
        raise ValueError("its size is not known")
    return _Need(own, True)


def _needs_of_attention(node: Node, axis: int) -> list[_Need | None]:
    query, length = node.inputs[0], sizes.of(node.output)[axis]
    own = causality.row_axis(node, 0)
    if axis != causality.row_axis(node, 3) or sizes.of(query)[own:][:1] != (length,):
        raise ValueError("it is not the axis of the queries")
    is_causal = causality.hides_later_keys(node, 0)
    caches = [_Need(causality.row_axis(node, i), False) if is_causal else None for i in (1, 2)]
    masks: list[_Need | None] = []
    for mask in node.inputs[3:]:
        rows = sizes.of(mask)[-2:-1] or (1,)
        if mask.rank is None or rows[0] not in (1, length):
            raise ValueError("its size is not known")
        masks.append(None if rows[0] == 1 else _Need(mask.rank - 2, True))
    return [_Need(own, True), *caches, *masks]


def _needs_of(node: Node, need: _Need) -> list[_Need | None]:
    """What the node then needs of its first inputs, where None is all of one."""
    (axis, is_cut), result, x = need, node.output, node.inputs[0]
    is_inner = axis + 1 < (result.rank or 0) and node.attr("data_format", "NHWC") == "NHWC"
    if not is_cut and causality.keeps_rows(node, 0, axis):
        return [need]
    if not is_cut and node.op == UPDATE_SLICE and node.inputs[2].is_constant:
        starts, update = node.inputs[2].node.array, node.inputs[1]
        if starts.shape == (x.rank,) and not starts.any() and sizes.same(x, update):
            return [None, _Need(axis, True)]
    elif is_cut and node.op == ATTENTION:
        return _needs_of_attention(node, axis)
    elif is_cut and (node.op in _ELEMENTWISE or (node.op in _ROW_WISE and is_inner)):
        return [_aligned(value, result, axis) for value in node.inputs]
    elif is_cut and node.op in BATCH_MATMULS and node.inputs[1].rank == 2:
        if is_inner and not node.attr("adj_x"):
            return [need]
    elif is_cut and node.op == DENSE:  # of a model that came quantized
        if is_inner and node.attr("N") == 1 and "Add" not in node.attr("fused_ops"):
            return [need]
    elif is_cut and node.op == "Reshape" and not node.checks_sizes:
        has_rows = sizes.of(x)[: axis + 1] == sizes.of(result)[: axis + 1]
        if has_rows and all((result.shape or ())[axis + 1 :]):
            return [need]
    raise ValueError("it mixes the rows")


class _Cutter:
    def __init__(self, run: Run, loop: Node, rows: Value) -> None:
        self._run, self._b, self._rows = run, run.engine.builder(loop, "prompt/"), rows
        self._size = symbols.fresh()
        self._slices: dict[tuple[Value, int], Value] = {}

    def apply(self, needs: dict[Use, _Need]) -> None:
        changed: dict[Node, _Need] = {}
        order = self._run.graph.ordered()
        for node in reversed(order):
            wanted = {needs.get(use) for value in node.outputs for use in value.uses}
            if len(wanted) != 1 or not (need := wanted.pop()) or len(node.outputs) != 1:
                continue
            is_fixed = node.fed or node.is_weight or not node.inputs or reason_to_stay_stock(node)
            try:
                own = [] if is_fixed else _needs_of(node, need)
            except ValueError:
                continue
            if any(own):
                changed[node] = need
                needs |= {(node, slot): each for slot, each in enumerate(own) if each}
        if not any(node.op in (*BATCH_MATMULS, DENSE) for node in changed):
            return
        for node in [node for node in order if node in changed]:
            for slot, value in enumerate(node.inputs):
                need = needs.get((node, slot))
                if need and need.is_cut and value.node not in changed:
                    self._run.engine.reroute([(node, slot)], self._sliced(value, need.axis))
            if changed[node].is_cut:
                self._shorten(node, changed[node].axis)
        self._run.report.simplifications["skip-padding"] += 1

    def _shortened(self, value: Value, axis: int) -> list[symbols.Number]:
        return [self._size if i == axis else n for i, n in enumerate(sizes.of(value))]

    def _sliced(self, value: Value, axis: int) -> Value:
        if (value, axis) not in self._slices:
            b, rank = self._b, value.rank or 0
            counts = [self._rows if i == axis else b.constant(-1, np.int32) for i in range(rank)]
            bounds = [b.constant([0] * rank, np.int32), b.op("Pack", counts, (rank,), N=rank)]
            self._slices[value, axis] = part = b.op("Slice", [value, *bounds], Index=tf.int32)
            sizes.assign(part, self._shortened(value, axis))
        return self._slices[value, axis]

    def _shorten(self, node: Node, axis: int) -> None:
        b, x, shape = self._b, node.inputs[0], node.output.shape or ()
        if node.op == "Reshape":
            if all(shape[:axis]):
                wanted = b.constant([*shape[:axis], -1, *shape[axis + 1 :]], np.int32)
            else:
                leading = b.part(b.op("Shape", [x], (x.rank,)), 0, axis + 1)
                parts = [leading, b.constant(shape[axis + 1 :], np.int32), b.constant(0, np.int32)]
                wanted = b.op("ConcatV2", parts, (len(shape),), N=2)
            old = node.inputs[1]
            self._run.engine.reroute([(node, 1)], b.cast(wanted, node.attr("Tshape")))
            self._run.engine.prune([old.node])
        node.attrs = {name: value for name, value in node.attrs.items() if name != protos.SHAPES}
        node.proto = None
        sizes.assign(node.output, self._shortened(node.output, axis))


def _rows_read(b: Builder, start: Value, offset: int, update: Value, axis: int) -> Value:
    """The count stays between 1 and the length, so that no tensor becomes empty."""
    one = functools.partial(b.constant, dtype=np.int32)
    first = b.op("Maximum", [b.op("AddV2", [start, one(offset)], ()), one(1)], ())
    length = sizes.of(update)[axis]
    if isinstance(length, int):
        return b.op("Minimum", [first, one(length)], ())
    return b.op(
        "Minimum",
        [first, b.gather(b.op("Shape", [update], (update.rank,)), one(axis), shape=())],
        (),
    )


def skip_padding(run: Run) -> None:
    """A NaN in a padding's row would reach stock's result, as 0 times NaN."""
    loops = [node for node in run.graph.nodes.values() if "body" in node.bodies]
    for loop in () if run.target.config.exact_non_finite else loops:
        tested = loop.bodies["cond"].arguments
        known = {
            index: rows
            for index, rows in loop.bodies["body"].overwritten.items()
            if not (tested[index].output.uses or loop.outputs[index].uses)
        }
        if len({*known.values()}) != 1:
            continue
        axis, counter, offset = next(iter(known.values()))
        empties = {loop.inputs[i].before("GatherV2", UPDATE_SLICE) for i in known}
        if len({sizes.of(each)[axis:][:1] for each in empties}) != 1:
            continue
        b = run.engine.builder(loop, "prompt/")
        rows = _rows_read(b, loop.inputs[counter], offset, empties.pop(), axis)
        _Cutter(run, loop, rows).apply({(loop, index): _Need(axis, False) for index in known})
        run.engine.prune(b.made)
