"""Decisions: the commands that workers carry out, and the notices that need no worker."""

from typing import Any, Literal

from msgspec import Struct

from keelrack.events.schema.events import Run
from keelrack.events.schema.fields import Recovery

StopReason = Literal[
    "cancelled", "completed", "failed", "time_limit", "preempted", "no_capacity", "command_failed"
]
# Tells apart the stops that share a reason.
StopCause = Literal[
    "fault", "drain", "maintenance", "cap", "quota", "priority", "short_job", "hang", "crash", "requeue"
]
Outcome = Literal["succeeded", "failed", "cancelled", "time_limit"]


class Slice(Struct, frozen=True, omit_defaults=True, gc=False):
    """Nodes of one job that share a rack, in rank order. `gpus` is set for a job smaller than a node."""

    rack: str
    nodes: tuple[str, ...]
    gpus: tuple[int, ...] | None = None


class BaseCommand(Struct, frozen=True, kw_only=True, gc=False, tag_field="type"):
    """The job's whole new layout, and every node that it has yet to be confirmed off.

    `job_id` tells this run from others of its name.
    """

    job: str
    generation: int
    reason: str
    slices: tuple[Slice, ...]
    leaving: tuple[str, ...] = ()
    job_id: int = 0


class LayoutCommand(BaseCommand, frozen=True, kw_only=True):
    """A command under which the job runs.

    `restart_generation` is that of the latest command that restarted the job. A rank started under an older
    one starts again, which is how a worker that missed a command still does right. Under the `recovery`
    "restart" every command does that, and under "hot" only one that moves every slice. Under "slice",
    `slice_generations` says the same for each slice, and counts instead. `rank_generations` says it, in
    pairs of a rank and a generation, for ranks that crashed alone.

    `attempt` counts the job's places. A `planned` command moves ranks that are alive, so they can save
    first. The job may have the secrets of `user` and of `secrets_team`. `restarts` counts the times that the
    whole job has started again, for whatever reason, and `time_left_s` is what remains of its time limit.
    """

    restart_generation: int = 0
    run: Run | None = None
    recovery: Recovery | None = None
    slice_generations: tuple[int, ...] = ()
    attempt: int = 0
    planned: bool = False
    rank_generations: tuple[tuple[int, int], ...] = ()
    user: str | None = None
    secrets_team: str = "default"
    warm_spares: bool = False
    restarts: int = 0
    time_left_s: int | None = None


class Place(LayoutCommand, frozen=True, kw_only=True, tag="place"):
    """Start a waiting job. `estimate_s` is how long it is expected to run."""

    estimate_s: int | None = None


class Swap(LayoutCommand, frozen=True, kw_only=True, tag="swap"):
    """`replacement` takes over the rank of `failed`, in the same rack, while the job runs on.

    Where the two are the same node, its rank is started again there.
    """

    failed: str
    replacement: str


class Relocate(LayoutCommand, frozen=True, kw_only=True, tag="relocate"):
    """Move a slice that cannot be repaired in its rack."""


class Defrag(LayoutCommand, frozen=True, kw_only=True, tag="defrag"):
    """Move slices to make room for `for_job`, or with null to keep a rack free."""

    for_job: str | None = None


class Stop(BaseCommand, frozen=True, kw_only=True, tag="stop"):
    """Take the job off all its nodes.

    `detail` gives the `cause` in words, and `for_job` the job that needed the room. A `requeued` job
    sits out `backoff_s` before it may start again.
    """

    reason: StopReason
    detail: str = ""
    for_job: str | None = None
    backoff_s: int = 0
    requeued: bool = False
    cause: StopCause | None = None


class BaseNotice(Struct, frozen=True, kw_only=True, tag_field="type"):
    """A decision that needs no worker. On NATS it also has its record's `seq`, `source` and `id`."""


class Reject(BaseNotice, frozen=True, kw_only=True, tag="reject"):
    """The event changed nothing."""

    reason: str


class Duplicate(BaseNotice, frozen=True, kw_only=True, omit_defaults=True, tag="duplicate"):
    """An event with this source and id was accepted before. If it was a submission, it got `job_id`.

    Where that event was of another job or type, `conflict` says so, and the gateway answers with a rejection.
    """

    job_id: int | None = None
    conflict: str | None = None


class Accepted(BaseNotice, frozen=True, kw_only=True, tag="accepted"):
    """An event that has an `id` took effect. Sent on NATS only: in a journal, its record says as much."""


class JobNotice(BaseNotice, frozen=True, kw_only=True):
    """A step in one run's story, with the run's id and what its submission said of its owner and origin."""

    job: str
    job_id: int = 0
    user: str | None = None
    metadata: dict[str, Any] | None = None
    group: str | None = None
    traceparent: str | None = None


class Unplaceable(JobNotice, frozen=True, kw_only=True, tag="unplaceable"):
    """The registered racks, or its team's limits, could never hold the job. It waits all the same."""

    reason: str


class JobAccepted(JobNotice, frozen=True, kw_only=True, tag="job_accepted"):
    """The job was submitted, and has its id."""


class JobStarted(JobNotice, frozen=True, kw_only=True, tag="job_started"):
    """A worker confirmed that the job runs, for the first time since its latest `place`."""


class JobSwapped(JobNotice, frozen=True, kw_only=True, tag="job_swapped"):
    """The job was given `replacement` in the place of `failed`."""

    failed: str
    replacement: str
    reason: str


class JobMoved(JobNotice, frozen=True, kw_only=True, tag="job_moved"):
    """Some of the job's slices were moved. `racks` has the rack of each slice from now on."""

    racks: tuple[str, ...]
    reason: str


class JobRequeued(JobNotice, frozen=True, kw_only=True, tag="job_requeued"):
    """The job is being stopped, and will wait for its turn again."""

    reason: StopReason
    detail: str = ""
    cause: StopCause | None = None


class JobEnded(JobNotice, frozen=True, kw_only=True, tag="job_ended"):
    """The job has ended and left its nodes, and its name is free."""

    outcome: Outcome
    exit_code: int | None = None
    reason: str = ""


class RackRenamed(BaseNotice, frozen=True, kw_only=True, tag="rack_renamed"):
    """A registration named exactly the nodes of the rack `was`, so that rack and its jobs carry on."""

    rack: str
    was: str


class MaintenanceBegan(BaseNotice, frozen=True, kw_only=True, tag="maintenance_began"):
    """The nodes of a window of maintenance have closed."""

    name: str
    node: str | None = None
    rack: str | None = None


class MaintenanceEnded(BaseNotice, frozen=True, kw_only=True, tag="maintenance_ended"):
    """A window of maintenance is over, or was ended early."""

    name: str
    node: str | None = None
    rack: str | None = None


class Quarantine(BaseNotice, frozen=True, kw_only=True, tag="quarantine"):
    """A node failed too often, and gets no work until `until_ms`."""

    node: str
    until_ms: int


class Move(Struct, frozen=True):
    """A planned move of one job's slice, by its index in the layout."""

    job: str
    index: int
    to: Slice


class Hold(BaseNotice, frozen=True, kw_only=True, tag="hold"):
    """Nodes are kept for a job, in place of any that were kept for it before.

    A `claim` is room that is being made by stopping or moving the jobs that it `disturbs`; `moves`
    are those yet to be ordered, and with `not_before_ms` the jobs may reach a checkpoint first. A
    `reservation` is room that is being saved up, and due by `start_by_ms` where time limits tell.
    """

    job: str
    kind: Literal["claim", "reservation"]
    slices: tuple[Slice, ...]
    moves: tuple[Move, ...] = ()
    disturbs: tuple[str, ...] = ()
    start_by_ms: int | None = None
    not_before_ms: int | None = None


class Release(BaseNotice, frozen=True, kw_only=True, tag="release"):
    """A hold is given up. A `place` or `stop` ends its job's hold without this notice."""

    job: str


class Recheck(BaseNotice, frozen=True, kw_only=True, tag="recheck"):
    """The policy wants a `clock.ticked` at `at_ms`: a delay ends then, or work is left over.

    `resume_at` is its own note of where to carry on.
    """

    at_ms: int
    resume_at: tuple[int, int, int] | None = None


class Alarm(BaseNotice, frozen=True, kw_only=True, tag="alarm"):
    """The policy broke on this event. Its facts were kept, and no waiting job was served."""

    reason: str


Command = Place | Swap | Relocate | Defrag | Stop
Notice = (
    Reject
    | Duplicate
    | Accepted
    | Unplaceable
    | JobAccepted
    | JobStarted
    | JobSwapped
    | JobMoved
    | JobRequeued
    | JobEnded
    | RackRenamed
    | MaintenanceBegan
    | MaintenanceEnded
    | Quarantine
    | Hold
    | Release
    | Recheck
    | Alarm
)
Decision = Command | Notice
