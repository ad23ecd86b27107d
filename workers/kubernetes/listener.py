"""Reads running ranks' output for checkpoints, progress and hangs, and keeps the time of their warning.

One executor does this at a time.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio
import structlog
from lightkube.resources.core_v1 import Pod
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import JobCheckpointed, JobCompleted, Run, Stop
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import Api, for_each
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.output import read_output
from keelrack.workers.kubernetes.plan import Survey
from keelrack.workers.kubernetes.pods import RankPod
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.store import Store, Stored
from keelrack.workers.kubernetes.view import View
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


@dataclass
class _Heard:
    """What has been read of one job. `readiness` has, by pod, the last change that was looked into."""

    readiness: dict[str, float] = field(default_factory=dict)
    signs: dict[int, _Sign] = field(default_factory=dict)  # by rank
    checkpoint_s: int = 0
    told: supervisor.Told = field(default_factory=supervisor.Told)
    next_look_s: float = 0
    next_limit_s: float = 0
    retry_s: float = 0
    busy: bool = False

    @property
    def progress_s(self) -> float:
        return max((sign.at_s for sign in self.signs.values()), default=0)


class Listener:
    def __init__(
        self, api: Api, options: KubernetesOptions, view: View, store: Store, scheduler: SchedulerLink
    ) -> None:
        self._api, self._options, self._view = api, options, view
        self._store, self._scheduler = store, scheduler

    async def run(self) -> None:
        heard: dict[str, _Heard] = {}
        async with anyio.create_task_group() as tasks:
            while True:
                jobs = self._view.jobs() if self._view.current else []
                for stored, pods in jobs:
                    job = heard.setdefault(stored.key, _Heard())
                    if not job.busy and not stored.record.unknown and clock.wall.unstepped_s() >= job.retry_s:
                        job.busy = True
                        tasks.start_soon(self._attend, stored, pods, job)
                if self._view.current:
                    heard = {stored.key: heard[stored.key] for stored, _ in jobs}
                await anyio.sleep(_TICK_S)

    async def _attend(self, stored: Stored, pods: list[RankPod], heard: _Heard) -> None:
        try:
            await self._set_warnings(stored, pods, heard)
            await self._read_checkpoints(pods, heard)
            await self._pass_on_news(stored, heard)
            await self._watch_progress(stored, pods, heard)
        except KeelrackError as error:
            # Output that cannot be read is no sign of a hang.
            log.warning("job not followed", job=stored.record.command.job, cause=str(error))
            heard.retry_s = clock.wall.unstepped_s() + _RETRY_S
        finally:
            heard.busy = False

    async def _set_warnings(self, stored: Stored, pods: list[RankPod], heard: _Heard) -> None:
        """Each pod learns the time well ahead, and then needs no executor to be warned."""
        command, now_s = stored.record.command, clock.wall.unstepped_s()
        if isinstance(command, Stop) or not (run := command.run) or not run.warn_before_s:
            return
        running = [pod for pod in pods if pod.started_s and pod.deadline_s is None]
        if not running or now_s < heard.next_limit_s:
            return
        limit_s = await self._scheduler.time_limit_at_s(command)

        async def tell(pod: RankPod) -> None:
            after_s = supervisor.warning_after_s(run, limit_s and limit_s - pod.started_s)
            if after_s is not None and (due := hooks.warning_time(pod.started_s, after_s)) != pod.warn_at:
                await self._api.patch_metadata(Pod, pod.name, pod.uid, annotations={names.WARN_AT: due})

        await for_each(running, tell)
        heard.next_limit_s = now_s + (_LIMIT_EVERY_S if stored.record.confirmed else 0)

    async def _read_checkpoints(self, pods: list[RankPod], heard: _Heard) -> None:
        async def read(pod: RankPod) -> None:
            lines = await read_output(self._api, pod.name, since_s=pod.readiness_s - _SIGNS_WITHIN_S)
            if signs := hooks.read_signs("\n".join(line.text for line in lines)):
                heard.checkpoint_s = max(heard.checkpoint_s, signs.checkpoint_s)
            heard.readiness[pod.uid] = pod.readiness_s

        heard.readiness = {pod.uid: heard.readiness.get(pod.uid, 0) for pod in pods}
        changed = [pod for pod in pods if pod.readiness_s > heard.readiness[pod.uid]]
        await for_each([pod for pod in changed if not self._view.site(pod.node).lost], read)

    async def _pass_on_news(self, stored: Stored, heard: _Heard) -> None:
        record, now_s = stored.record, clock.wall.unstepped_s()
        # The scheduler hears of a confirmation a moment after the record has it.
        confirmed = record.generation if record.confirmed and now_s > record.confirmed_s + _TICK_S else 0
        if confirmed != heard.told.confirmed:
            heard.next_look_s = 0
        latest = supervisor.Observation(
            node="",
            phase="running",
            started_ago_s=now_s - record.accepted_s if confirmed else 0,
            progress_ago_s=now_s - heard.progress_s if heard.progress_s else None,
            checkpoint_ago_s=now_s - heard.checkpoint_s,
        )
        news, told = supervisor.news(record.command.job, [latest], heard.told, now_s, confirmed)
        saved = str(heard.checkpoint_s)  # a pod that is being stopped tells of it a second time
        await self._scheduler.report(
            stored, *(replace(each, id=saved) if isinstance(each, JobCheckpointed) else each for each in news)
        )
        heard.told = told

    async def _watch_progress(self, stored: Stored, pods: list[RankPod], heard: _Heard) -> None:
        record, now_s = stored.record, clock.wall.unstepped_s()
        command = record.command
        if isinstance(command, Stop) or not record.confirmed or record.outcome or now_s < heard.next_look_s:
            return
        survey = Survey(stored.key, pods, self._view.site, self._options, now_s)
        ranks, running, run = survey.observe(record), survey.running(record), command.run or Run()
        # A job that lacks a rank is about to be repaired, and its start-up allowance will begin anew.
        if any(
            each.phase not in ("running", "succeeded") or self._view.site(each.node).lost for each in ranks
        ):
            return
        started_s = max([record.confirmed_s, *(pod.created_s for pod in running)])
        heard.signs = {rank: sign for rank, sign in heard.signs.items() if sign.at_s >= record.accepted_s}

        def hang() -> JobCompleted | None:
            signs = (heard.signs.get(rank, _Sign()) for rank in range(len(ranks)))
            seen = [
                replace(
                    each,
                    started_ago_s=now_s - started_s,
                    progress_ago_s=now_s - sign.at_s - sign.lag_s if sign.at_s >= started_s else None,
                    stalled=sign.stalled,
                )
                for each, sign in zip(ranks, signs, strict=True)
            ]
            report = supervisor.ending(command, seen)
            return report if report and report.cause == "hang" else None

        async def read(pod: RankPod, since_s: float) -> None:
            known = heard.signs.get(pod.rank, _Sign())
            heard.signs[pod.rank] = await self._last_sign(pod, run, max(since_s, known.at_s), known)

        # In most jobs one rank prints, so the rest are read only before the job is called hung.
        before_s = heard.progress_s
        running.sort(
            key=lambda pod: (-heard.signs.get(pod.rank, _Sign()).at_s, 0 < pod.rank < len(ranks) - 1)
        )
        for pod in running[:_PODS_ASKED]:
            if heard.progress_s == before_s:
                await read(pod, before_s)
        if hang():
            # Far enough back to see which rank fell silent first.
            await for_each(running, lambda pod: read(pod, max(before_s - (run.hang_after_s or 0), 0)))
        every_s = min((run.hang_after_s or math.inf) / 4, supervisor.PROGRESS_EVERY_S)
        heard.next_look_s = now_s + (every_s if heard.progress_s else min(every_s, now_s - started_s))
        if report := hang():
            await self._store.write(record.ended_by(report, now_s), stored)

    async def _last_sign(self, pod: RankPod, run: Run, since_s: float, known: _Sign) -> _Sign:
        any_output = run.progress == "output" and run.progress_pattern is None
        tail = _LAST_LINES if any_output else None
        lines = await read_output(self._api, pod.name, since_s=since_s or None, tail=tail)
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
        return max(found)._replace(stalled=stalled)
