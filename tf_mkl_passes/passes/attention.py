"""Scaled dot-product attention: two products around a softmax, with their transposes and masks."""

from __future__ import annotations

from collections.abc import Iterator

from ..graph.engine import Decline, Match, rule
from ..graph.ir import Node, Value
from ..targets.specs import Attention
from ..targets.target import Target

Labelled = tuple[Value, str]  # a tensor, and a letter for each axis


def _number(value: Value) -> float | None:
    fits = value.is_constant and value.shape is not None and len(value.shape) <= 4
    return float(value.node.array.item()) if fits and value.node.array.size == 1 else None


def _scaled(node: Node) -> tuple[Value, float] | None:
    """x and c, if the node is x * c."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op in ("Mul", "RealDiv") else ():
        if (number := _number(other)) and x.rank == 4 and (node.op == "Mul" or x is node.inputs[0]):
            return x, number if node.op == "Mul" else 1 / number
    return None


def _product(node: Node) -> tuple[list[Labelled], str] | None:
    """The operands and the result's labels, if the node multiplies two tensors of rank 4."""
    if node.op == "Einsum":
        operands, _, result = node.attr("equation").partition("->")
        labels = operands.split(",")
    elif node.op in ("BatchMatMul", "BatchMatMulV2"):
        labels = [
            "abji" if node.attr("adj_x") else "abij",
            "abkj" if node.attr("adj_y") else "abjk",
        ]
        result = "abik"
    else:
        return None
    if len(labels) != 2 or any(len(x) != 4 or len(set(x)) != 4 for x in [*labels, result]):
        return None
    fits = all(value.rank == 4 for value in node.inputs)
    return (list(zip(node.inputs, labels, strict=True)), result) if fits else None


def _permutation(node: Node | None) -> list[int] | None:
    order = node.inputs[1].constant if node and node.op == "Transpose" else None
    return order.tolist() if order is not None and sorted(order.tolist()) == [0, 1, 2, 3] else None


def _source(operand: Labelled, *, unscale: bool) -> tuple[Value, str, float]:
    """Reads past transposes and, if asked, constant factors."""
    (value, labels), scale = operand, 1.0
    while node := value.producer("Transpose", "Mul", "RealDiv"):
        if order := _permutation(node):
            value, labels = node.inputs[0], "".join(labels[order.index(i)] for i in range(4))
        elif unscale and (scaled := _scaled(node)):
            value, scale = scaled[0], scale * scaled[1]
        else:
            break
    return value, labels, scale


def _axes(labels: str, wanted: str) -> list[int] | None:
    """Where batch, head and row are. The kernel needs the fourth axis to be the last."""
    fits = sorted(labels) == sorted(wanted) and labels[3] == wanted[3]
    return [labels.index(label) for label in wanted[:3]] if fits else None


def _fits_scores(mask: Value) -> bool:
    return mask.rank is not None and mask.rank <= 4


def _kept_by(node: Node, weights: Value) -> Value | None:
    """The mask, if the node multiplies `weights` by one or zeroes it where one is false."""
    if node.op == "Mul":
        return next(value for value in node.inputs if value is not weights)
    zeroes = node.op == "SelectV2" and node.inputs[1] is weights and _number(node.inputs[2]) == 0
    return node.inputs[0] if zeroes else None


@rule("attention", ["Softmax"])
def attention(softmax: Node, target: Target) -> Iterator[Match]:
    nodes, masks, scale, fill = [softmax], {}, 1.0, 0.0
    node = softmax.inputs[0].node
    if node.op == "SelectV2" and (number := _number(node.inputs[2])) is not None:
        masks["Select"], fill = node.inputs[0], number
        nodes.insert(0, node)
        node = node.inputs[1].node
    if node.op in ("Add", "AddV2"):
        leads = [
            _product(v.node) or (_scaled(v.node) and not v.node.is_weight) for v in node.inputs
        ]
        side = 0 if leads[0] else 1
        masks = {"Add": node.inputs[1 - side], **masks}
        nodes.insert(0, node)
        node = node.inputs[side].node
    while scaled := _scaled(node):
        nodes.insert(0, node)
        node, scale = scaled[0].node, scale * scaled[1]
    reorder = _permutation(node)
    if reorder:
        nodes.insert(0, node)
        node = node.inputs[0].node
    first = _product(node)
    nodes.insert(0, node)

    weights, node_after = softmax.output, softmax.output.only_reader
    if node_after and (kept := _kept_by(node_after, weights)):
        masks["Mul"] = kept
        nodes.append(node_after)
        weights, node_after = node_after.output, node_after.output.only_reader
    second = _product(node_after) if node_after else None
    if not first or not second or not node_after or not all(map(_fits_scores, masks.values())):
        return
    nodes.append(node_after)

    # The scores' own axes name the roles: batch, head, query row and key row.
    operands, scores = first
    scores = "".join(scores[i] for i in reorder or range(4))
    query, key = operands if scores[2] in operands[0][1] else operands[::-1]
    (q, q_labels, q_scale), (k, k_labels, k_scale) = (
        _source(x, unscale=True) for x in (query, key)
    )
    operands, result = second
    (_, roles), value = operands if operands[0][0] is weights else operands[::-1]
    v, v_labels, _ = _source(value, unscale=False)
    depth, width = q_labels[3], v_labels[3]
    inputs_axes = [
        _axes(q_labels, scores[:3] + depth),
        _axes(k_labels, scores[:2] + scores[3] + depth),
        _axes(v_labels, roles[:2] + roles[3] + width),
    ]
    endings = [(nodes, result)]
    transpose = node_after.output.only_reader
    if transpose and (order := _permutation(transpose)):
        endings.insert(0, ([*nodes, transpose], "".join(result[i] for i in order)))
    for matched, labels in endings:
        axes = [each for each in [*inputs_axes, _axes(labels, roles[:3] + width)] if each]
        if len(axes) != 4 or depth in scores or width in roles:
            yield Match(matched, Decline("unsupported", "a head's features are not the last axis"))
            continue
        spec = Attention(
            node=softmax,
            x=q,
            key=k,
            value=v,
            masks=masks,
            scale=scale * q_scale * k_scale,
            fill=fill,
            axes=axes,
        )
        yield Match(matched, target.lower(spec))
