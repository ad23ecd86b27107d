"""Real processes as ranks, with the pods' own hooks: recovery, warnings, checkpoints, hangs and output."""

import json
import sys
import time

import anyio
import pytest
from msgspec.structs import replace

from keelrack.events.schema import (
    CommandSucceeded,
    JobCancelled,
    JobCheckpointed,
    JobCompleted,
    JobEnded,
    JobProgressed,
    JobUpdated,
    NodeCordoned,
    Run,
    Swap,
)
from keelrack.workers.intake.sbatch.reader import read_script
from keelrack.workers.kubernetes import hooks, listener
from keelrack.workers.kubernetes.options import KubernetesOptions
from tests.support.kubernetes import DEPLOY, environment, node_of, uids
from tests.support.processes import free_port
from tests.support.services import eventually

# The rank's first process is a shell that passes no signal on, as a script round torchrun is.
# The arguments are the signal, and the seconds that a save takes.
SAVER = """
trap : USR1 TERM
sh -c '
  save() {
    cat "$KEELRACK_STOP_FILE"; sleep $1; touch "$KEELRACK_CHECKPOINT_FILE"; echo saved; sleep 1; exit
  }
  trap "save $1" "$0"
  echo training
  while :; do sleep 0.1; done' "$0" "$1"
"""


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    """The stand-in kubelets probe more often than real ones, and the executor keeps up with them."""
    monkeypatch.setattr(hooks, "_PROBE_EVERY_S", 3)
    monkeypatch.setattr(listener, "_LIMIT_EVERY_S", 0)


def script(text, *arguments, **fields):
    return Run(image="x", command=("sh", "-c", text, *arguments), **fields)


async def started(site, kubelets, job, nodes, run, words, **fields):
    await site.submit(job, nodes, run=run, **fields)
    ranks = await site.ranks(job, nodes)
    await eventually(lambda: all(words in kubelets.output(pod) for pod in ranks.values()))
    await site.job_becomes(job, "running")
    return ranks


async def confirmed_swap(site):
    [swap] = await eventually(lambda: site.decisions(Swap))
    return (await eventually(lambda: site.confirmations(swap.generation)))[0]


async def test_a_job_that_states_no_recovery_starts_again_whole(site, kube, kubelets):
    kubelets.add_rack("a", 3)
    async with site.executor():
        run = script("trap '' TERM; echo waiting; sleep 600", stop_grace_s=600)
        before = await started(site, kubelets, "train", 2, run, "waiting")
        kubelets.lose(node_of(before[0]))
        assert (await confirmed_swap(site)).restarted is True
        after = kube.ranks("train")
        assert node_of(after[1]) == node_of(before[1]) and uids(after)[1] != uids(before)[1]
        assert environment(after[1])["PET_MASTER_ADDR"] != environment(before[1])["PET_MASTER_ADDR"]
        assert kubelets.stop_file(before[1])["grace_s"] == 2  # it could not have saved


async def test_the_hot_swap_example_keeps_its_survivor(site, kube, kubelets):
    kubelets.add_rack("a", 3)
    command = (sys.executable, str(DEPLOY.parent / "examples" / "hot_swap.py"), "--steps", "100000")
    run = Run(image="x", command=command, env={"PET_MASTER_PORT": str(free_port() - 100)})
    async with site.executor():
        before = await started(site, kubelets, "train", 2, run, "step 20", recovery="hot")
        kubelets.lose(node_of(before[0]))
        assert (await confirmed_swap(site)).restarted is False
        after = kube.ranks("train")
        assert uids(after)[1] == uids(before)[1]
        await eventually(lambda: "from the others" in kubelets.output(after[0]))


async def test_a_drain_warns_the_job_and_waits_for_a_save_that_outlasts_the_command_timeout(
    site, kube, kubelets
):
    kubelets.add_rack("a", 3)
    await site.set_policy(command_timeout_s=4)
    async with site.executor(warning_s=2):
        run = script(SAVER, "USR1", "3", stop_signal="USR1", stop_grace_s=120)
        before = await started(site, kubelets, "train", 2, run, "training", recovery="restart")
        assert before[0]["spec"]["terminationGracePeriodSeconds"] == 120
        assert environment(before[0])["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "120"
        await site.publish(NodeCordoned(node=node_of(before[1]), drain=True))
        confirmation = await confirmed_swap(site)
        for pod in before.values():
            assert '"reason":"drain"' in kubelets.output(pod) and "saved" in kubelets.output(pod)
            assert time.time() < kubelets.stop_file(pod)["deadline"] < time.time() + 120
        events = await site.events(JobCheckpointed | CommandSucceeded | JobCompleted)
        assert confirmation.restarted and isinstance(events[events.index(confirmation) - 1], JobCheckpointed)


async def test_each_rank_is_warned_once_of_a_limit_that_has_changed_and_may_then_succeed(
    site, kube, kubelets, tmp_path
):
    kubelets.add_rack("a", 2)
    text = f"""
        trap 'echo warned' USR2
        sleep 600 & echo training
        until [ -e {tmp_path}/saved ]; do sleep 0.1; done
        kill $!; wait $!; echo "child $?"
    """
    async with site.executor():
        run = script(text, warn_signal="USR2", warn_before_s=3600)
        ranks = await started(site, kubelets, "train", 2, run, "training", time_limit_s=7200)

        async def two_more_probes():
            for _ in range(2):
                now_s = time.time()
                await eventually(lambda at_s=now_s: min(each.probed_s for each in local) > at_s)

        local = [kubelets.of(pod) for pod in ranks.values()]
        files = [each.root / "etc/keelrack-stop/warn-at" for each in local]
        await eventually(lambda: all(file.read_text() for file in files))
        limit_s = (await site.job("train")).placed_ms / 1000 + 7200
        assert all(3600 <= limit_s - int(file.read_text()) <= 3606 for file in files)
        await two_more_probes()
        assert not any("warned" in each.text() for each in local)

        ran_s = int(time.time() - limit_s + 7200)
        await site.publish(JobUpdated(job="train", time_limit_s=3600 + ran_s))
        await eventually(lambda: all("warned" in each.text() for each in local))
        await two_more_probes()
        (tmp_path / "saved").touch()
        assert (await eventually(lambda: site.decisions(JobEnded)))[0].outcome == "succeeded"
        for each in local:  # the child lived until the script ended it with TERM
            assert each.text().count("warned") == 1 and "child 143" in each.text()


async def test_a_script_runs_once_and_its_steps_reach_both_pods(site, kube, kubelets, tmp_path):
    kubelets.add_rack("a", 2)
    text = f"""#!/bin/bash
#SBATCH --nodes=2 --signal=B:USR1@3600
        trap 'warned=yes' USR1
        cd {tmp_path}
        echo script >>ran
        srun sh -c 'sleep $SLURM_PROCID; echo "$SLURM_PROCID $KEELRACK_NODE" >shard-$SLURM_PROCID'
        cat shard-* >merged
        srun -N1 -n1 sh -c 'exit 3'; echo "step $?" >>ran
        echo waiting; until [ -n "$warned" ] && [ -e go ]; do sleep 0.1; done
        srun --label echo saved
    """.replace("\n        ", "\n")
    run = replace(read_script(text, "train.sbatch").run, image="x", stop_grace_s=30)
    async with site.executor():
        await site.submit("train", 2, run=run, time_limit_s=7200)
        ranks = await site.ranks("train", 2)
        await eventually(lambda: "waiting" in kubelets.output(ranks[0]))
        ran_s = int(time.time() - (await site.job("train")).placed_ms / 1000)
        await site.publish(JobUpdated(job="train", time_limit_s=3602 + ran_s))
        marks = [kubelets.of(pod).root / "run/keelrack/.warned" for pod in ranks.values()]
        await eventually(lambda: all(mark.exists() for mark in marks))
        (tmp_path / "go").touch()
        [end] = await eventually(lambda: site.events(JobCompleted))
        assert end.outcome == "succeeded", kubelets.output(ranks[0])
        assert (tmp_path / "ran").read_text() == "script\nstep 3\n"
        assert (tmp_path / "merged").read_text() == f"0 {node_of(ranks[0])}\n1 {node_of(ranks[1])}\n"
        assert {"0: saved", "1: saved"} <= set(kubelets.output(ranks[0]).splitlines())


@pytest.mark.parametrize(
    ("settings", "dead_node_s", "reported"),
    [
        ({}, KubernetesOptions().dead_node_s, False),
        ({"failure_grace_s": 0}, KubernetesOptions().dead_node_s, False),
        ({}, 0, True),  # Kubernetes is slower than the executor's patience, and the default grace remains
    ],
)
async def test_a_crash_does_not_fail_a_job_while_a_peers_node_is_dead_and_kubernetes_has_yet_to_notice(
    site, kube, kubelets, tmp_path, settings, dead_node_s, reported
):
    kubelets.add_rack("a", 4)
    if settings:
        await site.set_policy(**settings)
    async with site.executor(dead_node_s=dead_node_s, warning_s=0):
        run = script(f"echo training; until rm {tmp_path}/crash 2>/dev/null; do sleep 0.1; done; exit 1")
        before = await started(site, kubelets, "train", 2, run, "training")
        kubelets.silent.add(node_of(before[0]))
        await eventually(lambda: kubelets.of(before[0]).ended)
        (tmp_path / "crash").touch()
        await eventually(lambda: json.loads(kube.items("ConfigMap")[0]["data"]["record.json"])["doubted_s"])
        if reported:
            await site.first_event(JobCompleted)
        kube.set_conditions(node_of(before[0]), Ready="Unknown")
        await confirmed_swap(site)
        assert bool(await site.events(JobCompleted)) == reported
        assert (await site.job("train")).state == "running" and not await site.decisions(JobEnded)


async def test_a_checkpoint_from_long_ago_is_not_reported_as_fresh(site, kube, kubelets):
    kubelets.add_rack("a", 2)
    async with site.executor():
        for job, when in (("old", "-d '10 minutes ago'"), ("new", "")):
            run = script(f'touch {when} "$KEELRACK_CHECKPOINT_FILE"; sleep 600')
            [pod] = (await started(site, kubelets, job, 1, run, "checkpoint=")).values()
            await eventually(lambda pod=pod: kubelets.of(pod).ready)
        assert [event.job for event in await eventually(lambda: site.events(JobCheckpointed))] == ["new"]


async def test_a_pod_that_somebody_else_deletes_gets_a_stop_file_too(site, kube, kubelets):
    kubelets.add_rack("a", 1)
    name = r'a "job\n" $(HOME)'
    async with site.executor():
        [pod] = (await started(site, kubelets, name, 1, script(SAVER, "TERM", "0"), "training")).values()
        kube.delete("Pod", pod["metadata"]["name"])
        await eventually(lambda: "saved" in kubelets.output(pod))
        request = kubelets.stop_file(pod)
        assert (request["job"], request["reason"], request["signal"]) == (name, "evicted", "TERM")
        assert time.time() - 60 < request["deadline"] < time.time() + 30


async def test_checkpoints_and_progress_are_reported_and_only_jobs_that_stall_are_hung(site, kube, kubelets):
    kubelets.add_rack("a", 6)
    await site.set_policy(failure_grace_s=3600)
    limits = {"hang_after_s": 8, "hang_start_s": 60}
    beat = 'touch "$KEELRACK_HEARTBEAT_FILE"'
    noise = "while :; do echo noise; sleep 0.5; done"
    jobs = {
        "prints": script(f'touch "$KEELRACK_CHECKPOINT_FILE"; {noise}', **limits),
        "beats": script(f"while :; do {beat}; sleep 0.5; done", progress="heartbeat", **limits),
        "falls-silent": script("sleep 3; echo step; sleep 600", **limits),
        "stops-beating": script(f"sleep 3; {beat}; {noise}", progress="heartbeat", **limits),
        "stops-matching": script(f"sleep 3; echo step 1; {noise}", progress_pattern=r"^step \d", **limits),
        "never-begins": script("sleep 600", hang_after_s=8, hang_start_s=3),
    }
    async with site.executor():
        for job, run in jobs.items():
            await site.submit(job, run=run)

        async def hung():
            reasons = {event.job: event.reason for event in await site.events(JobCompleted)}
            return len(reasons) >= 4 and reasons

        # On a slow machine a job's one sign comes before its start is confirmed, and `hang_start_s` applies.
        reasons = await eventually(hung, timeout_s=180)
        assert reasons.keys() == jobs.keys() - {"prints", "beats"}
        assert all(reason.startswith("hung: no progress") for reason in reasons.values())
        assert {"prints", "beats"} <= {event.job for event in await site.events(JobProgressed)}
        assert [event.job for event in await site.events(JobCheckpointed)] == ["prints"]


async def test_logs_show_pods_and_the_ranks_that_died(site, kube, kubelets, processes, nats_server):
    async def logs(*arguments, code=0):
        url = ("--url", nats_server.url)
        return await anyio.to_thread.run_sync(lambda: processes.run("logs", *arguments, *url, code=code))

    kubelets.add_rack("a", 4)
    await site.set_policy(failure_grace_s=0)
    async with site.executor():
        run = script('touch "$KEELRACK_CHECKPOINT_FILE"; seq 40000; echo "I am $KEELRACK_RANK"; sleep 600')
        ranks = await started(site, kubelets, "train", 2, run, "checkpoint=", recovery="hot")
        await eventually(lambda: all("I am" in kubelets.output(pod) for pod in ranks.values()))
        expected = [*map(str, range(1, 40001)), "I am 1"]
        assert (await logs("train", "--rank", "1")).stdout.splitlines() == expected

        kubelets.lose(node_of(ranks[1]))
        await confirmed_swap(site)
        shown = await logs("train", "--tail", "2")
        assert f"[0 {node_of(ranks[0])}] I am 0" in shown.stdout
        assert f"rank 1 on {node_of(ranks[1])}: the output cannot be read" in shown.stderr
        await site.publish(JobCancelled(job="train"))

        await site.submit("crash", run=script("sleep 2; echo out of memory; sleep 1; exit 3"))
        await site.job_becomes("crash", "running")
        assert (await logs("crash", "--follow")).stdout == "out of memory\n"
        assert not kube.pods("crash")
        shown = await logs("crash")
        assert shown.stdout == "out of memory\n" and "exit code 3" in shown.stderr
        assert "no agent or pod has" in (await logs("unknown", code=1)).stderr
