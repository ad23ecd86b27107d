"""One pass over one job: reads its record and its pods from the API server, and acts on the difference.

Any number of passes may work on one job at once, in any number of processes. Each saves what it has found
by a compare-and-swap of the record before it acts, and every act can be repeated or come late: a pod is
named by its uid, and one that is created for an outdated record has no permit to start.
"""

import math
from functools import partial
from typing import Any

import structlog
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod, Secret, Service
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.schema import JobCheckpointed, LayoutCommand, Stop
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import ApiRefused, ApiUnavailable, for_each
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.manifests import JobManifests
from keelrack.workers.kubernetes.nodes import MISSING
from keelrack.workers.kubernetes.output import all_answer, end_of_output
from keelrack.workers.kubernetes.plan import PodSurvey
from keelrack.workers.kubernetes.pods import RankPod, read_pod
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.kubernetes.store import StoredRecord
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.stopping import stop_file

ComputeDomain = create_namespaced_resource(
    "resource.nvidia.com", "v1beta1", "ComputeDomain", "computedomains"
)

# Watches wake a job when its pods change. These are for what they miss: nodes' health, and time itself.
_WAITING_S = 1
_STARTING_S = 10

log = structlog.get_logger()


async def reconcile(kube: Context, key: str) -> "Pass | None":
    """None if the job has no record."""
    if not kube.view.current:
        raise ApiUnavailable(f"the watches on {kube.api.server} are being renewed")
    while stored := await kube.store.read(key):
        # The record first: a pod that is missing from this list was made too late to get its permit.
        job = Pass(kube, stored, await list_pods(kube, stored))
        if await job.run():
            return job
    return None


async def list_pods(kube: Context, stored: StoredRecord) -> list[RankPod]:
    """The job's pods. The first of them to have crashed come with the end of their output."""
    read, record = partial(read_pod, cluster=kube.cluster.name, namespace=kube.api.namespace), stored.record
    found, _ = await kube.api.list(Pod, read, labels=names.selector(kube.cluster.name, stored.key))
    pods = {pod.uid: pod for pod in found if isinstance(pod, RankPod)}
    for kept in record.remains_with(pod for pod in pods.values() if pod.state == "failed"):
        if kept not in record.remains and not kube.view.node(kept.node).lost:
            pods[kept.uid] = replace(pods[kept.uid], last_words=await end_of_output(kube.api, pods[kept.uid]))
    return list(pods.values())


class Pass:
    """Once it has run, `plan` says how the job stood, and `again_s` when to look again without news."""

    def __init__(self, kube: Context, stored: StoredRecord, pods: list[RankPod]) -> None:
        self.stored, self.pods = stored, pods
        self._kube, self._now_s = kube, clock.wall.unstepped_s()
        self._survey = PodSurvey(pods, kube.view.node, kube.options, self._now_s)

    async def run(self) -> bool:
        """False if the record has changed meanwhile, and so nothing was done."""
        kube, record = self._kube, await self._judge(self._survey.revise(self.stored.record))
        self.plan = self._survey.plan(record)
        # Kubernetes may think well of a node whose GPU has hung, and on which a pod will never end.
        if self.plan.leaving and (sound := await kube.scheduler.sound_nodes()) is not None:
            self._survey.node = lambda name: kube.view.node(name) if name in sound else MISSING
            self.plan = self._survey.plan(record)
        if not await self.save(record if self.plan.leaving else replace(record, introduced=True)):
            return False
        await self._act()
        self.again_s = await (self._follow() if record.ended_s is None else self._wind_up(record.ended_s))
        return True

    async def save(self, record: JobRecord) -> bool:
        saved = await self._kube.store.write(record, self.stored)
        self.stored = saved or self.stored
        return saved is not None

    async def _judge(self, record: JobRecord) -> JobRecord:
        """The record with the job's end, if it has come to one."""
        command, now_s, kube = record.command, self._now_s, self._kube
        has_run = record.confirmed or len(record.done) == len(record.starts)
        if isinstance(command, Stop) or record.outcome or not has_run:
            return record
        ranks = self._survey.observe(record)
        ending = partial(supervisor.ending, command, ranks, commanded_ago_s=now_s - record.confirmed_s)
        if (report := ending()) is None:
            return replace(record, doubted_s=None)
        if report.outcome == "failed":
            record = replace(record, doubted_s=(doubted_s := record.doubted_s or now_s))
            in_doubt = now_s < doubted_s + kube.options.dead_node_s
            if in_doubt and not await all_answer(kube.api, self._survey.running(record)):
                return record
            if (retried := ending(retries_left=1)) and retried != report:
                status = await ask_job(kube.cluster, command.job)
                report = retried if status and status.retries_left else report
        return record.ended_by(report, now_s)

    async def _act(self) -> None:
        kube, record, plan = self._kube, self.stored.record, self.plan
        request = partial(self._survey.stop_request, record)

        async def warn(pod: RankPod) -> None:
            await kube.api.patch_pod(pod, annotations={names.STOP: stop_file(request(pod)).decode()})

        async def delete(pod: RankPod) -> None:
            # A grace of 0 would remove the pod without its kubelet's word that it has ended.
            grace_s = None if pod.ended else max(math.ceil((pod.stop or request(pod)).grace_s), 1)
            await kube.api.delete(Pod, pod.name, grace_s, uid=pod.uid)

        # Before the command is confirmed, or the work that this checkpoint saved would count as lost.
        saved_s = kube.view.last_checkpoints.pop(self.stored.key, 0)
        if supervisor.is_fresh(self._now_s - saved_s):
            await kube.scheduler.report(self.stored, JobCheckpointed(job=record.command.job, id=str(saved_s)))
        await for_each(plan.warn, warn)
        await for_each(plan.delete, delete)
        # The pod loses its rank's address, and keeps its node out until its kubelet says that it has ended.
        abandoned = {names.SERVICE: None, names.ABANDONED: "true"}
        await for_each(plan.abandon, partial(kube.api.patch_pod, labels=abandoned))
        if plan.create:
            await self._create()
        # A kubelet refreshes the members file when the pod changes; left alone, it takes a minute or so.
        told = {names.MEMBERS: str(record.generation)}
        await for_each(plan.tell, partial(kube.api.patch_pod, annotations=told))

    async def _create(self) -> None:
        kube, api, record = self._kube, self._kube.api, self.stored.record
        manifests = JobManifests(kube.blueprint, record, self.stored.uid, await self._find_secrets())
        await self._drop_shared(before=record.restart)
        await api.create(Service, manifests.service())
        if (service := await api.get(Service, manifests.service_name)) is None:
            raise ApiUnavailable(f"service {manifests.service_name} was deleted as soon as it was made")
        await api.create(Secret, manifests.job_key(service.metadata.uid))
        if manifests.has_compute_domain:
            await api.create(ComputeDomain, manifests.compute_domain())
        nodes = record.nodes

        async def create(rank: int) -> None:
            manifest = manifests.pod(rank, kube.view.node(nodes[rank]).node.gpus)
            if await api.create(Pod, manifest) is None:
                other = await api.get(Pod, name := manifest["metadata"]["name"])
                if other and not names.is_ours(kube.cluster.name, other.metadata.labels):
                    raise ApiRefused(f"pod {name} is not Keelrack's, and has the name that rank {rank} needs")

        await for_each(self.plan.create, create)
        log.info(
            "pods created", job=record.command.job, generation=record.generation, pods=len(self.plan.create)
        )

    async def _find_secrets(self) -> dict[str, str]:
        """For each of the job's secrets, its user's Secret or else its team's. Only keys are looked at."""
        command, prefix = self.stored.record.command, self._kube.options.kube_secret
        assert isinstance(command, LayoutCommand)
        wanted = command.run.secrets if command.run else ()
        owners = {"user": command.user, "team": command.secrets_team}
        owned = [
            names.secret_name(prefix, kind, owner) for kind, owner in owners.items() if owner is not None
        ]
        found: dict[str, str] = {}
        for secret in owned if wanted else ():
            if item := await self._kube.api.get(Secret, secret):
                found = {name: secret for name in wanted if name in (item.data or {})} | found
        if missing := [name for name in wanted if name not in found]:
            advice = f"add that key to the Secret {' or '.join(owned)}"
            raise ApiRefused(f"the job's owner has no secret {missing[0]!r}; {advice}")
        return found

    async def _follow(self) -> float | None:
        """Until a stop or a success: reports a failure, and says when to look again."""
        record, plan = self.stored.record, self.plan
        if record.outcome:
            await self._report()
        elif record.doubted_s or any(pod.ended and not pod.released for pod in self.pods):
            return _WAITING_S
        if plan.in_force:
            return None
        only_pulling = not plan.leaving and {pod.rank for pod in self.pods} >= set(plan.starting)
        return _STARTING_S if only_pulling else _WAITING_S

    async def _wind_up(self, ended_s: float) -> float | None:
        """After a stop or a success: reports, clears up, and at last forgets."""
        record, plan, options, age_s = (
            self.stored.record,
            self.plan,
            self._kube.options,
            self._now_s - ended_s,
        )
        if plan.leaving:
            return _WAITING_S
        if not isinstance(record.command, Stop):
            # Success frees the nodes at once, so no pod may still hold their GPUs.
            if not all(pod.released or pod.abandoned or pod in plan.abandon for pod in self._survey.pods):
                return _WAITING_S
            if not record.reported:
                await self._drop_shared(before=record.generation + 1)
                await self._report()
                return _WAITING_S
            if age_s < options.keep_finished_s or plan.delete:
                return max(_WAITING_S, options.keep_finished_s - age_s)
        if not record.cleared:
            await self._drop_shared(before=record.generation + 1)
            await self.save(replace(record, cleared=True))
        elif age_s >= options.remember_s and not self.pods:
            await self._kube.store.forget(self.stored)
            return None
        return max(_STARTING_S, options.remember_s - age_s)

    async def _report(self) -> None:
        record = self.stored.record
        if record.reported or not (record.confirmed or record.unknown):
            return
        await self._kube.scheduler.report(self.stored, record.ending)
        log.info("job completed", job=record.command.job, outcome=record.outcome, cause=record.ending.reason)
        # The stop that follows a failure deletes the pods, and their logs with them.
        recent = (each for each in record.remains if each.generation == record.generation)
        if crashed := next((each for each in recent if each.last_words), None):
            log.warning("rank failed", job=record.command.job, rank=crashed.rank, output=crashed.last_words)
        await self.save(replace(record, reported=True))

    async def _drop_shared(self, before: int) -> None:
        """Deletes the job's services and ComputeDomains of older generations."""
        api, labels = self._kube.api, names.selector(self._kube.cluster.name, self.stored.key)
        kinds: list[Any] = [Service, ComputeDomain] if self._kube.options.compute_domain else [Service]
        for kind in kinds:
            found, _ = await api.list(kind, lambda item: item.metadata, labels=labels)
            for meta in found:
                generation = meta.labels.get(names.GENERATION, "")
                if generation.isdecimal() and int(generation) < before:
                    await api.delete(kind, meta.name, uid=meta.uid)
