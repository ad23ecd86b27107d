"""Jobs as Slurm calls them: `17` for a job, `1000000042` for an array and `1000000042_3` for a job in it."""

import re
from collections.abc import Iterable
from contextlib import suppress

from keelrack.cli.jobs.naming import ARRAY_ID, FIRST_ARRAY_ID, every_job
from keelrack.events.client import AsyncClient, UnknownJob
from keelrack.events.errors import BadInput
from keelrack.events.schema.reports import JobStatus

_ID = re.compile(r"([0-9]{1,15})(_[0-9]{1,9})?")


def slurm_id(job: JobStatus) -> str:
    array = (job.metadata or {}).get(ARRAY_ID)
    return f"{array}_{job.job.rpartition('_')[2]}" if type(array) is int else str(job.job_id)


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
                for key in {slurm_id(job), slurm_id(job).partition("_")[0]}:
                    own.setdefault(key, []).append(job)
        found[text] = own.get(text, [])
    return found
