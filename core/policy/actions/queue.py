"""One pass over the queue.

Priorities are served in turn, highest first; where teams have quotas, jobs that would borrow wait for a
second round. Within a priority, ripe jobs come first, in their order. Each starts if it can. The first that
cannot *leads*: racks are saved up for it. A job that can use other racks than the leader leads on those. The
jobs that are left then fill gaps, least work first, wherever the leaders let them through.

What must always be true, and why:

- A pass that ends leaves no job that could start, since `wake` counts on that. A start only takes room away,
  so earlier refusals stand. But if something comes free, the pass stops, and `schedule` begins another.
- A job is bound only by the leaders that came before it in this pass. So each pass meets its leaders again,
  and a job that no longer leads loses its reservation when its turn comes.
- A pass does not read the whole queue. `Agenda` gives it the jobs that could have a new answer, and the
  others would only be refused again. Jobs that cannot start matter only while a leader is wanted, or a job
  to make moves for: the pass then *looks ahead*.
- A pass that ran out of budget is resumed at a job's id. The rest of that priority is then served by age,
  under the leaders that it had, because only so does each step get further than the last.
"""

from heapq import heapify, heappop, heappush

from keelrack.core.bits import at_least, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.queue_ledger import update_queue
from keelrack.core.books.state import Draft, Position
from keelrack.core.books.tickets import Demand, Size, Ticket
from keelrack.core.books.use import LONGEST_REVIEW_MS
from keelrack.core.policy import budget, commit, orders
from keelrack.core.policy.actions import reserve, start
from keelrack.core.policy.actions.agenda import Agenda, LookedFor
from keelrack.core.policy.plan import Request, RoomPlan
from keelrack.core.policy.rules import short_jobs, teams
from keelrack.core.policy.rules.demand import could_hold
from keelrack.core.policy.rules.holds import Saving
from keelrack.core.policy.rules.order import Turn, order_of
from keelrack.core.policy.search import defrag

OWNERS, BORROWERS = 3, 4  # the two rounds, numbered as stages of a step

_MOST_LEADERS = 4
_MOST_MOVE_SEARCHES = 2
_FRONT_DEPTH = 16  # demands that cannot start, among which jobs are looked for that moves would help
_LONG_QUEUE = 500  # so many jobs fill most holes by themselves, and moves are looked for only now and then
_LOOK_AGAIN_MS = 1_800_000  # with no event, jobs still ripen and estimates still grow
_READ_IN_A_UNIT, _TURNS_IN_A_UNIT = 10, 3  # of the budget


def start_at_once(draft: Draft) -> None:
    """The usual case, of one new job and an empty queue, needs no pass."""
    if len(draft.unqueued) != 1 or draft.heads or draft.claimants:
        return
    job = draft.jobs.get(next(iter(draft.unqueued)))
    if job is None or job.generation or job.spec.held or job.wait.awaits or job.spec.max_running:
        return
    requests = start.requests_for(draft, job, teams.allowance(draft, job.spec.team))
    found = start.find_start(draft, job, requests, moves=False)
    if isinstance(found, RoomPlan) and not (found.stops or found.moves):
        commit.start(draft, job, found, "it fits on idle nodes")


class QueuePass:
    def __init__(self, draft: Draft, since: Position) -> None:
        """If `since` lies within the queue, it only carries on with a pass that ran out of budget there."""
        self.draft, self.since, self.order = draft, since, order_of(draft)
        self.openings = draft.openings
        self.first_borrower = teams.first_borrower(draft) if draft.teams else None
        self.agenda = Agenda(draft, self.first_borrower)
        self.leaders: list[Saving] = []
        self.unled = at_least(draft.by_usable, 1)  # the racks on which nobody leads yet
        self.searches = _MOST_MOVE_SEARCHES * self._moves_are_due()
        self.looked_at: set[Demand] = set()  # for moves
        self.allowances: dict[str, teams.Allowance | None] = {}
        self.turns = 0

    def run(self) -> Position | None:
        """If the budget ran out, returns where."""
        draft = self.draft
        urgencies = self.agenda.urgencies(self._looks_ahead())
        for stage in (OWNERS,) if self.first_borrower is None else (OWNERS, BORROWERS):
            self.agenda.borrowing = stage == BORROWERS
            for urgency in urgencies:
                if (stopped_at := self._serve_priority(stage, urgency)) is not None:
                    return stage, urgency, stopped_at
                if self._interrupted():
                    return None
        draft.elect = False
        kept_off = len(draft.lines) > 1 or (draft.reservers and at_least(draft.by_closed, 1))
        saving = draft.settings.order == "fair" and kept_off and (draft.reservers or draft.teams)
        if draft.lines and draft.by_lowest_priority and short_jobs.enabled(draft):
            orders.recheck(draft, draft.now_ms + short_jobs.JUST_SAVED_MS)
        elif saving:
            orders.recheck(draft, draft.now_ms + _LOOK_AGAIN_MS)
        return None

    def _serve_priority(self, stage: int, urgency: int) -> int | None:
        """Returns the id of the oldest job that is left, if the budget ran out."""
        if (stage, urgency) > self.since[:2]:
            batches = self.agenda.batches(urgency, self._looked_for())
        else:  # its leaders are known, and some of the others have had their turn
            for ticket in self.agenda.leaders:
                if ticket.urgency == urgency and self._stage_of(ticket)[0] == stage:
                    self._lead(self.order[ticket], self._requests(ticket))
                    self.agenda.renew(self.leaders)
            if (stage, urgency) < self.since[:2]:
                return None
            batches = self.agenda.batches(urgency, self._looked_for(), self.since[2])
        for turns, unread in batches:
            resumed = (stage, urgency) == self.since[:2]
            if resumed and not self.turns:
                self.draft.work = 0  # what it took to get here again must not keep it from getting further
            else:
                self.draft.work += len(turns) // _READ_IN_A_UNIT
            left = self._serve(stage, turns, resumed)
            if self._interrupted():
                break
            if left:
                return min([turn.number for turn in left] + [unread or left[0].number])
        return None

    def _serve(self, stage: int, turns: list[Turn], by_age: bool) -> list[Turn]:
        """Give these jobs of one priority their turns. Returns those for which the budget was too small."""
        draft = self.draft
        front, rest = self._lined_up(turns, by_age)
        in_vain, patience = 0, 2
        while front or rest:
            if budget.spent(draft, at_front=self._looks_ahead()):
                return [each[2] for each in front] + rest
            if not front:
                turn = heappop(rest)
            elif not self.unled and not by_age:
                front, rest = self._lined_up([each[2] for each in front] + rest, by_age)
                continue
            elif not (turn := heappop(front)[2]).pool & self.unled and not by_age:
                heappush(rest, turn)
                continue
            known, decided, leaders = len(draft.newcomers), len(draft.decisions), len(self.leaders)
            self._take(stage, turn, may_lead=not by_age)
            if self._interrupted():
                break
            if (decided, leaders) != (len(draft.decisions), len(self.leaders)):
                update_queue(draft)
                self.allowances.pop(turn.ticket.team, None)
                self.agenda.renew(self.leaders)
                next_up = [self.order[t] for t in draft.newcomers[known:] if t.urgency == turn.ticket.urgency]
                ripe, others = self._lined_up(next_up, by_age)
                for entry in ripe:
                    heappush(front, entry)
                for other in others:
                    heappush(rest, other)
                in_vain = 0
            elif (in_vain := in_vain + 1) > patience:  # the rest may be in vain too, so drop them together
                turns = self.agenda.sift([each[2] for each in front] + rest, self._looked_for())
                draft.work += (len(front) + len(rest)) // _READ_IN_A_UNIT
                (front, rest), in_vain, patience = self._lined_up(turns, by_age), 0, 4 + len(turns) // 8
        return []

    def _lined_up(self, turns: list[Turn], by_age: bool) -> tuple[list[tuple[int, int, Turn]], list[Turn]]:
        """Two heaps: the ripe jobs while a leader is wanted, and the jobs that fill gaps."""
        if by_age:  # which makes sure that each step gets further
            return sorted([(0, turn.number, turn) for turn in turns]), []
        front = [(turn.at_ms, turn.number, turn) for turn in turns if turn.ripe] if self.unled else []
        rest = [turn for turn in turns if not turn.ripe] if front else turns
        heapify(front)
        heapify(rest)
        return front, rest

    def _take(self, stage: int, turn: Turn, may_lead: bool) -> None:
        """The job starts, or leads, or waits."""
        draft, ticket = self.draft, turn.ticket
        job, demand = draft.jobs[ticket.name], ticket.line.demand
        self.turns += 1
        draft.work += self.turns % _TURNS_IN_A_UNIT == 0
        if job.layout or job.claim or (self.agenda.is_fresh(ticket) and self._flag(turn)):
            return
        may_search = may_lead and (demand.interrupted or self._wants_moves()) and demand not in self.looked_at
        leads = may_lead and self._could_lead(ticket.line.size) and bool(turn.pool & self.unled)
        racks = self.agenda.racks_for(turn)
        if not (racks or leads or may_search or job.hold):
            return
        its_stage, allowed = self._stage_of(ticket)
        if its_stage != stage:
            return
        if allowed and (requests := self._requests(ticket)):
            moves = may_search and self._search_for_moves(ticket, requests)
            worth_trying = moves or (racks and self.agenda.worth_trying(racks, requests))
            if worth_trying and self._start(job, requests, moves):
                return
            if racks:
                self.agenda.note_refusal(turn, requests)
            if leads and self._lead(turn, requests):
                return
        if may_lead and job.hold is not None:
            orders.hold(draft, job.name, None)

    def _stage_of(self, ticket: Ticket) -> tuple[int, bool]:
        """The round in which it has its turn, and whether its team and its group let it start."""
        if not self.draft.teams:
            return OWNERS, not teams.throttled(self.draft, ticket)
        standings = teams.standings(self.draft, self._allowance(ticket), ticket)
        allowed = any(map(teams.ALLOWED.__contains__, standings))
        return BORROWERS if teams.goes_last(ticket, standings, self.first_borrower) else OWNERS, allowed

    def _allowance(self, ticket: Ticket) -> teams.Allowance | None:
        if (team := self.allowances.get(name := ticket.team)) is None:
            team = self.allowances[name] = teams.allowance(self.draft, name)
        return team

    def _requests(self, ticket: Ticket) -> list[Request]:
        job = self.draft.jobs[ticket.name]
        self.draft.work += 2
        return start.requests_for(self.draft, job, self._allowance(ticket), self.leaders, ticket)

    def _start(self, job: Job, requests: list[Request], moves: bool) -> bool:
        found = start.find_start(self.draft, job, requests, moves)
        self.draft.work += found.work + 2
        if isinstance(found, RoomPlan):
            self.draft.work += 8
            commit.start(self.draft, job, found, "it fits on idle nodes")
        return isinstance(found, RoomPlan)

    def _flag(self, turn: Turn) -> bool:
        """Tell the job, once, if it can never fit. The next of its line then has a turn, and is told too."""
        draft, ticket, demand = self.draft, turn.ticket, turn.ticket.line.demand
        known = (turn.alike, demand.nodes) in self.agenda.placeable
        if ticket.line.unplaceable or (known and not teams.never_allowed(draft, demand)):
            return False
        draft.work += 1
        if (reason := teams.unplaceable(draft, demand)) is None:
            self.agenda.placeable.add((turn.alike, demand.nodes))
            return False
        orders.hold(draft, ticket.name, None)
        orders.unplaceable(draft, draft.jobs[ticket.name], reason)
        return True

    def _could_lead(self, size: Size) -> bool:
        """The smallest jobs need no reservation, since they take whatever comes free first."""
        smallest = size.gpus == 1 or (size.nodes == 1 and not self.draft.small_jobs)
        return not smallest and self._wants_leader()

    def _wants_leader(self) -> bool:
        return bool(self.unled) and len(self.leaders) < _MOST_LEADERS

    def _lead(self, turn: Turn, requests: list[Request]) -> bool:
        draft, demand = self.draft, turn.ticket.line.demand
        racks = union([request.racks for request in requests])
        if not racks & self.unled or demand.on_node is not None:
            return False
        if not any(could_hold(draft.by_usable, each.racks, each.sizes, demand.spread) for each in requests):
            return False
        if (saving := reserve.keep_up(draft, turn, requests)) is None:
            return False
        self.leaders.append(saving)
        self.unled &= ~racks
        return True

    def _moves_are_due(self) -> bool:
        draft = self.draft
        if not (draft.settings.defrag and draft.movable_jobs):
            return False
        lines = draft.lines.values()
        jobs = (len(line) for line in lines if (first := line.first()) and not teams.throttled(draft, first))
        if draft.woken or (len(lines) < _LONG_QUEUE and sum(jobs) < _LONG_QUEUE):
            return True
        orders.recheck(draft, draft.now_ms + LONGEST_REVIEW_MS)
        return False

    def _wants_moves(self) -> bool:
        return self.searches > 0 and len(self.looked_at) < _FRONT_DEPTH

    def _search_for_moves(self, ticket: Ticket, requests: list[Request]) -> bool:
        """Whether to look for moves for this job, which is costly."""
        draft = self.draft
        self.looked_at.add(ticket.line.demand)
        if not (draft.settings.defrag and any(defrag.conceivable(draft, each) for each in requests)):
            return False
        self.searches -= 1
        due_ms = start.defrag_due_ms(draft, draft.jobs[ticket.name])
        if due_ms > draft.now_ms:
            orders.recheck(draft, due_ms)
        return due_ms <= draft.now_ms

    def _looks_ahead(self) -> bool:
        """Whether jobs matter that cannot start now: to lead, or to have others moved for them."""
        return self._wants_moves() or (self.draft.elect and self._wants_leader())

    def _looked_for(self) -> LookedFor:
        if self._wants_moves():
            return lambda _: True
        return self._could_lead if self._looks_ahead() else None

    def _interrupted(self) -> bool:
        """A pass that is catching up goes on all the same, since a new one follows it."""
        return self.draft.openings != self.openings and self.draft.unfinished is None
