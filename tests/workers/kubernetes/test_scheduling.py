"""Pods reach their nodes through kube-scheduler, and a rank that Kubernetes turns out is repaired."""

import pytest

from keelrack.events.schema import CommandFailed, JobCompleted, Swap
from tests.support.kubernetes import NAMESPACE, node_of, path_of, uids
from tests.support.services import eventually

DRA = "resource.k8s.io/v1"
DRIVER = "compute-domain.nvidia.com"


def offer_channels(kube, nodes):
    """What NVIDIA's DRA driver publishes: a class of device, and one channel on each node."""
    kube.create({"apiVersion": DRA, "kind": "DeviceClass", "metadata": {"name": "channel"}, "spec": {}})
    for node in nodes:
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": [{"name": "channel-0"}]}
        kube.create({"apiVersion": DRA, "kind": "ResourceSlice", "metadata": {"name": node}, "spec": spec})


def make_claim(kube, pod):
    """What kube-controller-manager makes of a pod's claim on a template."""
    name, [wanted] = pod["metadata"]["name"], pod["spec"]["resourceClaims"]
    owner = {
        "apiVersion": "v1",
        "kind": "Pod",
        "name": name,
        "uid": pod["metadata"]["uid"],
        "controller": True,
    }
    metadata = {"name": name, "namespace": NAMESPACE, "ownerReferences": [owner]}
    spec = {"devices": {"requests": [{"name": "channel", "exactly": {"deviceClassName": "channel"}}]}}
    kube.create({"apiVersion": DRA, "kind": "ResourceClaim", "metadata": metadata, "spec": spec})
    statuses = [{"name": wanted["name"], "resourceClaimName": name}]
    kube.patch(path_of("Pod", name) + "/status", {"status": {"resourceClaimStatuses": statuses}})


async def bound(kube, job, count):
    def found():
        ranks = kube.ranks(job)
        return len(ranks) == count and all("nodeName" in pod["spec"] for pod in ranks.values()) and ranks

    return await eventually(found)


async def test_kube_scheduler_binds_each_pod_to_its_node_and_allocates_its_claim(site, kube, tmp_path):
    kube.add_rack("a", 4)
    offer_channels(kube, [f"a-n{index}" for index in range(1, 5)])
    with kube.control_plane.kube_scheduler():
        async with site.executor(compute_domain=True):
            await site.submit("train", 2)
            for pod in (await site.ranks("train", 2)).values():
                make_claim(kube, pod)
            ranks = await bound(kube, "train", 2)
            [layout] = (await site.job("train")).slices
            for rank, pod in ranks.items():
                claim = kube.http.get(path_of("ResourceClaim", pod["metadata"]["name"], version=DRA)).json()
                [device] = claim["status"]["allocation"]["devices"]["results"]
                assert pod["spec"]["nodeName"] == device["pool"] == layout.nodes[rank]
                assert [user["uid"] for user in claim["status"]["reservedFor"]] == [pod["metadata"]["uid"]]
            kube.start(*ranks.values())
            await site.job_becomes("train", "running")

            # A rank keeps its place on a node that is only cordoned.
            await site.submit("single")
            pinned = (await bound(kube, "single", 1))[0]
            kube.start(pinned)
            await site.job_becomes("single", "running")
            kube.set_unschedulable(node_of(pinned))
            twin = {**pinned["spec"], "containers": [{"name": "twin", "image": "x"}]}
            twin.pop("nodeName", None)
            metadata = {"name": "twin", "namespace": NAMESPACE}
            kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": twin})
            await eventually(lambda: kube.http.get(path_of("Pod", "twin")).json()["spec"].get("nodeName"))

        (tmp_path / "pod.yaml").write_text("spec: {containers: [{resources: {requests: {memory: 2Ti}}}]}")
        async with site.executor(pod_template=tmp_path / "pod.yaml", stuck_start_s=0):
            await site.submit("large")
            failure = await site.first_event(CommandFailed)
            assert (failure.job, failure.node) == ("large", None)
            assert "Insufficient memory" in failure.reason


@pytest.mark.parametrize("phase", ["Failed", "Succeeded"])  # a rank may save and exit with 0
async def test_an_evicted_pod_is_a_lost_rank(site, kube, phase):
    kube.add_rack("a", 3)
    kube.add_rack("b", 1)
    await site.set_policy(failure_grace_s=0)
    async with site.executor():
        ranks = await site.launch("train", 2, recovery="hot")
        # The kubelet reports the container's end first. The other job's end shows that this was seen.
        kube.set_status(ranks[1], "Running", {"terminated": {"exitCode": 137 if phase == "Failed" else 0}})
        kube.finish((await site.launch("other"))[0])
        await site.job_becomes("other", "ended")
        kube.set_status(ranks[1], phase, reason="Evicted", message="The node was low on resource: memory.")
        new = await site.replacement("train", 1, ranks[1])
        assert node_of(new) != node_of(ranks[1])
        kube.start(new)
        await site.repaired("train")
        await site.node_becomes(node_of(ranks[1]), faults=())
        assert uids(kube.ranks("train"))[0] == uids(ranks)[0]
        assert [event.job for event in await site.events(JobCompleted)] == ["other"]


async def test_a_pod_that_is_evicted_for_its_own_storage_limit_fails_the_job(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        message = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."
        kube.set_status((await site.launch("train"))[0], "Failed", reason="Evicted", message=message)
        assert message in (await site.first_event(JobCompleted)).reason
        assert not await site.decisions(Swap)


@pytest.mark.parametrize(
    "tolerations", ["[]", "[{key: repair, operator: Exists, effect: NoExecute, tolerationSeconds: 60}]"]
)
async def test_a_rank_that_a_taint_evicts_moves_and_is_not_made_there_again(
    site, kube, tmp_path, tolerations
):
    kube.add_rack("a", 2)
    (tmp_path / "pod.yaml").write_text(f"spec: {{tolerations: {tolerations}}}")
    async with site.executor(pod_template=tmp_path / "pod.yaml"):
        old = (await site.launch("train"))[0]
        kube.set_taints(node_of(old), {"key": "repair", "effect": "NoExecute"})
        await site.node_becomes(node_of(old), cordoned=True)
        kube.remove(old)
        new = await site.replacement("train", 0, old)
        assert node_of(new) != node_of(old)
