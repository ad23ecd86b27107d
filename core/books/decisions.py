"""Enters a decision in the books, whether the policy just made it or a journal recorded it."""

from msgspec.structs import replace

from keelrack.core.books.job_ledger import put_job
from keelrack.core.books.jobs import Job, Leaving
from keelrack.core.books.rack_ledger import put_node
from keelrack.core.books.state import EVERYWHERE, Books, Draft
from keelrack.events.schema import (
    Alarm,
    Decision,
    Defrag,
    Hold,
    Outcome,
    Place,
    Quarantine,
    Recheck,
    Release,
    Relocate,
    Slice,
    Stop,
    StopReason,
    Swap,
    Unplaceable,
)

# A stop for any other reason requeues the job.
OUTCOMES: dict[StopReason, Outcome] = {
    "cancelled": "cancelled",
    "completed": "succeeded",
    "failed": "failed",
    "time_limit": "time_limit",
}

_REMEMBERED_GENERATIONS = 64
_REST_AFTER_ALARM_MS = 10_000


def enter_decision(draft: Draft, decision: Decision) -> None:
    """Notices that only tell of something, such as `job_ended`, change nothing here."""
    match decision:
        case Place():
            _place(draft, draft.jobs[decision.job], decision)
        case Stop():
            _stop(draft, draft.jobs[decision.job], decision)
        case Swap() | Relocate() | Defrag():
            _rearrange(draft, draft.jobs[decision.job], decision)
        case Hold():
            job = draft.jobs[decision.job]
            put_job(draft, job, replace(job, hold=decision))
        case Release():
            job = draft.jobs[decision.job]
            put_job(draft, job, replace(job, hold=None))
        case Unplaceable():
            job = draft.jobs[decision.job]
            put_job(draft, job, replace(job, unplaceable=True))
        case Quarantine():
            node = replace(draft.nodes[decision.node], quarantined_until_ms=decision.until_ms, outages_ms=())
            put_node(draft, decision.node, node)
        case Recheck():
            draft.recheck_ms = decision.at_ms
        case Alarm():
            draft.recheck_ms = draft.now_ms
            draft.rest_until_ms = draft.now_ms + _REST_AFTER_ALARM_MS


def left_behind(old: tuple[Slice, ...], new: tuple[Slice, ...]) -> tuple[Slice, ...]:
    """What of the old layout is not in the new one."""
    if not new:
        return old
    left = []
    for before, after in zip(old, new, strict=True):
        if before != after:
            kept = set(after.nodes)
            left.append(replace(before, nodes=tuple(node for node in before.nodes if node not in kept)))
    return tuple(left)


def gpus_in(books: Books, layout: tuple[Slice, ...]) -> int:
    return sum([len(p.gpus) if p.gpus else len(p.nodes) * books.rack_named(p.rack).gpus for p in layout])


def _place(draft: Draft, job: Job, command: Place) -> None:
    now_ms, draft.generation = draft.now_ms, command.generation
    placed = replace(
        job,
        unplaceable=False,
        hold=None,
        layout=command.slices,
        gpus=gpus_in(draft, command.slices),
        placed_ms=now_ms,
        placed_generation=command.generation,
        restarted_ms=now_ms,
        restart_generation=command.generation,
        working_ms=now_ms,
        announced=False,
        command=command,
        issued=_issued(job, command.generation),
        asked_ms=now_ms,
        retry_ms=None,
    )
    put_job(draft, job, placed)


def _rearrange(draft: Draft, job: Job, command: Swap | Relocate | Defrag) -> None:
    now_ms, draft.generation = draft.now_ms, command.generation
    left = left_behind(job.layout, command.slices)
    mended = {node for part in left for node in part.nodes}
    if isinstance(command, Swap):
        mended.add(command.failed)
    new = replace(
        job,
        layout=command.slices,
        leaving=(*job.leaving, Leaving(command.generation, left)) if left else job.leaving,
        gpus=gpus_in(draft, command.slices),
        lost=tuple(each for each in job.lost if each[0] not in mended),
        command=command,
        issued=_issued(job, command.generation),
        asked_ms=now_ms,
    )
    if not isinstance(command, Swap):
        new = replace(new, restarted_ms=now_ms, restart_generation=command.generation, working_ms=now_ms)
    if isinstance(command, Defrag):
        new = replace(new, moving=job.moving + len(mended))
    put_job(draft, job, new)


def _stop(draft: Draft, job: Job, command: Stop) -> None:
    draft.generation = command.generation
    again = not job.layout
    stopping = replace(
        job,
        hold=None,
        layout=(),
        leaving=job.leaving if again else (*job.leaving, Leaving(command.generation, job.layout)),
        gpus=0,
        command=command,
        issued=_issued(job, command.generation),
        asked_ms=draft.now_ms,
        failures=job.failures + (command.reason == "command_failed" and not again),
        stop_failures=job.stop_failures + again,
        lost=(),
        failing_ms=None,
        stop_due=None,
        detail="",
        retry_ms=None,
        outcome=job.outcome or OUTCOMES.get(command.reason),
    )
    put_job(draft, job, stopping)
    if stopping.stop_failures == 1:
        draft.opened = EVERYWHERE  # whoever waits for these nodes had better look elsewhere


def _issued(job: Job, generation: int) -> tuple[int, ...]:
    return (*job.issued[1 - _REMEMBERED_GENERATIONS :], generation)
