"""What the executor knows of Kubernetes through its watches: nodes, pods that hold GPUs, and job records."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

import anyio
import structlog
from lightkube import operators
from lightkube.resources import core_v1
from msgspec.structs import replace

from keelrack.events import clock
from keelrack.workers.kubernetes import names
from keelrack.workers.kubernetes.agenda import JobAgenda, Wakeup
from keelrack.workers.kubernetes.api import EXPIRED, Api, ApiFailure, ApiRefused
from keelrack.workers.kubernetes.nodes import MISSING, LiveNode, read_live_node
from keelrack.workers.kubernetes.pods import ForeignPod, RankPod, read_pod
from keelrack.workers.kubernetes.store import StoredRecord, read_stored
from keelrack.workers.kubernetes.template import Blueprint

T = TypeVar("T")

# A connection that died without a word looks like a quiet cluster, so silence ends in a fresh list.
_SILENCE_S = 300
_RETRY_S = 1

log = structlog.get_logger()


class _Mirror(Generic[T]):
    """A copy of one kind of object, kept up by listing and then watching.

    `items` holds what `read` makes of each object, unless that is None. Its keys are names, or
    `namespace/name` in a mirror of all namespaces. `changed(old, new)` is called only for a difference in
    what `read` returns, so heartbeats cost nothing further.
    """

    def __init__(
        self, api: Api, kind: Any, read: Callable[[Any], T | None], changed: Callable[..., None], **scope: Any
    ) -> None:
        self.items: dict[str, T] = {}
        self.current = False  # whether the watch is up, as far as can be told
        self._api, self._kind, self._read, self._changed, self._scope = api, kind, read, changed, scope

    async def load(self) -> None:
        pairs, self._version = await self._api.list(
            self._kind, lambda item: (self._key(item), self._read(item)), **self._scope
        )
        listed = dict(pairs)
        for key in [*listed, *self.items.keys() - listed.keys()]:
            self._set(key, listed.get(key))
        self.current = True

    async def follow(self) -> NoReturn:
        """For after a first `load`."""
        while True:
            try:
                if self.current:
                    await self._watch()
                await self.load()
            except ApiFailure as error:
                self.current = False
                if error.code != EXPIRED:
                    log.warning("watch broke", kind=self._kind.__name__, cause=str(error))
                await anyio.sleep(_RETRY_S)

    async def _watch(self) -> None:
        """Returns after a long silence. lightkube resumes a watch that the server ends in good order."""
        events: Any = self._api.client.watch(self._kind, resource_version=self._version, **self._scope)
        with self._api.plain_errors(), anyio.move_on_after(_SILENCE_S) as silence:
            async for change, item in events:
                silence.deadline = anyio.current_time() + _SILENCE_S
                self._set(self._key(item), None if change == "DELETED" else self._read(item))

    def _key(self, item: Any) -> str:
        name: str = item.metadata.name
        return f"{item.metadata.namespace}/{name}" if "namespace" in self._scope else name

    def _set(self, key: str, new: T | None) -> None:
        old = self.items.pop(key, None)
        if new is not None:
            self.items[key] = new
        if new != old:
            self._changed(old, new)


class View:
    """Wakes a job on the agenda, or sets `node_news`, when there may be something to do.

    `records` has, by key, those that may still have pods. `last_checkpoints` has, by key, the checkpoint
    that a pod told of as it was stopped, until somebody takes it. The pod itself may be gone by then.
    """

    def __init__(self, api: Api, blueprint: Blueprint, agenda: JobAgenda) -> None:
        self._blueprint, self._agenda = blueprint, agenda
        self._foreign: dict[str, set[str]] = defaultdict(set)
        self._abandoned: dict[str, set[str]] = defaultdict(set)
        self._ranks: dict[str, dict[str, RankPod]] = defaultdict(dict)
        self.last_checkpoints: dict[str, int] = {}
        self.node_news = Wakeup()
        as_node = partial(read_live_node, blueprint=blueprint)
        as_pod = partial(read_pod, cluster=blueprint.cluster, namespace=api.namespace)
        labels = {**names.cluster_labels(blueprint.cluster), names.KEY: operators.exists()}
        self.mirrors = nodes, _, records = (
            _Mirror(api, core_v1.Node, as_node, lambda _old, _new: self.node_news.set()),
            _Mirror(api, core_v1.Pod, as_pod, self._pod_changed, namespace="*"),
            _Mirror(api, core_v1.ConfigMap, self._read_record, self._record_changed, labels=labels),
        )
        self._nodes, self.records = nodes.items, records.items

    @property
    def current(self) -> bool:
        return all(mirror.current for mirror in self.mirrors)

    def node(self, name: str) -> LiveNode:
        foreign, stale = (min(pods.get(name, ()), default=None) for pods in (self._foreign, self._abandoned))
        return replace(self._nodes.get(name, MISSING), foreign_pod=foreign, stale_pod=stale)

    def nodes(self) -> dict[str, LiveNode]:
        records = (each.record for each in self.records.values() if not each.record.unknown)
        blocked = {node: record.command.job for record in records for node in record.blocked}
        return {name: replace(self.node(name), blocked_job=blocked.get(name)) for name in self._nodes}

    def pods(self, key: str) -> list[RankPod]:
        return list(self._ranks.get(key, {}).values())

    def _read_record(self, item: core_v1.ConfigMap) -> StoredRecord | None:
        """A day's worth of cleared records would take much memory, so only their expiry is noted."""
        try:
            stored = read_stored(item, self._blueprint.cluster)
        except ApiRefused as refusal:
            log.error("record unreadable", cause=str(refusal))
            return None
        if stored.record.cleared and stored.record.ended_s is not None:
            age_s = clock.wall.unstepped_s() - stored.record.ended_s
            self._agenda.wake(stored.key, self._blueprint.options.remember_s - age_s)
            return None
        return stored

    def _record_changed(self, old: StoredRecord | None, new: StoredRecord | None) -> None:
        if new:
            self._agenda.wake(new.key)
        if (old.record.blocked if old else ()) != (new.record.blocked if new else ()):
            self.node_news.set()

    def _pod_changed(self, old: RankPod | ForeignPod | None, new: RankPod | ForeignPod | None) -> None:
        if isinstance(old, RankPod):
            del self._ranks[old.key][old.name]
            if not self._ranks[old.key]:
                del self._ranks[old.key]
        if isinstance(new, RankPod):
            self._ranks[new.key][new.name] = new
            if new.last_checkpoint_s > self.last_checkpoints.get(new.key, 0):
                self.last_checkpoints[new.key] = new.last_checkpoint_s
        for pod, update in ((old, set.discard), (new, set.add)):
            if isinstance(pod, RankPod):
                self._agenda.wake(pod.key)
            if pod and (isinstance(pod, ForeignPod) or (pod.abandoned and not pod.released)):
                update((self._abandoned if isinstance(pod, RankPod) else self._foreign)[pod.node], pod.name)
                self.node_news.set()
