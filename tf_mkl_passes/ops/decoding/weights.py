"""Gives a dense layer the kernel for weights in blocks, and chooses their formats."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops
from ...graph.families import RESHAPES
from ...graph.ir import Node, Value
from ...kernels import narrow
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement, one_for_one
from ..dense.lowering import Product, is_float_dense, layers_of
from ..family import Run
from ..memos.lowering import MEMO
from .lowering import BLOCK_DENSE, BlockDense

_EXACT = ["bfloat16", "float32"]
_NARROW_TYPES = (tf.int8, tf.uint8, tf.bfloat16)


def _memo_of(weights: Value) -> Value | None:
    """The kept result that the weights are a view of."""
    source = weights.before(*RESHAPES)
    return source if source.node.op == MEMO and source.node.rule else None


def stored_type(layer: Product) -> tf.DType | None:
    """The narrow type from which the model works out these float32 weights."""
    source = _memo_of(layer.weights)
    types = [value.dtype for value in source.node.inputs] if source else []
    return next((dtype for dtype in _NARROW_TYPES if dtype in types), None)


def _formats(layers: Sequence[Product], precision: str | None) -> list[str]:
    """Weights that have been rounded to a few levels are kept as they are, if that can be done."""
    has_levels = any(stored_type(layer) in (tf.int8, tf.uint8) for layer in layers)
    return ["levels4"] * has_levels + ([precision] if precision else _EXACT)


def _matrix(layer: Product) -> list[int]:
    """The depth and the columns of the weights, and whether they are stored transposed."""
    flips = int(layer.attrs["transpose_b"])
    return [*(size or 0 for size in (layer.weights.shape or ())[:: 1 - 2 * flips]), flips]


def block_kernel(b: Builder, node: Node, precision: str | None, packs_now: bool) -> Node:
    """The same layers on blocks. Without a precision, the weights lose nothing."""
    layers = layers_of(node)
    formats = _formats(layers, precision)
    if packs_now and all(layer.weights.is_constant for layer in layers):
        arrays = (x.weights.node.array.T if _matrix(x)[2] else x.weights.node.array for x in layers)
        packed = [b.constant(narrow.pack_blocks(array, formats)) for array in arrays]
        layers = [dataclasses.replace(x, weights=w) for x, w in zip(layers, packed, strict=True)]
    return BlockDense(layers[0].x, layers, formats).build(b)


def is_kept_exact(run: Run, node: Node) -> bool:
    if not (is_float_dense(node) and node.rule and node.attr("N") == 1) or node.in_training:
        return False
    layers, config = layers_of(node), run.target.config
    is_known = all(x.attrs["stable_weights"] and all(x.weights.shape or [0]) for x in layers)
    is_allowed = not config.exact_non_finite and config.algorithm != "onednn"
    return is_known and is_allowed and (node.generates or any(map(stored_type, layers)))


def keep_exact(run: Run) -> None:
    """Many models were trained in bfloat16, so their float32 weights are read in half the time."""
    for node in [node for node in run.graph.nodes.values() if is_kept_exact(run, node)]:
        packs_now = not run.was_bfloat16.isdisjoint(node.sources)

        def build(b: Builder, old: Node = node, packs_now: bool = packs_now) -> Replacement:
            new = block_kernel(b, old, None, packs_now)
            new.attrs |= {name: old.attrs[name] for name in old.attrs.keys() & {narrow.CLOCK}}
            return one_for_one([old], new)

        run.engine.replace(node.rule, [node], build)


def _only_use(result: Value) -> tuple[Node, int] | None:
    """The kernel that takes the result as its weights, with the layer's number, if nothing else
    reads it."""
    while (reader := result.only_reader) and reader.op in RESHAPES and reader.inputs[0] is result:
        result = reader.output
    if not reader or reader.op != BLOCK_DENSE or not reader.rule:
        return None
    index = reader.inputs.index(result) - 1
    return (reader, index) if index in range(reader.attr("layers")) else None


def pack_kept_weights(run: Run) -> None:
    """Lets each kept result be packed as it is made, so that its floats are never kept.

    A kernel takes floats for all its layers or for none, so these are kernels of one layer.
    """
    for memo in [node for node in run.graph.nodes.values() if node.op == MEMO and node.rule]:
        uses = {value: _only_use(value) for value in memo.outputs}
        kernels = {v: use[0] for v, use in uses.items() if use and use[0].attr("layers") == 1}
        if len({(*node.attr("formats"),) for node in kernels.values()}) == 1:
            run.engine.attempt("memo", memo, functools.partial(_pack, run, memo, kernels))


def _give_packed(run: Run, node: Node, weights: Value) -> None:
    layer = dataclasses.replace(layers_of(node)[0], weights=weights)
    spec = BlockDense(layer.x, [layer], node.attr("formats"))
    made = run.engine.replace(node.rule, [node], lambda b: one_for_one([node], spec.build(b)))
    if made and node in run.layers:
        run.layers[made] = run.layers.pop(node)


def _pack(run: Run, memo: Node, kernels: dict[Value, Node]) -> None:
    layers = {value: layers_of(node)[0] for value, node in kernels.items()}
    formats = next(iter(kernels.values())).attr("formats")
    matrices = [n for v in memo.outputs for n in (_matrix(layers[v]) if v in layers else [0] * 3)]
    types = [tf.int8 if value in layers else value.dtype for value in memo.outputs]
    attrs = memo.attrs | ops.encode(MEMO, Tout=types, matrices=matrices, formats=formats)
    new = run.engine.builder(memo).node(MEMO, memo.inputs, attrs)
    new.succeed([memo], memo.rule, False)
    new.is_weight, new.sources = memo.is_weight, memo.sources
    run.engine.wait_for(new, *memo.controls)
    for old, value in zip(memo.outputs, new.outputs, strict=True):
        if old in kernels:
            value.shape = (None,)
            _give_packed(run, kernels[old], value)
        else:
            value.shape, value.sizes = old.shape, old.sizes
            run.engine.reroute(old.uses, value)
    run.engine.prune([memo, new])
