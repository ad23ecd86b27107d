"""Turns what agents say, and their silence, into events; and ends the ranks that should not be running.

It compares the reports with a replica of the scheduler's state, again and again. So it has nothing to
lose in a crash, and any number of executors can do the same: what they publish twice changes nothing.
"""

import time
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import NoReturn

import anyio

from keelrack.core.books.jobs import Job
from keelrack.core.books.racks import Rack
from keelrack.events.schema import Command, Stop
from keelrack.events.words import listing
from keelrack.workers.agent.admission import SILENT, admit
from keelrack.workers.agent.corrections import stop_for, warm_spare_orders
from keelrack.workers.agent.dead_nodes import SilentNodes
from keelrack.workers.agent.findings import Finding, Publisher
from keelrack.workers.agent.lost_history import LostHistory
from keelrack.workers.agent.protocol import Address, AgentOrder, JournalTimeline, Ping, ReportReceipt
from keelrack.workers.agent.silence import Silence
from keelrack.workers.agent.supervision import ending_of
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.runtime.launch import nodes_of

_SWEEP_S = 0.25
_MOST_CPU = 0.2  # on a large fleet, sweeps are spaced out to take about this share at most
_SETTLE_S = 1.0
_FRESH_S = 4.0
_NODES_NAMED = 5
_WITNESSES = 5


class Watchdog:
    def __init__(self, view: ClusterView, silence: Silence) -> None:
        self._view, self._agents, self._silence = view, view.agents, silence
        self._agents.follow(self._timeline())
        self.lost_history = LostHistory(view, silence.grace_s)
        self._silent_nodes, self._publisher = SilentNodes(view, silence), Publisher(view)
        self._clock_steps: dict[str, tuple[str, int]] = {}  # told of, in which life of the agent
        self._suspected: dict[Hashable, float] = {}
        self._suspected_before: dict[Hashable, float] = {}
        self._failed_at: dict[str, float] = {}  # when each node's fault of silence was first seen

    async def run(self) -> NoReturn:
        cluster, grace_s = self._view.cluster, self._silence.grace_s
        disconnects, listening = cluster.disconnects, time.monotonic()
        while True:
            if disconnects != cluster.disconnects or not cluster.answers:
                await cluster.info("JOURNAL")  # returns once the server is back
                disconnects = cluster.disconnects
                self._silence.start_over()
            elif time.monotonic() - listening > grace_s / 2:  # this process was frozen, and heard nobody
                self._silence.start_over()
            cpu_s = time.process_time()
            findings = await self._sweep()
            # What was found just as an outage began may be its doing, and must not be sent when it ends.
            with anyio.move_on_after(_FRESH_S) as publishing:
                await self._publisher.publish(findings)
                await self._check_clocks()
            if publishing.cancelled_caught:
                self._silence.start_over()
            listening = time.monotonic()
            await anyio.sleep(min(max(_SWEEP_S, (time.process_time() - cpu_s) / _MOST_CPU), grace_s / 8))

    def receipt_for(self, node: str) -> ReportReceipt:
        is_known = node in self._view.state.nodes
        fails_silent = is_known and not self._silence.was_mass and self._view.cluster.answers
        return ReportReceipt(
            self._silence.grace_s, fails_silent, self._witnesses_of(node) if is_known else ()
        )

    def must_wait(self, command: Command) -> bool:
        """Whether the command could start a job that the nodes know to be running, or to have ended."""
        if not self._follow_journal():
            return True
        return not isinstance(command, Stop) and self.lost_history.must_wait(
            self._view.state.jobs[command.job]
        )

    def _witnesses_of(self, node: str) -> tuple[Address, ...]:
        """Nodes of the next few racks, since a rack may be cut off whole. With no other, its neighbours."""
        state, heard = self._view.state, self._view.heard

        def able(rack: Rack) -> Iterator[Address]:
            for name in rack.nodes:
                report = heard[name].report if name in heard else None
                if report and report.witness_port and name != node and not state.nodes[name].faults:
                    yield report.address, report.witness_port

        racks = list(state.racks.values())
        own = racks.index(state.racks[state.nodes[node].rack])
        turns = zip_longest(*(able(rack) for rack in [*racks[own + 1 :], *racks[:own]][: 2 * _WITNESSES]))
        elsewhere = tuple(islice((each for turn in turns for each in turn if each), _WITNESSES))
        return elsewhere or tuple(islice(able(racks[own]), _WITNESSES))

    def _timeline(self) -> JournalTimeline:
        description = self._view.replica.description
        return JournalTimeline(description.id, description.restored_ms, description.restored_generation)

    def _follow_journal(self) -> bool:
        """Take note if the journal was replaced or restored. False while the state is half a restore."""
        if (timeline := self._timeline()) != self._agents.timeline:
            self._agents.follow(timeline)
            self._silence.start_over()
            self.lost_history = LostHistory(self._view, self._silence.grace_s)
        head = self._view.replica.checkpoint.head
        return head is None or not head.restoring

    async def _sweep(self) -> list[Finding]:
        """Each check waits for messages, and the journal may be replaced meanwhile."""
        self._suspected_before, self._suspected = self._suspected, {}
        timeline, findings = self._timeline(), []
        for check in (
            self._silent_nodes.check,
            self._check_unknown_work,
            self._check_jobs,
            self._check_nodes,
        ):
            if self._follow_journal():
                findings += await check()
        return findings if timeline == self._timeline() else []

    async def _check_unknown_work(self) -> list[Finding]:
        """An alarm waits a moment, by which time the other nodes have reported their share of the work."""
        alarms = [alarm for alarm in self.lost_history.alarms() if await self._holds(alarm.cause)]
        return [*alarms, *await self.lost_history.check()]

    async def _check_jobs(self) -> list[Finding]:
        """A crash or a hang may be the first sign of a node's death, so it counts once all have answered."""
        view, now = self._view, time.monotonic()
        ranks = (rank for each in view.heard.values() for rank in each.report.ranks)
        ended = {rank.job for rank in ranks if rank.phase in ("exited", "refused")}
        findings: list[Finding] = []
        for job in view.placed_jobs():
            if self.lost_history.has_ended(job):
                findings += filter(None, [self.lost_history.ending_of(job)])
                continue
            may_be_over = job.name in ended or (job.spec.run and job.spec.run.hang_after_s)
            if not may_be_over or (suspected := ending_of(view, job, now)) is None:
                continue
            sure = suspected.outcome == "succeeded" or await self._holds(suspected.id, nodes_of(job.layout))
            if sure and (ending := ending_of(view, job)):
                findings.append(ending)
                if ending.outcome == "succeeded":  # any other ending comes to the nodes with its stop
                    await view.note_ending(job, "succeeded", nodes_of(job.layout))
        return findings

    async def _check_nodes(self) -> list[Finding]:
        """End stale ranks, and tend the warm spares. A node with a stale rank does not count as recovered."""
        findings: list[Finding] = []
        vanished = await self._find_vanished()
        if not self._follow_journal():
            return []
        state, timeline, now = self._view.state, self._agents.timeline, time.monotonic()
        answering = self._view.heard_within(self._silence.grace_s / 2)
        silent = (node for node in answering if node in state.nodes and SILENT in state.nodes[node].faults)
        self._failed_at = {node: self._failed_at.get(node, now) for node in silent}
        for node, (report, at, *_) in answering.items():
            # A node can be failed seconds after its last report, which then says nothing of its recovery.
            if stale := at < self._failed_at.get(node, at):
                await self._agents.send(node, Ping())
            for rank in report.ranks:
                if (stop := stop_for(self._view, node, rank)) is not None:
                    stale, replaced = True, node in self._failed_at and rank.job in state.jobs
                    if rank.phase != "stopping":
                        await self._agents.tell(node, AgentOrder(timeline, stop, no_grace=replaced))
            if node in state.nodes:
                broken = report.fault or vanished.get(node)
                changes, hint = admit(report, state.nodes[node].faults, broken, stale=stale)
                findings += changes
                if hint is not None:
                    await self._agents.send(node, Ping(hint=hint))
        for node, order in list(warm_spare_orders(self._view, answering)):
            await self._agents.tell(node, order)
        return findings

    async def _find_vanished(self) -> dict[str, str]:
        """Nodes that have lost a rank, with the reason. Neither the report nor the replica may be behind."""
        suspects = [
            (job, node)
            for job in self._view.placed_jobs()
            for node in self._lacking_a_rank(job)
            if not (self.lost_history.has_ended(job) or self.lost_history.must_wait(job))
            and await self._holds((job.generation, node), [node])
        ]
        if suspects:
            await self._view.reach_journal_end()  # another executor may have stopped the job
        return {
            node: f"the rank of job {job.name!r} has vanished, as after a reboot"
            for job, node in suspects
            if self._view.state.jobs.get(job.name) is job
        }

    def _lacking_a_rank(self, job: Job) -> list[str]:
        """The nodes that the scheduler believes to run a rank of the job, and whose last report has none."""
        lost = dict(job.lost)
        return [
            node
            for node, rank in (
                self._view.ranks_of(job).items() if job.running and not job.unconfirmed else ()
            )
            if (rank is None or rank.phase == "lost" or rank.generation < job.generation) and node not in lost
        ]

    async def _check_clocks(self) -> None:
        """One alarm for all the steps that a sweep finds, since a bad time server steps the whole fleet."""
        stepped = [
            report
            for report, *_ in self._view.heard.values()
            if report.clock_steps and self._clock_steps.get(report.node) != (report.life, report.clock_steps)
        ]
        if stepped:
            steps = [f"of node {each.node} by {each.last_clock_step_s:+,.0f} s" for each in stepped]
            await self._publisher.alarm(
                f"the clock stepped, {listing(steps, _NODES_NAMED)}. No job is affected."
            )
            self._clock_steps |= {each.node: (each.life, each.clock_steps) for each in stepped}

    async def _holds(self, suspicion: Hashable, nodes: Sequence[str] = ()) -> bool:
        """Whether these nodes have reported anew, with the suspicion standing in every sweep meanwhile."""
        now = time.monotonic()
        since = self._suspected[suspicion] = self._suspected_before.get(suspicion, now + _SETTLE_S)
        unheard = [node for node in nodes if self._view.heard[node].at < since]
        for node in unheard if now >= since else ():
            await self._agents.send(node, Ping())
        return not unheard and now >= since
