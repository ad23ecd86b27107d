"""`squeue`, `sacct` and `scancel`, over the scheduler's listing of jobs.

Ids are as Slurm writes them: `17` for a job, `1000000042` for an array and `1000000042_3` for a job in it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import click

from keelrack.cli.common.cluster import call
from keelrack.cli.common.output import printable
from keelrack.cli.common.values import listed
from keelrack.cli.jobs.changes import send_change
from keelrack.cli.jobs.choosing import Target
from keelrack.cli.jobs.fitting import LIVE, slurm_name
from keelrack.cli.jobs.naming import ARRAY_ID, FIRST_ARRAY_ID, every_job
from keelrack.events import clock
from keelrack.events.client import AsyncClient, UnknownJob
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.hostlist import compress
from keelrack.events.schema import JobCancelled, format_time
from keelrack.events.schema.reports import JobStatus
from keelrack.workers.intake.sbatch.options import clock_time, formatted

# A state or an outcome, as Slurm spells it in full and for short.
_STATES = {
    "waiting": ("PENDING", "PD"),
    "starting": ("RUNNING", "R"),
    "running": ("RUNNING", "R"),
    "repairing": ("RUNNING", "R"),
    "stopping": ("COMPLETING", "CG"),
    "succeeded": ("COMPLETED", "CD"),
    "failed": ("FAILED", "F"),
    "cancelled": ("CANCELLED", "CA"),
    "time_limit": ("TIMEOUT", "TO"),
}
_ID = re.compile(r"([0-9]{1,15})(_[0-9]{1,9})?")


def _slurm_id(job: JobStatus) -> str:
    array = (job.metadata or {}).get(ARRAY_ID)
    return f"{array}_{job.job.rpartition('_')[2]}" if type(array) is int else str(job.job_id)


def _state(job: JobStatus) -> tuple[str, str]:
    return _STATES[job.outcome or job.state]


def _nodes(job: JobStatus) -> str:
    return ",".join(compress(node for part in job.slices for node in part.nodes))


def _elapsed(job: JobStatus) -> str:
    if job.state == "waiting" or job.placed_ms is None:
        return clock_time(0)
    return clock_time(((job.ended_ms or clock.now_ms()) - job.placed_ms) / 1000)


def _time(time_ms: int | None) -> str:
    return "Unknown" if time_ms is None else format_time(time_ms)[:19]


# Each field: its name for `sacct`, its letter and its heading for `squeue`, and its value.
_FIELDS: list[tuple[str, str, str, Callable[[JobStatus], object]]] = [
    ("JobID", "i", "JOBID", _slurm_id),
    ("JobIDRaw", "A", "JOBID", lambda job: job.job_id),
    ("JobName", "j", "NAME", slurm_name),
    ("User", "u", "USER", lambda job: job.user or ""),
    ("Account", "a", "ACCOUNT", lambda job: job.team),
    ("Partition", "P", "PARTITION", lambda _: "default"),
    ("State", "T", "STATE", lambda job: _state(job)[0]),
    ("", "t", "ST", lambda job: _state(job)[1]),
    ("NNodes", "D", "NODES", lambda job: job.nodes),
    ("NodeList", "N", "NODELIST", _nodes),
    ("", "R", "NODELIST(REASON)", lambda job: _nodes(job) or f"({job.reason})"),
    ("Reason", "r", "REASON", lambda job: job.reason),
    ("Elapsed", "M", "TIME", _elapsed),
    ("Submit", "V", "SUBMIT_TIME", lambda job: _time(job.submitted_ms)),
    ("Start", "S", "START_TIME", lambda job: _time(job.placed_ms)),
    ("End", "", "", lambda job: _time(job.ended_ms)),
    ("ExitCode", "", "", lambda job: f"{max(job.exit_code or 0, 0)}:{-min(job.exit_code or 0, 0)}"),
]

_users = click.option("-u", "--user", "users", multiple=True, metavar="USER,...")
_states = click.option("-t", "--states", "--state", multiple=True, metavar="STATE,...")
_ids = click.option("-j", "--jobs", "--job", "ids", multiple=True, metavar="ID,...")
_me = click.option("--me", is_flag=True, help="Only your own jobs.")


@click.command()
@_ids
@_users
@_me
@_states
@click.option("-n", "--name", "names", multiple=True, metavar="NAME,...")
@click.option("-h", "--noheader", is_flag=True)
@click.option("-r", "--array", is_flag=True, expose_value=False, help="Each job has its own line anyway.")
@click.option("-o", "--format", "layout", default="%.18i %.12j %.8u %.2t %.11M %.6D %R", show_default=True)
def squeue(noheader: bool, layout: str, me: bool, **wanted: Sequence[str]) -> None:
    """List the jobs that wait or run."""
    header = formatted(layout, {letter: heading for _, letter, heading, _ in _FIELDS if letter})
    shown = {letter: value for _, letter, _, value in _FIELDS if letter and letter in layout}
    jobs = call(lambda client: _find(client, wanted, me, live=True))
    lines = (formatted(layout, {each: printable(str(shown[each](job))) for each in shown}) for job in jobs)
    click.echo("".join(f"{each}\n" for each in (lines if noheader else (header, *lines))), nl=False)


@click.command()
@_ids
@_users
@click.option("-a", "--allusers", is_flag=True)
@click.option("-s", "--state", "states", multiple=True, metavar="STATE,...")
@click.option("--name", "names", multiple=True, metavar="NAME,...")
@click.option("-n", "--noheader", is_flag=True)
@click.option("-X", "--allocations", is_flag=True, expose_value=False, help="No steps are listed anyway.")
@click.option("-P", "--parsable2", is_flag=True, help="Put | between the fields.")
@click.option("-o", "--format", "layout", default="JobID,JobName,Account,State,ExitCode", show_default=True)
def sacct(allusers: bool, noheader: bool, parsable2: bool, layout: str, **wanted: Sequence[str]) -> None:
    """List your jobs, also those of the last 10,000 that ended. Times are in UTC."""
    fields = {name.lower(): (name, value) for name, _, _, value in _FIELDS if name}
    names = [each.partition("%")[0].lower() for each in listed([layout])]
    if unknown := [name for name in names if name not in fields]:
        raise BadInput(f"sacct has no field {unknown[0]!r} here, only {', '.join(fields)}")
    me = not (allusers or wanted["users"] or wanted["ids"])
    jobs = call(lambda client: _find(client, wanted, me, live=False))
    rows = [[printable(str(fields[name][1](job))) for name in names] for job in jobs]
    header = [fields[name][0] for name in names]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    if not noheader:
        rows[:0] = [header] if parsable2 else [header, ["-" * width for width in widths]]
    for row in rows:
        click.echo("|".join(row) if parsable2 else " ".join(map(str.rjust, row, widths)))


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@_users
@_me
@_states
@click.option("-n", "--name", "--jobname", "names", multiple=True, metavar="NAME")
def scancel(me: bool, **wanted: Sequence[str]) -> None:
    """Cancel jobs. With neither an id nor a user, only your own."""
    if not (me or any(wanted.values())):
        raise click.UsageError("give an id, or --me, --user, --name or --state")
    me = me or not (wanted["ids"] or wanted["users"])
    jobs = call(lambda client: _find(client, wanted, me, live=True))
    targets = [Target(job.job, job.job_id or None, named=False) for job in reversed(jobs)]
    send_change(targets, JobCancelled(job=""))


async def _find(
    client: AsyncClient, wanted: Mapping[str, Sequence[str]], me: bool, live: bool
) -> list[JobStatus]:
    """Oldest first. For `live` jobs an unknown id is an error, as in Slurm."""
    if me and client.user is None:
        raise click.UsageError("this account has no name, so give --user")
    ids, names = listed(wanted["ids"]), listed(wanted["names"])
    users = [client.user or ""] if me else listed(wanted["users"])
    spellings = {word for pair in _STATES.values() for word in pair}
    states = [state.upper() for state in listed(wanted["states"]) if state.upper() != "ALL"]
    if unknown := [state for state in states if state not in spellings]:
        raise BadInput(f"no state is called {unknown[0]!r} here, only {', '.join(sorted(spellings))}")
    if ids:
        found = await jobs_with(client, ids)
        if live and (unknown := [text for text, jobs in found.items() if not jobs]):
            raise KeelrackError(f"Invalid job id specified: {unknown[0]}")
        jobs = list({job.job_id: job for each in found.values() for job in each}.values())
    else:
        jobs = await every_job(client, {"user": users, "state": LIVE if live else ()})
    return [
        job
        for job in sorted(jobs, key=lambda job: job.job_id)
        if not (live and job.state == "ended")
        and (not users or job.user in users)
        and (not names or slurm_name(job) in names)
        and (not states or not set(states).isdisjoint(_state(job)))
    ]


async def jobs_with(client: AsyncClient, ids: Iterable[str]) -> dict[str, list[JobStatus]]:
    """What each id stands for, oldest first. An array is looked for among the user's own jobs."""
    found: dict[str, list[JobStatus]] = {}
    own: dict[str, list[JobStatus]] | None = None
    for text in ids:
        if not (parts := _ID.fullmatch(text)):
            raise BadInput(f"{text!r} is not a job's id, such as 17, or 1000000042_3 in an array")
        found[text] = []
        if int(parts[1]) < FIRST_ARRAY_ID and not parts[2]:
            with suppress(UnknownJob):
                found[text] = [await client.job(int(text))]
            continue
        if own is None:
            own = {}
            for job in reversed(await every_job(client, {"user": [client.user] if client.user else []})):
                for key in {_slurm_id(job), _slurm_id(job).partition("_")[0]}:
                    own.setdefault(key, []).append(job)
        found[text] = own.get(text, [])
    return found
