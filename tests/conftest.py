"""Fixtures that tests of every area use."""

import os
from pathlib import Path

import pytest
import structlog

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.workers.hosting.embedded.binary import find_nats_server
from keelrack.workers.hosting.embedded.server import embedded_server
from tests.support.deployment import nats_version
from tests.support.processes import Processes
from tests.support.services import background
from tests.support.tools import tool


@pytest.fixture
def shared():
    """The folder of public traces and samples beside the checkout, which is no part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the public traces and samples are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """No test may reach the cluster, or read the tokens, of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("URL", "CLUSTER", "USER", "PASSWORD", "TOKEN", "CREDS", "NKEY", "DIR", "METRICS_PORT"):
            patch.delenv(f"KEELRACK_{name}", raising=False)
        patch.delenv("KEELRACK_OWNER", raising=False)
        for name in [name for name in os.environ if name.startswith("KEELRACK_TLS_")]:
            patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each process compiles the package again
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("KEELRACK_ALLOW_ROOT", "1")  # CI runs as root
        patch.setenv("SLURM_CONF", os.devnull)  # or a real Slurm would ask DNS for a controller
        yield


@pytest.fixture(autouse=True)
def _own_logging():
    """A command that runs in this process sets the level of its log, which must not outlast the test."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def nats_program():
    return find_nats_server()


@pytest.fixture(scope="session")
def cluster_program(nats_program):
    """The server under test, unless it is too old to hold replicas."""
    return nats_program if nats_version(nats_program) >= (2, 10) else tool("nats-server")


@pytest.fixture
def nats_server(nats_program, tmp_path_factory):
    """A real, empty nats-server of this test's own, with `url` and `port`."""
    with embedded_server(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def endpoint(nats_server):
    return Endpoint(nats_server.url)


@pytest.fixture
async def cluster(endpoint):
    """A connection to a cluster that has its streams and no services."""
    async with connect(endpoint) as connection:
        await create_streams(connection, StreamOptions())
        yield connection


@pytest.fixture
async def scheduled(endpoint):
    """A connection to a real cluster with a leading scheduler and no executor."""
    from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler

    async with (
        connect(endpoint) as connection,
        connect(endpoint, patient=True) as services,
        background(run_scheduler, services, SchedulerOptions()),
    ):
        yield connection


@pytest.fixture
async def simulated(endpoint):
    """A connection to a simulated cluster with a leading scheduler and the simulated executor."""
    from keelrack.workers.executor.service import serve_executor
    from keelrack.workers.executor.simulated import open_simulated
    from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler

    async with (
        connect(endpoint) as connection,
        connect(endpoint, patient=True) as services,
        background(run_scheduler, services, SchedulerOptions(StreamOptions(simulated=True))),
        background(serve_executor, services, open_simulated),
    ):
        yield connection


@pytest.fixture
def processes(tmp_path):
    """Runs `keelrack` commands as real processes, and ends those that are left."""
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def live(processes, nats_server):
    """`processes`, with a scheduler and the simulated executor running and KEELRACK_URL set for them."""
    processes.env["KEELRACK_URL"] = nats_server.url
    scheduler = processes.start("scheduler", "--simulated")
    executor = processes.start("executor", "--executor", "simulated")
    scheduler.wait_for("leading")
    executor.wait_for("executing")
    yield processes
    processes.stop_all()


def pytest_make_parametrize_id(val, argname):
    """Bytes can hold a time, as gzip's do, and every parallel worker must name the tests alike."""
    return argname if isinstance(val, bytes) else None
