"""Commands that come twice, late or out of order, to several executors and across restarts and outages."""

import json
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from keelrack.events.schema import JobCompleted, Place, Slice, Stop, Swap
from keelrack.workers.executor.protocol import CommandError, Superseded
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.audit import Audit
from tests.support.kubernetes import NAMESPACE, node_of, uids
from tests.support.kubernetes_site import RUN
from tests.support.services import eventually


def layout(*nodes):
    return (Slice("a", nodes),)


PLACE = Place(job="j", generation=5, restart_generation=5, reason="", slices=layout("a-n1", "a-n2"), run=RUN)
SWAP = Swap(
    job="j",
    generation=7,
    restart_generation=5,
    reason="",
    slices=layout("a-n1", "a-n3"),
    leaving=("a-n2",),
    failed="a-n2",
    replacement="a-n3",
    recovery="hot",
    run=RUN,
)
STOP = Stop(job="j", generation=9, reason="cancelled", slices=(), leaving=("a-n1", "a-n2", "a-n3"))


async def no_progress():
    pass


async def carry_out(kube, *pairs):
    """Hands each executor its command at once, plays the kubelets, and gives the superseded generations."""
    superseded = []

    async def execute(executor, command):
        try:
            await executor.execute(command, no_progress)
        except Superseded:
            superseded.append(command.generation)

    async def kubelets():
        while True:
            kube.remove(*kube.terminating())
            kube.start(*(pod for pod in kube.ranks("j").values() if pod["status"]["phase"] == "Pending"))
            await anyio.sleep(0.05)

    with anyio.fail_after(60):
        async with anyio.create_task_group() as background:
            background.start_soon(kubelets)
            async with anyio.create_task_group() as commands:
                for pair in pairs:
                    commands.start_soon(execute, *pair)
            background.cancel_scope.cancel()
    return superseded


@pytest.fixture
def by_hand(site, kube, monkeypatch):
    """Executors that take commands from the test, and do not mind that the scheduler knows of none."""

    async def none_unknown(*_):
        return {}

    monkeypatch.setattr(Audit, "unknown_pods", none_unknown)
    kube.add_rack("a", 3)
    return lambda **options: site.executor(takes_commands=False, **options)


async def test_a_repeated_or_late_command_changes_no_pod(by_hand, kube):
    async with by_hand() as executor:
        await carry_out(kube, (executor, PLACE))
        placed = uids(kube.ranks("j"))
        assert await carry_out(kube, (executor, PLACE)) == []
        assert uids(kube.ranks("j")) == placed

        await carry_out(kube, (executor, SWAP))
        swapped = uids(kube.ranks("j"))
        assert swapped[0] == placed[0] and swapped[1] != placed[1]
        assert await carry_out(kube, (executor, PLACE), (executor, SWAP)) == [5]
        assert uids(kube.ranks("j")) == swapped


async def test_a_job_that_a_released_executor_started_is_adopted_as_it_runs(by_hand, kube):
    for line in (Path(__file__).parent / "released" / "running-job.jsonl").read_text().splitlines():
        manifest = json.loads(line)
        kube.create({**manifest, "metadata": {**manifest["metadata"], "namespace": NAMESPACE}})
    kube.start(*kube.ranks("j").values())
    before = kube.ranks("j")
    async with by_hand() as executor:
        assert await carry_out(kube, (executor, PLACE)) == []
        assert kube.ranks("j") == before
        await carry_out(kube, (executor, SWAP))
        after = kube.ranks("j")
        assert node_of(after[1]) == "a-n3" and uids(after)[0] == uids(before)[0]
        assert after[0]["spec"]["subdomain"] == after[1]["spec"]["subdomain"]
        await carry_out(kube, (executor, STOP))
        assert not kube.items("Pod")


async def test_a_node_that_is_its_own_replacement_restarts_its_rank_once(by_hand, kube):
    again = replace(SWAP, slices=PLACE.slices, leaving=(), replacement="a-n2")
    async with by_hand() as executor:
        await carry_out(kube, (executor, PLACE))
        placed = uids(kube.ranks("j"))
        await carry_out(kube, (executor, again))
        restarted = uids(kube.ranks("j"))
        await carry_out(kube, (executor, again))
        assert uids(kube.ranks("j")) == restarted
        assert restarted[0] == placed[0] and restarted[1] != placed[1]


async def test_a_stop_is_remembered_across_a_restart_and_after_its_record_expires(by_hand, kube):
    async with by_hand() as executor:
        await carry_out(kube, (executor, STOP))
    async with by_hand() as executor:
        assert await carry_out(kube, (executor, PLACE)) == [5]
    async with by_hand(remember_s=0) as executor:
        await eventually(
            lambda: [k for m in kube.items("ConfigMap") for k in m["data"]] == ["forgotten-generation"]
        )
        assert await carry_out(kube, (executor, SWAP)) == [7]
    assert not kube.items("Pod")


async def test_executors_that_race_end_with_the_newest_layout(by_hand, kube):
    async with by_hand() as one, by_hand() as two:
        superseded = await carry_out(kube, (one, PLACE), (two, SWAP), (two, PLACE), (one, SWAP))
        assert 7 not in superseded
        await eventually(
            lambda: {r: node_of(p) for r, p in kube.ranks("j").items()} == {0: "a-n1", 1: "a-n3"}
        )
        kube.remove(*kube.terminating())
        assert len(kube.items("Pod")) == 2
        assert 9 not in await carry_out(kube, (one, SWAP), (two, STOP), (one, STOP))
        assert not kube.items("Pod")


async def test_a_pod_that_is_made_after_the_stop_has_no_permit_and_is_removed(by_hand, kube):
    def permitted(pod):
        [source] = [volume["configMap"] for volume in pod["spec"]["volumes"] if "configMap" in volume]
        [record] = [each for each in kube.items("ConfigMap") if each["metadata"]["name"] == source["name"]]
        return not source.get("optional") and all(item["key"] in record["data"] for item in source["items"])

    async with by_hand() as executor:
        await carry_out(kube, (executor, PLACE))
        pods = kube.ranks("j")
        assert permitted(pods[0]) and permitted(pods[1])
        await carry_out(kube, (executor, SWAP))
        assert permitted(pods[0]) and not permitted(pods[1])
        await carry_out(kube, (executor, STOP))
        assert not permitted(pods[0])

        metadata = {key: pods[0]["metadata"][key] for key in ("name", "namespace", "labels")}
        assert "nodeName" in pods[0]["spec"]  # or it would be gone at once, and not be seen terminating
        kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pods[0]["spec"]})
        await eventually(kube.terminating)


async def test_pods_that_are_not_its_own_are_never_touched(by_hand, kube):
    async with by_hand() as executor:
        await carry_out(kube, (executor, PLACE))
        ours = kube.ranks("j")[0]["metadata"]
        name, labels = ours["name"], ours["labels"]
        theirs = [
            kube.add_foreign_pod(f"{name}-debug", "a-n1", namespace=NAMESPACE, labels=labels),
            kube.add_foreign_pod(name, "a-n1", namespace="default", labels=labels),
            kube.add_foreign_pod("x", "a-n2", namespace=NAMESPACE, labels={**labels, names.CLUSTER: "other"}),
        ]
        await carry_out(kube, (executor, STOP))
        left = kube.items("Pod", namespace=None)
        assert sorted(map(str, (pod["metadata"] for pod in left))) == sorted(
            str(p["metadata"]) for p in theirs
        )


async def test_a_name_that_somebody_else_has_taken_fails_the_command(by_hand, kube):
    name = names.pod_name(names.key_of("default", "j"), 0, 5)
    kube.add_foreign_pod(name, "elsewhere", namespace=NAMESPACE)
    async with by_hand() as executor:
        with pytest.raises(CommandError, match="is not Keelrack's"):
            await executor.execute(PLACE, no_progress)
    assert not kube.terminating()


async def test_what_happened_while_it_was_away_is_made_up_for(site, kube):
    kube.add_rack("a", 5)
    async with site.executor():
        jobs = {job: (await site.launch(job))[0] for job in ("steady", "finishes", "deleted", "loses")}
    kube.finish(jobs["finishes"])
    kube.remove(jobs["deleted"])
    kube.set_conditions(node_of(jobs["loses"]), Ready="Unknown")
    async with site.executor():
        assert (await site.job_becomes("finishes", "ended")).outcome == "succeeded"
        assert node_of(await site.replacement("deleted", 0, jobs["deleted"])) == node_of(jobs["deleted"])
        assert node_of(await site.replacement("loses", 0, jobs["loses"])) != node_of(jobs["loses"])
        assert uids(kube.ranks("steady")) == uids({0: jobs["steady"]})
        assert [event.job for event in await site.events(JobCompleted)] == ["finishes"]


async def test_an_outage_of_the_api_server_stops_no_job_and_loses_no_command(site, kube, control_plane):
    kube.add_rack("a", 3)
    async with site.executor():
        steady = await site.launch("steady")
        control_plane.kill(control_plane.apiserver)
        try:
            await site.submit("late")
            await site.job_becomes("late", "starting")
        finally:
            await anyio.to_thread.run_sync(control_plane.start_apiserver)
        kube.start((await site.ranks("late", 1))[0])
        assert (await site.job_becomes("late", "running")).generation == 2
        assert uids(kube.ranks("steady")) == uids(steady)
        kube.set_unschedulable("a-n3")
        await site.node_becomes("a-n3", cordoned=True)
