"""What the nodes know and the cluster does not, after its store was lost.

A cluster that comes back empty has another journal, and knows none of the ranks that still run. One that is
restored knows only what its backup held. Either way the cluster is wrong and the nodes are right, so:

    A rank that it does not know is never ended, unless an operator abandons it. Its node takes no new work.
    A job of the backup that runs somewhere unknown is not started again. Its commands wait.
    A rank of the backup that has been replaced since is ended, or it would pass for its job's survivor.
    A job of the backup that has ended since is reported as ended, from the notes that its nodes keep.

All but the first need word from every node. Until that is in, or the silence grace is over, no command starts
a job of the backup, and no rank is abandoned.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TypeVar

import anyio
from prometheus_client import Gauge

from keelrack.core.books.jobs import Job
from keelrack.events.schema import JobCompleted, Outcome
from keelrack.events.words import listing
from keelrack.workers.agent.admission import SILENT, UNKNOWN_WORK, set_fault
from keelrack.workers.agent.corrections import stop_in_its_own_timeline
from keelrack.workers.agent.findings import Finding, StandingAlarm
from keelrack.workers.agent.protocol import EndingNote, JournalTimeline, LastReport, RankReport
from keelrack.workers.agent.supervision import may_end
from keelrack.workers.agent.view import ClusterView

T = TypeVar("T")

_MOST_LISTED = 20
_HOW = {"failed": "failed", "cancelled": "was cancelled", "time_limit": "reached its time limit"}

_UNKNOWN = Gauge("keelrack_agents_unknown_ranks", "Ranks at work that the cluster's journal does not know")


class LostHistory:
    """It belongs to one timeline. A job is known here by its name and the time of its submission."""

    def __init__(self, view: ClusterView, grace_s: float) -> None:
        self._view, self._timeline, self._grace_s = view, view.agents.timeline, grace_s
        self._give_up_at = time.monotonic() + grace_s
        self._complete = not self._timeline.restored_ms
        self._recalled: set[str] = set()
        self._outcomes: dict[tuple[str, int], Outcome] = {}

    async def check(self) -> list[Finding]:
        """Keep new work off the nodes that have unknown work, and end that only on an operator's word."""
        answering = self._view.heard_within(self._grace_s / 2)
        unknown = [(node, rank) for node, heard in answering.items() for rank in heard.unknown]
        _UNKNOWN.set(sum(rank.is_at_work for _, rank in unknown))
        findings = [each for heard in answering.values() for each in self._fence(heard)]
        # Only the unknown ranks show that others were replaced, so those others go first.
        replaced = replaced_ranks(self._timeline, self._view.heard)
        if reachable := [(node, rank) for node, rank in replaced if node in answering]:
            for node, rank in reachable:
                await self._view.agents.tell(node, stop_in_its_own_timeline(rank, no_grace=True))
        elif self._complete:
            for node, rank in unknown:
                if self._is_abandoned(rank) and rank.phase != "stopping":
                    await self._view.agents.tell(node, stop_in_its_own_timeline(rank))
        if self._timeline.restored_ms:
            await self._gather_endings(answering)
        return findings

    def must_wait(self, job: Job) -> bool:
        """Whether the job may be running, or have ended, where the cluster cannot tell."""
        if job.submitted_ms > self._timeline.restored_ms or self.has_ended(job):
            return False
        if not self._complete:
            return job.orders.confirmed <= self._timeline.restored_generation
        if (ranks := self._look_up(self._unknown_jobs(), job)) is None:
            return False
        at_work = {node: rank for node, rank in ranks.items() if rank.is_at_work}
        if not all(map(self._is_abandoned, at_work.values())) or _have_succeeded(ranks.values()):
            return True  # a success is noted by the next `check`
        replaced = replaced_ranks(self._timeline, self._view.heard)
        ending = [*at_work, *(node for node, rank in replaced if rank.job == job.name)]
        return not all(map(self._is_dead, ending))

    def has_ended(self, job: Job) -> bool:
        return self._look_up(self._outcomes, job) is not None

    def ending_of(self, job: Job) -> JobCompleted | None:
        """The report that the restore has lost. A failure that uses up a retry is reported again."""
        if (outcome := self._look_up(self._outcomes, job)) is None or not may_end(job):
            return None
        return JobCompleted(
            id=f"{job.generation}-recalled",
            job=job.name,
            generation=job.generation,
            outcome="succeeded" if outcome == "succeeded" else "failed",
            exit_code=0 if outcome == "succeeded" else None,
            reason="" if outcome == "succeeded" else f"it {_HOW[outcome]} between the backup and the restore",
        )

    def alarms(self) -> list[StandingAlarm]:
        """For each word that an operator could give, the alarm that lists the work which it would end."""
        work: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for node, heard in self._view.heard.items():
            for rank in heard.unknown:
                if rank.is_at_work and not self._is_abandoned(rank):
                    work[self._word_for(rank)][rank.job].append(node)
        return [StandingAlarm(word, self._alarm(word, jobs)) for word, jobs in work.items()]

    def _alarm(self, word: str, jobs: Mapping[str, list[str]]) -> str:
        listed = [f"{job!r} on {listing(sorted(jobs[job]))}" for job in sorted(jobs)[:_MOST_LISTED]]
        listed += [f"and {len(jobs) - _MOST_LISTED:,} more jobs"] * (len(jobs) > _MOST_LISTED)
        restored = word.startswith(self._timeline.epoch)
        whose = "that began or moved after the backup" if restored else f"of another journal, {word}"
        remedy = "Let it finish" if restored else "Restore that journal"
        return (
            f"unknown work: nodes run ranks {whose}: {'; '.join(listed)}. None is ended, and those nodes "
            f"take no new job. {remedy}, or end the work with: keelrack policy abandoned_journal={word}"
        )

    def _word_for(self, rank: RankReport) -> str:
        """What `abandoned_journal` must be to end an unknown rank. Each restore has its own."""
        ours = rank.epoch == self._timeline.epoch
        return f"{rank.epoch}-{self._timeline.restored_ms}" if ours else rank.epoch

    def _is_abandoned(self, rank: RankReport) -> bool:
        return self._word_for(rank) == self._view.state.settings.abandoned_journal

    def _is_dead(self, node: str) -> bool:
        """Its last report would stand for ever."""
        if (known := self._view.state.nodes.get(node)) is not None:
            return SILENT in known.faults
        return time.monotonic() - self._view.heard[node].at > self._grace_s

    def _fence(self, heard: LastReport) -> Collection[Finding]:
        """Open or close the fault that keeps new work off a node. Jobs that run there are left alone."""
        state, name = self._view.state, heard.report.node
        if (node := state.nodes.get(name)) is None:
            return []
        if not (unknown := [rank.job for rank in heard.unknown if rank.is_at_work]):
            return set_fault(name, node.faults, UNKNOWN_WORK, None)
        rack = state.racks[node.rack]
        placed = {stay.job for stay in rack.stays if stay.nodes & rack.bits[name]}
        running = {rank.job for rank in heard.report.ranks} | {
            rank.job
            for rank in heard.unknown
            if rank.job in placed and rank.submitted_ms in (0, state.jobs[rank.job].submitted_ms)
        }
        reason = f"it runs job {unknown[0]!r}, which the cluster does not know to be there"
        return [] if placed and placed <= running else set_fault(name, node.faults, UNKNOWN_WORK, reason)

    async def _gather_endings(self, answering: Collection[str]) -> None:
        """Each node is asked once."""

        async def recall(node: str) -> None:
            if (endings := await self._view.agents.recall(node, self._timeline)) is not None:
                self._recalled.add(node)
                self._outcomes |= {(each.job, each.submitted_ms): each.outcome for each in endings}

        async with anyio.create_task_group() as tasks:
            for node in set(answering) - self._recalled:
                tasks.start_soon(recall, node)
        awaited = (name for name, node in self._view.state.nodes.items() if not node.faults)
        self._complete |= time.monotonic() > self._give_up_at or self._recalled.issuperset(awaited)
        for job, ranks in self._unknown_jobs().items() if self._complete else ():
            if job not in self._outcomes and _have_succeeded(ranks.values()):
                self._outcomes[job], rank = "succeeded", next(iter(ranks.values()))
                if rank.submitted_ms:  # the ranks themselves go when their nodes get other work
                    note = EndingNote(*job, "succeeded", rank.epoch, rank.restored_ms, rank.generation)
                    await self._view.agents.leave_note(list(ranks), note)

    def _look_up(self, found: Mapping[tuple[str, int], T], job: Job) -> T | None:
        """A rank that the last release started has only its job's name."""
        if job.submitted_ms > self._timeline.restored_ms:
            return None
        return found.get((job.name, job.submitted_ms), found.get((job.name, 0)))

    def _unknown_jobs(self) -> dict[tuple[str, int], dict[str, RankReport]]:
        """Their ranks, by node. They may be another journal's, since an old backup gets a new identity."""
        jobs: dict[tuple[str, int], dict[str, RankReport]] = defaultdict(dict)
        for node, heard in self._view.heard.items():
            for rank in heard.unknown:
                jobs[rank.job, rank.submitted_ms][node] = rank
        return jobs


def replaced_ranks(
    timeline: JournalTimeline, heard: Mapping[str, LastReport]
) -> list[tuple[str, RankReport]]:
    """The backup's ranks of jobs that have started a process since, each with its node.

    No process starts before each of its job's nodes has taken the command, or has failed. So a rank that
    knows only the backup's commands was given up, while its node was cut off.

    Two things prove nothing. A warm spare waits with a process that was there before the command. And what
    is left of a timeline before the rank's own is older than the rank, however high its generation.
    """
    moved: dict[tuple[str, int], int] = {}  # for each job, the latest timeline in which it did
    for rank in (rank for each in heard.values() for rank in each.unknown):
        if (
            rank.epoch == timeline.epoch
            and rank.born > timeline.restored_generation
            and rank.phase != "waiting"
        ):
            for job in (rank.job, rank.submitted_ms), (rank.job, 0):
                moved[job] = max(moved.get(job, 0), rank.restored_ms)
    return [
        (node, rank)
        for node, each in (heard.items() if moved else ())
        for rank in each.report.ranks
        if moved.get((rank.job, rank.submitted_ms), -1) >= rank.restored_ms
        and rank.restored_ms != timeline.restored_ms
        and rank.phase != "stopping"
    ]


def _have_succeeded(ranks: Collection[RankReport]) -> bool:
    return {rank.exit_code for rank in ranks} == {0}
