"""Environments for the tests marked `wheel`, which need `make wheel` and what that installs."""

import os
import shutil
import sys

from serving_helpers import ROOT, run

TOOLS = ROOT / "build/tools/bin"


def wheel():
    (found,) = (ROOT / "dist").glob("*.whl")
    return found


def program(name):
    path = shutil.which(name)
    assert path, f"these tests need {name}"
    return path


def from_conda_forge(name, *packages):
    """The folder stays for the next run."""
    if not (prefix := ROOT / "build/conda" / name).exists():
        run(program("micromamba"), "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages)
    return prefix


class Venv:
    """A new virtual environment, which is removed at the end of a `with` for its size."""

    def __init__(self, folder, *packages):
        self.folder, self.python = folder, folder / "bin/python"
        run(sys.executable, "-m", "venv", folder)
        if packages:
            self.uv_install(*packages)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        shutil.rmtree(self.folder)

    def uv_install(self, *arguments):
        run(TOOLS / "uv", "pip", "install", "--python", self.python, *arguments)

    def run(self, *command, cwd=None, **environment):
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return run(*command, cwd=cwd or self.folder, env=os.environ | {"PATH": path} | environment)

    def tensorflows(self):
        found = self.folder.glob("lib/*/site-packages/tensorflow*.dist-info")
        return [path.name.partition("-")[0] for path in found]

    def check(self, **environment):
        """The main job works, with no compiler or other program on the path."""
        environment["PATH"] = str(self.folder / "bin")
        said = self.run(self.python, "-m", "tf_mkl_passes", "doctor", **environment)
        assert said.count("available, self-check passed") == 3, said
        example = self.run("/bin/sh", "-c", f"python {ROOT}/examples/enable.py 2>&1", **environment)
        assert "_MklBlockedConv" in example
