"""`keelrack explain` and `keelrack defrag --dry-run`: the scheduler's reasons and plans."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.calls import call, note
from keelrack.cli.common.completion import complete_jobs
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import console, json_option, print_json
from keelrack.cli.jobs.naming import Meant, id_in, look_up, meaning
from keelrack.cli.jobs.status import journal_options, rebuilt_from
from keelrack.cli.render import print_explanation, print_plans
from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.owners import login_name
from keelrack.events.schema import limits
from keelrack.events.schema.listing import JobFilter
from keelrack.events.schema.reports import Explanation, JobStatus

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient


@click.command()
@click.argument("job", shell_complete=complete_jobs)
@journal_options
@json_option
@connection_options
def explain(job: str, journal: str | None, until: str | None, as_json: bool, endpoint: Endpoint) -> None:
    """Say why JOB waits and what would start it, or why it was moved or stopped.

    JOB is a name or an id. For a group, it explains the first job that waits.
    """

    async def ask(client: "AsyncClient") -> Explanation:
        run = _subject(job, await look_up(client, job))
        if run and run.state == "ended":  # its name may be another's by now
            return Explanation(job=run)
        return await client.explain(run.job if run else job)

    if rebuilt := rebuilt_from(journal, until):
        from keelrack.core.queries import explain as core
        from keelrack.core.queries import listing

        now_ms = rebuilt.time_ms
        named = listing.page(rebuilt.state, JobFilter(name=(job,)), None, limits.COUNTER, now_ms).jobs
        run = _subject(job, meaning(job, named, login_name()))
        if (run := run or listing.look_up(rebuilt.state, [(None, id_in(job))])[0]) is None:
            raise KeelrackError(f"no job is called {job!r} as of record {rebuilt.seq} of {journal}")
        live = None if run.state == "ended" else core.explain(rebuilt.state, run.job, now_ms)
        explanation = live or Explanation(job=run)
    else:
        explanation = call(endpoint, ask)
        now_ms = clock.now_ms()
    if as_json:
        print_json(explanation)
    else:
        print_explanation(console(), explanation, now_ms)


def _subject(word: str, meant: Meant) -> JobStatus | None:
    """Of a group, the job that there is most to say about."""
    if meant.group:
        states = Counter(run.outcome or run.state for run in meant.runs)
        note(f"the group {word} has {', '.join(f'{n:,} {state}' for state, n in states.items())}")
    return min(meant.runs, key=lambda run: (run.state != "waiting", run.state == "ended"), default=None)


@click.command()
@click.option("--dry-run", is_flag=True, help="Print the plan and move nothing. Required.")
@journal_options
@json_option
@connection_options
def defrag(dry_run: bool, journal: str | None, until: str | None, as_json: bool, endpoint: Endpoint) -> None:
    """Show what defrag would move, what that costs and what it frees."""
    if not dry_run:
        raise click.UsageError(
            "give --dry-run. The scheduler defragments by itself for waiting jobs; "
            "`keelrack policy keep_free_racks=1` makes it do so ahead of demand."
        )
    if rebuilt := rebuilt_from(journal, until):
        from keelrack.core.queries.explain import defrag_plans

        plans = defrag_plans(rebuilt.state, rebuilt.time_ms)
    else:
        from keelrack.events.jetstream.queries import ask_defrag_plans

        plans = call(endpoint, lambda client: ask_defrag_plans(client.connection))
    if as_json:
        print_json(plans)
    else:
        print_plans(console(), plans)
