"""Repairs and drains, for each slice on its own: swap within its rack, or else move it to another."""

from collections import Counter

from msgspec.structs import replace

from keelrack.core.bits import NO_NODES, NO_RACKS, NodeMask, RackMask, bit, union
from keelrack.core.books.jobs import Job
from keelrack.core.books.queue_ledger import finished
from keelrack.core.books.racks import Rack
from keelrack.core.books.safety import misfit
from keelrack.core.books.state import Books, Draft, draft_of
from keelrack.core.books.tenancy import by_rack
from keelrack.core.books.tickets import demand_of, ticket_of
from keelrack.core.books.windows import NEAR_MS
from keelrack.core.policy import budget, commit, orders
from keelrack.core.policy.actions import start, stops
from keelrack.core.policy.plan import DRAIN, REPAIR, Request, RoomPlan, Sizes
from keelrack.core.policy.rules import gate, holds, teams, windows
from keelrack.core.policy.rules.costs import restart_cost
from keelrack.core.policy.rules.demand import label_values, like, other_homes, pool_of
from keelrack.core.policy.search import ladder, placement
from keelrack.events.schema import Move, Slice

# Each such failure takes a node out, so a job that is itself to blame must not go on for ever.
_MOST_BLAMED_NODES = 8


def mend(draft: Draft, job: Job) -> None:
    """Repair what can be repaired now, and claim the room that the rest will need."""
    if job.orders.failures >= _MOST_BLAMED_NODES:
        stops.give_up(draft, job, job.trouble.detail)
    elif job.failing:
        orders.hold(draft, job.name, None)
    else:
        if job.hold is not None:
            commit.pursue(draft, job)
        may_leave = gate.may_disturb(draft, job := draft.jobs[job.name], "closing")
        if may_leave or job.lost or not (job.hold and gate.worth_waiting_for(draft, job, "closing")):
            _Repair(draft, job.name, may_leave).run()


class _Repair:
    """One attempt on one job. `parts`, `stops` and `moves` gather its new claim; `earlier` is the old one."""

    def __init__(self, draft: Draft, name: str, may_leave: bool) -> None:
        self.draft, self.name = draft, name
        self.may_leave = may_leave  # nodes that are sound, and only being drained
        hold = self.job.hold
        self.earlier = list(hold.slices) if hold else []
        self.disturbed = hold.disturbs if hold else ()
        self.moves: list[Move] = list(hold.moves) if hold else []
        self.parts: list[Slice] = []
        self.stops: list[str] = []
        self.relocations: dict[int, Slice] = {}  # each can restart the whole job, so they go in one command
        self.stuck: list[int] = []  # the slices for which there is no room

    @property
    def job(self) -> Job:
        return self.draft.jobs[self.name]

    def run(self) -> None:
        draft = self.draft
        ailing = [index for index in range(len(self.job.layout)) if self._ailing(index)]
        if misfit(draft, self.job.spec, self.job.layout):
            self.stuck = ailing
        else:
            for index in ailing:
                if budget.may_decide(draft):
                    self._mend_slice(index)
        if self.stuck and len(self.stuck) == len(self.job.layout):
            self._resettle()
        if self.stuck and budget.may_decide(draft) and self._give_way():
            return
        if self.relocations:
            job, index = self.job, min(self.relocations)
            cause = _cause(draft, job, self._ailing(index)[0])
            reason = f"{cause}, and rack {job.layout[index].rack} has too few spares"
            orders.relocate(draft, job, self.relocations, reason)
        if self.parts:
            plan = RoomPlan(tuple(self.parts), tuple(self.stops), tuple(self.moves))
            commit.claim(draft, self.job, plan, self.disturbed)
        else:
            orders.hold(draft, self.name, None)

    def _mend_slice(self, index: int) -> None:
        """The first of these that works. Each is gentler to the cluster or to the job than the next."""
        rack = self._rack(index)
        self._restart_returned(index, rack.usable)
        if not self._ailing(index) or self._swap(index, len(self._ailing(index))):
            return
        sound = ~(rack.down | rack.quarantined)
        self._restart_returned(index, sound & ~rack.to_drain())
        if not (needed := len(self._ailing(index))):
            return
        if self.job.spec.on_node is None:
            if self.job.placement.recovery in ("restart", "slice") and self._relocate(index, at_once=True):
                return  # the slice starts again anyway, so it goes where it can start soonest
            if self._carry_on(rack.name, needed):
                return
            nearby = self._find(self._in_rack(index, needed))
            if nearby is not None and self._cheaper_than_restart(nearby) and self._claim(nearby):
                return
            if self._relocate(index, at_once=False) or (nearby is not None and self._claim(nearby)):
                return
            while self._ailing(index) and self._swap(index, 1):
                pass  # not enough, but the spares are its own from now on
        self._restart_returned(index, sound)  # on a draining node, rather than nowhere
        if self._ailing(index):
            self.stuck.append(index)

    def _swap(self, index: int, count: int) -> bool:
        """Put idle nodes of its rack in the place of that many ailing ones, if there are enough."""
        if self.job.spec.on_node is not None or not budget.may_decide(self.draft):
            return False
        if slices := self._on_idle_nodes(self._in_rack(index, count)):
            causes = {node: _cause(self.draft, self.job, node) for node in self._ailing(index)[:count]}
            for (failed, cause), spare in zip(causes.items(), slices[0].nodes, strict=True):
                self._replace(index, failed, replace(slices[0], nodes=(spare,)), cause)
        return bool(slices)

    def _replace(self, index: int, failed: str, by: Slice, cause: str) -> None:
        if budget.may_decide(self.draft):
            orders.swap(self.draft, self.job, index, failed, by, cause)

    def _restart_returned(self, index: int, among: NodeMask) -> None:
        """A lost node that has come back is its own replacement."""
        part = self.job.layout[index]
        for node, _ in self.job.lost:
            if node in part.nodes and self._rack(index).bits.get(node, NO_NODES) & among:
                cause = f"{node} came back before it was replaced"
                self._replace(index, node, replace(part, nodes=(node,)), cause)

    def _cheaper_than_restart(self, plan: RoomPlan) -> bool:
        draft = self.draft
        cost = sum(restart_cost(draft.jobs[move.job], draft.now_ms) for move in plan.moves)
        return cost < restart_cost(self.job, draft.now_ms)

    def _relocate(self, index: int, at_once: bool) -> bool:
        draft, job = self.draft, self.job
        size, here = len(job.layout[index].nodes), bit(RackMask, self._rack(index).number)
        racks = other_homes(draft, job, index) & ~here
        if job.spec.spread:
            racks &= ~draft.racks_of((*self.parts, *self.relocations.values()))
        suitable = (p for p in self.earlier if len(p.nodes) == size and racks & draft.racks_of([p]))
        claimed = next(suitable, None)
        if claimed is not None and commit.vacant(draft, claimed):
            self.earlier.remove(claimed)
            self.relocations[index] = claimed
            return True
        regions = _by_nearness(draft, job, index, racks)
        requests = self._requests(index, ((size, 1),), regions, in_rack=False)
        if slices := self._on_idle_nodes(requests):
            self.relocations[index] = slices[0]
            return True
        if at_once:
            return False
        if claimed is not None:
            return self._carry_on(claimed.rack, size)
        return (found := self._find(requests)) is not None and self._claim(found)

    def _resettle(self) -> None:
        """With no sound slice to stay beside, the job may go wherever its labels allow."""
        draft, job = self.draft, self.job
        if job.spec.same or misfit(draft, job.spec, job.layout):
            sizes = tuple(Counter(len(part.nodes) for part in job.layout).items())
            racks = pool_of(draft, demand_of(job)) & like(draft, self._rack(0))
            if slices := self._on_idle_nodes(self._requests(0, sizes, [racks], in_rack=False)[-1:]):
                self.relocations, self.stuck = dict(enumerate(slices)), []

    def _give_way(self) -> bool:
        """Stop the job if that is the quickest way on, for it or for a drain. True if it was stopped."""
        draft, job = self.draft, self.job
        if job.spec.preemptible:
            drained = (n for at in self.stuck for n in self._ailing(at) if windows.is_drained(draft, n))
            if (node := next(drained, None)) is not None:
                detail = f"{node} is being drained, and there is no room to move to"
                orders.stop(draft, job, "preempted", detail, cause="drain")
            return node is not None
        lost = next((node for at in self.stuck for node, _ in job.lost if node in job.layout[at].nodes), None)
        if lost is None or job.spec.held or job.spec.on_node:
            return False
        # Once it has stopped, its own nodes can take the jobs that have to move for it.
        detail = f"it lost {lost}, and can start again sooner than it could be repaired"
        trial = draft_of(finished(draft), draft.now_ms)
        orders.stop(trial, job, "no_capacity", detail, cause="fault")
        stopped = trial.jobs[job.name]
        team = teams.allowance(trial, job.spec.team, stopped)
        requests = start.requests_for(trial, stopped, team, leaders=(), ticket=ticket_of(stopped))
        found = start.find_start(trial, stopped, requests, moves=True)
        draft.work += found.work
        if isinstance(found, RoomPlan):
            orders.stop(draft, job, "no_capacity", detail, cause="fault")
            commit.claim(draft, self.job, found)
        return isinstance(found, RoomPlan)

    def _in_rack(self, index: int, count: int) -> list[Request]:
        return self._requests(index, ((count, 1),), [bit(RackMask, self._rack(index).number)], in_rack=True)

    def _requests(self, index: int, sizes: Sizes, regions: list[RackMask], in_rack: bool) -> list[Request]:
        """Each region in turn; then each with nodes that close sooner, or that are held for waiting jobs."""
        draft, job = self.draft, self.job
        spec, nodes = job.spec, job.layout[index].nodes
        lost = sum(node in nodes for node, _ in job.lost)
        planned = (*self.parts, *self.relocations.values(), *(move.to for move in self.moves))
        behind, kept_off = holds.place_by_priority(draft, job)
        request = Request(
            demand=demand_of(job),
            purpose=(REPAIR if lost else DRAIN)[spec.preemptible],
            sizes=sizes,
            racks=NO_RACKS,
            name=job.name,
            hold_racks=job.hold_racks,
            barred=by_rack(draft, [*spec.exclude, *(node for part in planned for node in part.nodes)]),
            within_quota=teams.runs_within_quota(draft, job),
            behind=behind,
            kept_off=kept_off,
            swaps=in_rack,
            takes_spares=in_rack or (spec.preemptible and draft.settings.lend_spares),
            moves=not self.moves,
        )
        if not draft.windows:
            horizons = [0]
        elif in_rack:  # it is on this rack already, and may as well stay until the rack's maintenance is near
            horizons = [min(windows.gone_by_ms(job, draft.now_ms), draft.now_ms + NEAR_MS + 1)]
            horizons += [0] * (sizes[0][0] <= lost)  # a spare that closes soon is better than none
        else:
            horizons = windows.horizons(draft, job, nodes)
        may_override = not spec.preemptible and (lost or in_rack) and (draft.reservers or draft.claimants)
        return [
            replace(request, racks=racks, overrides_holds=way, until_ms=until_ms)
            for until_ms in horizons
            for way in ((False, True) if may_override else (False,))
            for racks in regions
        ]

    def _on_idle_nodes(self, requests: list[Request]) -> tuple[Slice, ...]:
        found = (placement.search(self.draft, request) for request in requests)
        return next((plan.slices for plan in found if isinstance(plan, RoomPlan)), ())

    def _find(self, requests: list[Request]) -> RoomPlan | None:
        found = ladder.find_room(self.draft, requests)
        self.draft.work += found.work
        return found if isinstance(found, RoomPlan) else None

    def _carry_on(self, rack: str, size: int) -> bool:
        """Keep a part of the old claim that answers this need and is still being cleared."""
        for part in self.earlier:
            if part.rack == rack and len(part.nodes) == size and not commit.vacant(self.draft, part):
                self.earlier.remove(part)
                self.parts.append(part)
                return True
        return False

    def _claim(self, plan: RoomPlan) -> bool:
        if commit.is_ready(self.draft, plan):
            return False  # there is nothing to wait for, so whatever kept it from these nodes still does
        self.parts += plan.slices
        self.stops += plan.stops
        self.moves += plan.moves
        return True

    def _rack(self, index: int) -> Rack:
        return self.draft.rack_named(self.job.layout[index].rack)

    def _ailing(self, index: int) -> list[str]:
        """The slice's nodes that are lost, and then those that it is time to drain."""
        job, rack = self.job, self._rack(index)
        part = job.layout[index]
        nodes = [node for node, _ in job.lost if node in part.nodes]
        if job.draining and self.may_leave:
            draining = [n for n in part.nodes if rack.bits.get(n, NO_NODES) & rack.to_drain()]
            nodes += [node for node in draining if node not in nodes and self._is_time_to_leave(node)]
        return nodes

    def _is_time_to_leave(self, name: str) -> bool:
        draft, job = self.draft, self.job
        if windows.is_drained(draft, name) or (closes_ms := draft.nodes[name].closes_ms) is None:
            return True
        at_ms = windows.move_at_ms(draft, job, closes_ms)
        if at_ms is not None and at_ms > draft.now_ms and (job.hold is None or job.lost):
            orders.recheck(draft, at_ms)
            return False
        return at_ms is not None


def _cause(books: Books, job: Job, node: str) -> str:
    if all(node != lost for lost, _ in job.lost):
        return f"{node} is {'being drained' if windows.is_drained(books, node) else 'due for maintenance'}"
    home = next(part.rack for part in job.layout if node in part.nodes)
    return f"{node} failed" if node in books.rack_named(home).bits else f"{node} left rack {home}"


def _by_nearness(books: Books, job: Job, index: int, racks: RackMask) -> list[RackMask]:
    """`racks` within each level that the job's other slices are in, nearest first; then all of them."""
    others = [books.rack_named(part.rack) for at, part in enumerate(job.layout) if at != index]
    near = []
    for level in books.settings.levels:
        values = label_values(books, level)
        near.append(racks & union([values[rack.labels[level]] for rack in others if level in rack.labels]))
    return [region for region in dict.fromkeys([*near, racks]) if region]
