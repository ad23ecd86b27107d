"""The state, and the draft in which one step builds the next."""

from collections.abc import Hashable, Iterable

from immutables import Map
from msgspec import Struct
from msgspec.structs import astuple

from keelrack.core.bits import Buckets, mask_of
from keelrack.core.books.jobs import Ended, Job, Rank
from keelrack.core.books.racks import Node, Rack
from keelrack.core.containers import Ordered, Window
from keelrack.events.schema import Decision, Settings, Slice, limits

Timer = tuple[int, str]
EVERYWHERE = -1  # the set of all racks


class Team(Struct, frozen=True, gc=False):
    quota_gpus: int | None
    cap_gpus: int | None


class Books(Struct):
    """Every field holds an immutable value, so a shallow copy is a whole one."""

    # Facts, which a snapshot stores.
    now_ms: int = 0
    settings: Settings = Settings()
    generation: int = 0
    submissions: int = 0
    recheck_ms: int | None = None
    rest_until_ms: int = 0  # after an alarm no tick is asked for sooner, so a fault cannot spin
    racks: Map[int, Rack] = Map()
    nodes: Map[str, Node] = Map()
    jobs: Map[str, Job] = Map()
    teams: Map[str, Team] = Map()
    seen: Window[tuple[str, str], None] = Window(limits.REMEMBERED_IDS)
    ended: Window[str, Ended] = Window(limits.REMEMBERED_JOBS)

    # Indexes of racks, which `rack_ledger` keeps. Their values are sets of rack numbers.
    rack_numbers: Map[str, int] = Map()
    by_size: Buckets = ()
    by_gpus: Buckets = ()
    by_idle: Buckets = ()
    by_free: Buckets = ()
    by_room: Buckets = ()
    by_reach: Buckets = ()
    by_gap: Buckets = (0,) * (2 * limits.NODE_GPUS + 2)
    by_label: Map[str, Map[str, int]] = Map()
    by_lowest_priority: Map[int, int] = Map()
    empty_racks: int = 0
    vacating_racks: int = 0
    idle_nodes: int = 0
    free_nodes: int = 0
    room_nodes: int = 0
    gap_nodes: int = 0
    quarantines: Ordered[Timer] = Ordered()

    # Indexes of jobs, which `job_ledger` keeps.
    lines: Map[Hashable, Ordered[Rank]] = Map()  # the queue, by shape
    heads: Ordered[Rank] = Ordered()  # the first of each line
    claimants: Ordered[Rank] = Ordered()  # waiting jobs for which room is being made; they leave their line
    reservers: Ordered[Rank] = Ordered()
    troubled: Ordered[Rank] = Ordered()  # in need of a repair or a stop
    timers: Ordered[Timer] = Ordered()
    retries: Ordered[Timer] = Ordered()
    young: Ordered[Timer] = Ordered()  # jobs that only `min_run_s` keeps from being moved or stopped
    team_gpus: Map[tuple[str, bool], int] = Map()  # by team and whether preemptible
    placed_jobs: int = 0
    open_commands: int = 0
    moving_nodes: int = 0

    def rack_named(self, name: str) -> Rack:
        return self.racks[self.rack_numbers[name]]

    def racks_of(self, slices: Iterable[Slice]) -> int:
        return mask_of([self.rack_numbers[part.rack] for part in slices])


class State(Books, frozen=True):  # type: ignore[misc]  # msgspec, unlike dataclasses, lets a subclass freeze
    """Everything that the reducer knows. Its fields are not public: `views` reads it."""


class Draft(Books):
    """A state under change, with notes on what this step has done so far."""

    previous: State = State()
    decisions: list[Decision] = []
    touched_racks: int = 0
    touched_jobs: list[str] = []
    newcomers: list[str] = []
    opened: int = 0  # racks where something gave way, so that a job that did not fit may fit now
    matured: bool = False  # some job stopped being young
    # While a rebuild puts off indexing: the jobs that have changed, each as the indexes last saw it.
    unindexed: dict[str, Job | None] | None = None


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


def finished(draft: Draft) -> State:
    return State(*astuple(draft)[:_FIELDS])
