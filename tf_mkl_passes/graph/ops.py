"""What TensorFlow's op registry says about an op, and attribute values in and out."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ..base.errors import Error
from ..tf_private import modules

AttrValue = tf.compat.v1.AttrValue
PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault", "_Arg")
# Stateful ops that change nothing. The targets add theirs.
ONLY_READ = {"ReadVariableOp", "_ReadVariablesOp", "ResourceGather"}
_LIST_FIELDS = {"int": "i", "float": "f", "bool": "b", "string": "s", "type": "type"}
_definitions: dict[str, Any] = {}


def definition(op: str) -> Any:
    """The `OpDef`, or None. A miss is not remembered, since a library may load later."""
    if op not in _definitions and (found := modules.op_def(op)) is not None:
        _definitions[op] = found
    return _definitions.get(op)


def defaults(op: str) -> Mapping[str, Any]:
    return _defaults(op) if definition(op) else {}


@functools.cache
def _defaults(op: str) -> Mapping[str, Any]:
    return {a.name: a.default_value for a in definition(op).attr if a.HasField("default_value")}


def has_effects(op: str) -> bool:
    """Whether a node must stay although nothing reads it."""
    known = definition(op)
    if known is None or not known.output_arg:
        return True
    writes = any(argument.is_ref for argument in known.input_arg)
    return writes or (known.is_stateful and op not in ONLY_READ)


def _expand(op: str, arguments: Any, attrs: Mapping[str, Any], node: str) -> Iterator[Any]:
    def attr(name: str) -> Any:
        value = attrs[name] if name in attrs else defaults(op).get(name)
        if value is None and not name.startswith("T"):
            raise Error(f"node {node!r} ({op}) lacks its attribute {name!r}")
        return AttrValue() if value is None else value

    for argument in arguments:
        if argument.type_list_attr:
            types = list(attr(argument.type_list_attr).list.type)
        else:
            one = argument.type or attr(argument.type_attr).type
            types = [one] * (attr(argument.number_attr).i if argument.number_attr else 1)
        for i, enum in enumerate(types):
            yield _dtype(enum + 100 * argument.is_ref) if enum else None, f"{argument.name}:{i}"


@functools.cache
def _dtype(enum: int) -> tf.DType:
    return tf.as_dtype(enum)


def outputs(op: str, attrs: Mapping[str, Any], node: str) -> list[tuple[tf.DType | None, str]]:
    """The type and port name of each output."""
    known = definition(op)
    return list(_expand(op, known.output_arg, attrs, node)) if known else []


def input_types(op: str, attrs: Mapping[str, Any], node: str) -> list[tf.DType | None]:
    return [dtype for dtype, _ in _expand(op, definition(op).input_arg, attrs, node)]


def decode(value: Any) -> Any:
    def plain(field: str, item: Any) -> Any:
        if field == "s":
            return item.decode(errors="replace")
        return _dtype(item) if field == "type" and item else item

    field = value.WhichOneof("value")
    if field != "list":
        return plain(field, getattr(value, field)) if field else None
    return [plain(f.name, item) for f, items in value.list.ListFields() for item in items]


def encode(op: str, **values: Any) -> dict[str, Any]:
    """Attribute messages for Python values, typed as the op declares them."""
    declared = {a.name: a.type for a in definition(op).attr} | {"_kernel": "string"}

    def raw(item: Any) -> Any:
        if isinstance(item, tf.DType):
            return item.as_datatype_enum
        return item.encode() if isinstance(item, str) else item

    def message(kind: str, value: Any) -> Any:
        if not kind.startswith("list"):
            return AttrValue(**{_LIST_FIELDS[kind]: raw(value)})
        items = {
            _LIST_FIELDS[kind[5:-1]]: [int(x) if kind == "list(int)" else raw(x) for x in value]
        }
        return AttrValue(list=AttrValue.ListValue(**items))

    return {name: message(declared[name], value) for name, value in values.items()}


def called_functions(attrs: Mapping[str, Any]) -> Iterator[Any]:
    """The `NameAttrList` of each function that these attributes name."""
    for name in sorted(attrs):
        kind = attrs[name].WhichOneof("value")
        if kind == "func":
            yield attrs[name].func
        elif kind == "list":
            yield from attrs[name].list.func
