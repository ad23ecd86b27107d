"""Sends the scheduler what Kubernetes says of its nodes. Of several executors, one does this at a time."""

from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from typing import NoReturn

import anyio
import structlog
from msgspec.structs import replace
from prometheus_client import Gauge

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.lease import Lease
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.schema import Event, NodeFailed
from keelrack.events.schema.reports import Status
from keelrack.events.tasks import beside
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.kubernetes.audit import Audit
from keelrack.workers.kubernetes.context import Context
from keelrack.workers.kubernetes.nodes import OWN_FINDINGS, LiveNode, NodeComparison
from keelrack.workers.kubernetes.scheduler_link import SOURCE

_RETRY_S = 1
_REPEAT_S = 300

DOUBTED = Gauge("keelrack_kubernetes_silent_nodes", "Nodes of a mass silence, cordoned and not failed.")
UNPLACED = Gauge("keelrack_kubernetes_unplaced_nodes", "GPU nodes that have no NVLink-domain label.")
CONDITIONS = Gauge("keelrack_kubernetes_unknown_conditions", "Node conditions that are not understood.")

log = structlog.get_logger()


class NodeFeed:
    def __init__(self, kube: Context) -> None:
        self._kube, self._audit = kube, Audit(kube)
        self._lease, self._breaker = Lease(kube.cluster, "kubernetes"), Breaker(kube.cluster, log.error)
        self._unheeded: list[Event] = []
        self._sent_s = 0.0
        self._logged: tuple[bool, set[str], set[str]] = False, set(), set()

    async def run(self, *chores: Callable[[], Coroutine[None, None, None]]) -> NoReturn:
        """Each chore runs for as long as this executor is the one that feeds."""
        while True:
            try:
                # Two feeds, one of them a moment behind, would fail and recover a node by turns.
                async with self._lease.hold(), beside(*chores):
                    log.info("feeding node events")
                    while True:
                        await self._feed()
            except* KeelrackError as errors:
                log.warning("node feed interrupted", cause=str(errors.exceptions[0]))
            self._audit.forget()
            for gauge in DOUBTED, UNPLACED, CONDITIONS:
                gauge.set(0)
            await anyio.sleep(_RETRY_S)

    async def _feed(self) -> None:
        view, options, began_s = self._kube.view, self._kube.options, anyio.current_time()
        # The answer reflects every event sent before, so no comparison is made with a stale one.
        status = await ask_status(self._kube.cluster, most_waiting=0)
        if not view.current:
            await anyio.sleep(_RETRY_S)
            return
        unknown, nodes = await self._audit.unknown_pods(status), view.nodes()
        for name in unknown.keys() & nodes.keys():
            nodes[name] = replace(nodes[name], foreign_pod=nodes[name].foreign_pod or unknown[name])
        comparison = NodeComparison(nodes, status.racks, options.register_racks)
        self._observe(comparison, nodes)
        events = await self._sifted(comparison.events(), status)
        if not await self._send([*events, *await self._audit.missed_ends(status)]):
            await view.node_news.wait_and_clear(options.recheck_nodes_s, anyio.current_time() - began_s)

    async def _sifted(self, events: list[Event], status: Status) -> list[Event]:
        """Without the faults that the breaker holds, or that an operator has dropped."""
        faults = [each for each in events if isinstance(each, NodeFailed) and each.fault not in OWN_FINDINGS]
        sifted = await self._breaker.sift_standing(
            [replace(each, source=SOURCE) for each in faults], status.racks
        )
        kept = {(event.node, event.fault) for event in (*sifted.held, *sifted.dropped)}
        return [
            each for each in events if not (isinstance(each, NodeFailed) and (each.node, each.fault) in kept)
        ]

    async def _send(self, events: list[Event]) -> bool:
        """Events that are due again right after being sent were rejected, and must not flood the journal."""
        now_s = anyio.current_time()
        if not events or (events == self._unheeded and now_s < self._sent_s + _REPEAT_S):
            if events:
                log.warning("the scheduler rejects node events; `keelrack export` shows why", first=events[0])
            self._unheeded = events
            return False
        await self._lease.confirm()
        await publish_events(self._kube.cluster, (replace(event, source=SOURCE) for event in events))
        self._unheeded, self._sent_s = events, now_s
        return True

    def _observe(self, comparison: NodeComparison, nodes: Mapping[str, LiveNode]) -> None:
        """Sets the gauges, and logs what is new among the things that they count."""
        doubted, causes = len(comparison.doubted), comparison.inventory.unplaced
        unplaced = {name for name in causes if nodes[name].node.gpus}
        conditions = Counter(
            each for live in nodes.values() if live.node.rack for each in live.node.unknown_conditions
        )
        was_doubted, were_unplaced, old_conditions = self._logged
        if doubted and not was_doubted:
            log.error("most nodes fell silent at once, and none is failed", nodes=doubted)
        for name in sorted(unplaced - were_unplaced):
            log.warning("node is in no rack", node=name, cause=causes[name])
        for each in sorted(conditions.keys() - old_conditions):
            log.warning("node condition not understood, and ignored", condition=each, nodes=conditions[each])
        self._logged = bool(doubted), unplaced, set(conditions)
        DOUBTED.set(doubted)
        UNPLACED.set(len(unplaced))
        CONDITIONS.set(conditions.total())
