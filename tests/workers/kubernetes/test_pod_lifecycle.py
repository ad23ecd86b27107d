"""Jobs from start to end, with a real scheduler and a real API server."""

import json

import pytest

from keelrack.events.schema import (
    CommandFailed,
    CommandProgressed,
    CommandSucceeded,
    JobCancelled,
    JobCompleted,
    NodeCordoned,
    NodeFailed,
    Run,
    Swap,
)
from tests.support.kubernetes import environment, node_of, uids
from tests.support.services import eventually, journal_records


async def test_a_job_gets_a_pod_per_rank_and_a_service_and_ends_with_its_pods(site, kube):
    kube.add_rack("a", 2)
    async with site.executor(keep_finished_s=0):
        await site.submit("train", 2)
        ranks = await site.ranks("train", 2)
        kube.start(ranks[0])
        await site.first_event(CommandProgressed)
        job = await site.job("train")
        assert job.state == "starting"
        assert tuple(node_of(ranks[rank]) for rank in (0, 1)) == job.slices[0].nodes

        [service] = kube.items("Service")
        assert service["spec"]["clusterIP"] == "None"
        for rank, pod in ranks.items():
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "4"}
            assert environment(pod)["PET_NODE_RANK"] == str(rank)
            address = f"{ranks[0]['spec']['hostname']}.{service['metadata']['name']}"
            assert environment(pod)["PET_MASTER_ADDR"] == address
            assert pod["spec"]["subdomain"] == service["metadata"]["name"]

        kube.start(ranks[1])
        await site.job_becomes("train", "running")
        kube.finish(*ranks.values())
        assert (await site.job_becomes("train", "ended")).outcome == "succeeded"
        assert [event.generation for event in await site.events(JobCompleted)] == [job.generation]
        await eventually(lambda: not kube.items("Pod") and not kube.items("Service"))


async def test_a_long_image_pull_outlasts_the_command_timeout(site, kube):
    kube.add_rack("a", 1)
    await site.set_policy(command_timeout_s=4)
    async with site.executor():
        await site.submit("train")

        async def pulled_for_long():
            records = await journal_records(site.cluster)
            times = [record.time_ms for record in records if isinstance(record.event, CommandProgressed)]
            return times and times[-1] - times[0] > 4000

        await eventually(pulled_for_long)
        kube.start(kube.ranks("train")[0])
        assert (await site.job_becomes("train", "running")).generation == 1


async def test_a_finished_job_keeps_its_pods_for_their_logs_until_its_name_is_used_again(site, kube):
    kube.add_rack("a", 1)
    async with site.executor():
        first = await site.launch("train")
        kube.finish(first[0])
        await site.job_becomes("train", "ended")
        assert uids(kube.ranks("train")) == uids(first)

        await site.submit("train")
        second = await site.replacement("train", 0, first[0])
        kube.start(second)
        await site.job_becomes("train", "running")
        assert len(kube.items("Pod")) == len(kube.items("Service")) == 1


async def test_a_failed_pod_fails_the_job_with_its_exit_code(site, kube):
    kube.add_rack("a", 2)
    await site.set_policy(failure_grace_s=0)
    async with site.executor():
        ranks = await site.launch("train", 2)
        kube.finish(ranks[1], code=3)
        await eventually(lambda: not kube.ranks("train"))
        kube.remove(ranks[0])
        assert (await site.job_becomes("train", "ended")).outcome == "failed"
        [report] = await site.events(JobCompleted)
        assert (report.exit_code, report.reason) == (3, f"rank 1 on {node_of(ranks[1])} exited with 3")


async def test_a_stop_is_confirmed_only_when_each_pod_is_gone_or_its_node_is_lost(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        ranks = await site.launch("train", 2)
        await site.publish(JobCancelled(job="train"))
        await eventually(lambda: len(kube.terminating()) == 2)
        kube.remove(ranks[0])
        stop = (await site.job("train")).generation

        async def still_at_it():
            return any(event.generation == stop for event in await site.events(CommandProgressed))

        await eventually(still_at_it)
        assert (await site.job("train")).state == "stopping"

        kube.set_conditions(node_of(ranks[1]), Ready="Unknown")
        assert (await site.job_becomes("train", "ended")).outcome == "cancelled"
        assert not kube.items("Service")
        assert not await site.events(JobCompleted)


async def test_a_pod_that_outlives_its_grace_period_takes_its_node_out(site, kube, tmp_path):
    kube.add_rack("a", 1)
    (tmp_path / "pod.yaml").write_text("spec: {terminationGracePeriodSeconds: 1}")
    async with site.executor(pod_template=tmp_path / "pod.yaml", stuck_stop_s=0):
        await site.launch("train")
        await site.publish(JobCancelled(job="train"))
        assert (await site.first_event(CommandFailed)).node == "a-n1"
        await site.job_becomes("train", "ended")
        assert (await site.nodes())["a-n1"].state == "down"


async def test_a_swap_replaces_one_pod_and_the_lost_node_returns_only_without_its_old_one(site, kube):
    kube.add_rack("a", 3)
    async with site.executor():
        before = await site.launch("train", 2, recovery="hot")
        lost = node_of(before[0])
        kube.set_conditions(lost, Ready="Unknown")
        new = await site.replacement("train", 0, before[0])
        kube.start(new)
        job = await site.repaired("train")

        after = kube.ranks("train")
        assert uids(after)[1] == uids(before)[1]
        assert new["spec"]["hostname"] == before[0]["spec"]["hostname"]
        assert after[1]["metadata"]["annotations"]["keelrack/members"] == str(job.generation)
        [record] = kube.items("ConfigMap")
        members = json.loads(record["data"]["members.json"])
        assert [member["node"] for member in members["members"]] == [node_of(new), node_of(before[1])]
        [service], [old] = kube.items("Service"), kube.terminating()
        assert not service["spec"]["selector"].items() <= old["metadata"]["labels"].items()

        kube.set_conditions(lost, Ready="True")
        await site.node_becomes(lost, faults=("kubernetes/StalePod",))
        kube.remove(old)
        await site.node_becomes(lost, faults=())


async def test_a_node_that_only_the_scheduler_holds_for_failed_counts_as_left(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        ranks = await site.launch("train")
        await site.publish(NodeFailed(node=node_of(ranks[0]), fault="xid-79"))
        kube.start(await site.replacement("train", 0, ranks[0]))
        await site.repaired("train")


async def test_a_drained_rank_ends_before_its_replacement_starts(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        ranks = await site.launch("train")
        await site.publish(NodeCordoned(node=node_of(ranks[0]), drain=True))
        [old] = await eventually(kube.terminating)
        [swap] = await site.decisions(Swap)

        async def waiting():
            return any(event.generation == swap.generation for event in await site.events(CommandProgressed))

        await eventually(waiting)
        assert not kube.ranks("train")
        kube.remove(old)
        assert node_of(await site.replacement("train", 0, old)) == swap.replacement


async def test_ranks_that_crash_because_their_peer_died_start_again(site, kube):
    kube.add_rack("a", 4)
    async with site.executor():
        ranks = await site.launch("train", 3, recovery="hot")
        kube.finish(ranks[1], code=1)  # before anybody knows of the node
        await site.first_event(JobCompleted)
        kube.set_conditions(node_of(ranks[0]), Ready="Unknown")
        kube.start(*[await site.replacement("train", rank, ranks[rank]) for rank in (0, 1)])
        await site.repaired("train")
        kube.finish(*kube.ranks("train").values())
        assert (await site.job_becomes("train", "ended")).outcome == "succeeded"


async def test_a_place_that_waits_for_a_dying_node_gives_way_to_its_swap(site, kube):
    kube.add_rack("a", 3)
    async with site.executor():
        await site.submit("train", 2, recovery="hot")
        ranks = await site.ranks("train", 2)
        kube.start(ranks[0])
        kube.set_conditions(node_of(ranks[1]), GpuMemWatch="True")
        kube.start(await site.replacement("train", 1, ranks[1]))
        await site.repaired("train")
        assert uids(kube.ranks("train"))[0] == uids(ranks)[0]


async def test_a_slice_that_loses_its_rack_restarts_the_whole_job(site, kube):
    for rack in "abc":
        kube.add_rack(rack, 1)
    async with site.executor():
        ranks = await site.launch("train", 2, slice_size=1)
        kube.set_conditions(node_of(ranks[0]), Ready="False")
        await eventually(lambda: len(kube.terminating()) == 2)
        kube.remove(ranks[1])
        moved = await site.ranks("train", 2)
        assert node_of(moved[1]) == node_of(ranks[1]) and node_of(moved[0]) != node_of(ranks[0])
        assert [service["metadata"]["name"] for service in kube.items("Service")] == [
            moved[0]["spec"]["subdomain"]
        ]


async def test_under_slice_recovery_a_swap_or_a_move_restarts_one_slice(site, kube):
    for rack in "abc":
        kube.add_rack(rack, 3)

    async def lose(node):
        before = kube.ranks("train")
        kube.set_conditions(node, Ready="Unknown")

        def repaired():
            kube.remove(*kube.terminating())
            after = kube.ranks("train")
            return (
                len(after) == 4 and all(uids(after)[rank] != uids(before)[rank] for rank in (2, 3)) and after
            )

        after = await eventually(repaired)
        kube.start(after[2], after[3])
        await site.repaired("train")
        return after

    async with site.executor():
        first = await site.launch("train", 4, slice_size=2, recovery="slice")
        swapped = await lose(node_of(first[2]))
        moved = await lose(node_of(swapped[3]))
        assert node_of(swapped[3]) == node_of(first[3]) and node_of(moved[2])[0] != node_of(first[2])[0]
        assert all(uids(moved)[rank] == uids(first)[rank] for rank in (0, 1))
        [service] = kube.items("Service")
        assert {pod["spec"]["subdomain"] for pod in moved.values()} == {service["metadata"]["name"]}
        seen = environment(moved[3])
        assert (seen["PET_NNODES"], seen["PET_NODE_RANK"]) == ("2", "1")
        assert seen["PET_MASTER_ADDR"] == f"rank-2.{service['metadata']['name']}"
        assert not any(event.restarted for event in await site.events(CommandSucceeded))


async def test_a_deleted_pod_comes_back_by_a_swap_so_that_its_peers_hear_of_it(site, kube):
    kube.add_rack("a", 3)
    async with site.executor():
        ranks = await site.launch("train", 2, recovery="hot")
        kube.remove(ranks[1])
        kube.start(await site.replacement("train", 1, ranks[1]))
        job = await site.repaired("train")
        assert (
            kube.ranks("train")[0]["metadata"]["annotations"]["keelrack/members"]
            == str(job.generation)
            != "1"
        )
        await site.node_becomes(node_of(ranks[1]), faults=())


async def test_kubectl_drain_moves_the_rank_and_a_plain_deletion_brings_it_back(site, kube):
    kube.add_rack("a", 2)
    async with site.executor():
        first = (await site.launch("train"))[0]
        kube.remove(first)
        second = await site.replacement("train", 0, first)
        assert node_of(second) == node_of(first)
        kube.start(second)

        kube.set_unschedulable(node_of(second))
        await site.node_becomes(node_of(second), cordoned=True)
        kube.delete("Pod", second["metadata"]["name"])
        await eventually(lambda: site.decisions(Swap))
        kube.remove(second)
        third = await site.replacement("train", 0, second)
        assert node_of(third) != node_of(second)
        kube.start(third)
        await site.node_becomes(node_of(second), state="cordoned")
        assert not await site.events(JobCompleted)


def waiting(reason):
    return {"phase": "Pending", "state": {"waiting": {"reason": reason, "message": "no such image"}}}


def turned_away(reason, message):
    return {"phase": "Failed", "reason": reason, "message": message}


@pytest.mark.parametrize(
    ("status", "options", "words", "node"),
    [
        (waiting("InvalidImageName"), {}, "InvalidImageName: no such image", None),
        (waiting("CreateContainerConfigError"), {"stuck_start_s": 0}, "CreateContainerConfigError", None),
        (waiting("ContainerCreating"), {"start_timeout_s": 0}, "rank 0 on a-n1", None),
        (turned_away("OutOfmemory", "requested 2Ti"), {}, "requested 2Ti", None),
        (turned_away("UnexpectedAdmissionError", "no healthy devices"), {}, "no healthy devices", "a-n1"),
    ],
)
async def test_a_pod_that_cannot_start_fails_the_command(site, kube, status, options, words, node):
    kube.add_rack("a", 1)
    async with site.executor(**options):
        await site.submit("train")
        if "start_timeout_s" not in options:
            kube.set_status((await site.ranks("train", 1))[0], **status)
        failure = await site.first_event(CommandFailed)
        assert words in failure.reason and failure.node == node
        assert not await site.events(JobCompleted)


@pytest.mark.parametrize(
    ("run", "words"),
    [(Run(command=("train",)), "--image"), (Run(image="x", secrets=("not a key",)), "no secret 'not a key'")],
)
async def test_a_job_that_kubernetes_cannot_run_says_why(site, kube, run, words):
    kube.add_rack("a", 1)
    async with site.executor():
        await site.submit("train", run=run)
        assert words in (await site.first_event(CommandFailed)).reason


async def test_small_jobs_share_a_node_and_large_ones_get_a_compute_domain(site, kube):
    kube.add_rack("a", 3)
    async with site.executor(compute_domain=True):
        small = [(await site.launch(name, gpus=2))[0] for name in ("one", "two")]
        assert node_of(small[0]) == node_of(small[1])
        for pod in small:
            assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
            assert environment(pod)["CUDA_VISIBLE_DEVICES"] == "0,1"
        assert not kube.items("ComputeDomain")

        ranks = await site.launch("large", 2)
        [domain] = kube.items("ComputeDomain")
        for pod in ranks.values():
            [claim] = pod["spec"]["resourceClaims"]
            assert (
                claim["resourceClaimTemplateName"]
                == domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
            )
            assert pod["spec"]["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
        kube.finish(*ranks.values())
        await site.job_becomes("large", "ended")
        assert not kube.items("ComputeDomain")


async def test_a_job_whose_record_is_deleted_fails_and_does_not_hold_its_nodes_for_ever(site, kube):
    kube.add_rack("a", 1)
    await site.set_policy(failure_grace_s=0)
    async with site.executor(recheck_nodes_s=0.1):
        ranks = await site.launch("train")
        kube.delete("ConfigMap", "")
        kube.remove(ranks[0])  # as the garbage collector would
        assert (await site.job_becomes("train", "ended")).outcome == "failed"
