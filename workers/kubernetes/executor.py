"""Carries out commands: stores each as its job's record, and waits for the pods to match."""

import anyio
import structlog
from lightkube.resources.core_v1 import ConfigMap
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Command, Place, Stop
from keelrack.workers.executor.protocol import CommandError, Progress, Superseded
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.agenda import Agenda, Wakeup
from keelrack.workers.kubernetes.api import Api, Impossible, Refused, Unavailable
from keelrack.workers.kubernetes.audit import give_up
from keelrack.workers.kubernetes.manifests import Blueprint
from keelrack.workers.kubernetes.plan import PodPlan
from keelrack.workers.kubernetes.reconcile import Reconciler
from keelrack.workers.kubernetes.record import JobRecord, accept
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.store import Stored

_RETRY_S = 1
_RETRY_REFUSED_S = 30
_LONGEST_WAIT_S = 10

log = structlog.get_logger()


class KubernetesExecutor:
    def __init__(
        self, api: Api, blueprint: Blueprint, reconciler: Reconciler, agenda: Agenda, scheduler: SchedulerLink
    ) -> None:
        self._api, self._reconciler, self._agenda, self._scheduler = api, reconciler, agenda, scheduler
        self._cluster, self._options, self._store = blueprint.cluster, blueprint.options, reconciler.store

    async def execute(self, command: Command, progress: Progress) -> bool | None:
        if isinstance(command, Place) and command.warm_spares:
            raise CommandError("pods have no warm spares; submit the job without --warm-spares", final=True)
        key, progress = names.key_of(self._cluster, command.job), self._scheduler.paced(progress)
        with self._agenda.attending(key) as news:
            while True:
                try:
                    if not await self._accept(key, command, news, progress):
                        return None
                    record = (await self._wait(key, command.generation, news, progress)).record
                    if isinstance(command, Place | Stop) or record.finished:
                        return None
                    return all(start == command.generation for start in record.starts)
                except Refused as refusal:
                    raise CommandError(str(refusal), final=isinstance(refusal, Impossible)) from None
                except KeelrackError as error:
                    # An outage is no fault of the job's, and a timeout would stop it.
                    log.warning("command delayed", job=command.job, cause=str(error))
                    await progress()
                    await anyio.sleep(_RETRY_S)

    async def attend(self, key: str) -> float | None:
        """Looks after a job between its commands. Returns the time until it wants another look."""
        try:
            result = await self._reconciler.run(key)
        except KeelrackError as error:
            if not isinstance(error, Unavailable):  # the watches report an outage, once for all jobs
                log.error("job not reconciled", key=key, cause=str(error))
            return _RETRY_REFUSED_S if isinstance(error, Refused) else _RETRY_S
        return result.again_s if result else None

    async def _accept(self, key: str, command: Command, news: Wakeup, progress: Progress) -> bool:
        """Makes the command the job's record. False is for a stop that has nothing to end."""
        while True:
            old, journal = await self._store.read(key), await self._scheduler.journal()
            if old and old.record.command.job != command.job:
                other = old.record.command.job
                raise Refused(f"job {other!r} has the same hash; submit this one by another name")
            ours = old.record if old and old.record.is_of(journal) else None
            known = ours if ours and ours.is_in(journal) and not ours.unknown else None
            if known and known.command == command and not (known.finished and known.reported):
                return True
            may_replace = ours if ours and ours.ended_s is not None else known
            follows = old is None or (may_replace is not None and may_replace.generation < command.generation)
            # The command that overtook this one may have been forgotten by now.
            forgotten = old is None or old.record.ended_s is not None
            doubtful = forgotten and command.generation <= await self._store.forgotten_generation()
            if (doubtful or not follows) and not await self._scheduler.is_current(command):
                raise Superseded
            if old is None or follows or (ours and ours.has_finished(command)):
                pods = await self._reconciler.pods(old) if old else []
                record = accept(ours, command, key, pods, clock.wall.unstepped_s(), journal)
                if await self._store.write(record, old):
                    return True
            elif not isinstance(command, Stop):
                await self._wait_for_unknown(old, news, progress)
            elif ours and ours.ended_s is None and ours.command.job_id == command.job_id:
                await give_up(self._store, old)
            else:
                return False

    async def _wait_for_unknown(self, old: Stored, news: Wakeup, progress: Progress) -> None:
        """Work that the scheduler does not know keeps the job's name until it ends or is given up."""
        record = old.record
        if record.ended_s is not None:
            await self._clear(old, news, progress)
            return
        runs = not all(pod.released for pod in await self._reconciler.pods(old))
        latest = await self._reconciler.run(old.key)  # the pods may have just succeeded
        if latest is None or latest.stored != old:
            return
        if not runs or self._scheduler.has_abandoned(record, await self._scheduler.journal()):
            await give_up(self._store, old)
        elif record.unknown or await self._store.write(replace(record, unknown=True), old):
            await progress()
            await news.wait(_RETRY_S)

    async def _clear(self, old: Stored, news: Wakeup, progress: Progress) -> None:
        """Ends the record's pods and deletes it, since its generations may be ahead of the scheduler's."""
        if stopping := await give_up(self._store, old):
            stopped = await self._wait(old.key, stopping.record.generation, news, progress)
            await self._api.delete(ConfigMap, old.key, uid=stopped.uid, resourceVersion=stopped.version)

    async def _wait(self, key: str, generation: int, news: Wakeup, progress: Progress) -> Stored:
        while True:
            began_s = anyio.current_time()
            result = await self._reconciler.run(key)
            if result is None:
                raise Unavailable(f"ConfigMap {key} was deleted while its command was being carried out")
            stored, plan = result.stored, result.plan
            if stored.record.generation != generation:
                raise Superseded
            if stored.record.confirmed:
                return stored
            if plan.failure:
                raise CommandError(plan.failure.reason, plan.failure.node)
            if plan.in_force:
                record = replace(stored.record, confirmed=True, confirmed_s=clock.wall.unstepped_s())
                if confirmed := await self._store.write(record, stored):
                    return confirmed
                continue
            self._check_start_timeout(stored.record, plan)
            await progress()
            # The larger the job, the longer a pass, and the more news the next one should gather.
            gather_s = max(0.05, anyio.current_time() - began_s)
            until_s = anyio.current_time() + min(result.again_s or _LONGEST_WAIT_S, _LONGEST_WAIT_S)
            while not await news.wait(_RETRY_S, min(gather_s, 2)) and anyio.current_time() < until_s:
                await progress()

    def _check_start_timeout(self, record: JobRecord, plan: PodPlan) -> None:
        limit_s = self._options.start_timeout_s
        if not plan.leaving and clock.wall.unstepped_s() > record.accepted_s + limit_s:
            rank = plan.starting[0]
            raise CommandError(
                f"{len(plan.starting)} of {len(record.starts)} ranks had not started after {limit_s:g} s, "
                f"among them rank {rank} on {record.nodes[rank]}"
            )
