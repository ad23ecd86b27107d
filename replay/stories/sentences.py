"""One event or one decision as a plain sentence."""

from typing import assert_never

from msgspec import structs

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.events.codec import encode
from keelrack.events.schema import (
    Accepted,
    Alarm,
    ClockTicked,
    Command,
    CommandFailed,
    CommandProgressed,
    CommandSucceeded,
    Decision,
    Defrag,
    Duplicate,
    Hold,
    JobAccepted,
    JobCancelled,
    JobCheckpointed,
    JobCompleted,
    JobEnded,
    JobMoved,
    JobProgressed,
    JobRequeued,
    JobStarted,
    JobSubmitted,
    JobSwapped,
    JobUpdated,
    MaintenanceBegan,
    MaintenanceCancelled,
    MaintenanceEnded,
    MaintenancePlanned,
    NodeCordoned,
    NodeFailed,
    NodeRecovered,
    NodeSuspected,
    NodeUncordoned,
    Place,
    PolicyChanged,
    Quarantine,
    RackRegistered,
    RackRenamed,
    Recheck,
    Record,
    Reject,
    Release,
    Relocate,
    SchedulerResumed,
    SettingsChange,
    Slice,
    Stop,
    StopCause,
    StopReason,
    Swap,
    TeamConfigured,
    Unplaceable,
    to_ms,
)
from keelrack.events.words import count, duration, instant, listing, node_list

_LONGEST_REMARK = 300
_TASKS = {Place: "start", Swap: "swap", Relocate: "relocation", Defrag: "move", Stop: "stop"}
_STOPS: dict[StopReason, str] = {
    "cancelled": "is stopped, having been cancelled",
    "completed": "is stopped, having finished",
    "failed": "is stopped, having failed",
    "time_limit": "is stopped at its time limit",
    "preempted": "is preempted and requeued",
    "no_capacity": "cannot be repaired and is requeued",
    "command_failed": "is requeued after a command failed",
}
_REQUEUES: dict[StopCause | None, str] = {
    "drain": "is requeued for a drain",
    "maintenance": "is requeued for maintenance",
    "cap": "is requeued, as its team is over its cap",
    "requeue": "is requeued",
    "hang": "is requeued, having hung",
    "crash": "is requeued, having crashed",
}


def event_sentence(record: Record, before: State) -> str:
    """What happened, or what was asked for. `before` is the state that the event met."""
    match event := record.event:
        case None:
            return f"A message{f' on {record.subject}' if record.subject else ''} could not be read."
        case RackRegistered():
            nodes = f"{count(len(event.nodes), 'node')} of {count(event.gpus_per_node, 'GPU')}"
            return f"Rack {event.rack} was registered with {nodes}."
        case NodeFailed():
            jobs = _jobs_on(before, event.node)
            under = f" under {'job' if len(jobs) == 1 else 'jobs'} {listing(jobs, 4)}" if jobs else ""
            return _because(f"Node {event.node} failed{_fault(event.fault)}{under}", event.reason)
        case NodeSuspected():
            return _because(f"The breaker held a report on {event.node}{_fault(event.fault)}", event.reason)
        case NodeRecovered():
            return f"Node {event.node} recovered{_fault(event.fault)}."
        case NodeCordoned():
            drain = " and set to drain" if event.drain else ""
            return _because(f"{_node_or_rack(event)} was cordoned{drain}", event.reason)
        case NodeUncordoned():
            return f"{_node_or_rack(event)} was uncordoned."
        case MaintenancePlanned():
            until = f" until {instant(to_ms(event.ends))}" if event.ends else ""
            when = f"from {instant(to_ms(event.starts))}{until}"
            return f"{_node_or_rack(event)} was booked for maintenance {event.name}, {when}."
        case MaintenanceCancelled():
            return f"Maintenance {event.name} was called off."
        case JobSubmitted():
            return f"Job {event.job} was submitted: {_request(event)}."
        case JobUpdated():
            changes = [] if event.priority is None else [f"priority {event.priority}"]
            changes += [f"a time limit of {duration(event.time_limit_s)}"] if event.time_limit_s else []
            done = [f"given {' and '.join(changes)}"] if changes else []
            done += [] if event.held is None else ["held" if event.held else "released"]
            return f"Job {event.job} was {', and '.join(done)}."
        case JobProgressed():
            return f"Job {event.job} is making progress."
        case JobCheckpointed():
            return f"Job {event.job} saved a checkpoint."
        case JobCompleted():
            return (
                f"Job {event.job} {'finished' if event.outcome == 'succeeded' else 'exited with an error'}."
            )
        case JobCancelled():
            return f"Job {event.job} was cancelled."
        case CommandSucceeded():
            return f"A worker confirmed {_task(event, before)}."
        case CommandProgressed():
            return f"A worker is still busy with {_task(event, before)}."
        case CommandFailed():
            where = f", blaming node {event.node}" if event.node else ""
            return _because(f"A worker gave up on {_task(event, before)}{where}", event.reason)
        case PolicyChanged():
            changes = describe_settings(event.settings)
            return f"The policy was changed: {', '.join(changes) or 'no setting was given'}."
        case TeamConfigured():
            quota = "no quota" if event.quota_gpus is None else f"a quota of {count(event.quota_gpus, 'GPU')}"
            cap = "no cap" if event.cap_gpus is None else f"a cap of {count(event.cap_gpus, 'GPU')}"
            return f"Team {event.team} was given {quota} and {cap}."
        case ClockTicked():
            return "A deadline came."
        case SchedulerResumed():
            return "A scheduler resumed work, so every timeout started again."
        case _:
            assert_never(event)


def decision_sentence(decision: Decision, before: State, now_ms: int) -> str | None:
    """What was decided and why, or None for notes to itself and notices that repeat a command."""
    match decision:
        case Place() | Swap() | Relocate() | Defrag() | Stop():
            return _command_sentence(decision, before, now_ms)
        case Reject():
            return _because("That was rejected and changed nothing", decision.reason)
        case Duplicate():
            return "That was a duplicate and changed nothing."
        case Unplaceable():
            return _because(f"Job {decision.job} cannot be placed as things stand", decision.reason)
        case JobStarted():
            return f"Job {decision.job} is running."
        case JobEnded():
            return f"Job {decision.job} has ended: {decision.outcome.replace('_', ' ')}."
        case Quarantine():
            return f"Node {decision.node} fails too often and is kept out until {instant(decision.until_ms)}."
        case Hold():
            return _hold_sentence(decision)
        case Release():
            return f"The nodes held for job {decision.job} are released."
        case Alarm():
            return _because("The policy broke and decided nothing", decision.reason)
        case MaintenanceBegan():
            return f"{_node_or_rack(decision)} is closed: maintenance {decision.name} has begun."
        case MaintenanceEnded():
            return f"{_node_or_rack(decision)} is out of maintenance {decision.name}, which has ended."
        case RackRenamed():
            return f"That is rack {decision.was} under a new name, so its jobs carry on."
        case Recheck() | Accepted() | JobAccepted() | JobSwapped() | JobMoved() | JobRequeued():
            return None
        case _:
            assert_never(decision)


def describe_settings(settings: SettingsChange) -> list[str]:
    given = structs.asdict(settings).items()
    return [f"{name}={encode(value).decode()}" for name, value in given if value is not None]


def _jobs_on(state: State, node: str) -> tuple[str, ...]:
    """The jobs that are on a node, or not yet confirmed off it."""
    name = views.rack_of(state, node)
    rack = views.rack_status(state, name) if name else None
    return next((each.jobs for each in rack.nodes if each.node == node), ()) if rack else ()


def layout_of(state: State, job: str) -> tuple[Slice, ...]:
    known = state.jobs.get(job)
    return known.layout if known else ()


def _command_sentence(command: Command, before: State, now_ms: int) -> str:
    job, cause = f"Job {command.job}", command.reason
    known = before.jobs.get(command.job)
    old = known.layout if known else ()
    match command:
        case Place():
            waited_ms = now_ms - known.wait.queued_ms if known and views.job_state(known) == "waiting" else 0
            since = f" after waiting {duration(waited_ms / 1000)}" if waited_ms >= 1000 else ""
            said = f"{job} is placed on {_where(command.slices)}{since}"
        case Swap() if command.failed == command.replacement:
            whole = command.restart_generation == command.generation
            said = f"{job} restarts" if whole else f"{job} restarts its rank on {command.failed}"
        case Swap():
            said = f"{job} takes {command.replacement} in place of {command.failed}"
        case Relocate() | Defrag():
            left = tuple(part for part in old if part not in command.slices)
            taken = tuple(part for part in command.slices if part not in old)
            said = f"{job} moves from {_where(left)} to {_where(taken)}" if left else f"{job} restarts"
        case Stop():
            fate = command.requeued and _REQUEUES.get(command.cause)
            said, cause = f"{job} {fate or _STOPS[command.reason]}", command.detail
            said += f", to sit out {duration(command.backoff_s)}" if command.backoff_s else ""
        case _:
            assert_never(command)
    return _because(f"{said} (command {command.generation})", cause)


def _task(report: CommandSucceeded | CommandProgressed | CommandFailed, before: State) -> str:
    """Only a job's newest command is remembered, so an older one goes by its number alone."""
    job = before.jobs.get(report.job)
    if job is None or job.orders.command is None or job.orders.command.generation != report.generation:
        return f"command {report.generation} for job {report.job}"
    return f"the {_TASKS[type(job.orders.command)]} of job {report.job} (command {report.generation})"


def _hold_sentence(hold: Hold) -> str:
    if hold.kind == "reservation":
        start = f", to start by {instant(hold.start_by_ms)}" if hold.start_by_ms else ""
        return f"Room on {_where(hold.slices)} is being saved up for job {hold.job}{start}."
    movers = list(dict.fromkeys(move.job for move in hold.moves))
    by = f", by moving {listing(movers, 4)}" if movers else ""
    return f"Room on {_where(hold.slices)} is being made for job {hold.job}{by}."


def _where(slices: tuple[Slice, ...]) -> str:
    if len(slices) == 1:
        (part,) = slices
        return f"{count(len(part.gpus), 'GPU')} of {part.nodes[0]}" if part.gpus else node_list(part.nodes)
    racks = dict.fromkeys(part.rack for part in slices)
    nodes = count(sum(len(part.nodes) for part in slices), "node")
    return f"{nodes} in {'rack' if len(racks) == 1 else 'racks'} {node_list(racks)}"


def _request(job: JobSubmitted) -> str:
    size = count(job.gpus, "GPU") if job.gpus else count(job.nodes, "node")
    parts = [
        f"{size} in slices of {job.slice_size}" if job.slice_size and job.slice_size < job.nodes else size,
        f"team {job.team}" if job.team != "default" else "",
        f"group {job.group}" if job.group else "",
        f"priority {job.priority}" if job.priority else "",
        "preemptible" if job.preemptible else "",
        f"for at most {duration(job.time_limit_s)}" if job.time_limit_s else "",
        *(f"{label}={value}" for label, value in job.selector.items()),
    ]
    return ", ".join(filter(None, parts))


def _node_or_rack(
    event: NodeCordoned | NodeUncordoned | MaintenancePlanned | MaintenanceBegan | MaintenanceEnded,
) -> str:
    return f"Node {event.node}" if event.node else f"Rack {event.rack}"


def _fault(fault: str) -> str:
    return {"default": "", "*": " (all faults)"}.get(fault, f" (fault {fault})")


def _because(fact: str, cause: str) -> str:
    """A cause may be anybody's free text, of any length."""
    cause = " ".join(cause[: _LONGEST_REMARK + 1].split()).removesuffix(".")
    if len(cause) > _LONGEST_REMARK:
        return f"{fact}: {cause[:_LONGEST_REMARK]}..."
    return f"{fact}: {cause}." if cause else f"{fact}."
