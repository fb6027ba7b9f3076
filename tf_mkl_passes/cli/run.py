"""`run` becomes a fresh interpreter, so the script behaves just as it does under `python`."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import click

from ..base.errors import Error
from . import common

_STARTUP = str(Path(__file__).absolute().with_name("startup"))


@click.command(context_settings={"allow_interspersed_args": False})
@common.target_options
@click.option("--report", is_flag=True, help="Print what is done to each graph.")
@click.argument("script", type=click.Path(exists=True, allow_dash=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(target: str, report: bool, script: str, arguments: list[str], **options: object) -> None:
    """Run a Python script with every graph rewritten. The exit status is the script's."""
    chosen = dataclasses.asdict(common.config_of(options))
    environment = _environment({"target": target, "config": chosen, "report": report})
    end_of_options = ["--"] if script.startswith("-") else []
    command = [sys.executable, *_interpreter_options(), *end_of_options, script, *arguments]
    if os.name != "posix" or sys.stdout is not sys.__stdout__:
        # There is no exec, or a program that captures our output called us and must live on.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _interpreter_options() -> list[str]:
    """Returns this interpreter's options, less those that would hide PYTHONPATH or `site`."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
    isolation = ["-s", "-P"] if sys.flags.isolated else []
    return [option for option in options if option not in ("-I", "-E", "-S")] + isolation


def _environment(settings: dict[str, object]) -> dict[str, str]:
    """One in which Python imports startup/sitecustomize.py, with what it needs to undo that."""
    if os.pathsep in _STARTUP:
        raise Error(f"run cannot work from a path with {os.pathsep!r} in it: call enable() instead")
    ignored = [n for n in os.environ if n.startswith("PYTHON") and sys.flags.ignore_environment]
    original = {name: os.environ.get(name) for name in ["PYTHONPATH", *ignored]}
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    paths = filter(None, [_STARTUP, environment.get("PYTHONPATH")])
    return environment | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TF_MKL_RUN": json.dumps(settings | {"environment": original}),
    }
