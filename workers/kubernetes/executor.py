"""Carries out commands: stores each as its job's record, and waits for the pods to match.

A command takes effect only by a compare-and-swap of the record, and only over a lower generation. So
commands may come twice, late or to several executors at once. Generations of two histories cannot be
compared, so work that the scheduler does not know (see `audit`) keeps its name until it ends or is given up.
"""

import math
from functools import partial
from typing import NoReturn

import anyio
import structlog
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.schema import Command, Place, Stop
from keelrack.events.tasks import beside, keep_trying
from keelrack.workers.executor.protocol import CommandError, Progress, Superseded
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.agenda import Wakeup
from keelrack.workers.kubernetes.api import ApiRefused, ApiUnavailable, Impossible
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.reconcile import list_pods, reconcile
from keelrack.workers.kubernetes.record import accept
from keelrack.workers.kubernetes.store import StoredRecord

_RETRY_S = 1
_RETRY_REFUSED_S = 30
_LONGEST_WAIT_S = 10
_LONGEST_SILENCE_S = 60

log = structlog.get_logger()


class KubernetesExecutor:
    def __init__(self, kube: Context) -> None:
        self._kube, self._store = kube, kube.store

    async def execute(self, command: Command, progress: Progress) -> bool | None:
        if isinstance(command, Place) and command.warm_spares:
            raise CommandError("pods have no warm spares; submit the job without --warm-spares", final=True)
        key = names.key_of(self._kube.cluster.name, command.job)

        def delayed(error: KeelrackError) -> None:
            log.warning("command delayed", job=command.job, cause=str(error))

        with self._kube.agenda.attending(key) as news:
            async with beside(partial(self._keep_from_timing_out, progress)):
                attempt = partial(self._carry_out, key, command, news)
                return await keep_trying(attempt, KeelrackError, every_s=_RETRY_S, tell=delayed)

    async def attend(self, key: str) -> float | None:
        """Looks after a job between its commands. Returns the time until it wants another look."""
        try:
            job = await reconcile(self._kube, key)
        except KeelrackError as error:
            if not isinstance(error, ApiUnavailable):  # the watches report an outage, once for all jobs
                log.error("job not reconciled", key=key, cause=str(error))
            return _RETRY_REFUSED_S if isinstance(error, ApiRefused) else _RETRY_S
        return job.again_s if job else None

    async def _keep_from_timing_out(self, progress: Progress) -> NoReturn:
        """Pods have time limits of their own, and an outage is no fault of the job's.

        Each report is a journal record, so there are only just enough.
        """
        last_s = -math.inf
        while True:
            await anyio.sleep(_RETRY_S / 2)
            every_s = min(self._kube.scheduler.settings.command_timeout_s / 4, _LONGEST_SILENCE_S)
            if anyio.current_time() - last_s >= every_s:
                last_s = anyio.current_time()
                await progress()

    async def _carry_out(self, key: str, command: Command, news: Wakeup) -> bool | None:
        try:
            if not await self._accept(key, command, news):
                return None
            record = (await self._wait(key, command.generation, news)).record
        except ApiRefused as refusal:
            raise CommandError(str(refusal), final=isinstance(refusal, Impossible)) from None
        if isinstance(command, Place | Stop) or record.finished:
            return None
        return all(start == command.generation for start in record.starts)

    async def _accept(self, key: str, command: Command, news: Wakeup) -> bool:
        """Makes the command the job's record. False is for a stop that has nothing to end."""
        while True:
            old, journal = await self._store.read(key), await self._kube.scheduler.journal()
            if old and (other := old.record.command.job) != command.job:
                raise ApiRefused(f"job {other!r} has the same hash; submit this one by another name")
            ours = old.record if old and old.record.is_of(journal) else None
            known = ours if ours and ours.is_in(journal) and not ours.unknown else None
            if known and known.command == command and not (known.finished and known.reported):
                return True
            may_replace = ours if ours and ours.ended_s is not None else known
            follows = old is None or (may_replace is not None and may_replace.generation < command.generation)
            # The command that overtook this one may have been forgotten by now.
            forgotten = old is None or old.record.ended_s is not None
            if not follows or (forgotten and command.generation <= await self._store.forgotten_generation()):
                job = await ask_job(self._kube.cluster, command.job)
                if job is None or job.outcome is not None or job.generation != command.generation:
                    raise Superseded
            if old is None or follows or (ours and ours.has_finished(command)):
                pods = await list_pods(self._kube, old) if old else []
                record = accept(ours, command, pods, clock.wall.unstepped_s(), journal)
                if await self._store.write(record, old):
                    return True
            elif not isinstance(command, Stop):
                await self._make_way(old, news)
            elif ours and ours.ended_s is None and ours.command.job_id == command.job_id:
                await self._store.give_up(old)
            else:
                return False

    async def _make_way(self, old: StoredRecord, news: Wakeup) -> None:
        """One step towards the end of unknown work that has the job's name."""
        kube, record = self._kube, old.record
        if record.ended_s is not None:  # the record must go, since its generation may be ahead
            if stopping := await self._store.give_up(old):
                await self._store.delete(await self._wait(old.key, stopping.record.generation, news))
            return
        job = await reconcile(kube, old.key)  # the pods may have just succeeded
        if job is None or job.stored != old:
            return
        abandoned = kube.scheduler.settings.abandoned_journal == record.word_in(
            await kube.scheduler.journal()
        )
        if abandoned or all(pod.released for pod in job.pods):
            await self._store.give_up(old)
        elif await job.save(replace(record, unknown=True)):
            await news.wait_and_clear(_RETRY_S)

    async def _wait(self, key: str, generation: int, news: Wakeup) -> StoredRecord:
        while True:
            began_s = anyio.current_time()
            if (job := await reconcile(self._kube, key)) is None:
                raise ApiUnavailable(f"ConfigMap {key} was deleted while its command was being carried out")
            record = job.stored.record
            if record.generation != generation:
                raise Superseded
            if record.confirmed:
                return job.stored
            if job.plan.failure:
                raise job.plan.failure
            if not job.plan.in_force:
                wait_s = min(job.again_s or _LONGEST_WAIT_S, _LONGEST_WAIT_S)
                await news.wait_and_clear(wait_s, busy_s=anyio.current_time() - began_s)
            elif await job.save(replace(record, confirmed=True, confirmed_s=clock.wall.unstepped_s())):
                return job.stored
