from pathlib import Path

import click

from ..kernels import loader


@click.command("library-path")
@click.option("--preload", is_flag=True, help="Print the library for LD_PRELOAD instead.")
def library_path(preload: bool) -> None:
    """Print the op library's path, for TF_LoadLibrary. Its folder can be copied anywhere."""
    path = Path(loader.library_path())
    click.echo(path.with_name("libtf_mkl_preload.so") if preload else path)
