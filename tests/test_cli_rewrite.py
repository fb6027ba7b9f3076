import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli, frozen_graph, keras_model, write_frozen, write_saved_model, write_v1
from helpers import assert_same, data, python, run_graph, weights

from tf_mkl_passes.models import model_files, needs, saving

X = (2, 7, 6, 5)


def ops_in(path):
    return [node.op for node in model_files.read_model(str(path)).nodes()]


def contents(folder):
    """Without the note, which test_serving.py checks."""
    files = [p for p in folder.rglob("*") if p.is_file() and p != folder / needs.NOTE_FILE]
    return {p.relative_to(folder): p.read_bytes() for p in files}


@pytest.mark.parametrize(
    "encode",
    [
        lambda g: g.SerializeToString(),
        lambda g: str(g).encode(),
        lambda g: ("# a comment\n" + str(g)).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["binary", "text", "text from Windows"],
)
@pytest.mark.parametrize("output", ["out.pb", "out.pbtxt"])
def test_graph_def(tmp_path, encode, output, target):
    graph_def, source, out = frozen_graph(), tmp_path / "[bold] in.pb", tmp_path / output
    source.write_bytes(encode(graph_def))
    summary = cli("rewrite", source, "-o", out, "--target", target)
    assert ("import tf_mkl_passes" in summary) == (target == "blocked")
    assert out.read_bytes().startswith(b"node {") == (output == "out.pbtxt")
    assert "Conv2D" not in ops_in(out)
    feeds, result = {"x:0": data(*X)}, model_files.read_model(str(out)).proto
    assert_same(run_graph(graph_def, "y:0", feeds), run_graph(result, "y:0", feeds))


def test_named_outputs(tmp_path):
    cli(
        "rewrite",
        write_frozen(tmp_path / "in.pb"),
        "-o",
        tmp_path / "out.pb",
        "--outputs",
        "first:0, second",
    )
    assert "Sin" not in ops_in(tmp_path / "out.pb")


@pytest.mark.parametrize("spelling", ["", "/", "/saved_model.pb"])
@pytest.mark.parametrize("freeze", [[], ["--freeze"]])
@pytest.mark.blocked
def test_saved_model_keeps_everything(tmp_path, spelling, freeze):
    source, out, x = tmp_path / "in", tmp_path / "out", tf.constant(data(*X))
    module = write_saved_model(source)
    before = contents(source)
    cli("rewrite", f"{source}{spelling}", "-o", out, *freeze)
    assert contents(source) == before
    changed = {str(name) for name, content in contents(out).items() if before[name] != content}
    assert changed == {"saved_model.pb", "fingerprint.pb"} and contents(out).keys() == before.keys()
    assert "Conv2D" not in ops_in(out)

    loaded, expected = tf.saved_model.load(str(out)), module.predict(x)
    assert_same(expected, loaded.signatures["serving_default"](x))
    assert [loaded.signatures["count"](tf.constant(2.0))["calls"] for _ in range(2)] == [2, 4]
    for each in (module, loaded):
        each.w.assign(each.w * -1)
    assert_same(expected if freeze else module.predict(x), loaded.predict(x))


def test_the_same_bytes_each_time_and_nothing_changes_the_second_time(tmp_path):
    write_saved_model(tmp_path / "in")
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "a", "--freeze")
    script = "from tf_mkl_passes.cli import main; main()"
    python(script, "rewrite", tmp_path / "in", "-o", tmp_path / "b", "--freeze", PYTHONHASHSEED="7")
    cli("rewrite", tmp_path / "a", "-o", tmp_path / "c", "--freeze")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


def test_a_saved_model_that_the_python_loader_cannot_open(tmp_path):
    write_saved_model(tmp_path / "in")
    model = model_files.read_model(str(tmp_path / "in"))
    model.meta_graphs[0].object_graph_def.nodes[0].slot_variables.add(
        original_variable_node_id=1, slot_name="m", slot_variable_node_id=2
    )
    (tmp_path / "in/saved_model.pb").write_bytes(model.proto.SerializeToString())
    with pytest.raises(AttributeError):
        tf.saved_model.load(str(tmp_path / "in"))
    assert "PASS" in cli("compare", tmp_path / "in", "--freeze")


@pytest.mark.blocked
def test_tensorflow_1_models(tmp_path):
    write_v1(tmp_path / "in", tmp_path / "ckpt")
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out", "--target", "native", "--freeze")
    metas = model_files.read_model(str(tmp_path / "out")).meta_graphs
    assert [list(meta.meta_info_def.tags) for meta in metas] == [["serve"], ["serve", "other"]]
    assert ops_in(tmp_path / "out").count("_MklNativeConv2D") == 2
    assert "PASS" in cli("compare", tmp_path / "in", tmp_path / "out")
    cli("rewrite", tmp_path / "ckpt.meta", "-o", tmp_path / "out.meta")
    assert "PASS" in cli("compare", tmp_path / "ckpt.meta", tmp_path / "out.meta")


@pytest.mark.parametrize(("suffix", "target"), [(".keras", "native"), (".h5", "auto")])
def test_a_keras_file_loads_in_a_fresh_process(tmp_path, suffix, target):
    model, x = keras_model(), data(*X)
    model.save(tmp_path / f"in{suffix}")
    cli("rewrite", tmp_path / f"in{suffix}", "-o", tmp_path / "out", "--target", target, "--freeze")
    assert not {"Conv2D", "MatMul"} & set(ops_in(tmp_path / "out"))
    np.save(tmp_path / "x.npy", x)
    script = f"""
        import sys, numpy as np, tensorflow as tf
        {"import tf_mkl_passes" if target == "auto" else "sys.modules['tf_mkl_passes'] = None"}
        model = tf.saved_model.load(sys.argv[1] + "/out")
        np.save(sys.argv[1] + "/y.npy", model.serve(np.load(sys.argv[1] + "/x.npy")))
    """
    python(script, tmp_path)
    assert_same(model(x), np.load(tmp_path / "y.npy"))


def test_keras_safe_mode(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * 2)]).save(
        tmp_path / "in.keras"
    )
    assert "safe mode" in cli("rewrite", tmp_path / "in.keras", "-o", tmp_path / "out", status=2)


@pytest.mark.blocked
def test_paths_go_through_gfile(tmp_path):
    write_saved_model(tmp_path / "in")
    cli("rewrite", tmp_path / "in", "-o", "ram://models/first")
    cli("rewrite", "ram://models/first", "-o", tmp_path / "back")
    assert contents(tmp_path / "back").keys() == contents(tmp_path / "in").keys()
    assert "Conv2D" not in ops_in(tmp_path / "back")


def test_force_and_what_it_will_not_replace(tmp_path):
    source, out = write_frozen(tmp_path / "in.pb"), tmp_path / "out.pb"
    out.write_text("precious")
    assert "--force" in cli("rewrite", source, "-o", out, status=2)
    assert out.read_text() == "precious"
    cli("rewrite", source, "-o", out, "--force")
    assert "Conv2D" not in ops_in(out)
    (tmp_path / "link.pb").symlink_to(source)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("precious")
    before = contents(tmp_path)
    for destination in (source, tmp_path / "link.pb", tmp_path, tmp_path / "notes"):
        cli("rewrite", source, "-o", destination, "--force", status=2)
    assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_old_output(tmp_path, monkeypatch):
    write_saved_model(tmp_path / "in")
    cli("rewrite", tmp_path / "in", "-o", tmp_path / "out")
    before = contents(tmp_path)

    def disk_full(folder):
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "_fingerprint", disk_full)
    assert "No space" in cli(
        "rewrite", tmp_path / "in", "-o", tmp_path / "out", "--force", status=2
    )
    assert contents(tmp_path) == before and sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.pb"], "does not exist"),
        (["empty.pb"], "is empty"),
        (["cut.pb"], "cut short"),
        (["picture.png"], "another kind of file"),
        (["bad.pbtxt"], "line 2"),
        (["folder"], "no saved_model.pb"),
        (["cut.keras"], "Keras cannot load"),
        (["cut.h5"], "Keras cannot load"),
        (["huge.pb"], "2 GB"),
        (["nope://bucket/model.pb"], "nope"),
        (["good.pb", "--outputs", "frist:0"], "did you mean 'first'"),
        (["good.pb", "--config", "bad.toml"], "did you mean 'layout'"),
        (["good.pb", "-o", "nowhere/out.pb"], "cannot write"),
        (["good.pb", "-o", "/proc/out.pb"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    good = write_frozen(tmp_path / "good.pb").read_bytes()
    files = {"empty.pb": b"", "picture.png": b"\x89PNG\r\n\x1a\n", "bad.toml": b"layuot = 1"}
    files |= {"bad.pbtxt": b"node {\n nmae: 'x' }"} | {
        f"cut.{end}": good[:999] for end in ("pb", "keras", "h5")
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "folder").mkdir()
    with open("huge.pb", "wb") as sparse:
        sparse.truncate(2**31)
    before = sorted(os.listdir())
    (line,) = cli("rewrite", "-o", "out", *arguments, status=2).splitlines()
    assert line.startswith("error: ") and message in line
    assert sorted(os.listdir()) == before


@pytest.mark.blocked
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_freezing_says_nothing_of_the_variable_that_holds_an_assets_path(precision, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    root, index = tf.Module(), tf.lookup.TextFileIndex
    columns = tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "labels.txt"), *columns)
    root.w, root.table = tf.Variable(tf.eye(64)), tf.lookup.StaticHashTable(lines, "?")
    root.call = tf.function(
        lambda x: root.table.lookup(tf.argmax(x @ root.w, 1)), [tf.TensorSpec([None, 64])]
    )
    tf.saved_model.save(root, tmp_path / "model", root.call)
    options = "--freeze", "--precision", precision
    output = cli("rewrite", tmp_path / "model", "-o", tmp_path / "fast", *options)
    assert "warning" not in output and "1 kernels replace" in output
    (tmp_path / "labels.txt").unlink()
    loaded = tf.saved_model.load(tmp_path / "fast")
    assert loaded.call(tf.eye(64)[2:5]).numpy().tolist() == [b"c", b"d", b"?"]


@pytest.mark.blocked
def test_a_custom_gradient_that_loses_its_tensors_does_not_keep_the_model_from_loading(tmp_path):
    """The gradient of tf.nn.silu captures its input, which is inside the fused kernel."""
    module, x = tf.Module(), tf.constant(data(3, 8))
    module.w = tf.Variable(weights(8, 8))
    module.fused = tf.function(lambda x: tf.nn.silu(x @ module.w) + 1, [tf.TensorSpec(x.shape)])
    odd = tf.custom_gradient(lambda x: (x, lambda dy: dy * x))
    module.alone = tf.function(lambda x: odd(tf.reverse(x, [0])), [tf.TensorSpec(x.shape)])
    tf.saved_model.save(module, tmp_path / "stock", module.fused.get_concrete_function())
    cli("rewrite", tmp_path / "stock", "-o", tmp_path / "fast", "--freeze")
    stored = tf.saved_model.load(tmp_path / "fast")

    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    assert_same(module.fused(x), stored.fused(x))
    assert_same(gradient(module.alone), gradient(stored.alone))
    with pytest.raises(LookupError):
        gradient(stored.fused)
