from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from .._errors import Error
from . import common

if TYPE_CHECKING:
    from ..frontends.model_files import Model
    from ..verify.inputs import Case


def running_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option(
            "--inputs",
            "inputs_path",
            metavar="X.npz",
            help="Inputs as .npz or .npy. By default they are generated.",
        ),
        click.option(
            "--size",
            "sizes",
            type=click.IntRange(0),
            multiple=True,
            help="A size for unknown dimensions; may be repeated.",
        ),
        click.option("--seed", type=click.IntRange(0), default=0, show_default=True),
        click.option("--signature", metavar="NAME", help="Run only this signature."),
        click.option(
            "--timeout",
            type=click.FloatRange(0, 1e6, min_open=True),
            default=300,
            show_default=True,
            help="Seconds for each load or run.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextlib.contextmanager
def model_pair(
    path: str, rewritten_path: str | None, options: dict[str, Any]
) -> Iterator[tuple[Model, Model]]:
    """The original and the rewritten model, both on disk."""
    target = common.choose_target(options["target"], options["config"])
    from ..frontends import model_files, offline, saving

    with model_files.open_model(path) as original, tempfile.TemporaryDirectory() as folder:
        if rewritten_path is None:
            rewritten_path = os.path.join(folder, "rewritten")
            made, _ = offline.rewrite_model(original, target, options["outputs"], options["freeze"])
            saving.save_model(made, rewritten_path)
        with model_files.open_model(rewritten_path) as rewritten:
            if rewritten.kind != original.kind:
                raise Error(f"{path} is a {original.kind}, but {rewritten_path} a {rewritten.kind}")
            yield original, rewritten


def cases_for(original: Model, rewritten: Model, options: dict[str, Any]) -> list[Case]:
    from ..verify import inputs

    return inputs.cases(
        original,
        rewritten,
        **{key: options[key] for key in ("outputs", "signature", "inputs_path", "seed", "sizes")},
    )


@click.command()
@click.argument("model")
@click.argument("rewritten", required=False)
@common.rewriting_options
@running_options
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    help="Allowed error, as a share of the largest reference magnitude.  [default: 1e-4]",
)
@click.option("--atol", type=click.FloatRange(0), default=0.0, help="Allowed error on top of that.")
@click.option("--allow-unchanged", is_flag=True, help="Pass even if nothing was rewritten.")
@common.json_option
@click.option("--junit", "junit_path", metavar="F", help="Write the result as JUnit XML.")
def compare(
    model: str, rewritten: str | None, json_path: str | None, junit_path: str | None, **options: Any
) -> None:
    """Check that a rewritten model gives stock TensorFlow's outputs.

    Without REWRITTEN, MODEL is rewritten first.
    """
    with model_pair(model, rewritten, options) as pair:
        from ..frontends.saving import write_report
        from ..verify import compare as comparing

        settings = comparing.Settings(
            *(options[key] for key in ("rtol", "atol", "timeout", "allow_unchanged"))
        )
        result = comparing.compare(*pair, cases_for(*pair, options), settings)

    def row(check: comparing.Check) -> list[str]:
        found = check.difference
        errors = [
            f"{e:.2e}" if check.output else "" for e in (found.largest_error, found.relative_error)
        ]
        return [
            check.name,
            *errors,
            f"skipped: {check.skipped}" if check.skipped else found.problem or "ok",
        ]

    common.print_table(["output", ">largest error", ">relative", "result"], map(row, result.checks))
    if result.divergence:
        click.echo(f"The models diverge {result.divergence}")
    click.echo(f"{'PASS' if result.passed else 'FAIL'}: {result.rewritten_nodes} oneDNN nodes")
    common.write_json(json_path, result.to_dict())
    if junit_path:
        write_report(junit_path, result.to_junit())
    sys.exit(0 if result.passed else 1)
