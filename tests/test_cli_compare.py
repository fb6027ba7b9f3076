import json
import signal
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli, write_frozen, write_saved_model
from conftest import NATIVE_ONLY
from helpers import data, graph_of, image

from tf_mkl_passes.base.worker import Died, Worker
from tf_mkl_passes.models import model_files, signatures
from tf_mkl_passes.ops import programs
from tf_mkl_passes.verify import inputs
from tf_mkl_passes.verify.difference import difference


def tamper(path, file, op, **attrs):
    """Changes the last such step of a program, as a faulty rule might."""
    model = model_files.read_model(str(path))
    holder = [node for node in model.nodes() if node.op == programs.PROGRAM][-1]
    (steps,) = programs.stored_graphs(holder)
    for name, value in attrs.items():
        [node for node in steps.node if node.op == op][-1].attr[name].s = value.encode()
    holder.attr["steps"].s = steps.SerializeToString()
    holder.attr["checksum"].i = zlib.crc32(holder.attr["steps"].s)
    file.write_bytes(model.proto.SerializeToString())


def test_a_pass_at_two_sizes_with_json_and_junit(tmp_path):
    output = cli(
        "compare",
        write_frozen(tmp_path / "in.pb"),
        "--json",
        tmp_path / "r.json",
        "--junit",
        tmp_path / "r.xml",
    )
    result = json.loads((tmp_path / "r.json").read_text())
    assert "PASS" in output and result["passed"]
    assert [check["inputs"] for check in result["checks"]] == ["x [1, 7, 6, 5]", "x [3, 7, 6, 5]"]
    suite = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("2", "0", "0")


@pytest.mark.blocked
@pytest.mark.slow
def test_a_mismatch_names_the_first_tensor_and_its_rule(tmp_path):
    source, out = write_frozen(tmp_path / "in.pb"), tmp_path / "out.pb"
    cli("rewrite", source, "-o", out)
    tamper(out, out, "_MklBlockedConv", activation="Tanh")
    output = cli("compare", source, out, "--junit", tmp_path / "r.xml", status=1)
    assert "first at second (_MklBlockedConv, made by rule 'convolution')" in output
    assert ElementTree.parse(tmp_path / "r.xml").getroot().get("failures") == "2"
    cli("compare", source, out, "--atol", "2")


@pytest.mark.blocked
@pytest.mark.slow
def test_a_mismatch_inside_a_function(tmp_path):
    write_saved_model(tmp_path / "in")
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out")
    tamper(tmp_path / "out", tmp_path / "out/saved_model.pb", "_MklBlockedConv", activation="Tanh")
    output = cli("compare", tmp_path / "in", tmp_path / "out", status=1)
    assert "first at Relu in function __inference_predict" in output


@pytest.mark.slow
def test_nothing_rewritten_fails_unless_that_is_fine(tmp_path):
    source = tmp_path / "in.pb"
    source.write_bytes(graph_of(lambda: tf.sin(image())).SerializeToString())
    np.save(tmp_path / "x.npy", data(2, 7, 6, 5).astype(np.float64))
    assert "nothing was rewritten" in cli("compare", source, status=1)
    cli("compare", source, "--allow-unchanged", "--inputs", tmp_path / "x.npy")


def test_a_time_out_is_an_error(tmp_path):
    source, report = write_frozen(tmp_path / "in.pb"), tmp_path / "r.xml"
    assert "timed out" in cli("compare", source, "--timeout", "0.01", "--junit", report, status=1)
    suite = ElementTree.parse(report).getroot()
    assert (suite.get("failures"), suite.get("errors")) == ("0", "1")


def test_a_crash_is_reported():
    with Worker({}, 60) as worker, pytest.raises(Died, match="SIGKILL"):
        worker.create(signal.raise_signal, signal.SIGKILL)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": data(1), "b": data(1)}, "no array 'x'"),
        ({"x": data(1, 7, 6, 4)}, "has shape [1, 7, 6, 4]"),
        ({"x": np.full((1, 7, 6, 5), "a")}, "not float32"),
        ({"x": np.array([None], object)}, "plain arrays"),
    ],
)
def test_bad_inputs(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    assert message in cli(
        "compare", write_frozen(tmp_path / "in.pb"), "--inputs", tmp_path / "x.npz", status=2
    )


def test_an_input_with_no_shape_gets_one_from_its_readers():
    def build():
        x = image(None)
        tf.reshape(x, [tf.shape(x)[0], 4, 5]) * tf.compat.v1.placeholder(tf.float32, name="keep")

    (signature,) = signatures.signatures(model_files.Model(graph_of(build), ""))
    assert [inputs.describe(feeds) for feeds in inputs.generated(signature, 0)] == [
        "x [1, 4, 5], keep []",
        "x [3, 4, 5], keep []",
    ]


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        ([100.0, 0.0], [100.0, 0.009], None),
        ([100.0, 0.0], [100.0, 0.011], "largest error"),
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], None),
        ([np.inf, 1.0], [np.inf, 2.0], "largest error"),
        ([np.inf], [-np.inf], "NaN or Inf"),
        ([1.0], [np.nan], "NaN or Inf"),
        ([1.0], [[1.0]], "shape"),
        ([1.0], np.float32([1]), "type"),
        ([100000], [100001], "1 of 1"),
    ],
)
def test_what_counts_as_the_same(expected, actual, problem):
    found = difference(expected, actual).problem
    assert found is None if problem is None else problem in found


def test_demo_and_doctor():
    assert "self-check passed" in cli("doctor")
    output = cli("demo", "Small")
    assert all(part in output for part in ("_Mkl", "Largest difference", "Speed-up"))
    assert ("int8 is left out" if NATIVE_ONLY else "Speed-up in int8") in output
    assert "did you mean 'ResNet50'" in cli("demo", "resnet50", status=2)


@pytest.mark.blocked
def test_bench_reports_a_ratio_and_the_time_for_each_op_type(tmp_path):
    source, report = write_frozen(tmp_path / "in.pb"), tmp_path / "r.json"
    cli("rewrite", source, "-o", stored := tmp_path / "out.pb")
    assert "Speed-up" in cli("bench", source, stored, "--rounds", 1, "--json", report)
    result = json.loads(report.read_text())
    assert result["mismatch"] is None and result["speed_up"] > 0
    assert "_MklBlockedConv" in result["seconds_by_op"]["rewritten"]
    assert any("Conv2D" in op for op in result["seconds_by_op"]["stock"])
