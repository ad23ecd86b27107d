"""What the nodes know and the cluster does not, after its store was lost.

A cluster that comes back empty has another journal, and knows none of the ranks that still run. One that is
restored knows only what its backup held. Either way the cluster is wrong and the nodes are right, so:

    A rank that it does not know is never ended, unless an operator abandons it. Its node takes no new work.
    A job of the backup that runs somewhere unknown is not started again. Its commands wait.
    A job of the backup that has ended since is reported as ended, from the notes that its nodes keep.

The last two need word from every node. Until that is in, or the silence grace is over, no command starts
a job of the backup.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TypeVar

import anyio

from keelrack.core.books.jobs import Job
from keelrack.core.books.state import State
from keelrack.events.schema import JobCompleted, NodeFailed, NodeRecovered, Outcome
from keelrack.events.words import listing
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.protocol import Ending, Heard, RankReport, Timeline
from keelrack.workers.agent.reporter import SOURCE

T = TypeVar("T")

_MOST_LISTED = 20
_HOW = {"failed": "failed", "cancelled": "was cancelled", "time_limit": "reached its time limit"}


class LostHistory:
    """It belongs to one timeline. A job is known here by its name and the time of its submission."""

    def __init__(self, agents: AgentClient, grace_s: float) -> None:
        self._agents, self._timeline = agents, agents.timeline
        self._grace_s = grace_s
        self._give_up_at = time.monotonic() + grace_s
        self._complete = not self._timeline.restored_ms
        self._recalled: set[str] = set()
        self._outcomes: dict[tuple[str, int], Outcome] = {}

    async def gather(self, state: State) -> None:
        """Hear what has ended. Only a restored cluster asks, and each node once."""
        if not self._timeline.restored_ms:
            return
        async with anyio.create_task_group() as tasks:
            for node, heard in self._agents.heard.items():
                if node not in self._recalled and time.monotonic() - heard.at < self._grace_s / 2:
                    tasks.start_soon(self._recall, node)
        awaited = (name for name, node in state.nodes.items() if not node.faults)
        self._complete |= time.monotonic() > self._give_up_at or self._recalled.issuperset(awaited)
        for job, ranks in self._unknown_jobs().items() if self._complete else ():
            if job not in self._outcomes and _have_succeeded(ranks.values()):
                self._outcomes[job], rank = "succeeded", next(iter(ranks.values()))
                if rank.submitted_ms:  # the ranks themselves go when their nodes get other work
                    note = Ending(*job, "succeeded", rank.epoch, rank.restored_ms, rank.generation)
                    await self._agents.leave_note(list(ranks), note)

    def must_wait(self, job: Job) -> bool:
        """Whether the job may be running, or have ended, where the cluster cannot tell."""
        if job.submitted_ms > self._timeline.restored_ms or self.has_ended(job):
            return False
        if not self._complete:
            return job.orders.confirmed <= self._timeline.restored_generation
        ranks = (self._look_up(self._unknown_jobs(), job) or {}).values()
        return any(map(is_at_work, ranks)) or _have_succeeded(ranks)  # which the next `gather` notes

    def has_ended(self, job: Job) -> bool:
        return self._look_up(self._outcomes, job) is not None

    def ending_of(self, job: Job) -> JobCompleted | None:
        """The report that the restore has lost. A failure that uses up a retry is reported again."""
        outcome = self._look_up(self._outcomes, job)
        if outcome is None or not job.running or job.unconfirmed or job.trouble.failing_ms is not None:
            return None
        return JobCompleted(
            source=SOURCE,
            id=f"{job.generation}-recalled",
            job=job.name,
            generation=job.generation,
            outcome="succeeded" if outcome == "succeeded" else "failed",
            exit_code=0 if outcome == "succeeded" else None,
            reason="" if outcome == "succeeded" else f"it {_HOW[outcome]} between the backup and the restore",
        )

    async def _recall(self, node: str) -> None:
        if (endings := await self._agents.recall(node, self._timeline)) is not None:
            self._recalled.add(node)
            self._outcomes |= {(each.job, each.submitted_ms): each.outcome for each in endings}

    def _look_up(self, found: Mapping[tuple[str, int], T], job: Job) -> T | None:
        """A rank that the last release started has only its job's name."""
        if job.submitted_ms > self._timeline.restored_ms:
            return None
        return found.get((job.name, job.submitted_ms), found.get((job.name, 0)))

    def _unknown_jobs(self) -> dict[tuple[str, int], dict[str, RankReport]]:
        """Their ranks, by node. They may be another journal's, since an old backup gets a new identity."""
        jobs: dict[tuple[str, int], dict[str, RankReport]] = defaultdict(dict)
        for node, heard in self._agents.heard.items():
            for rank in heard.unknown:
                jobs[rank.job, rank.submitted_ms][node] = rank
        return jobs


def _have_succeeded(ranks: Collection[RankReport]) -> bool:
    return {rank.exit_code for rank in ranks} == {0}


def is_at_work(rank: RankReport) -> bool:
    return rank.pid is not None or rank.phase == "running"


def fence(state: State, heard: Heard) -> list[NodeFailed | NodeRecovered]:
    """Open or close the fault that keeps new work off a node. Jobs that already run there are left alone."""
    name, fault = heard.report.node, verdicts.UNKNOWN_WORK
    if name not in state.nodes:
        return []
    node, unknown = state.nodes[name], [rank.job for rank in heard.unknown if is_at_work(rank)]
    if not unknown or fault in node.faults:
        return [NodeRecovered(source=SOURCE, node=name, fault=fault)] * (fault in node.faults and not unknown)
    rack = state.racks[node.rack]
    placed = {stay.job for stay in rack.stays if stay.nodes & rack.bits[name]}
    running = {rank.job for rank in heard.report.ranks} | {
        rank.job
        for rank in heard.unknown
        if rank.job in placed and rank.submitted_ms in (0, state.jobs[rank.job].submitted_ms)
    }
    if placed and placed <= running:
        return []
    reason = f"it runs job {unknown[0]!r}, which the cluster does not know to be there"
    return [NodeFailed(source=SOURCE, node=name, fault=fault, reason=reason)]


def word_for(rank: RankReport, timeline: Timeline) -> str:
    """What `abandoned_journal` must be to end an unknown rank. It does not carry over to the next restore."""
    return rank.epoch if rank.epoch != timeline.epoch else f"{rank.epoch}-{timeline.restored_ms}"


def alarms(heard: Mapping[str, Heard], timeline: Timeline, abandoned: str) -> dict[str, str]:
    """For each word that an operator could give, the alarm that lists the work which it would end."""
    work: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, each in heard.items():
        for rank in each.unknown:
            if is_at_work(rank) and (word := word_for(rank, timeline)) != abandoned:
                work[word][rank.job].append(node)
    return {word: _alarm(word, jobs, restored=word.startswith(timeline.epoch)) for word, jobs in work.items()}


def _alarm(word: str, jobs: Mapping[str, list[str]], *, restored: bool) -> str:
    listed = [f"{job!r} on {listing(sorted(jobs[job]))}" for job in sorted(jobs)[:_MOST_LISTED]]
    listed += [f"and {len(jobs) - _MOST_LISTED:,} more jobs"] * (len(jobs) > _MOST_LISTED)
    whose = "that began or moved after the backup" if restored else f"of another journal, {word}"
    remedy = "Let it finish" if restored else "Restore that journal"
    return (
        f"unknown work: nodes run ranks {whose}: {'; '.join(listed)}. None is ended, and those nodes take no "
        f"new job. {remedy}, or end the work with: keelrack policy abandoned_journal={word}"
    )
