"""Whether an event makes sense in this state. Only the policy's step asks; a rebuild reads the answer."""

from keelrack.core.books.jobs import Imposed, Job
from keelrack.core.books.state import Books
from keelrack.events import schema
from keelrack.events.schema import limits, to_ms


def objection(books: Books, event: schema.Event, now_ms: int) -> str | None:
    """The reason to reject the event, if there is one."""
    if isinstance(event, schema.JobSubmitted):
        return _of_submission(books, event)
    if (name := getattr(event, "job", None)) is not None:
        return _of_job(books, name, event)
    match event:
        case schema.RackRegistered():
            return _of_rack(books, event)
        case schema.NodeFailed():
            return _of_fault(books, event.node, event.fault, event.if_suspected)
        case schema.NodeSuspected():
            return _of_fault(books, event.node, event.fault)
        case schema.MaintenanceCancelled() if event.name not in books.windows:
            return f"no maintenance called {event.name!r} is planned"
        case schema.TeamConfigured() if event.team not in books.rosters:
            return _beyond(len(books.rosters) + 1, limits.CLUSTER_TEAMS, "configured teams")
    if (node := getattr(event, "node", None)) is not None and node not in books.nodes:
        return _unknown_node(node)
    if (rack := getattr(event, "rack", None)) is not None and rack not in books.rack_numbers:
        return f"no rack {rack!r} is registered"
    return _of_window(books, event, now_ms) if isinstance(event, schema.MaintenancePlanned) else None


def _of_job(books: Books, name: str, event: schema.Event) -> str | None:
    if (job := books.jobs.get(name)) is None:
        ended = books.ended.get(name)
        return f"no job is called {name!r}" if ended is None else f"job {name!r} has ended ({ended.outcome})"
    match event:
        case schema.CommandSucceeded() | schema.CommandProgressed() | schema.CommandFailed():
            if event.generation not in job.orders.issued:
                return f"generation {event.generation} is not a recent command of job {name!r}"
            return _of_failure(books, job, event) if isinstance(event, schema.CommandFailed) else None
        case schema.JobCompleted():
            return _of_completion(job, event)
        case schema.JobUpdated() | schema.JobCancelled():
            return _of_request(books, job, event)
    return None


def _of_submission(books: Books, spec: schema.JobSubmitted) -> str | None:
    if spec.job in books.jobs:
        return f"the name {spec.job!r} is in use until that job has ended and left its nodes"
    if books.settings.known_teams_only and spec.team not in books.rosters:
        return f"no team is called {spec.team!r}, and this cluster takes jobs of configured teams only"
    for field, names in ("after", spec.after), ("after_any", spec.after_any):
        for name in names:
            if name not in books.jobs and name not in books.ended:
                return f"`{field}` names {name!r}, and no job of that name is known or remembered"
    if spec.user is not None and books.user_jobs.get(spec.user, 0) >= limits.USER_JOBS:
        most = f"{limits.USER_JOBS:,} jobs, which is the most for one user"
        return f"{spec.user!r} already has {most}; cancel some, or wait until some have ended"
    if spec.on_node is not None and spec.on_node not in books.nodes:
        return _unknown_node(spec.on_node)
    grace_s, most_s = spec.run.stop_grace_s or 0 if spec.run else 0, books.settings.max_stop_grace_s
    if grace_s > most_s:
        return f"a stop grace of {grace_s} s is more than this cluster's `max_stop_grace_s` of {most_s}"
    too_many = _beyond(len(books.jobs) + 1, limits.CLUSTER_JOBS, "jobs, waiting or placed")
    return too_many or _of_roster(books, spec.team, spec)


def _of_request(books: Books, job: Job, event: schema.JobUpdated | schema.JobCancelled) -> str | None:
    """A request that names no user comes from a trusted sender."""
    if event.user is not None and event.user != job.spec.user:
        owner = "no user" if job.spec.user is None else repr(job.spec.user)
        return f"job {job.name!r} belongs to {owner}, so {event.user!r} may not change or cancel it"
    if event.job_id not in (None, job.number):
        return f"the job that is now called {job.name!r} has the id {job.number}, not {event.job_id}"
    if isinstance(event, schema.JobCancelled):
        return None
    if event.user is not None and (undone := _undone(job.imposed, event)):
        return f"an operator {undone}, and only an operator can undo that"
    return _of_roster(books, job.spec.team, event)


def _undone(imposed: Imposed, event: schema.JobUpdated) -> str | None:
    if imposed.held and event.held is False:
        return f"holds job {event.job!r}"
    if imposed.priority is not None and event.priority is not None and event.priority > imposed.priority:
        return f"set the priority of job {event.job!r} to {imposed.priority}"
    if imposed.time_limit_s is not None and (event.time_limit_s or 0) > imposed.time_limit_s:
        return f"set the time limit of job {event.job!r} to {imposed.time_limit_s} s"
    return None


def _of_roster(books: Books, team: str, asked: schema.JobSubmitted | schema.JobUpdated) -> str | None:
    if (roster := books.rosters.get(team)) is None:
        return None
    user, priority, most_s = asked.user, asked.priority, roster.max_time_limit_s
    if most_s is not None and (asked.time_limit_s or 0) > most_s:
        return f"a time limit of {asked.time_limit_s} s is above the most for team {team!r}, {most_s} s"
    if user is not None and roster.members is not None and user not in roster.members:
        return f"{user!r} is not a member of team {team!r}"
    if priority is not None and roster.max_priority is not None and priority > roster.max_priority:
        return f"priority {priority} is above the most for team {team!r}, which is {roster.max_priority}"
    return None


def _of_window(books: Books, event: schema.MaintenancePlanned, now_ms: int) -> str | None:
    if event.ends is not None and to_ms(event.ends) <= now_ms:
        return f"maintenance {event.name!r} would end in the past"
    count = len(books.windows) + (event.name not in books.windows)
    return _beyond(count, limits.CLUSTER_WINDOWS, "windows of planned maintenance")


def _beyond(count: int, limit: int, what: str) -> str | None:
    return f"a cluster holds at most {limit:,} {what}" if count > limit else None


def _unknown_node(name: str) -> str:
    return f"no registered rack has a node {name!r}"


def _of_fault(books: Books, name: str, fault: str, if_suspected: bool = False) -> str | None:
    node = books.nodes.get(name)
    if node is None:
        return _unknown_node(name)
    suspected = [each.fault for each in node.suspicions]
    if if_suspected and fault not in suspected:
        return f"node {name!r} is no longer suspected of {fault!r}"
    if fault not in (known := [*node.faults, *suspected]) and len(known) >= limits.NODE_FAULTS:
        return f"node {name!r} already has {limits.NODE_FAULTS} open faults, which is the limit"
    return None


def _of_rack(books: Books, event: schema.RackRegistered) -> str | None:
    known = event.rack in books.rack_numbers
    members = books.rack_named(event.rack).nodes if known else ()
    added = sum(name not in books.nodes for name in event.nodes) - len(set(members) - set(event.nodes))
    too_many_racks = _beyond(len(books.racks) + (not known), limits.CLUSTER_RACKS, "racks")
    return too_many_racks or _beyond(len(books.nodes) + added, limits.CLUSTER_NODES, "nodes")


def _of_failure(books: Books, job: Job, event: schema.CommandFailed) -> str | None:
    if event.generation <= job.orders.confirmed:
        return f"generation {event.generation} of job {job.name!r} is already confirmed"
    if event.node is not None:
        return _of_fault(books, event.node, "command")
    if event.generation < job.generation:
        return f"generation {event.generation} of job {job.name!r} is superseded by {job.generation}"
    return None


def _of_completion(job: Job, event: schema.JobCompleted) -> str | None:
    if not job.layout:
        doing = "is being stopped" if job.unconfirmed else "is waiting"
        return f"job {job.name!r} {doing}, so it cannot have ended by itself"
    if job.outcome is not None:
        return f"job {job.name!r} is already ending ({job.outcome})"
    if event.rank is not None and event.rank >= job.spec.nodes:
        return f"job {job.name!r} has no rank {event.rank}"
    if event.generation is None:
        return None
    if event.generation > job.generation:
        return f"job {job.name!r} has had no command of generation {event.generation}"
    oldest = job.generation if event.outcome == "failed" else job.placement.restart_generation
    if event.generation < oldest:
        return f"the report on job {job.name!r} is of generation {event.generation}, older than {oldest}"
    return None
