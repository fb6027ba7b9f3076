"""Joins the layers of a decoder that share an input, with the norm before and what follows them."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ...graph import sizes
from ...graph.ir import Node, Value
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ..dense.lowering import layers_of
from ..elementwise.lowering import FORMULA
from ..family import Run
from ..norms.lowering import LAYER_NORM
from .lowering import BLOCK_DENSE, ROTARY, BlockDense, Norm, Rotation


def _is_free(run: Run, node: Node) -> bool:
    return bool(node.rule) and not (node.control_readers or run.graph.is_pinned(node))


def _norm_before(run: Run, nodes: Sequence[Node]) -> Node | None:
    norm = nodes[0].inputs[0].node
    is_plain = norm.op == LAYER_NORM and _is_free(run, norm) and norm.attr("activation") == "None"
    return norm if is_plain and {*norm.output.uses} == {(node, 0) for node in nodes} else None


def _gate_after(results: Sequence[Value]) -> Node | None:
    gate = results[0].only_reader
    if len(results) != 2 or not gate or gate is not results[1].only_reader or gate.op != FORMULA:
        return None
    is_product = gate.attr("ops") == ["Mul"] and gate.attr("reduction") == "None"
    return gate if is_product and len(gate.inputs) == 2 and sizes.same(*results) else None


def _rotation_after(run: Run, result: Value) -> list[Node]:
    """The reshape into heads, and the rotation of those."""
    split = result.only_reader
    if not split or split.op != "Reshape" or split.checks_sizes or run.graph.is_pinned(split):
        return []
    rotary = split.output.only_reader
    is_rotated = rotary and rotary.op == ROTARY and rotary.inputs[0] is split.output
    keeps_rows = sizes.of(split.output)[:-2] == sizes.of(result)[:-1]
    return [split, rotary] if rotary and is_rotated and keeps_rows else []


def _rotation(rotary: Node) -> Rotation:
    return Rotation(rotary.inputs[1], rotary.inputs[2], rotary.attr("interleaves"))


def _join(run: Run, nodes: Sequence[Node]) -> None:
    results = [value for node in nodes for value in node.outputs]
    layers = [layer for node in nodes for layer in layers_of(node)]
    spec = BlockDense(layers[0].x, layers, nodes[0].attr("formats"))
    if norm := _norm_before(run, nodes):
        vectors = dict(zip(norm.attr("fused_ops"), norm.inputs[1:], strict=True))
        kind = "layer" if norm.attr("centred") else "rms"
        own = Norm(kind, norm.attr("epsilon"), vectors.get("Scale"), vectors.get("Bias"))
        spec = dataclasses.replace(spec, x=norm.inputs[0], norm=own)
    rotated = {value: steps for value in results if (steps := _rotation_after(run, value))}
    if rotated:
        rotation = _rotation(next(iter(rotated.values()))[1])
        rotated = {v: steps for v, steps in rotated.items() if _rotation(steps[1]) == rotation}
        head_sizes = [rotated[v][1].output.channels or 0 if v in rotated else 0 for v in results]
        spec = dataclasses.replace(spec, rotation=rotation, rotated_sizes=head_sizes)
    gate = _gate_after(results)
    after = [*(node for steps in rotated.values() for node in steps), *filter(None, [gate])]
    replaced = [*filter(None, [norm]), *nodes, *after]

    def build(b: Builder) -> Replacement:
        new = dataclasses.replace(spec, is_gated=bool(gate)).build(b)
        if gate:
            return Replacement(new, {gate.output: new.output})
        values = {}
        for old, value in zip(results, new.outputs, strict=True):
            value.shape, value.sizes = old.shape, old.sizes
            if old in rotated:
                split, rotary = rotated[old]
                values[rotary.output] = b.like(split, [value, split.inputs[1]], split.output.shape)
            else:
                values[old] = value
        return Replacement(new, values)

    if len(replaced) > 1:
        run.engine.replace("decoder-layer", replaced, build)


def join(run: Run) -> None:
    """A layer with an addend stays apart, since that may come from its sibling."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in () if run.target.calibration.is_trial else run.graph.ordered():
        if node.op == BLOCK_DENSE and _is_free(run, node):
            apart = node if "Add" in node.attr("fused_ops") else None
            groups[node.inputs[0], node.attr("Tweights"), *node.attr("formats"), apart].append(node)
    for nodes in groups.values():
        _join(run, nodes)
