"""A site's prolog, epilog and health check, as real programs under real agents."""

import pytest
from anyio.to_thread import run_sync

from keelrack.events.jetstream.queries import ask_rack
from keelrack.events.schema import JobCancelled, JobSubmitted, NodeFailed, NodeRecovered, RackRegistered, Run
from tests.support.deployment import DEPLOY
from tests.support.ranks import is_alive, obedient, starts
from tests.support.services import eventually

# It notes its call, waits while the file hold.<hook>.<node> exists, and fails if fail.<hook>.<node> does.
_HOOK = """#!/bin/sh
cd "$(dirname "$0")"
echo $$ > "pid.$KEELRACK_HOOK.$KEELRACK_NODE"
env > "env.$KEELRACK_HOOK.$KEELRACK_NODE"
echo "$KEELRACK_HOOK" $KEELRACK_JOB $KEELRACK_EXIT_CODE >> "calls.$KEELRACK_NODE"
while [ -e "hold.$KEELRACK_HOOK.$KEELRACK_NODE" ]; do sleep 0.05; done
if [ -e "fail.$KEELRACK_HOOK.$KEELRACK_NODE" ]; then echo looking; echo GPU 2 is bad >&2; exit 3; fi
"""


class Rack:
    def __init__(self, site):
        self.site, self.folder = site, site.folder / "site hooks"
        self.folder.mkdir()
        self.program = self.folder / "hook"
        self.program.write_text(_HOOK)
        self.program.chmod(0o755)

    async def open(self, nodes, *kinds, interval_s=3600, limit_s=600, grace_s=600):
        self.hooks = dict.fromkeys(kinds, self.program) | {"health_interval_s": interval_s}
        self.hooks["epilog_limit_s"] = limit_s
        self.site.start_agents(nodes, **self.hooks)
        await self.site.publish(RackRegistered(rack="r", nodes=tuple(nodes)))
        self.site.start_executor(grace_s=grace_s)

    def set(self, *names):
        for name in names:
            (self.folder / name).touch()

    def unset(self, *names):
        for name in names:
            (self.folder / name).unlink()

    def calls(self, node):
        path = self.folder / f"calls.{node}"
        return path.read_text().splitlines() if path.exists() else []

    async def called(self, node, call, times=1):
        await eventually(lambda: self.calls(node).count(call) >= times)

    def told(self, hook, node):
        lines = (self.folder / f"env.{hook}.{node}").read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    async def faults(self, node):
        rack = await ask_rack(self.site.cluster, node=node)
        return rack and {fault for each in rack.nodes if each.node == node for fault in each.faults}

    async def faults_become(self, node, *faults):
        async def probe():
            return await self.faults(node) == set(faults)

        await eventually(probe)

    async def reasons(self):
        return {(each.node, each.reason) for each in await self.site.events("node.failed")}

    async def submit(self, job="j", **run):
        await self.site.publish(JobSubmitted(job=job, run=Run(command=obedient(self.site.folder), **run)))


@pytest.fixture
def rack(site):
    return Rack(site)


async def test_a_rank_runs_between_its_prolog_and_its_epilog_though_the_agent_restarts(site, rack):
    rack.set("hold.prolog.a", "hold.epilog.a")
    await rack.open("a", "prolog", "epilog")
    await rack.submit(env={"LD_PRELOAD": "", "MINE": "1"})
    await rack.called("a", "prolog j")
    await site.stop("a")
    site.start_agents("a", **rack.hooks)
    assert await site.is_held_back("a")
    told = rack.told("prolog", "a")
    assert (told["KEELRACK_GPUS"], told["KEELRACK_BUSY"], "MINE" in told) == ("0,1,2,3", "0", False)

    rack.unset("hold.prolog.a")
    await site.started(1)
    site.exit(0, rank=0)
    await site.job_when(outcome="succeeded")
    await rack.submit()  # of the same name
    await rack.called("a", "epilog j 0")
    assert await site.is_held_back("a")
    rack.unset("hold.epilog.a")
    await site.started(2)
    await site.publish(JobCancelled(job="j"))
    await rack.called("a", "epilog j")
    assert rack.calls("a") == ["prolog j", "epilog j 0", "prolog j", "epilog j"]
    assert await rack.reasons() == set()


async def test_a_failing_prolog_faults_its_node_and_the_job_runs_elsewhere(site, rack):
    rack.set("fail.prolog.a")
    await rack.open("abc", "prolog", "epilog")
    await site.publish(JobSubmitted(job="j", nodes=2, run=Run(command=obedient(site.folder))))
    await rack.called("a", "epilog j")
    site.exit(0)
    await site.job_when(outcome="succeeded")
    assert {env["KEELRACK_NODE"] for env in starts(site.folder)} == {"b", "c"}
    assert await rack.reasons() == {("a", "the prolog for job 'j' exited with 3: GPU 2 is bad")}
    assert await rack.faults("a") == {"hook"}


async def test_an_epilog_past_its_limit_is_ended_and_tried_again_until_it_passes(site, rack):
    rack.set("hold.epilog.a")
    await rack.open("a", "epilog", limit_s=3, interval_s=0.2)
    site.exit(0)
    await rack.submit()
    await rack.called("a", "epilog j 0")
    first = int((rack.folder / "pid.epilog.a").read_text())
    await rack.faults_become("a", "hook")
    assert not is_alive(first)
    assert await rack.reasons() == {("a", "the epilog for job 'j' did not end within 3 s")}
    await rack.called("a", "epilog j 0", times=2)
    assert await rack.faults("a") == {"hook"}
    rack.unset("hold.epilog.a")
    await rack.faults_become("a")
    assert (await site.job_when(state="ended")).outcome == "succeeded"


async def test_a_spare_is_checked_while_it_waits_and_its_check_gives_way_to_a_swap(site, rack):
    await rack.open("abc", "health_check", interval_s=1)
    assert tuple(await site.run_job(nodes=2, recovery="hot")) == ("a", "b")
    rack.set("fail.check.c", "fail.admission.c")
    await rack.faults_become("c", "hook")
    assert await rack.reasons() == {("c", "the health check exited with 3: GPU 2 is bad")}
    rack.set("hold.check.c")
    checks = rack.calls("c").count("check")
    rack.unset("fail.check.c", "fail.admission.c")
    await rack.faults_become("c")
    await rack.called("c", "check", checks + 1)
    assert rack.told("check", "c")["KEELRACK_BUSY"] == "0"
    held = int((rack.folder / "pid.check.c").read_text())

    rack.set("fail.check.b", "fail.admission.b")
    assert (await site.started(3))[1]["KEELRACK_NODE"] == "c"
    assert not is_alive(held)
    assert rack.told("check", "b")["KEELRACK_BUSY"] == "1"
    assert await rack.faults("c") == set()
    assert await site.command_types() == ["place", "swap"]


@pytest.mark.parametrize("fault", ["xid", "silent"])
async def test_a_repaired_node_gets_no_work_until_it_has_passed_the_check(site, rack, processes, fault):
    await rack.open("a", "health_check", grace_s=4 if fault == "silent" else 600)
    await rack.called("a", "admission")
    await eventually(lambda: '"fit"' in (site.folder / "agents/a/hooks/state.json").read_text())
    rack.set("hold.admission.a", "hold.check.a")  # the routine check of a restarted agent must give way
    if fault == "silent":
        await site.stop("a")
        await rack.faults_become("a", "silent")
        await rack.submit()
        site.start_agents("a", **rack.hooks)
    else:
        await site.publish(NodeFailed(node="a", fault="xid"))
        await rack.faults_become("a", "xid", "unchecked")
        await rack.submit()
        assert rack.calls("a") == ["admission"]
        processes.env["KEELRACK_URL"] = site.cluster.endpoint.url
        await run_sync(processes.run, "uncordon", "a", "--clear-faults")
    await rack.called("a", "admission", times=2)
    await rack.faults_become("a", "unchecked")
    assert await site.command_types() == []
    rack.unset("hold.admission.a")
    await site.started(1)


async def test_closing_all_faults_at_once_does_not_skip_the_check(site, rack):
    await rack.open("a", "health_check")
    await site.publish(NodeFailed(node="a"))
    await rack.faults_become("a", "default", "unchecked")
    rack.set("hold.admission.a")
    await site.publish(NodeRecovered(node="a", fault="*"))
    await rack.submit()
    await site.job_when(state="starting")
    assert await site.is_held_back("a")
    rack.unset("hold.admission.a")
    await site.started(1)


def test_a_hook_that_cannot_be_run_is_refused_when_the_agent_starts(processes, tmp_path):
    (tmp_path / "prolog").touch()
    assert "is not executable" in processes.run("agent", "--prolog", tmp_path / "prolog", code=2).stderr


async def test_the_agents_options_name_hooks_and_the_example_gives_its_reason(site, rack, processes):
    processes.env |= {"KEELRACK_URL": site.cluster.endpoint.url, "IMEX_CHANNELS_DIR": str(rack.folder)}
    hooks = (
        "--prolog",
        DEPLOY / "hooks/imex-check",
        "--epilog",
        rack.program,
        "--health-check",
        rack.program,
    )
    processes.start("agent", "--node", "a", "--dir", site.folder / "a", "--pass-env", "IMEX_*", *hooks)
    await site.publish(RackRegistered(rack="r", nodes=("a",)))
    site.start_executor(grace_s=600)
    await rack.submit()
    await rack.faults_become("a", "hook")
    ((_, reason),) = await rack.reasons()
    assert reason.startswith(
        f"the prolog for job 'j' exited with 1: there is no IMEX channel in {rack.folder}"
    )
    await site.publish(JobCancelled(job="j"))  # it would wait here for a repair
    await rack.called("a", "epilog j")
    assert rack.calls("a") == ["admission", "epilog j"]
