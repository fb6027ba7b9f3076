from __future__ import annotations

import functools
import statistics
import sys

import click

from . import common


@click.command()
@click.argument("name", default="MobileNetV2")
@click.option("--target", type=click.Choice(["auto", "blocked", "native"]), default="auto")
def demo(name: str, target: str) -> None:
    """Rewrite a model of keras.applications, check it and time it."""
    import tensorflow as tf
    from rich.progress import track

    from ..frontends.decorator import function
    from ..verify import timing
    from ..verify.difference import difference
    from ..verify.sample_models import sample_input, sample_model

    click.echo(f"Building {name} with random weights")
    model = sample_model(name)
    x = tf.constant(sample_input(model, 1))
    stock, fast = tf.function(model), function(model, target, freeze=True)
    found = difference(stock(x), fast(x))
    report = fast.explain(x).report
    common.print_op_counts(report)

    contenders = {"stock": stock, "fast": fast}
    bursts = {
        k: functools.partial(timing.burst, functools.partial(f, x)) for k, f in contenders.items()
    }
    times = timing.take_turns(bursts, track(range(10), "Timing", transient=True))
    before, after = (statistics.median(times[key]) * 1000 for key in contenders)
    click.echo(
        f"Largest difference: {found.largest_error:.1e} "
        f"({found.relative_error:.1e} of the largest output)"
    )
    click.echo(
        f"Speed-up: {timing.speed_up(times['stock'], times['fast']):.2f}x "
        f"({before:.1f} ms stock, {after:.1f} ms on the {report.target} target)"
    )
    if found.problem:
        click.echo(f"The outputs differ: {found.problem}")
        sys.exit(1)
