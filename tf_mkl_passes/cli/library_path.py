import click

from ..kernels import loader


@click.command("library-path")
def library_path() -> None:
    """Print the op library's path, for TF_LoadLibrary. Its folder can be copied anywhere."""
    click.echo(loader.library_path())
