"""The REST server, which also has the metrics."""

import asyncio
import re
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import prometheus_client
from aiohttp import web
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode
from tensorflow_serving.apis.classification_pb2 import ClassificationRequest
from tensorflow_serving.apis.model_pb2 import ModelSpec

from ..base.errors import Error
from . import api, json_rules, metrics
from .errors import RequestError, code_of, message_of
from .manager import Manager
from .servable import Servable
from .settings import MESSAGES, read_text_proto

_MODEL = r"(?i)/v1/models/([^/:]+)(?:/versions/([0-9]{1,18})|/labels/([^/:]+))?"
_PATHS = {
    "GET": re.compile(_MODEL + "(?:/(metadata))?"),
    "POST": re.compile(_MODEL + ":(predict|classify|regress)"),
}
_HTTP_STATUS = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    **{"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "NOT_FOUND": 404, "ABORTED": 409},
    **{"ALREADY_EXISTS": 409, "RESOURCE_EXHAUSTED": 429, "CANCELLED": 499},
    **{"UNIMPLEMENTED": 501, "UNAVAILABLE": 503, "DEADLINE_EXCEEDED": 504},
}
_CORS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}


def _as_json(message: Any) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _predict(servable: Servable, request: dict[str, Any]) -> Any:
    name = request.get("signature_name") or api.DEFAULT_SIGNATURE
    if (signature := servable.signatures.get(name)) is None:
        raise RequestError(f'Serving signature name: "{name}" not found in signature def')
    outputs = api.run_signature(servable, signature, json_rules.inputs_of(request, signature))
    return json_rules.predictions(outputs, by_row="instances" in request)


def _on_examples(servable: Servable, request: dict[str, Any], method: str) -> Any:
    """A RegressionRequest has the same fields as a ClassificationRequest."""
    message = ClassificationRequest(model_spec={"signature_name": request.get("signature_name")})
    json_rules.fill_examples(message.input, request)

    def numbers(values: list[Any]) -> Any:
        return json_rules.plain(np.array(values, np.float32))

    if method == "regress":
        return {
            "results": numbers([r.value for r in api.regress(servable, message).result.regressions])
        }
    rows = [row.classes for row in api.classify(servable, message).result.classifications]
    scores = numbers([[each.score for each in row] for row in rows])
    pairs = (zip(row, own, strict=True) for row, own in zip(rows, scores, strict=True))
    return {"results": [[[each.label, score] for each, score in row] for row in pairs]}


class RestServer:
    """The event loop only moves bytes. Parsing and running happen on a pool of threads."""

    def __init__(self, manager: Manager, flags: Any, threads: int) -> None:
        self._manager, self._flags, self._pending = manager, flags, 0
        self._pool = ThreadPoolExecutor(flags.rest_api_num_threads or threads)
        config = read_text_proto(flags.monitoring_config_file, MESSAGES["MonitoringConfig"])
        wanted = config.prometheus_config
        self._metrics_path = wanted.enable and (wanted.path or "/monitoring/prometheus/metrics")
        self._runner: web.AppRunner | None = None

    async def start(self, seconds_to_stop: float) -> None:
        application = web.Application(client_max_size=self._flags.max_request_bytes)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=seconds_to_stop)
        await self._runner.setup()
        host, port = self._flags.host, self._flags.rest_api_port
        try:
            await web.TCPSite(self._runner, host, port, backlog=1024).start()
        except OSError as error:
            raise Error(f"cannot listen on {host}:{port}: {error.strerror}") from None

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        if request.path == self._metrics_path:
            page = prometheus_client.generate_latest(metrics.REGISTRY)
            return web.Response(body=page, content_type="text/plain", charset="utf-8")
        try:
            status, body = 200, await self._respond(request)
        except web.HTTPRequestEntityTooLarge:
            text = f"The request is over --max_request_bytes, {self._flags.max_request_bytes}"
            status, body = 413, json_rules.dump({"error": text})
        except Exception as error:
            status = _HTTP_STATUS.get(code_of(error).name, 500)
            body = json_rules.dump({"error": message_of(error)})
        headers = _CORS if self._flags.rest_api_enable_cors_support else {}
        return web.Response(
            body=body, status=status, content_type="application/json", headers=headers
        )

    async def _respond(self, request: web.Request) -> bytes:
        flags, path = self._flags, request.rel_url.raw_path
        if not path.lower().startswith("/v1/"):
            raise RequestError(f"Not found: {path}", StatusCode.NOT_FOUND)
        if request.method == "OPTIONS" and flags.rest_api_enable_cors_support:
            return b""
        if not (match := request.method in _PATHS and _PATHS[request.method].fullmatch(path)):
            raise RequestError(f"Malformed request: {request.method} {path}")
        name, number, label, method = (
            part and urllib.parse.unquote(part) for part in match.groups()
        )
        spec = ModelSpec(name=name, version=number and {"value": int(number)}, version_label=label)
        if not method:  # a readiness probe must not wait behind predictions
            return json_rules.dump(_as_json(self._manager.status(spec)))
        if (request.content_length or 0) > flags.max_request_bytes:
            raise web.HTTPRequestEntityTooLarge(
                flags.max_request_bytes, request.content_length or 0
            )
        if self._pending >= flags.max_pending_requests:
            raise RequestError("Too many requests are pending", StatusCode.RESOURCE_EXHAUSTED)
        self._pending += 1
        try:
            async with asyncio.timeout(flags.rest_api_timeout_in_ms / 1000 or None):
                body = await request.read()
                answer = self._pool.submit(self._answer, spec, method.lower(), body)
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            raise RequestError(
                "Timed out waiting for the answer", StatusCode.DEADLINE_EXCEEDED
            ) from None
        except (web.RequestPayloadError, ConnectionError):
            raise RequestError("The request's body is cut short or wrongly encoded") from None
        finally:
            self._pending -= 1

    def _answer(self, spec: Any, method: str, body: bytes) -> bytes:
        if method == "metadata":
            servable = self._manager.servable(spec)
            spec = ModelSpec(name=servable.name, version={"value": servable.version})
            signatures = {"signature_def": _as_json(api.signature_map(servable))}
            return json_rules.dump({"model_spec": _as_json(spec), "metadata": signatures})
        with metrics.counted(
            spec.name if spec.name in self._manager.configs else "", method, "REST"
        ):
            servable, request = self._manager.servable(spec), json_rules.parse(body)
            if method == "predict":
                return json_rules.dump(_predict(servable, request))
            return json_rules.dump(_on_examples(servable, request, method))
