"""Saving up for a job that cannot start, whether it lacks racks or its team's quota.

Without this, small jobs would take each GPU as it came free, and a large one would never get enough. What is
being saved need not lie idle, though: a later job may have it if it will be gone in time.
"""

from msgspec import Struct

from keelrack.core.books.racks import NEVER_MS
from keelrack.core.books.state import Books
from keelrack.core.policy.rules.order import HOUR_MS, Turn

# Estimates can be wrong, so they get a job through only until the one that it passes has waited this long.
TRUST_DESPITE_LIMIT_MS = 24 * HOUR_MS
TRUST_MS = 7 * 24 * HOUR_MS
_MARGIN = 2  # a job that cannot be stopped must be expected to end in half the time that there is


class Saving(Struct, frozen=True, gc=False):
    """What is kept for the job whose `turn` it is, and when that job is to start."""

    turn: Turn
    sure_ms: int  # by time limits; NEVER_MS if they do not tell
    due_ms: int  # by estimates too
    spare_gpus: int = 0  # of a team's limit: what the job will not need
    within_quota: bool = False


def lets_through(books: Books, saving: Saving, turn: Turn) -> bool:
    """Whether a job that comes later may have what is being saved."""
    ticket, first = turn.ticket, saving.turn.ticket
    if first.line.demand.interrupted:
        return False  # jobs mostly end well before their limits, so any that is let in costs it time
    if books.now_ms + ticket.length_ms <= saving.sure_ms < NEVER_MS:
        return True
    if ticket.urgency != first.urgency or books.settings.order == "fifo":
        return False
    if not saving.turn.ripe:
        return True
    if waited_ms(books, saving.turn) >= (TRUST_MS if ticket.limit_s is None else TRUST_DESPITE_LIMIT_MS):
        return False
    margin = 1 if ticket.line.size.preemptible and books.settings.short_jobs_first else _MARGIN
    return books.now_ms + min(margin * turn.estimate_ms, ticket.length_ms) <= saving.due_ms < NEVER_MS


def waited_ms(books: Books, turn: Turn) -> int:
    return books.review.at_ms - turn.ticket.since_ms


def goes_by_limits(books: Books, turn: Turn) -> bool:
    """Whether estimates have no say in what is saved up for this job."""
    return books.settings.order == "fifo" or waited_ms(books, turn) >= TRUST_MS
