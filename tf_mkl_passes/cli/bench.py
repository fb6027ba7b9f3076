import dataclasses
import sys
from typing import Any

import click
from rich.progress import track

from . import common
from .running import cases_for, gate_for, model_pair, running_options


@click.command()
@click.argument("model")
@click.argument("rewritten_path", metavar="[REWRITTEN]", required=False)
@common.rewriting_options
@running_options
@click.option("--rounds", type=click.IntRange(1), default=10, show_default=True)
@common.json_option
def bench(
    model: str, rewritten_path: str | None, rounds: int, json_path: str | None, **options: Any
) -> None:
    """Time a model against its rewritten form, with the time for each op type.

    Without REWRITTEN, MODEL is rewritten first.
    """
    common.begin()
    with model_pair(model, rewritten_path, options) as (old, new, _):
        from ..verify import bench as benching
        from ..verify.inputs import describe

        case = cases_for(old, new, options)[0]
        turns = track(range(rounds), "Timing", transient=True)
        result = benching.bench(
            (old, new), case, turns, options["timeout"], gate_for(old, new, options)
        )

    for name, by_op in result.seconds_by_op.items():
        total = sum(by_op.values()) or 1.0
        rows = [(op, f"{s * 1000:.3f}", f"{s / total:.0%}") for op, s in by_op.items()]
        common.print_table(["op", ">ms", ">share"], rows[:10], title=name)
    stock, fast = (seconds * 1000 for seconds in result.seconds.values())
    click.echo(
        f"Speed-up: {result.speed_up:.2f}x ({stock:.2f} ms stock, {fast:.2f} ms rewritten) "
        f"on {describe(case[1])}"
    )
    common.write_json(json_path, dataclasses.asdict(result))
    if result.mismatch:
        click.echo(f"The outputs differ: {result.mismatch}")
        sys.exit(1)
