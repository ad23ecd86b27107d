"""`keelrack jobs` and `keelrack nodes`."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, get_args

import click
import msgspec

from keelrack.cli.common.calls import call, note
from keelrack.cli.common.completion import complete_jobs, complete_nodes, complete_racks
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.jobs.choosing import filter_options
from keelrack.cli.jobs.naming import Wanted, every_job, id_in
from keelrack.cli.jobs.status import journal_options, rebuilt_from
from keelrack.cli.render.job_list import print_jobs
from keelrack.cli.render.node_list import print_nodes
from keelrack.cli.render.terminal import say
from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema.listing import JobPage
from keelrack.events.schema.reports import NodeState

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient

_MOST_OF_A_KIND = 30
_NODE_STATES: tuple[str, ...] = get_args(NodeState)


@click.command()
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1, shell_complete=complete_jobs)
@filter_options
@click.option("--all", "everything", is_flag=True, help="List every job that matches, newest first.")
@journal_options
@json_option
@connection_options
def jobs(
    patterns: tuple[str, ...],
    filters: Wanted,
    everything: bool,
    journal: str | None,
    until: str | None,
    as_json: bool,
    endpoint: Endpoint,
) -> None:
    """List the placed jobs, the waiting ones and those that ended last: the newest 30 of each.

    PATTERN is a job's or a group's name, or a quoted pattern such as 'sweep-*'.
    """
    from keelrack.events.client.filters import jobs_query
    from keelrack.events.jetstream.queries import ask_jobs

    wanted = {**filters, "name": patterns}
    query = jobs_query(wanted, limit=_MOST_OF_A_KIND, overview=True)

    async def ask(client: "AsyncClient") -> JobPage:
        if not everything:
            return await ask_jobs(client.connection, query)
        found = await every_job(client, wanted)
        return JobPage(time_ms=clock.now_ms(), jobs=tuple(found), total=len(found))

    if rebuilt := rebuilt_from(journal, until):
        from keelrack.core.queries import listing

        page = (
            listing.page(rebuilt.state, query.filter, None, 2**31, rebuilt.time_ms)
            if everything
            else listing.overview(rebuilt.state, query.filter, query.limit, rebuilt.time_ms)
        )
    else:
        page = call(endpoint, ask)
    if as_json:
        print_json(page)
    elif page.jobs:
        print_jobs(console(), page.jobs, page.time_ms)
        if page.total > len(page.jobs):
            note(f"{page.total - len(page.jobs):,} more jobs are not shown; --all lists them")
    elif any(id_in(each) is not None for each in patterns):
        say(console(), "No job has such a name. `keelrack explain ID` shows a job by its id.")
    else:
        say(console(), "No job matches." if any(wanted.values()) else "No jobs yet.")


@click.command()
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1, shell_complete=complete_nodes)
@click.option(
    "--rack", "racks", multiple=True, shell_complete=complete_racks, help="Only this rack. May be repeated."
)
@click.option(
    "--state", "states", multiple=True, help=f"Any of these, with commas: {', '.join(_NODE_STATES)}."
)
@journal_options
@json_option
@connection_options
def nodes(
    patterns: tuple[str, ...],
    racks: tuple[str, ...],
    states: tuple[str, ...],
    journal: str | None,
    until: str | None,
    as_json: bool,
    endpoint: Endpoint,
) -> None:
    """List the nodes, each with its state, its jobs, and what is wrong with it.

    PATTERN is a name, a range such as 'n[01-18]', or a pattern such as 'r1-*'. A node that is cordoned
    or quarantined counts as such even while a job is still on it.
    """
    wanted = {part.strip().lower() for each in states for part in each.split(",")}
    if unknown := sorted(wanted - set(_NODE_STATES)):
        raise BadInput(f"no state is called {unknown[0]!r}; the states are {', '.join(_NODE_STATES)}")
    expanded = {*patterns, *(name for each in patterns for name in expand(each))}
    globs = [each for each in expanded if "*" in each or "?" in each]
    if rebuilt := rebuilt_from(journal, until):
        from keelrack.core.queries import views

        status = views.status(rebuilt.state, rebuilt.time_ms, 0)
    else:
        status = call(endpoint, lambda client: client.status(0))
    if unknown := sorted(set(racks) - {rack.rack for rack in status.racks}):
        raise BadInput(f"no rack is called {unknown[0]!r}")
    found = [
        (rack, node)
        for rack in status.racks
        if not racks or rack.rack in racks
        for node in rack.nodes
        if not patterns or node.node in expanded or any(fnmatchcase(node.node, each) for each in globs)
        if not wanted
        or node.state in wanted
        or ("cordoned" in wanted and (node.cordoned or rack.cordoned))
        or ("quarantined" in wanted and node.quarantined)
    ]
    if as_json:
        print_json([{"rack": rack.rack, **msgspec.structs.asdict(node)} for rack, node in found])
    elif found:
        print_nodes(console(), found, status)
    else:
        say(console(), "No node matches." if status.racks else "No racks yet.")
