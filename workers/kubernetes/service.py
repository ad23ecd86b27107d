"""Puts the Kubernetes executor together, and checks at the start what would otherwise fail every job."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import structlog
from lightkube.resources.core_v1 import Pod, Secret
from msgspec.structs import replace

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.streams import Description
from keelrack.events.schema import Place, Run, Slice
from keelrack.workers.hosting.monitoring import readiness
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.access import load_owners
from keelrack.workers.kubernetes.agenda import Agenda, Wakeup
from keelrack.workers.kubernetes.api import NOT_FOUND, Api, Refused, Unauthorised
from keelrack.workers.kubernetes.audit import Audit
from keelrack.workers.kubernetes.exec_server import ExecServer
from keelrack.workers.kubernetes.executor import KubernetesExecutor
from keelrack.workers.kubernetes.feed import NodeFeed
from keelrack.workers.kubernetes.listener import Listener
from keelrack.workers.kubernetes.log_server import LogServer
from keelrack.workers.kubernetes.manifests import Blueprint, JobManifests
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.reconcile import ComputeDomain, Reconciler
from keelrack.workers.kubernetes.record import accept
from keelrack.workers.kubernetes.scheduler_link import SchedulerLink
from keelrack.workers.kubernetes.template import load_template
from keelrack.workers.kubernetes.view import View

_INVALID = (400, 422)
_FIRST_ANSWER_S = 8

log = structlog.get_logger()


@asynccontextmanager
async def open_kubernetes(cluster: Cluster, options: KubernetesOptions) -> AsyncIterator[KubernetesExecutor]:
    blueprint = Blueprint(
        cluster.name, options, load_template(options.pod_template), load_owners(options.pod_owners)
    )
    api, agenda, node_news = Api(options), Agenda(), Wakeup()
    view = View(api, blueprint, agenda.wake, node_news.set)
    scheduler = SchedulerLink(cluster)
    reconciler = Reconciler(api, blueprint, view, scheduler)
    executor = KubernetesExecutor(api, blueprint, reconciler, agenda, scheduler)
    feed = NodeFeed(cluster, options, view, Audit(cluster, view, reconciler.store, scheduler), node_news)
    listener = Listener(api, options, view, reconciler.store, scheduler)
    exec_api = Api(options)
    exec_server = ExecServer(exec_api, cluster, view, reconciler.store, scheduler)
    try:
        await _preflight(api, blueprint, view)
        log.info("watching Kubernetes", server=api.server, namespace=api.namespace)
        with readiness("kubernetes", lambda: view.current):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(view.follow)
                tasks.start_soon(scheduler.follow_settings)
                tasks.start_soon(agenda.run, executor.attend)
                tasks.start_soon(feed.run, listener.run, exec_server.run)
                tasks.start_soon(LogServer(api, cluster, view, reconciler.store).run)
                yield executor
                tasks.cancel_scope.cancel()
    finally:
        with anyio.move_on_after(1, shield=True):
            await api.client.close()
            await exec_api.client.close()


async def _preflight(api: Api, blueprint: Blueprint, view: View) -> None:
    try:
        with anyio.fail_after(_FIRST_ANSWER_S):
            await api.get(Pod, "keelrack")
        await api.get(Secret, blueprint.options.secret)
        await _try_a_pod(api, blueprint)
        await view.load()
        if blueprint.options.compute_domain:
            await _try_compute_domains(api, blueprint)
    except TimeoutError:
        raise KeelrackError(f"the Kubernetes API at {api.server} does not answer") from None
    except (Unauthorised, Refused) as refusal:
        advice = "check --namespace, and apply deploy/kubernetes/rbac.yaml"
        raise KeelrackError(f"{refusal}; {advice}") from None


async def _try_compute_domains(api: Api, blueprint: Blueprint) -> None:
    try:
        await api.list(ComputeDomain, lambda _: None, labels=names.cluster_labels(blueprint.cluster))
    except Refused:
        raise KeelrackError("--compute-domain needs NVIDIA's DRA driver, which is not installed") from None


async def _try_a_pod(api: Api, blueprint: Blueprint) -> None:
    """Has the API server check a pod made from the template, without storing it."""
    layout = (Slice("rack", ("node",)),)
    place = Place(job="preflight", generation=1, reason="", slices=layout, run=Run(image="image"))
    record = accept(None, place, "", (), 0, Description("", simulated=False))
    manifest = JobManifests(replace(blueprint, owners=None), record).pod(0, 1)
    try:
        await api.create(Pod, manifest, dry_run=True)
    except Refused as refusal:
        if refusal.code in _INVALID and blueprint.options.pod_template:
            raise BadInput(f"{blueprint.options.pod_template}: {refusal}") from None
        if refusal.code == NOT_FOUND:  # the namespace
            raise
        # A full quota passes, and an admission policy may object only to the made-up image.
        log.warning("a trial pod was refused", cause=str(refusal))
