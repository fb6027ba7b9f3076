"""What Keras 3 needs in order to read a file from Keras 2, and to compute what that did."""

import json
import shutil
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_SEPARATE = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Arguments that Keras 3 rejects, and that had no effect.
_UNUSED = {
    **dict.fromkeys(("DepthwiseConv1D", "DepthwiseConv2D"), _SEPARATE),
    **dict.fromkeys(("SeparableConv1D", "SeparableConv2D"), _SEPARATE),
}
_MODELS = ("Model", "Functional", "Sequential")
_ONLY_IN_KERAS_2 = (
    "keras_2_",
    "TFOpLambda",
    "SlicingOpLambda",
    "TensorFlowOpLayer",
    "LocallyConnected",
)


def keras_2_hard_sigmoid(x: Any) -> Any:
    """Keras 3 gave the name to a function with another slope. It was every LSTM's default."""
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


OBJECTS = {keras_2_hard_sigmoid.__name__: keras_2_hard_sigmoid}
_HARD_SIGMOID = {"module": "builtins", "class_name": "function", "config": "keras_2_hard_sigmoid"}


def entries(config: Any) -> Iterator[dict[str, Any]]:
    """Every dictionary in a config."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from entries(part)


def is_built_in(name: str, config: Any) -> bool:
    """Whether a class that Keras 3 lacks came with Keras 2."""
    modules = (str(e.get("module")) for e in entries(config) if e.get("class_name") == name)
    return name.startswith(_ONLY_IN_KERAS_2) or any(
        m.startswith(("keras.", "tf_keras.")) for m in modules
    )


def upgraded(path: str, config: Any) -> str:
    """A copy of a .h5 file with `config`, which is changed, in the terms of Keras 3."""
    import h5py

    if not path.endswith(".h5"):
        if '"hard_sigmoid"' in json.dumps(config):
            raise ValueError("Keras 3 has another hard_sigmoid")
        return path
    layers = [entry for entry in entries(config) if isinstance(entry.get("config"), dict)]
    for layer in layers:
        _upgrade(str(layer.get("class_name")), layer["config"])
    text = json.dumps(config)
    # Weights are matched to layers by their order, so names are free to change.
    for name in {str(layer["config"].get("name")) for layer in layers}:
        text = text.replace(json.dumps(name), json.dumps(name.replace("/", "__")))
    copy = shutil.copyfile(path, f"{path}.upgraded.h5")
    with h5py.File(copy, "r+") as file:
        file.attrs["model_config"] = text
    return copy


def _upgrade(kind: str, arguments: dict[str, Any]) -> None:
    for key in _UNUSED.get(kind, ()):
        arguments.pop(key, None)
    if (kind in _UNUSED or kind.endswith("Transpose")) and arguments.get("groups") == 1:
        del arguments["groups"]
    for key in ("time_major", "ragged"):
        if arguments.get(key) is False:
            del arguments[key]
    for key in ("activation", "recurrent_activation"):
        if arguments.get(key) == "hard_sigmoid":
            arguments[key] = _HARD_SIGMOID
    if kind == "GRU":
        arguments.setdefault("reset_after", False)
    if kind in _MODELS:
        _renumber_calls(arguments.get("layers", []))


def _renumber_calls(layers: list[dict[str, Any]]) -> None:
    """Keras 2 may count the calls of a model that is used as a layer from 1."""
    uses = [use for layer in layers for call in layer.get("inbound_nodes", ()) for use in call]
    for name in [layer.get("name") for layer in layers if layer.get("class_name") in _MODELS]:
        own = [use for use in uses if isinstance(use, list) and use[:1] == [name]]
        for use in own if all(use[1] for use in own) else ():
            use[1] -= 1
