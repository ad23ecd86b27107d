"""The one place where the queue's indexes are written.

They are brought up to date only before they are read, since most jobs start in the step that brings them.
"""

from itertools import islice

from immutables import Map

from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.state import Draft, State, frozen
from keelrack.core.books.tickets import Ticket, ticket_of
from keelrack.core.containers import NOTHING, Ordered, refiled, stored

_LINE_DEPTH = 64  # jobs of one line that are looked through for shorter ones


def finished(draft: Draft) -> State:
    update_queue(draft)
    return frozen(draft)


def update_queue(draft: Draft) -> None:
    if not draft.unqueued:
        return
    changed, draft.unqueued = draft.unqueued, {}
    for name, before in changed.items():
        old, new = _ticket(before), _ticket(draft.jobs.get(name))
        if old != new:
            if old is not None:
                _exchange(draft, old, old, None)
            if new is not None:
                _exchange(draft, new, None, new)


def _ticket(job: Job | None) -> Ticket | None:
    return ticket_of(job) if job is not None and phase_of(job) == "queued" else None


def _heads(line: Ordered[Ticket]) -> list[Ticket]:
    """The first job, and each that is shorter than all before it. No other could start while they cannot."""
    heads: list[Ticket] = []
    for ticket in islice(line, _LINE_DEPTH):
        if not heads or ticket.length_ms < heads[-1].length_ms:
            heads.append(ticket)
    return heads


def _exchange(draft: Draft, like: Ticket, old: Ticket | None, new: Ticket | None) -> None:
    line = like.line
    before = _heads(draft.lines.get(line, NOTHING))
    draft.lines = refiled(draft.lines, line, old, new)
    after = _heads(draft.lines.get(line, NOTHING))
    if before == after:
        return
    sizes, key = draft.heads.get(like.urgency, Map()), (line.demand.team, line.demand.preemptible)
    arrived = [each for each in after if each not in before]
    for gone, come in [(each, None) for each in before if each not in after] + [(None, t) for t in arrived]:
        sizes = refiled(sizes, line.size, gone, come)
        draft.team_heads = refiled(draft.team_heads, key, gone, come)
        if line.throttle is not None:
            was, now = ((each.team, each.number) if each else None for each in (gone, come))
            draft.group_heads = refiled(draft.group_heads, line.throttle[0], was, now)
    draft.heads = stored(draft.heads, like.urgency, sizes)
    draft.newcomers += arrived
    draft.changed_teams.add(line.demand.team)
