"""The server's flags, and TensorFlow Serving's config files."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from ..base.errors import Error
from ..models.model_files import Model
from ..models.paths import file_errors

# tensorflow-serving-api lacks these messages. Only text is read, so field numbers do not matter.
_MESSAGES = {
    "Int64Value": "value:int64",
    "BoolValue": "value:bool",
    "StringValue": "value:string",
    "BatchingParameters": "max_batch_size:Int64Value batch_timeout_micros:Int64Value "
    "max_enqueued_batches:Int64Value num_batch_threads:Int64Value thread_pool_name:StringValue "
    "allowed_batch_sizes:*int64 pad_variable_length_inputs:bool "
    "enable_large_batch_splitting:BoolValue max_execution_batch_size:Int64Value",
    "PrometheusConfig": "enable:bool path:string",
    "MonitoringConfig": "prometheus_config:PrometheusConfig",
    "SSLConfig": "server_key:string server_cert:string custom_ca:string client_verify:bool",
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="configs.proto", package="tensorflow.serving")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate((f.split(":") for f in fields.split()), 1):
            label = "LABEL_REPEATED" if kind[0] == "*" else "LABEL_OPTIONAL"
            scalar = {"type": f"TYPE_{kind.lstrip('*').upper()}"}
            typed = {"type_name": kind} if kind in _MESSAGES else scalar
            message.field.add(name=field, number=number, label=label, **typed)
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name.rpartition(".")[2]: each for name, each in classes.items()}


MESSAGES = _message_classes()


def read_text_proto(path: str, kind: Any) -> Any:
    """Reads a message from a text file. An empty path gives an empty message."""
    if not path:
        return kind()
    with file_errors("read", path), tf.io.gfile.GFile(path, "rb") as file:
        content = file.read()
    try:
        return text_format.Parse(content.decode("utf-8-sig"), kind())
    except (UnicodeDecodeError, text_format.ParseError) as error:
        # The parser quotes the line, which in a TLS config may be a private key.
        is_secret = kind is MESSAGES["SSLConfig"] and isinstance(error, text_format.ParseError)
        cause = f"line {error.GetLine()}" if is_secret else error  # type: ignore[union-attr]
        raise Error(
            f"Invalid protobuf file: '{path}'. "
            f"Error parsing text-format {kind.DESCRIPTOR.full_name}: {cause}"
        ) from None


@dataclasses.dataclass(frozen=True)
class Batching:
    """The fields of a batching config that make a difference here, with their defaults."""

    max_batch_size: int = 1000
    batch_timeout_micros: int = 0
    max_enqueued_batches: int = 10
    num_batch_threads: int = os.cpu_count() or 1
    thread_pool_name: str = "batch_threads"
    allowed_batch_sizes: tuple[int, ...] = ()
    pad_variable_length_inputs: bool = False
    enable_large_batch_splitting: bool = False
    max_execution_batch_size: int | None = None

    @property
    def largest_batch(self) -> int:
        split_size = self.enable_large_batch_splitting and self.max_execution_batch_size
        return split_size or self.max_batch_size

    @classmethod
    def read(cls, path: str) -> "Batching":
        fields = read_text_proto(path, MESSAGES["BatchingParameters"]).ListFields()
        given = {field.name: getattr(value, "value", value) for field, value in fields}
        sizes = given["allowed_batch_sizes"] = tuple(given.get("allowed_batch_sizes", ()))
        for name, value in given.items():
            if type(value) is int and value < (name != "batch_timeout_micros"):
                raise Error(f"{path}: {name} cannot be {value}")
        batching = cls(**given)
        if sizes and ([*sizes] != sorted({*sizes}) or sizes[-1] != batching.largest_batch):
            raise Error(
                f"{path}: allowed_batch_sizes must increase, and end in the size of the largest "
                f"batch, {batching.largest_batch}"
            )
        return batching


@dataclasses.dataclass(frozen=True)
class Settings:
    """`flags` has the command's options as attributes. With no `rewrite`, models stay stock."""

    flags: Any
    rewrite: Callable[[Model], Model | None] | None
    max_error: float | None

    def session_config(self) -> Any:
        flags = self.flags
        config = read_text_proto(flags.tensorflow_session_config_file, tf.compat.v1.ConfigProto)
        for kind in ("intra", "inter"):
            own = getattr(flags, f"tensorflow_{kind}_op_parallelism")
            if threads := own or flags.tensorflow_session_parallelism:
                setattr(config, f"{kind}_op_parallelism_threads", threads)
        return config

    def batching(self, version_path: str = "") -> Batching | None:
        if not self.flags.enable_batching:
            return None
        paths = [self.flags.batching_parameters_file]
        if version_path and self.flags.enable_per_model_batching_parameters:
            own = (f"{version_path}/{f}batching_params.pbtxt" for f in ("assets.extra/", ""))
            paths[:0] = filter(tf.io.gfile.exists, own)
        return Batching.read(paths[0])

    def model_config(self) -> Any:
        if self.flags.model_config_file:
            return read_text_proto(self.flags.model_config_file, ModelServerConfig)
        config = ModelServerConfig()
        config.model_config_list.config.add(
            name=self.flags.model_name, base_path=self.flags.model_base_path
        )
        return config
