"""What the commands that run a model share."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from ..base.errors import Error
from . import common, rewriting

if TYPE_CHECKING:
    from ..base.report import Report
    from ..models.model_files import Model
    from ..verify.closeness import Gate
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
            "--unknown-size",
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
    path: str, rewritten_path: str | None, options: dict[str, Any], *, single_nodes: bool = False
) -> Iterator[tuple[Model, Model, Report | None]]:
    """The original and the rewritten model, both on disk, and the report if it was made here."""
    target = rewriting.choose_target(options, is_gated=True)
    from ..models import model_files, saving

    with common.open_whole(path) as original, tempfile.TemporaryDirectory() as folder:
        report, opener = None, common.open_whole if rewritten_path else model_files.open_model
        if rewritten_path is None:
            rewritten_path = os.path.join(folder, "rewritten")
            made, report = rewriting.rewritten(original, target, options, single_nodes=single_nodes)
            common.warn_of_live_variables(report)
            saving.save_model(made, rewritten_path)
        with opener(rewritten_path) as rewritten:
            if rewritten.kind != original.kind:
                raise Error(f"{path} is a {original.kind}, but {rewritten_path} a {rewritten.kind}")
            yield original, rewritten, report


def gate_for(original: Model, rewritten: Model, options: dict[str, Any]) -> Gate | None:
    """Returns the limits for a lower precision, or None if neither model has one or is given
    any."""
    from ..verify.closeness import Gate, precision_of

    by_element = options.get("rtol") is not None or options.get("atol")
    limits = {name: options.get(name) for name in ("min_cosine", "min_top1")}
    precision = None if by_element else precision_of(original, rewritten)
    gate = Gate.of(precision, common.config_of(options).max_error, **limits)
    if by_element and any(options[name] is not None for name in limits):
        raise Error("give --rtol and --atol, or --min-cosine and --min-top1, but not both kinds")
    return None if by_element else gate


def cases_for(
    original: Model, rewritten: Model, options: dict[str, Any], batch: int = 1
) -> list[Case]:
    """Returns the inputs to compare on.

    Without --inputs these are the calibration samples, since random numbers may be out of range.
    """
    from ..verify import inputs, sample_files

    if (path := options["calibration_path"]) and not options["inputs_path"]:
        found = sample_files.cases(path, original, options["outputs"], options["signature"], batch)
        return [next(group) for _, group in itertools.groupby(found, lambda case: case[0].name)]
    return inputs.cases(
        original,
        rewritten,
        **{key: options[key] for key in ("outputs", "signature", "inputs_path", "seed", "sizes")},
    )
