"""Options that commands of several folders share, and the way to fold several options into one parameter."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from keelrack.workers.history import DATABASE

Function = Callable[..., Any]

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def passed_as(name: str) -> Callable[[Function], Callable[[Function], Function]]:
    """Turn a function with click's options into a decorator that adds those options to a command.

    The function receives the options' values, and the command receives its result as the parameter `name`.
    """

    def define(build: Function) -> Callable[[Function], Function]:
        options = click.command()(build).params

        def add_options(command: Function) -> Function:
            @functools.wraps(command)
            def with_result(*args: Any, **values: Any) -> Any:
                own = {option.name: values.pop(option.name) for option in options if option.name}
                return command(*args, **values, **{name: build(**own)})

            vars(with_result).setdefault("__click_params__", []).extend(reversed(options))
            return with_result

        return add_options

    return define


directory_option = click.option(
    "--dir",
    "directory",
    type=FOLDER,
    default=".keelrack",
    envvar="KEELRACK_DIR",
    show_default=True,
    show_envvar=True,
    help=f"Where the projector keeps {DATABASE}.",
)

# For the commands that create a cluster's streams or run its scheduler.
replicas_option = click.option(
    "--replicas",
    type=click.IntRange(1, 5),
    envvar="KEELRACK_REPLICAS",
    help="Copies of each new stream.  [default: 3 on a NATS cluster, else 1]",
)
simulated_option = click.option(
    "--simulated", is_flag=True, help="Create the cluster as one that the simulated executor may serve."
)
inbox_option = click.option(
    "--inbox-mib",
    type=click.IntRange(1, 2**20),
    envvar="KEELRACK_INBOX_MIB",
    help="The inbox's size, beyond which it refuses publishers.  [default: 1024]",
)
trust_clock_option = click.option(
    "--trust-clock",
    is_flag=True,
    envvar="KEELRACK_TRUST_CLOCK",
    help="Bring the journal's time to this machine's: forward at once, or back by running at half speed.",
)
snapshot_option = click.option(
    "--snapshot-every",
    type=click.IntRange(min=1),
    default=50_000,
    show_default=True,
    envvar="KEELRACK_SNAPSHOT_EVERY",
    help="Records between snapshots, which bounds the time that a restart takes.",
)
