from typing import Any

import click

from . import common, rewriting


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="Where to write the result.")
@common.rewriting_options
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
def rewrite(model: str, output: str, **options: Any) -> None:
    """Rewrite a GraphDef, MetaGraphDef, SavedModel or Keras file."""
    common.begin()
    chosen = rewriting.choose_target(options)
    from ..models import needs, saving
    from ..ops import KERNEL_OPS

    with common.open_whole(model) as original:
        rewritten, report = rewriting.rewritten(original, chosen, options)
        saving.save_model(rewritten, output, check=True)

    common.print_op_counts(report)
    common.warn_of_live_variables(report)
    common.print_precision(report)
    if rewritten.is_hollow:
        click.echo("Its weights are in the graph, so its variables are saved empty.")
    refused = sum(refusal.rule != "freeze" for refusal in report.refusals)
    kernels = [entry for entry in report.rewrites if entry.op in KERNEL_OPS]
    replaced = sum(len(entry.sources) for entry in kernels)
    by_users = len(report.rewrites) - len(kernels)
    click.echo(
        f"Wrote the {rewritten.kind} {output} for the {report.target} target: "
        + f"your rules made {by_users} replacements, " * bool(by_users)
        + f"{len(kernels)} kernels replace {replaced} nodes, "
        f"and {refused} candidates stay stock (`explain` says why)."
    )
    click.echo(f"To load it, a program needs {needs.needs(rewritten)}.")
