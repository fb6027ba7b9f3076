"""Starts `tf-mkl-passes serve` on loopback, and talks to it with TensorFlow Serving's client."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf

pytest.importorskip("tensorflow_serving", reason="the `serve` extra needs tensorflow 2.21 or later")

from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis import (
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

v1 = tf.compat.v1
WAIT = 120


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def until(condition):
    end = time.monotonic() + WAIT
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


def refusal(call, *args, **options):
    """The code's name and the text of the error that a gRPC call must raise."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*args, **options)
    return raised.value.code().name, raised.value.details()


def request(name, signature="", version=None, label=None, outputs=(), **inputs):
    spec = {"name": name, "signature_name": signature, "version_label": label}
    spec["version"] = None if version is None else {"value": version}
    tensors = {key: tf.make_tensor_proto(value) for key, value in inputs.items()}
    return predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, output_filter=outputs)


class Server:
    def __init__(self, *flags, credentials=None):
        self.port, self.rest_port = free_ports(2)
        self._folder = tempfile.TemporaryDirectory()
        self.temporary = Path(self._folder.name, "temporary")
        self.temporary.mkdir()
        self._log = Path(self._folder.name, "log")
        (monitoring := Path(self._folder.name, "monitoring")).write_text(
            'prometheus_config { enable: true path: "/metrics" }'
        )
        command = [sys.executable, "-m", "tf_mkl_passes", "serve", f"--port={self.port}"]
        command += [f"--rest_api_port={self.rest_port}", f"--monitoring_config_file={monitoring}"]
        with self._log.open("w") as log:
            environment = {**os.environ, "TMPDIR": str(self.temporary)}
            self.process = subprocess.Popen([*command, *flags], stderr=log, env=environment)
        address = f"localhost:{self.port}"
        self.channel = (
            grpc.secure_channel(address, credentials)
            if credentials
            else grpc.insecure_channel(address)
        )
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self.channel)

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            until(lambda: "Running gRPC" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.channel.close()
        self.process.terminate()
        try:
            assert self.process.wait(WAIT) == 0 and "Traceback" not in self.log, self.log
            assert not [*self.temporary.glob("tf-mkl-passes-*")]
        finally:
            self.process.kill()
            self._folder.cleanup()

    def predict(self, *args, **options):
        response = self.stub.Predict(request(*args, **options), WAIT)
        return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}

    def http(self, path, body=None, method=None, headers=()):
        """The status and the content."""
        with contextlib.closing(http.client.HTTPConnection("localhost", self.rest_port, WAIT)) as c:
            c.request(method or ("GET" if body is None else "POST"), path, body, dict(headers))
            response = c.getresponse()
            return response.status, response.read()

    def rest(self, path, body=None):
        content = body if body is None or isinstance(body, str | bytes) else json.dumps(body)
        status, answer = self.http(f"/v1/models/{path}", content)
        return status, json.loads(answer)

    def states(self, name):
        listed = self.rest(name)[1].get("model_version_status", ())
        return {int(v["version"]): (v["state"], v["status"]["error_message"]) for v in listed}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return [s for s in samples if s.name == name and labels.items() <= s.labels.items()]


def save_line(folder, offset):
    """y = x / 2 + offset, with each kind of signature. It has nothing to rewrite."""
    with tf.Graph().as_default(), v1.Session() as session:
        b, count = tf.Variable(float(offset)), tf.Variable(0)
        x, text = v1.placeholder(tf.float32, [None, 1]), v1.placeholder(tf.string)
        ids, small = v1.placeholder(tf.int64, [None, None]), v1.placeholder(tf.uint8)
        features = {"x": tf.io.FixedLenFeature([1], tf.float32)}
        parsed = v1.io.parse_example(text, features)["x"] / 2 + b
        labels = tf.tile([["low", "high"]], [tf.shape(parsed)[0], 1])
        seconds = v1.placeholder(tf.float64, [])
        end = tf.timestamp() + seconds
        waited = tf.while_loop(lambda now: now < end, lambda now: [tf.timestamp()], [end * 0])[0]
        echoes = {str(t.name): v1.placeholder(t) for t in ECHOED}
        parts = {
            "serving_default": ({"x": x}, {"y": x / 2 + b}, "predict"),
            "both": (
                {"x": x, "text": text},
                {"y": x / 2 + b, "text": tf.identity(text), "raw_bytes": tf.identity(text)},
                "predict",
            ),
            "gather": (
                {"ids": ids},
                {
                    "y": tf.gather_nd([10.0, 11.0, 12.0], ids[..., None]),
                    "batch": tf.fill(tf.shape(ids)[:1], tf.shape(ids)[0]),
                },
                "predict",
            ),
            "total": ({"x": x}, {"y": tf.reduce_sum(x)}, "predict"),
            "small": ({"x": small}, {"y": tf.identity(small)}, "predict"),
            "count": ({}, {"y": count.assign_add(1) + 0}, "predict"),
            "add": ({"ids": ids}, {"y": count.assign_add(tf.size(ids)) + 0}, "predict"),
            "wait": ({"seconds": seconds}, {"y": waited}, "predict"),
            "echo": (echoes, {key: tf.identity(each) for key, each in echoes.items()}, "predict"),
            "regress": ({"inputs": text}, {"outputs": parsed}, "regress"),
            "classify": (
                {"inputs": text},
                {"classes": labels, "scores": tf.concat([-parsed, parsed], 1)},
                "classify",
            ),
        }
        signatures = {
            name: v1.saved_model.build_signature_def(
                *({k: v1.saved_model.build_tensor_info(t) for k, t in e.items()} for e in ends),
                f"tensorflow/serving/{method}",
            )
            for name, (*ends, method) in parts.items()
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


ECHOED = [
    *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.bool, tf.string),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
]


def write_warm_up(version, requests):
    (version / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(version / "assets.extra/tf_serving_warmup_requests")) as file:
        for each in requests:
            file.write(
                prediction_log_pb2.PredictionLog(predict_log={"request": each}).SerializeToString()
            )


def config_of(**models):
    """Each model is its folder, or that and more fields as text."""
    pairs = {name: (m, "") if isinstance(m, Path) else m for name, m in models.items()}
    entries = (
        f'config {{ name: "{n}" base_path: "{p}" {more} }}' for n, (p, more) in pairs.items()
    )
    return f"model_config_list {{ {' '.join(entries)} }}"


def ones(*shape):
    return np.ones(shape, np.float32)
