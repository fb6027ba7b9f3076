"""What the op families share to lower their specs to this package's op library.

Layout-dependent ops are built with their data inputs only; the layout pass adds the metadata.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..base.config import Config
from ..graph import effects, ops
from ..graph.effects import FORWARDS_HANDLE
from ..graph.families import RESHAPES
from ..graph.ir import Node, Value
from ..rewriting.builder import Builder
from ..rewriting.engine import Build
from ..rewriting.refusals import Decline, unsupported
from . import specs
from .table import KEEPS_RESULTS, KERNELS, LAYOUT_OPS, ONE_FOR_ONE

PLAIN_INPUT = Decline("plain-input", "no input comes from a layout-dependent op")


def follows_layout_op(values: Sequence[Value]) -> bool:
    """Whether one of the values is an image that a layout-dependent op gives."""
    return any(value.node.op in LAYOUT_OPS and value.rank in (4, None) for value in values)


def buffer_owner(value: Value) -> Node:
    return value.before(*FORWARDS_HANDLE, *RESHAPES).node


def has_stable_buffer(value: Value) -> bool:
    """Whether the tensor keeps its address exactly as long as it keeps its content.

    That holds for constants, resource variables and what is kept of those, but not for ref
    variables or fed arrays.
    """
    owner = buffer_owner(value)
    is_kept_weight = owner.op in KEEPS_RESULTS and owner.is_weight
    return (owner.op in ("Const", "ReadVariableOp") or is_kept_weight) and not owner.fed


def should_cache_packed_weights(weights: Value) -> bool:
    """False if this graph writes the variable, since the cache's reference would make each update
    copy it."""
    users = (node for handle in buffer_owner(weights).inputs for node, _ in handle.uses)
    return has_stable_buffer(weights) and not any(map(effects.is_write, users))


def after_checking(b: Builder, node: Node, check: str = "VariableShape") -> Node:
    """Makes the node wait for a stock op on each variable that a session may not have initialised.

    That op then raises stock TensorFlow's error, where the C API would raise InternalError.
    """
    for handle in [v for v in node.inputs if v.before(*FORWARDS_HANDLE).node.op == "VarHandleOp"]:
        attrs = ops.encode(check, dtype=tf.float32) if check == "ReadVariableOp" else {}
        b.wait_for(node, b.node(check, [handle], attrs))
    return node


def epilogue_inputs(b: Builder, epilogue: specs.Epilogue) -> tuple[list[Value], dict[str, Any]]:
    """The inputs and the attributes through which a kernel takes its epilogue."""
    affine, activation = epilogue.affine, epilogue.activation or specs.Activation("None")
    parts = zip(("Scale", "Bias", "Add"), [*affine.vectors(b), epilogue.addend], strict=True)
    args = [("Shift", shift) for shift in (affine.early_shifts(b) if affine.early_shifts else ())]
    args += [(name, value) for name, value in parts if value is not None]
    attrs = {"activation": activation.name, "alpha": activation.alpha, "num_args": len(args)}
    return [value for _, value in args], attrs | {"fused_ops": [name for name, _ in args]}


def with_epilogue(
    op: str, inputs: Sequence[Value], epilogue: specs.Epilogue, **attrs: Any
) -> Build:
    def build(b: Builder) -> Value:
        args, more = epilogue_inputs(b, epilogue)
        return b.op(op, [*inputs, *args], **more, **attrs)

    return build


@functools.singledispatch
def lower(spec: specs.Spec, config: Config) -> Build | Decline:
    """Returns a way to build the spec's kernel. Each op family registers its specs here."""
    raise NotImplementedError(type(spec))


@lower.register
def _rename(spec: specs.Rename, config: Config) -> Build | Decline:
    node, op = spec.node, KERNELS[spec.node.op].blocked or ""
    if op not in ONE_FOR_ONE:
        return unsupported("the op library has no kernel for this form of the op")
    if op in LAYOUT_OPS and not follows_layout_op(node.inputs):
        return PLAIN_INPUT
    attrs: dict[str, Any] = {"N": node.attr("N")} if node.attr("N") else {}
    return lambda b: b.op(op, node.inputs, **attrs)
