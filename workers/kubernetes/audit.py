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
from contextlib import suppress

from msgspec.structs import replace
from prometheus_client import Gauge

from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import JobCompleted, NodeFailed
from keelrack.events.schema.reports import JobStatus, Status
from keelrack.events.words import listing
from keelrack.workers.executor.reports import raise_alarm
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import ApiRefused
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.nodes import RANK_BLOCKED
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.kubernetes.scheduler_link import SOURCE
from keelrack.workers.kubernetes.store import StoredRecord
from keelrack.workers.runtime.launch import nodes_of

UNKNOWN = Gauge(
    "keelrack_kubernetes_unknown_jobs", "Jobs that have pods, and that the scheduler does not know."
)


class Audit:
    def __init__(self, kube: Context) -> None:
        self._kube = kube
        self._ended: set[tuple[Description, int]] = set()
        self._listed: dict[str, set[str]] = {}

    def forget(self) -> None:
        """For when another executor may take over."""
        self._ended.clear()
        UNKNOWN.set(0)

    async def unknown_pods(self, status: Status) -> dict[str, str]:
        """By node, a pod of work that the scheduler does not know."""
        kube, placed = self._kube, {job.job: job for job in status.jobs}
        journal = await kube.scheduler.journal()
        found: dict[str, str] = {}
        work: dict[str, set[str]] = defaultdict(set)  # jobs, by the word that ends them
        for stored in list(kube.view.records.values()):
            record = stored.record
            if record.ended_s is None:
                record = await self._check(stored, journal, placed.get(record.command.job))
            pods = kube.view.pods(stored.key) if record.unknown else []
            if held := {pod.node: pod.name for pod in pods if not pod.released}:
                found |= held
                if record.ended_s is None:
                    work[record.word_in(journal)].add(record.command.job)
        UNKNOWN.set(sum(map(len, work.values())))
        for word, jobs in work.items():
            if jobs.difference(self._listed.get(word, ())):
                await raise_alarm(kube.cluster, _alarm(word, journal, jobs), SOURCE)
        self._listed = work
        return found

    async def _check(self, stored: StoredRecord, journal: Description, job: JobStatus | None) -> JobRecord:
        kube, record = self._kube, stored.record
        known = record.is_in(journal)
        if known and (job is None or job.generation < record.generation):
            job = await ask_job(kube.cluster, record.command.job)  # the record may be newer than `job`
            known = job is not None and job.generation >= record.generation
        abandoned = kube.scheduler.settings.abandoned_journal == record.word_in(journal)
        if job and job.state == "ended" if known else abandoned:
            return (await kube.store.give_up(stored) or stored).record
        await kube.store.write(revised := replace(record, unknown=not known), stored)
        return revised

    async def missed_ends(self, status: Status) -> list[JobCompleted | NodeFailed]:
        """The ends of jobs that run for the scheduler and no longer do in Kubernetes."""
        kube, events = self._kube, []
        journal = await kube.scheduler.journal()
        for job in status.jobs:
            seen = kube.view.records.get(key := names.key_of(kube.cluster.name, job.job))
            is_followed = seen is not None and not seen.record.reported
            if job.state != "running" or is_followed or (journal, job.generation) in self._ended:
                continue
            with suppress(ApiRefused):
                stored = await kube.store.read(key)  # the watch may be behind
                end = self._end_of(job, stored.record if stored and stored.record.is_of(journal) else None)
                if end and await ask_job(kube.cluster, job.job) == job:  # or else `status` is out of date
                    self._ended.add((journal, job.generation))
                    events.append(end)
        return events

    def _end_of(self, job: JobStatus, record: JobRecord | None) -> JobCompleted | NodeFailed | None:
        reason = "nothing is left of it in Kubernetes"
        gone = JobCompleted(job=job.job, outcome="failed", generation=job.generation, reason=reason)
        if record and not (record.reported or record.cleared):
            return None
        if record is None or record.command.job_id != job.job_id:
            # Somebody deleted the ConfigMap, and with it the pods. But where the job's nodes are missing or
            # hold others' pods, this executor may rather be looking in the wrong place.
            nodes = map(self._kube.view.node, nodes_of(job.slices))
            return None if any(each.lost or each.foreign_pod for each in nodes) else gone
        if record.generation < job.generation:
            return None  # a command is on its way
        if record.outcome:
            return replace(record.ending, generation=job.generation, id=None)
        if record.finished:
            return replace(gone, outcome=record.finished)
        # It was stopped only to run again later. A fault brings the command for that, and is closed at once.
        reason = f"the pods of {job.job} were stopped after the backup was made"
        return NodeFailed(node=job.slices[0].nodes[0], fault=RANK_BLOCKED, reason=reason)


def _alarm(word: str, journal: Description, jobs: set[str]) -> str:
    restored = word.startswith(journal.id)
    whose = "that this journal does not know, as after a restore" if restored else "of another journal"
    remedy = "Let them finish" if restored else "Restore that journal"
    return (
        f"Kubernetes runs jobs {whose}: {listing(sorted(jobs))}. They run on, and their nodes get no new "
        f"work. {remedy}, or end them with `keelrack policy abandoned_journal={word}`."
    )
