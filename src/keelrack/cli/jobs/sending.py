"""Sends what `keelrack submit` has put together, and tells what became of it."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from keelrack.cli.common.calls import check_receipts, note
from keelrack.cli.common.output import console, print_json
from keelrack.cli.render import print_explanation
from keelrack.cli.render.terminal import say
from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.schema.reports import JobStatus
from keelrack.events.words import count, listing, node_list

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient, Receipt


async def rehearse(
    client: "AsyncClient", name: str, fields: Mapping[str, Any], indices: Sequence[int] | None, as_json: bool
) -> None:
    if indices:
        note(f"this is for the first of {count(len(indices), 'job')}")
    explanation = await client.dry_run(f"{name}_{indices[0]}" if indices else name, **fields)
    if as_json:
        print_json(explanation)
    else:
        print_explanation(console(), explanation, clock.now_ms(), dry_run=True)


async def send_job(
    client: "AsyncClient", name: str, fields: Mapping[str, Any], wait: bool, as_json: bool
) -> bool:
    """False if it waited, and the job did not succeed."""
    receipt = await client.submit(name, **fields)
    # By now a later job may have the name of one that was submitted before.
    status, run = None, (receipt.outcome == "duplicate" and receipt.job_id) or name
    if not as_json:
        say(
            console(), f"Submitted {name}{' before, under that id' if receipt.outcome == 'duplicate' else ''}"
        )
    try:
        if wait:
            async for status in client.watch(run):
                _progress(status, as_json)
        else:
            _progress(status := await client.job(run), as_json)
    except KeelrackError as error:
        if wait:
            raise
        note(f"the job is submitted, but its state is unknown: {error}")
    if as_json:
        print_json({"job": name, **msgspec.to_builtins(receipt), "status": status})
    return not wait or (status is not None and status.outcome == "succeeded")


async def send_jobs(client: "AsyncClient", jobs: Mapping[str, Mapping[str, Any]]) -> "list[Receipt]":
    """Raises unless the scheduler took them all."""
    from keelrack.events.client.arguments import job_event

    first, *rest = [job_event(job, fields) for job, fields in jobs.items()]
    # What the scheduler has against one, it mostly has against all, so the first goes alone.
    receipts = await client.send_all([first])
    if receipts[0].outcome != "rejected":
        receipts += await client.send_all(rest)
    check_receipts(receipts)
    return receipts


async def send_array(
    client: "AsyncClient", name: str, jobs: Mapping[str, Mapping[str, Any]], wait: bool, as_json: bool
) -> bool:
    """False if it waited, and one of the jobs did not succeed."""
    receipts = await send_jobs(client, jobs)
    if not as_json:
        before = " before, under that id" * all(receipt.outcome == "duplicate" for receipt in receipts)
        say(console(), f"Submitted {name}{before}: {count(len(jobs), 'job')}, {node_list(jobs)}")
    ended: dict[str, JobStatus] = {}

    async def await_end(job: str, job_id: int | None) -> None:
        ended[job] = await client.wait(job_id or job)
        _progress(ended[job], as_json)

    if wait:  # all at once, or the scheduler may have forgotten a job by the time that its turn comes
        await asyncio.gather(*map(await_end, jobs, (receipt.job_id for receipt in receipts)))
    if as_json:
        rows = zip(jobs, msgspec.to_builtins(receipts), strict=True)
        print_json([{"job": job, **receipt, "status": ended.get(job)} for job, receipt in rows])
    return all(status.outcome == "succeeded" for status in ended.values())


def _progress(status: JobStatus, as_json: bool) -> None:
    if as_json:
        return
    if status.state == "ended":
        why = f": {status.reason}" if status.outcome == "failed" and status.reason else ""
        say(console(), f"{status.job} has ended: {status.outcome}{why}")
    elif status.slices:
        racks = listing(list(dict.fromkeys(part.rack for part in status.slices)))
        say(console(), f"{status.job} is {status.state} on {racks}")
    else:
        say(console(), f"{status.job} is {status.state}{': ' if status.reason else ''}{status.reason}")
