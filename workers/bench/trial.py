"""A cluster of real agents on this machine, for real PyTorch jobs. Everything listens on loopback."""

import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio

from keelrack.events.client import AsyncClient
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.journal import follow_journal
from keelrack.events.schema import Command, RackRegistered, Record, type_of
from keelrack.workers.agent.executor import open_agents
from keelrack.workers.agent.silence import Silence
from keelrack.workers.bench.nodes import PATIENCE_S, Nodes, python
from keelrack.workers.history.status import read_status
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.stack import run_stack

TORCHRUN = python("keelrack.torch.trial.torchrun", "--local-addr", "127.0.0.1")
TORCHRUN_ON_EACH_NODE = (*TORCHRUN, "--standalone", "--nnodes", "1")
TRAINER = ("-m", "keelrack.torch.trial.trainer")
JOB_ENV = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
SILENCE_S = 20  # as for `keelrack executor`
_PORTS_A_NODE = 8


def require_torch() -> None:
    if find_spec("torch") is None:
        raise KeelrackError("this needs PyTorch; install it with `pip install '.[torch]'` in a clone")


class Trial(Nodes):
    """Nodes that each run an agent, and a client of their cluster."""

    def __init__(self, folder: Path, client: AsyncClient) -> None:
        super().__init__(folder)
        self.client = client

    async def submit(
        self, job: str, command: Sequence[str], env: Mapping[str, str] = {}, **fields: Any
    ) -> list[str]:
        """Give the job's nodes in rank order, once its ranks have been started."""
        await self.client.submit(job, command=command, env={**JOB_ENV, **env}, **fields)
        return await self.layout(job)

    async def layout(self, job: str, without: str | None = None) -> list[str]:
        """The job's nodes, once it runs and has left the node `without`."""

        async def probe() -> list[str] | None:
            status = await self.client.job(job)
            nodes = nodes_of(status.slices)
            return nodes if status.state == "running" and without not in nodes else None

        return await self.until(f"job {job} to run", probe)

    async def first_command(self, kind: type[Command]) -> float:
        """Wait for the first command of a kind, and give the time at which it was seen."""
        async with follow_journal(self.client.connection) as journal:
            with anyio.move_on_after(PATIENCE_S):
                while True:
                    records = [record for entry in await journal.read() for record in entry.records()]
                    if any(isinstance(each, kind) for record in records for each in record.decisions):
                        return time.time()
        raise KeelrackError(f"the scheduler issued no {type_of(kind)} within {PATIENCE_S} s")


@asynccontextmanager
async def open_trial(
    folder: Path,
    racks: Mapping[str, Sequence[str]],
    *options: str,
    silence_s: float = SILENCE_S,
    workers: int = 1,
) -> AsyncIterator[Trial]:
    """Start the services, and an agent with these `options` for each node. It has a GPU for each worker."""
    names = [node for rack in racks.values() for node in rack]
    options += ("--dir", ".", "--address", "127.0.0.1")
    options += ("--run-as", "root") if os.geteuid() == 0 else ()  # whoever owns the jobs
    # Most of so few nodes may be lost without the network being to blame.
    executor = partial(open_agents, silence=Silence(silence_s, mass_percent=100))
    async with run_stack(folder, executor) as cluster, AsyncClient.over(cluster, source="trial") as client:
        env = {"KEELRACK_URL": cluster.endpoint.url, "KEELRACK_TOKEN": cluster.endpoint.token or ""}
        with Trial(folder / "nodes", client) as trial:
            for node, port in zip(names, free_ports(len(names)), strict=True):
                # Each has ports of its own, as a frozen node keeps those that it had.
                argv = python("keelrack", "agent", "--node", node, "--master-port", str(port), *options)
                trial.start(node, argv, env)
            await trial.printed("agent ready", len(names))
            for rack, members in racks.items():
                await client.send(RackRegistered(rack=rack, nodes=tuple(members), gpus_per_node=workers))
            yield trial


async def read_records(client: AsyncClient) -> list[Record]:
    async with follow_journal(client.connection) as journal:
        return [record async for entry in journal.backlog() for record in entry.records()]


async def projected(database: Path, seq: int, timeout_s: float = PATIENCE_S) -> None:
    """Wait until the projector's published copy has a record."""
    with anyio.move_on_after(timeout_s):
        while (status := read_status(database)) is None or status.last_seq < seq:  # noqa: ASYNC110
            await anyio.sleep(0.02)
        return
    raise KeelrackError(f"the projector did not reach record {seq} within {timeout_s:g} s")


def free_ports(count: int) -> list[int]:
    """The first of each of several free runs of ports, below those that the system hands out by itself."""
    found: list[int] = []
    for first in range(20_000 + os.getpid() % 100 * 100, 32_000, _PORTS_A_NODE):
        try:
            with ExitStack() as stack:
                for port in range(first, first + _PORTS_A_NODE):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError:
            continue
        found.append(first)
        if len(found) == count:
            return found
    raise KeelrackError("too few ports between 20000 and 32000 are free on this machine")
