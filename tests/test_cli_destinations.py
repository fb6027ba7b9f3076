"""No command harms an input, and a write that does not finish leaves things as they were."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from cli_helpers import cli, write_frozen, write_saved_model, write_v1
from helpers import data

from tf_mkl_passes import Error
from tf_mkl_passes.calibration import samples
from tf_mkl_passes.models import model_files, saving, staging

gfile = tf.io.gfile


def snapshot(root="."):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {path: content(path) for path in Path(root).rglob("*")}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_frozen(folder / "my g.pb")
    write_saved_model(folder / "model")
    write_v1(folder / "v1", folder / "ckpt")
    np.savez(folder / "x.npz", x=data(1, 7, 6, 5))
    (folder / "c.toml").write_text('layout = "nhwc"')
    return folder


@pytest.fixture(autouse=True)
def files(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def aliases():
    os.link("my g.pb", "hard.pb")
    os.link("model/variables/variables.index", "hard.index")
    os.symlink("my g.pb", "soft.pb")
    os.symlink(".", "here")
    os.symlink("model/variables", "deep")
    os.symlink("model/new", "dangling")
    os.symlink("r.json", "r.link")
    os.mkfifo("pipe")
    # One model keeps its checkpoint in another's folder, and one is reached through that folder.
    shutil.copytree("model", "store")
    shutil.copytree("model", "linked", ignore=lambda *_: ["variables"])
    os.symlink("../store/variables", "linked/variables")
    os.symlink("../model", "store/hop")
    os.symlink("store/hop", "far")


G = "my g.pb"
INPUT, OTHER = "inside the input", "the other output"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rewrite", G, "-o", "hard.pb"], INPUT),
        (["rewrite", G, "-o", "soft.pb"], INPUT),
        (["rewrite", "soft.pb", "-o", G], INPUT),
        (["rewrite", G, "-o", f"here/{G}"], INPUT),
        (["rewrite", G, "-o", "file://{cwd}/my%20g.pb"], INPUT),
        (["rewrite", "file://localhost{cwd}/my g.pb", "-o", G], INPUT),
        (["rewrite", "model", "-o", "deep/../saved_model.pb"], INPUT),
        (["rewrite", "model/saved_model.pb", "-o", "deep"], INPUT),
        (["rewrite", "model", "-o", "dangling"], INPUT),
        (["rewrite", "linked", "-o", "store"], INPUT),
        (["rewrite", "far", "-o", "store"], INPUT),
        (["rewrite", "ckpt.meta", "-o", "ckpt.index"], INPUT),
        (["rewrite", G, "--config", "c.toml", "-o", "c.toml"], INPUT),
        (["rewrite", "ram://a/g.pb", "-o", "ram://a//./g.pb"], INPUT),
        (["rewrite", "ram://a/model", "-o", "ram://a"], INPUT),
        (["rewrite", G, "-o", "pipe"], "a device or a pipe"),
        (["rewrite", G, "-o", ""], "empty"),
        (["explain", G, "--html", "hard.pb"], INPUT),
        (["explain", "model", "--json", "hard.index"], INPUT),
        (["explain", G, "--json", "r.json", "--html", "here/r.json"], OTHER),
        (["explain", G, "--json", "model"], "names a folder"),
        (["explain", G, "--json", "nowhere/r.json"], "no folder"),
        (["compare", G, "--inputs", "x.npz", "--junit", "x.npz"], INPUT),
        (["compare", "v1", "model", "--json", "model/assets/model.txt"], INPUT),
        (["compare", G, "--json", "r.json", "--junit", "r.link"], OTHER),
        (["bench", "ckpt.meta", "--json", "ckpt.data-00000-of-00001"], INPUT),
        (["bench", "v1", "model", "--json", "model/saved_model.pb"], INPUT),
        (["analyze", G, "--size", "2", "--html", "soft.pb"], INPUT),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_refused_before_any_work(aliases, monkeypatch, arguments, message):
    monkeypatch.delattr(model_files, "open_model")
    before = snapshot()
    arguments = [argument.format(cwd=os.getcwd()) for argument in arguments]
    (line,) = cli(*arguments, *["--force"] * ("-o" in arguments), status=2).splitlines()
    assert message in line and snapshot() == before


def test_the_current_folder_is_not_replaced(monkeypatch):
    monkeypatch.chdir("v1")
    assert "current folder" in cli("rewrite", "../model", "-o", ".", "--force", status=2)


def test_read_only_places_are_refused(monkeypatch):
    Path("r.json").touch()
    for locked in ("r.json", "."):
        monkeypatch.setattr(os, "access", lambda path, mode, locked=locked: path != locked)
        assert "read-only" in cli("explain", G, "--json", "r.json", status=2)


def test_a_link_that_loops_in_a_model():
    os.symlink("..", "model/assets/up")
    assert "link to a folder that holds it" in cli("rewrite", "model", "-o", "out", status=2)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_force_removes_links_and_not_their_targets(monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda a, b: False)
    os.mkdir("out")
    Path("out/saved_model.pb").touch()
    for link, target in {"out/variables": "../model/variables", "to-v1": "v1", "gone": "?"}.items():
        os.symlink(target, link)
    before = snapshot("model"), snapshot("v1"), sorted(os.listdir())
    assert "--force" in cli("rewrite", "model", "-o", "gone", status=2)
    for output in ("out", "to-v1/", "gone"):
        cli("rewrite", "model", "-o", output, "--force")
        assert Path(output, "variables/variables.index").is_file() and not Path(output).is_symlink()
    assert (snapshot("model"), snapshot("v1"), sorted(os.listdir())) == before


def test_a_report_keeps_its_mode_and_can_go_to_a_pipe():
    Path("r.json").touch(0o600)
    reading, writing = os.pipe()
    cli("analyze", G, "--size", "1", "--json", "r.json", "--html", os.devnull)
    cli("analyze", G, "--size", "1", "--json", f"/dev/fd/{writing}")
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == Path("r.json").read_text() != ""
    assert os.stat("r.json").st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("source", "output"), [("model", "v1"), (G, "x.npz"), (None, "x.npz")])
def test_a_full_disk(source, output):
    model, before = source and model_files.read_model(source), snapshot()
    url, limits = Path(output).resolve().as_uri(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(Error, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            saving.save_model(model, url) if model else saving.write_report(url, "x" * 200)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot() == before


@pytest.mark.parametrize("source", [G, "model"])
def test_a_url_whose_name_starts_another(source, tmp_path):
    root = f"ram://{tmp_path.name}"
    cli("rewrite", source, "-o", f"{root}/out.old")
    before = model_files.read_model(f"{root}/out.old").proto
    for options in ([], ["--force"]):
        cli("rewrite", f"{root}/out.old", "-o", f"{root}/out", "--freeze", *options)
    assert "--force" in cli("rewrite", source, "-o", f"{root}/out", status=2)
    assert model_files.read_model(f"{root}/out.old").proto == before
    assert model_files.read_model(f"{root}/out").kind == type(before).__name__
    assert sorted(gfile.listdir(root)) == ["out", "out.old"]


def test_an_object_store_that_fails_at_any_step(monkeypatch, tmp_path):
    root, rename, calls = f"ram://{tmp_path.name}", gfile.rename, []

    def objects():
        found = [
            gfile.join(folder, name) for folder, _, names in gfile.walk(root) for name in names
        ]
        return gfile.listdir(root), {file: gfile.GFile(file, "rb").read() for file in found}

    def failing(*args, **options):
        calls.append(args)
        if len(calls) == step:
            raise tf.errors.UnavailableError(None, None, "the store is down")
        rename(*args, **options)

    saving.save_model(model_files.read_model("v1"), f"{root}/out")
    before, model = objects(), model_files.read_model("model")
    monkeypatch.setattr(gfile, "rename", failing)
    for step in range(1, 10):  # four old files leave, and five new ones arrive
        calls.clear()
        with pytest.raises(Error, match="the store is down"):
            saving.save_model(model, f"{root}/out")
        assert objects() == before, step
    saving.save_model(model, f"{root}/out")
    assert model_files.read_model(f"{root}/out").proto == model.proto
    assert objects()[0] == ["out"] and len(objects()[1]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_in_the_middle_of_a_write(number):
    script = f"""
        import signal
        from tf_mkl_passes.cli import main
        from tf_mkl_passes.models import saving
        signal.signal(signal.SIGINT, signal.default_int_handler)
        saving._fingerprint = lambda folder: signal.raise_signal({int(number)})
        main(["rewrite", "model", "-o", "v1", "--force"])
    """
    old, names = snapshot("v1"), sorted(os.listdir())
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert done.returncode == -number and b"Traceback" not in done.stderr
    assert snapshot("v1") == old
    if number == signal.SIGKILL:
        cli("rewrite", "model", "-o", "v1", "--force")
    assert sorted(os.listdir()) == names


def test_a_writer_leaves_another_that_is_still_at_work():
    with staging.staged("r.txt") as slow:
        Path(slow).write_text("slow")
        saving.write_report("r.txt", "quick")
    assert Path("r.txt").read_text() == "slow"


def test_a_result_that_cannot_be_loaded_is_not_written(tmp_path, monkeypatch):
    save = saving.save_model

    def with_a_dangling_input(model, *args, **options):
        model.proto.node.add(name="orphan", op="Identity", input=["nowhere"])
        save(model, *args, **options)

    monkeypatch.setattr(saving, "save_model", with_a_dangling_input)
    output = cli("rewrite", write_frozen(tmp_path / "in.pb"), "-o", tmp_path / "out.pb", status=2)
    assert "could not be loaded" in output and not (tmp_path / "out.pb").exists()


@pytest.mark.blocked
def test_a_full_disk_during_calibration_is_a_plain_error(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", data(4, 7, 6, 5))
    model = write_frozen(tmp_path / "in.pb")
    monkeypatch.setattr(samples.tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    options = "--precision", "int8", "--calibration", tmp_path / "x.npy"
    output = cli("rewrite", model, "-o", tmp_path / "out.pb", *options, status=2)
    assert "No space left" in output and "Traceback" not in output
