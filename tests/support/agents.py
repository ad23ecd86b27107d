"""A cluster of agents inside a test's event loop. The server and the ranks are real processes."""

import asyncio
import os
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest

from keelrack.events.client import AsyncClient
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema import (
    BaseCommand,
    JobSubmitted,
    PolicyChanged,
    RackRegistered,
    Run,
    SettingsChange,
    type_of,
)
from keelrack.workers.agent import watchdog
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.dead_nodes import HeldUpJobs
from keelrack.workers.agent.executor import open_agents
from keelrack.workers.agent.options import AgentOptions
from keelrack.workers.agent.protocol import AgentOrder, JournalTimeline, Subjects, unpack
from keelrack.workers.agent.service import run_agent
from keelrack.workers.agent.silence import Silence
from keelrack.workers.agent.watchdog import Watchdog
from keelrack.workers.executor.service import run_executor
from keelrack.workers.runtime.launch import nodes_of
from tests.support.processes import PATIENCE_S
from tests.support.ranks import kill_ranks_under, obedient, starts
from tests.support.services import eventually, journal_records

GRACE_S = 2
OPTIONS = {
    "master_port": 29500,
    "heartbeat_s": 5,
    "keep_s": 3600,
    "swap_grace_s": 900,
    **dict.fromkeys(("isolation_limit_s", "prolog", "epilog", "health_check")),
    **dict.fromkeys(("prolog_limit_s", "epilog_limit_s", "health_limit_s", "health_interval_s"), 3600),
}
RUNNING_AS = ContextVar("the agent or executor whose task this is")


@pytest.fixture
def quick_verdicts(monkeypatch):
    """The watchdog asks a job's nodes about a crash at its next sweep, and not a second later."""
    monkeypatch.setattr(watchdog, "_SETTLE_S", 0)


def _kill_keepers_under(folder):
    """They are this process's children. One that has only just started has not yet written down its id."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(word.startswith(f"{folder}/") and word.endswith("/fate.json") for word in child.cmdline()):
                child.suspend()
                for process in [*child.children(recursive=True), child]:
                    with suppress(psutil.Error):
                        process.kill()


class Site:
    """`cluster` has a scheduler. Jobs run the obedient rank, which takes its cues from `folder`.

    With a `network`, each agent and executor reaches "nats" by a link that can be cut, and agents are
    witnesses for each other.
    """

    on_loopback = False  # for ranks that connect to each other

    def __init__(self, cluster, folder, network=None):
        self.cluster, self.folder, self.network = cluster, folder, network
        self._tasks = {}

    async def open(self, grace_s=GRACE_S, **racks):
        """Register racks, whose nodes are letters, and start an executor and every agent."""
        for nodes in racks.values():
            self.start_agents(nodes)
        await self.publish(*(RackRegistered(rack=rack, nodes=tuple(nodes)) for rack, nodes in racks.items()))
        self.start_executor(grace_s=grace_s)

    def start_executor(self, name="executor", grace_s=GRACE_S):
        async def serve(cluster):
            async with open_agents(cluster, Silence(grace_s, 50)) as executor:
                await run_executor(cluster, executor)

        self._start(name, serve)

    def start_agents(self, nodes, **given):
        for node in nodes:
            options = AgentOptions(
                node=node,
                folder=self.folder / "agents" / node,
                address="127.0.0.1" if self.network or self.on_loopback else f"{node}.test",
                witness_port=0 if self.network else None,
                variables=os.environ,
                **OPTIONS | given,
            )
            self._start(node, lambda cluster, options=options: run_agent(cluster, options))

    async def report_of(self, node):
        async def ask():
            agents = AgentClient(self.cluster)
            agents.follow(JournalTimeline((await describe(self.cluster)).id))
            await agents.ping([node])
            return agents.heard.get(node)

        return await eventually(ask)

    async def reports_pass(self, node, count):
        """Wait until the node has sent so many more reports, asked for or not."""
        reports = await self.cluster.nc.subscribe(Subjects(self.cluster.name).of(node, "report"))
        for _ in range(count):
            await reports.next_msg(PATIENCE_S)
        await reports.unsubscribe()

    async def sweeps_pass(self, count=2):
        """Wait until the watchdog has swept so many more times, and what it found has been decided on."""
        await self._rounds_pass(Watchdog, "_sweep", count)

    async def probes_pass(self, count=2):
        """The same for the probes of a job that is held up."""
        await self._rounds_pass(HeldUpJobs, "_probe", count)

    async def _rounds_pass(self, loop, name, count):
        with patch.object(loop, name, autospec=True, side_effect=getattr(loop, name)) as begin_round:
            await eventually(lambda: begin_round.call_count > count)
        async with AsyncClient.over(self.cluster) as client:
            await client.send(PolicyChanged(settings=SettingsChange()))

    async def orders_pass(self, node, count, *, to_start=False):
        """Wait until the node has been sent so many more orders: of the second round, if `to_start`."""
        async with self.cluster.listening(Subjects(self.cluster.name).of(node, "order")) as orders:
            while count:
                order = unpack((await orders.next_msg(PATIENCE_S)).data, AgentOrder)
                count -= (order.addresses is not None) == to_start

    async def is_held_back(self, node):
        """Whether the node's one rank has no process, though it has been ordered to start again and again."""
        await self.orders_pass(node, 3, to_start=True)
        (rank,) = (await self.report_of(node)).report.ranks
        return not rank.born

    async def stop(self, *names):
        """End agents or executors. Ranks run on."""
        for task in [self._tasks.pop(name) for name in names]:
            while not task.done():  # nats-py can swallow a cancellation
                task.cancel()
                await asyncio.wait([task], timeout=0.5)
            with suppress(asyncio.CancelledError):
                task.result()

    async def power_off(self, node):
        await self.stop(node)
        kill_ranks_under(self.folder / "agents" / node)

    async def close(self):
        try:
            await self.stop(*self._tasks)
        finally:
            _kill_keepers_under(self.folder)
            kill_ranks_under(self.folder)  # those of agents that ran as processes

    async def publish(self, *events):
        await publish_events(self.cluster, events)

    async def run_job(self, job="j", nodes=2, **fields):
        """Submit a job, wait until all its ranks are up, and give its nodes."""
        before = len(starts(self.folder))
        await self.publish(
            JobSubmitted(job=job, nodes=nodes, run=Run(command=obedient(self.folder)), **fields)
        )
        status = await self.job_when(job, state="running")
        await self.started(before + nodes)
        return nodes_of(status.slices)

    async def started(self, count):
        """The latest start of each rank, once there have been `count` starts in all."""
        await eventually(lambda: len(starts(self.folder)) >= count)
        return {int(env["KEELRACK_RANK"]): env for env in starts(self.folder)}

    async def job_when(self, job="j", **wanted):
        async def probe():
            status = await ask_job(self.cluster, job)
            return status and all(getattr(status, name) == value for name, value in wanted.items()) and status

        return await eventually(probe)

    def exit(self, code, rank=None):
        (self.folder / ("exit" if rank is None else f"exit.{rank}")).write_text(str(code))

    async def events(self, kind):
        records = await journal_records(self.cluster)
        return [record.event for record in records if record.event and type_of(record.event) == kind]

    async def commands(self):
        records = await journal_records(self.cluster)
        return [each for record in records for each in record.decisions if isinstance(each, BaseCommand)]

    async def command_types(self):
        return [type_of(command) for command in await self.commands()]

    def _start(self, name, serve):
        endpoint = self.cluster.endpoint
        if self.network:
            port = self.network.link(name, "nats", self.cluster.nc.connected_url.port)
            endpoint = replace(endpoint, url=f"nats://127.0.0.1:{port}")

        async def connected():
            RUNNING_AS.set(name)
            async with connect(endpoint, patient=True) as cluster:
                await serve(cluster)

        self._tasks[name] = asyncio.create_task(connected())
