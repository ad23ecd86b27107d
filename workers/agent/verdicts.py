"""What the agents' reports mean, set against the scheduler's state. Nothing here does any I/O."""

from collections.abc import Mapping

from msgspec import structs

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.events.schema import JobCompleted, LayoutCommand, NodeFailed, NodeRecovered, Outcome, Stop
from keelrack.workers.agent.observations import observations
from keelrack.workers.agent.protocol import AgentOrder, Ending, Heard, RankReport, Report, Timeline
from keelrack.workers.agent.reporter import SOURCE
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.stopping import missed_stop

SILENT, BROKEN, UNKNOWN_WORK = (
    "silent",
    "agent",
    "unknown_work",
)  # the faults that the executor opens and closes

_LONGEST_REASON = 500


def placed_jobs(state: State) -> list[Job]:
    """Found by way of the racks, because the queue may be far longer. Those that have started come last."""
    names = {stay.job for rack in state.racks.values() for stay in rack.stays}
    return sorted((state.jobs[name] for name in names), key=lambda job: (job.stint.announced, job.number))


def counts_as_left(state: State, node: str) -> bool:
    """A failed or gone node is not waited for."""
    return node not in state.nodes or bool(state.nodes[node].faults)


def stop_for(state: State, node: str, rank: RankReport) -> Stop | None:
    """The stop that a stale rank has missed, or None if the rank belongs on its node.

    Its generation says "as of this one": it can never outrank a command that is yet to be issued.
    """
    if rank.generation > state.generation:
        return None  # the agent has heard of a command before this replica has
    job = state.jobs.get(rank.job)
    if job is not None and job.unconfirmed and _is_ordered(state, job, node):
        return None  # the command is on its way, and tells the rank the true reason and its grace
    if job is None or not _belongs(job, node, rank):
        generation = state.generation
    elif rank.generation < job.stint.restart_generation and job.stint.recovery != "slice":
        generation = job.stint.restart_generation - 1
    else:
        return None
    return missed_stop(rank.job, generation)


def stop_in_its_own_timeline(rank: RankReport) -> AgentOrder:
    """The order that ends just this rank, and none that a later command may have put in its place."""
    return AgentOrder(
        timeline=Timeline(rank.epoch, rank.restored_ms), command=missed_stop(rank.job, rank.generation)
    )


def note_of(job: Job, outcome: Outcome, state: State, timeline: Timeline) -> Ending:
    return Ending(job.name, job.submitted_ms, outcome, timeline.epoch, timeline.restored_ms, state.generation)


def vanished_from(job: Job, heard: Mapping[str, Heard]) -> list[str]:
    """The nodes that the scheduler believes to run a rank of the job, and whose last report has none."""
    if not job.running or job.unconfirmed:
        return []
    lost = dict(job.lost)
    ranks = ((node, heard[node].report.rank_of(job.name)) for node in nodes_of(job.layout) if node in heard)
    return [
        node
        for node, rank in ranks
        if (rank is None or rank.phase == "lost" or rank.generation < job.generation) and node not in lost
    ]


def health_of(
    state: State, report: Report, reason: str | None, *, stale: bool
) -> list[NodeFailed | NodeRecovered]:
    """What the scheduler has yet to be told of a node whose agent answers. `reason` is one to fail it."""
    if (node := state.nodes.get(report.node)) is None:
        return []
    if reason is not None:
        failure = NodeFailed(source=SOURCE, node=report.node, fault=BROKEN, reason=reason[:_LONGEST_REASON])
        return [] if BROKEN in node.faults else [failure]
    closed = [] if stale else [fault for fault in node.faults if fault in (SILENT, BROKEN)]
    return [NodeRecovered(source=SOURCE, node=report.node, fault=fault) for fault in closed]


def ending_of(job: Job, heard: Mapping[str, Heard], now: float | None = None) -> JobCompleted | None:
    """The report that a job has ended by itself, if it has. With `now`, as if nothing had happened since."""
    command = job.orders.command
    if not job.running or job.unconfirmed or job.trouble.failing_ms is not None:
        return None
    assert isinstance(command, LayoutCommand)
    ranks = observations(job, heard, now)
    report = supervisor.ending(
        command,
        ranks,
        commanded_ago_s=min(rank.started_ago_s for rank in ranks),
        retries_left=job.spec.retries - job.retries_used,
        swap_grace_s=heard[ranks[0].node].report.swap_grace_s if ranks[0].node in heard else 0,
    )
    return report and structs.replace(report, source=SOURCE)


def _is_ordered(state: State, job: Job, node: str) -> bool:
    """Whether the executor takes the job's newest command to this node."""
    command = job.orders.command
    if command is None or counts_as_left(state, node):
        return False
    return node in command.leaving or any(node in part.nodes for part in command.slices)


def _belongs(job: Job, node: str, rank: RankReport) -> bool:
    if job.layout and rank.phase != "stopping" and rank.generation == job.generation:
        return True  # the usual case, without a search through thousands of nodes
    return any(node in part.nodes for part in job.layout)
