"""Puts the Kubernetes executor together, and checks at the start what would otherwise fail every job."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from functools import partial

import anyio
import structlog
from lightkube.resources.core_v1 import Pod, Secret

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.schema import Place, Run, Slice
from keelrack.events.tasks import beside, last_words
from keelrack.workers.hosting.service import readiness
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import NOT_FOUND, ApiRefused, Unauthorised
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.exec_server import run_in_pod
from keelrack.workers.kubernetes.executor import KubernetesExecutor
from keelrack.workers.kubernetes.feed import NodeFeed
from keelrack.workers.kubernetes.listener import listen
from keelrack.workers.kubernetes.manifests import JobManifests
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.output import find_logs, read_log
from keelrack.workers.kubernetes.reconcile import ComputeDomain
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.runtime.answering import serve_logs
from keelrack.workers.runtime.exec.holder import serve_exec
from keelrack.workers.runtime.logs.protocol import PODS

_INVALID = (400, 422)
_FIRST_ANSWER_S = 8
_JOBS_AT_ONCE = 8

log = structlog.get_logger()


@asynccontextmanager
async def open_kubernetes(cluster: Cluster, options: KubernetesOptions) -> AsyncIterator[KubernetesExecutor]:
    kube = Context(cluster, options)
    executor = KubernetesExecutor(kube)
    # Two executors would each start a command of `keelrack exec`, and report a job's news.
    under_lease = partial(listen, kube), partial(serve_exec, cluster, PODS, partial(run_in_pod, kube))
    try:
        await _preflight(kube)
        log.info("watching Kubernetes", server=kube.api.server, namespace=kube.api.namespace)
        with readiness("kubernetes", lambda: kube.view.current):
            async with beside(
                *(mirror.follow for mirror in kube.view.mirrors),
                *[partial(kube.agenda.work, executor.attend)] * _JOBS_AT_ONCE,
                kube.scheduler.follow_settings,
                partial(NodeFeed(kube).run, *under_lease),
                partial(serve_logs, cluster, PODS, partial(find_logs, kube), partial(read_log, kube)),
            ):
                yield executor
    finally:
        with last_words():
            await kube.api.client.close()
            await kube.exec_api.client.close()


async def _preflight(kube: Context) -> None:
    api = kube.api
    try:
        with anyio.fail_after(_FIRST_ANSWER_S):
            await api.get(Pod, "keelrack")
        await api.get(Secret, kube.options.kube_secret)
        await _try_a_pod(kube)
        for mirror in kube.view.mirrors:
            await mirror.load()
        try:
            if kube.options.compute_domain:
                await api.list(ComputeDomain, lambda _: None, labels=names.cluster_labels(kube.cluster.name))
        except ApiRefused:
            raise KeelrackError(
                "--compute-domain needs NVIDIA's DRA driver, which is not installed"
            ) from None
    except TimeoutError:
        raise KeelrackError(f"the Kubernetes API at {api.server} does not answer") from None
    except (Unauthorised, ApiRefused) as refusal:
        raise KeelrackError(f"{refusal}; check --namespace, and apply deploy/kubernetes/rbac.yaml") from None


async def _try_a_pod(kube: Context) -> None:
    """Has the API server check a pod made from the template, without storing it."""
    layout = (Slice("rack", ("node",)),)
    place = Place(job="preflight", generation=1, reason="", slices=layout, run=Run(image="image"))
    for_anybody = copy(kube.blueprint)
    for_anybody.owners = None
    manifest = JobManifests(for_anybody, JobRecord(command=place, accepted_s=0, starts=(1,))).pod(0, 1)
    try:
        await kube.api.create(Pod, manifest, dry_run=True)
    except ApiRefused as refusal:
        if refusal.code in _INVALID and kube.options.pod_template:
            raise BadInput(f"{kube.options.pod_template}: {refusal}") from None
        if refusal.code == NOT_FOUND:  # the namespace
            raise
        # A full quota passes, and an admission policy may object only to the made-up image.
        log.warning("a trial pod was refused", cause=str(refusal))
