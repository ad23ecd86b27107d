"""What the executor knows of Kubernetes through its watches: nodes, pods that hold GPUs, and job records."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import anyio
import structlog
from lightkube import operators
from lightkube.resources.core_v1 import ConfigMap, Node, Pod
from msgspec import Struct

from keelrack.events import clock
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.api import Api, Refused
from keelrack.workers.kubernetes.manifests import Blueprint
from keelrack.workers.kubernetes.mirror import Mirror
from keelrack.workers.kubernetes.node_events import Facts
from keelrack.workers.kubernetes.nodes import read_live_node
from keelrack.workers.kubernetes.plan import Site
from keelrack.workers.kubernetes.pods import ForeignPod, RankPod, read_pod
from keelrack.workers.kubernetes.store import Stored, read_stored

log = structlog.get_logger()


class _Summary(Struct, frozen=True):
    """`cleared_s` is when the job ended, once nothing but its record is left."""

    key: str
    job: str
    version: str
    blocked: tuple[str, ...]
    cleared_s: float | None
    live: Stored | None


class View:
    """Calls `wake_job(key, delay_s)` and `wake_nodes()` when there may be something to do."""

    def __init__(
        self,
        api: Api,
        blueprint: Blueprint,
        wake_job: Callable[[str, float], None],
        wake_nodes: Callable[[], None],
    ) -> None:
        self._cluster, self._options = blueprint.cluster, blueprint.options
        self._wake_job, self._wake_nodes = wake_job, wake_nodes
        self._foreign: dict[str, set[str]] = defaultdict(set)
        self._abandoned: dict[str, set[str]] = defaultdict(set)
        self._ranks: dict[str, dict[str, RankPod]] = {}
        self._last_checkpoints: dict[str, int] = {}
        self._nodes = Mirror(
            api,
            Node,
            lambda item: read_live_node(
                item, self._options.rack_labels, blueprint.template.tolerations, self._options.node_rules
            ),
            lambda _old, _new: wake_nodes(),
        )
        self._pods = Mirror(
            api,
            Pod,
            lambda item: read_pod(item, self._cluster, api.namespace),
            self._pod_changed,
            namespace="*",
        )
        labels = {**names.cluster_labels(self._cluster), names.KEY: operators.exists()}
        self._records = Mirror(api, ConfigMap, self._summarise, self._record_changed, labels=labels)
        self._mirrors = (self._nodes, self._pods, self._records)

    @property
    def current(self) -> bool:
        return all(mirror.current for mirror in self._mirrors)

    async def load(self) -> None:
        for mirror in self._mirrors:
            await mirror.load()

    async def follow(self) -> None:
        async with anyio.create_task_group() as watches:
            for mirror in self._mirrors:
                watches.start_soon(mirror.follow)

    def site(self, node: str) -> Site:
        live = self._nodes.items.get(node)
        return Site(
            lost=live is None or bool(live.node.faults) or bool(self._abandoned.get(node)),
            occupied=bool(self._foreign.get(node)),
            unschedulable=live is not None and live.node.cordoned,
            tainted=live is not None and live.tainted,
        )

    def is_followed(self, key: str) -> bool:
        """Whether the job has a record that is yet to be reported or cleared."""
        summary = self._records.items.get(key)
        return summary is not None and summary.live is not None and not summary.live.record.reported

    def jobs(self) -> list[tuple[Stored, list[RankPod]]]:
        """The records that may still have pods, each with its pods."""
        return [(each.live, self.pods(each.key)) for each in self._records.items.values() if each.live]

    def pods(self, key: str) -> list[RankPod]:
        return list(self._ranks.get(key, {}).values())

    def last_checkpoint_s(self, key: str) -> int:
        """Once: the checkpoint that a pod told of as it was stopped. The pod itself may be gone by now."""
        return self._last_checkpoints.pop(key, 0)

    def gpus(self, node: str) -> int:
        live = self._nodes.items.get(node)
        return (live.node.gpus if live else None) or NVL72_GPUS_PER_NODE

    def facts(self, unknown: Mapping[str, str]) -> Facts:
        """`unknown` has, by node, a pod of a job that the scheduler does not know."""
        return Facts(
            nodes=self._nodes.items,
            foreign={**unknown, **{node: min(pods) for node, pods in self._foreign.items() if pods}},
            abandoned={node: min(pods) for node, pods in self._abandoned.items() if pods},
            blocked={node: each.job for each in self._records.items.values() for node in each.blocked},
        )

    def _summarise(self, item: ConfigMap) -> _Summary | None:
        try:
            stored = read_stored(item, self._cluster)
        except Refused as refusal:
            log.error("record unreadable", cause=str(refusal))
            return None
        record = stored.record
        cleared_s = record.ended_s if record.cleared else None
        live = None if record.cleared else stored
        blocked = () if record.unknown else record.blocked
        return _Summary(stored.key, record.command.job, stored.version, blocked, cleared_s, live)

    def _record_changed(self, old: _Summary | None, new: _Summary | None) -> None:
        if new and new.cleared_s is not None:
            self._wake_job(new.key, new.cleared_s + self._options.remember_s - clock.wall.unstepped_s())
        elif new:
            self._wake_job(new.key, 0)
        if (old.blocked if old else ()) != (new.blocked if new else ()):
            self._wake_nodes()

    def _pod_changed(self, old: RankPod | ForeignPod | None, new: RankPod | ForeignPod | None) -> None:
        if isinstance(old, RankPod):
            del self._ranks[old.key][old.name]
            if not self._ranks[old.key]:
                del self._ranks[old.key]
        if isinstance(new, RankPod):
            self._ranks.setdefault(new.key, {})[new.name] = new
        if isinstance(new, RankPod) and new.last_checkpoint_s > self._last_checkpoints.get(new.key, 0):
            self._last_checkpoints[new.key] = new.last_checkpoint_s
        for pod, update in ((old, set.discard), (new, set.add)):
            if isinstance(pod, RankPod):
                self._wake_job(pod.key, 0)
                if pod.abandoned and not pod.released:
                    update(self._abandoned[pod.node], pod.name)
                    self._wake_nodes()
            elif pod:
                update(self._foreign[pod.node], pod.name)
                self._wake_nodes()
