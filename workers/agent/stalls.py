"""Fails a node within seconds, on the word of two witnesses.

Silence alone needs a long grace, since an agent may be slow or restarting while its rank works on, and a
false alarm restarts a job. But if a job's survivors are held up, the job is losing that time anyway. So when
a rank stalls, falls behind its pace or crashes, all its job's nodes are probed. One that does not answer is
failed, provided that the troubled rank's node still answers afterwards, which shows that NATS does.

The survivors can also speak for a node. While a job steps on, all its ranks are alive, whatever has become
of their agents.
"""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NoReturn

import anyio

from keelrack.core.books.jobs import Job
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.schema import NodeFailed
from keelrack.workers.agent import verdicts
from keelrack.workers.agent.client import AgentClient
from keelrack.workers.agent.protocol import Heard, RankReport
from keelrack.workers.agent.reporter import SOURCE, Reporter
from keelrack.workers.agent.silence import Silence
from keelrack.workers.following.replica import Replica
from keelrack.workers.runtime.launch import nodes_of

_PROBE_S = 1.0
_LAST_CALL_S = 0.1
_PAUSE_S = 0.2
_BACK_OFF = 0.05  # of the time for which a trouble has lasted
_PROBES_DURING_A_COMMAND = 3  # an agent that takes an order waits for its disk


class Stalls:
    def __init__(self, cluster: Cluster, replica: Replica, agents: AgentClient, silence: Silence) -> None:
        self._replica, self._agents, self._silence = replica, agents, silence
        self._reporter = Reporter(cluster)
        self._missed: Counter[str] = Counter()  # probes in a row
        self._probed: dict[Hashable, tuple[float, float]] = {}  # for each job's trouble: first, and last

    async def watch(self) -> NoReturn:
        while True:
            if not self._probed:
                await self._agents.trouble.wait()
            self._agents.trouble.clear()
            cpu_s = time.process_time()
            await self._reporter.publish(await self._probe(), self._replica.seq)
            await anyio.sleep(max(_PAUSE_S, 2 * (time.process_time() - cpu_s)))

    async def _probe(self) -> list[NodeFailed]:
        agents, state, began = self._agents, self._replica.state, time.monotonic()
        jobs = self._due(began)
        nodes = {node for job in jobs for node in nodes_of(job.layout)}
        nodes = {node for node in nodes if not verdicts.counts_as_left(state, node)}

        def unheard(since: float) -> set[str]:
            return {node for node in nodes if node not in agents.heard or agents.heard[node].at < since}

        await agents.ping(nodes, _PROBE_S)
        if not unheard(began):
            self._missed.clear()
            return []
        # NATS says at once if an agent is not connected, but it may be about to be.
        await anyio.sleep(max(0, began + _PROBE_S - time.monotonic()))
        ended = time.monotonic()
        await agents.ping({node for job in jobs for node in _troubled(job, agents.heard)} - unheard(began))
        witnesses = nodes - unheard(ended)
        await agents.ping(unheard(began), _LAST_CALL_S)  # in case it was NATS that paused
        self._missed = Counter({node: self._missed[node] + 1 for node in unheard(began)})
        if self._silence.is_mass(len(self._missed), sum(not node.faults for node in state.nodes.values())):
            return []
        return [failure for job in jobs for failure in self._failures(job, witnesses)]

    def _due(self, now: float) -> list[Job]:
        """A job may wait hours for a spare, or be done with its steps. So probes come ever more slowly."""
        before, self._probed, due = self._probed, {}, []
        for job in verdicts.placed_jobs(self._replica.state):
            if job.running and (ranks := _troubled(job, self._agents.heard).values()):
                trouble = (
                    job.generation,
                    any(rank.stalled for rank in ranks),
                    any(rank.exit_code for rank in ranks),
                )
                first, last = before.get(trouble, (now, now))
                if now - last >= _BACK_OFF * (last - first):
                    due.append(job)
                    last = now
                self._probed[trouble] = first, last
        return due

    def _failures(self, job: Job, answering: set[str]) -> list[NodeFailed]:
        heard = self._agents.heard
        witnesses = {node: rank for node, rank in _troubled(job, heard).items() if node in answering}
        stalled = any(rank.stalled for rank in witnesses.values())
        reason = f"job {job.name!r} is held up, and the node does not answer a probe"
        return [
            NodeFailed(source=SOURCE, node=node, fault=verdicts.SILENT, reason=reason)
            for node in (nodes_of(job.layout) if witnesses else ())
            if self._missed[node] >= (_PROBES_DURING_A_COMMAND if job.unconfirmed else 1)
            # An agent that is being upgraded may meet a long step by chance, but not a peer that is dead.
            and (stalled or node not in heard or not heard[node].report.leaving)
        ]


def steps_on(job: Job, heard: Mapping[str, Heard], now: float, within_s: float) -> bool:
    """Whether ranks that would tell of a dead peer tell of none, and have lately completed a step."""
    if not job.running or job.unconfirmed or job.lost:
        return False
    fresh = [
        heard[node] for node in nodes_of(job.layout) if node in heard and now - heard[node].at < within_s
    ]
    ranks = [each.report.rank_of(job.name) for each in fresh]
    return all(rank and rank.tells_of_stalls and not rank.stalled for rank in ranks) and any(
        pulse.progress_ago_s is not None and pulse.progress_ago_s + now - each.at < within_s
        for each in fresh
        if (pulse := each.report.pulse_of(job.name))
    )


def _troubled(job: Job, heard: Mapping[str, Heard]) -> dict[str, RankReport]:
    ranks = ((node, heard[node].report.rank_of(job.name)) for node in nodes_of(job.layout) if node in heard)
    return {node: rank for node, rank in ranks if rank is not None and rank.is_troubled}
