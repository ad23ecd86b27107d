"""`keelrack status`, and the options with which it and its kin look into a file instead of a cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from keelrack.cli.common.calls import call
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.render.status import MOST_JOBS, print_status
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import limits

if TYPE_CHECKING:
    from keelrack.replay.journal.rebuild import Rebuilt

_MOST_WAITING = 200


def journal_options(command: Callable[..., Any]) -> Callable[..., Any]:
    journal = click.option(
        "--journal",
        type=click.Path(allow_dash=True),
        help="Look into this journal or event file, with no server.",
    )
    until = click.option("--until", metavar="SEQ_OR_TIME", help="With --journal: as of this record or time.")
    return journal(until(command))


def rebuilt_from(journal: str | None, until: str | None) -> "Rebuilt | None":
    """None means the live cluster."""
    if journal is None:
        if until is not None:
            raise click.UsageError("--until needs --journal; `keelrack export` writes a live cluster's")
        return None
    from keelrack.replay.journal.files import read_journal
    from keelrack.replay.journal.rebuild import parse_until, rebuild

    return rebuild(read_journal(journal), None if until is None else parse_until(until))


@click.command()
@click.option("--all", "everything", is_flag=True, help="List every job, however long the queue.")
@journal_options
@json_option
@connection_options
def status(
    everything: bool, journal: str | None, until: str | None, as_json: bool, endpoint: Endpoint
) -> None:
    """Show the racks, a character a node, then the placed jobs and the queue."""
    most_waiting = limits.CLUSTER_JOBS if everything else _MOST_WAITING
    if rebuilt := rebuilt_from(journal, until):
        from keelrack.core.queries import views

        report = views.status(rebuilt.state, rebuilt.time_ms, most_waiting)
    else:
        report = call(endpoint, lambda client: client.status(most_waiting))
    if as_json:
        print_json(report)
    else:
        print_status(console(), report, None if everything else MOST_JOBS)
