"""The command line: argument parsing and printing only. Private.

Commands import TensorFlow when they run, so that `--help` is quick.
"""

import logging
import os
import sys
import traceback
import warnings
from typing import Any

import click

from ..base.errors import Error, first_line
from .analyze import analyze
from .bench import bench
from .compare import compare
from .demo import demo
from .doctor import doctor
from .explain import explain
from .library_path import library_path
from .rewrite import rewrite
from .run import run
from .serve import serve

BAD_INPUT = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:  # Python's own status would say that outputs differ
            if isinstance(error, OSError) or hasattr(error, "error_code"):  # or TensorFlow's
                click.echo(f"error: {first_line(error)}", err=True)
            else:
                traceback.print_exc()
        sys.exit(BAD_INPUT)


@click.group(
    cls=_Commands,
    commands=[rewrite, compare, explain, analyze, bench, run, serve, demo, doctor, library_path],
)
@click.version_option(package_name="tf-mkl-passes")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Makes TensorFlow models faster on a CPU by rewriting them to fused kernels.

    Exit status: 0 success, 1 outputs differ, 2 bad input, bad usage or any other error.
    """
    if ctx.invoked_subcommand != "run":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
        warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
