"""Reads running ranks' output for checkpoints, progress and hangs, and keeps the time of their warning.

Reading costs a request to a kubelet, so a pod is read only when its readiness announces a checkpoint, or when
it is one of the few that are asked for progress. A job is called hung only once all its ranks have been read.
"""

import math
from typing import NamedTuple

import anyio
import structlog
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.schema import JobCheckpointed, JobCompleted, Run, Stop
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import for_each
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.output import read_output
from keelrack.workers.kubernetes.plan import PodSurvey
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.store import StoredRecord
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.progress import OutputProgress

_TICK_S = 1
_RETRY_S = 10
_LIMIT_EVERY_S = 5
_SIGNS_WITHIN_S = 30  # before the change of readiness that announces them
_LAST_LINES = 20
_PODS_ASKED = 3

log = structlog.get_logger()


class _Sign(NamedTuple):
    """A pod's last sign of progress. A later one may be `lag_s` on its way."""

    at_s: float = 0
    lag_s: float = 0
    stalled: bool = False


async def listen(kube: Context) -> None:
    jobs: dict[str, _JobListener] = {}
    async with anyio.create_task_group() as tasks:
        while True:
            if kube.view.current:
                jobs = {key: jobs.get(key) or _JobListener(kube) for key in kube.view.records}
                for key, stored in kube.view.records.items():
                    if anyio.current_time() >= jobs[key].idle_from_s and not stored.record.unknown:
                        jobs[key].idle_from_s = math.inf
                        tasks.start_soon(jobs[key].attend, stored, kube.view.pods(key))
            await anyio.sleep(_TICK_S)


class _JobListener:
    def __init__(self, kube: Context) -> None:
        self._kube, self._told = kube, supervisor.Told()
        self._readiness: dict[str, float] = {}  # by pod, the last change that was looked into
        self._signs: dict[int, _Sign] = {}  # by rank
        self._checkpoint_s = 0
        self.idle_from_s = self._next_look_s = self._next_limit_s = 0.0

    @property
    def _progress_s(self) -> float:
        return max((sign.at_s for sign in self._signs.values()), default=0)

    async def attend(self, stored: StoredRecord, pods: list[RankPod]) -> None:
        try:
            await self._set_warnings(stored, pods)
            await self._read_checkpoints(pods)
            await self._pass_on_news(stored)
            await self._watch_progress(stored, pods)
            self.idle_from_s = 0
        except KeelrackError as error:
            # Output that cannot be read is no sign of a hang.
            log.warning("job not followed", job=stored.record.command.job, cause=str(error))
            self.idle_from_s = anyio.current_time() + _RETRY_S

    async def _set_warnings(self, stored: StoredRecord, pods: list[RankPod]) -> None:
        """Each pod learns the time well ahead, and then needs no executor to be warned."""
        command, now_s = stored.record.command, clock.wall.unstepped_s()
        if isinstance(command, Stop) or not (run := command.run) or not run.warn_before_s:
            return
        running = [pod for pod in pods if pod.started_s and pod.deadline_s is None]
        if not running or now_s < self._next_limit_s:
            return
        job = await ask_job(self._kube.cluster, command.job)  # the limit may have changed since the command
        if (
            job
            and job.job_id == command.job_id
            and job.placed_ms is not None
            and job.time_limit_s is not None
        ):
            limit_s = job.placed_ms / 1000 + job.time_limit_s

            async def tell(pod: RankPod) -> None:
                after_s = supervisor.warning_after_s(run, limit_s - pod.started_s) or 0
                if (due := hooks.warning_time(pod.started_s, after_s)) != pod.warn_at:
                    await self._kube.api.patch_pod(pod, annotations={names.WARN_AT: due})

            await for_each(running, tell)
        self._next_limit_s = now_s + (_LIMIT_EVERY_S if stored.record.confirmed else 0)

    async def _read_checkpoints(self, pods: list[RankPod]) -> None:
        async def read(pod: RankPod) -> None:
            lines = await read_output(self._kube.api, pod, since_s=pod.readiness_s - _SIGNS_WITHIN_S)
            if signs := hooks.read_signs("\n".join(line.text for line in lines)):
                self._checkpoint_s = max(self._checkpoint_s, signs.checkpoint_s)
            self._readiness[pod.uid] = pod.readiness_s

        self._readiness = {pod.uid: self._readiness.get(pod.uid, 0) for pod in pods}
        changed = [pod for pod in pods if pod.readiness_s > self._readiness[pod.uid]]
        await for_each([pod for pod in changed if not self._kube.view.node(pod.node).lost], read)

    async def _pass_on_news(self, stored: StoredRecord) -> None:
        record, now_s = stored.record, clock.wall.unstepped_s()
        # The scheduler hears of a confirmation a moment after the record has it.
        confirmed = record.generation if record.confirmed and now_s > record.confirmed_s + _TICK_S else 0
        if confirmed != self._told.confirmed:
            self._next_look_s = 0
        latest = supervisor.Observation(
            node="",
            phase="running",
            started_ago_s=now_s - record.accepted_s if confirmed else 0,
            progress_ago_s=now_s - self._progress_s if self._progress_s else None,
            checkpoint_ago_s=now_s - self._checkpoint_s,
        )
        news, told = supervisor.news(record.command.job, [latest], self._told, now_s, confirmed)
        saved = str(self._checkpoint_s)  # a pod that is being stopped tells of it a second time
        news = [replace(each, id=saved) if isinstance(each, JobCheckpointed) else each for each in news]
        await self._kube.scheduler.report(stored, *news)
        self._told = told

    async def _watch_progress(self, stored: StoredRecord, pods: list[RankPod]) -> None:
        kube, record, command = self._kube, stored.record, stored.record.command
        now_s = clock.wall.unstepped_s()
        if isinstance(command, Stop) or not record.confirmed or record.outcome or now_s < self._next_look_s:
            return
        survey = PodSurvey(pods, kube.view.node, kube.options, now_s)
        ranks, running, run = survey.observe(record), survey.running(record), command.run or Run()
        # A job that lacks a rank is about to be repaired, and its start-up allowance will begin anew.
        if any(
            each.phase not in ("running", "succeeded") or kube.view.node(each.node).lost for each in ranks
        ):
            return
        started_s = max([record.confirmed_s, *(pod.created_s for pod in running)])
        signs = self._signs = {
            rank: sign for rank, sign in self._signs.items() if sign.at_s >= record.accepted_s
        }

        def hang() -> JobCompleted | None:
            for rank, seen in enumerate(ranks):
                at_s, lag_s, stalled = signs.get(rank, _Sign())
                silent_s = now_s - at_s - lag_s if at_s >= started_s else None
                ranks[rank] = replace(
                    seen, started_ago_s=now_s - started_s, progress_ago_s=silent_s, stalled=stalled
                )
            report = supervisor.ending(command, ranks)
            return report if report and report.cause == "hang" else None

        # In most jobs one rank prints: the one that printed last, or else the first or the last rank.
        before_s = self._progress_s
        running.sort(key=lambda pod: (-signs.get(pod.rank, _Sign()).at_s, 0 < pod.rank < len(ranks) - 1))
        for pod in running[:_PODS_ASKED]:
            if self._progress_s == before_s:
                await self._read_progress(pod, run, before_s)
        if hang():  # far enough back to see which rank fell silent first
            await for_each(
                running, lambda pod: self._read_progress(pod, run, before_s - (run.hang_after_s or 0))
            )
        every_s = min((run.hang_after_s or math.inf) / 4, supervisor.PROGRESS_EVERY_S)
        self._next_look_s = now_s + (every_s if self._progress_s else min(every_s, now_s - started_s))
        if report := hang():
            await kube.store.write(record.ended_by(report, now_s), stored)

    async def _read_progress(self, pod: RankPod, run: Run, since_s: float) -> None:
        known = self._signs.get(pod.rank, _Sign())
        tail = _LAST_LINES if run.progress == "output" and run.progress_pattern is None else None
        lines = await read_output(self._kube.api, pod, since_s=max(since_s, known.at_s), tail=tail)
        found, stalled = [known], known.stalled
        if signs := hooks.read_signs("\n".join(line.text for line in lines)):
            found.append(_Sign(signs.heartbeat_s, hooks.heartbeat_lag_s(run)))
            stalled = signs.stalled
        progress = OutputProgress(run)
        for line in reversed(lines):
            text = hooks.without_signs(line.text)
            if (text or not line.text) and progress.shown_by(f"{text}\n".encode()):
                found.append(_Sign(line.time_s))
                break
        self._signs[pod.rank] = max(found)._replace(stalled=stalled)
