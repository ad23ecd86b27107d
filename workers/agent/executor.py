"""`--executor agents`: carries out a command by ordering the agents of its nodes.

A command takes two rounds. In the first, every node ends what must end. In the second, the members are told
who they are, and the missing ranks start. Old ranks thus end before any new one starts, which might otherwise
join them or read half a checkpoint.

The executor keeps nothing, not even the key that a job's ranks share. Each agent proposes one in the first
round, and a key that survivors already use wins. So every executor chooses the same.
"""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from operator import not_

import anyio
from msgspec import structs
from tenacity import retry, retry_if_result, wait_exponential

from keelrack.events.errors import first_error
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.streams import wait_for_cluster
from keelrack.events.schema import Command, JobCheckpointed, Place, Stop
from keelrack.events.tasks import beside
from keelrack.workers.agent.accounts import Need
from keelrack.workers.agent.dead_nodes import HeldUpJobs
from keelrack.workers.agent.protocol import AgentOrder, JobKey, OrderResult, pack
from keelrack.workers.agent.silence import Silence
from keelrack.workers.agent.supervision import pass_on_news, publish_news, warn_before_limits
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.agent.watchdog import Watchdog
from keelrack.workers.executor.protocol import CommandError, Progress, Superseded
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.launch import MASTER_PORT, new_job_key, nodes_of

_PAUSES = wait_exponential(multiplier=0.02, exp_base=1.15, max=1)  # asking again adds a seventh to a wait
_LONGEST_QUIET_S = 60.0
_LOST_HISTORY_POLL_S = 0.5


@asynccontextmanager
async def open_agents(cluster: Cluster, silence: Silence) -> AsyncIterator["AgentsExecutor"]:
    await wait_for_cluster(cluster)
    async with Replica(cluster) as replica:
        await replica.catch_up()
        watchdog = Watchdog(view := ClusterView(cluster, replica), silence)
        await view.agents.listen(watchdog.receipt_for)
        async with beside(
            replica.follow,
            watchdog.run,
            HeldUpJobs(view, silence).watch,
            view.agents.send_beacons,
            partial(pass_on_news, view),
            partial(warn_before_limits, view),
        ):
            yield AgentsExecutor(view, watchdog)


class AgentsExecutor:
    """Orders may be repeated freely, so a command that another executor left half done is simply begun again.

    A node that does not answer is waited for. It is the watchdog that gives up on it, by failing it.
    """

    def __init__(self, view: ClusterView, watchdog: Watchdog) -> None:
        self._view, self._watchdog = view, watchdog

    async def execute(self, command: Command, progress: Progress) -> bool | None:
        await self.catch_up(command)
        self._check_current(command)
        while self._watchdog.must_wait(command):
            await progress()
            await anyio.sleep(_LOST_HISTORY_POLL_S)
            self._check_current(command)
        view, state, heard = self._view, self._view.state, self._view.heard
        job = state.jobs[command.job]
        if job.orders.confirmed >= command.generation:
            return None
        if isinstance(command, Stop) and job.outcome is not None:
            await view.note_ending(job, job.outcome, command.leaving)
        elif not isinstance(command, Stop) and self._watchdog.lost_history.has_ended(job):
            return None  # the watchdog reports its ending as soon as this is confirmed
        members = nodes_of(command.slices)
        gpus = tuple(state.rack_named(part.rack).gpus for part in command.slices)
        start = (
            job.placement.placed_generation
            if job.placement.recovery == "slice"
            else job.placement.restart_generation
        )
        order = AgentOrder(view.agents.timeline, command, job.submitted_ms, gpus_per_node=gpus, start=start)
        keys = await self._make_way(order, [*members, *command.leaving], progress)
        if isinstance(command, Stop):
            return None
        if command.recovery == "slice":  # no agent knows what has become of the rest of its slice
            again = supervisor.to_start(command, view.observations(job))
            ranks = tuple((rank, command.generation) for rank in sorted(again))
            order = structs.replace(order, command=structs.replace(command, rank_generations=ranks))
            await self._make_way(order, members, progress)
        order = structs.replace(
            order,
            addresses=tuple(heard[node].report.address if node in heard else node for node in members),
            base_port=heard[members[0]].report.base_port if members[0] in heard else MASTER_PORT,
            key=max(keys, key=lambda key: key.agreed).secret if keys else new_job_key(),
        )
        await self._order_all(order, members, lambda result: _has_started(result, command), progress)
        # Even a hot swap has restarted the job if no survivor lived to see it.
        seen = [rank for rank in view.observations(job) if rank.phase != "lost"]
        return supervisor.restarts_all(command) or all(rank.born > job.orders.confirmed for rank in seen)

    async def _make_way(self, order: AgentOrder, nodes: Sequence[str], progress: Progress) -> list[JobKey]:
        """End what must end, and give the nodes' keys in rank order. A last checkpoint is reported here."""
        began, saved = time.monotonic(), False
        keys: dict[str, JobKey | None] = {}

        def is_clear(result: OrderResult) -> bool:
            nonlocal saved
            ago_s = result.checkpoint_ago_s
            saved = saved or (ago_s is not None and ago_s < time.monotonic() - began)
            keys[result.report.node] = result.key
            return result.clear

        await self._order_all(order, nodes, is_clear, progress)
        if saved:
            await publish_news(self._view, [JobCheckpointed(job=order.command.job)])
        return [key for node in nodes if (key := keys.get(node))]

    async def _order_all(
        self,
        order: AgentOrder,
        nodes: Sequence[str],
        is_done: Callable[[OrderResult], bool],
        progress: Progress,
    ) -> None:
        """Repeat the order to each node until it is done there, or the node has failed."""
        command, packed = order.command, pack(order)
        if len(packed) > self._view.cluster.most_bytes:
            raise CommandError(f"the layout takes {len(packed):,} bytes, more than one NATS message holds")
        members = set(nodes_of(command.slices))
        # A job that lacks a rank has not started. The command that repairs it will take this one's place.
        needs_all = isinstance(command, Place) and order.addresses is not None

        @retry(retry=retry_if_result(not_), wait=_PAUSES, sleep=anyio.sleep)
        async def carry_out(node: str) -> bool:
            self._check_current(command)
            if self._view.counts_as_left(node):
                return not needs_all
            if (result := await self._view.agents.order(node, packed)) is None:
                return False
            if result.error is not None:
                raise CommandError(f"on node {node}: {result.error}")
            if node in members and (result.clear or result.superseded):
                self._check_taken(result, command)
            return is_done(result)

        async def show_progress() -> None:
            while True:
                await anyio.sleep(min(self._view.state.settings.command_timeout_s / 4, _LONGEST_QUIET_S))
                await progress()

        try:
            async with beside(show_progress), anyio.create_task_group() as tasks:
                for node in set(nodes):
                    tasks.start_soon(carry_out, node)
        except ExceptionGroup as errors:
            raise first_error(errors) from None

    async def catch_up(self, command: Command) -> None:
        """The replica must know of the command, or a node that has since recovered might be passed over."""
        for pause_s in (0, 0.5, 2, 4):  # a server that has just been elected may tell of an earlier end
            if self._view.state.generation < command.generation:
                await anyio.sleep(pause_s)
                await self._view.reach_journal_end()
        if self._view.state.generation < command.generation:
            raise CommandError(f"the journal holds no command of generation {command.generation}")

    def _check_taken(self, result: OrderResult, command: Command) -> None:
        if result.superseded:
            raise Superseded
        rank = result.report.rank_of(command.job)
        if rank is not None and rank.phase == "refused" and rank.generation == command.generation:
            # A job that has run before is not given up for what may be a slip in an upgrade.
            is_new = isinstance(command, Place) and command.attempt <= 1
            final = is_new and rank.needs is not None and not self._may_be_offered(rank.needs)
            raise CommandError(f"on node {result.report.node}: {rank.error}", final=final)

    def _may_be_offered(self, need: Need) -> bool:
        heard, nodes = self._view.heard, self._view.state.nodes
        return need != "correction" and any(
            need in heard[name].report.offers if name in heard else not node.faults
            for name, node in nodes.items()
        )

    def _check_current(self, command: Command) -> None:
        job = self._view.state.jobs.get(command.job)
        if job is None or job.generation != command.generation:
            raise Superseded


def _has_started(result: OrderResult, command: Command) -> bool:
    rank = result.report.rank_of(command.job)
    return result.clear and rank is not None and rank.phase in ("running", "exited", "lost")
