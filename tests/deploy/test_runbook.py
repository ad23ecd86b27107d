"""The runbook's procedures on the NATS servers, and the metrics that tell when they are needed."""

import shutil
import signal
import ssl

import pytest

from keelrack.events.errors import Denied
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.schema import JobSubmitted
from tests.support.deployment import configure
from tests.support.processes import free_port, get, wait_until
from tests.support.services import eventually


@pytest.fixture
def metric(deployment, processes):
    """Starts a scheduler, and reads its metrics."""
    port = free_port()
    processes.env |= deployment.env("scheduler")
    processes.start("scheduler", "--metrics-port", port).wait_for("leading")
    processes.env |= deployment.env("operator")

    def read(name):
        page = get(port, "/metrics").text
        return float(page.partition(f"\nkeelrack_{name} ")[2].split()[0])

    yield read
    processes.stop_all()


def test_servers_are_replaced_one_by_one_and_the_journal_stays(deployment, processes, metric):
    processes.run("submit", "--name", "kept")
    for server in deployment.servers[:2]:
        server.kill()
        wait_until(lambda: metric("replicas_behind") == 1)
        shutil.rmtree(server.log.parent / "jetstream")
        server.start()
        wait_until(lambda: deployment.healthy() and metric("replicas_behind") == 0)
    last = deployment.servers[2]
    last.send(signal.SIGUSR2)  # as its unit stops it
    assert last.process.wait(150) == 0
    processes.run("submit", "--name", "new")
    assert '"kept"' in processes.run("export").stdout


def test_a_leader_without_a_quorum_of_servers_does_not_count_as_one(deployment, metric):
    assert metric("leader") == 1
    for server in deployment.servers[:2]:
        server.kill()
    wait_until(lambda: metric("leader") == 0)
    deployment.servers[0].start()
    wait_until(lambda: metric("leader") == 1)


async def test_a_reload_takes_up_a_new_password_and_a_new_certificate(deployment, metric):
    old, site = deployment.endpoint("job-publisher"), deployment.directory
    renewed = [site / server.name / "server.pem" for server in deployment.servers]
    for path in (site / "private" / "job-publisher.password", *renewed):
        path.unlink()
    assert configure(site, *["127.0.0.1"] * 3, "--cluster", "prod").returncode == 0
    for server in deployment.servers:
        server.send(signal.SIGHUP)
    await eventually(
        lambda: all("Reloaded server configuration" in each.output for each in deployment.servers)
    )

    with pytest.raises(Denied):
        async with connect(old):
            pass
    async with connect(deployment.endpoint("job-publisher")) as cluster:
        assert await publish_event(cluster, JobSubmitted(job="a")) == 1
        shown = cluster.nc._transport._io_writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    assert shown in [ssl.PEM_cert_to_DER_cert(path.read_text()) for path in renewed]
