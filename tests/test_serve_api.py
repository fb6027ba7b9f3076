"""`serve`: the gRPC and REST interfaces, on good requests and on malformed ones."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from server_helpers import ECHOED, WAIT, Server, ones, refusal, request, save_line, until

# isort: split
from grpc_health.v1 import health_pb2, health_pb2_grpc
from serving_helpers import run
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

LIMIT = 1 << 20


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_line(tmp_path_factory.mktemp("line") / "0007", 2).parent


@pytest.fixture(scope="module")
def server(base):
    flags = [f"--grpc_socket_path={base}/socket", f"--max_request_bytes={LIMIT}"]
    flags += ["--grpc_channel_arguments=grpc.max_connection_idle_ms=900000,grpc.lb_policy_name=x"]
    flags += ["--flush_filesystem_caches=false", "--num_load_threads", "2", "--enable_profiler=0"]
    with Server("--model_name=line", f"--model_base_path={base}", *flags) as running:
        yield running


def examples(*values):
    features = ({"feature": {"x": {"float_list": {"value": [x]}}}} for x in values)
    return {"example_list": {"examples": [{"features": each} for each in features]}}


def test_predict_answers_in_the_typed_field(server, base):
    # A client may leave out an axis, or give one value for all.
    sent = predict_pb2.PredictRequest(model_spec={"name": "line"})
    sent.inputs["x"].MergeFrom(tf.make_tensor_proto(4.0, shape=[3]))
    with grpc.insecure_channel(f"unix:{base}/socket") as channel:
        response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(sent, WAIT)
    y, spec = response.outputs["y"], response.model_spec
    assert ([*y.float_val], y.tensor_content, y.tensor_shape.dim[0].size) == ([4.0] * 3, b"", 3)
    assert (spec.name, spec.version.value, spec.signature_name) == ("line", 7, "serving_default")


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_each_type_comes_back_as_it_went(server, shape):
    numbers = np.arange(math.prod(shape)).reshape(shape) + 1
    arrays = {t.name: numbers.astype(t.as_numpy_dtype) for t in ECHOED}
    arrays["string"] = np.empty(shape, object)
    arrays["string"].fill(b"\xff\0")
    for name, actual in server.predict("line", "echo", **arrays).items():
        np.testing.assert_array_equal(actual, arrays[name], strict=True)


def test_output_filter_and_a_signature_without_inputs(server):
    assert server.predict("line", "both", outputs=["y"], x=ones(1, 1), text=b"a").keys() == {"y"}
    first, second = (server.predict("line", "count")["y"] for _ in range(2))
    assert second == first + 1


def test_classify_regress_and_multi_inference(server):
    def spec(signature):
        return {"name": "line", "signature_name": signature}

    given = examples(2, 4)
    classes = server.stub.Classify(
        classification_pb2.ClassificationRequest(model_spec=spec("classify"), input=given), WAIT
    )
    pairs = [[(c.label, c.score) for c in row.classes] for row in classes.result.classifications]
    assert pairs == [[("low", -3), ("high", 3)], [("low", -4), ("high", 4)]]
    sent = regression_pb2.RegressionRequest(model_spec=spec("regress"), input=given)
    values = server.stub.Regress(sent, WAIT)
    assert [each.value for each in values.result.regressions] == [3, 4]
    tasks = [
        {"model_spec": spec(name), "method_name": f"tensorflow/serving/{name}"}
        for name in ("regress", "classify")
    ]
    both = server.stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=tasks, input=given))
    assert both.results[0].regression_result == values.result
    assert both.results[1].classification_result == classes.result
    assert both.results[1].model_spec == classes.model_spec

    twice = inference_pb2.MultiInferenceRequest(tasks=tasks * 2, input=given)
    assert "Duplicate evaluation" in refusal(server.stub.MultiInference, twice)[1]
    assert refusal(server.stub.MultiInference, type(twice)())[0] == "INVALID_ARGUMENT"
    sent.ClearField("input")
    assert refusal(server.stub.Regress, sent) == ("INVALID_ARGUMENT", "Input is empty.")


def test_status_metadata_and_health(server, base):
    sent = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "line"})
    (status,) = server.models.GetModelStatus(sent, WAIT).model_version_status
    assert (status.version, status.state, status.status.error_code) == (7, status.AVAILABLE, 0)
    ok = {"version": "7", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.rest("line/versions/7") == (200, {"model_version_status": [ok]})

    sent = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "line"}, metadata_field=["signature_def"]
    )
    found = get_model_metadata_pb2.SignatureDefMap()
    server.stub.GetModelMetadata(sent, WAIT).metadata["signature_def"].Unpack(found)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        stored = tf.compat.v1.saved_model.load(session, ["serve"], str(base / "0007"))
    assert dict(found.signature_def) == dict(stored.signature_def)
    described = server.rest("line/metadata")[1]
    assert described["model_spec"] == {"name": "line", "signature_name": "", "version": "7"}
    x = described["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    assert x["tensor_shape"]["dim"] == [{"size": "-1", "name": ""}, {"size": "1", "name": ""}]

    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def sized(*sizes, **values):
    sent = request("line")
    shape = {"dim": [{"size": size} for size in sizes]}
    sent.inputs["x"].MergeFrom(type(sent.inputs["x"])(dtype=1, tensor_shape=shape, **values))
    return sent


@pytest.mark.parametrize(
    ("sent", "code", "text"),
    [
        (request("other"), "NOT_FOUND", "Servable not found for request: Latest(other)"),
        (request("line", version=8), "NOT_FOUND", "Specific(line, 8)"),
        (request("line", label="a"), "INVALID_ARGUMENT", "Unrecognized servable version label: a"),
        (request(""), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (request("line", "a"), "FAILED_PRECONDITION", 'Serving signature key "a" not found.'),
        (request("line"), "INVALID_ARGUMENT", "input size does not match signature: 0!=1"),
        (request("line", z=1.0), "INVALID_ARGUMENT", "input tensor alias not found in signature"),
        (request("line", x=[[1]]), "INVALID_ARGUMENT", "to be float but int32 is provided"),
        (request("line", outputs=["z"], x=1.0), "INVALID_ARGUMENT", "output tensor alias not"),
        (request("line", outputs=["y"] * 2, x=1.0), "INVALID_ARGUMENT", "duplicate output"),
        (request("line", "gather", ids=np.array([[3]])), "INVALID_ARGUMENT", "does not index into"),
        (request("x" * 9000), "NOT_FOUND", "...TRUNCATED"),
        (sized(1 << 40, 1, float_val=[1]), "INVALID_ARGUMENT", f"over {LIMIT} bytes"),
        (sized(-1, 1, float_val=[1]), "INVALID_ARGUMENT", "tensor parsing error"),
        (sized(2, 1, tensor_content=b"abc"), "INVALID_ARGUMENT", "tensor parsing error"),
        (sized(0, 1 << 62, 1 << 62), "INVALID_ARGUMENT", "tensor parsing error"),
        (sized(*[1] * 300, float_val=[1]), "INVALID_ARGUMENT", "tensor parsing error"),
        (request("line", x=ones(LIMIT, 1)), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grpc_request(server, sent, code, text):
    found = refusal(server.stub.Predict, sent, WAIT)
    assert found[0] == code and text in found[1]


def test_bytes_that_are_no_request_and_a_reload_that_is_not_allowed(server):
    call = server.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    assert refusal(call, b"\xff\xff\xff", WAIT)[0] == "INVALID_ARGUMENT"
    sent = model_management_pb2.ReloadConfigRequest(config={"model_config_list": {}})
    assert refusal(server.models.HandleReloadConfigRequest, sent)[0] == "PERMISSION_DENIED"
    assert server.predict("line", x=ones(1, 1))["y"] == 2.5


def both(**more):
    return {"signature_name": "both", **more}


@pytest.mark.parametrize(
    ("method", "sent", "expected"),
    [
        ("predict", {"instances": [[2], [-3.6]]}, {"predictions": [[3.0], [0.20000005]]}),
        ("predict", {"instances": [{"x": 0.4}]}, {"predictions": [2.2]}),
        ("predict", {"inputs": [[2.0]]}, {"outputs": [[3.0]]}),
        ("predict", {"inputs": {"x": []}}, {"outputs": []}),
        ("predict", {"inputs": [-math.inf, math.nan]}, {"outputs": [-math.inf, math.nan]}),
        (
            "predict",
            both(instances=[{"x": [2], "text": "é"}, {"x": [4], "text": {"b64": "YQ=="}}]),
            {
                "predictions": [
                    {"y": [3.0], "text": "é", "raw_bytes": {"b64": "w6k="}},
                    {"y": [4.0], "text": "a", "raw_bytes": {"b64": "YQ=="}},
                ]
            },
        ),
        (
            "predict",
            both(inputs={"x": 2, "text": {"b64": "YQ"}}),
            {"outputs": {"y": 3.0, "text": "a", "raw_bytes": {"b64": "YQ=="}}},
        ),
        ("predict", {"signature_name": "total", "inputs": [[1], [2]]}, {"outputs": 3.0}),
        (
            "regress",
            {"signature_name": "regress", "context": {"x": 2.0}, "examples": [{}, {"x": [0.4]}]},
            {"results": [3.0, 2.2]},
        ),
        (
            "classify",
            {"signature_name": "classify", "examples": [{"x": 0.4, "other": [True, 3]}]},
            {"results": [[["low", -2.2], ["high", 2.2]]]},
        ),
    ],
)
def test_rest(server, method, sent, expected):
    status, answer = server.rest(f"line:{method}", sent)
    assert status == 200, answer
    assert json.dumps(answer, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize(
    ("path", "sent", "status", "text"),
    [
        ("other:predict", {"inputs": 1}, 404, "Latest(other)"),
        ("other", None, 404, "Could not find any versions of model other"),
        ("line/versions/1", None, 404, "Could not find version 1 of model line"),
        ("line:guess", {}, 400, "Malformed request: POST /v1/models/line:guess"),
        ("line:predict", None, 400, "Malformed request: GET"),
        ("%ff%00:predict", {}, 404, "Servable not found"),
        ("line:predict", "", 400, "JSON Parse error"),
        ("line:predict", b'{"inputs": "\xff"}', 400, "JSON Parse error"),
        ("line:predict", '{"inputs": "\\udc00"}', 400, "JSON"),
        ("line:predict", "[" * 500_000, 400, "JSON Parse error"),
        ("line:predict", '{"inputs":' + "[" * 40 + "1" + "]" * 40 + "}", 400, "at most 32 axes"),
        ("line:predict", [1], 400, "Is not object"),
        ("line:predict", {}, 400, "Missing 'inputs' or 'instances' key"),
        ("line:predict", {"inputs": 1, "instances": [1]}, 400, "expecting only one"),
        ("line:predict", {"instances": []}, 400, "No values in 'instances'"),
        ("line:predict", {"instances": [[1], [1, 2]]}, 400, "unexpected size"),
        ("line:predict", {"instances": [1, [1]]}, 400, "unexpected size"),
        ("line:predict", {"instances": ["1"]}, 400, "Type: String is not of expected type: float"),
        ("line:predict", {"instances": [1, True]}, 400, "Type: Bool"),
        ("line:predict", {"instances": [None]}, 400, "Type: Null"),
        ("line:predict", {"instances": [10**400]}, 400, ""),
        ("line:predict", {"instances": [{"z": 1}]}, 400, "does not have named input: z"),
        ("line:predict", {"instances": [{"x": 1}, 1]}, 400, "Failed to process element: 1"),
        ("line:predict", {"signature_name": 1}, 400, "must be a string"),
        ("line:predict", {"signature_name": "a", "inputs": 1}, 400, 'name: "a" not found'),
        ("line:predict", {"signature_name": "small", "inputs": 256}, 400, "out of range"),
        ("line:predict", {"signature_name": "small", "inputs": 1.5}, 400, "expected type: uint8"),
        ("line:predict", {"signature_name": "total", "instances": [[1]]}, 400, "no shape"),
        ("line:predict", both(inputs=[1]), 400, "plain list"),
        ("line:predict", both(inputs={"x": 1}), 400, "Missing named input: text"),
        ("line:predict", both(inputs={"x": 1, "text": {"b64": "!"}}), 400, "base64"),
        ("line:predict", both(inputs={"x": 1, "text": {"b64": "/w=="}}), 400, "not UTF-8"),
        ("line:regress", {"examples": []}, 400, "'examples'"),
        ("line:regress", {"examples": [{"x": [1, 1.5]}]}, 400, "Unexpected element type"),
        ("line:regress", {"examples": [{"x": 1 << 63}]}, 400, "int64"),
        ("line:regress", {"examples": [{"x": 1.0}]}, 400, "No regression inputs"),
        ("line:regress", {"signature_name": "regress", "examples": [{}]}, 400, "is required"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_rest_request(server, path, sent, status, text):
    actual, answer = server.rest(path, sent)
    assert actual == status and text in answer["error"]


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.rest_port), WAIT) as connection:
        head = "POST /v1/models/line:predict HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n"
        connection.sendall(head.format(LIMIT + 1).encode())
        assert b" 413 " in connection.recv(100)


def test_metrics_count_requests_and_keep_clients_text_out(server):
    def count(**labels):
        return sum(s.value for s in server.metric(":tensorflow:serving:request_count", **labels))

    before = count(model_name="line", status="OK"), count(model_name="", status="NOT_FOUND")
    server.predict("line", x=ones(1, 1)), server.rest("line:predict", {"inputs": 1})
    refusal(server.predict, 'a"} 1\nforged')
    assert count(model_name="line", status="OK") == before[0] + 2
    assert count(model_name="", status="NOT_FOUND") == before[1] + 1
    for name in ("request_latency_count", "runtime_latency_count"):
        assert server.metric(f":tensorflow:serving:{name}", model_name="line", API="Predict")
    assert b"forged" not in server.http("/metrics")[1]


def test_it_listens_on_loopback_only(server):
    def addresses(port):
        with open("/proc/net/tcp") as four, open("/proc/net/tcp6") as six:
            rows = [line.split() for line in [*four, *six]]
        return {r[1][:-5] for r in rows if r[1].endswith(f":{port:04X}") and r[3] == "0A"}

    for port in (server.port, server.rest_port):
        assert addresses(port) and all(each.endswith("0100007F") for each in addresses(port))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--platform_config_file=a", "--platform_config_file is not supported"),
        ("--prefer_tflite_model", "--prefer_tflite_model is not supported"),
        ("--use_alts_credentials=true", "--use_alts_credentials is not supported"),
        ("--no_such_flag=1", "--no_such_flag"),
        ("--rest_api_port=8500", "cannot be the same"),
        ("--batching_parameters_file=a", "without --enable_batching"),
        ("--host=", "--host is empty"),
        ("--precision=int3", "int3"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flags, text):
    assert text in cli("serve", "--model_base_path=none", flags, status=2)


def certificate(folder, name):
    key, cert = folder / f"{name}.key", folder / f"{name}.crt"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    run("openssl", *options.split(), "-keyout", key, "-out", cert)
    return key.read_bytes(), cert.read_bytes()


def test_tls_limits_and_a_stop_that_finishes_what_is_in_flight(base, tmp_path):
    (key, cert), (client_key, client_cert) = (certificate(tmp_path, n) for n in ("own", "client"))
    fields = {"server_key": key, "server_cert": cert, "custom_ca": client_cert}
    text = " ".join(f"{name}: {json.dumps(pem.decode())}" for name, pem in fields.items())
    (tmp_path / "ssl").write_text(f"{text} client_verify: true")
    flags = [f"--ssl_config_file={tmp_path}/ssl", f"--model_base_path={base}"]
    flags += ["--max_pending_requests=1", "--rest_api_enable_cors_support"]
    credentials = grpc.ssl_channel_credentials(cert, client_key, client_cert)
    with Server(*flags, credentials=credentials) as server, ThreadPoolExecutor() as pool:
        address, sent = f"localhost:{server.port}", request("default", x=ones(1, 1))
        anonymous = grpc.secure_channel(address, grpc.ssl_channel_credentials(cert))
        for channel in (grpc.insecure_channel(address), anonymous):
            with channel:
                stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
                assert refusal(stub.Predict, sent, WAIT)[0] == "UNAVAILABLE"
        assert server.predict("default", x=ones(1, 1))["y"] == 2.5
        assert server.http("/v1/models/default:predict", method="OPTIONS")[0] == 200

        # Of two long requests on each API, one is refused at once, so the other is in flight.
        def by_grpc():
            try:
                return server.predict("default", "wait", seconds=np.float64(2)) and "OK"
            except grpc.RpcError as error:
                return error.code().name

        def by_rest():
            return server.rest("default:predict", {"signature_name": "wait", "inputs": 2})[0]

        answers = [pool.submit(call) for call in (by_grpc, by_rest) * 2]
        until(lambda: sum(answer.done() for answer in answers) >= 2)
        server.process.terminate()
        results = {answer.result() for answer in answers}
        assert results == {"OK", "RESOURCE_EXHAUSTED", 200, 429}
        assert server.process.wait(WAIT) == 0
