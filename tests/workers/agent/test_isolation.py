"""A node that is cut off ends its ranks, and an outage of NATS or of the executors ends none."""

import math
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest

from keelrack.events.schema import JobSubmitted, RackRegistered, Run
from keelrack.events.tasks import beside
from keelrack.workers.agent import isolation
from keelrack.workers.agent.protocol import ReportReceipt
from tests.support.agents import RUNNING_AS
from tests.support.ranks import is_alive, obedient, starts
from tests.support.services import eventually

GRACE_S = 4
RACKS = {"r1": "ab", "r2": "cd", "r3": "e"}
NODES = "".join(RACKS.values())


class Witnesses:
    """Leads each agent's questions to its witnesses over the site's network, and counts them."""

    def __init__(self, site, monkeypatch):
        self.site, self.asked, self.answered = site, Counter(), set()
        self._nodes, self._links, self._ask = {}, {}, isolation.testimony_of
        monkeypatch.setattr(isolation, "testimony_of", self._ask_by_link)

    async def start(self):
        """Give the rank's process on each node, once a job runs on them all."""
        site = self.site
        site.start_agents(NODES, stop_grace_s=3600)
        site.start_executor(grace_s=GRACE_S)
        self._nodes = {(await site.report_of(node)).report.witness_port: node for node in NODES}
        await site.publish(*(RackRegistered(rack=rack, nodes=tuple(nodes)) for rack, nodes in RACKS.items()))
        deaf = ("sh", "-c", 'trap "" TERM; exec "$@"', "sh", *obedient(site.folder))
        for node in NODES:
            await site.publish(JobSubmitted(job=node, on_node=node, run=Run(command=deaf)))
        await eventually(lambda: len(starts(site.folder)) == len(NODES) and self.asked.keys() == set(NODES))
        return {env["KEELRACK_NODE"]: env["pid"] for env in starts(site.folder)}

    async def outlast_the_limit(self, nodes):
        """Wait until these nodes have asked their witnesses, at most four, for longer than the grace."""
        before = self.asked.copy()
        await eventually(lambda: all(self.asked[node] > before[node] + 4 * 10 for node in nodes))

    async def _ask_by_link(self, address):
        ends = RUNNING_AS.get(), self._nodes[address[1]]
        if ends not in self._links:
            self._links[ends] = self.site.network.link(*ends, address[1])
        self.asked[ends[0]] += 1
        said = await self._ask(("127.0.0.1", self._links[ends]))
        self.answered.add(ends[0])
        return said


@pytest.fixture
def witnesses(wired_site, monkeypatch):
    return Witnesses(wired_site, monkeypatch)


def output(site, node):
    return "".join(log.read_text() for log in site.folder.glob(f"agents/{node}/jobs/*/*.log"))


@pytest.mark.parametrize(
    ("out_of_reach", "why"),
    [("cde", "and no other node could be reached"), ("", "though other nodes hear one")],
    ids=["a rack is cut off whole", "it has lost only NATS"],
)
async def test_a_node_that_is_cut_off_ends_its_ranks(witnesses, out_of_reach, why):
    site, pids = witnesses.site, await witnesses.start()
    await eventually(lambda: witnesses.answered == set(NODES))
    with site.network.cut("a", ["nats", *out_of_reach]), site.network.cut("b", ["nats", *out_of_reach]):
        await eventually(lambda: not is_alive(pids["a"]) and not is_alive(pids["b"]))
        await eventually(lambda: f"no executor was heard for 3.4 s, {why}" in output(site, "a"))
    assert all(is_alive(pids[node]) for node in "cde")


@pytest.mark.parametrize(
    "outage", ["NATS", "executors", "executors and the other agents", "most nodes' link"]
)
async def test_an_outage_ends_no_rank(witnesses, outage):
    site, pids = witnesses.site, await witnesses.start()
    await eventually(lambda: witnesses.answered == set(NODES))
    with ExitStack() as cuts:
        if outage.startswith("executors"):
            await site.stop("executor", *("abcd" if "agents" in outage else ""))
        else:
            cuts.enter_context(site.network.cut("nats", [*NODES, "executor"] if outage == "NATS" else "abe"))
        await witnesses.outlast_the_limit("e")
    assert all(map(is_alive, pids.values()))


async def test_a_receipt_from_before_the_executor_could_notice_a_mass_silence_proves_nothing(monkeypatch):
    alone, verdicts = isolation.Isolation(None), []

    async def witness(_):
        verdicts.append(alone.verdict)
        return isolation.Testimony(since_s=60, heard_ago_s=max(0.001, time.monotonic() - last_receipt_at))

    monkeypatch.setattr(isolation, "testimony_of", witness)
    receipt, last_receipt_at = ReportReceipt(1, fails_silent=True, witnesses=(("witness", 1),)), math.inf
    async with beside(partial(alone.consult_witnesses, lambda: True)):
        await eventually(lambda: alone.heard(receipt) or verdicts)
        last_receipt_at = time.monotonic() + 0.7  # of a grace of 1 s
        await eventually(lambda: len(verdicts) > 12)
        assert set(verdicts) == {None}
        last_receipt_at = math.inf
        await eventually(lambda: "though other nodes hear one" in (alone.verdict or ""))


async def test_witnesses_that_never_answered_prove_nothing_by_their_silence(witnesses):
    site = witnesses.site
    with site.network.cut("e", "abcd"):  # as a firewall would
        pids = await witnesses.start()
        await eventually(lambda: "a" in witnesses.answered)
        await site.stop("executor")
        await witnesses.outlast_the_limit("a")
    assert is_alive(pids["e"])


async def test_with_a_limit_of_its_own_an_agent_asks_no_witness_and_its_job_is_repaired_later(site):
    site.start_agents("a", isolation_limit_s=3)
    site.start_agents("bc")
    await site.publish(RackRegistered(rack="r", nodes=tuple("abc")))
    site.start_executor(grace_s=600)
    await site.run_job()
    pids = {env["KEELRACK_NODE"]: env["pid"] for env in starts(site.folder)}
    await site.reports_pass("a", 5)
    assert is_alive(pids["a"])

    await site.stop("executor")
    await eventually(lambda: "no executor was heard for 3 s, so the rank was killed" in output(site, "a"))
    await eventually(lambda: not is_alive(pids["a"]))
    assert is_alive(pids["b"])

    site.exit(0)
    site.start_executor(grace_s=600)
    await site.job_when(outcome="succeeded")
    assert await site.command_types() == ["place", "swap"]
