"""Sets the records in Kubernetes against the scheduler's jobs. They differ after NATS has lost its store.

The scheduler then has a new, empty journal, or an old state of its own journal, from a backup. Either way
the pods are the better witness of what has happened, so:

- Work that the scheduler does not know is marked `unknown` in its record and left to run. Its nodes are
  cordoned, an alarm lists it, and nothing is reported of it. A command for its name waits (see `executor`).
  It is ended only when an operator sets `abandoned_journal` to the word that the alarm gives.
- A job that has ended since the backup is reported as its record says. If the scheduler starts it again
  first, `record.accept` sees that it has `finished`, and makes no pod.
"""

from collections import defaultdict

import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from keelrack.events import clock
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import JobCompleted, NodeFailed, Stop
from keelrack.events.schema.reports import JobStatus, Status
from keelrack.events.words import listing
from keelrack.workers.executor.reports import raise_alarm
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Refused
from keelrack.workers.kubernetes.node_events import RANK_BLOCKED
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.kubernetes.scheduler_link import SOURCE, SchedulerLink
from keelrack.workers.kubernetes.store import Store, Stored
from keelrack.workers.kubernetes.view import View
from keelrack.workers.runtime.launch import nodes_of

UNKNOWN = Gauge(
    "keelrack_kubernetes_unknown_jobs", "Jobs that have pods, and that the scheduler does not know."
)

log = structlog.get_logger()


async def give_up(store: Store, old: Stored) -> Stored | None:
    """Stops a record's pods with no command from the scheduler. None if the record has changed."""
    record = old.record
    log.warning("ending work that the scheduler does not follow", job=record.command.job)
    stop = Stop(
        job=record.command.job,
        generation=record.generation + 1,
        reason="cancelled",
        slices=(),
        job_id=record.command.job_id,
    )
    now_s = clock.wall.unstepped_s()
    stopping = JobRecord(version=record.version, command=stop, accepted_s=now_s, ended_s=now_s, unknown=True)
    return await store.write(replace(stopping, journal=record.journal), old)


class Audit:
    def __init__(self, cluster: Cluster, view: View, store: Store, scheduler: SchedulerLink) -> None:
        self._cluster, self._view, self._store, self._scheduler = cluster, view, store, scheduler
        self._ended: set[tuple[Description, int]] = set()
        self._listed: set[tuple[str, str]] = set()

    def forget(self) -> None:
        """For when another executor may take over."""
        self._ended.clear()
        UNKNOWN.set(0)

    async def unknown_pods(self, status: Status) -> dict[str, str]:
        """By node, a pod of work that the scheduler does not know."""
        journal, placed = await self._scheduler.journal(), {job.job: job for job in status.jobs}
        found: dict[str, str] = {}
        jobs: set[tuple[str, str]] = set()
        for stored, pods in self._view.jobs():
            record = stored.record
            if record.ended_s is None:
                record = await self._check(stored, journal, placed.get(record.command.job))
            if record.unknown and (held := {pod.node: pod.name for pod in pods if not pod.released}):
                found |= held
                if record.ended_s is None:
                    jobs.add((record.word_in(journal), record.command.job))
        UNKNOWN.set(len(jobs))
        if jobs - self._listed:
            await self._alarm(jobs, journal.id)
        self._listed = jobs
        return found

    async def _check(self, stored: Stored, journal: Description, job: JobStatus | None) -> JobRecord:
        record = stored.record
        known = record.is_in(journal)
        if known and (job is None or job.generation < record.generation):
            job = await ask_job(self._cluster, record.command.job)  # the record may be newer than `job`
            known = job is not None and job.generation >= record.generation
        over = job and job.state == "ended" if known else self._scheduler.has_abandoned(record, journal)
        if over:
            return (await give_up(self._store, stored) or stored).record
        revised = replace(record, unknown=not known)
        if revised != record:
            await self._store.write(revised, stored)
        return revised

    async def _alarm(self, jobs: set[tuple[str, str]], ours: str) -> None:
        by_journal: dict[str, list[str]] = defaultdict(list)
        for word, job in sorted(jobs):
            by_journal[word].append(job)
        for word, listed in by_journal.items():
            log.error("unknown work", journal=word, jobs=listed)
            whose, remedy = (
                ("that this journal does not know, as after a restore", "Let them finish")
                if word.startswith(ours)
                else ("of another journal", "Restore that journal")
            )
            reason = (
                f"Kubernetes runs jobs {whose}: {listing(listed)}. They run on, and their nodes get no new "
                f"work. {remedy}, or end them with `keelrack policy abandoned_journal={word}`."
            )
            await raise_alarm(self._cluster, reason, SOURCE)

    async def missed_ends(self, status: Status) -> list[JobCompleted | NodeFailed]:
        """The ends of jobs that run for the scheduler and no longer do in Kubernetes."""
        events = []
        journal = await self._scheduler.journal()
        for job in status.jobs:
            key = names.key_of(self._cluster.name, job.job)
            if (
                job.state != "running"
                or self._view.is_followed(key)
                or (journal, job.generation) in self._ended
            ):
                continue
            try:
                stored = await self._store.read(key)  # the watch may be behind
            except Refused:
                continue
            end = self._end_of(job, stored.record if stored and stored.record.is_of(journal) else None)
            if end and await ask_job(self._cluster, job.job) == job:  # or else `status` is out of date
                self._ended.add((journal, job.generation))
                events.append(end)
        return events

    def _end_of(self, job: JobStatus, record: JobRecord | None) -> JobCompleted | NodeFailed | None:
        gone = JobCompleted(
            job=job.job,
            outcome="failed",
            generation=job.generation,
            reason="nothing is left of it in Kubernetes",
        )
        if record and not (record.reported or record.cleared):
            return None
        if record is None or record.command.job_id != job.job_id:
            # Somebody deleted the ConfigMap, and with it the pods. But where the job's nodes are missing or
            # hold others' pods, this executor may rather be looking in the wrong place.
            sites = map(self._view.site, nodes_of(job.slices))
            return None if any(site.lost or site.occupied for site in sites) else gone
        if record.generation < job.generation:
            return None  # a command is on its way
        if record.outcome:
            return replace(record.ending, generation=job.generation, id=None)
        if record.finished:
            return replace(gone, outcome=record.finished)
        # It was stopped only to run again later. A fault brings the command for that, and is closed at once.
        reason = f"the pods of {job.job} were stopped after the backup was made"
        return NodeFailed(node=job.slices[0].nodes[0], fault=RANK_BLOCKED, reason=reason)
