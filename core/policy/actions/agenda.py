"""Which waiting jobs one pass over the queue has to try. Like `wake`, it never changes a decision.

Between two reviews the queue's order stands still. So a job that was refused can have a new answer in only
three ways:

- It is *fresh*: new at the head of its line, or better off than before with its team and its group.
- A rack that it could use has *opened*: something there has ended, healed, or become possible to stop.
- A reservation lets it through that did not. So reserved racks count as opened when the leaders may change.

What must always be true is that a job which is left out would have been refused. So each test is a bound that
errs only towards yes, and a rule that forbids more needs no change here. They go from cheap to dear:

1. `batches` reads only sizes that the opened racks could give at most, and teams that have quota for them.
2. `racks_for` finds the opened racks that could give one job a slice. It also carries a refusal over to later
   jobs that ask for no less, which holds because nothing comes free within a pass.
3. `worth_trying` surveys those racks, by the rules of the searches themselves.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from immutables import Map
from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE, NO_NODES, NO_RACKS, RackMask, at_least, bit, members, union
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.state import Draft
from keelrack.core.books.tickets import Demand, Size, Ticket, ticket_of
from keelrack.core.containers import NOTHING, Ordered
from keelrack.core.policy import wake
from keelrack.core.policy.plan import Request, RoomPlan
from keelrack.core.policy.rules import holds, short_jobs, teams, victims
from keelrack.core.policy.rules.order import Turn, order_of
from keelrack.core.policy.search import ladder
from keelrack.core.policy.search.sketch import Sketch
from keelrack.core.policy.search.survey import survey
from keelrack.events.schema import limits

_NOBODY: Set[str] = frozenset()
_NO_HEADS: Map[Size, Ordered[Ticket]] = Map()
_AT_ONCE = 256  # jobs of one size and priority that are put in order together; older ones come first

LookedFor = Callable[[Size], bool] | None
"""Whether jobs of a size matter even if they cannot start now, as long as any do."""


def _least(size: Size, usual_slice: int) -> int:
    """The GPUs of a small job, and the nodes of any other's smallest slice."""
    slice_size = size.slice_size or usual_slice
    return size.gpus or size.nodes % slice_size or slice_size


def _without(teams: Set[str], tickets: Iterator[Ticket]) -> Iterator[Ticket]:
    return (each for each in tickets if each.team not in teams)


class _Most(NamedTuple):
    """What opened racks could give at most: any of them, and each with and without its reserved nodes."""

    anywhere: int
    racks: list[tuple[int, int, int]]  # each one's number, and those two amounts


class _Refused(NamedTuple):
    """A job that found no room. Later in the pass nor will one like it that asks for no less."""

    nodes: int
    urgency: int
    length_ms: int  # where maintenance makes that count
    work_gpu_s: int  # where `short_jobs_first` does
    kept_off: frozenset[str]  # the leaders that did not let it through


class Agenda:
    """The waiting jobs that deserve a try, for one pass over the queue."""

    def __init__(self, draft: Draft, first_borrower: int | None) -> None:
        self._draft = draft
        self.leaders = list(map(ticket_of, draft.jobs_in(draft.reservers)))
        self._leading = set(self.leaders)
        self._everyone = draft.opened == EVERYWHERE
        self._fresh: dict[Ticket, None] = {}
        self._known = 0  # of the newcomers
        self._racks = draft.opened
        self._most: dict[tuple[int, bool, bool, str | None, bool], _Most] = {}
        self.borrowing = False  # the second round has begun
        self.placeable: set[tuple[Demand, int]] = set()  # what is known to fit the racks, with its nodes
        self._refused: dict[Demand, list[_Refused]] = {}  # by `Turn.alike`, and under quotas by demand too
        if not self._everyone:
            for team in sorted({*draft.changed_teams, *(draft.teams if wake.reviewed(draft) else ())}):
                self._follow_team(team)
            if draft.teams and draft.heads is not draft.previous.heads:
                draft.elect |= first_borrower != teams.first_borrower(draft.previous)
        for job in draft.jobs_in(draft.reservers):
            unsure = job.hold is not None and not job.hold.start_by_ms
            if draft.elect or (unsure and job.hold_racks & draft.touched_racks):
                self._racks |= job.hold_racks
        if draft.elect:  # a large job may no longer be waiting for sound racks
            self._racks |= at_least(draft.by_closed, 1) & at_least(draft.by_unfixed, len(draft.by_size) // 2)
        if wake.reviewed(draft) and short_jobs.enabled(draft):
            self._racks |= union(draft.by_lowest_priority.values())
        self.renew(())

    def renew(self, leaders: Sequence[holds.Saving]) -> None:
        """For when a job has taken some of the room, left its line, or become one of the `leaders`."""
        draft, self._ahead = self._draft, leaders
        self._fresh |= dict.fromkeys(draft.newcomers[self._known :])
        self._known = len(draft.newcomers)
        # A bound over all racks is dear to work out, and stays one when room is taken.
        self._most = {key: most for key, most in self._most.items() if key[-1]}
        owners = draft.by_victim_team.items() if draft.teams else ()
        near = (team for team, racks in owners if racks & self._racks)
        self._owners = dict.fromkeys((None, *near))  # None is any other
        self._named = {*self.leaders, *self._fresh}
        self._stops_own: dict[tuple[str, int, Size], bool] = {}
        self._beyond_quota: dict[Size, Set[str]] = {}
        self._quota_left: tuple[dict[str, int], dict[str, int]] | None = None

    def urgencies(self, looks_ahead: bool) -> list[int]:
        """The priorities that have jobs on the agenda, first to last."""
        return sorted(self._draft.heads if self._racks or looks_ahead else {t.urgency for t in self._named})

    def is_fresh(self, ticket: Ticket) -> bool:
        return self._everyone or ticket in self._fresh

    def batches(
        self, urgency: int, looked_for: LookedFor, since: int = 0
    ) -> Iterator[tuple[list[Turn], int | None]]:
        """The jobs of one priority from the id `since` on, each batch with the oldest id that is left."""
        order, heads, unread = order_of(self._draft), self._draft.heads.get(urgency, _NO_HEADS), []
        for size, skipped in self._wanted(urgency, looked_for).items():
            tickets = dropwhile(lambda each: each.number < since, heads[size]) if since else iter(heads[size])
            unread.append(_without(skipped, tickets) if skipped else tickets)
        named = [t for t in self._named if t.urgency == urgency and t.number >= since]
        batch = [each for each in named if self._still_waits(each)]
        while batch or unread:
            read = [list(islice(tickets, _AT_ONCE)) for tickets in unread]
            unread = [tickets for tickets, some in zip(unread, read, strict=True) if len(some) == _AT_ONCE]
            oldest = min([some[-1].number + 1 for some in read if len(some) == _AT_ONCE], default=None)
            yield list(map(order.__getitem__, {*batch, *chain.from_iterable(read)})), oldest
            batch = []

    def _still_waits(self, ticket: Ticket) -> bool:
        job = self._draft.jobs.get(ticket.name)
        if job is None or phase_of(job) != "queued":
            return False
        return ticket.name not in self._draft.touched_jobs or ticket_of(job) == ticket

    def sift(self, turns: list[Turn], looked_for: LookedFor) -> list[Turn]:
        """Those of one priority that are still worth a turn."""
        wanted = self._wanted(turns[0].ticket.urgency, looked_for) if turns else {}
        ahead, named, kept = set(filter(looked_for, wanted) if looked_for else ()), self._named, []
        for turn in turns:
            ticket, size = turn.ticket, turn.ticket.line.size
            if ticket in named or (
                (skipped := wanted.get(size)) is not None
                and ticket.team not in skipped
                and (size in ahead or self._may_be_unplaceable(turn) or self.racks_for(turn))
            ):
                kept.append(turn)
        return kept

    def _may_be_unplaceable(self, turn: Turn) -> bool:
        if not self._everyone or turn.ticket.line.unplaceable:
            return False
        known = (turn.alike, turn.ticket.line.size.nodes) in self.placeable
        return self._draft.unfinished is None or not known

    def _wanted(self, urgency: int, looked_for: LookedFor) -> dict[Size, Set[str]]:
        """The sizes of that priority that are worth reading, each with the teams that are not."""
        draft, wanted, rooms = self._draft, dict[Size, Set[str]](), dict[tuple[bool, bool], tuple[int, int]]()
        sizes, slice_size = draft.heads.get(urgency, _NO_HEADS), draft.settings.slice_size
        if self._everyone:  # a job that can never fit is told so whatever its quota, unless time is short
            hurried = draft.teams and draft.unfinished is not None
            return {size: self._out_of_round(size) if hurried else _NOBODY for size in sizes}
        for size in sizes if self._racks or looked_for else ():
            skipped: Set[str] = _NOBODY
            if not ((looked_for and looked_for(size)) or (size.privileged and self._racks)):
                if (room := rooms.get(sort := (size.preemptible, size.gpus is None))) is None:
                    each = [self._at_most(size, urgency, team).anywhere for team in self._owners]
                    room = rooms[sort] = each[0], max(each)
                if not room[1] or (least := _least(size, slice_size)) > room[1]:
                    continue
                if least > room[0]:  # only for teams that may stop their own work
                    able = {t for t in self._owners if self._at_most(size, urgency, t).anywhere >= least}
                    skipped = {*draft.teams, *filter(None, self._owners)} - able
            out = self._out_of_round(size) if draft.teams else _NOBODY
            wanted[size] = skipped | out if skipped else out
        return wanted

    def _out_of_round(self, size: Size) -> Set[str]:
        """Teams whose quotas are sure to give jobs of that size no turn in this round."""
        if self._quota_left is None:
            self._quota_left = teams.quota_left(self._draft)
        left = self._quota_left[size.preemptible]
        if self.borrowing:
            return _NOBODY if size.preemptible else left.keys()
        if size not in self._beyond_quota:
            gpus = size.gpus or size.nodes * min(self._draft.by_kind, default=(0,))[0]
            self._beyond_quota[size] = {team for team, most in left.items() if gpus > most}
        return self._beyond_quota[size]

    def racks_for(self, turn: Turn) -> RackMask:
        """The racks that might give the job a slice, and that it has not been tried on as they are now."""
        draft, ticket, size = self._draft, turn.ticket, turn.ticket.line.size
        fresh = self.is_fresh(ticket)
        if size.privileged or ticket in self._leading:
            own = draft.jobs[ticket.name].hold_racks & draft.touched_racks
            return EVERYWHERE if fresh else self._racks | own
        whose: tuple[str | None, ...]
        if self._is_refused(turn, turn.alike):  # but that job could not stop this one's own team's work
            if not (draft.teams and self._may_stop_own(ticket)) or self._is_refused(turn, ticket.line.demand):
                return NO_RACKS
            whose = (ticket.team,)
        elif fresh:
            return EVERYWHERE
        else:
            whose = (None, ticket.team) if ticket.team in self._owners else (None,)
        needed, found = _least(size, draft.settings.slice_size), NO_RACKS
        for team in whose:
            bound = self._at_most(size, ticket.urgency, team, fresh)
            for number, most, unreserved in bound.racks if bound.anywhere >= needed else ():
                if unreserved >= needed or (most >= needed and len(self._kept_off(turn)) < len(self._ahead)):
                    found |= bit(RackMask, number)
        return found

    def _may_stop_own(self, ticket: Ticket) -> bool:
        if (known := self._stops_own.get(key := (ticket.team, ticket.urgency, ticket.line.size))) is None:
            known = self._stops_own[key] = victims.may_stop_own(self._draft, ticket)
        return known

    def _at_most(self, size: Size, urgency: int, team: str | None, everywhere: bool = False) -> _Most:
        key = urgency, size.preemptible, size.gpus is None, team, everywhere
        if (known := self._most.get(key)) is None:
            draft, ahead, found = self._draft, [each.turn.ticket.name for each in self._ahead], []
            racks = EVERYWHERE if everywhere else self._racks
            racks &= EVERYWHERE if team is None else draft.by_victim_team.get(team, NO_RACKS)
            for number in members(racks):
                if not ((rack := draft.racks[number]).unfixed or size.gpus):
                    continue
                claimed = kept = NO_NODES
                for held in rack.holds:
                    if held.claim and draft.jobs[held.job].seniority[0] <= urgency:
                        claimed |= held.nodes
                    if held.job in ahead:
                        kept |= held.nodes
                if (most := victims.at_most(draft, rack, size, -urgency, team, claimed)) > 0:
                    both = claimed | kept
                    rest = victims.at_most(draft, rack, size, -urgency, team, both) if kept else most
                    found.append((number, most, rest))
            known = self._most[key] = _Most(max([each[1] for each in found], default=0), found)
        return known

    def worth_trying(self, racks: RackMask, requests: list[Request]) -> bool:
        """Whether one of these racks really has room for one of the job's slices."""
        draft = self._draft
        if wake.too_many(racks) or requests[0].demand.on_node:
            return True
        if requests[0].demand.gpus is not None:
            found = ladder.find_room(draft, [replace(each, racks=each.racks & racks) for each in requests])
            draft.work += found.work
            return isinstance(found, RoomPlan)
        for request in requests:
            for number in members(racks & request.racks):
                draft.work += 1
                if survey(Sketch(draft, request), draft.racks[number]).capacity >= request.sizes[-1][0]:
                    return True
        return False

    def note_refusal(self, turn: Turn, requests: list[Request]) -> None:
        draft, request, ticket = self._draft, requests[0], turn.ticket
        goes_first = short_jobs.enabled(draft)
        untried = turn.pool & at_least(draft.by_size, 1) & ~union([each.racks for each in requests])
        uneven = any(each.within_quota != request.within_quota for each in requests)
        if not wake.ENABLED or untried or uneven or (goes_first and request.work_gpu_s is None):
            return
        terms = ticket.urgency, ticket.length_ms * bool(draft.windows), turn.work_gpu_s * goes_first
        refused = _Refused(request.demand.nodes, *terms, request.kept_off)
        holds_for_all_teams = not draft.teams or self.borrowing or request.within_quota
        if holds_for_all_teams and not self._is_refused(turn, turn.alike):
            self._refused.setdefault(turn.alike, []).append(refused)
        if draft.teams:
            self._refused.setdefault(request.demand, []).append(refused)

    def _is_refused(self, turn: Turn, like: Demand) -> bool:
        """Whether a refusal earlier in the pass carries over to this job."""
        ticket = turn.ticket
        for nodes, urgency, length_ms, work_gpu_s, kept_off in self._refused.get(like, ()):
            no_less = nodes <= ticket.line.size.nodes and length_ms <= ticket.length_ms
            no_better = no_less and urgency <= ticket.urgency and work_gpu_s <= turn.work_gpu_s
            if no_better and (not kept_off or kept_off <= self._kept_off(turn)):
                return True
        return False

    def _kept_off(self, turn: Turn) -> frozenset[str]:
        within_quota = self._draft.has_quota(turn.ticket.team) and not self.borrowing
        return holds.place_in_queue(self._draft, self._ahead, turn, within_quota).kept_off

    def _follow_team(self, name: str) -> None:
        """Whose jobs are better off with the team, and who is better off against it."""
        draft, before = self._draft, self._draft.previous
        old, new = teams.allowance(before, name), teams.allowance(draft, name)
        heads = [draft.team_heads.get((name, preemptible), NOTHING) for preemptible in (False, True)]
        if draft.teams and (beyond := draft.borrowed_gpus(name)) > before.borrowed_gpus(name):
            if beyond > 0:
                self._racks |= draft.by_victim_team.get(name, NO_RACKS)
            elif name in draft.by_victim_team:  # its regular jobs have first call on what is left
                most_gpus = draft.largest_node
                self._fresh |= {t: None for t in heads[0] if beyond + t.line.size.nodes * most_gpus > 0}
        led = [each for each in self.leaders if each.team == name]
        draft.elect |= any(teams.standings(draft, new, t) != teams.standings(before, old, t) for t in led)
        same_leaders = draft.reservers is before.reservers or not draft.group_heads
        same_groups = same_leaders and draft.group_placed is before.group_placed
        if same_groups and teams.no_better(old, new, wake.reviewed(draft)):
            return
        most_nodes = limits.JOB_NODES
        if new is not None and new.quota is not None and draft.by_kind:
            most_nodes = max(1, (new.quota - new.pinned) // min(draft.by_kind)[0])
        for ticket in (*(each for each in heads[0] if each.line.size.nodes <= most_nodes), *heads[1]):
            now = teams.standings(draft, new, ticket) if new or ticket.line.throttle else ()
            if any(map(teams.ALLOWED.__contains__, now)) and now != teams.standings(before, old, ticket):
                self._fresh[ticket] = None
