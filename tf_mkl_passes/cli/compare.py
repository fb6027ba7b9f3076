import dataclasses
import sys
from typing import Any

import click

from . import common
from .running import cases_for, gate_for, model_pair, running_options

_SAMPLES = 32  # of a calibration, that are compared on if there are no other inputs


@click.command()
@click.argument("model")
@click.argument("rewritten_path", metavar="[REWRITTEN]", required=False)
@common.rewriting_options
@running_options
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    help="Allowed error, as a share of the largest reference magnitude.  "
    "[default: 1e-4, or more if rounding alone moves the original as far]",
)
@click.option("--atol", type=click.FloatRange(0), default=0.0, help="Allowed error on top of that.")
@click.option("--min-cosine", type=click.FloatRange(-1, 1), help="A limit for a lower precision.")
@click.option("--min-top1", type=click.FloatRange(0, 1), help="The same, for top-1 agreement.")
@click.option("--allow-unchanged", is_flag=True, help="Pass even if nothing was rewritten.")
@common.json_option
@click.option("--junit", "junit_path", metavar="F", help="Write the result as JUnit XML.")
def compare(
    model: str,
    rewritten_path: str | None,
    json_path: str | None,
    junit_path: str | None,
    **options: Any,
) -> None:
    """Check that a rewritten model gives stock TensorFlow's outputs.

    Without REWRITTEN, MODEL is rewritten first. A model of lower precision is judged by its
    relative L2 error, which --max-error limits: by default 0.1 for int8 and 0.03 for bfloat16.
    """
    common.begin()
    with model_pair(model, rewritten_path, options) as (old, new, _):
        from ..models.saving import write_report
        from ..verify import compare as comparing

        settings = comparing.Settings(
            *(options[key] for key in ("rtol", "atol", "timeout", "allow_unchanged")),
        )
        settings = dataclasses.replace(settings, gate=gate_for(old, new, options))
        result = comparing.compare(old, new, cases_for(old, new, options, _SAMPLES), settings)

    def row(check: comparing.Check) -> list[str]:
        found = check.difference
        errors = [
            f"{e:.2e}" if check.output and not check.skipped else ""
            for e in (found.largest_error, found.relative_error)
        ]
        if settings.gate:
            figures = (found.relative_l2, found.cosine, found.top1_agreement)
            errors[1:] = ["" if x is None else f"{x:.4f}" for x in figures]
        passed = f"ok: {found.excuse}" if found.excuse else "ok"
        verdict = f"skipped: {check.skipped}" if check.skipped else found.problem or passed
        return [check.name, *errors, verdict]

    measures = [">relative L2", ">cosine", ">top-1 agreement"] if settings.gate else [">relative"]
    common.print_table(["output", ">largest error", *measures, "result"], map(row, result.checks))
    if result.divergence:
        click.echo(f"The models diverge {result.divergence}")
    for name in result.never_compared:
        click.echo(f"warning: {name} was skipped on every input; try --inputs", err=True)
    counts = {
        "checks skipped": sum(bool(check.skipped) for check in result.checks),
        "within the original's own sensitivity to rounding": sum(
            bool(check.difference.excuse) for check in result.checks
        ),
    }
    notes = "".join(f"; {n} of {len(result.checks)} {what}" for what, n in counts.items() if n)
    click.echo(
        f"{'PASS' if result.passed else 'FAIL'}: {result.rewritten_nodes} rewritten nodes{notes}"
    )
    common.write_json(json_path, result.to_dict())
    if junit_path:
        write_report(junit_path, result.to_junit())
    sys.exit(0 if result.passed else 1)
