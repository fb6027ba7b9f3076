"""The methods of TensorFlow Serving's PredictionService, on one servable."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from grpc import StatusCode
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    inference_pb2,
    predict_pb2,
    regression_pb2,
)

from . import tensors
from .batching import Feeds
from .errors import RequestError
from .servable import Servable, Signature

DEFAULT_SIGNATURE = "serving_default"
_PREDICT, _CLASSIFY, _REGRESS = (
    f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress")
)


def _listed(names: Iterable[str]) -> str:
    return "{" + ",".join(sorted(names)) + "}"


def _describe(spec: Any, servable: Servable, signature_name: str) -> None:
    spec.name, spec.version.value = servable.name, servable.version
    spec.signature_name = signature_name or DEFAULT_SIGNATURE


def run_signature(
    servable: Servable, signature: Signature, inputs: Feeds, output_filter: Sequence[str] = ()
) -> Feeds:
    """Takes and gives tensors by their names in the signature."""
    is_known = signature.method_name in (_PREDICT, _CLASSIFY, _REGRESS)
    if servable.flags.enable_signature_method_name_check and not is_known:
        raise RequestError(
            f"Expected prediction signature method_name to be one of "
            f"{_listed([_PREDICT, _CLASSIFY, _REGRESS])}. Was: {signature.method_name}",
            StatusCode.INTERNAL,
        )
    wanted, offered = signature.inputs, signature.outputs
    for alias in output_filter:
        if alias not in offered:
            raise RequestError(
                f"output tensor alias not found in signature: {alias} "
                f"Outputs expected to be in the set {_listed(offered)}."
            )
        if output_filter.count(alias) > 1:
            raise RequestError(f"duplicate output tensor alias: {alias}")
    feeds = {wanted[alias]: array for alias, array in inputs.items()}
    for alias in wanted.keys() - inputs.keys() if len(inputs) < len(wanted) else ():
        default = signature.defaults[alias]
        feeds[wanted[alias]] = tensors.to_array(alias, default, 1 << 31)
    fetches = {alias: offered[alias] for alias in output_filter or offered}
    if "" in feeds or "" in fetches.values():
        raise RequestError("The signature has a sparse or ragged tensor, which has no name")
    results = servable.run(feeds, [*fetches.values()], "Predict")
    return {alias: results[name] for alias, name in fetches.items()}


def _check_aliases(given: set[str], signature: Signature) -> None:
    wanted = signature.inputs
    extra, missing = given - wanted.keys(), wanted.keys() - given
    missing -= signature.defaults.keys()
    if extra and len(given) == len(wanted):
        raise RequestError(
            f"input tensor alias not found in signature: {min(extra)}. "
            f"Inputs expected to be in the set {_listed(wanted)}."
        )
    if extra or missing:
        raise RequestError(
            f"input size does not match signature: {len(given)}!={len(wanted)} "
            f"len({_listed(given)}) != len({_listed(wanted)}). "
            f"Sent extra: {_listed(extra)}. Missing but required: {_listed(missing)}."
        )


def predict(servable: Servable, request: Any) -> Any:
    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    if (signature := servable.signatures.get(name)) is None:
        text = f'Serving signature key "{name}" not found.'
        raise RequestError(text, StatusCode.FAILED_PRECONDITION)
    protos = request.inputs
    if (aliases := {*protos}) != signature.inputs.keys():
        _check_aliases(aliases, signature)
    inputs: Feeds = {}
    flags = servable.flags
    for alias in aliases:
        if (proto := protos[alias]).dtype != (dtype := signature.types[alias]):
            raise RequestError(
                f"Expects arg[{sorted(aliases).index(alias)}] to be {tensors.type_name(dtype)} but "
                f"{tensors.type_name(proto.dtype)} is provided, for input {alias}"
            )
        inputs[alias] = tensors.to_array(alias, proto, flags.max_request_bytes)
    response = predict_pb2.PredictResponse()
    _describe(response.model_spec, servable, name)
    outputs = run_signature(servable, signature, inputs, request.output_filter[:])
    for alias, array in outputs.items():
        tensors.fill(response.outputs[alias], array, flags.enable_serialization_as_tensor_content)
    return response


def _serialized_examples(given: Any) -> np.ndarray:
    listed = getattr(given, given.WhichOneof("kind") or "example_list")
    if not listed.examples:
        raise RequestError("Input is empty.")
    # Messages that are concatenated merge, and an example's feature replaces the context's.
    context = listed.context.SerializeToString() if hasattr(listed, "context") else b""
    return np.array([context + each.SerializeToString() for each in listed.examples], object)


def _tensors_of(servable: Servable, name: str, method: str) -> tuple[str, dict[str, str]]:
    """Checks a classify or regress signature, and returns its input and its outputs."""
    if (signature := servable.signatures.get(name or DEFAULT_SIGNATURE)) is None:
        raise RequestError(f"No signature was found with the name: {name or DEFAULT_SIGNATURE}")
    kind = "classification" if method == _CLASSIFY else "regression"
    if servable.flags.enable_signature_method_name_check and signature.method_name != method:
        raise RequestError(
            f"Expected {kind} signature method_name to be {method}. Was: {signature.method_name}"
        )
    if len(signature.inputs) != 1:
        raise RequestError("Expected one input Tensor.")
    if "inputs" not in signature.inputs:
        raise RequestError(f"No {kind} inputs found in SignatureDef: {_listed(signature.inputs)}")
    if (dtype := tensors.type_name(signature.types["inputs"])) != "string":
        raise RequestError(f"Expects arg[0] to be {dtype} but string is provided")
    keys = ("classes", "scores") if method == _CLASSIFY else ("outputs",)
    outputs = {key: signature.outputs[key] for key in keys if key in signature.outputs}
    if not outputs or len(signature.outputs) > len(keys):
        raise RequestError(
            f"Expected {kind} signature outputs to be among {_listed(keys)}. "
            f"Signature has: {_listed(signature.outputs)}"
        )
    return signature.inputs["inputs"], outputs


def _fill_classes(result: Any, outputs: Feeds, count: int) -> None:
    shape = next(iter(outputs.values())).shape
    for key, array in outputs.items():
        if array.ndim != 2 or len(array) != count or array.shape != shape:
            raise RequestError(
                f"Expected Tensor shape: [batch_size num_classes] but got {[*array.shape]} "
                f"for {key} and {count} examples"
            )
        if array.dtype != (np.float32 if key == "scores" else object):
            wanted = "DT_FLOAT" if key == "scores" else "DT_STRING"
            raise RequestError(f"Expected {key} Tensor of {wanted}. Got: {array.dtype}")
    labels = outputs.get("classes", np.full(shape, b"", object)).tolist()
    for row in zip(labels, outputs.get("scores", np.zeros(shape)).tolist(), strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(*row, strict=True):
            classes.add(label=label.decode(errors="backslashreplace"), score=score)


def _fill_regressions(result: Any, outputs: Feeds, count: int) -> None:
    values = outputs["outputs"]
    if values.shape not in ((count,), (count, 1)) or values.dtype != np.float32:
        raise RequestError(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1], of "
            f"DT_FLOAT, but got {[*values.shape]} of {values.dtype} for {count} examples"
        )
    for value in values.ravel().tolist():
        result.regressions.add(value=value)


def _infer(servable: Servable, given: Any, tasks: Sequence[tuple[str, str, Any]], api: str) -> None:
    """Runs all the tasks at once. Each is a signature's name, a method, and the result to fill."""
    ends = [_tensors_of(servable, name, method) for name, method, _ in tasks]
    examples = _serialized_examples(given)
    fetches = [name for _, outputs in ends for name in outputs.values()]
    results = servable.run({name: examples for name, _ in ends}, fetches, api)
    for (_, method, result), (_, outputs) in zip(tasks, ends, strict=True):
        fill = _fill_classes if method == _CLASSIFY else _fill_regressions
        fill(result, {key: results[name] for key, name in outputs.items()}, len(examples))


def _on_examples(method: str, kind: Any, api: str) -> Callable[[Servable, Any], Any]:
    def answer(servable: Servable, request: Any) -> Any:
        response, name = kind(), request.model_spec.signature_name
        _describe(response.model_spec, servable, name)
        _infer(servable, request.input, [(name, method, response.result)], api)
        return response

    return answer


classify = _on_examples(_CLASSIFY, classification_pb2.ClassificationResponse, "Classify")
regress = _on_examples(_REGRESS, regression_pb2.RegressionResponse, "Regress")


def multi_inference(servable: Servable, request: Any) -> Any:
    response, tasks = inference_pb2.MultiInferenceResponse(), list[tuple[str, str, Any]]()
    for task in request.tasks:
        name = task.model_spec.signature_name or DEFAULT_SIGNATURE
        if task.model_spec.name != request.tasks[0].model_spec.name:
            raise RequestError(
                "All ModelSpecs in a MultiInferenceRequest must access the same model name."
            )
        if any(name == earlier for earlier, _, _ in tasks):
            raise RequestError(f"Duplicate evaluation of signature: {name}")
        if name not in servable.signatures:
            raise RequestError(f"Requested signature not found in model graph: {name}")
        if task.method_name not in (_CLASSIFY, _REGRESS):
            text = f"Unsupported signature method_name: {task.method_name}"
            raise RequestError(text, StatusCode.UNIMPLEMENTED)
        result = response.results.add()
        _describe(result.model_spec, servable, name)
        field = "classification_result" if task.method_name == _CLASSIFY else "regression_result"
        tasks.append((name, task.method_name, getattr(result, field)))
    _infer(servable, request.input, tasks, "MultiInference")
    return response


def signature_map(servable: Servable) -> Any:
    definitions = {name: each.definition for name, each in servable.signatures.items()}
    return get_model_metadata_pb2.SignatureDefMap(signature_def=definitions)


def metadata(servable: Servable, request: Any) -> Any:
    if not request.metadata_field:
        raise RequestError("GetModelMetadataRequest must specify at least one metadata_field")
    if unknown := {*request.metadata_field} - {"signature_def"}:
        raise RequestError(f"Metadata field {min(unknown)} is not supported")
    response = get_model_metadata_pb2.GetModelMetadataResponse()
    response.model_spec.name, response.model_spec.version.value = servable.name, servable.version
    response.metadata["signature_def"].Pack(signature_map(servable))
    return response
