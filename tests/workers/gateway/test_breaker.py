"""A wrong alert rule, through gateways and the command line, on a real server."""

import json
from dataclasses import replace

import anyio
import pytest
from prometheus_client import REGISTRY

from keelrack.events.client import AsyncClient
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.events.schema import NodeFailed, NodeRecovered
from keelrack.replay.journal.rebuild import Until
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.support.command_line import CommandLine, rack
from tests.workers.gateway.test_gateway import gateway, post
from tests.workers.services.support import scheduler

RACKS = [rack(name) for name in ("r1", "r2", "r3")]
NODES = [node for each in RACKS for node in each.nodes]
HOOK = "/v1/webhooks/alertmanager"


def alerts(name, nodes, status="firing"):
    labels = [{"alertname": name, "node": node} for node in nodes]
    return {
        "status": status,
        "alerts": [{"labels": each, "startsAt": "2026-01-05T09:00:00Z"} for each in labels],
    }


async def down(cluster):
    return [node.node for each in (await ask_status(cluster)).racks for node in each.nodes if node.faults]


@pytest.fixture
async def fleet(scheduled):
    await publish_events(scheduled, RACKS)
    return scheduled


async def test_held_reports_outlive_the_gateway_and_wait_for_a_ruling(fleet, nats_server):
    async def keelrack(*args, **options):
        command_line = CommandLine(nats_server.url)
        return await anyio.to_thread.run_sync(lambda: command_line(*args, "--cluster", fleet.name, **options))

    async with gateway(fleet, token="right") as http, follow_notices(fleet, "alarm") as alarms:
        assert len((await post(http, HOOK, alerts("GpuLost", NODES), 202))["held"]) == 12
        assert await down(fleet) == []
        assert "alert/GpuLost" in (await anext(aiter(alarms))).notice.reason
        assert REGISTRY.get_sample_value("keelrack_health_held_reports") == 12
        await post(http, HOOK, alerts("NVLinkDown", NODES[:4]))
        assert await down(fleet) == NODES[:4]

    assert "alert/GpuLost: 12 nodes" in (await keelrack("breaker")).stdout
    async with gateway(fleet, token="right") as http:
        await post(http, HOOK, alerts("GpuLost", ["r2-n1"], "resolved"))
        await keelrack("breaker", "--confirm", "--node", "r2-n[1-2]")
        assert await down(fleet) == [*NODES[:4], "r2-n2"]
        assert len(json.loads((await keelrack("breaker", "--drop", "--json")).stdout)["dropped"]) == 10
        again = await post(http, HOOK, alerts("GpuLost", NODES[5:]))
        assert (again["held"], again["ignored"]) == ([], {"an operator has dropped this report": 6})

    log = "".join(
        f"Feb 03 08:00:00 {node} kernel: NVRM: Xid (PCI:0009:01:00): 79, gone\n" for node in NODES[4:]
    )
    assert "held 7 reports" in (await keelrack("health", "-", "--publish", input=log)).stderr
    assert await down(fleet) == [*NODES[:4], "r2-n2"]


async def test_an_all_clear_reaches_a_held_fault(fleet):
    event = {"checkName": "GpuMemWatch", "errorCode": ["DBE"], "isFatal": True}
    async with gateway(fleet, token="right") as http:
        await post(http, "/v1/webhooks/nvsentinel", [event | {"nodeName": node} for node in NODES], 202)
        clear = [{"checkName": "GpuMemWatch", "isHealthy": True, "nodeName": node} for node in NODES[1:]]
        await post(http, "/v1/webhooks/nvsentinel", clear)
    assert [each.event.node for each in await Breaker(fleet, print).held()] == NODES[:1]


async def test_intakes_that_race_count_together_and_lose_nothing(fleet):
    passed = []

    async def report(node):
        passed.extend((await Breaker(fleet, print).sift([NodeFailed(node=node, fault="xid/79/0")])).passed)

    async with anyio.create_task_group() as tasks:
        for node in NODES:
            tasks.start_soon(report, node)
    held = [each.event for each in await Breaker(fleet, print).held()]
    assert sorted(event.node for event in passed + held) == NODES
    assert 3 <= len(passed) <= 6


async def test_a_recovery_that_overtakes_a_confirmation_still_closes_its_fault(fleet):
    breaker = Breaker(fleet, print)
    await breaker.sift([NodeFailed(node=node, fault="xid/79/0") for node in NODES])
    seen = [each.event for each in await breaker.held()]
    await publish_events(fleet, (await breaker.sift([NodeRecovered(node=NODES[0], fault="xid/79/0")])).passed)
    async with AsyncClient.over(fleet) as client:
        await breaker.confirm(seen, client)
    assert await down(fleet) == NODES[1:]


async def test_a_held_node_keeps_its_job_and_gets_no_other_until_the_report_is_dropped(fleet):
    breaker = Breaker(fleet, print)
    async with AsyncClient.over(fleet) as client:
        await client.submit("old")
        placed = (await client.job("old")).slices
        await breaker.sift([NodeFailed(node=node, fault="xid/79/0") for node in NODES])
        await client.submit("new")
        assert [(await client.job(name)).slices for name in ("old", "new")] == [placed, ()] and placed
        (last,) = [each.event for each in await breaker.held() if each.event.node == NODES[-1]]
        await breaker.drop([last], client)
        assert (await client.job("new")).slices[0].nodes == (NODES[-1],)


@pytest.mark.parametrize("since", [None, Until(seq=8)])
async def test_a_restore_keeps_what_is_held(fleet, tmp_path, since):
    storm = [NodeFailed(source="s", id=node, node=node, fault="xid/79/0", reason="gone") for node in NODES]
    await Breaker(fleet, print).sift(storm)
    await ask_status(fleet)
    await export_journal(fleet, tmp_path / "saved.jsonl", since=since)
    async with connect(replace(fleet.endpoint, cluster=f"{fleet.name}-restored")) as restored:
        await restore_journal(restored, tmp_path / "saved.jsonl", StreamOptions())
        async with scheduler(restored.endpoint):
            assert [each.event for each in await Breaker(restored, print).held()] == storm
            assert (await Breaker(restored, print).sift(storm[:1])).held == storm[:1]


async def test_what_is_not_understood_is_counted(fleet):
    def counted():
        return REGISTRY.get_sample_value("keelrack_health_ignored_reports_total", {"understood": "no"}) or 0

    before = counted()
    async with gateway(fleet, token="right") as http:
        await post(http, HOOK, alerts("GpuSomethingNew", NODES))
    assert counted() - before == 12
