"""The commands in a lower precision."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli, write_frozen, write_saved_model
from helpers import data
from narrow_helpers import error

from tf_mkl_passes.verify.closeness import Gate

pytestmark = pytest.mark.blocked
INT8 = ("--precision", "int8")


@pytest.fixture
def calibration(tmp_path):
    np.savez_compressed(tmp_path / "samples.npz", x=data(12, 7, 6, 5))
    return "--calibration", tmp_path / "samples.npz"


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("exported", [True, False])
def test_a_frozen_saved_model_is_a_quarter_of_its_weights(exported, calibration, tmp_path):
    L = keras.layers
    layers = [L.Conv2D(64, 3), L.BatchNormalization(), L.ReLU(), L.Flatten(), L.Dense(1500)]
    model, x = keras.Sequential([keras.Input((7, 6, 5), name="x"), *layers]), data(2, 7, 6, 5)
    source, out = tmp_path / "in", tmp_path / "out"
    model.export(source, verbose=False) if exported else tf.saved_model.save(model, source)
    output = cli("rewrite", source, "-o", out, "--freeze", *INT8, *calibration)
    assert "in int8; error on the samples: 0.0" in output and "saved empty" in output
    traces = 1 if exported else 2  # the model's own, and that of the functional one inside it
    assert size(out) < traces * 0.28 * 4 * model.count_params()
    loaded = tf.saved_model.load(out)
    (actual,) = loaded.signatures["serving_default"](tf.constant(x)).values()
    assert 1e-4 < error(model(x), actual) < 0.04
    if exported:
        np.testing.assert_array_equal(loaded.serve(x), actual)
        assert "PASS" in cli("compare", source, out, *calibration, *INT8)


def test_variables_that_stay_live_keep_their_values(calibration, tmp_path):
    module = write_saved_model(tmp_path / "in")
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out", "--freeze", *INT8, *calibration)
    loaded, x = tf.saved_model.load(tmp_path / "out"), data(2, 7, 6, 5)
    assert 1e-4 < error(module.predict(x)["y"], loaded.predict(x)["y"]) < 0.03
    assert loaded.count(2.0)["calls"] == 2 and loaded.w.shape == module.w.shape


def test_compare_has_a_gate(calibration, tmp_path):
    source, out, report = write_frozen(tmp_path / "in.pb"), tmp_path / "out.pb", tmp_path / "r.json"
    cli("rewrite", source, "-o", out, *INT8, *calibration, "--max-error", 0.1)
    assert "top-1 agreement" in cli("compare", source, out, "--json", report)
    found = json.loads(report.read_text())["checks"][0]["difference"]
    assert (
        1e-4 < found["relative_l2"] < 0.05
        and found["cosine"] > 0.99
        and found["top1_agreement"] > 0.8
    )
    output = cli("compare", source, out, "--max-error", 1e-4, "--min-cosine", 1, status=1)
    assert "relative L2 error" in output and "less than 1" in output


def test_the_gate_on_single_outputs():
    expected = np.float32([[1, 2], [4, 3]])
    assert "top-1 agreement 0.5" in Gate(1, min_top1=0.9).judge(expected, np.sort(expected)).problem
    assert "NaN" in Gate(1).judge(expected, expected * [np.float32("nan"), np.float32(1)]).problem
    assert "shape" in Gate(1).judge(expected, expected[0]).problem
    tokens = np.arange(10)
    assert Gate(0.2).judge(tokens, tokens.clip(1)).problem is None
    assert "differs 0.3" in Gate(0.2).judge(tokens, tokens.clip(3)).problem


def test_explain_draws_the_regions_and_bench_accepts_the_error(calibration, tmp_path):
    source, page = write_frozen(tmp_path / "in.pb"), tmp_path / "page.html"
    output = cli("explain", source, *INT8, *calibration, "--html", page)
    assert "int8 product" in output and "ms saved" in output
    assert page.read_text().count('class="region"') == 2
    assert "Speed-up" in cli("bench", source, *INT8, *calibration, "--rounds", 1)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, x: np.save(path, x.astype(np.float64)),
        lambda path, x: np.save(path, np.asfortranarray(x)),
        lambda path, x: np.save(path, x.reshape(3, 4, 7, 6, 5)),
    ],
)
def test_each_form_of_a_file_gives_the_same_model(save, tmp_path):
    source, x, models = write_frozen(tmp_path / "in.pb"), data(12, 7, 6, 5), []
    for i, write in enumerate([np.save, save]):
        write(tmp_path / f"{i}.npy", x)
        out = tmp_path / f"{i}.pb"
        cli("rewrite", source, "-o", out, *INT8, "--calibration", tmp_path / f"{i}.npy")
        models.append(out.read_bytes())
    assert models[0] == models[1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.zeros((0, 7, 6, 5))}, "no calibration samples"),
        ({"x": np.zeros((3, 7, 6, 5))}, "constant"),
        ({"x": np.full((3, 7, 6, 5), np.nan)}, "NaN"),
        ({"x": data(3, 7, 6, 4)}, "has shape [1, 7, 6, 4]"),
        ({"a": data(3), "b": data(3)}, "no array 'x'"),
        (None, "not a .npy or .npz file"),
    ],
)
def test_bad_samples_write_nothing(arrays, message, tmp_path):
    source, path, out = write_frozen(tmp_path / "in.pb"), tmp_path / "s.npz", tmp_path / "out.pb"
    np.savez(path, **arrays) if arrays else path.write_text("1, 2, 3")
    assert message in cli("rewrite", source, "-o", out, *INT8, "--calibration", path, status=2)
    assert not out.exists()


def test_options_that_do_not_go_together(calibration, tmp_path):
    command = ["rewrite", write_frozen(tmp_path / "in.pb"), "-o", tmp_path / "out.pb"]
    assert "needs calibration" in cli(*command, *INT8, "--max-error", 0.1, status=2)
    assert "int8, int4 and bfloat16" in cli(*command, *calibration, status=2)
    cli(*command[:3], calibration[1], "--force", *INT8, *calibration, status=2)
