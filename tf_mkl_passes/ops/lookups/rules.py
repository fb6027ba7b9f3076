"""One kernel for each feature, or for all that are concatenated or stacked."""

import dataclasses

import tensorflow as tf

from ...graph import folding, sizes
from ...graph.families import GATHERS, RESHAPES, SPARSE_SUMS
from ...graph.ir import Node, Value
from ...kernels.loader import op_library
from ...rewriting.builder import Builder
from ...rewriting.engine import Build, Result, rule
from ...rewriting.patterns import X, op, tensor
from ...rewriting.refusals import Decline, require
from ...targets.gates import reason_to_stay_stock
from ..elementwise.formulas import overhead_bound
from ..family import Run
from ..forms import axis_of, columns_of, size_from
from . import features, lowering, variables
from .lowering import Part

_JOINS = ("ConcatV2", "Pack")
# The most numbers of one example that a small op touches.
_SMALL = 1 << 14


def _joined(node: Node) -> tuple[list[Value], int] | None:
    """The values, and the number of leading axes that they share."""
    out = node.output
    if node.op == "Pack":
        values, axis = node.inputs, node.attr("axis") % (out.rank or 1)
    else:
        values, axis = node.inputs[:-1], axis_of(node.inputs[-1], out.rank)
    while axis and axis > 1 and (out.shape or ())[axis - 1] == 1:
        axis -= 1
    if not axis or out.dtype != tf.float32 or not size_from(out, axis):
        return None
    return (values, axis) if all(size_from(value, axis) for value in values) else None


def _unreshaped(value: Value, row_axes: int) -> Value:
    """Past the reshapes that keep each example's numbers together."""
    while row_axes == 1 and (node := value.producer(*RESHAPES)):
        if (node.inputs[0].rank or 0) < 2 or size_from(node.inputs[0], 1) != size_from(value, 1):
            break
        value = node.inputs[0]
    return value


def _copied(value: Value, row_axes: int) -> Part:
    size = size_from(value, row_axes)
    x, first, count = columns_of(value) or (value, 0, 0)
    if count and row_axes < (value.rank or 0):
        return Part(table=x, width=count, size=size, pitch=x.channels, first=first)
    return Part(table=value, width=size, size=size)


_LivePart = tuple[Part, Node | None]  # with the read of a variable that the kernel takes over


@dataclasses.dataclass
class _Finder:
    run: Run
    tables: variables.LiveTables

    def _read_behind(self, feature: features.Feature) -> Node | None:
        return self.tables.read_behind(feature.gather, feature.part.table)

    def problem(self, feature: features.Feature, root: Node) -> Decline | None:
        gather = feature.gather
        if gather.device != root.device:
            return Decline("mixed-devices", "the table is read on another device")
        if gather.op == "ResourceGather" and not op_library().reaches_variables:
            return Decline("no-kernel", "this TensorFlow's C API cannot reach a live table")
        if not self.run.gates.allows(gather):
            return Decline("not-allowed", f"{gather.op} is not on the allow-list")
        problem = reason_to_stay_stock(gather) or reason_to_stay_stock(root)
        return problem or (
            self.tables.problem(gather, root) if gather.op == "ResourceGather" else None
        )

    def part(self, feature: features.Feature, size: int, root: Node) -> _LivePart:
        part, read = dataclasses.replace(feature.part, size=size), self._read_behind(feature)
        if (
            read
            and op_library().reaches_variables
            and read.device == root.device
            and not self.tables.problem(read, root)
        ):
            return dataclasses.replace(part, table=read.inputs[0]), read
        return part, None

    def parts(self, value: Value, row_axes: int, root: Node) -> list[_LivePart]:
        source = _unreshaped(value, row_axes)
        feature = features.describe(source)
        fits = feature and feature.row_axes >= row_axes and not source.node.controls
        if feature and fits and not self.problem(feature, root):
            return [self.part(feature, size_from(value, row_axes), root)]
        inner = source.producer(*_JOINS)
        joined = _joined(inner) if inner and source.only_reader and value.only_reader else None
        if joined and joined[1] == row_axes:
            return [part for each in joined[0] for part in self.parts(each, row_axes, root)]
        return [(_copied(source, row_axes), None)]

    def build(self, root: Node, parts: list[_LivePart], row_axes: int) -> Build:
        def build(b: Builder) -> Value:
            result = _build(root, [part for part, _ in parts], row_axes)(b)
            self.tables.replace(dict.fromkeys(read for _, read in parts if read), root, result.node)
            return result

        return build


def _build(node: Node, parts: list[Part], row_axes: int) -> Build:
    inner = [size or 0 for size in (node.output.shape or ())[row_axes:]]
    return lambda b: lowering.lookup(b, parts, row_axes, inner)


@rule("lookup", op(features.LAST_OPS, ...), checks_reshapes=True)
def lookup(finder: _Finder, node: Node) -> Result:
    if finder.tables.is_spent(node) or not (feature := features.describe(node.output)):
        return None
    size = size_from(node.output, feature.row_axes)
    require(size, "the width of the rows is not known", "unknown-shape")
    return finder.problem(feature, node) or finder.build(
        node, [finder.part(feature, size, node)], feature.row_axes
    )


@rule("lookup", op(_JOINS, ...))
def joined_lookups(finder: _Finder, node: Node) -> Result:
    values, row_axes = _joined(node) or ([], 0)
    parts = [part for value in values for part in finder.parts(value, row_axes, node)]
    return finder.build(node, parts, row_axes) if any(part.ids for part, _ in parts) else None


def fuse_lookups(run: Run) -> None:
    """Readers come first, so that each kernel takes in all that it can."""
    if not any(node.op in (*GATHERS, *SPARSE_SUMS) for node in run.graph.nodes.values()):
        return
    tables = variables.LiveTables(run.engine)
    run.engine.sweep([lookup, joined_lookups], backwards=True, finder=_Finder(run, tables))
    tables.finish()


def _is_small(run: Run, node: Node, x: Value) -> bool:
    is_ours = run.gates.allows(node) and not reason_to_stay_stock(node) and not node.is_weight
    return is_ours and x.dtype == tf.float32 and 0 < size_from(x, 1) <= _SMALL


@rule("small-op", op(_JOINS, ...))
def small_join(run: Run, node: Node) -> Result:
    if not (joined := _joined(node)) or not _is_small(run, node, node.output):
        return None
    values, row_axes = joined
    return _build(node, [_copied(_unreshaped(v, row_axes), row_axes) for v in values], row_axes)


@rule("small-op", op(("Sum", "Mean"), X, tensor("axes")))
def small_sum(run: Run, node: Node, x: Value, axes: Value) -> Result:
    axis = axis_of(axes, x.rank)
    if not axis or not _is_small(run, node, x) or not node.output.rank:
        return None
    width = size_from(x, axis + 1)
    each, combiner = size_from(x, axis) // width, node.op.lower()
    return _build(
        node, [Part(table=x, width=width, size=width, each=each, combiner=combiner)], axis
    )


@rule("small-op", op("StridedSlice", X, ...))
def small_slice(run: Run, node: Node, x: Value) -> Result:
    taken = columns_of(node.output)
    is_ours = taken and taken[2] and (x.rank or 0) > 1 and _is_small(run, node, x)
    is_known = size_from(node.output, 1)
    return _build(node, [_copied(node.output, 1)], 1) if is_ours and is_known else None


@rule("small-op", op(("Reshape", "StridedSlice"), X, ...))
def same_examples(run: Run, node: Node, x: Value) -> Result:
    """A reshape of each example needs no sizes worked out, and a new axis is such a reshape."""
    out = node.output
    if node.op == "Reshape":
        is_view = not node.inputs[1].is_constant and sizes.of(x)[:1] == sizes.of(out)[:1]
    elif is_view := all(value.is_constant for value in node.inputs[1:]):
        index = folding.slice_index(node, *(value.node.array for value in node.inputs[1:]))
        is_view = all(each in (None, ..., slice(None, None, 1)) for each in index)
    if not (
        is_view and out.rank and _is_small(run, node, x) and size_from(x, 1) == size_from(out, 1)
    ):
        return None
    return lambda b: b.reshape(x, [-1, *(size or 0 for size in (out.shape or ())[1:])])


def take_small_ops(run: Run) -> None:
    """Takes the small joins, sums and slices around lookups, which would split a program."""
    nodes = overhead_bound(run.graph)
    rules = [small_join, small_sum, small_slice, same_examples]
    run.engine.sweep(rules if nodes else [], backwards=True, only=nodes, run=run)
