"""Every rule about planned maintenance: who may use a node until it closes, and when work moves off it."""

from typing import Literal

from keelrack.core.bits import NO_RACKS, NodeMask, RackMask, mask_of, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import command_timeout_s
from keelrack.core.books.racks import NEVER_MS, Rack
from keelrack.core.books.state import Books
from keelrack.core.books.windows import NEAR_MS
from keelrack.core.policy.rules.costs import next_checkpoint_ms
from keelrack.events.schema import limits

_JUST_SAVED_MS = 60_000
_MOST_HORIZONS = 4


def gone_by_ms(job: Job, start_ms: int) -> int:
    """When the job will have left at the latest. One with no time limit counts as having the longest."""
    began_ms = job.placement.placed_ms if job.layout else start_ms
    return began_ms + 1000 * (job.spec.time_limit_s or limits.SECONDS) + job.grace_ms


def needs_until_ms(job: Job, start_ms: int) -> int:
    """Until when nodes must stay open for the job to be put there. A preemptible one need only get off."""
    return start_ms + job.grace_ms + 1 if job.spec.preemptible else gone_by_ms(job, start_ms)


def closes_ms(books: Books, nodes: tuple[str, ...]) -> int:
    """When maintenance first closes one of these nodes."""
    times = (node.closes_ms for name in nodes if (node := books.nodes.get(name)))
    return min(filter(None, times), default=NEVER_MS)


def horizons(books: Books, job: Job, nodes: tuple[str, ...]) -> list[int]:
    """For a slice that has to leave these nodes: until when its new ones should stay open, best first.

    Where none stays open to the job's end, the last to close is best, since it may never have to move again.
    """
    gone_ms = gone_by_ms(job, books.now_ms)
    least_ms = max(min(closes_ms(books, nodes), books.now_ms + NEAR_MS), books.now_ms + job.grace_ms)
    starts = sorted({w.starts_ms for w in books.windows.values() if least_ms < w.starts_ms < gone_ms})
    return [gone_ms, *starts[::-1][:_MOST_HORIZONS], *starts[: len(starts) > _MOST_HORIZONS]]


def closing_sooner(books: Books, job: Job, index: int) -> RackMask:
    """The racks whose maintenance would make that slice move sooner than it has to where it is."""
    if not books.windows:
        return NO_RACKS
    until_ms = min(gone_by_ms(job, books.now_ms), closes_ms(books, job.layout[index].nodes) + 1)
    sooner = (w.rack for w in books.windows.values() if w.rack and w.starts_ms < until_ms)
    return mask_of(RackMask, [books.rack_numbers[name] for name in sooner])


def is_drained(books: Books, name: str) -> bool:
    """By an operator, as opposed to ahead of planned maintenance."""
    node = books.nodes.get(name)
    return node is not None and "drain" in (node.cordon, books.racks[node.rack].cordon)


def why_leaving(books: Books, job: Job) -> Literal["fault", "drain", "maintenance"]:
    """Of a job that needs other nodes."""
    if job.lost:
        return "fault"
    return "drain" if any(is_drained(books, node) for node in job.nodes) else "maintenance"


def closing(rack: Rack, before_ms: int) -> NodeMask:
    """The nodes whose maintenance starts before then."""
    return union([nodes for starts_ms, nodes in rack.closing if starts_ms < before_ms])


def move_at_ms(books: Books, job: Job, closes_ms: int) -> int | None:
    """When to move the job off a node that closes then, or None if it will have ended anyway.

    That is just after a checkpoint if one comes in time, and otherwise as late as is safe.
    """
    if gone_by_ms(job, books.now_ms) <= closes_ms:
        return None
    if job.spec.max_disrupted is not None:
        return books.now_ms  # its group moves a few at a time, which takes longer
    last_call_ms = closes_ms - 2000 * command_timeout_s(job, books.settings) - job.grace_ms
    if (saved_ms := job.placement.checkpointed_ms) is not None and books.now_ms - saved_ms <= _JUST_SAVED_MS:
        return books.now_ms
    return min(last_call_ms, next_checkpoint_ms(job, books.now_ms, _JUST_SAVED_MS) or last_call_ms)
