"""`keelrack status`, `jobs` and `nodes`, and the options with which they look into a file instead."""

from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, get_args

import click
from msgspec.structs import asdict

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.completion import complete_jobs, complete_nodes, complete_racks
from keelrack.cli.common.options import passed_as
from keelrack.cli.common.output import note, show, wants_json
from keelrack.cli.common.values import listed
from keelrack.cli.jobs.choosing import filter_options
from keelrack.cli.jobs.naming import Wanted, every_job, id_in
from keelrack.cli.render.lists import print_jobs, print_nodes, state_word
from keelrack.cli.render.status import MOST_JOBS, print_status
from keelrack.events import clock
from keelrack.events.client.arguments import jobs_query
from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand
from keelrack.events.jetstream.queries import ask_jobs
from keelrack.events.schema import limits
from keelrack.events.schema.listing import JobPage
from keelrack.events.schema.reports import NodeState, Status

if TYPE_CHECKING:  # a question to a live cluster is spared the time that the core takes to load
    from keelrack.replay.journal.rebuild import Rebuilt

_MOST_WAITING = 200
_MOST_OF_A_KIND = 30
_NODE_STATES: tuple[str, ...] = tuple(map(state_word, get_args(NodeState)))


@passed_as("past")
@click.option(
    "--journal", type=click.Path(allow_dash=True), help="Look into this journal or event file instead."
)
@click.option("--until", metavar="SEQ_OR_TIME", help="As of this record or time of it.  [default: its end]")
def journal_options(journal: str | None, until: str | None) -> "Rebuilt | None":
    """None means the live cluster."""
    if journal is None:
        if until is not None:
            raise click.UsageError("--until needs --journal; `keelrack export` writes a live cluster's")
        return None
    from keelrack.replay.journal.files import read_journal
    from keelrack.replay.journal.rebuild import parse_until, rebuild

    return rebuild(read_journal(journal), None if until is None else parse_until(until))


def _status(past: "Rebuilt | None", most_waiting: int) -> Status:
    if past is None:
        return call(lambda client: client.status(most_waiting))
    from keelrack.core.queries import views

    return views.status(past.state, past.time_ms, most_waiting)


@cluster_command()
@click.option("--all", "everything", is_flag=True, help=f"List every job, and not {MOST_JOBS} of each kind.")
@journal_options
def status(everything: bool, past: "Rebuilt | None") -> None:
    """Show the racks, a character a node, then the placed jobs and the queue."""
    report = _status(past, limits.CLUSTER_JOBS if everything else _MOST_WAITING)
    show(report, partial(print_status, most_jobs=None if everything else MOST_JOBS))


@cluster_command()
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1, shell_complete=complete_jobs)
@filter_options
@click.option("--all", "everything", is_flag=True, help="List every job that matches, newest first.")
@journal_options
def jobs(patterns: tuple[str, ...], filters: Wanted, everything: bool, past: "Rebuilt | None") -> None:
    """List the placed jobs, the waiting ones and those that ended last: the newest 30 of each.

    PATTERN is a job's or a group's name, or a quoted pattern such as 'sweep-*'.
    """
    wanted = {**filters, "name": patterns}
    query = jobs_query(wanted, limit=_MOST_OF_A_KIND, overview=True)
    if past:
        from keelrack.core.queries import listing

        if everything:
            page = listing.page(past.state, query.filter, None, limits.COUNTER, past.time_ms)
        else:
            page = listing.overview(past.state, query.filter, query.limit, past.time_ms)
    elif everything:
        found = call(lambda client: every_job(client, wanted))
        page = JobPage(time_ms=clock.now_ms(), jobs=tuple(found), total=len(found))
    else:
        page = call(lambda client: ask_jobs(client.connection, query))
    if page.jobs:
        show(page, lambda console, _: print_jobs(console, page.jobs, page.time_ms))
        if page.total > len(page.jobs) and not wants_json():
            note(f"{page.total - len(page.jobs):,} more jobs are not shown; --all lists them")
    elif any(id_in(each) is not None for each in patterns):
        show(page, "No job has such a name. `keelrack explain ID` shows a job by its id.")
    else:
        show(page, "No job matches." if any(wanted.values()) else "No jobs yet.")


@cluster_command()
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1, shell_complete=complete_nodes)
@click.option("--rack", multiple=True, shell_complete=complete_racks, help="Only this rack. May be repeated.")
@click.option("--state", multiple=True, help=f"Only these, with commas: {', '.join(_NODE_STATES)}.")
@journal_options
def nodes(
    patterns: tuple[str, ...], rack: tuple[str, ...], state: tuple[str, ...], past: "Rebuilt | None"
) -> None:
    """List the nodes, each with its state, its jobs, and what is wrong with it.

    PATTERN is a name, a range such as 'n[01-18]', or a pattern such as 'r1-*'. A node that is cordoned
    or quarantined counts as such even while a job is still on it.
    """
    wanted = {state_word(each.lower()) for each in listed(state)}
    if unknown := sorted(wanted - set(_NODE_STATES)):
        raise BadInput(f"no state is called {unknown[0]!r}; the states are {', '.join(_NODE_STATES)}")
    expanded = {*patterns, *(name for each in patterns for name in expand(each))}
    globs = [each for each in expanded if "*" in each or "?" in each]
    report = _status(past, 0)
    if unknown := sorted(set(rack) - {each.rack for each in report.racks}):
        raise BadInput(f"no rack is called {unknown[0]!r}")
    found = [
        (home, node)
        for home in report.racks
        if not rack or home.rack in rack
        for node in home.nodes
        if not patterns or node.node in expanded or any(fnmatchcase(node.node, each) for each in globs)
        if not wanted
        or state_word(node.state) in wanted
        or ("cordoned" in wanted and (node.cordoned or home.cordoned))
        or ("quarantined" in wanted and node.quarantined)
    ]
    rows = [{"rack": home.rack, **asdict(node)} for home, node in found]
    nothing = "No node matches." if report.racks else "No racks yet."
    show(rows, (lambda console, _: print_nodes(console, found, report)) if found else nothing)
