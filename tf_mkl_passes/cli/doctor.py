from __future__ import annotations

import click

from . import common


@click.command()
def doctor() -> None:
    """Say what is available on this machine, and why anything is not."""
    from ..verify.health import findings

    common.print_table(["check", "result"], findings())
