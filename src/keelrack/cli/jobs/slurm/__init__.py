"""`keelrack slurm`: thin `sbatch`, `squeue`, `scancel` and `sacct`, for tools that call those."""

import shlex
import sys
from pathlib import Path

import click

from keelrack.cli.common.connection import connection_options
from keelrack.cli.jobs.slurm.lists import sacct, scancel, squeue
from keelrack.cli.jobs.slurm.sbatch import sbatch
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.endpoint import Endpoint

_MARK = "# Written by `keelrack slurm install`."


@click.command(context_settings={"ignore_unknown_options": True}, hidden=True)
@click.argument("words", nargs=-1)
def srun(words: tuple[str, ...]) -> None:
    """submitit takes a machine for one of Slurm's only if it finds an `srun`. A script gets a real one."""
    raise KeelrackError("srun works inside a batch script; from here, use sbatch or `keelrack exec`")


_COMMANDS = sbatch, squeue, scancel, sacct, srun


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["--help"]})
@connection_options
@click.pass_context
def slurm(ctx: click.Context, endpoint: Endpoint) -> None:
    """Slurm's commands, as far as tools such as submitit need them. An option that is missing is refused.

    \b
      keelrack slurm install ~/keelrack-slurm
      export PATH=~/keelrack-slurm:$PATH
    """
    ctx.obj = endpoint


@slurm.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def install(folder: Path) -> None:
    """Write the commands to FOLDER under their own names. They take effect where that is on the PATH."""
    paths = [folder / str(command.name) for command in _COMMANDS]
    for path in paths:
        if path.is_symlink() or (path.exists() and _MARK.encode() not in path.read_bytes()):
            raise BadInput(f"{path} is another program; choose a folder of its own")
    folder.mkdir(parents=True, exist_ok=True)
    keelrack = shlex.join([sys.executable, "-P", "-m", "keelrack"])
    for path in paths:
        path.write_text(f'#!/bin/sh\n{_MARK}\nexec {keelrack} slurm {path.name} "$@"\n')
        path.chmod(0o755)
    click.echo(f"export PATH={shlex.quote(str(folder.resolve()))}:$PATH")
