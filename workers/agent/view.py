"""What an executor knows: a replica of the scheduler's state, and the last report of every agent.

Either may be behind the other. So before a difference between them counts as a fault, its finder asks the
agent again, or lets the replica `reach_journal_end`.
"""

import time
from collections.abc import Sequence

import anyio

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import last_head
from keelrack.events.schema import Outcome
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.protocol import EndingNote, LastReport, RankReport
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.supervisor import Observation


class ClusterView:
    def __init__(self, cluster: Cluster, replica: Replica) -> None:
        self.cluster, self.replica, self.agents = cluster, replica, AgentClient(cluster)
        self.heard = self.agents.heard

    @property
    def state(self) -> State:
        return self.replica.state

    async def reach_journal_end(self) -> None:
        """Wait until the replica, which another task keeps current, has all that the journal holds now."""
        head = await last_head(self.cluster)
        while head is not None and self.replica.seq < head.last:  # noqa: ASYNC110 (a replica has no event)
            await anyio.sleep(0.01)

    async def note_ending(self, job: Job, outcome: Outcome, nodes: Sequence[str]) -> None:
        timeline = self.agents.timeline
        when = timeline.epoch, timeline.restored_ms, self.state.generation
        await self.agents.leave_note(nodes, EndingNote(job.name, job.submitted_ms, outcome, *when))

    def placed_jobs(self) -> list[Job]:
        """Found by way of the racks, as the queue may be far longer. Those that have started come last."""
        names = {stay.job for rack in self.state.racks.values() for stay in rack.stays}
        jobs = (self.state.jobs[name] for name in names)
        return sorted(jobs, key=lambda job: (job.placement.announced, job.number))

    def counts_as_left(self, node: str) -> bool:
        """A failed or gone node is not waited for."""
        return node not in self.state.nodes or bool(self.state.nodes[node].faults)

    def heard_within(self, seconds: float) -> dict[str, LastReport]:
        since = time.monotonic() - seconds
        return {node: heard for node, heard in self.heard.items() if heard.at >= since}

    def ranks_of(self, job: Job) -> dict[str, RankReport | None]:
        """What each of the job's nodes last said of its rank. Those that were never heard are left out."""
        nodes = filter(self.heard.__contains__, nodes_of(job.layout))
        return {node: self.heard[node].report.rank_of(job.name) for node in nodes}

    def observations(self, job: Job, now: float | None = None) -> list[Observation]:
        """All the job's ranks, as last reported or aged until `now`. One that missed a command is lost."""
        lost, ranks = dict(job.lost), self.ranks_of(job)
        return [
            rank.observed(node, 0 if now is None else now - self.heard[node].at)
            if (rank := ranks.get(node)) and rank.generation >= job.generation and node not in lost
            else Observation(node=node, phase="lost")
            for node in nodes_of(job.layout)
        ]
