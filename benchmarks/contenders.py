"""The ways to run a workload. Each contender lives in a worker process of its own."""

import functools
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import suites

import tf_mkl_passes as mkl
from tf_mkl_passes.verify import timing

# Takes an example, and returns the call that is timed.
Prepare = Callable[[list[Any]], Callable[[], Any]]


def _as_tensors(example: list[Any]) -> Any:
    import tensorflow as tf

    return tf.nest.map_structure(tf.convert_to_tensor, example, expand_composites=True)


def _calling(function: Callable[..., Any]) -> Prepare:
    def prepare(example: list[Any]) -> Callable[[], Any]:
        tensors = _as_tensors(example)
        return lambda: np.asarray(memoryview(function(*tensors)))  # like the peers, with no copy

    return prepare


def _stock(
    name: str, _: Path, enable: bool = False, is_empty: bool = False, **options: Any
) -> Prepare:
    import tensorflow as tf

    if enable:
        mkl.enable()
    work = suites.build(name, **(options if name.startswith("train_") else {}))
    if work.signature is None:
        return lambda example: lambda: np.float32(work.call(*example))
    call = (lambda *inputs: inputs[0]) if is_empty else work.call
    return _calling(tf.function(call, input_signature=work.signature, **options))


def _pytorch(name: str, _: Path) -> Prepare:
    from pytorch_models import training_step

    return lambda example: training_step(name.removeprefix("train_"), *example)


def _decorated(
    name: str, _: Path, freeze: bool = True, target: str = "auto", **config: Any
) -> Prepare:
    from tf_mkl_passes.kernels import plans

    work, precision = suites.build(name), config.get("precision")
    if work.signature is None:
        raise ValueError("a Keras program has no function to decorate")
    if precision == "bfloat16" and not plans.this_machine().bfloat16:
        raise ValueError("this CPU has no bfloat16")
    samples = map(tuple, work.calibration) if precision == "int8" else None
    options = {"calibration": samples, "input_signature": work.signature}
    return _calling(mkl.function(work.call, target, freeze, mkl.Config(**config), **options))


def _session(_: str, folder: Path, model: str) -> Prepare:
    """Runs a signature as a server in C++ does, with no Python for each argument."""
    import tensorflow as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    with tf.Graph().as_default():
        session = tf.compat.v1.Session()
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(folder / model))
    signature = loaded.signature_def["serving_default"]
    feeds = [signature.inputs[f"x{i}"].name for i in range(len(signature.inputs))]
    fetches = [output.name for output in signature.outputs.values()]
    run = session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))

    def prepare(example: list[Any]) -> Callable[[], Any]:
        arrays = [x.numpy() for x in tf.nest.flatten(_as_tensors(example), expand_composites=True)]
        return lambda: run(*arrays)[0]

    return prepare


def _openvino(_: str, folder: Path, precision: str = "f32") -> Prepare:
    import openvino

    core, (samples, is_transformer) = openvino.Core(), _samples(folder)
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise ValueError("this CPU has no bfloat16")

    def compiled(file: str) -> Any:
        model = core.read_model(folder / file)
        if precision != "int8":
            return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": precision})
        import nncf

        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        return core.compile_model(
            nncf.quantize(model, nncf.Dataset(samples), model_type=kind), "CPU"
        )

    request_for = functools.cache(lambda file: compiled(file).create_infer_request())

    def prepare(example: list[Any]) -> Callable[[], Any]:
        try:
            (request := request_for("model.onnx")).infer(example)
        except RuntimeError:  # it refuses some of what tf2onnx writes, or fails to run it
            request = request_for("model.pb")
        return lambda: request.infer(example, True, True)[0]

    return prepare


def _samples(folder: Path) -> tuple[Any, bool]:
    return pickle.loads((folder / "samples").read_bytes())


def _onnx_runtime(_: str, folder: Path, file: str = "model.onnx") -> Prepare:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / file, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda example: lambda: session.run(None, dict(zip(names, example, strict=True)))[0]


def _onnx_runtime_int8(name: str, folder: Path) -> Prepare:
    """As its manual advises: run-time ranges for transformers, and calibrated ones otherwise."""
    import onnx
    from onnxruntime import quantization

    samples, is_transformer = _samples(folder)
    source, result = folder / "prepared.onnx", folder / "int8.onnx"
    quantization.quant_pre_process(folder / "model.onnx", source, skip_symbolic_shape=True)
    names = [each.name for each in onnx.load(source).graph.input]
    feeds = (dict(zip(names, sample, strict=True)) for sample in samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    if is_transformer:
        quantization.quantize_dynamic(source, result, ["MatMul", "Gemm"], per_channel=True)
    else:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, result, Reader(), **options)
    return _onnx_runtime(name, folder, result.name)


def _litert(_: str, folder: Path) -> Prepare:
    from ai_edge_litert.interpreter import Interpreter

    def prepare(example: list[Any]) -> Callable[[], Any]:
        path, threads = folder / f"{example[0].shape}.tflite", len(os.sched_getaffinity(0))
        interpreter = Interpreter(str(path), num_threads=threads)
        interpreter.allocate_tensors()
        inputs = [each["index"] for each in interpreter.get_input_details()]
        output = interpreter.get_output_details()[0]["index"]

        def call() -> Any:
            for index, array in zip(inputs, example, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return interpreter.get_tensor(output)

        return call

    return prepare


class Way(NamedTuple):
    load: Callable[..., Prepare]
    options: Mapping[str, Any] = {}
    export: str | None = None  # the method of `Exports` that writes what it loads
    is_ours: bool = False
    environment: Mapping[str, str] = {}
    is_comparable: bool = True  # it has stock's weights and random numbers


CONTENDERS = {
    "stock": Way(_stock),
    "XLA": Way(_stock, {"jit_compile": True}),
    "JAX": Way(
        _stock, {"jit_compile": True}, environment={"KERAS_BACKEND": "jax"}, is_comparable=False
    ),
    "PyTorch": Way(_pytorch, is_comparable=False),
    "empty call": Way(_stock, {"is_empty": True}, is_comparable=False),
    "enable": Way(_stock, {"enable": True}, is_ours=True),
    "frozen": Way(_decorated, is_ours=True),
    "live": Way(_decorated, {"freeze": False}, is_ours=True),
    "native": Way(_decorated, {"target": "native"}, is_ours=True),
    "onednn": Way(_decorated, {"algorithm": "onednn"}, is_ours=True),
    "channel_blocked": Way(_decorated, {"layout": "channel_blocked"}, is_ours=True),
    "int8": Way(_decorated, {"precision": "int8"}, is_ours=True),
    "bfloat16": Way(_decorated, {"precision": "bfloat16"}, is_ours=True),
    "stock session": Way(_session, {"model": "stock"}, "saved_models"),
    "empty session": Way(_session, {"model": "empty"}, "saved_models", is_comparable=False),
    "session": Way(_session, {"model": "rewritten"}, "saved_models"),
    "OpenVINO": Way(_openvino, {}, "onnx"),
    "OpenVINO int8": Way(_openvino, {"precision": "int8"}, "onnx"),
    "OpenVINO bfloat16": Way(_openvino, {"precision": "bf16"}, "onnx"),
    "ONNX Runtime": Way(_onnx_runtime, {}, "onnx"),
    "ONNX Runtime int8": Way(_onnx_runtime_int8, {}, "onnx"),
    "LiteRT": Way(_litert, {}, "tflite"),
}


class Contender:
    def __init__(self, contender: str, workload: str, folder: Path) -> None:
        way = CONTENDERS[contender]
        self._prepare = way.load(workload, folder, **way.options)

    def output(self, example: list[Any]) -> np.ndarray:
        """Later bursts repeat this example."""
        call = self._prepare(example)
        self.burst = functools.partial(timing.burst, call)
        return np.array(call())
