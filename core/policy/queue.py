"""Serves waiting jobs in order of priority, then age. The first that cannot start gets room saved up."""

import heapq
from collections.abc import Callable
from itertools import islice

from keelrack.core.bits import at_least, members, union
from keelrack.core.books.decisions import gpus_in
from keelrack.core.books.job_ledger import line_of
from keelrack.core.books.jobs import Job, Rank
from keelrack.core.books.state import EVERYWHERE, Books, Draft
from keelrack.core.policy import claims, defrag, orders, quotas, reservation
from keelrack.core.policy.demand import least_gpus, never_fits, sizes_of
from keelrack.core.policy.planning import defrag_due_ms, start_for
from keelrack.core.policy.seeker import Seeker
from keelrack.events.schema import Hold, Unplaceable

_MOST_LEADERS = 4  # each for racks that no earlier one may use
_MOST_SEARCHES = 2  # for defrag plans, in one pass
_BACKFILL_DEPTH = 64  # jobs of one shape looked through for one that is short enough
_FEW_RACKS = 32


def serve_newcomer(draft: Draft) -> bool:
    """The usual case of one new job and no new room. False if the whole queue needs a look after all."""
    if len(draft.newcomers) != 1:
        return not draft.newcomers
    job = draft.jobs[draft.newcomers[0]]
    first = line_of(draft, job).first() == job.rank
    if first or _ends_in_time(draft, job.spec.time_limit_s):
        seeker = Seeker(draft, job)
        if _start(seeker, draft, EVERYWHERE, may_move=first and _in_good_standing(seeker)):
            return not draft.opened
    draft.newcomers.clear()
    return _flag_if_unplaceable(draft, job) or not first


def serve(draft: Draft, opened: int) -> None:
    """Give each shape a turn on the racks that have `opened`; a newcomer gets one on all of them."""
    turns = _Turns(draft, opened)
    turn_of = _turn_order(draft)
    candidates = sorted(map(turn_of, draft.heads))
    while candidates and not orders.spent(draft):
        if (following := turns.take(draft.jobs[heapq.heappop(candidates)[-1][2]])) is not None:
            heapq.heappush(candidates, turn_of(following))
    for _, _, name, _ in draft.reservers:
        if name not in turns.leaders and not orders.spent(draft):
            orders.hold(draft, name, None)
    for name in sorted(turns.newcomers):
        job = draft.jobs[name]
        if not (job.layout or job.hold or orders.spent(draft)):
            _flag_if_unplaceable(draft, job)


def _turn_order(books: Books) -> Callable[[Rank], tuple[Rank, bool, Rank]]:
    """By rank, but a job within its team's quota goes before any borrower, which it would only stop again."""

    def owed(rank: Rank) -> bool:
        job = books.jobs[rank[2]]
        return job.spec.team in books.teams and Seeker(books, job).guaranteed

    borrowers = (rank for rank in books.heads if books.jobs[rank[2]].spec.preemptible and not owed(rank))
    first = next(borrowers, None) if books.teams else None
    return lambda rank: (first, False, rank) if first and rank > first and owed(rank) else (rank, True, rank)


class _Turns:
    """One pass over the queue. A job leads if it is the first, for some racks, that cannot start."""

    def __init__(self, draft: Draft, opened: int) -> None:
        self.draft, self.opened = draft, opened
        self.newcomers = set(draft.newcomers)
        draft.newcomers.clear()
        self.leaders: list[str] = []
        self.unled = (1 << len(draft.racks)) - 1
        self.widest = _widest(draft, opened)
        self.searches = _MOST_SEARCHES if draft.settings.defrag else 0

    def take(self, job: Job) -> Rank | None:
        """Give the job its turn, and return the next of its shape that deserves one."""
        draft, spec, everywhere = self.draft, job.spec, self.opened == EVERYWHERE
        untried = job.name in self.newcomers or (spec.team in draft.teams and quotas.eased(draft, spec.team))
        may_lead = self.unled != 0 and len(self.leaders) < _MOST_LEADERS
        may_move = self.searches > 0 and spec.gpus is None and (spec.nodes > 1 or draft.gap_nodes > 0)
        if not (may_lead or may_move or untried or everywhere or _narrowest(draft, job) <= self.widest):
            return None
        seeker = Seeker(draft, job)
        in_good_standing = _in_good_standing(seeker)
        may_lead = may_lead and in_good_standing and seeker.pool & self.unled != 0
        review = everywhere or (may_lead and job.hold is None and _new_order(draft))
        may_move = may_move and in_good_standing and self._search_is_due(seeker, review or untried)
        racks = EVERYWHERE if untried else _worth_trying(seeker, self.opened, self.widest)
        if (racks or may_move) and _start(seeker, draft, racks, may_move):
            self.widest, following = _widest(draft, self.opened), line_of(draft, job).first()
            if untried and following is not None:
                self.newcomers.add(following[2])
            return following
        if may_lead and _lead(draft, job, review):
            self.leaders.append(job.name)
            self.unled &= ~seeker.pool
            return None
        if everywhere:
            _flag_line(draft, job)
        return _short_enough(draft, job) if racks else None

    def _search_is_due(self, seeker: Seeker, review: bool) -> bool:
        """Whether to look for moves for this job, which is costly."""
        draft, job = self.draft, seeker.job
        if not defrag.conceivable(seeker, sizes_of(draft, job.spec, seeker.pool), seeker.pool):
            return False
        self.searches -= 1
        if (due_ms := defrag_due_ms(draft, job)) > draft.now_ms:
            orders.recheck(draft, due_ms)
            return False
        return review or draft.matured or defrag.has_more_to_gain(seeker, draft.previous)


def _widest(books: Books, opened: int) -> int:
    """The largest slice that one of the opened racks could give anybody but a job that holds it."""
    if opened == EVERYWHERE or opened.bit_count() > _FEW_RACKS:
        return len(books.by_size)
    widest = 0
    for number in members(opened):
        rack = books.racks[number]
        claimed = union([held.nodes for held in rack.holds if held.claim])
        widest = max(widest, (rack.usable & ~(rack.fixed | claimed)).bit_count())
    return widest


def _narrowest(books: Books, job: Job) -> int:
    """The fewest nodes of one rack that could be of use to the job."""
    spec = job.spec
    if spec.gpus is not None:
        return 0
    size = spec.slice_size or books.settings.slice_size
    return spec.nodes % size or size


def _worth_trying(seeker: Seeker, opened: int, widest: int) -> int:
    """It did not fit before, so now it must use an opened rack; a job of one slice, nothing else."""
    books, job = seeker.books, seeker.job
    if not seeker.pool & opened or (_narrowest(books, job) > widest and not job.held_racks() & opened):
        return 0
    return opened if sizes_of(books, job.spec, seeker.pool)[0][0] == job.spec.nodes else EVERYWHERE


def _new_order(draft: Draft) -> bool:
    """Whether a job may have come to lead in this step."""
    before = draft.previous
    return before.reservers is not draft.reservers or before.heads is not draft.heads


def _in_good_standing(seeker: Seeker) -> bool:
    """Jobs are not moved, nor racks saved up, for one that its team's limits hold back or that borrows."""
    books, job = seeker.books, seeker.job
    team = books.teams.get(job.spec.team)
    if team is None or seeker.guaranteed:
        return True
    gpus = least_gpus(books, job.spec, seeker.pool)
    return team.quota_gpus is None and not quotas.obstacle(books, job, gpus)


def _start(seeker: Seeker, draft: Draft, racks: int, may_move: bool) -> bool:
    """Place the job, or begin to make room for it."""
    job = seeker.job
    if job.spec.team in draft.teams and quotas.obstacle(draft, job, least_gpus(draft, job.spec, seeker.pool)):
        return False
    if (start := start_for(seeker, racks, may_move)) is None:
        return False
    layout = start.slices if isinstance(start, Hold) else start
    if seeker.guaranteed:
        for own in quotas.over_cap(draft, job, gpus_in(draft, layout), tuple(seeker.doomed)):
            if orders.spent(draft):
                return False
            orders.stop(draft, own, "preempted", "stopped to keep its team under its cap", job.name)
    if isinstance(start, Hold) and not all(claims.vacant(draft, part) for part in layout):
        orders.hold(draft, job.name, start)
        claims.advance(draft, draft.jobs[job.name], 0)
    else:
        orders.place(draft, job, layout, "it fits on idle nodes")
    return True


def _lead(draft: Draft, job: Job, review: bool) -> bool:
    """Keep the job's reservation up to date. False if the usable nodes would not hold it even empty."""
    if job.spec.gpus == 1 or (job.spec.nodes == 1 and not job.spec.gpus and _no_shared_nodes(draft)):
        return not never_fits(draft, job.spec)  # it takes the first GPU or node to come free anyway
    hold = job.hold
    if hold is None or review or reservation.outdated(draft, job):
        hold = reservation.plan(Seeker(draft, job))
    if hold is None:
        return False
    resting, changes_ms = reservation.rest(draft, job, hold)
    orders.hold(draft, job.name, None if resting else hold)
    if len(draft.heads) > 1:
        orders.recheck(draft, changes_ms)
    return True


def _no_shared_nodes(books: Books) -> bool:
    return not at_least(books.by_gap, 1) and not any(books.jobs[rank[2]].spec.gpus for rank in books.heads)


def _window_ms(books: Books) -> int:
    """How long a job may run on some reservation's nodes."""
    holds = [books.jobs[rank[2]].hold for rank in books.reservers]
    return max([hold.start_by_ms or 0 for hold in holds if hold], default=0) - books.now_ms


def _ends_in_time(books: Books, limit_s: int | None) -> bool:
    return limit_s is not None and 1000 * limit_s <= _window_ms(books)


def _short_enough(books: Books, job: Job) -> Rank | None:
    """A later job of this shape that would end before a reservation falls due, where this one would not."""
    if job.spec.preemptible or (window_ms := _window_ms(books)) <= 0 or _ends_in_time(books, job.rank[3]):
        return None
    line = islice(line_of(books, job), _BACKFILL_DEPTH)
    return next((rank for rank in line if rank[3] is not None and 1000 * rank[3] <= window_ms), None)


def _flag_line(draft: Draft, job: Job) -> None:
    """Tell the jobs of this shape if they can never fit, as when racks were taken away."""
    if never_fits(draft, job.spec) is not None:
        for _, _, name, _ in line_of(draft, job):
            if not draft.jobs[name].unplaceable and not orders.spent(draft):
                _flag_if_unplaceable(draft, draft.jobs[name])


def _flag_if_unplaceable(draft: Draft, job: Job) -> bool:
    reason = never_fits(draft, job.spec)
    if reason is not None and not job.unplaceable:
        orders.notify(draft, Unplaceable(job=job.name, reason=reason))
    return reason is not None
