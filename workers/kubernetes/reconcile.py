"""One pass over one job: reads its record and its pods from the API server, and acts on the difference."""

import math
from functools import partial
from typing import Any

import structlog
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod, Secret, Service
from msgspec import Struct
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.schema import JobCheckpointed, LayoutCommand, Stop
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Api, Refused, Unavailable, for_each
from keelrack.workers.kubernetes.manifests import Blueprint, JobManifests
from keelrack.workers.kubernetes.output import all_answer, with_last_words
from keelrack.workers.kubernetes.plan import PodPlan, Site, Survey
from keelrack.workers.kubernetes.pods import RankPod, read_pod
from keelrack.workers.kubernetes.record import JobRecord, with_remains
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.secrets import find_secrets
from keelrack.workers.kubernetes.store import Store, Stored
from keelrack.workers.kubernetes.view import View
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.stopping import StopRequest, stop_file

ComputeDomain = create_namespaced_resource(
    "resource.nvidia.com", "v1beta1", "ComputeDomain", "computedomains"
)

# Watches wake a job when its pods change. These are for what they miss: nodes' health, and time itself.
_WAITING_S = 1
_STARTING_S = 10

log = structlog.get_logger()


class Pass(Struct, frozen=True):
    """How the job stood. `again_s` says when to look again even if nothing is seen to change."""

    stored: Stored
    plan: PodPlan
    again_s: float | None


class Reconciler:
    """Any number of these may work on one job at once, in any number of processes."""

    def __init__(self, api: Api, blueprint: Blueprint, view: View, scheduler: SchedulerLink) -> None:
        self.store = Store(api, blueprint)
        self._api, self._blueprint, self._view, self._scheduler = api, blueprint, view, scheduler
        self._options = blueprint.options

    async def pods(self, stored: Stored) -> list[RankPod]:
        """The job's pods. The first of them to have crashed come with the end of their output."""
        cluster, namespace, record = self._blueprint.cluster, self._api.namespace, stored.record
        found, _ = await self._api.list(
            Pod, lambda pod: read_pod(pod, cluster, namespace), labels=self._of(stored.key)
        )
        pods = {pod.uid: pod for pod in found if isinstance(pod, RankPod)}
        wanted = set(record.pod_names(stored.key))
        crashed = (pod for pod in pods.values() if pod.state == "failed" and pod.name in wanted)
        for kept in with_remains(record, crashed):
            if kept not in record.remains and not self._view.site(kept.node).lost:
                pods[kept.uid] = await with_last_words(self._api, pods[kept.uid])
        return list(pods.values())

    async def run(self, key: str) -> Pass | None:
        """None if the job has no record."""
        if not self._view.current:
            raise Unavailable(f"the watches on {self._api.server} are being renewed")
        while stored := await self.store.read(key):
            # The record first: a pod that is missing from this list was made too late to get its permit.
            pods = await self.pods(stored)
            survey = Survey(key, pods, self._view.site, self._options, clock.wall.unstepped_s())
            record = await self._judge(survey.revise(stored.record), survey)
            plan = await self._plan(key, record, pods, survey)
            if revised := await self._save(
                record if plan.leaving else replace(record, introduced=True), stored
            ):
                return await self._act(revised, pods, survey, plan)
        return None

    async def _judge(self, record: JobRecord, survey: Survey) -> JobRecord:
        """The record with the job's end, if it has come to one."""
        command, now_s = record.command, clock.wall.unstepped_s()
        has_run = record.confirmed or len(record.done) == len(record.starts)
        if isinstance(command, Stop) or record.outcome or not has_run:
            return record
        ending = partial(
            supervisor.ending, command, survey.observe(record), commanded_ago_s=now_s - record.confirmed_s
        )
        if (report := ending()) is None:
            return replace(record, doubted_s=None)
        if report.outcome == "failed":
            record = replace(record, doubted_s=(doubted_s := record.doubted_s or now_s))
            in_doubt = now_s < doubted_s + self._options.dead_node_s
            if in_doubt and not await all_answer(self._api, survey.running(record)):
                return record
            if (retried := ending(retries_left=1)) and retried != report:
                report = retried if await self._scheduler.retries_left(command.job) else report
        return record.ended_by(report, now_s)

    async def _plan(self, key: str, record: JobRecord, pods: list[RankPod], survey: Survey) -> PodPlan:
        if not (plan := survey.plan(record)).leaving:
            return plan
        is_lost = await self._scheduler.lost_nodes()

        def site(node: str) -> Site:
            return Site(lost=True) if is_lost(node) else self._view.site(node)

        return Survey(key, pods, site, self._options, clock.wall.unstepped_s()).plan(record)

    async def _act(self, stored: Stored, pods: list[RankPod], survey: Survey, plan: PodPlan) -> Pass:
        record = stored.record
        # Before the command is confirmed, or the work that this checkpoint saved would count as lost.
        saved_s = self._view.last_checkpoint_s(stored.key)
        if supervisor.is_fresh(clock.wall.unstepped_s() - saved_s):
            await self._scheduler.report(stored, JobCheckpointed(job=record.command.job, id=str(saved_s)))
        await for_each(plan.warn, lambda pod: self._warn(pod, survey.stop_request(record, pod)))
        await for_each(plan.delete, lambda pod: self._delete(pod, survey.stop_request(record, pod)))
        await for_each(plan.abandon, self._abandon)
        if plan.create:
            await self._create(stored, plan.create)
        await for_each(plan.tell, lambda pod: self._tell(pod, record))
        if record.ended_s is not None:
            return await self._wind_up(stored, pods, plan, record.ended_s)
        if record.outcome:
            await self._report(stored)
        elif record.doubted_s or any(pod.ended and not pod.released for pod in pods):
            return Pass(stored, plan, _WAITING_S)
        if plan.in_force:
            return Pass(stored, plan, None)
        only_pulling = not plan.leaving and {pod.rank for pod in pods} >= set(plan.starting)
        return Pass(stored, plan, _STARTING_S if only_pulling else _WAITING_S)

    async def _create(self, stored: Stored, ranks: tuple[int, ...]) -> None:
        record, nodes = stored.record, stored.record.nodes
        assert isinstance(record.command, LayoutCommand)
        secrets = await find_secrets(self._api, self._options.secret, record.command)
        manifests = JobManifests(self._blueprint, record, stored.uid, secrets)
        await self._drop_shared(stored.key, before=record.restart)
        await self._api.create(Service, manifests.service())
        if (service := await self._api.get(Service, manifests.service_name)) is None:
            raise Unavailable(f"service {manifests.service_name} was deleted as soon as it was made")
        await self._api.create(Secret, manifests.job_key(service.metadata.uid))
        if manifests.has_compute_domain:
            await self._api.create(ComputeDomain, manifests.compute_domain())

        async def create(rank: int) -> None:
            manifest = manifests.pod(rank, self._view.gpus(nodes[rank]))
            if await self._api.create(Pod, manifest) is None:
                name = manifest["metadata"]["name"]
                other = await self._api.get(Pod, name)
                if other and not names.is_ours(self._blueprint.cluster, other.metadata.labels):
                    raise Refused(f"pod {name} is not Keelrack's, and has the name that rank {rank} needs")

        await for_each(ranks, create)
        log.info("pods created", job=record.command.job, generation=record.generation, pods=len(ranks))

    async def _warn(self, pod: RankPod, request: StopRequest) -> None:
        annotations = {names.STOP: stop_file(request).decode()}
        await self._api.patch_metadata(Pod, pod.name, pod.uid, annotations=annotations)

    async def _delete(self, pod: RankPod, request: StopRequest) -> None:
        # A grace of 0 would remove the pod without its kubelet's word that it has ended.
        grace_s = None if pod.ended else max(math.ceil((pod.stop or request).grace_s), 1)
        await self._api.delete(Pod, pod.name, grace_s, uid=pod.uid)

    async def _abandon(self, pod: RankPod) -> None:
        """Takes the pod's address from its rank's name, and marks it so that its node stays out.

        It is not removed by force: while it exists, the kubelet has not confirmed that it has ended.
        """
        labels = {names.SERVICE: None, names.ABANDONED: "true"}
        await self._api.patch_metadata(Pod, pod.name, pod.uid, labels=labels)

    async def _tell(self, pod: RankPod, record: JobRecord) -> None:
        """A kubelet refreshes the members file when the pod changes; left alone, it takes a minute or so."""
        annotations = {names.MEMBERS: str(record.generation)}
        await self._api.patch_metadata(Pod, pod.name, pod.uid, annotations=annotations)

    async def _report(self, stored: Stored) -> Stored:
        record = stored.record
        if record.reported or not (record.confirmed or record.unknown):
            return stored
        await self._scheduler.report(stored, record.ending)
        log.info("job completed", job=record.command.job, outcome=record.outcome, cause=record.ending.reason)
        # The stop that follows a failure deletes the pods, and their logs with them.
        recent = (each for each in record.remains if each.generation == record.generation)
        if crashed := next((each for each in recent if each.last_words), None):
            log.warning("rank failed", job=record.command.job, rank=crashed.rank, output=crashed.last_words)
        return await self._save(replace(record, reported=True), stored) or stored

    async def _wind_up(self, stored: Stored, pods: list[RankPod], plan: PodPlan, ended_s: float) -> Pass:
        """After a stop or a success: report, clear up, and at last forget."""
        record, age_s = stored.record, clock.wall.unstepped_s() - ended_s
        if plan.leaving:
            return Pass(stored, plan, _WAITING_S)
        if not isinstance(record.command, Stop):
            # Success frees the nodes at once, so no pod may still hold their GPUs.
            left = {pod.name for pod in plan.abandon}
            if not all(pod.released or pod.abandoned or pod.name in left for pod in pods):
                return Pass(stored, plan, _WAITING_S)
            if not record.reported:
                await self._drop_shared(stored.key, before=record.generation + 1)
                return Pass(await self._report(stored), plan, _WAITING_S)
            if age_s < self._options.keep_finished_s or plan.delete:
                return Pass(stored, plan, max(_WAITING_S, self._options.keep_finished_s - age_s))
        if not record.cleared:
            await self._drop_shared(stored.key, before=record.generation + 1)
            stored = await self._save(replace(record, cleared=True), stored) or stored
        elif age_s >= self._options.remember_s and not pods:
            await self.store.forget(stored)
            return Pass(stored, plan, None)
        return Pass(stored, plan, max(_STARTING_S, self._options.remember_s - age_s))

    async def _drop_shared(self, key: str, before: int) -> None:
        """Deletes the job's services and ComputeDomains of older generations."""
        kinds: list[Any] = [Service, ComputeDomain] if self._options.compute_domain else [Service]
        for kind in kinds:
            found, _ = await self._api.list(kind, lambda item: item.metadata, labels=self._of(key))
            for meta in found:
                generation = meta.labels.get(names.GENERATION, "")
                if generation.isdecimal() and int(generation) < before:
                    await self._api.delete(kind, meta.name, uid=meta.uid)

    async def _save(self, record: JobRecord, old: Stored) -> Stored | None:
        return old if record == old.record else await self.store.write(record, old)

    def _of(self, key: str) -> dict[str, str]:
        return {**names.cluster_labels(self._blueprint.cluster), names.KEY: key}
