"""What `status`, `explain` and a dry run answer with. The same shapes come from a live cluster and a file."""

from typing import Any, Literal

from msgspec import Struct

from keelrack.events.schema.decisions import Move, Outcome, Slice
from keelrack.events.schema.fields import Recovery
from keelrack.events.schema.settings import Settings

NodeState = Literal["down", "busy", "lent", "cordoned", "quarantined", "held", "spare", "free"]
Condition = Literal["down", "draining", "cordoned", "quarantined", "maintenance"]  # worst first
# starting: placed, not yet confirmed. repairing: it has lost a node. stopping: its stop is unconfirmed.
JobState = Literal["waiting", "starting", "running", "repairing", "stopping", "ended"]


class Suspicion(Struct, frozen=True, omit_defaults=True):
    """A report of a fault that the breaker holds."""

    fault: str
    since_ms: int
    reason: str = ""
    kind: str | None = None
    source: str | None = None
    report_id: str | None = None


class Closure(Struct, frozen=True):
    """One reason why a node takes no work. `until_ms` is a drain's deadline, or when the closure ends."""

    condition: Condition
    reason: str
    until_ms: int | None = None


class NodeStatus(Struct, frozen=True, omit_defaults=True):
    """`jobs` includes those that are leaving the node and not yet confirmed off it."""

    node: str
    state: NodeState
    jobs: tuple[str, ...] = ()
    gpus_used: int = 0
    faults: tuple[str, ...] = ()
    cordoned: bool = False  # its own cordon, not its rack's
    cordon_reason: str = ""
    quarantined: bool = False
    fault_reason: str = ""
    since_ms: int | None = None  # when it last failed, recovered, or was closed or opened
    suspicions: tuple[Suspicion, ...] = ()
    closures: tuple[Closure, ...] = ()  # worst first


class RackStatus(Struct, frozen=True):
    rack: str
    gpus_per_node: int
    labels: dict[str, str]
    cordoned: bool
    nodes: tuple[NodeStatus, ...]
    cordon_reason: str = ""


class JobStatus(Struct, frozen=True, kw_only=True):
    """`reason` is one line: why the job waits, or why it got its latest command."""

    job: str
    state: JobState
    nodes: int
    gpus: int | None
    team: str
    priority: int
    preemptible: bool
    submitted_ms: int
    placed_ms: int | None
    generation: int
    slices: tuple[Slice, ...]
    reason: str
    outcome: Outcome | None = None
    job_id: int = 0
    user: str | None = None
    recovery: Recovery | None = None
    held: bool = False
    attempts: int = 0  # how often it was placed
    restarts: int = 0  # how often a swap or a move made it start again
    retries_left: int = 0
    time_limit_s: int | None = None
    progress_ms: int | None = None  # when it was last seen to make progress
    ended_ms: int | None = None
    exit_code: int | None = None
    group: str | None = None
    metadata: dict[str, Any] | None = None


class TeamStatus(Struct, frozen=True):
    """`recent_use` is its part of all recent GPU time, and `share` the part that is its due; 1 is all."""

    team: str
    quota_gpus: int | None
    cap_gpus: int | None
    gpus_used: int
    members: tuple[str, ...] | None = None
    max_priority: int | None = None
    recent_use: float = 0
    share: float = 0
    max_time_limit_s: int | None = None


class MaintenanceStatus(Struct, frozen=True, kw_only=True):
    name: str
    node: str | None
    rack: str | None
    starts_ms: int
    ends_ms: int | None


class Totals(Struct, frozen=True, kw_only=True):
    """`nodes` counts nodes by state. A free rack has usable nodes and no job."""

    nodes: dict[NodeState, int]
    gpus: int
    gpus_used: int
    racks: int
    free_racks: int
    placed_jobs: int
    waiting_jobs: int


class Status(Struct, frozen=True, kw_only=True):
    """The cluster at one instant. `jobs` has placed jobs, then the front of the queue in its order."""

    time_ms: int
    settings: Settings
    totals: Totals
    racks: tuple[RackStatus, ...]
    jobs: tuple[JobStatus, ...]
    teams: tuple[TeamStatus, ...]
    maintenance: tuple[MaintenanceStatus, ...] = ()


class NearRack(Struct, frozen=True, kw_only=True):
    """A rack that comes close to holding a slice, and what stands in the way. `jobs` counts nodes."""

    rack: str
    free: int
    needed: int
    jobs: dict[str, int]
    spares: int
    held_for: tuple[str, ...]
    down: tuple[str, ...]
    closed: tuple[str, ...]


class Plan(Struct, frozen=True, kw_only=True):
    """How room would be made: `frees` by `moves` and `stops`, losing `cost_gpu_s` of work."""

    for_job: str | None
    frees: tuple[Slice, ...]
    moves: tuple[Move, ...]
    stops: tuple[str, ...]
    cost_gpu_s: int


class Explanation(Struct, frozen=True, kw_only=True):
    """Why a job is where it is. `racks` counts the racks that each constraint rules out, in order.

    A job that is held, awaits others or backs off is not in the queue, so nothing is said of racks for it.
    """

    job: JobStatus
    ahead: int = 0
    racks: dict[str, int] = {}
    nearest: tuple[NearRack, ...] = ()
    remedy: str | None = None
    plan: Plan | None = None
    expected_start_ms: int | None = None
    start_is_estimated: bool = False  # it rests on guesses at how long jobs with no limit will run
    start_unknown: str | None = None  # why there is no expected start
    estimate_s: int | None = None  # how long the job is expected to run
    racks_with_room: int = 0  # for one slice
