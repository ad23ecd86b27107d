"""A NATS server that is cut off, and the errors of newer servers. The chaos run has the whole story."""

from dataclasses import replace

import anyio
import httpx
import pytest

from keelrack.events.errors import KeelrackError, Unavailable
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.lease import Lease
from keelrack.events.jetstream.reader import read_stream
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.workers.hosting.service import serve_monitoring
from tests.support.deployment import Deployment, nats_version
from tests.support.nats_cluster import three_servers
from tests.support.network import Network
from tests.support.services import background, eventually
from tests.support.tools import tool
from tests.workers.services.support import scheduler


@pytest.mark.timeout(300)
async def test_a_scheduler_whose_only_server_is_cut_off_is_not_ready(cluster_program, tmp_path):
    with Network() as network, Deployment(tmp_path, cluster_program, detour=network.link) as deployment:
        endpoint = replace(deployment.endpoint("scheduler"), url=deployment.url.split(",")[0])
        async with (
            background(serve_monitoring, "127.0.0.1", 0) as port,
            httpx.AsyncClient(trust_env=False, timeout=60) as http,
            scheduler(deployment.endpoint("scheduler")) as elsewhere,
            scheduler(endpoint) as standby,
        ):

            async def says(status):
                return (await http.get(f"http://127.0.0.1:{port}/readyz")).status_code == status

            await eventually(lambda: says(200))
            with network.cut("nats-1", ["nats-2", "nats-3"]):
                await eventually(lambda: standby.nc.is_connected and not standby.answers)
                await eventually(
                    lambda: elsewhere.answers and elsewhere.nc.connected_url.port != deployment.ports[0]
                )
                await eventually(lambda: standby.disconnects)
                assert await says(503)
                with pytest.raises(Unavailable):  # though a replica would tell what it last knew
                    await standby.once("look", lambda: standby.look("JOURNAL"))
            await eventually(lambda: says(200))


async def test_a_contested_write_is_lost_and_no_error(tmp_path):
    """From 2.11 a replicated stream answers 10164 while the winner's write is on its way."""
    with three_servers(tmp_path, tool("nats-server-newest")) as servers:
        async with connect(Endpoint(servers["n0"].url), patient=True) as cluster:
            await create_streams(cluster, StreamOptions())
            rivals = [Lease(cluster, "x") for _ in range(20)]
            async with anyio.create_task_group() as tasks:
                for rival in rivals:
                    tasks.start_soon(rival._write, 0, rival._me)
            assert sum(rival._revision > 0 for rival in rivals) <= 1
            assert (await cluster.info("LEASES")).state.last_seq == 1


async def test_a_reader_waits_while_a_stream_has_all_the_consumers_it_may(endpoint):
    async with connect(endpoint, patient=True) as cluster:
        await cluster.js.add_stream(name=cluster.stream("NOTICES"), subjects=["n"], max_consumers=1)
        await cluster.js.publish("n", b"news")

        async def read():
            async with read_stream(cluster, "NOTICES", 0) as reader:
                heard.extend(await reader.read())

        heard = []
        async with anyio.create_task_group() as tasks, read_stream(cluster, "NOTICES", 0):
            tasks.start_soon(read)
            await eventually(lambda: cluster.troubled_at > 0)
            assert not heard
        assert [each.body for each in heard] == [b"news"]


async def test_replicas_on_2_9_are_refused(nats_program, tmp_path):
    if nats_version(nats_program) >= (2, 10):
        pytest.skip("the nats-server under test is newer than 2.9")
    with three_servers(tmp_path, nats_program) as servers:
        async with connect(Endpoint(servers["n0"].url), patient=True) as cluster:
            with pytest.raises(KeelrackError, match=r"runs 2\.9\.\d+, whose replicas can lose"):
                await create_streams(cluster, StreamOptions())
