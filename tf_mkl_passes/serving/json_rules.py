"""The JSON of TensorFlow Serving's REST API: requests to arrays and Examples, and back."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import rapidjson

from .errors import RequestError
from .servable import Signature
from .tensors import numpy_type, type_name

_MOST_AXES = 32
_JSON_TYPES = {bool: "Bool", int: "Number", float: "Number", str: "String", dict: "Object"}
# The JSON values that each kind of NumPy type takes. bfloat16 has the kind "V".
_ACCEPTED: dict[str, set[type]] = {
    "f": {int, float},
    "V": {int, float},
    "i": {int},
    "u": {int},
    "b": {bool},
}
_FEATURE_LISTS = {bool: "int64_list", int: "int64_list", float: "float_list"}


def parse(body: bytes) -> dict[str, Any]:
    try:
        request = rapidjson.loads(body, number_mode=rapidjson.NM_NAN)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise RequestError("JSON Value Is not object")
    if not isinstance(request.get("signature_name", ""), str):
        raise RequestError("'signature_name' key must be a string value.")
    return request


def dump(response: Any) -> bytes:
    return rapidjson.dumps(response, number_mode=rapidjson.NM_NAN, ensure_ascii=False).encode()


def _is_named(value: Any) -> bool:
    """Whether the value maps names to tensors. An object with only "b64" is a string."""
    return type(value) is dict and not (len(value) == 1 and type(value.get("b64")) is str)


def _wrong_type(value: Any, expected: str) -> RequestError:
    if type(value) is list:
        return RequestError("Encountered list at unexpected size or level: a tensor is not ragged")
    shown = "{...}" if type(value) is dict else rapidjson.dumps(value)[:80]
    kind = _JSON_TYPES.get(type(value), "Null")
    return RequestError(f"JSON Value: {shown} Type: {kind} is not of expected type: {expected}")


def _bytes(value: Any) -> bytes:
    if type(value) is str:
        return value.encode()
    if type(value) is not dict or _is_named(value):
        raise _wrong_type(value, "string")
    try:
        text = "".join(value["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RequestError("Unable to base64 decode") from None


def _tensor(value: Any, dtype_enum: int) -> np.ndarray:
    dtype, shape, items = numpy_type(dtype_enum), [], [value]
    while items and type(items[0]) is list:
        shape.append(size := len(items[0]))
        if len(shape) > _MOST_AXES:
            raise RequestError(f"A tensor may have at most {_MOST_AXES} axes")
        if any(type(item) is not list or len(item) != size for item in items):
            raise _wrong_type([], "")
        items = [inner for item in items for inner in item]
    if dtype.kind == "O":
        items = [*map(_bytes, items)]
    elif wrong := {*map(type, items)} - _ACCEPTED.get(dtype.kind, set()):
        raise _wrong_type(next(x for x in items if type(x) in wrong), type_name(dtype_enum))
    try:
        with np.errstate(over="ignore"):
            return np.array(items, dtype).reshape(shape)
    except (OverflowError, TypeError):
        raise RequestError(f"A JSON value is out of range for {type_name(dtype_enum)}") from None


def inputs_of(request: Mapping[str, Any], signature: Signature) -> dict[str, np.ndarray]:
    """Reads a predict request, in the row format "instances" or the columnar one "inputs"."""
    wanted = signature.types
    if ("instances" in request) == ("inputs" in request):
        both = "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist"
        raise RequestError(both if "inputs" in request else "Missing 'inputs' or 'instances' key")
    key = "inputs" if "inputs" in request else "instances"
    given = request[key]
    if key == "instances":
        if type(given) is not list or not given:
            raise RequestError("No values in 'instances' array")
        if _is_named(given[0]):
            for index, row in enumerate(given):
                if not _is_named(row) or row.keys() != given[0].keys():
                    raise RequestError(
                        f"Failed to process element: {index} of 'instances' list. "
                        f"Its keys must be equal to: {','.join(sorted(given[0]))}"
                    )
            given = {name: [row[name] for row in given] for name in given[0]}
            if extra := given.keys() - wanted.keys():
                raise RequestError(f"JSON object: does not have named input: {min(extra)}")
    if not _is_named(given):
        if len(wanted) != 1:
            raise RequestError(
                f"{key} is a plain list, but expecting objects as the signature has "
                f"{len(wanted)} input tensors"
            )
        given = dict.fromkeys(wanted, given)
    if missing := wanted.keys() - given.keys() - signature.defaults.keys():
        raise RequestError(f"Missing named input: {min(missing)} in '{key}' object.")
    return {name: _tensor(given[name], wanted[name]) for name in wanted if name in given}


def plain(array: np.ndarray, name: str = "") -> Any:
    """Nested lists. A float32 gets the fewest digits that read back as the same number."""
    if array.dtype.kind == "c":
        raise RequestError(f"Failed to write JSON value for tensor type: {array.dtype}")
    if array.dtype.kind in "fV" and array.dtype != np.float64:
        array = array.astype(np.float32).astype("S16").astype(np.float64)
    if array.dtype != object:
        return array.tolist()

    def text(value: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(value).decode()}
        return value.decode()

    try:
        return np.array([*map(text, array.flat)], object).reshape(array.shape).tolist()
    except UnicodeDecodeError:
        raise RequestError(f"Output {name} is not UTF-8; end its name in _bytes") from None


def predictions(outputs: Mapping[str, np.ndarray], by_row: bool) -> dict[str, Any]:
    """A lone tensor has no name in the response."""
    columns = {name: plain(array, name) for name, array in outputs.items()}
    first: Any = next(iter(columns.values()), [])
    if not by_row:
        return {"outputs": first if len(columns) == 1 else columns}
    for name, array in outputs.items():
        if not array.ndim:
            raise RequestError(f"Tensor name: {name} has no shape information ")
        if len(array) != len(first):
            raise RequestError(
                f"Tensor name: {name} has inconsistent batch size: {len(array)} "
                f"expecting: {len(first)}"
            )
    if len(columns) == 1:
        return {"predictions": first}
    rows = zip(*columns.values(), strict=True)
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}


def _fill_example(example: Any, features: Any) -> None:
    if type(features) is not dict:
        raise RequestError("Example must be JSON object")
    for name, content in features.items():
        values = content if type(content) is list else [content]
        kinds = {_FEATURE_LISTS.get(type(value), "bytes_list") for value in values}
        if len(kinds) > 1:
            raise RequestError(f"Unexpected element type in feature: {name}")
        feature = example.features.feature[name]
        for kind in kinds:
            convert: Any = {"bytes_list": _bytes, "int64_list": int, "float_list": float}[kind]
            try:
                getattr(feature, kind).value.extend([*map(convert, values)])
            except ValueError:
                raise RequestError(f"Feature: {name} has an element beyond int64") from None


def fill_examples(examples_input: Any, request: Mapping[str, Any]) -> None:
    """Reads a classify or regress request into an `Input` message."""
    examples, listed = request.get("examples"), examples_input.example_list
    if type(examples) is not list or not examples:
        raise RequestError("Expecting 'examples' value to be a list that is not empty")
    if "context" in request:
        listed = examples_input.example_list_with_context
        _fill_example(listed.context, request["context"])
    for features in examples:
        _fill_example(listed.examples.add(), features)
