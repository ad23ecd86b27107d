"""The executor under the NATS user that deploy/configure gives it."""

import pytest

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import connect
from keelrack.events.schema import Run
from keelrack.workers.runtime.logs import Selection, read_lines
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler
from tests.support.deployment import Deployment
from tests.support.kubernetes_kubelet import Kubelets
from tests.support.kubernetes_site import Site
from tests.support.services import background, eventually


async def output(cluster):
    return [text async for _, text in read_lines(cluster, "train", Selection(), print)]


async def test_jobs_run_to_their_end_and_a_user_reads_only_their_own_output(kube, cluster_program, tmp_path):
    with (
        Deployment(tmp_path / "site", cluster_program, users=["ann", "bo"]) as deployment,
        Kubelets(kube, tmp_path / "pods") as kubelets,
    ):
        async with (
            connect(deployment.endpoint("scheduler"), patient=True) as services,
            background(run_scheduler, services, SchedulerOptions()),
            connect(deployment.endpoint("operator")) as operator,
            connect(deployment.endpoint("user-ann")) as ann,
            connect(deployment.endpoint("user-bo")) as bo,
        ):
            site = Site(kube, operator, deployment.endpoint("kubernetes-executor"))
            kubelets.add_rack("a", 1)
            async with site.executor():
                for owner, other in (ann, bo), (bo, ann):
                    name, go = owner.endpoint.owner, tmp_path / f"{owner.endpoint.owner}-may-end"
                    script = f"echo {name}; until [ -e {go} ]; do sleep 0.1; done"
                    await site.submit("train", user=name, run=Run(image="x", command=("sh", "-c", script)))
                    await site.job_becomes("train", "running")
                    assert await eventually(lambda owner=owner: output(owner)) == [name]
                    assert name in await output(operator)
                    with pytest.raises(KeelrackError, match="may not read"):
                        await output(other)
                    go.touch()
                    await site.job_becomes("train", "ended")
        assert deployment.refusals() == []
