"""Every fenced block of the README and the docs.

A snippet may use the names of the fixture `names`, and the files of `folder`. Those that start
processes or download are marked `wheel`, and run as a user's would, on an installed wheel.
"""

import dataclasses
import doctest
import re
import runpy
import shlex
import textwrap

import click
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same, conv, data, graph_of, image, rewritten, weights
from serving_helpers import ROOT, SHAPE, network, run
from wheel_helpers import Venv, wheel

import tf_mkl_passes as mkl
from tf_mkl_passes.cli import main
from tf_mkl_passes.kernels import plans
from tf_mkl_passes.ops.pooling import rules as pooling
from tf_mkl_passes.rewriting import patterns

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
_SHOW_REPORTS = """import logging, sys
logging.basicConfig(stream=sys.stdout)
logging.getLogger("tf_mkl_passes").setLevel(logging.INFO)
"""


@dataclasses.dataclass(frozen=True)
class Snippet:
    place: str
    language: str
    text: str

    @property
    def kind(self):
        if self.language == "python":
            return "download" if "from_pretrained" in self.text else "python"
        # A console block starts a server, which never ends, so only its options are checked.
        return {
            "console": "server",
            "sh": "shell",
            "yaml": "shell",
            "toml": "config",
            "": "output",
        }[self.language]

    @property
    def commands(self):
        if self.language == "console":
            return re.sub(r"(?m)^\$ ", "", self.text)
        steps = re.findall(r"- run: (.*)", self.text)
        return "\n".join(steps) if self.language == "yaml" else self.text


def snippets():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        blocks = list(_BLOCK.finditer(text))
        assert 2 * len(blocks) == text.count("```"), f"{page} has a fence that this cannot read"
        for block in blocks:
            line = text.count("\n", 0, block.start()) + 1
            yield Snippet(f"{page.name}:{line}", block[2], textwrap.dedent(block[3]))


def each(kinds, having=""):
    found = [s for s in snippets() if s.kind in kinds.split() and having in s.text]
    assert found
    return pytest.mark.parametrize("snippet", found, ids=lambda snippet: snippet.place)


@pytest.fixture
def names():
    model, x = network(), data(2, *SHAPE[1:])
    model.compile("sgd", "mse")
    layer = conv(8, 4)
    graph_def = graph_of(lambda: tf.identity(layer(image(x.shape)), name="logits"))
    wide = graph_of(lambda: conv(64, 64)(image((1, 56, 56, 64))))
    samples = [data(*x.shape) for _ in range(3)]
    return {
        **vars(patterns) | vars(pooling),  # what a file of rules imports
        **{"mkl": mkl, "tf": tf, "np": np, "keras": keras, "plans": plans},
        **{"model": model, "fn": layer, "x": x, "w": weights(3, 3, 8, 4), "b": data(4)},
        **{"samples": samples, "feed_dicts": [{"x:0": sample} for sample in samples]},
        "data": tf.data.Dataset.from_tensors((x, data(2, 40))),
        "graph_def": graph_def,
        "node_def": rewritten(wide).nodes("_MklBlockedConv")[0],
    }


@each("python")
@pytest.mark.blocked
@pytest.mark.slow
def test_python(snippet, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if snippet.text.startswith(">>>"):
        test = doctest.DocTestParser().get_doctest(snippet.text, names, snippet.place, None, 0)
        assert not doctest.DocTestRunner().run(test).failed
        return
    (path := tmp_path / "snippet.py").write_text(snippet.text, encoding="utf-8")
    try:
        made = runpy.run_path(str(path), {k: v for k, v in names.items() if k[:2] != "__"})
    finally:
        mkl.disable()
    # What a snippet only defines.
    if "test_model" in made:
        made["test_model"](mkl.testing.assert_same_outputs)
    if "def layer(" in snippet.text:
        assert_same(made["layer"].python_function(names["x"]), made["layer"](names["x"]))


@each("config")
def test_config(snippet, tmp_path):
    (path := tmp_path / "config.toml").write_text(snippet.text, encoding="utf-8")
    assert mkl.Config.load(path) != mkl.Config()


@each("shell server", having="tf-mkl-passes")
def test_the_options_of_a_command_exist(snippet):
    for line in re.findall(r"^tf-mkl-passes (.*)", snippet.commands.replace("\\\n", ""), re.M):
        name, *arguments = shlex.split(line, comments=True)
        command = main.commands[name]
        given, left, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert not left and all(p.name in given for p in command.params if p.required)


@pytest.fixture
def folder(tmp_path):
    (here := tmp_path / "work").mkdir()
    model = network()
    model.save(here / "model.keras")
    model.export(here / "model", verbose=False)
    (here / "MODEL").symlink_to("model")
    for name in ("samples", "other"):
        np.savez(here / f"{name}.npz", x=data(32, *SHAPE[1:]))
    data(*SHAPE).tofile(here / "input.f32")
    (here / "rules.py").write_text(
        "import tensorflow as tf, tf_mkl_passes as mkl\n"
        "rule = mkl.Rule('square', lambda x: x * x, lambda x: tf.square(x))\n"
    )
    for name in ("dist", "examples"):
        (here / name).symlink_to(ROOT / name)
    run("git", "clone", "-q", ROOT, here / "tf_mkl_passes")
    return here


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with Venv(tmp_path_factory.mktemp("venv"), wheel()) as venv:
        yield venv


def shell(venv, snippet, folder):
    """`make` runs in this checkout, where `make test` is held to one quick file."""
    script = f'make() {{ command make -C "$CHECKOUT" "$@"; }}\n{snippet.commands}'
    environment = {"CHECKOUT": str(ROOT), "PYTEST_ADDOPTS": "tests/test_config.py"}
    return venv.run("bash", "-euo", "pipefail", "-c", script, cwd=folder, **environment)


@each("shell")
@pytest.mark.wheel
@pytest.mark.timeout(3600)
def test_shell(snippet, folder, installed, tmp_path):
    if "pip install" not in snippet.text:
        assert shell(installed, snippet, folder)
        return
    beside_cpu = "--no-deps" in snippet.text
    with Venv(tmp_path / "venv", *["tensorflow-cpu"] * beside_cpu) as venv:
        shell(venv, snippet, folder)
        assert venv.tensorflows() == ["tensorflow_cpu" if beside_cpu else "tensorflow"]
        venv.check()


@each("download")
@pytest.mark.wheel
@pytest.mark.timeout(3600)
def test_python_that_downloads(snippet, tmp_path):
    (path := tmp_path / "snippet.py").write_text(_SHOW_REPORTS + snippet.text, encoding="utf-8")
    more = ["keras-hub==0.32.0", "keras==3.15.1"] if "keras_hub" in snippet.text else []
    with Venv(tmp_path / "venv", f"{wheel()}[hf]", *more) as venv:
        assert "_Mkl" in venv.run(venv.python, path)
