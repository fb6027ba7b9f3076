"""Converts between `TensorProto` and NumPy, as TensorFlow Serving's clients expect."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from .errors import RequestError

# The field of a TensorProto that holds the values of each type.
_FIELDS = {
    tf.float32: "float_val",
    tf.float64: "double_val",
    **dict.fromkeys((tf.int8, tf.int16, tf.int32, tf.uint8, tf.uint16), "int_val"),
    **{t: f"{t.name}_val" for t in (tf.int64, tf.uint32, tf.uint64, tf.bool, tf.string)},
    **dict.fromkeys((tf.float16, tf.bfloat16), "half_val"),
    tf.complex64: "scomplex_val",
    tf.complex128: "dcomplex_val",
}
_BY_ENUM = {t.as_datatype_enum: (np.dtype(t.as_numpy_dtype), f) for t, f in _FIELDS.items()}
_BY_NUMPY = {dtype: (enum, field) for enum, (dtype, field) in _BY_ENUM.items()}
_FLOAT_VAL_TAG = b"\x2a"  # field 5, with a length


def type_name(enum: int) -> str:
    name = tf.compat.v1.AttrValue.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number
    return name[enum].name.removeprefix("DT_").lower() if enum in name else f"type {enum}"


def numpy_type(enum: int) -> np.dtype:
    if enum not in _BY_ENUM:
        raise RequestError(f"A request cannot hold a tensor of {type_name(enum)}")
    return _BY_ENUM[enum][0]


def to_array(alias: str, proto: Any, most_bytes: int) -> np.ndarray:
    """A proto may give one value for a huge shape, so its size is limited before it is read."""
    dtype, declared = numpy_type(proto.dtype), proto.tensor_shape
    shape = [dim.size for dim in declared.dim[:]]
    strings = proto.string_val if dtype.kind == "O" else ()
    item_bytes = dtype.itemsize + (len(strings[-1]) if strings else 0)
    if (math.prod(shape) - len(strings)) * item_bytes > most_bytes:
        raise RequestError(f"Input {alias} has shape {shape}, which is over {most_bytes} bytes")
    try:
        if declared.unknown_rank or min(shape, default=0) < 0:
            raise ValueError("its shape is not known")
        if not (content := proto.tensor_content):
            return np.asarray(tf.make_ndarray(proto), dtype)
        array = np.frombuffer(content, dtype).reshape(shape)
        return array.view(np.uint8) != 0 if dtype.kind == "b" else array
    except (ValueError, OverflowError, TypeError) as error:
        raise RequestError(f"tensor parsing error: {alias}: {error}") from None


def fill(proto: Any, array: np.ndarray, as_content: bool) -> None:
    """Writes the values into the typed field, or with `as_content` as raw bytes."""
    if array.dtype not in _BY_NUMPY:
        raise RequestError(f"A response cannot hold a tensor of {array.dtype}")
    proto.dtype, field = _BY_NUMPY[array.dtype]
    proto.tensor_shape.SetInParent()
    for size in array.shape:
        proto.tensor_shape.dim.add(size=size)
    if as_content and field != "string_val":
        proto.tensor_content = array.tobytes()
    elif field == "float_val" and array.size:
        # Packed floats have the wire format of bytes, which spares a Python object for each.
        packed = BytesValue(value=array.tobytes()).SerializeToString()
        proto.MergeFromString(_FLOAT_VAL_TAG + packed[1:])
    elif field == "half_val":
        proto.half_val.extend(array.ravel().view(np.uint16).tolist())
    else:
        flat = array.ravel()
        values = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        getattr(proto, field).extend(values.tolist())
