"""The gRPC server: PredictionService, ModelService and the standard health service."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.inference_pb2 import MultiInferenceRequest
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest, ReloadConfigResponse
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.regression_pb2 import RegressionRequest

from ..base.errors import Error
from . import api, metrics
from .errors import RequestError, code_of, message_of
from .manager import Manager
from .settings import MESSAGES, read_text_proto

_PREDICTIONS = {
    "Predict": (PredictRequest, api.predict),
    "Classify": (ClassificationRequest, api.classify),
    "Regress": (RegressionRequest, api.regress),
    "MultiInference": (MultiInferenceRequest, api.multi_inference),
    "GetModelMetadata": (GetModelMetadataRequest, api.metadata),
}


def _handler(kind: Any, answer: Callable[[Any], Any]) -> Any:
    """It parses the request itself, since gRPC would call a malformed one an internal error."""

    def handle(content: bytes, context: Any) -> bytes:
        try:
            return answer(kind.FromString(content)).SerializeToString()
        except DecodeError:
            context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
            context.set_details(f"The request is not a valid {kind.__name__}")
        except Exception as error:
            context.set_code(code_of(error))
            context.set_details(message_of(error))
        return b""

    return grpc.unary_unary_rpc_method_handler(handle)


def _prediction(manager: Manager, name: str) -> Any:
    kind, method = _PREDICTIONS[name]

    def answer(request: Any) -> Any:
        if kind is MultiInferenceRequest and not request.tasks:
            raise RequestError("Tasks is empty")
        spec = (request.tasks[0] if kind is MultiInferenceRequest else request).model_spec
        with metrics.counted(spec.name if spec.name in manager.configs else "", name, "GRPC"):
            return method(manager.servable(spec), request)

    return _handler(kind, answer)


def _model_service(manager: Manager, flags: Any) -> dict[str, Any]:
    def reload(request: Any) -> Any:
        if not flags.allow_config_reload:
            text = "Start the server with --allow_config_reload to let clients replace its config"
            raise RequestError(text, grpc.StatusCode.PERMISSION_DENIED)
        manager.reload(request.config)
        if names := manager.unavailable():
            text = f"Some models have no version that can be loaded: {', '.join(names)}"
            raise RequestError(text, grpc.StatusCode.UNKNOWN)
        return ReloadConfigResponse(status={})

    return {
        "GetModelStatus": _handler(GetModelStatusRequest, lambda r: manager.status(r.model_spec)),
        "HandleReloadConfigRequest": _handler(ReloadConfigRequest, reload),
    }


def _channel_options(flags: Any) -> list[tuple[str, Any]]:
    options: dict[str, Any] = {
        "grpc.max_receive_message_length": flags.max_request_bytes,
        "grpc.so_reuseport": 0,  # or a second server would share the port without a word
    }
    for argument in filter(None, flags.grpc_channel_arguments.split(",")):
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not equals:
            raise Error(f"--grpc_channel_arguments has {argument!r}, which is not KEY=VALUE")
        options[key] = int(value) if value.removeprefix("-").isdecimal() else value
    return [*options.items()]


def _credentials(path: str) -> Any:
    config = read_text_proto(path, MESSAGES["SSLConfig"])
    if not (config.server_key and config.server_cert) or (
        config.client_verify and not config.custom_ca
    ):
        raise Error(f"{path} needs server_key and server_cert, and with client_verify custom_ca")
    pair = config.server_key.encode(), config.server_cert.encode()
    authority = config.custom_ca.encode() or None
    return grpc.ssl_server_credentials([pair], authority, config.client_verify)


class GrpcServer:
    """Making one checks the settings. It takes its ports only when it starts."""

    def __init__(self, manager: Manager, flags: Any, threads: int) -> None:
        self._flags, self._health = flags, health.HealthServicer()
        self._credentials = flags.ssl_config_file and _credentials(flags.ssl_config_file)
        services = {
            "PredictionService": {name: _prediction(manager, name) for name in _PREDICTIONS},
            "ModelService": _model_service(manager, flags),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(flags.grpc_max_threads or threads),
            options=_channel_options(flags),
            maximum_concurrent_rpcs=flags.max_pending_requests,
        )
        for name, methods in services.items():
            full_name = f"tensorflow.serving.{name}"
            handler = grpc.method_handlers_generic_handler(full_name, methods)
            self._server.add_generic_rpc_handlers([handler])
            for each in (name, full_name):
                self._health.set(each, "SERVING")
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    def start(self) -> list[str]:
        """Returns the addresses that it listens on."""
        flags = self._flags
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        addresses = [f"{host}:{flags.port}"] * bool(flags.port)
        addresses += [f"unix:{flags.grpc_socket_path}"] * bool(flags.grpc_socket_path)
        for address in addresses:
            try:
                if self._credentials:
                    self._server.add_secure_port(address, self._credentials)
                else:
                    self._server.add_insecure_port(address)
            except RuntimeError:
                keys = ", or the keys of --ssl_config_file are not valid" * bool(self._credentials)
                raise Error(f"cannot listen on {address}: it may be in use{keys}") from None
        self._server.start()
        return addresses

    def stop(self, seconds: float) -> None:
        """Refuses new calls, and waits for those in flight."""
        self._health.enter_graceful_shutdown()
        self._server.stop(seconds).wait()
