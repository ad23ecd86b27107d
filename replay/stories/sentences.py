"""One event or one decision as a plain sentence."""

from typing import assert_never

from msgspec import structs

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.events import schema
from keelrack.events.codec import encode
from keelrack.events.schema import (
    Command,
    Decision,
    Defrag,
    Place,
    Record,
    Relocate,
    Slice,
    Stop,
    Swap,
    to_ms,
)
from keelrack.events.words import count, duration, instant, listing, node_list
from keelrack.replay.journal.decide import CommandReport

_LONGEST_REMARK = 300
_TASKS = {Place: "start", Swap: "swap", Relocate: "relocation", Defrag: "move", Stop: "stop"}
_STOPS: dict[schema.StopReason, str] = {
    "cancelled": "is stopped, having been cancelled",
    "completed": "is stopped, having finished",
    "failed": "is stopped, having failed",
    "time_limit": "is stopped at its time limit",
    "preempted": "is preempted and requeued",
    "no_capacity": "cannot be repaired and is requeued",
    "command_failed": "is requeued after a command failed",
}
_REQUEUES: dict[schema.StopCause | None, str] = {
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
        case schema.RackRegistered():
            nodes = f"{count(len(event.nodes), 'node')} of {count(event.gpus_per_node, 'GPU')}"
            return f"Rack {event.rack} was registered with {nodes}."
        case schema.NodeFailed():
            jobs = _jobs_on(before, event.node)
            under = f" under {'job' if len(jobs) == 1 else 'jobs'} {listing(jobs, 4)}" if jobs else ""
            return _because(f"Node {event.node} failed{_fault(event.fault)}{under}", event.reason)
        case schema.NodeSuspected():
            return _because(f"The breaker held a report on {event.node}{_fault(event.fault)}", event.reason)
        case schema.NodeRecovered():
            return f"Node {event.node} recovered{_fault(event.fault)}."
        case schema.NodeCordoned():
            drain = " and set to drain" if event.drain else ""
            return _because(f"{_node_or_rack(event.node, event.rack)} was cordoned{drain}", event.reason)
        case schema.NodeUncordoned():
            return f"{_node_or_rack(event.node, event.rack)} was uncordoned."
        case schema.MaintenancePlanned():
            until = f" until {instant(to_ms(event.ends))}" if event.ends else ""
            when = f"from {instant(to_ms(event.starts))}{until}"
            return f"{_node_or_rack(event.node, event.rack)} was booked for maintenance {event.name}, {when}."
        case schema.MaintenanceCancelled():
            return f"Maintenance {event.name} was called off."
        case schema.JobSubmitted():
            return f"Job {event.job} was submitted: {_request(event)}."
        case schema.JobUpdated():
            changes = [] if event.priority is None else [f"priority {event.priority}"]
            changes += [f"a time limit of {duration(event.time_limit_s)}"] if event.time_limit_s else []
            done = [f"given {' and '.join(changes)}"] if changes else []
            done += [] if event.held is None else ["held" if event.held else "released"]
            return f"Job {event.job} was {', and '.join(done)}."
        case schema.JobProgressed():
            return f"Job {event.job} is making progress."
        case schema.JobCheckpointed():
            return f"Job {event.job} saved a checkpoint."
        case schema.JobCompleted():
            ended = "finished" if event.outcome == "succeeded" else "exited with an error"
            return f"Job {event.job} {ended}."
        case schema.JobCancelled():
            return f"Job {event.job} was cancelled."
        case schema.CommandSucceeded():
            return f"A worker confirmed {_task(event, before)}."
        case schema.CommandProgressed():
            return f"A worker is still busy with {_task(event, before)}."
        case schema.CommandFailed():
            where = f", blaming node {event.node}" if event.node else ""
            return _because(f"A worker gave up on {_task(event, before)}{where}", event.reason)
        case schema.PolicyChanged():
            changes = describe_settings(event.settings)
            return f"The policy was changed: {', '.join(changes) or 'no setting was given'}."
        case schema.TeamConfigured():
            quota = "no quota" if event.quota_gpus is None else f"a quota of {count(event.quota_gpus, 'GPU')}"
            cap = "no cap" if event.cap_gpus is None else f"a cap of {count(event.cap_gpus, 'GPU')}"
            return f"Team {event.team} was given {quota} and {cap}."
        case schema.ClockTicked():
            return "A deadline came."
        case schema.SchedulerResumed():
            return "A scheduler resumed work, so every timeout started again."
        case _:
            assert_never(event)


def decision_sentence(decision: Decision, before: State, now_ms: int) -> str | None:
    """What was decided and why, or None for notes to itself and notices that repeat a command."""
    match decision:
        case Place() | Swap() | Relocate() | Defrag() | Stop():
            return _command_sentence(decision, before, now_ms)
        case schema.Reject():
            return _because("That was rejected and changed nothing", decision.reason)
        case schema.Duplicate():
            return "That was a duplicate and changed nothing."
        case schema.Unplaceable():
            return _because(f"Job {decision.job} cannot be placed as things stand", decision.reason)
        case schema.JobStarted():
            return f"Job {decision.job} is running."
        case schema.JobEnded():
            return f"Job {decision.job} has ended: {decision.outcome.replace('_', ' ')}."
        case schema.Quarantine():
            return f"Node {decision.node} fails too often and is kept out until {instant(decision.until_ms)}."
        case schema.Hold():
            return _hold_sentence(decision)
        case schema.Release():
            return f"The nodes held for job {decision.job} are released."
        case schema.Alarm():
            return _because("The policy broke and decided nothing", decision.reason)
        case schema.MaintenanceBegan(node=node, rack=rack):
            return f"{_node_or_rack(node, rack)} is closed: maintenance {decision.name} has begun."
        case schema.MaintenanceEnded(node=node, rack=rack):
            return f"{_node_or_rack(node, rack)} is out of maintenance {decision.name}, which has ended."
        case schema.RackRenamed():
            return f"That is rack {decision.was} under a new name, so its jobs carry on."
        case schema.JobAccepted() | schema.JobSwapped() | schema.JobMoved() | schema.JobRequeued():
            return None
        case schema.Recheck() | schema.Accepted():
            return None
        case _:
            assert_never(decision)


def describe_settings(settings: schema.SettingsChange) -> list[str]:
    given = structs.asdict(settings).items()
    return [f"{name}={encode(value).decode()}" for name, value in given if value is not None]


def _jobs_on(state: State, node: str) -> list[str]:
    """The jobs that are on a node, or not yet confirmed off it."""
    if node not in state.nodes:
        return []
    rack = state.racks[state.nodes[node].rack]
    return [stay.job for stay in rack.stays if stay.nodes & rack.bits[node]]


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


def _task(report: CommandReport, before: State) -> str:
    """Only a job's newest command is remembered, so an older one goes by its number alone."""
    job = before.jobs.get(report.job)
    if job is None or job.orders.command is None or job.orders.command.generation != report.generation:
        return f"command {report.generation} for job {report.job}"
    return f"the {_TASKS[type(job.orders.command)]} of job {report.job} (command {report.generation})"


def _hold_sentence(hold: schema.Hold) -> str:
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


def _request(job: schema.JobSubmitted) -> str:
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


def _node_or_rack(node: str | None, rack: str | None) -> str:
    return f"Node {node}" if node else f"Rack {rack}"


def _fault(fault: str) -> str:
    return {"default": "", "*": " (all faults)"}.get(fault, f" (fault {fault})")


def _because(fact: str, cause: str) -> str:
    """A cause may be anybody's free text, of any length."""
    cause = " ".join(cause[: _LONGEST_REMARK + 1].split()).removesuffix(".")
    if len(cause) > _LONGEST_REMARK:
        return f"{fact}: {cause[:_LONGEST_REMARK]}..."
    return f"{fact}: {cause}." if cause else f"{fact}."
