"""What a typed JOB stands for: a job's name, a group's, or else a run's id."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from keelrack.events.client import AsyncClient, UnknownJob
from keelrack.events.client.arguments import jobs_query
from keelrack.events.jetstream.queries import ask_jobs
from keelrack.events.schema.listing import MOST_PAGE_JOBS
from keelrack.events.schema.reports import JobStatus

ARRAY_ID = "array_id"  # the key in `metadata` that tells an array from others of its name
FIRST_ARRAY_ID = 10**9  # so that `sbatch` can give it out beside the ids of jobs

_ID = re.compile(r"(?:id:)?([0-9]{1,16})")

Wanted = Mapping[str, Sequence[str]]


class Meant(NamedTuple):
    """One run, or those of a group in the order of their submission. None, if the word means nothing."""

    runs: list[JobStatus]
    group: bool = False


def id_in(text: str) -> int | None:
    """`id:7` is for when some job is called `7`."""
    return int(found[1]) if (found := _ID.fullmatch(text)) else None


async def look_up(client: AsyncClient, text: str, *, later_wins: bool = False) -> Meant:
    """Raises UnknownJob for an id that no run has. A live job, or one of an array, costs no search."""
    with suppress(UnknownJob):
        job = await client.job(text)
        in_array = job.group not in (None, text) and ARRAY_ID in (job.metadata or {})
        if in_array or (job.state != "ended" and not later_wins):
            return Meant([job])
    alike = await every_job(client, {"name": [re.sub(r"[*\[]", "?", text)]})  # or `*` would fetch all
    meant = meaning(text, alike, client.user, later_wins=later_wins)
    if not meant.runs and (job_id := id_in(text)) is not None:
        return Meant([await client.job(job_id)])
    return meant


def meaning(
    name: str, newest_first: Sequence[JobStatus], user: str | None, *, later_wins: bool = False
) -> Meant:
    """Of a job and a group with one name, a live job is meant, or else whichever was submitted later.

    Each owner has their own groups. The user's comes first, and then that of the latest submission.
    """
    job = next((each for each in newest_first if each.job == name), None)
    grouped = [each for each in newest_first if each.group == name]
    if not grouped:
        return Meant([job] if job else [])
    owner = user if any(each.user == user for each in grouped) else grouped[0].user
    members = _present([each for each in grouped if each.user == owner])
    if job and (job.job_id >= members[-1].job_id or (job.state != "ended" and not later_wins)):
        return Meant([job])
    return Meant(members, group=True)


def _present(newest_first: Sequence[JobStatus]) -> list[JobStatus]:
    """Each name's latest run, oldest first. A new array leaves out whatever had ended before it."""

    def array_of(job: JobStatus) -> object:
        return (job.metadata or {}).get(ARRAY_ID)

    array = array_of(newest_first[0])
    began_ms = min(each.submitted_ms for each in newest_first if array_of(each) == array)
    latest: dict[str, JobStatus] = {}
    for each in newest_first:
        if array is None or array_of(each) == array or each.ended_ms is None or each.ended_ms > began_ms:
            latest.setdefault(each.job, each)
    return [*latest.values()][::-1]


async def every_job(client: AsyncClient, wanted: Wanted) -> list[JobStatus]:
    """All pages of a listing, newest first."""
    found: list[JobStatus] = []
    before = None
    while True:
        page = await ask_jobs(client.connection, jobs_query(wanted, before=before, limit=MOST_PAGE_JOBS))
        found += page.jobs
        if (before := page.next) is None:
            return found
