"""The state, and the draft in which one step builds the next."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from immutables import Map
from msgspec import Struct
from msgspec.structs import astuple

from keelrack.core.bits import EVERYWHERE, NO_RACKS, Buckets, RackMask, mask_of
from keelrack.core.books.jobs import Ended, Group, Job, Owner, Seniority
from keelrack.core.books.racks import Kind, Node, Rack, Stage
from keelrack.core.books.tickets import Line, Size, Ticket
from keelrack.core.containers import Ordered, Recent, Table
from keelrack.events.schema import Decision, JobNotice, Outcome, Settings, Slice, limits

Timer = tuple[int, str]
Position = tuple[int, int, int]
"""Where in its work the policy stopped: a stage, and the start of a job's `Seniority`."""


class Team(Struct, frozen=True, gc=False):
    quota_gpus: int | None
    cap_gpus: int | None


class Roster(Struct, frozen=True, gc=False):
    """Who may submit to a team, and how urgently."""

    members: tuple[str, ...] | None
    max_priority: int | None
    max_time_limit_s: int | None = None


class Seen(Struct, frozen=True, array_like=True, gc=False):
    """What an event with an id was. Snapshots before format 3 do not say."""

    type: str | None = None
    job: str | None = None
    job_id: int | None = None


Account = tuple[str, str]
"""Whose use is counted: "all", "team", "user" or a "kind" of job, and the name."""


class Use(Struct, frozen=True, gc=False):
    """An account at `at_ms`. Its GPU time, run time and ended jobs fade; `gpus` and `running` add to them."""

    gpu_s: float
    gpus: int
    at_ms: int
    run_s: float = 0
    running: int = 0
    ended: float = 0
    least_s: float = 0  # of an estimate, after tiny jobs have hidden a long one


class Review(Struct, frozen=True, dict=True):
    """The accounts at the time by which the queue goes. The policy keeps what follows from them in it."""

    at_ms: int
    use: Map[Account, Use]


class Strike(Struct, frozen=True, array_like=True, gc=False):
    """How many jobs of one owner have failed on a node, and when the last one did."""

    owner: Owner
    at_ms: int
    jobs: int = 1


class Window(Struct, frozen=True, gc=False):
    """Planned maintenance of a node or a rack."""

    node: str | None
    rack: str | None
    nodes: tuple[str, ...]
    starts_ms: int
    ends_ms: int | None
    stage: Stage = "planned"


class Books(Struct):
    """Every field holds an immutable value, so a shallow copy is a whole one."""

    # Facts, which a snapshot stores.
    now_ms: int = 0
    settings: Settings = Settings()
    generation: int = 0
    submissions: int = 0
    recheck_ms: int | None = None
    resume_at: Position | None = None
    rest_until_ms: int = 0  # after an alarm no tick is asked for sooner, so a fault cannot spin
    racks: Map[int, Rack] = Map()
    nodes: Map[str, Node] = Map()
    jobs: Table[Job] = Table()
    teams: Map[str, Team] = Map()  # those that have a quota or a cap
    rosters: Map[str, Roster] = Map()  # of every team that was configured
    use: Map[Account, Use] = Map()
    review: Review = Review(0, Map())
    windows: Map[str, Window] = Map()
    strikes: Map[str, tuple[Strike, ...]] = Map()  # by node
    failures: Map[Owner, tuple[int, ...]] = Map()  # when each owner's latest jobs failed, on whatever nodes
    untold: Ordered[tuple[int, str, Outcome]] = Ordered()  # ended jobs whose dependents are yet to be told
    seen: Recent[tuple[str, str], Seen] = Recent(limits.REMEMBERED_IDS)
    ended: Recent[str, Ended] = Recent(limits.REMEMBERED_JOBS)

    # Indexes of racks, which `rack_ledger` keeps. Their values are sets of rack numbers.
    rack_numbers: Map[str, int] = Map()
    by_size: Buckets = ()
    by_gpus: Buckets = ()  # in each node
    by_idle: Buckets = ()  # this and the next six are by the rack's field of that name
    by_free: Buckets = ()
    by_room: Buckets = ()
    by_unfixed: Buckets = ()
    by_reach: Buckets = ()
    by_closed: Buckets = ()
    by_usable: Buckets = ()
    by_gap: Buckets = (NO_RACKS,) * (2 * limits.NODE_GPUS + 2)
    by_label: Map[str, Map[str, RackMask]] = Map()
    by_kind: Map[Kind, RackMask] = Map()
    by_lowest_priority: Map[int, RackMask] = Map()
    by_victim_team: Map[str, RackMask] = Map()
    empty_racks: RackMask = NO_RACKS
    vacating_racks: RackMask = NO_RACKS
    idle_nodes: int = 0
    free_nodes: int = 0
    room_nodes: int = 0
    gap_nodes: int = 0
    quarantines: Ordered[Timer] = Ordered()
    window_times: Ordered[Timer] = Ordered()  # when each window enters its next stage

    # The queue, which `queue_ledger` keeps.
    lines: Map[Line, Ordered[Ticket]] = Map()
    heads: Map[int, Map[Size, Ordered[Ticket]]] = Map()  # the jobs that speak for their lines, by urgency
    team_heads: Map[tuple[str, bool], Ordered[Ticket]] = Map()  # the same, by team and whether preemptible
    group_heads: Map[Group, Ordered[tuple[str, int]]] = Map()  # teams and ids of those with a `max_running`

    # Indexes of jobs, which `job_ledger` keeps.
    claimants: Ordered[Seniority] = Ordered()  # waiting, but out of their lines while room is being made
    reservers: Ordered[Seniority] = Ordered()
    blocked: Ordered[Seniority] = Ordered()  # held, waiting for other jobs, or backing off
    troubled: Ordered[Seniority] = Ordered()  # in need of a repair or a stop
    timers: Ordered[Timer] = Ordered()
    retries: Ordered[Timer] = Ordered()
    young: Ordered[Timer] = Ordered()  # jobs that only `min_run_s` keeps from being moved or stopped
    warming: Ordered[Timer] = Ordered()  # jobs that count as down until they make progress, or until then
    dependents: Ordered[tuple[int, int, str]] = Ordered()  # an awaited id, and the id and name that await it
    team_gpus: Map[tuple[str, bool], int] = Map()  # by team and whether preemptible
    borrowers: Map[str, bool] = Map()  # teams that use more than their quota, or have none
    claimed_gpus: Map[tuple[str, bool], int] = Map()
    team_jobs: Map[str, Ordered[Timer]] = Map()  # the placed jobs of teams with limits, by when they end
    user_jobs: Map[str, int] = Map()  # waiting or placed
    group_placed: Map[Group, int] = Map()  # also those with a claim, and those that are being stopped
    group_down: Map[Group, Ordered[str]] = Map()
    group_budgets: Map[Group, int] = Map()  # how many of its jobs have a `max_disrupted`
    placed_jobs: int = 0
    movable_jobs: int = 0  # that are placed
    small_jobs: int = 0  # of less than a node, waiting or placed
    open_commands: int = 0
    moving_nodes: int = 0

    def rack_named(self, name: str) -> Rack:
        return self.racks[self.rack_numbers[name]]

    def jobs_in(self, index: Iterable[Seniority | Timer]) -> Iterator[Job]:
        return (self.jobs[entry[-1]] for entry in index)

    @property
    def largest_rack(self) -> int:
        """The most nodes in a rack."""
        return len(self.by_size) - 1

    @property
    def largest_node(self) -> int:
        """The most GPUs in a node."""
        return len(self.by_gpus) - 1

    def has_quota(self, team: str) -> bool:
        return team in self.teams and self.teams[team].quota_gpus is not None

    def used_gpus(self, team: str) -> int:
        return self.team_gpus.get((team, False), 0) + self.team_gpus.get((team, True), 0)

    def borrowed_gpus(self, name: str) -> int:
        """What the team uses beyond its quota. All the work of a team without one is borrowed."""
        team = self.teams.get(name)
        return self.used_gpus(name) - (team.quota_gpus or 0 if team else 0)

    def racks_of(self, slices: Iterable[Slice]) -> RackMask:
        return mask_of(RackMask, [self.rack_numbers[part.rack] for part in slices])


class State(Books, frozen=True):  # type: ignore[misc]  # msgspec, unlike dataclasses, lets a subclass freeze
    """Everything that the reducer knows. Its fields are not public: `views` reads it."""


class Draft(Books):
    """A state under change, with notes on what this step has done so far."""

    previous: State = State()
    before_policy_3: bool = False  # the record being followed is that old, and keeps the meaning it had
    decisions: list[Decision] = []

    # What has changed. The books record it, and `policy/wake.py` reads it.
    touched_racks: RackMask = NO_RACKS
    touched_jobs: dict[str, None] = {}
    changed_teams: set[str] = set()
    newcomers: list[Ticket] = []  # among the heads of lines
    opened: RackMask = NO_RACKS  # where something gave way, so that a job that did not fit may fit now
    openings: int = 0  # how often that has happened
    elect: bool = False  # other jobs may now be the ones to lead the queue
    unfinished: Position | None = None  # where the last step stopped
    woken: bool = False  # a time has come that the policy asked to be woken at

    # The policy's notes.
    work: int = 0
    mended: dict[str, int] = {}  # by job: how many decisions there were when it was last seen to

    # Jobs whose place in the queue's indexes is out of date, each as the indexes last saw it.
    unqueued: dict[str, Job | None] = {}
    # While a rebuild puts off indexing: the jobs that have changed, each as the indexes last saw it.
    unindexed: dict[str, Job | None] | None = None

    def open(self, racks: RackMask) -> None:
        self.opened |= racks
        self.openings += 1
        self.elect |= racks == EVERYWHERE

    def tell(self, kind: type[JobNotice], job: Job, **fields: Any) -> None:
        spec = job.spec
        notice: Any = kind(
            job=job.name,
            job_id=job.number,
            user=spec.user,
            metadata=spec.metadata,
            group=spec.group,
            traceparent=spec.traceparent,
            **fields,
        )
        self.decisions.append(notice)


_FIELDS = len(Books.__struct_fields__)


def initial_state() -> State:
    """An empty cluster under the default settings."""
    return State()


def draft_of(state: State, now_ms: int) -> Draft:
    """Time never runs backwards, whatever the caller's clock does."""
    draft = Draft(*astuple(state))
    draft.previous = state
    if now_ms > state.now_ms:
        draft.now_ms = now_ms
    return draft


def frozen(draft: Books) -> State:
    """The caller owes that the queue's indexes are up to date; `queue_ledger.finished` sees to that."""
    return State(*astuple(draft)[:_FIELDS])


def due(timers: Ordered[Timer], now_ms: int) -> list[Timer]:
    return list(takewhile(lambda timer: timer[0] <= now_ms, timers))
