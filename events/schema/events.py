"""Events: the facts and requests that the reducer takes in."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from keelrack.events.schema import limits
from keelrack.events.schema.fields import (
    Count,
    ExitCode,
    Generation,
    GpuCount,
    JobCount,
    JobId,
    Labels,
    Name,
    NodeCount,
    PositiveSeconds,
    Priority,
    Recovery,
    Seconds,
    Signal,
    SpareCount,
    Time,
)
from keelrack.events.schema.settings import SettingsChange


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What executors start on each node. `secrets` holds names, so values stay out of the journal.

    Before a stop, ranks get `stop_signal` and then have `stop_grace_s` to end. With `hang_after_s`, a job
    that makes no `progress` for that long has failed; its first sign of progress may take `hang_start_s`.
    `workdir` is counted from `submit_dir` on a node that has that directory. `mounts` are paths of the node
    that the `image` gets, each as SOURCE[:TARGET[:ro]]. Ranks get `warn_signal` `warn_before_s`
    before the time limit.
    """

    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    secrets: tuple[Name, ...] = ()
    image: str | None = None
    workdir: str | None = None
    stop_grace_s: Seconds | None = None
    stop_signal: Signal = "TERM"
    hang_after_s: PositiveSeconds | None = None
    hang_start_s: PositiveSeconds | None = None
    progress: Literal["output", "heartbeat"] = "output"
    progress_pattern: str | None = None
    submit_dir: str | None = None
    mounts: tuple[str, ...] = ()
    warn_before_s: PositiveSeconds | None = None
    warn_signal: Signal = "USR1"


class BaseEvent(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"
):
    """Fields that any event may have."""

    source: str | None = None
    id: str | None = None
    time: Time | None = None
    metadata: dict[str, Any] | None = None


class RackRegistered(BaseEvent, frozen=True, kw_only=True, tag="rack.registered"):
    """States a rack's whole membership."""

    rack: Name
    nodes: Annotated[tuple[Name, ...], Meta(max_length=limits.RACK_NODES)]
    gpus_per_node: GpuCount = 4
    labels: Labels = {}


class NodeFailed(BaseEvent, frozen=True, kw_only=True, tag="node.failed"):
    """Opens a fault. A node can have several. Reports group faults by `kind`, or else by name.

    With `if_suspected`, it is rejected unless the node is suspected of this fault.
    """

    node: Name
    fault: Name = "default"
    reason: str = ""
    kind: Name | None = None
    if_suspected: bool = False


class NodeSuspected(BaseEvent, frozen=True, kw_only=True, tag="node.suspected"):
    """The breaker holds a report, whose own `id` is `report_id`. The node keeps its work and gets no more.

    That lasts until a `node.failed` or a `node.recovered` of the same fault.
    """

    node: Name
    fault: Name = "default"
    reason: str = ""
    kind: Name | None = None
    report_id: str | None = None


class NodeRecovered(BaseEvent, frozen=True, kw_only=True, tag="node.recovered"):
    """Closes a fault, or all of them with "*"."""

    node: Name
    fault: Name = "default"


class NodeCordoned(BaseEvent, frozen=True, kw_only=True, tag="node.cordoned"):
    """Closes a node or a rack to new work. With `drain`, work moves off, and preemptible jobs make room.

    Whatever is still there `deadline_s` after a drain began is stopped and requeued.
    """

    node: Name | None = None
    rack: Name | None = None
    drain: bool = False
    reason: str = ""
    deadline_s: Seconds | None = None


class NodeUncordoned(BaseEvent, frozen=True, kw_only=True, tag="node.uncordoned"):
    """Opens a node or a rack again. For a node it also ends a quarantine."""

    node: Name | None = None
    rack: Name | None = None


class MaintenancePlanned(BaseEvent, frozen=True, kw_only=True, tag="maintenance.planned"):
    """Closes a node or a rack from `starts` until `ends`, and has its work moved off in time."""

    name: Name
    starts: Time
    ends: Time | None = None
    node: Name | None = None
    rack: Name | None = None


class MaintenanceCancelled(BaseEvent, frozen=True, kw_only=True, tag="maintenance.cancelled"):
    """Calls off planned maintenance, or ends it early."""

    name: Name


class JobSubmitted(BaseEvent, frozen=True, kw_only=True, gc=False, tag="job.submitted"):
    """Asks for nodes, or for some GPUs of one node.

    Jobs of one owner with the same `group` belong together. The job starts only while fewer than
    `max_running` of them are placed, and is disturbed only while fewer than `max_disrupted` are down.
    """

    job: Name
    nodes: NodeCount = 1
    gpus: GpuCount | None = None
    slice_size: NodeCount | None = None
    spares: SpareCount | None = None
    priority: Priority = 0
    team: Name = "default"
    preemptible: bool = False
    movable: bool | None = None
    time_limit_s: PositiveSeconds | None = None
    checkpoint_interval_s: PositiveSeconds | None = None
    selector: Labels = {}
    same: Name | None = None
    spread: bool = False
    run: Run | None = None
    recovery: Recovery | None = None
    retries: Annotated[int, Meta(ge=0, le=limits.RETRIES)] = 0
    user: Name | None = None
    after: Annotated[tuple[Name, ...], Meta(max_length=limits.DEPENDENCIES)] = ()
    held: bool = False
    on_node: Name | None = None
    after_any: Annotated[tuple[Name, ...], Meta(max_length=limits.DEPENDENCIES)] = ()
    exclude: Annotated[tuple[Name, ...], Meta(max_length=limits.EXCLUDED_NODES)] = ()
    group: Name | None = None
    max_running: JobCount | None = None
    max_disrupted: JobCount | None = None
    warm_spares: bool = False
    traceparent: str | None = None


class JobUpdated(BaseEvent, frozen=True, kw_only=True, tag="job.updated"):
    """Gives a job a new priority or time limit, or holds or releases it. `user` says who asks."""

    job: Name
    priority: Priority | None = None
    time_limit_s: PositiveSeconds | None = None
    held: bool | None = None
    user: Name | None = None
    job_id: JobId | None = None


class JobProgressed(BaseEvent, frozen=True, kw_only=True, tag="job.progressed"):
    """An executor saw the job make progress, `ago_s` before this report."""

    job: Name
    ago_s: Seconds = 0


class JobCheckpointed(BaseEvent, frozen=True, kw_only=True, tag="job.checkpointed"):
    """The job saved its work, so a restart now would lose little."""

    job: Name


class JobCompleted(BaseEvent, frozen=True, kw_only=True, tag="job.completed"):
    """The job ended by itself. `generation` is the newest command that the reporter has applied.

    A failure with a `rank` and no `cause` is a crash of that rank alone, while the others run on. The cause
    "state_lost" says that a hot swap found no copy of some state, so the job asks to start again.
    With "requeue", it asks to go back into the queue.
    """

    job: Name
    outcome: Literal["succeeded", "failed"] = "succeeded"
    generation: Generation | None = None
    exit_code: ExitCode | None = None
    reason: str = ""
    rank: Annotated[int, Meta(ge=0, lt=limits.JOB_NODES)] | None = None
    cause: Literal["hang", "state_lost", "requeue"] | None = None


class JobCancelled(BaseEvent, frozen=True, kw_only=True, tag="job.cancelled"):
    """Ends a job, waiting or placed. `user` says who asks. With `job_id`, it ends no other run."""

    job: Name
    user: Name | None = None
    job_id: JobId | None = None


class CommandSucceeded(BaseEvent, frozen=True, kw_only=True, tag="command.succeeded"):
    """A worker has done all that the command asked, which frees the nodes in its `leaving`.

    `restarted` says whether every rank had to start again, so that the job lost its unsaved work.
    """

    job: Name
    generation: Generation
    restarted: bool | None = None


class CommandProgressed(BaseEvent, frozen=True, kw_only=True, tag="command.progressed"):
    """A worker is still at it, so the command's timeout starts again."""

    job: Name
    generation: Generation


class CommandFailed(BaseEvent, frozen=True, kw_only=True, tag="command.failed"):
    """The command could not be carried out. `node` is given only where that node is at fault.

    `final` says that the job can start on no node, however often it is tried, so that it fails at once.
    """

    job: Name
    generation: Generation
    reason: str = ""
    node: Name | None = None
    final: bool = False


class PolicyChanged(BaseEvent, frozen=True, kw_only=True, tag="policy.changed"):
    """Changes some settings."""

    settings: SettingsChange


class TeamConfigured(BaseEvent, frozen=True, kw_only=True, tag="team.configured"):
    """States a team's guaranteed GPUs and the most it may use. With neither, the team has no limits.

    Only its `members` may submit to it, if it names any, and at no priority above `max_priority`. No job
    of its may ask for longer than `max_time_limit_s`, which is also the limit of one that states none.
    """

    team: Name
    quota_gpus: Count | None = None
    cap_gpus: Count | None = None
    members: Annotated[tuple[Name, ...], Meta(max_length=limits.TEAM_MEMBERS)] | None = None
    max_priority: Priority | None = None
    max_time_limit_s: PositiveSeconds | None = None


class ClockTicked(BaseEvent, frozen=True, kw_only=True, tag="clock.ticked"):
    """Only time passes. Timeouts fire on this event alone."""


class SchedulerResumed(BaseEvent, frozen=True, kw_only=True, tag="scheduler.resumed"):
    """Written by a scheduler after an outage: every running timeout starts again.

    After a restore, `generation_floor` lifts the generations above any that workers may have seen.
    """

    generation_floor: Generation | None = None


Event = (
    RackRegistered
    | NodeFailed
    | NodeSuspected
    | NodeRecovered
    | NodeCordoned
    | NodeUncordoned
    | MaintenancePlanned
    | MaintenanceCancelled
    | JobSubmitted
    | JobUpdated
    | JobProgressed
    | JobCheckpointed
    | JobCompleted
    | JobCancelled
    | CommandSucceeded
    | CommandProgressed
    | CommandFailed
    | PolicyChanged
    | TeamConfigured
    | ClockTicked
    | SchedulerResumed
)


def type_of(message: Struct | type[Struct]) -> str:
    """The `type` that an event or a decision has on the wire."""
    return str(message.__struct_config__.tag)


EVENT_TYPES: tuple[str, ...] = tuple(type_of(kind) for kind in get_args(Event))
