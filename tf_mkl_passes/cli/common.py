"""Options and printing that several commands share."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..base.config import PRECISIONS, PROFILES, Config
from ..models import signals

if TYPE_CHECKING:
    from ..base.report import Report
    from ..models.model_files import Model


def _names(ctx: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    return [name.strip() for name in (text or "").split(",") if name.strip()] or None


def target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    targets = click.Choice(["auto", "blocked", "native"])
    profiles = "A profile (default, strict, recommender) or a TOML file."
    precision = "What convolutions and dense layers compute in.  [default: the config's]"
    command = click.option("--precision", type=click.Choice(PRECISIONS), help=precision)(command)
    command = click.option("--config", metavar="C", help=profiles)(command)
    return click.option("--target", type=targets, default="auto", show_default=True)(command)


def rewriting_options(command: Callable[..., Any]) -> Callable[..., Any]:
    outputs = click.option(
        "--outputs",
        metavar="a:0,b:0",
        callback=_names,
        help="Tensors to keep. By default, the signatures' or those that nothing reads.",
    )
    freeze = click.option("--freeze", is_flag=True, help="Turn variables into constants.")
    return target_options(outputs(freeze(tuning_options(command))))


def tuning_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options for the user's own rules, and for calibration."""
    options = [
        click.option(
            "--rules",
            "rules_path",
            metavar="R.py",
            type=click.Path(exists=True, dir_okay=False),
            help="Run this Python file, and apply the Rule objects at its top level.",
        ),
        click.option(
            "--calibration",
            "calibration_path",
            metavar="S.npz",
            help="Real inputs as .npz or .npy, along the first axis, for a lower precision.",
        ),
        click.option(
            "--max-error",
            metavar="E",
            type=click.FloatRange(0),
            help="The relative L2 error that a lower precision may give the outputs.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


json_option = click.option("--json", "json_path", metavar="F", help="Write the result as JSON.")
html_option = click.option("--html", "html_path", metavar="F", help="Write one HTML file.")


def config_of(options: Mapping[str, Any]) -> Config:
    """Options override the config's keys of the same names."""
    given = {
        key: options[key] for key in ("precision", "max_error") if options.get(key) is not None
    }
    return dataclasses.replace(Config.load(options["config"]), **given)


_READ = ("model", "rewritten_path", "inputs_path", "config", "rules_path", "calibration_path")
_REPORTS = ("json_path", "html_path", "junit_path")


def begin() -> None:
    """Checks the running command's outputs against its inputs, and makes it tidy up on a signal."""
    context = click.get_current_context()
    context.with_resource(signals.unwinding())
    given = context.params
    config_of(given)  # a typing error should not wait for TensorFlow's import
    from ..models.destinations import check_writable

    read = {key: given[key] for key in _READ if given.get(key)}
    if given["config"] in PROFILES:
        del read["config"]
    check_writable(
        read.values(),
        reports=[given[key] for key in _REPORTS if given.get(key)],
        model=given.get("output"),
        force=given.get("force", False),
    )


@contextlib.contextmanager
def open_whole(path: str) -> Iterator[Model]:
    """Opens a model whose checkpoint will be needed."""
    from ..models import checkpoints, model_files

    with model_files.open_model(path) as model:
        checkpoints.verify(model)
        yield model


def warn_of_live_variables(report: Report) -> None:
    """Says which variables --freeze left."""
    names = defaultdict(list)
    for refusal in report.refusals:
        if refusal.rule == "freeze":
            names[refusal.text].append(refusal.node)
    for reason, (first, *others) in names.items():
        more = f" (and {len(others)} more)" * bool(others)
        click.echo(f"warning: {first}{more} stays a variable: {reason}", err=True)


def print_precision(report: Report) -> None:
    if layers := Counter(layer.precision for layer in report.layers):
        counts = ", ".join(f"{count} in {name}" for name, count in layers.most_common())
        error = "" if report.error is None else f"; error on the samples: {report.error:.3g}"
        click.echo(f"Layers: {counts}{error}.")
    if report.outliers:
        click.echo(f"warning: {report.outlier_note}", err=True)


def write_json(path: str | None, content: object) -> None:
    from ..models.saving import write_report

    if path:
        write_report(path, json.dumps(content, indent=2) + "\n")


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]], title: str = "") -> None:
    """A column whose name starts with ">" is aligned right. Cells are never read as markup."""
    table = Table(title=title or None, title_justify="left", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(
            name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    if table.rows:
        (console if console.is_terminal else Console(width=200)).print(table)


def print_op_counts(report: Report, most: int = 14) -> None:
    from ..ops import KERNEL_OPS

    before, after = report.ops_before, report.ops_after
    ranked = sorted(
        before | after, key=lambda op: (op not in KERNEL_OPS, -before[op] - after[op], op)
    )
    shown, rest = ranked[:most], ranked[most:]
    rows = [(op, before[op], after[op]) for op in shown]
    if rest:
        rows.append((f"{len(rest)} others", *(sum(c[op] for op in rest) for c in (before, after))))  # type: ignore[arg-type]
    print_table(["op", ">before", ">after"], [*rows, ("total", before.total(), after.total())])
