"""Turns what agents say, and their silence, into events; and ends the ranks that should not be running.

It compares the reports with a replica of the scheduler's state, again and again. So it has nothing to
lose in a crash, and any number of executors can do the same: what they publish twice changes nothing.
"""

import math
import time
from collections.abc import Hashable, Iterator, Sequence

import anyio
import structlog
from msgspec import structs
from prometheus_client import Gauge

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.errors import Refused, Unavailable
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.journal import last_head
from keelrack.events.jetstream.streams import describe
from keelrack.events.schema import NodeFailed
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.admission import admit
from keelrack.workers.agent.observations import observations
from keelrack.workers.agent.protocol import Order, pack
from keelrack.workers.agent.reporter import SOURCE, Finding, Reporter
from keelrack.workers.agent.roll import Roll
from keelrack.workers.agent.silence import Silence, Watched
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime import supervisor
from keelrack.workers.runtime.launch import nodes_of

_SWEEP_S = 0.25
_MOST_CPU = 0.2  # on a large fleet, sweeps are spaced out to take about this share at most
_SETTLE_S = 1.0
_FRESH_S = 4.0
_NODES_NAMED = 5
_NEWS_EVERY_S = 0.5

_log = structlog.get_logger()
_overdue = Gauge(
    "keelrack_agents_overdue", "Nodes whose heartbeat is late, and that are not yet failed for it"
)
_mass_silence = Gauge(
    "keelrack_agents_mass_silence", "1 while too many agents are silent for nodes to be failed"
)


async def reach_journal_end(cluster: Cluster, replica: Replica) -> None:
    """Wait until a replica that another task keeps current has all that the journal holds now."""
    head = await last_head(cluster)
    while head is not None and replica.seq < head.last:  # noqa: ASYNC110 (a replica has no event)
        await anyio.sleep(0.01)


class Watchdog:
    def __init__(self, cluster: Cluster, replica: Replica, roll: Roll, silence: Silence, epoch: str) -> None:
        self.epoch = epoch
        self._cluster, self._replica, self._roll, self._silence = cluster, replica, roll, silence
        self._reporter = Reporter(cluster)
        self._nudged: dict[str, float] = {}
        self._clock_steps: dict[str, tuple[str, int]] = {}  # told of, in which life of the agent
        self._checked: set[str] = set()
        self._suspected: dict[Hashable, float] = {}
        self._suspected_before: dict[Hashable, float] = {}
        self._alarmed = False

    async def run(self) -> None:
        grace_s = self._silence.grace_s
        disconnects, listening = self._cluster.disconnects, time.monotonic()
        while True:
            if disconnects != self._cluster.disconnects or not self._cluster.answers:
                self.epoch = (await describe(self._cluster)).id  # returns once the server is back
                disconnects = self._cluster.disconnects
                self._silence.start_over()
            elif time.monotonic() - listening > grace_s / 2:  # this process was frozen, and heard nobody
                self._silence.start_over()
            cpu_s = time.process_time()
            self._suspected_before, self._suspected = self._suspected, {}
            findings = [*await self._check_silence(), *await self._check_nodes(), *await self._check_jobs()]
            # What was found just as an outage began may be its doing, and must not be sent when it ends.
            with anyio.move_on_after(_FRESH_S) as publishing:
                await self._reporter.publish(findings, self._replica.seq)
                await self._check_clocks()
            if publishing.cancelled_caught:
                self._silence.start_over()
            listening = time.monotonic()
            await anyio.sleep(min(max(_SWEEP_S, (time.process_time() - cpu_s) / _MOST_CPU), grace_s / 8))

    async def pass_on_news(self) -> None:
        """A task of its own, so that it never delays word of a failure."""
        told: dict[int, supervisor.Told] = {}  # for each run, by the generation that placed it
        while True:
            cpu_s, now, news = time.process_time(), time.monotonic(), []
            before, told = told, {}
            for job in verdicts.placed_jobs(self._replica.state):
                run, ranks = job.stint.placed_generation, observations(job, self._roll.heard, now)
                due, told[run] = supervisor.news(job.name, ranks, before.get(run, supervisor.Told()), now)
                news += due if job.running else []
            pause_s = max(_NEWS_EVERY_S, (time.process_time() - cpu_s) / _MOST_CPU)
            if news:
                await self.publish_news(news)
            await anyio.sleep(pause_s)

    async def publish_news(self, news: Sequence[supervisor.News]) -> None:
        """Jobs run as well without it, so it does not wait for room in a full inbox."""
        try:
            await publish_events(self._cluster, [structs.replace(each, source=SOURCE) for each in news])
        except Refused as error:
            _log.warning("progress or a checkpoint went unreported", cause=str(error))

    async def _check_silence(self) -> list[Finding]:
        now, grace_s = time.monotonic(), self._silence.grace_s
        overdue, dead, alarm = self._silence.judge(self._watched(), now)
        _overdue.set(len(overdue))
        await self._set_alarm(alarm)
        self._nudged = {node: self._nudged.get(node, -math.inf) for node in overdue}
        for node, at in self._nudged.items():
            if now - at > grace_s / 4:
                self._nudged[node] = now
                again = at > -math.inf and self._cluster.answers
                await self._roll.nudge(node, "unheard" if again else None)

        self._checked.intersection_update(dead)
        if unchecked := [node for node in dead if node not in self._checked]:
            if not await self._ping_once_more(unchecked):
                self._silence.start_over()
                return []
            self._checked.update(unchecked)
        heard, reason = self._roll.heard, f"no word from its agent for {grace_s:g} s"
        return [
            NodeFailed(source=SOURCE, node=node, fault=verdicts.SILENT, reason=reason)
            for node in dead
            if node not in heard or heard[node].at < now
        ]

    async def _ping_once_more(self, nodes: list[str]) -> bool:
        """False if the server does not answer either, and so the silence may be its own."""
        cluster, disconnects = self._cluster, self._cluster.disconnects
        try:
            await cluster.once("check the server", lambda: cluster.look("JOURNAL"))
        except Unavailable:
            return False
        async with anyio.create_task_group() as tasks:
            for node in nodes:
                tasks.start_soon(self._roll.ping, node)
        return cluster.disconnects == disconnects

    def _watched(self) -> Iterator[Watched]:
        state, heard = self._replica.state, self._roll.heard
        jobs = {node: job for job in verdicts.placed_jobs(state) for node in nodes_of(job.layout)}
        for name, node in state.nodes.items():
            if verdicts.SILENT not in node.faults:
                job, at = jobs.get(name), heard[name].at if name in heard else None
                yield Watched(
                    name, at, job is not None and job.stint.announced, job is not None, bool(node.faults)
                )

    async def _check_nodes(self) -> list[Finding]:
        """End stale ranks. A node that has any does not count as recovered."""
        findings: list[Finding] = []
        vanished = await self._find_vanished()
        state, recently = self._replica.state, time.monotonic() - self._silence.grace_s / 2
        for node, (report, at) in list(self._roll.heard.items()):
            if at < recently:
                continue
            stale = False
            for rank in report.ranks:
                if (stop := verdicts.stop_for(state, self.epoch, node, rank)) is not None:
                    stale = True
                    if rank.phase != "stopping":
                        await self._roll.tell(node, pack(Order(epoch=self.epoch, command=stop)))
            if report.wants_word:
                await self._roll.nudge(node, "heard")
            if node in state.nodes:
                admission = admit(report, state.nodes[node].faults)
                findings += admission.findings
                stale |= admission.too_early
                if admission.word is not None:
                    await self._roll.nudge(node, admission.word)
            findings += verdicts.health_of(state, report, report.fault or vanished.get(node), stale=stale)
        return findings

    async def _find_vanished(self) -> dict[str, str]:
        """Nodes that have lost a rank, with the reason. Neither the report nor the replica may be behind."""
        suspects = [
            (job, node)
            for job in verdicts.placed_jobs(self._replica.state)
            for node in verdicts.vanished_from(job, self._roll.heard)
            if await self._holds((job.generation, node), [node])
        ]
        if not suspects:
            return {}
        await reach_journal_end(self._cluster, self._replica)  # another executor may have stopped the job
        jobs = self._replica.state.jobs
        return {
            node: f"the rank of job {job.name!r} has vanished, as after a reboot"
            for job, node in suspects
            if jobs.get(job.name) is job
        }

    async def _check_jobs(self) -> list[Finding]:
        """A crash or a hang may be the first sign of a node's death, so it counts once all have answered."""
        heard, now = self._roll.heard, time.monotonic()
        ranks = (rank for each in heard.values() for rank in each.report.ranks)
        ended = {rank.job for rank in ranks if rank.phase in ("exited", "refused")}
        findings: list[Finding] = []
        for job in verdicts.placed_jobs(self._replica.state):
            if job.name not in ended and not (job.spec.run and job.spec.run.hang_after_s):
                continue
            if (suspected := verdicts.ending_of(job, heard, now)) is None:
                continue
            sure = suspected.outcome == "succeeded" or await self._holds(suspected.id, nodes_of(job.layout))
            if sure and (ending := verdicts.ending_of(job, heard)):
                findings.append(ending)
        return findings

    async def _check_clocks(self) -> None:
        """One alarm for all the steps that a sweep finds, since a bad time server steps the whole fleet."""
        stepped = [
            report
            for report, _ in self._roll.heard.values()
            if report.clock_steps and self._clock_steps.get(report.node) != (report.life, report.clock_steps)
        ]
        if stepped:
            named, others = stepped[:_NODES_NAMED], stepped[_NODES_NAMED:]
            steps = (f"of node {each.node} by {each.last_clock_step_s:+,.0f} s" for each in named)
            reason = f"the clock stepped, {', '.join(steps)}"
            reason += f", and of {len(others):,} more nodes" if others else ""
            await self._reporter.alarm(f"{reason}. No job is affected.", self._replica.seq)
            self._clock_steps |= {each.node: (each.life, each.clock_steps) for each in stepped}

    async def _holds(self, suspicion: Hashable, nodes: list[str]) -> bool:
        """Whether these nodes have reported anew, with the suspicion standing in every sweep meanwhile."""
        now = time.monotonic()
        since = self._suspected[suspicion] = self._suspected_before.get(suspicion, now + _SETTLE_S)
        unheard = [node for node in nodes if self._roll.heard[node].at < since]
        for node in unheard if now >= since else ():
            await self._roll.nudge(node)
        return not unheard

    async def _set_alarm(self, reason: str | None) -> None:
        if reason is not None and not self._alarmed:
            await self._reporter.alarm(reason, self._replica.seq)
        elif reason is None and self._alarmed:
            _log.info("the mass silence is over")
        self._alarmed = reason is not None
        _mass_silence.set(self._alarmed)
