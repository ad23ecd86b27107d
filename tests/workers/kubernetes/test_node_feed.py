"""Racks, faults and cordons as they reach a real scheduler from a real API server."""

from keelrack.events.client import AsyncClient
from keelrack.events.schema import NodeCordoned, NodeFailed, NodeUncordoned, Place, RackRegistered, Reject
from keelrack.workers.intake.breaker import Breaker
from tests.support.kubernetes import CLIQUE, node_of, path_of
from tests.support.services import eventually


async def members(site):
    return {name: [node.node for node in rack.nodes] for name, rack in (await site.racks()).items()}


async def racks_become(site, wanted):
    async def reached():
        return await members(site) == wanted

    await eventually(reached)


async def test_racks_follow_the_labels(site, kube):
    kube.add_rack("a", 2)
    kube.add_node("gke-1", labels={"cloud.google.com/gce-topology-subblock": "b"}, gpus=8)
    kube.add_node("cpu-1", gpus=0)
    async with site.executor():
        await racks_become(site, {"a": ["a-n1", "a-n2"], "b": ["gke-1"]})
        assert (await site.racks())["b"].gpus_per_node == 8

        await site.publish(NodeCordoned(node="a-n2", reason="bad cable"))
        kube.patch(path_of("Node", "a-n2"), {"metadata": {"labels": {CLIQUE: None}}})
        kube.add_node("a-n3", "a")
        await racks_become(site, {"a": ["a-n1", "a-n2", "a-n3"], "b": ["gke-1"]})
        kube.patch(path_of("Node", "a-n2"), {"metadata": {"labels": {CLIQUE: "c"}}})
        kube.delete("Node", "a-n1")
        await racks_become(site, {"a": ["a-n3"], "b": ["gke-1"], "c": ["a-n2"]})
        assert (await site.nodes())["a-n2"].cordon_reason == "bad cable"
        assert not await site.decisions(Reject)


async def test_health_and_cordons_come_and_go_and_leave_other_peoples_alone(site, kube):
    kube.add_rack("a", 3)
    async with site.executor():
        await site.node_becomes("a-n1", state="free")
        await site.publish(NodeFailed(node="a-n1", fault="xid-79"))
        await site.publish(NodeCordoned(node="a-n2", reason="firmware"))
        kube.set_conditions("a-n1", SysLogsXIDError="True", GpuMemWatch="False")
        await site.node_becomes("a-n1", faults=("xid-79", "kubernetes/SysLogsXIDError"))
        for node in ("a-n2", "a-n3"):
            kube.set_unschedulable(node)
        await site.node_becomes("a-n3", cordoned=True)

        kube.set_conditions("a-n1", SysLogsXIDError="False")
        for node in ("a-n2", "a-n3"):
            kube.set_unschedulable(node, False)
        await site.node_becomes("a-n3", cordoned=False)
        await site.node_becomes("a-n1", faults=("xid-79",))
        assert (await site.nodes())["a-n2"].cordon_reason == "firmware"


async def test_a_busy_cluster_moves_over_as_its_pods_end(site, kube):
    kube.add_rack("a", 3)
    busy = [kube.add_foreign_pod(f"old-{n}", f"a-n{n}", gpus=1) for n in (1, 2)]
    kube.add_foreign_pod("no-gpus", "a-n3", gpus=0)
    await site.submit("first")
    await site.submit("second")
    async with site.executor(recheck_nodes_s=0.1):
        assert node_of((await site.ranks("first", 1))[0]) == "a-n3"
        assert "default/old-1" in (await site.nodes())["a-n1"].cordon_reason
        assert len(await site.decisions(Place)) == 1

        kube.finish(busy[1])
        assert node_of((await site.ranks("second", 1))[0]) == "a-n2"
        await site.publish(NodeUncordoned(node="a-n1"))
        await site.node_becomes("a-n1", cordoned=True)


async def test_a_rank_is_swapped_off_a_node_that_somebody_else_took_first(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        await site.node_becomes("a-n2", state="free")
    await site.submit("train")
    [taken] = (await site.job_becomes("train", "starting")).slices[0].nodes
    kube.add_foreign_pod("quick", taken)
    async with site.executor():
        pod = (await site.ranks("train", 1))[0]
        assert node_of(pod) != taken
        kube.start(pod)
        await site.node_becomes(taken, state="cordoned", faults=())


async def test_taints_and_an_absent_device_plugin_close_a_node_and_fail_none(site, kube):
    kube.add_node("tolerated", "a", taints=[{"key": "keelrack/dedicated", "effect": "NoSchedule"}])
    kube.add_node("tainted", "a", taints=[{"key": "team", "value": "x", "effect": "NoSchedule"}])
    kube.add_node("restarting", "a")
    kube.patch(
        path_of("Node", "restarting") + "/status", {"status": {"allocatable": {"nvidia.com/gpu": "0"}}}
    )
    async with site.executor():
        await site.node_becomes("tolerated", state="free")
        assert "taint team" in (await site.node_becomes("tainted", state="cordoned")).cordon_reason
        assert "device plugin" in (await site.node_becomes("restarting", state="cordoned")).cordon_reason


async def test_several_executors_report_a_change_once_and_take_over_from_each_other(site, kube):
    kube.add_rack("a", 2)
    async with site.executor(recheck_nodes_s=0.1):
        await site.node_becomes("a-n1", state="free")
        async with site.executor(recheck_nodes_s=0.1):
            kube.set_conditions("a-n1", Ready="False")
            await site.node_becomes("a-n1", state="down")
    async with site.executor():
        kube.set_conditions("a-n2", Ready="False")
        await site.node_becomes("a-n2", state="down")
    assert [event.node for event in await site.events(NodeFailed)] == ["a-n1", "a-n2"]
    assert len(await site.events(RackRegistered)) == 1


async def test_a_check_that_fails_everywhere_is_held_while_a_dead_rack_is_not(site, kube):
    nodes = [f"{rack}-n{n}" for rack in "abc" for n in (1, 2, 3)]
    breaker = Breaker(site.cluster, print)

    async def held(number):
        return len(await breaker.held()) == number

    for rack in "abc":
        kube.add_rack(rack, 3)
    async with site.executor():
        await site.node_becomes("c-n3", state="free")
    for node in nodes:
        kube.set_conditions(node, DcgmiHealth="True")
    async with site.executor(recheck_nodes_s=0.1):
        await eventually(lambda: held(9))
        assert not await site.events(NodeFailed)
        kube.set_conditions("c-n3", DcgmiHealth="False")
        await eventually(lambda: held(8))
        async with AsyncClient.over(site.cluster) as client:
            await breaker.drop([each.event for each in await breaker.held()], client)
        for node in nodes[:3]:
            kube.set_conditions(node, Ready="Unknown", DcgmiHealth="True")
        for node in nodes[:3]:
            await site.node_becomes(node, faults=("kubernetes/NotReady",))
        assert await held(0)
