"""Sends the scheduler what Kubernetes says of its nodes. Of several executors, one does this at a time."""

from collections import Counter
from collections.abc import Callable, Coroutine, Mapping

import anyio
import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.lease import Lease
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.schema import Event, NodeFailed
from keelrack.events.schema.reports import Status
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.kubernetes.agenda import Wakeup
from keelrack.workers.kubernetes.audit import Audit
from keelrack.workers.kubernetes.node_events import Difference, compare, reported_faults
from keelrack.workers.kubernetes.nodes import LiveNode
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.kubernetes.scheduler_link import SOURCE
from keelrack.workers.kubernetes.view import View

_RETRY_S = 1
_REPEAT_S = 300

DOUBTED = Gauge("keelrack_kubernetes_silent_nodes", "Nodes of a mass silence, cordoned and not failed.")
UNPLACED = Gauge("keelrack_kubernetes_unplaced_nodes", "GPU nodes that have no NVLink-domain label.")
PUZZLING = Gauge("keelrack_kubernetes_unknown_conditions", "Node conditions that are not understood.")

log = structlog.get_logger()


class NodeFeed:
    def __init__(
        self, cluster: Cluster, options: KubernetesOptions, view: View, audit: Audit, news: Wakeup
    ) -> None:
        self._cluster, self._options, self._view, self._news = cluster, options, view, news
        self._audit, self._lease = audit, Lease(cluster, "kubernetes")
        self._breaker = Breaker(cluster, log.error)
        self._unheeded: tuple[Event, ...] = ()
        self._sent_s = 0.0
        self._doubted = 0
        self._unplaced: Mapping[str, str] = {}
        self._puzzles: Counter[str] = Counter()

    async def run(self, *beside: Callable[[], Coroutine[None, None, None]]) -> None:
        """Each of `beside` runs for as long as this executor is the one that feeds."""
        while True:
            try:
                # Two feeds, one of them a moment behind, would fail and recover a node by turns.
                async with self._lease.hold(), anyio.create_task_group() as tasks:
                    log.info("feeding node events")
                    for each in beside:
                        tasks.start_soon(each)
                    await self._feed()
            except* KeelrackError as errors:
                log.warning("node feed interrupted", cause=str(errors.exceptions[0]))
            self._audit.forget()
            DOUBTED.set(0)
            UNPLACED.set(0)
            PUZZLING.set(0)
            await anyio.sleep(_RETRY_S)

    async def _feed(self) -> None:
        while True:
            began_s = anyio.current_time()
            # The answer reflects every event sent before, so no comparison is made with a stale one.
            status = await ask_status(self._cluster, most_waiting=0)
            if not self._view.current:
                await anyio.sleep(_RETRY_S)
                continue
            facts = self._view.facts(await self._audit.unknown_pods(status))
            difference = compare(facts, status.racks, self._options.register_racks)
            self._observe(difference, facts.nodes)
            events = await self._sifted(difference.events, status)
            if not await self._send((*events, *await self._audit.missed_ends(status))):
                # A cluster whose pods come and go without pause must not take all of the process's time.
                gather_s = min(max(0.05, anyio.current_time() - began_s), 2)
                await self._news.wait(self._options.recheck_nodes_s, gather_s)

    async def _sifted(self, events: tuple[Event, ...], status: Status) -> list[Event]:
        """Without the faults that the breaker holds, or that an operator has dropped."""
        faults = [replace(event, source=SOURCE) for event in reported_faults(events)]
        sifted = await self._breaker.sift_standing(faults, status.racks)
        kept = {(event.node, event.fault) for event in (*sifted.held, *sifted.dropped)}
        return [
            each for each in events if not (isinstance(each, NodeFailed) and (each.node, each.fault) in kept)
        ]

    async def _send(self, events: tuple[Event, ...]) -> bool:
        """Events that are due again right after being sent were rejected, and must not flood the journal."""
        now_s = anyio.current_time()
        if not events or (events == self._unheeded and now_s < self._sent_s + _REPEAT_S):
            if events:
                log.warning("the scheduler rejects node events; `keelrack export` shows why", first=events[0])
            self._unheeded = events
            return False
        await self._lease.confirm()
        await publish_events(self._cluster, (replace(event, source=SOURCE) for event in events))
        self._unheeded, self._sent_s = events, now_s
        return True

    def _observe(self, difference: Difference, nodes: Mapping[str, LiveNode]) -> None:
        unplaced = {name: why for name, why in difference.unplaced.items() if nodes[name].node.gpus}
        for name in sorted(unplaced.keys() - self._unplaced.keys()):
            log.warning("node is in no rack", node=name, cause=unplaced[name])
        if difference.doubted and not self._doubted:
            log.error("most nodes fell silent at once, and none is failed", nodes=len(difference.doubted))
        puzzles = Counter(each for live in nodes.values() if live.node.rack for each in live.node.puzzles)
        for condition in sorted(puzzles.keys() - self._puzzles.keys()):
            log.warning(
                "node condition not understood, and ignored", condition=condition, nodes=puzzles[condition]
            )
        self._puzzles = puzzles
        PUZZLING.set(puzzles.total())
        self._unplaced, self._doubted = unplaced, len(difference.doubted)
        DOUBTED.set(self._doubted)
        UNPLACED.set(len(unplaced))
