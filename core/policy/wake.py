"""What is worth looking at again in this step. This is an optimisation, and never changes a decision.

A step that finishes leaves nothing that could be done, and between two reviews the queue's order stands
still. So a job that was refused can have a new answer in only three ways:

- It is *fresh*: new at the head of its line, or better off than before with its team and its group.
- A rack that it could use has *opened*: something there has ended, healed, or become possible to stop.
- A reservation lets it through that did not. So reserved racks count as opened whenever anything changes.

Nothing here knows why a job is refused. A rule that forbids more therefore needs no change here. With
`ENABLED` off, every job is tried in every step, and a property test holds that both decide the same.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from keelrack.core.bits import EVERYWHERE, NO_NODES, NO_RACKS, RackMask, at_least, bit, members, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.state import Books, Draft
from keelrack.core.books.tenancy import racks_under
from keelrack.core.books.tickets import Size, Ticket, ticket_of
from keelrack.core.containers import NOTHING
from keelrack.core.policy.plan import Request
from keelrack.core.policy.rules import short_jobs, teams, victims
from keelrack.core.policy.search import timeline
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import survey

ENABLED = True

_FEW_RACKS = 64  # beyond this many, looking at each opened rack costs more than it saves
_AT_ONCE = 256  # jobs of one size and priority that are put in order together; older ones come first


def open_everything_if_off(draft: Draft) -> None:
    if not ENABLED:
        draft.open(EVERYWHERE)


def troubled_job(draft: Draft, job: Job) -> bool:
    if draft.woken or job.name in draft.touched_jobs or _hold_touched(draft, job):
        return True
    if job.spec.max_disrupted and job.leave_by_ms is not None and job.leave_by_ms <= draft.now_ms:
        return True
    if (
        job.lost
        or job.hold
        or job.trouble.stop_due
        or draft.opened.bit_count() > _FEW_RACKS
        or draft.opened == EVERYWHERE
    ):
        return bool(draft.opened)
    if draft.opened & racks_under(job):
        return True
    # It only drains, and a node that is being drained too is no place to move to.
    return any((rack := draft.racks[n]).usable & ~rack.to_drain() for n in members(draft.opened))


def claim(draft: Draft, job: Job) -> bool:
    assert job.hold is not None
    if draft.woken or job.name in draft.touched_jobs or job.hold.moves or _hold_touched(draft, job):
        return True
    if draft.windows:  # as time passes, the job may no longer end before its nodes close
        return True
    return job.spec.team in draft.changed_teams or draft.opened == EVERYWHERE or room_elsewhere(draft, job)


def room_elsewhere(draft: Draft, job: Job) -> bool:
    """Whether a job with a claim might now go to idle nodes.

    A rack need not have opened for that: it may have been idle, but one that small jobs were kept off.
    """
    assert job.hold is not None
    counts = draft.by_idle if job.spec.preemptible else draft.by_free
    gaps = at_least(draft.by_gap, 1) if job.spec.gpus else NO_RACKS
    opened = EVERYWHERE if draft.touched_racks or draft.changed_teams or reviewed(draft) else draft.opened
    return bool(opened & (gaps | at_least(counts, len(job.hold.slices[-1].nodes))))


def _hold_touched(draft: Draft, job: Job) -> bool:
    return bool(job.held) and bool(job.held_racks & draft.touched_racks)


def has_news(draft: Draft) -> bool:
    return bool(draft.touched_jobs) or queue(draft)


def reviewed(draft: Draft) -> bool:
    return draft.review is not draft.previous.review


def queue(draft: Draft) -> bool:
    return bool(draft.opened or draft.touched_racks or draft.changed_teams or draft.elect)


def wants_victims(books: Books) -> bool:
    """Whether the end of a job's `min_run_s` could be of use to anybody."""
    return bool(books.heads or books.troubled or books.settings.keep_free_racks)


def reservation(draft: Draft, requests: list[Request], due_ms: int, by_limits: bool) -> bool:
    """Whether the job's reservation might now be planned otherwise."""
    request, changed = requests[0], draft.opened | draft.touched_racks
    if changed == EVERYWHERE or len(requests) > 1 or reviewed(draft) or (request.behind and draft.elect):
        return True
    for team in draft.changed_teams if draft.teams else ():  # whose work it may now stop, or no longer
        if team == request.demand.team:
            return True
        if team in draft.borrowers or team in draft.previous.borrowers:
            changed |= draft.by_victim_team.get(team, NO_RACKS)
    if changed & request.held_racks or changed.bit_count() > _FEW_RACKS:
        return True
    racks = map(draft.racks.__getitem__, members(changed & request.racks))
    return any(timeline.has_a_slice_by(draft, request, rack, due_ms, by_limits) for rack in racks)


class Agenda:
    """The waiting jobs that deserve a try, for one pass over the queue."""

    def __init__(self, draft: Draft, first_borrower: int | None) -> None:
        self._draft = draft
        self.leaders = [ticket_of(draft.jobs[rank[2]]) for rank in draft.reservers]
        self._everyone = draft.opened == EVERYWHERE
        self._fresh: dict[Ticket, None] = {}
        self._known = 0  # of the newcomers
        self._racks = draft.opened
        if draft.opened or draft.touched_racks or draft.elect or draft.teams:
            self._racks |= union([draft.jobs[each.name].held_racks for each in self.leaders])
        if reviewed(draft) and short_jobs.enabled(draft):
            self._racks |= union(draft.by_lowest_priority.values())
        if not self._everyone:
            for team in sorted({*draft.changed_teams, *(draft.teams if reviewed(draft) else ())}):
                self._follow_team(team)
            if draft.teams and first_borrower != teams.first_borrower(draft.previous):
                draft.elect = True
        self.renew()

    def renew(self) -> None:
        """For when a job has taken some of the room, or left its line."""
        draft = self._draft
        self._fresh |= dict.fromkeys(draft.newcomers[self._known :])
        self._known = len(draft.newcomers)
        self._fits: dict[tuple[Size, int, str | None], RackMask] = {}
        self._most: dict[tuple[int, bool, bool, int, str | None], int] = {}
        self._owners = (
            [team for team, racks in draft.by_victim_team.items() if racks & self._racks]
            if draft.teams
            else []
        )

    def is_fresh(self, ticket: Ticket) -> bool:
        return self._everyone or ticket in self._fresh

    def batches(
        self, urgency: int, looked_for: Callable[[Size], bool], since: int = 0
    ) -> Iterator[tuple[list[Ticket], int | None]]:
        """The jobs of one priority from the id `since` on, each batch with the oldest id that is left."""
        draft = self._draft
        named = (
            each for each in (*self.leaders, *self._fresh) if each.urgency == urgency and each.number >= since
        )
        extra = {each: None for each in named if self._still_waits(each)}
        unread = [(size, iter(heads)) for size, heads in draft.heads.get(urgency, {}).items()]
        if since:
            unread = [(size, (t for t in heads if t.number >= since)) for size, heads in unread]
        batch = list(extra)
        while True:
            more, oldest = [], None
            for size, heads in unread:
                if (owners := self._teams_for(size, urgency, looked_for)) is None or owners:
                    read = list(islice(heads, _AT_ONCE))
                    if len(read) == _AT_ONCE:
                        more.append((size, heads))
                        oldest = min(read[-1].number + 1, oldest or read[-1].number + 1)
                    if owners is not None:
                        read = [each for each in read if each.line.demand.team in owners]
                    batch += [each for each in read if each not in extra] if extra else read
            yield batch, oldest
            if not more:
                return
            unread, batch = more, []

    def wanted(self, urgency: int, looked_for: Callable[[Size], bool]) -> Callable[[Ticket], bool]:
        """The test that `batches` applies, for the jobs that it has given out."""
        named, sizes = {*self.leaders, *self._fresh}, self._draft.heads.get(urgency, ())
        owners = {size: self._teams_for(size, urgency, looked_for) for size in sizes}
        return lambda t: (some := owners[t.line.size]) is None or t.line.demand.team in some or t in named

    def _still_waits(self, ticket: Ticket) -> bool:
        job = self._draft.jobs.get(ticket.name)
        return job is not None and phase_of(job) == "queued" and ticket_of(job) == ticket

    def _teams_for(self, size: Size, urgency: int, looked_for: Callable[[Size], bool]) -> list[str] | None:
        """The teams whose jobs of that size are worth reading. None stands for all."""
        if self._everyone or looked_for(size) or self._fitting(size, urgency, None):
            return None
        return [team for team in self._owners if self._fitting(size, urgency, team)]

    def racks_for(self, ticket: Ticket) -> RackMask:
        """The racks that might give the job a slice, and that it has not been tried on as they are now."""
        if self.is_fresh(ticket):
            return EVERYWHERE
        if self._draft.jobs[ticket.name].hold is not None:
            return self._racks
        size, team = ticket.line.size, ticket.line.demand.team
        own = self._fitting(size, ticket.urgency, team) if team in self._owners else NO_RACKS
        return own | self._fitting(size, ticket.urgency, None)

    def _fitting(self, size: Size, urgency: int, team: str | None) -> RackMask:
        if size.privileged:
            return self._racks
        if (found := self._fits.get((size, urgency, team))) is None:
            draft, needed, found = self._draft, size.gpus or self._narrowest(size), NO_RACKS
            racks = self._racks if team is None else self._racks & draft.by_victim_team[team]
            racks &= EVERYWHERE if size.gpus else at_least(draft.by_unfixed, needed)
            for number in members(racks):
                if (
                    most := self._most.get(key := (number, size.preemptible, not size.gpus, urgency, team))
                ) is None:
                    most = self._most[key] = victims.at_most(
                        draft, draft.racks[number], size, -urgency, team, NO_NODES
                    )
                found |= bit(RackMask, number) if most >= needed else NO_RACKS
            self._fits[size, urgency, team] = found
        return found

    def _narrowest(self, size: Size) -> int:
        slice_size = size.slice_size or self._draft.settings.slice_size
        return size.nodes % slice_size or slice_size

    def worth_trying(self, ticket: Ticket, requests: list[Request]) -> bool:
        """Whether one of `racks_for` really has room for one of its slices."""
        draft, size, racks = self._draft, ticket.line.size, self.racks_for(ticket)
        if racks == EVERYWHERE or size.gpus or size.privileged or racks.bit_count() > _FEW_RACKS:
            return bool(racks)
        for request in requests:
            for number in members(racks & request.racks):
                draft.work += 1
                found = survey(Sketch(draft, request), draft.racks[number])
                if found.capacity(request.takes_spares) >= request.sizes[-1][0]:
                    return True
        return False

    def _follow_team(self, name: str) -> None:
        """Whose jobs are better off with the team, and who is better off against it."""
        draft, before = self._draft, self._draft.previous
        old, new = teams.allowance(before, name), teams.allowance(draft, name)
        heads = [draft.team_heads.get((name, preemptible), NOTHING) for preemptible in (False, True)]
        if draft.teams and (beyond := draft.borrowed_gpus(name)) > before.borrowed_gpus(name):
            if beyond > 0:
                self._racks |= draft.by_victim_team.get(name, NO_RACKS)
            elif name in draft.by_victim_team:  # its regular jobs have first call on what is left
                most_gpus = len(draft.by_gpus) - 1
                self._fresh |= {t: None for t in heads[0] if beyond + t.line.size.nodes * most_gpus > 0}
        draft.elect |= any(each.line.demand.team == name for each in self.leaders)
        if draft.group_placed is before.group_placed and teams.no_better(old, new, reviewed(draft)):
            return
        for ticket in (*heads[0], *heads[1]):
            now = teams.standings(draft, new, ticket) if new or ticket.line.throttle else ()
            if any(map(teams.ALLOWED.__contains__, now)) and now != teams.standings(before, old, ticket):
                self._fresh[ticket] = None
