"""Keeps `wait_history`: what held each waiting job back, as the core would have explained it then.

Asking about every waiting job at every record would cost more than all the rest of the projection. So a
job is asked about whenever a record concerns it. Otherwise one job is asked for all that are like it, at
intervals that grow with the wait of the newest of them. Those times follow from the jobs and the clock
alone, so a projector that starts again looks at the same ones.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from keelrack.core import State
from keelrack.core.books.jobs import Job
from keelrack.core.queries import views
from keelrack.core.queries.reasons import why_waiting
from keelrack.events.codec import encode
from keelrack.workers.history.rows import OpenRows, PendingRows

_SHORTEST_STEP_MS = 4 * 60_000
_MOST_SHORTEST_STEPS = 16


@dataclass(slots=True)
class _Alike:
    """Waiting jobs that differ in nothing that the cause depends on, unless maintenance is planned."""

    key: Hashable
    queued_ms: dict[tuple[int, str], int] = field(default_factory=dict)  # by id and name
    cause: str | None = None  # if all of them are known to have it


class WaitRows:
    def __init__(self, pending: PendingRows) -> None:
        self._pending = pending
        self._causes = OpenRows(pending, "wait_history")
        self._sets: dict[Hashable, _Alike] = {}
        self._set_of: dict[tuple[int, str], _Alike] = {}

    def follow(self, state: State, job_id: int, name: str) -> None:
        if alike := self._set_of.pop((job_id, name), None):
            del alike.queued_ms[job_id, name]
            if not alike.queued_ms:
                del self._sets[alike.key]
        if (job := state.jobs.get(name)) is None or views.job_state(job) != "waiting":
            self._causes.end(job_id)
        else:
            self._set(job_id, name, cause := why_waiting(state, job).cause)
            self._file(job_id, job, cause)

    def survey(self, state: State, job_id: int, job: Job) -> None:
        """A cause that is stored already stands until its next look."""
        if job_id in self._causes.open:
            self._file(job_id, job, None)
        else:
            self.follow(state, job_id, job.name)

    def pass_time(self, state: State, until_ms: int) -> None:
        """Call it before the next record is entered. What is found has held since the last one."""
        since_ms = self._pending.now_ms
        if until_ms // _SHORTEST_STEP_MS <= since_ms // _SHORTEST_STEP_MS:
            return
        for alike in self._sets.values():
            quarter = max(1, (since_ms - max(alike.queued_ms.values())) // 4 // _SHORTEST_STEP_MS)
            step_ms = _SHORTEST_STEP_MS * min(_MOST_SHORTEST_STEPS, 1 << quarter.bit_length() - 1)
            if until_ms // step_ms > since_ms // step_ms:
                self._look(state, alike)

    def _look(self, state: State, alike: _Alike) -> None:
        if state.windows:  # then each job's time limit counts
            alike.cause, causes = None, dict[int | None, str]()
            for job_id, name in sorted(alike.queued_ms):
                job = state.jobs[name]
                if (limit_s := job.spec.time_limit_s) not in causes:
                    causes[limit_s] = why_waiting(state, job).cause
                self._set(job_id, name, causes[limit_s])
        elif (cause := why_waiting(state, state.jobs[min(alike.queued_ms)[1]]).cause) != alike.cause:
            alike.cause = cause
            for job_id, name in alike.queued_ms:
                self._set(job_id, name, cause)

    def _set(self, job_id: int, name: str, cause: str) -> None:
        self._causes.set({"job_id": job_id, "job": name, "cause": cause})

    def _file(self, job_id: int, job: Job, cause: str | None) -> None:
        if job.spec.held or job.wait.awaits or job.retry_ms is not None:
            return  # only a record that concerns it can change that
        key: Hashable = job_id
        if job.hold is None:
            request = replace(
                job.spec, job="", run=None, metadata=None, time_limit_s=None, after=(), after_any=()
            )
            key = encode(request), job.wait.avoids
        alike = self._set_of[job_id, job.name] = self._sets.setdefault(key, _Alike(key, cause=cause))
        alike.queued_ms[job_id, job.name] = job.wait.queued_ms
        if alike.cause != cause:
            alike.cause = None
