"""Fails the nodes whose agents do not answer: after a long silence, or within seconds if a job is held up.

Silence alone needs a long grace, since an agent may be slow or restarting while its rank works on, and a
false alarm restarts a job. But if a job's survivors are held up, the job is losing that time anyway. So when
a rank stalls, falls behind its pace or crashes, all its job's nodes are probed. One that does not answer is
failed, provided that the troubled rank's node still answers afterwards, which shows that NATS does.

The survivors can also speak for a node. While a job steps on, all its ranks are alive, whatever has become
of their agents.
"""

import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NoReturn

import anyio
from prometheus_client import Gauge

from keelrack.core.books.jobs import Job
from keelrack.events.errors import Unavailable
from keelrack.events.schema import NodeFailed
from keelrack.events.words import listing
from keelrack.workers.agent.admission import SILENT
from keelrack.workers.agent.findings import Finding, Publisher, StandingAlarm
from keelrack.workers.agent.protocol import Ping, RankReport
from keelrack.workers.agent.silence import Silence, Watched
from keelrack.workers.agent.view import ClusterView
from keelrack.workers.runtime.launch import nodes_of

_PROBE_S = 1.0
_LAST_CALL_S = 0.1
_PAUSE_S = 0.2
_BACK_OFF = 0.05  # of the time for which a trouble has lasted
_PROBES_DURING_A_COMMAND = 3  # an agent that takes an order waits for its disk

_OVERDUE = Gauge(
    "keelrack_agents_overdue", "Nodes whose heartbeat is late, and that are not yet failed for it"
)
_MASS = Gauge("keelrack_agents_mass_silence", "1 while too many agents are silent for nodes to be failed")


class SilentNodes:
    """The slow way, which is part of the watchdog's sweep."""

    def __init__(self, view: ClusterView, silence: Silence) -> None:
        self._view, self._silence = view, silence
        self._nudged: dict[str, float] = {}
        self._checked: set[str] = set()

    async def check(self) -> list[Finding]:
        view, now, grace_s = self._view, time.monotonic(), self._silence.grace_s
        overdue, dead, alarm = self._silence.judge(self._watched(), now)
        _OVERDUE.set(len(overdue))
        _MASS.set(alarm is not None)
        alarms: list[Finding] = [StandingAlarm("mass silence", alarm)] if alarm else []
        for job in view.placed_jobs() if dead else ():
            silent = sorted(set(dead).intersection(nodes_of(job.layout)))
            if silent and self._steps_on(job, now):
                dead = [node for node in dead if node not in silent]
                reason = (
                    f"the agent of {listing(silent)} is silent, but job {job.name!r} steps on, so the node "
                    "is not failed. Restart the agent before the job ends."
                )
                alarms.append(StandingAlarm(("silent agent", *silent), reason))

        self._nudged = {node: self._nudged.get(node, -math.inf) for node in overdue}
        for node, at in self._nudged.items():
            if now - at > grace_s / 4:
                self._nudged[node] = now
                again = at > -math.inf and view.cluster.answers
                await view.agents.send(node, Ping(hint="unheard" if again else None))

        self._checked.intersection_update(dead)
        if unchecked := [node for node in dead if node not in self._checked]:
            if not await self._ping_once_more(unchecked):
                self._silence.start_over()
                return alarms
            self._checked.update(unchecked)
        reason = f"no word from its agent for {grace_s:g} s"
        dead = [node for node in dead if node not in view.heard or view.heard[node].at < now]
        return alarms + [NodeFailed(node=node, fault=SILENT, reason=reason) for node in dead]

    def _watched(self) -> Iterator[Watched]:
        heard = self._view.heard
        started = {
            node: job.placement.announced for job in self._view.placed_jobs() for node in nodes_of(job.layout)
        }
        for name, node in self._view.state.nodes.items():
            if SILENT not in node.faults:
                at = heard[name].at if name in heard else None
                yield Watched(name, at, started.get(name, False), name in started, bool(node.faults))

    def _steps_on(self, job: Job, now: float) -> bool:
        """Whether ranks that would tell of a dead peer tell of none, and have lately completed a step."""
        if not job.running or job.unconfirmed or job.lost:
            return False
        within_s, has_stepped = self._silence.grace_s * 3 / 4, False
        for node, rank in self._view.ranks_of(job).items():
            if (heard_ago_s := now - self._view.heard[node].at) < within_s:
                if rank is None or rank.stalled or not rank.tells_of_stalls:
                    return False
                ago_s = rank.observed(node, heard_ago_s).progress_ago_s
                has_stepped |= ago_s is not None and ago_s < within_s
        return has_stepped

    async def _ping_once_more(self, nodes: list[str]) -> bool:
        """False if the server does not answer either, and so the silence may be its own."""
        cluster, disconnects = self._view.cluster, self._view.cluster.disconnects
        try:
            await cluster.once("check the server", lambda: cluster.look("JOURNAL"))
        except Unavailable:
            return False
        await self._view.agents.ping(nodes)
        return cluster.disconnects == disconnects


class HeldUpJobs:
    """The quick way. It is a task of its own, which sleeps until a report shows a troubled rank."""

    def __init__(self, view: ClusterView, silence: Silence) -> None:
        self._view, self._silence = view, silence
        self._missed: Counter[str] = Counter()  # probes in a row
        self._probed: dict[Hashable, tuple[float, float]] = {}  # for each job's trouble: first, and last

    async def watch(self) -> NoReturn:
        publisher, trouble = Publisher(self._view), self._view.agents.trouble
        while True:
            if not self._probed:
                await trouble.wait()
            trouble.clear()
            cpu_s = time.process_time()
            await publisher.publish(await self._probe())
            await anyio.sleep(max(_PAUSE_S, 2 * (time.process_time() - cpu_s)))

    async def _probe(self) -> list[NodeFailed]:
        view, agents, began = self._view, self._view.agents, time.monotonic()
        jobs = self._due(began)
        nodes = {node for job in jobs for node in nodes_of(job.layout) if not view.counts_as_left(node)}

        def unheard(since: float) -> set[str]:
            return {node for node in nodes if node not in view.heard or view.heard[node].at < since}

        await agents.ping(nodes, _PROBE_S)
        if not unheard(began):
            self._missed.clear()
            return []
        # NATS says at once if an agent is not connected, but it may be about to be.
        await anyio.sleep(max(0, began + _PROBE_S - time.monotonic()))
        ended = time.monotonic()
        await agents.ping({node for job in jobs for node in self._troubled(job)} - unheard(began))
        answering = nodes - unheard(ended)
        await agents.ping(unheard(began), _LAST_CALL_S)  # in case it was NATS that paused
        self._missed = Counter({node: self._missed[node] + 1 for node in unheard(began)})
        if self._silence.is_mass(
            len(self._missed), sum(not node.faults for node in view.state.nodes.values())
        ):
            return []
        return [failure for job in jobs for failure in self._failures(job, answering)]

    def _due(self, now: float) -> list[Job]:
        """A job may wait hours for a spare, or be done with its steps. So probes come ever more slowly."""
        before, self._probed, due = self._probed, {}, []
        for job in self._view.placed_jobs():
            if job.running and (ranks := self._troubled(job).values()):
                stalled, crashed = any(rank.stalled for rank in ranks), any(rank.exit_code for rank in ranks)
                first, last = before.get(trouble := (job.generation, stalled, crashed), (now, now))
                if now - last >= _BACK_OFF * (last - first):
                    due.append(job)
                    last = now
                self._probed[trouble] = first, last
        return due

    def _failures(self, job: Job, answering: set[str]) -> list[NodeFailed]:
        heard = self._view.heard
        held_up = [rank for node, rank in self._troubled(job).items() if node in answering]
        stalled = any(rank.stalled for rank in held_up)
        reason = f"job {job.name!r} is held up, and the node does not answer a probe"
        return [
            NodeFailed(node=node, fault=SILENT, reason=reason)
            for node in (nodes_of(job.layout) if held_up else ())
            if self._missed[node] >= (_PROBES_DURING_A_COMMAND if job.unconfirmed else 1)
            # An agent that is being upgraded may meet a long step by chance, but not a peer that is dead.
            and (stalled or node not in heard or not heard[node].report.leaving)
        ]

    def _troubled(self, job: Job) -> dict[str, RankReport]:
        return {node: rank for node, rank in self._view.ranks_of(job).items() if rank and rank.is_troubled}
