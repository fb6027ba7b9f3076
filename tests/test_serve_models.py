"""`serve`: versions, configs, batching, and the comparison with stock before a version serves."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli
from google.protobuf import text_format
from helpers import assert_same, data
from server_helpers import (
    WAIT,
    Server,
    config_of,
    ones,
    refusal,
    request,
    save_line,
    until,
    write_warm_up,
)

# isort: split
from tensorflow_serving.apis.model_management_pb2 import ReloadConfigRequest

import tf_mkl_passes as mkl
from tf_mkl_passes.serving.batching import Batcher
from tf_mkl_passes.serving.errors import RequestError
from tf_mkl_passes.serving.settings import MESSAGES, Batching, read_text_proto

AVAILABLE, ENDED = ("AVAILABLE", ""), ("END", "")


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """Version n answers n for an input of 0."""
    folder = tmp_path_factory.mktemp("lines")
    return {n: save_line(folder / str(n), n) for n in (1, 2, 3)}


def publish(source, version):
    shutil.copytree(source, staging := version.with_name("staging"))
    staging.rename(version)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its config is replaced by each test, through `configure`."""
    (config := tmp_path_factory.mktemp("config") / "models").write_text("model_config_list {}")
    with Server(f"--model_config_file={config}", "--allow_config_reload") as running:
        yield running


def configure(server, **models):
    sent = text_format.Parse(f"config {{ {config_of(**models)} }}", ReloadConfigRequest())
    return server.models.HandleReloadConfigRequest(sent, WAIT)


def answer(server, name, **which):
    return server.predict(name, x=0 * ones(1, 1), **which)["y"].item()


def test_no_request_fails_while_versions_come_and_go(server, lines, tmp_path):
    publish(lines[1], tmp_path / "1")
    configure(server, m=tmp_path)
    seen, done = [], threading.Event()

    def client():
        while not done.is_set():
            seen.append(answer(server, "m"))

    with ThreadPoolExecutor() as pool:
        running = pool.submit(client)
        try:
            # The files of version 2 arrive one by one, and those of version 3 are damaged.
            (tmp_path / "2").mkdir()
            shutil.copy(lines[2] / "saved_model.pb", tmp_path / "2")
            until(lambda: "variables.index is missing" in server.states("m").get(2, ENDED)[1])
            assert server.states("m")[1] == AVAILABLE and set(seen) == {1}
            shutil.copytree(lines[2] / "variables", tmp_path / "2/variables")
            until(lambda: server.states("m") == {2: AVAILABLE, 1: ENDED})

            shutil.copytree(lines[3], damaged := tmp_path / "staging")
            (damaged / "variables/variables.data-00000-of-00001").write_bytes(b"12345678")
            damaged.rename(tmp_path / "3")
            until(lambda: "damaged" in server.states("m").get(3, ENDED)[1])
            assert server.states("m")[3][0] == "END" and answer(server, "m") == 2

            shutil.rmtree(tmp_path / "2")  # which rolls back to version 1
            until(lambda: server.states("m")[2] == ENDED and seen[-1] == 1)
        finally:
            done.set()
        running.result()
    assert set(seen) == {1, 2}


def test_policies_and_labels(server, lines):
    base = lines[1].parent

    def available(name):
        return {n for n, state in server.states(name).items() if state == AVAILABLE}

    policies = {"all": "all {}", "two": "latest { num_versions: 2 }"}
    policies["some"] = "specific { versions: 1 versions: 3 }"
    models = {name: (base, f"model_version_policy {{ {p} }}") for name, p in policies.items()}
    configure(server, **models)
    assert [*map(available, policies)] == [{1, 2, 3}, {2, 3}, {1, 3}]
    assert (answer(server, "all"), answer(server, "all", version=2)) == (3, 2)

    def labelled(version):
        label = f'version_labels {{ key: "stable" value: {version} }}'
        return {"some": (base, f"{models['some'][1]} {label}")}

    code, text = refusal(configure, server, **labelled(2))
    assert code == "FAILED_PRECONDITION" and "not currently available" in text
    assert available("all") == {1, 2, 3}
    configure(server, **labelled(1))
    assert answer(server, "some", label="stable") == 1 and not available("all")
    assert server.rest("some/labels/stable:predict", {"inputs": 0}) == (200, {"outputs": 1.0})
    assert refusal(answer, server, "all")[0] == "NOT_FOUND"
    assert "logging_config" in refusal(configure, server, m=(base, "logging_config {}"))[1]
    assert "no version" in refusal(configure, server, m=base / "missing")[1]


def test_warm_up_requests_run_first_and_a_bad_one_fails_the_version(server, lines, tmp_path):
    files = {"good": [request("any", "count")] * 3, "bad": [request("any", z=1.0)]}
    files["long"] = [request("any", "count")] * 1001
    for name, requests in files.items():
        shutil.copytree(lines[1], tmp_path / name / "1")
        write_warm_up(tmp_path / name / "1", requests)
    assert "bad, long" in refusal(configure, server, **{n: tmp_path / n for n in files})[1]
    assert server.predict("good", "count")["y"] == 4
    assert "warm-up request 1 fails" in server.states("bad")[1][1]
    assert "exceeds the maximum" in server.states("long")[1][1]


def test_the_config_file_is_polled_and_requests_are_batched(lines, tmp_path):
    (config := tmp_path / "models").write_text(config_of(a=lines[1].parent))
    (batching := tmp_path / "batching").write_bytes(
        b"\xef\xbb\xbfmax_batch_size { value: 4 }\r\nbatch_timeout_micros { value: 100000000 }\r\n"
        b"pad_variable_length_inputs: true\r\n"
    )
    flags = [f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"]
    flags += ["--enable_batching=true", f"--batching_parameters_file={batching}"]
    with Server(*flags) as server, ThreadPoolExecutor(4) as pool:

        def gather(ids):
            body = {"signature_name": "gather", "inputs": ids}
            return server.rest("a:predict", body)[1]

        # A batch runs only once it has four rows.
        first, second = (each["outputs"] for each in pool.map(gather, [[[1]], [[2, 0]] * 3]))
        assert first == {"y": [[11, 11]], "batch": [4]} and second["y"] == [[12, 10]] * 3
        *good, bad = pool.map(gather, [[[0]], [[1]], [[2]], [[9]]])
        assert [each["outputs"]["y"] for each in good] == [[[10]], [[11]], [[12]]]
        assert "does not index into" in bad["error"]
        assert "larger than maximum" in gather([[0]] * 5)["error"]
        # A signature with a side effect runs alone, and so exactly once.
        assert server.predict("a", "add", ids=np.zeros((4, 1), np.int64))["y"] == 4
        assert "add has side effects" in server.log and "gather has" not in server.log
        assert server.metric(":tensorflow:serving:batching_session:queuing_latency_count")

        config.write_text("no config")
        until(lambda: "Invalid protobuf file" in server.log)
        assert server.states("a") == {3: AVAILABLE}
        config.write_text(config_of(b=lines[1].parent))
        until(lambda: (server.states("a"), server.states("b")) == ({3: ENDED}, {3: AVAILABLE}))


def batcher(**config):
    """Returns a function that runs one request, and the sizes of the batches that have run."""
    sizes, own = [], Batcher(Batching(**config), threading.Semaphore(1))

    def double(feeds, fetches):
        sizes.append(len(feeds["x"]))
        return {"y": feeds["x"] * 2 if fetches == ["y"] else feeds["x"].sum()}

    return lambda x, fetch="y": own.run(double, {"x": x}, [fetch], {"x": None})["y"], sizes


def test_batches_are_split_and_padded_to_the_allowed_sizes():
    splitting = {"enable_large_batch_splitting": True, "max_execution_batch_size": 4}
    run, sizes = batcher(allowed_batch_sizes=(2, 4), **splitting)
    x = data(9, 2)
    assert_same(x * 2, run(x))
    assert sizes == [4, 4, 2]
    assert run(x[:1], "total") == x[:1].sum()  # which the padding must not reach
    assert run(x[:0]).shape == (0, 2)
    with pytest.raises(RequestError, match="at least one dimension"):
        run(np.array(1.0))


def test_a_full_queue_refuses_and_shapes_never_mix():
    run, sizes = batcher(max_batch_size=2, max_enqueued_batches=1, batch_timeout_micros=10**8)

    def attempt(width):
        try:
            return run(ones(1, width))
        except RequestError as error:
            return error.code.name

    with ThreadPoolExecutor() as pool:
        tries = {pool.submit(attempt, width): width for width in (3, 5)}
        refused = until(lambda: next((each for each in tries if each.done()), None))
        assert refused.result() == "UNAVAILABLE"
        del tries[refused]
        ((waiting, width),) = tries.items()
        assert_same(attempt(width), waiting.result())
    assert sizes == [2]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("max_batch_size { value: 0 }", "max_batch_size cannot be 0"),
        ("max_batch_size { value: 8 } allowed_batch_sizes: 4", "must increase, and end in"),
        ("max_batch: 3", 'no field named "max_batch"'),
    ],
)
def test_a_bad_batching_config(text, problem, tmp_path):
    (tmp_path / "batching").write_text(text)
    with pytest.raises(mkl.Error, match=problem):
        Batching.read(str(tmp_path / "batching"))


def test_an_error_in_a_tls_config_does_not_quote_the_key(tmp_path):
    (tmp_path / "ssl").write_text('server_key: "secret')
    with pytest.raises(mkl.Error, match="line 1") as raised:
        read_text_proto(str(tmp_path / "ssl"), MESSAGES["SSLConfig"])
    assert "secret" not in str(raised.value)


def test_a_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "1").mkdir()
    command = [sys.executable, "-m", "tf_mkl_passes", "serve", f"--model_base_path={tmp_path}"]
    done = subprocess.run(
        [*command, "--max_num_load_retries=0"], capture_output=True, text=True, timeout=WAIT
    )
    assert done.returncode == 2
    assert "no saved_model.pb" in done.stderr and "no version of default" in done.stderr


RULES = """
import os, tensorflow as tf, tf_mkl_passes as mkl

def slowly(x):
    for _ in range(50):
        x = tf.math.cumsum(x[None])[0]
    return tf.math.log((1 + x) / (1 - x)) / 2

rules = [
    mkl.Rule("wrong", lambda x: tf.sin(x), lambda x: tf.cos(x)),
    mkl.Rule("slow", lambda x: tf.math.atanh(x), slowly),
    mkl.Rule("crash", lambda x: tf.tan(x), lambda x: x, lambda x: os.abort()),
]
"""


@pytest.mark.blocked
@pytest.mark.slow
def test_a_version_serves_the_rewrite_only_if_it_is_right_and_no_slower(tmp_path):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(32, 3, activation="relu") for _ in range(3)]
    network = keras.Sequential([keras.Input((32, 32, 8)), *layers])
    x, ends = data(2, 32, 32, 8), {}

    def save(name, end, dtype=tf.float32, start=lambda x: x):
        root, ends[name] = tf.Module(), end
        root.weights, root.calls = [w.value for w in network.weights], tf.Variable(0)
        serve = tf.function(lambda x: {"y": end(network(start(x)))})
        signatures = {
            "serving_default": serve.get_concrete_function(tf.TensorSpec((None, 32, 32, 8), dtype))
        }
        if name == "faster":
            count = tf.function(lambda: {"y": root.calls.assign_add(1)})
            signatures["count"] = count.get_concrete_function()
        tf.saved_model.save(root, tmp_path / name / "1", signatures)

    save("faster", tf.abs)
    save("differs", tf.sin)
    save("slower", lambda y: tf.math.atanh(tf.sigmoid(y) / 2))
    save("failed", tf.tan)
    save("unchecked", tf.abs, tf.string, parsed)
    write_warm_up(tmp_path / "differs/1", [request("any", x=x)])
    (tmp_path / "came_rewritten").mkdir()
    cli("rewrite", tmp_path / "faster/1", "-o", tmp_path / "came_rewritten/1", "--freeze")
    ends["came_rewritten"] = tf.abs
    (tmp_path / "rules.py").write_text(RULES)
    (config := tmp_path / "models").write_text(config_of(**{n: tmp_path / n for n in ends}))

    with Server(f"--model_config_file={config}", f"--rules={tmp_path}/rules.py") as server:
        graphs = {
            each.labels["model_name"]: (each.labels["reason"], each.value)
            for each in server.metric("tf_mkl_passes_rewritten")
        }
        assert graphs == {n: (n, n in ("faster", "came_rewritten")) for n in ends}, server.log
        assert "differs version 1 serves the stock graph: on warm-up request 1" in server.log
        assert "failed version 1 serves the stock graph: its trial failed: crashed" in server.log
        for name in ends.keys() - {"unchecked"}:
            assert_same(ends[name](network(x)), server.predict(name, x=x)["y"])
        # Generated requests must leave no trace in a model that has state.
        assert server.predict("faster", "count")["y"] == 1
        code, text = refusal(server.predict, "faster", x=x[:, 1:])
        assert code == "INVALID_ARGUMENT" and "signature has [-1, 32, 32, 8]" in text


def parsed(text):
    """No generated string is a serialized tensor."""
    return tf.ensure_shape(tf.io.parse_tensor(text[0, 0, 0, 0], tf.float32), (None, 32, 32, 8))
