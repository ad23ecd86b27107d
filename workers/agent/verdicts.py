"""What the agents' reports mean, set against the scheduler's state. Nothing here does any I/O."""

from collections.abc import Mapping
from typing import Literal

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.events.schema import JobCompleted, NodeFailed, NodeRecovered, Stop
from keelrack.workers.agent.protocol import RankReport, Report
from keelrack.workers.agent.reporter import SOURCE
from keelrack.workers.agent.roll import Heard
from keelrack.workers.launch import nodes_of

SILENT, BROKEN = "silent", "agent"  # the faults that the executor opens and closes

_LONGEST_REASON = 500
_MOST_CRASHES = 8


def jobs_on_nodes(state: State) -> dict[str, Job]:
    """A job for each node in a layout. It goes by racks, because the queue may be far longer."""
    names = {stay.job for rack in state.racks.values() for stay in rack.stays}
    jobs = sorted((state.jobs[name] for name in names), key=lambda job: job.announced)
    return {node: job for job in jobs for node in nodes_of(job.layout)}


def counts_as_left(state: State, node: str) -> bool:
    """A failed or gone node is not waited for."""
    return node not in state.nodes or bool(state.nodes[node].faults)


def stop_for(state: State, epoch: str, node: str, rank: RankReport) -> Stop | None:
    """The stop that a stale rank has missed, or None if the rank belongs on its node.

    Its generation says "as of this one": it can never outrank a command that is yet to be issued.
    """
    if rank.epoch == epoch and rank.generation > state.generation:
        return None  # the agent has heard of a command before this replica has
    if rank.epoch != epoch and node not in state.nodes:
        return None  # an empty server may be about to be restored
    job = state.jobs.get(rank.job)
    if job is None or not _belongs(job, epoch, node, rank):
        generation = state.generation
    elif rank.generation < job.restart_generation:
        generation = job.restart_generation - 1
    else:
        return None
    return Stop(job=rank.job, generation=generation, reason="cancelled", slices=(), detail="it is stale here")


def health_of(state: State, report: Report, *, stale: bool) -> list[NodeFailed | NodeRecovered]:
    """What the scheduler has yet to be told of a node whose agent answers."""
    if (node := state.nodes.get(report.node)) is None:
        return []
    if (reason := _fault_of(state, report)) is not None:
        failure = NodeFailed(source=SOURCE, node=report.node, fault=BROKEN, reason=reason[:_LONGEST_REASON])
        return [] if BROKEN in node.faults else [failure]
    closed = [] if stale else [fault for fault in node.faults if fault in (SILENT, BROKEN)]
    return [NodeRecovered(source=SOURCE, node=report.node, fault=fault) for fault in closed]


def ending_of(job: Job, heard: Mapping[str, Heard]) -> JobCompleted | None:
    """The report that a job has ended by itself, if it has. With a node lost, a crash proves nothing."""
    if not job.running or job.unconfirmed or job.failing_ms is not None:
        return None
    nodes = nodes_of(job.layout)
    reports = [heard[node].report.rank_of(job.name) if node in heard else None for node in nodes]
    ranks = [rank for rank in reports if rank is not None and rank.generation >= job.generation]
    if len(ranks) < len(nodes):
        return None
    crashed = [
        {"rank": number, "node": node, "exit_code": rank.exit_code}
        for number, (node, rank) in enumerate(zip(nodes, ranks, strict=True))
        if rank.exit_code or rank.phase == "refused"
    ]
    outcome: Literal["succeeded", "failed"]
    if all(rank.exit_code == 0 for rank in ranks):
        outcome = "succeeded"
    elif crashed and not job.lost and all(rank.phase != "lost" for rank in ranks):
        outcome = "failed"
    else:
        return None
    return JobCompleted(
        source=SOURCE,
        id=f"{job.generation}-{outcome}",  # the same from every executor
        job=job.name,
        outcome=outcome,
        generation=job.generation,
        metadata={"crashed": crashed[:_MOST_CRASHES]} if crashed else None,
    )


def _fault_of(state: State, report: Report) -> str | None:
    if report.fault is not None:
        return report.fault
    for rank in report.ranks:
        if rank.phase != "lost" or (job := state.jobs.get(rank.job)) is None:
            continue
        is_news = job.running and rank.generation >= job.generation and report.node not in dict(job.lost)
        if is_news and report.node in nodes_of(job.layout):
            return f"the rank of job {rank.job!r} vanished, as after a reboot"
    return None


def _belongs(job: Job, epoch: str, node: str, rank: RankReport) -> bool:
    if job.layout and (rank.epoch, rank.generation) == (epoch, job.generation):
        return True  # the usual case, without a search through thousands of nodes
    return any(node in part.nodes for part in job.layout)
