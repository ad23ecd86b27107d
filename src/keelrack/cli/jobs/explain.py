"""`keelrack explain` and `keelrack defrag --dry-run`: the scheduler's reasons and plans."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

import click

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.completion import complete_jobs
from keelrack.cli.common.output import note, show
from keelrack.cli.jobs.lists import journal_options
from keelrack.cli.jobs.naming import Meant, id_in, look_up, meaning
from keelrack.cli.render import print_explanation, print_plans
from keelrack.events import clock
from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.queries import ask_defrag_plans
from keelrack.events.owners import login_name
from keelrack.events.schema import limits
from keelrack.events.schema.listing import JobFilter
from keelrack.events.schema.reports import Explanation, JobStatus
from keelrack.events.textfile import file_name

if TYPE_CHECKING:
    from keelrack.replay.journal.rebuild import Rebuilt


@cluster_command()
@click.argument("job", shell_complete=complete_jobs)
@journal_options
def explain(job: str, past: "Rebuilt | None") -> None:
    """Say why JOB waits and what would start it, or why it was moved or stopped.

    JOB is a name or an id. For a group, it explains the first job that waits.
    """
    explanation = _explain_past(past, job) if past else call(partial(_explain_live, word=job))
    show(explanation, partial(print_explanation, now_ms=past.time_ms if past else clock.now_ms()))


async def _explain_live(client: AsyncClient, word: str) -> Explanation:
    run = _subject(word, await look_up(client, word))
    if run and run.state == "ended":  # its name may be another's by now
        return Explanation(job=run)
    return await client.explain(run.job if run else word)


def _explain_past(past: "Rebuilt", word: str) -> Explanation:
    from keelrack.core.queries import explain as core
    from keelrack.core.queries import listing

    named = listing.page(past.state, JobFilter(name=(word,)), None, limits.COUNTER, past.time_ms).jobs
    run = _subject(word, meaning(word, named, login_name()))
    if (run := run or listing.look_up(past.state, [(None, id_in(word))])[0]) is None:
        journal = file_name(click.get_current_context().params["journal"])
        raise KeelrackError(f"no job is called {word!r} as of record {past.seq} of {journal}")
    live = None if run.state == "ended" else core.explain(past.state, run.job, past.time_ms)
    return live or Explanation(job=run)


def _subject(word: str, meant: Meant) -> JobStatus | None:
    """Of a group, the job that there is most to say about."""
    if meant.group:
        states = Counter(run.outcome or run.state for run in meant.runs)
        note(f"the group {word} has {', '.join(f'{n:,} {state}' for state, n in states.items())}")
    return min(meant.runs, key=lambda run: (run.state != "waiting", run.state == "ended"), default=None)


@cluster_command()
@click.option("--dry-run", is_flag=True, help="Print the plan and move nothing. Required.")
@journal_options
def defrag(dry_run: bool, past: "Rebuilt | None") -> None:
    """Show what defrag would move, what that costs and what it frees."""
    if not dry_run:
        raise click.UsageError(
            "give --dry-run. The scheduler defragments by itself for waiting jobs; "
            "`keelrack policy keep_free_racks=1` makes it do so ahead of demand."
        )
    if past:
        from keelrack.core.queries.explain import defrag_plans

        show(defrag_plans(past.state, past.time_ms), print_plans)
    else:
        show(call(lambda client: ask_defrag_plans(client.connection)), print_plans)
