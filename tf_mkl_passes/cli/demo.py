import functools
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import click

from ..base.config import Config
from ..base.errors import Error
from . import common

_WITHOUT_WEIGHTS = "MobileNetV2"


@click.command()
@click.argument("name", required=False)
@click.option("--target", type=click.Choice(["auto", "blocked", "native"]), default="auto")
def demo(name: str | None, target: str) -> None:
    """Rewrite a model in float32 and int8, check it and time it.

    The model is a pretrained ResNet-18 if that can be downloaded. NAME is one of
    keras.applications instead, with random weights.
    """
    import numpy as np
    import tensorflow as tf

    from ..frontends.decorator import function
    from ..verify.closeness import Gate
    from ..verify.difference import difference

    model, calibration, unseen = _subject(name)
    x = tf.constant(unseen[0])
    contenders = {"stock": tf.function(model), "float32": function(model, target, freeze=True)}
    report = contenders["float32"].explain(x).report
    common.print_op_counts(report)
    if report.target == "blocked":
        int8 = Config(precision="int8")
        contenders["int8"] = function(model, target, True, int8, calibration=calibration)
    else:
        click.echo("int8 is left out: it needs the blocked target")

    outputs = {
        key: np.concatenate([run(tf.constant(batch)) for batch in unseen])
        for key, run in contenders.items()
    }
    found = difference(outputs["stock"], outputs["float32"])
    click.echo(
        f"Largest difference in float32: {found.largest_error:.1e} "
        f"({found.relative_error:.1e} of the largest output)"
    )
    if "int8" in outputs:
        near = Gate(np.inf).judge(outputs["stock"], outputs["int8"])
        error = near.problem or f"relative L2 error {near.relative_l2:.3f}"
        top1 = "" if near.top1_agreement is None else f", top-1 agreement {near.top1_agreement:.2f}"
        click.echo(
            f"Difference in int8, on {len(unseen)} inputs that it has not seen: {error}{top1}"
        )
    _print_times(contenders, x, report.target)
    if found.problem:
        click.echo(f"The outputs differ: {found.problem}")
        sys.exit(1)


def _subject(name: str | None) -> tuple[Any, list[Any], list[Any]]:
    """A model, batches to calibrate it on, and others to check it on."""
    from ..verify import pretrained
    from ..verify.sample_models import sample_input, sample_model

    if name is None:
        try:
            model = pretrained.resnet18()
        except Error as error:
            click.echo(f"No pretrained weights: {error}")
        else:
            click.echo(f"Built ResNet-18 with the weights of {pretrained.WEIGHTS}")
            calibration = pretrained.crops(pretrained.CALIBRATION_PHOTOGRAPHS, 4)
            return model, calibration, pretrained.crops(pretrained.UNSEEN_PHOTOGRAPHS, 8)
    click.echo(f"Building {name or _WITHOUT_WEIGHTS} with random weights")
    model = sample_model(name or _WITHOUT_WEIGHTS)
    batches = [sample_input(model, 1, seed) for seed in range(1, 17)]
    return model, batches[8:], batches[:8]


def _print_times(contenders: Mapping[str, Callable[..., Any]], x: Any, target: str) -> None:
    from rich.progress import track

    from ..verify import timing

    bursts = {
        k: functools.partial(timing.burst, functools.partial(f, x)) for k, f in contenders.items()
    }
    times = timing.take_turns(bursts, track(range(10), "Timing", transient=True))
    stock = times.pop("stock")
    for precision, each in times.items():
        before, after = (statistics.median(seconds) * 1000 for seconds in (stock, each))
        click.echo(
            f"Speed-up in {precision}: {timing.speed_up(stock, each):.2f}x "
            f"({before:.1f} ms stock, {after:.1f} ms on the {target} target)"
        )
