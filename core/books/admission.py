"""Whether an event makes sense in this state. Only the policy's step asks; a rebuild reads the answer."""

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import Books
from keelrack.events.schema import (
    CommandFailed,
    CommandProgressed,
    CommandSucceeded,
    Event,
    JobCancelled,
    JobCheckpointed,
    JobCompleted,
    JobSubmitted,
    JobUpdated,
    NodeCordoned,
    NodeFailed,
    NodeRecovered,
    NodeUncordoned,
    RackRegistered,
    Stop,
    TeamConfigured,
    limits,
)


def objection(books: Books, event: Event) -> str | None:
    """The reason to reject the event, if there is one."""
    match event:
        case JobSubmitted():
            if event.job in books.jobs:
                return f"the name {event.job!r} is in use until that job has ended and left its nodes"
            return _beyond(len(books.jobs) + 1, limits.CLUSTER_JOBS, "jobs, waiting or placed")
        case CommandSucceeded() | CommandProgressed() | CommandFailed():
            job = books.jobs.get(event.job)
            return _unknown_job(books, event.job) if job is None else _of_report(books, job, event)
        case JobCompleted():
            job = books.jobs.get(event.job)
            return _unknown_job(books, event.job) if job is None else _of_completion(job, event)
        case JobUpdated() | JobCheckpointed() | JobCancelled():
            return None if event.job in books.jobs else _unknown_job(books, event.job)
        case NodeFailed():
            return _of_fault(books, event.node, event.fault)
        case NodeRecovered() | NodeCordoned() | NodeUncordoned() if event.node is not None:
            return None if event.node in books.nodes else _unknown_node(event.node)
        case NodeCordoned() | NodeUncordoned():
            return None if event.rack in books.rack_numbers else f"no rack {event.rack!r} is registered"
        case RackRegistered():
            return _of_rack(books, event)
        case TeamConfigured() if event.team not in books.teams:
            return _beyond(len(books.teams) + 1, limits.CLUSTER_TEAMS, "teams with limits")
    return None


def _beyond(count: int, limit: int, what: str) -> str | None:
    return f"a cluster holds at most {limit:,} {what}" if count > limit else None


def _unknown_job(books: Books, name: str) -> str:
    ended = books.ended.get(name)
    return f"no job is called {name!r}" if ended is None else f"job {name!r} has ended ({ended.outcome})"


def _unknown_node(name: str) -> str:
    return f"no registered rack has a node {name!r}"


def _of_fault(books: Books, name: str, fault: str) -> str | None:
    node = books.nodes.get(name)
    if node is None:
        return _unknown_node(name)
    if fault not in node.faults and len(node.faults) >= limits.NODE_FAULTS:
        return f"node {name!r} already has {limits.NODE_FAULTS} open faults, which is the limit"
    return None


def _of_rack(books: Books, event: RackRegistered) -> str | None:
    known = event.rack in books.rack_numbers
    members = books.rack_named(event.rack).nodes if known else ()
    added = sum(name not in books.nodes for name in event.nodes) - len(set(members) - set(event.nodes))
    too_many_racks = _beyond(len(books.racks) + (not known), limits.CLUSTER_RACKS, "racks")
    return too_many_racks or _beyond(len(books.nodes) + added, limits.CLUSTER_NODES, "nodes")


def _of_report(
    books: Books, job: Job, event: CommandSucceeded | CommandProgressed | CommandFailed
) -> str | None:
    if event.generation not in job.issued:
        return f"generation {event.generation} is not a recent command of job {job.name!r}"
    if not isinstance(event, CommandFailed):
        return None
    if event.generation <= job.confirmed:
        return f"generation {event.generation} of job {job.name!r} is already confirmed"
    if event.node is not None:
        return _of_fault(books, event.node, "command")
    if event.generation < job.generation:
        return f"generation {event.generation} of job {job.name!r} is superseded by {job.generation}"
    return None


def _of_completion(job: Job, event: JobCompleted) -> str | None:
    if not job.layout:
        doing = "is being stopped" if isinstance(job.command, Stop) and job.unconfirmed else "is waiting"
        return f"job {job.name!r} {doing}, so it cannot have ended by itself"
    if job.outcome is not None:
        return f"job {job.name!r} is already ending ({job.outcome})"
    if event.generation is None:
        return None
    if event.generation > job.generation:
        return f"job {job.name!r} has had no command of generation {event.generation}"
    oldest = job.generation if event.outcome == "failed" else job.restart_generation
    if event.generation < oldest:
        return f"the report on job {job.name!r} is of generation {event.generation}, older than {oldest}"
    return None
