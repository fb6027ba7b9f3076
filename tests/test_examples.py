"""The examples and the generated page. test_serving.py runs the one in C."""

import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
LAUNCHERS = {"plain_keras.py": ["tf-mkl-passes", "run", "--report"], "serving.sh": ["bash"]}


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.*")} - {"serve.c"}))
@pytest.mark.slow
def test_example(name, tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [*LAUNCHERS.get(name, ["python"]), EXAMPLES / name]
    environment = {**os.environ, "PATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "runs on stock" not in done.stderr
    # The native target leaves live filters stock.
    assert "_Mkl" in done.stdout + done.stderr or "target native" in done.stdout


def test_the_page_of_ops_is_up_to_date():
    docs = EXAMPLES.with_name("docs")
    generated = runpy.run_path(str(docs / "make_ops.py"))["page"]()
    assert (docs / "ops.md").read_text(encoding="utf-8") == generated, "run `make docs`"


def test_an_installed_copy_gets_every_package():
    root = Path(__file__).parents[1]
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (path.parent for path in root.glob("tf_mkl_passes/**/__init__.py"))
    assert {".".join(folder.relative_to(root).parts) for folder in folders} <= {*listed}
