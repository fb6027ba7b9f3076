"""The op library away from Python, and what a stored model says that it needs."""

import shutil
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf
from cli_helpers import cli, write_frozen
from conftest import NATIVE_ONLY
from helpers import assert_same, check, data, python, v1
from serving_helpers import Stored, build_server, run

import tf_mkl_passes as mkl
from tf_mkl_passes.kernels import loader
from tf_mkl_passes.models.needs import NOTE_ATTRIBUTE, NOTE_FILE

blocked = pytest.mark.blocked
NO_OPS = "-"  # the program then never calls TF_LoadLibrary


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Stored.write(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return [build_server(tmp_path_factory.mktemp("server") / "serve")]


@pytest.fixture
def copy(tmp_path):
    library = Path(cli("library-path").strip())
    assert str(library) == mkl.library_path()
    folder = shutil.copytree(library.parent, tmp_path / "some where")
    yield folder / library.name
    shutil.rmtree(folder)


@blocked
@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_c_program_serves_from_a_copy_of_the_folder(form, stored, server, copy):
    stored.check(server, copy, form)


@blocked
def test_only_a_native_model_does_without_the_library(stored, server):
    stored.check(server, NO_OPS, "native")
    done = stored.request(server, NO_OPS, "float32")
    assert done.returncode == 1 and b"Op type not registered '_Mkl" in done.stderr


@blocked
@pytest.mark.parametrize("form", ["float32", "int8"])
def test_a_program_that_loads_no_library_gets_it_by_ld_preload(form, stored, server):
    preload = cli("library-path", "--preload").strip()
    # A container's entry point is often a shell, which has no TensorFlow.
    shell = ["/bin/sh", "-c", 'exec "$@"', "sh", *server]
    stored.check(shell, NO_OPS, form, LD_PRELOAD=preload)


@blocked
def test_a_failure_to_preload_stops_the_program(stored, server, tmp_path):
    alone = shutil.copy(cli("library-path", "--preload").strip(), tmp_path)
    done = stored.request(server, NO_OPS, "native", LD_PRELOAD=alone)
    assert done.returncode == 1 and b"cannot preload" in done.stderr and not done.stdout


@blocked
@pytest.mark.variables
def test_doctor_says_what_the_stock_server_may_lack(stored, tmp_path):
    def finding(model):
        return next(x for x in cli("doctor", model).splitlines() if "model_server" in x)

    assert finding(stored.folder / "model").endswith("should load it as it is")
    assert finding(stored.folder / "float32").endswith("in LD_PRELOAD")
    assert "only if it has TensorFlow's own oneDNN" in finding(stored.folder / "native")
    root = tf.Module()
    root.table = tf.Variable(data(50, 4))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def embed(words):
        return tf.gather(root.table, tf.strings.to_hash_bucket_fast(words, 50))

    tf.saved_model.save(root, tmp_path / "model", embed)
    cli("rewrite", tmp_path / "model", "-o", tmp_path / "live")
    cli("rewrite", tmp_path / "model", "-o", tmp_path / "frozen", "--freeze")
    assert "functions for variables" in finding(tmp_path / "live")
    assert "FarmHash" in finding(tmp_path / "frozen")
    assert "for variables" not in finding(tmp_path / "frozen")
    (config := tmp_path / "config.toml").write_text('remove_ops = ["ResourceGather", "GatherV2"]')
    cli("rewrite", tmp_path / "model", "-o", tmp_path / "plain", "--config", config)
    assert "only if" not in finding(tmp_path / "plain")


@blocked
def test_a_failure_to_load_is_the_status_of_the_call(stored, server, copy):
    def complaint(**environment):
        done = stored.request(server, copy, "float32", **environment)
        assert done.returncode == 1
        return done.stderr.decode().splitlines()[-1]

    assert "/no/such, which is not a file" in complaint(TF_MKL_LIBDNNL="/no/such")
    copy.with_name("libtf_mkl_openmp.so").unlink()
    assert "libtf_mkl_openmp.so: cannot open" in complaint()
    copy.with_name("libtf_mkl_onednn.so").unlink()
    assert "copy the op library's whole folder" in complaint()


@pytest.mark.skipif(not NATIVE_ONLY, reason="needs a TensorFlow with a _MklToTf of its own")
def test_a_tensorflow_that_is_too_old_is_named_as_the_reason(server):
    command = [*server, mkl.library_path(), "model", "x", "y", "1"]
    done = subprocess.run(command, env={}, capture_output=True, text=True)
    assert done.returncode == 1 and "TensorFlow that is too old" in done.stderr


@blocked
def test_a_second_copy_is_refused_and_the_first_goes_on(copy):
    """Also with a libgomp in the global scope, whose threads oneDNN must not start."""
    script = """
        import ctypes, os, sys, pytest, tensorflow as tf
        ctypes.CDLL("libgomp.so.1", os.RTLD_GLOBAL)
        tf.config.threading.set_intra_op_parallelism_threads(3)
        tf.load_op_library(sys.argv[1])
        with pytest.raises(tf.errors.OpError, match="registered already, by another copy"):
            tf.load_op_library(sys.argv[2])
        from helpers import ONEDNN, check, conv, data
        from tf_mkl_passes.kernels import plans
        layer, x = conv(16, 32), data(2, 40, 40, 16)
        check(layer, x)
        before = len(os.listdir("/proc/self/task"))
        check(layer, x, config=ONEDNN)
        print(len(os.listdir("/proc/self/task")) - before, plans.runs()["onednn"])
    """
    assert python(script, mkl.library_path(), copy, OMP_NUM_THREADS="4").split() == ["0", "1"]


def test_the_library_exports_nothing_and_needs_only_the_system():
    assert not run("nm", "--dynamic", "--defined-only", mkl.library_path())
    system = {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++", "ld-linux-x86-64"}
    files = {path.stem: path for path in Path(mkl.library_path()).parent.glob("*.so")}
    for path in files.values():
        lines = [line.split() for line in run("objdump", "-p", path).splitlines()]
        needed = {line[1].split(".")[0] for line in lines if line[:1] == ["NEEDED"]}
        assert needed <= system | files.keys(), path
    names = run("nm", "--dynamic", "--defined-only", files["libtf_mkl_onednn"]).split()
    assert {name[:7] for name in names if "dnnl" in name} == {"tf_mkl_"}


def test_without_a_library_its_path_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "_FOLDER", tmp_path)
    assert "was not built" in cli("library-path", status=2)


@blocked
def test_a_saved_model_has_a_note_and_doctor_agrees(stored, tmp_path):
    note = (stored.folder / "int8" / NOTE_FILE).read_text()
    said = cli("doctor", stored.folder / "int8")
    for text in (note, said):
        assert all(part in text for part in ("TF_LoadLibrary", "library-path", "_MklNarrowConv"))
    assert "each of its ops is registered" in said and "serving_default_x:0 (float32" in said
    cli("rewrite", stored.folder / "int8", "-o", tmp_path / "again")
    assert (tmp_path / "again" / NOTE_FILE).read_text() == note
    assert not (stored.folder / "native" / NOTE_FILE).exists()
    assert "Needs: only TensorFlow, in a build with" in cli("doctor", stored.folder / "native")
    assert "Needs: only TensorFlow\n" in cli("doctor", stored.folder / "model")


@blocked
def test_a_graph_has_a_note_and_doctor_finds_what_is_missing(tmp_path, monkeypatch):
    path = tmp_path / "out.pb"
    cli("rewrite", write_frozen(tmp_path / "in.pb"), "-o", path)
    graph_def = v1.GraphDef.FromString(path.read_bytes())
    (noted,) = [node for node in graph_def.node if NOTE_ATTRIBUTE in node.attr]
    assert b"import tf_mkl_passes" in noted.attr[NOTE_ATTRIBUTE].s
    with tf.Graph().as_default():
        tf.import_graph_def(graph_def)

    noted.op = "_MklOfTomorrow"
    path.write_bytes(graph_def.SerializeToString())
    assert "nothing registers _MklOfTomorrow; a later tf_mkl_passes" in cli("doctor", path)
    absent = loader.OpLibrary(problem="it was not built")
    monkeypatch.setattr("tf_mkl_passes.verify.health.op_library", lambda: absent)
    assert "it cannot load: it was not built" in cli("doctor", path)
    assert "does not exist" in cli("doctor", tmp_path / "none", status=2)


@blocked
def test_a_live_table_is_read_by_a_kernel_only_where_tensorflow_allows_it():
    reaches = loader.op_library().reaches_variables
    assert reaches == (not tf.__version__.startswith(("2.20", "2.21")))
    table, ids = tf.Variable(data(50, 8)), tf.constant([[1, 7, 7], [0, 49, 3]])

    def bags(ids):
        return tf.concat([tf.reduce_sum(tf.gather(table, i), 1) for i in (ids, 49 - ids)], 1)

    lookups = check(bags, ids).nodes("_MklLookup")
    assert any(node.attr["num_variables"].i for node in lookups) == reaches
    assert check(bags, ids, freeze=True).ops["_MklLookup"]

    @tf.function
    def read():
        attrs = {"N": v1.AttrValue(i=1), "T": v1.AttrValue(type="DT_FLOAT")}
        handle = tf.identity(table.handle)
        return handle.graph.create_op("_MklReadTables", [handle], name="read", attrs=attrs).outputs[
            0
        ]

    if reaches:
        assert_same(table.numpy(), read())
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="cannot reach a variable"):
            read()
