import contextlib
import dataclasses
import functools
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from . import common
from .running import cases_for, model_pair, running_options


@click.command()
@click.argument("model")
@click.option("--size", type=click.IntRange(1, 64), required=True, help="Nodes in a pattern.")
@click.option("--top", type=click.IntRange(1), help="Show only this many patterns.")
@click.option("--examples", is_flag=True, help="Print example node names under each pattern.")
@click.option(
    "--compute-only", is_flag=True, help="Leave out constants, inputs, variables and identities."
)
@click.option(
    "--rewritten", is_flag=True, help="Rank what is still stock after the passes, by measured time."
)
@click.option(
    "--budget",
    type=click.IntRange(1),
    default=200_000,
    show_default=True,
    help="The most sets to try around one node.",
)
@common.html_option
@common.json_option
@common.rewriting_options
@running_options
def analyze(
    model: str,
    size: int,
    top: int | None,
    html_path: str | None,
    json_path: str | None,
    **options: Any,
) -> None:
    """Count the connected sets of N nodes, by shape.

    The options from --target on apply to --rewritten.
    """
    common.begin()
    from ..analyzer import hotspots, patterns
    from ..explain.page import patterns_page
    from ..models.model_files import open_model
    from ..models.saving import write_report
    from ..verify.bench import node_times

    with contextlib.ExitStack() as stack:
        if options["rewritten"]:
            original, rewritten, _ = stack.enter_context(
                model_pair(model, None, options, single_nodes=True)
            )
            case = cases_for(original, rewritten, options)[0]
            times = node_times(original, rewritten, case, options["timeout"], grappler=False)
            graph = patterns.read([rewritten.graph_defs[case[0].meta_graph]], compute_only=True)
            seconds = hotspots.stock_seconds(graph, times)
        else:
            loaded = stack.enter_context(open_model(model))
            graph = patterns.read(loaded.meta_graphs[:1] or [loaded.proto], options["compute_only"])
            seconds = None
    console = Console(stderr=True)
    progress = functools.partial(
        track,
        description="Counting",
        transient=True,
        console=console,
        disable=not console.is_terminal,
    )
    found = patterns.count(graph, size, options["budget"], progress, seconds)

    total = sum(pattern.count for pattern in found)
    for pattern in found[:top]:
        click.echo(
            f"{pattern}" + ("" if seconds is None else f" {(pattern.seconds or 0) * 1000:.3f} ms")
        )
        for names in pattern.examples if options["examples"] else ():
            click.echo(f"    {', '.join(names)}")
    click.echo(f"Total: {total}")
    listed = [dataclasses.asdict(pattern) for pattern in found[:top]]
    common.write_json(json_path, {"size": size, "total": total, "patterns": listed})
    if html_path:
        write_report(html_path, patterns_page(f"Patterns of {size} in {model}", found[:top], total))
