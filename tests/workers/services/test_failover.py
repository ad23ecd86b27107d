"""Schedulers as real processes that are killed and frozen, and a NATS cluster that loses a server."""

import signal

import anyio
import anyio.to_thread
import pytest
from prometheus_client import REGISTRY

from keelrack.events.errors import Fenced
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.lease import LEASE_S, Lease
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.events.schema import JobStarted, JobSubmitted
from keelrack.workers.executor.service import serve_executor
from keelrack.workers.executor.simulated import open_simulated
from tests.support.nats_cluster import three_servers
from tests.support.services import background, eventually, journal_records
from tests.workers.services.support import (
    confirm,
    job,
    kinds,
    rack,
    record_of,
    records,
    scheduler,
    send,
    settings,
    stored,
    take,
)


async def start_scheduler(processes, endpoint, state):
    process = processes.start("scheduler", "--url", endpoint.url)
    await anyio.to_thread.run_sync(process.wait_for, state)
    return process


async def test_a_standby_carries_on_after_a_kill_and_times_out_no_job(processes, endpoint, cluster):
    first = await start_scheduler(processes, endpoint, "leading")
    second = await start_scheduler(processes, endpoint, "standing by")
    await send(cluster, settings(command_timeout_s=2), rack(), job("a"))
    place = await take(cluster)
    first.kill()
    await send(cluster, confirm(place), job("b"))

    assert await take(cluster) == place
    assert (await take(cluster))["job"] == "b"
    assert kinds(await records(cluster, 6))[2:6] == [
        "job.submitted",
        "scheduler.resumed",
        "command.succeeded",
        "job.submitted",
    ]
    assert second.stop() == 0


async def test_a_frozen_leader_that_wakes_writes_and_sends_nothing(processes, endpoint, cluster):
    first = await start_scheduler(processes, endpoint, "leading")
    await send(cluster, rack())
    await records(cluster, 1)
    first.send_signal(signal.SIGSTOP)
    await send(cluster, job("a"))  # it lies in the frozen leader's socket, too
    async with scheduler(endpoint):
        await send(cluster, confirm(await take(cluster)))
        await record_of(cluster, "job_started")
        journal = (await cluster.info("JOURNAL")).state.last_seq

        first.send_signal(signal.SIGCONT)
        await anyio.to_thread.run_sync(first.wait_for, "standing by")
        assert (await cluster.info("JOURNAL")).state.last_seq == journal
        assert await stored(cluster, "COMMANDS") == []
    await send(cluster, job("b"))
    assert (await take(cluster))["generation"] == 2


async def test_a_lone_leader_that_was_frozen_gives_timeouts_a_fresh_start(processes, endpoint, cluster):
    alone = await start_scheduler(processes, endpoint, "leading")
    await send(cluster, settings(command_timeout_s=2), rack(), job("a"))
    await take(cluster)
    alone.send_signal(signal.SIGSTOP)
    await anyio.sleep(LEASE_S + 0.1)
    alone.send_signal(signal.SIGCONT)
    resumed, tick = (await records(cluster, 5))[3:5]
    assert kinds([resumed, tick]) == ["scheduler.resumed", "clock.ticked"]
    assert tick.time_ms - resumed.time_ms >= 2_000


async def test_a_lease_has_one_holder_who_is_told_when_it_is_lost(cluster):
    first, second = Lease(cluster, "x"), Lease(cluster, "x")
    async with Lease(cluster, "another").hold():
        with pytest.raises(Fenced):
            async with first.hold():
                with anyio.move_on_after(0.7):
                    await second.acquire()
                assert first.held and not second.held
                await second.acquire(seize=True)
                await anyio.sleep_forever()
    assert not first.held


async def test_replicated_streams_outlive_the_server_that_leads_the_journal(cluster_program, tmp_path):
    with three_servers(tmp_path, cluster_program) as servers:
        endpoint = Endpoint(",".join(server.url for server in servers.values()))
        async with (
            scheduler(endpoint, streams=StreamOptions(simulated=True)) as services,
            background(serve_executor, services, open_simulated),
            connect(endpoint, patient=True) as cluster,
        ):
            await send(cluster, rack(size=40))
            journal = await cluster.info("JOURNAL")
            assert journal.config.num_replicas == 3
            for number in range(40):
                await publish_event(cluster, JobSubmitted(job=f"j{number}"))
                if number == 20:
                    servers[journal.cluster.leader].process.kill()

            async def all_started():
                found = await journal_records(cluster)
                started = {
                    each.job for record in found for each in record.decisions if isinstance(each, JobStarted)
                }
                return found if len(started) == 40 else None

            found = await eventually(all_started, 120)
            submitted = [record.event.job for record in found if isinstance(record.event, JobSubmitted)]
            await eventually(lambda: REGISTRY.get_sample_value("keelrack_replicas_behind") == 1)
            assert submitted == [f"j{number}" for number in range(40)]
