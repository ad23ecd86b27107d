"""Turns what agents say, and their silence, into events; and ends the ranks that should not be running.

It compares the reports with a replica of the scheduler's state, again and again. So it has nothing to
lose in a crash, and any number of executors can do the same: what they publish twice changes nothing.
"""

import math
import time
from collections.abc import Hashable, Iterator

import anyio
from prometheus_client import Gauge

from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.errors import Unavailable
from keelrack.events.jetstream.journal import last_head
from keelrack.events.schema import Command, NodeFailed, Stop
from keelrack.events.words import listing
from keelrack.workers.agent import lost_history, stalls, standbys, verdicts
from keelrack.workers.agent.admission import admit
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.lost_history import LostHistory
from keelrack.workers.agent.protocol import AgentOrder, Heard, Receipt, Timeline
from keelrack.workers.agent.reporter import SOURCE, Finding, Reporter
from keelrack.workers.agent.silence import Silence, Watched
from keelrack.workers.agent.witnesses import witnesses_of
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime.launch import nodes_of

_SWEEP_S = 0.25
_MOST_CPU = 0.2  # on a large fleet, sweeps are spaced out to take about this share at most
_SETTLE_S = 1.0
_FRESH_S = 4.0
_NODES_NAMED = 5

_overdue = Gauge(
    "keelrack_agents_overdue", "Nodes whose heartbeat is late, and that are not yet failed for it"
)
_mass_silence = Gauge(
    "keelrack_agents_mass_silence", "1 while too many agents are silent for nodes to be failed"
)
_unknown_ranks = Gauge(
    "keelrack_agents_unknown_ranks", "Ranks at work that the cluster's journal does not know"
)


async def reach_journal_end(cluster: Cluster, replica: Replica) -> None:
    """Wait until a replica that another task keeps current has all that the journal holds now."""
    head = await last_head(cluster)
    while head is not None and replica.seq < head.last:  # noqa: ASYNC110 (a replica has no event)
        await anyio.sleep(0.01)


def _timeline_of(replica: Replica) -> Timeline:
    description = replica.description
    return Timeline(description.id, description.restored_ms, description.restored_generation)


class Watchdog:
    def __init__(self, cluster: Cluster, replica: Replica, agents: AgentClient, silence: Silence) -> None:
        agents.follow(_timeline_of(replica))
        self.lost_history = LostHistory(agents, silence.grace_s)
        self._cluster, self._replica, self._agents, self._silence = cluster, replica, agents, silence
        self._reporter = Reporter(cluster)
        self._nudged: dict[str, float] = {}
        self._clock_steps: dict[str, tuple[str, int]] = {}  # told of, in which life of the agent
        self._checked: set[str] = set()
        self._suspected: dict[Hashable, float] = {}
        self._suspected_before: dict[Hashable, float] = {}
        self._failed_at: dict[str, float] = {}  # when each node's fault of silence was first seen
        self._due_alarms: dict[Hashable, str] = {}

    async def run(self) -> None:
        grace_s = self._silence.grace_s
        disconnects, listening = self._cluster.disconnects, time.monotonic()
        while True:
            if disconnects != self._cluster.disconnects or not self._cluster.answers:
                await self._cluster.info("JOURNAL")  # returns once the server is back
                disconnects = self._cluster.disconnects
                self._silence.start_over()
            elif time.monotonic() - listening > grace_s / 2:  # this process was frozen, and heard nobody
                self._silence.start_over()
            cpu_s = time.process_time()
            self._suspected_before, self._suspected = self._suspected, {}
            findings = await self._sweep()
            # What was found just as an outage began may be its doing, and must not be sent when it ends.
            with anyio.move_on_after(_FRESH_S) as publishing:
                await self._reporter.publish(findings, self._replica.seq)
                await self._check_clocks()
                await self._reporter.raise_once(self._due_alarms, self._replica.seq)
            if publishing.cancelled_caught:
                self._silence.start_over()
            listening = time.monotonic()
            await anyio.sleep(min(max(_SWEEP_S, (time.process_time() - cpu_s) / _MOST_CPU), grace_s / 8))

    def receipt_for(self, node: str) -> Receipt:
        state, silence = self._replica.state, self._silence
        fails_silent = node in state.nodes and not silence.was_mass and self._cluster.answers
        return Receipt(silence.grace_s, fails_silent, witnesses_of(node, state, self._agents.heard))

    def must_wait(self, command: Command) -> bool:
        """Whether the command could start a job that the nodes know to be running, or to have ended."""
        if not self._follow_journal():
            return True
        job = self._replica.state.jobs[command.job]
        return not isinstance(command, Stop) and self.lost_history.must_wait(job)

    def _follow_journal(self) -> bool:
        """Take note if the journal was replaced or restored. False while the state is half a restore."""
        if (timeline := _timeline_of(self._replica)) != self._agents.timeline:
            self._agents.follow(timeline)
            self._silence.start_over()
            self.lost_history = LostHistory(self._agents, self._silence.grace_s)
        head = self._replica.checkpoint.head
        return head is None or not head.restoring

    async def _sweep(self) -> list[Finding]:
        """Each check waits for messages, and the journal may be replaced meanwhile."""
        self._due_alarms, timeline, findings = {}, _timeline_of(self._replica), []
        for check in (self._check_silence, self._check_unknown_work, self._check_jobs, self._check_nodes):
            if self._follow_journal():
                findings += await check()
        return findings if timeline == _timeline_of(self._replica) else []

    async def _check_silence(self) -> list[Finding]:
        now, grace_s = time.monotonic(), self._silence.grace_s
        overdue, dead, alarm = self._silence.judge(self._watched(), now)
        _overdue.set(len(overdue))
        _mass_silence.set(alarm is not None)
        self._due_alarms |= {"mass silence": alarm} if alarm else {}
        dead = self._spare_the_working(dead, now)
        self._nudged = {node: self._nudged.get(node, -math.inf) for node in overdue}
        for node, at in self._nudged.items():
            if now - at > grace_s / 4:
                self._nudged[node] = now
                again = at > -math.inf and self._cluster.answers
                await self._agents.nudge(node, "unheard" if again else None)

        self._checked.intersection_update(dead)
        if unchecked := [node for node in dead if node not in self._checked]:
            if not await self._ping_once_more(unchecked):
                self._silence.start_over()
                return []
            self._checked.update(unchecked)
        heard, reason = self._agents.heard, f"no word from its agent for {grace_s:g} s"
        return [
            NodeFailed(source=SOURCE, node=node, fault=verdicts.SILENT, reason=reason)
            for node in dead
            if node not in heard or heard[node].at < now
        ]

    def _spare_the_working(self, dead: list[str], now: float) -> list[str]:
        """A node whose job steps on is alive, and only its agent needs mending."""
        for job in verdicts.placed_jobs(self._replica.state) if dead else ():
            silent = sorted(set(dead).intersection(nodes_of(job.layout)))
            if silent and stalls.steps_on(job, self._agents.heard, now, self._silence.grace_s * 3 / 4):
                dead = [node for node in dead if node not in silent]
                self._due_alarms["silent agent", *silent] = (
                    f"the agent of {listing(silent)} is silent, but job {job.name!r} steps on, so the node "
                    "is not failed. Restart the agent before the job ends."
                )
        return dead

    async def _ping_once_more(self, nodes: list[str]) -> bool:
        """False if the server does not answer either, and so the silence may be its own."""
        cluster, disconnects = self._cluster, self._cluster.disconnects
        try:
            await cluster.once("check the server", lambda: cluster.look("JOURNAL"))
        except Unavailable:
            return False
        await self._agents.ping(nodes)
        return cluster.disconnects == disconnects

    def _watched(self) -> Iterator[Watched]:
        state, heard = self._replica.state, self._agents.heard
        jobs = {node: job for job in verdicts.placed_jobs(state) for node in nodes_of(job.layout)}
        for name, node in state.nodes.items():
            if verdicts.SILENT not in node.faults:
                job, at = jobs.get(name), heard[name].at if name in heard else None
                yield Watched(
                    name, at, job is not None and job.stint.announced, job is not None, bool(node.faults)
                )

    def _answering(self) -> dict[str, Heard]:
        recently = time.monotonic() - self._silence.grace_s / 2
        return {node: heard for node, heard in self._agents.heard.items() if heard.at >= recently}

    async def _check_unknown_work(self) -> list[Finding]:
        """Keep new work off the nodes that have any, and end it only on an operator's word."""
        state, timeline, answering = self._replica.state, self._agents.timeline, self._answering()
        abandoned = state.settings.abandoned_journal
        for word, alarm in lost_history.alarms(self._agents.heard, timeline, abandoned).items():
            if await self._holds(word, []):  # by then the other nodes have reported theirs
                self._due_alarms[word] = alarm
        ranks = [(node, rank) for node, heard in answering.items() for rank in heard.unknown]
        _unknown_ranks.set(sum(lost_history.is_at_work(rank) for _, rank in ranks))
        findings = [each for heard in answering.values() for each in lost_history.fence(state, heard)]
        for node, rank in ranks:
            if lost_history.word_for(rank, timeline) == abandoned and rank.phase != "stopping":
                await self._agents.tell(node, verdicts.stop_in_its_own_timeline(rank))
        await self.lost_history.gather(state)
        return [*findings]

    async def _check_nodes(self) -> list[Finding]:
        """End stale ranks, and tend the warm spares. A node with a stale rank does not count as recovered."""
        findings: list[Finding] = []
        vanished = await self._find_vanished()
        if not self._follow_journal():
            return []
        state, timeline, answering = self._replica.state, self._agents.timeline, self._answering()
        failed_before, now = self._failed_at, time.monotonic()
        self._failed_at = {
            node: failed_before.get(node, now)
            for node in answering
            if node in state.nodes and verdicts.SILENT in state.nodes[node].faults
        }
        for node, (report, at, *_) in answering.items():
            # A node can be failed seconds after its last report, which then says nothing of its recovery.
            if stale := at < self._failed_at.get(node, at):
                await self._agents.nudge(node)
            for rank in report.ranks:
                if (stop := verdicts.stop_for(state, node, rank)) is not None:
                    stale = True
                    replaced = node in self._failed_at and rank.job in state.jobs
                    if rank.phase != "stopping":
                        await self._agents.tell(
                            node, AgentOrder(timeline=timeline, command=stop, no_grace=replaced)
                        )
            if node in state.nodes:
                admission = admit(report, state.nodes[node].faults)
                findings += admission.findings
                stale |= admission.too_early
                if admission.word is not None:
                    await self._agents.nudge(node, admission.word)
            findings += verdicts.health_of(state, report, report.fault or vanished.get(node), stale=stale)
        for node, order in standbys.orders(state, answering, timeline):
            await self._agents.tell(node, order)
        return findings

    async def _find_vanished(self) -> dict[str, str]:
        """Nodes that have lost a rank, with the reason. Neither the report nor the replica may be behind."""
        suspects = [
            (job, node)
            for job in verdicts.placed_jobs(self._replica.state)
            for node in verdicts.vanished_from(job, self._agents.heard)
            if not self.lost_history.has_ended(job)
            and not self.lost_history.must_wait(job)
            and await self._holds((job.generation, node), [node])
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
        heard, now = self._agents.heard, time.monotonic()
        ranks = (rank for each in heard.values() for rank in each.report.ranks)
        ended = {rank.job for rank in ranks if rank.phase in ("exited", "refused")}
        findings: list[Finding] = []
        for job in verdicts.placed_jobs(self._replica.state):
            if self.lost_history.has_ended(job):
                findings += filter(None, [self.lost_history.ending_of(job)])
                continue
            if job.name not in ended and not (job.spec.run and job.spec.run.hang_after_s):
                continue
            if (suspected := verdicts.ending_of(job, heard, now)) is None:
                continue
            sure = suspected.outcome == "succeeded" or await self._holds(suspected.id, nodes_of(job.layout))
            if sure and (ending := verdicts.ending_of(job, heard)):
                findings.append(ending)
                if ending.outcome == "succeeded":  # any other ending comes to the nodes with its stop
                    note = verdicts.note_of(job, "succeeded", self._replica.state, self._agents.timeline)
                    await self._agents.leave_note(nodes_of(job.layout), note)
        return findings

    async def _check_clocks(self) -> None:
        """One alarm for all the steps that a sweep finds, since a bad time server steps the whole fleet."""
        stepped = [
            report
            for report, *_ in self._agents.heard.values()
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
        unheard = [node for node in nodes if self._agents.heard[node].at < since]
        for node in unheard if now >= since else ():
            await self._agents.nudge(node)
        return not unheard and now >= since
