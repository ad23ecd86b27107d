"""Events: the facts and requests that the reducer takes in."""

from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from keelrack.events.schema import limits
from keelrack.events.schema.fields import (
    Count,
    Generation,
    GpuCount,
    Labels,
    Name,
    NodeCount,
    PositiveSeconds,
    Priority,
    SpareCount,
)
from keelrack.events.schema.settings import SettingsChange


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What executors start on each node. `secrets` holds names, so values stay out of the journal."""

    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    secrets: tuple[Name, ...] = ()
    image: str | None = None
    workdir: str | None = None


class BaseEvent(
    Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="type"
):
    """Fields that any event may have."""

    source: str | None = None
    id: str | None = None
    time: Annotated[datetime, Meta(tz=True)] | None = None
    metadata: dict[str, Any] | None = None


class RackRegistered(BaseEvent, frozen=True, kw_only=True, tag="rack.registered"):
    """States a rack's whole membership."""

    rack: Name
    nodes: Annotated[tuple[Name, ...], Meta(max_length=limits.RACK_NODES)]
    gpus_per_node: GpuCount = 4
    labels: Labels = {}


class NodeFailed(BaseEvent, frozen=True, kw_only=True, tag="node.failed"):
    """Opens a fault. A node can have several."""

    node: Name
    fault: Name = "default"
    reason: str = ""


class NodeRecovered(BaseEvent, frozen=True, kw_only=True, tag="node.recovered"):
    """Closes a fault, or all of them with "*"."""

    node: Name
    fault: Name = "default"


class NodeCordoned(BaseEvent, frozen=True, kw_only=True, tag="node.cordoned"):
    """Closes a node or a rack to new work. With `drain`, work moves off as room appears."""

    node: Name | None = None
    rack: Name | None = None
    drain: bool = False
    reason: str = ""


class NodeUncordoned(BaseEvent, frozen=True, kw_only=True, tag="node.uncordoned"):
    """Opens a node or a rack again. For a node it also ends a quarantine."""

    node: Name | None = None
    rack: Name | None = None


class JobSubmitted(BaseEvent, frozen=True, kw_only=True, tag="job.submitted"):
    """Asks for nodes, or for some GPUs of one node."""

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


class JobUpdated(BaseEvent, frozen=True, kw_only=True, tag="job.updated"):
    """Gives a job a new priority or time limit."""

    job: Name
    priority: Priority | None = None
    time_limit_s: PositiveSeconds | None = None


class JobCheckpointed(BaseEvent, frozen=True, kw_only=True, tag="job.checkpointed"):
    """The job saved its work, so a restart now would lose little."""

    job: Name


class JobCompleted(BaseEvent, frozen=True, kw_only=True, tag="job.completed"):
    """The job ended by itself. `generation` is the newest command that the reporter has applied."""

    job: Name
    outcome: Literal["succeeded", "failed"] = "succeeded"
    generation: Generation | None = None


class JobCancelled(BaseEvent, frozen=True, kw_only=True, tag="job.cancelled"):
    """Ends a job, waiting or placed."""

    job: Name


class CommandSucceeded(BaseEvent, frozen=True, kw_only=True, tag="command.succeeded"):
    """A worker has done all that the command asked, which frees the nodes in its `leaving`."""

    job: Name
    generation: Generation


class CommandProgressed(BaseEvent, frozen=True, kw_only=True, tag="command.progressed"):
    """A worker is still at it, so the command's timeout starts again."""

    job: Name
    generation: Generation


class CommandFailed(BaseEvent, frozen=True, kw_only=True, tag="command.failed"):
    """The command could not be carried out. `node` is given only where that node is at fault."""

    job: Name
    generation: Generation
    reason: str = ""
    node: Name | None = None


class PolicyChanged(BaseEvent, frozen=True, kw_only=True, tag="policy.changed"):
    """Changes some settings."""

    settings: SettingsChange


class TeamConfigured(BaseEvent, frozen=True, kw_only=True, tag="team.configured"):
    """States a team's guaranteed GPUs and the most it may use. With neither, the team has no limits."""

    team: Name
    quota_gpus: Count | None = None
    cap_gpus: Count | None = None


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
    | NodeRecovered
    | NodeCordoned
    | NodeUncordoned
    | JobSubmitted
    | JobUpdated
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
