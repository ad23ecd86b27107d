"""`keelrack completion`, and the names that the shell may ask a live cluster for."""

import re

import anyio
import click
from click.shell_completion import get_completion_class

from keelrack.events.client import AsyncClient, KeelrackError
from keelrack.events.schema.reports import Status

_PATIENCE_S = 1.0
_PLAIN = re.compile(r"\w[\w.@+/-]*")  # the shell pastes a name in unquoted, so others are not offered


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the completion script for SHELL.

    \b
      bash, in ~/.bashrc:  eval "$(keelrack completion bash)"
      zsh, in ~/.zshrc:    eval "$(keelrack completion zsh)"
      fish, once:          keelrack completion fish > ~/.config/fish/completions/keelrack.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(ctx.find_root().command, {}, "keelrack", "_KEELRACK_COMPLETE").source())


def complete_jobs(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    status = _status(ctx)
    names = [name for job in (status.jobs if status else ()) for name in (job.job, job.group) if name]
    return _offer(list(dict.fromkeys(names)), start)


def complete_racks(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    status = _status(ctx)
    return _offer([rack.rack for rack in status.racks] if status else [], start)


def complete_nodes(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
    status = _status(ctx)
    return _offer([node.node for rack in status.racks for node in rack.nodes] if status else [], start)


def _offer(names: list[str], start: str) -> list[str]:
    return [name for name in names if name.startswith(start) and _PLAIN.fullmatch(name)]


def _status(ctx: click.Context) -> Status | None:
    """Nothing, and no message, if the cluster does not answer at once."""

    async def ask() -> Status | None:
        with anyio.move_on_after(_PATIENCE_S):
            async with AsyncClient(ctx.params.get("url"), ctx.params.get("cluster")) as client:
                return await client.status()
        return None

    try:
        return anyio.run(ask)
    except (KeelrackError, OSError):
        return None
