import click

from . import common


@click.command()
@click.argument("model", required=False)
def doctor(model: str | None) -> None:
    """Say what is available on this machine, and why anything is not; or what MODEL needs."""
    from ..models.model_files import open_model
    from ..verify.health import findings, findings_on

    if model is None:
        return common.print_table(["check", "result"], findings())
    with open_model(model) as opened:
        for subject, finding in findings_on(opened):
            click.echo(f"{subject}: {finding}")
