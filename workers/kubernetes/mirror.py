"""A local copy of one kind of object, kept up by listing and then watching."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import anyio
import httpx2
import msgspec
import structlog
from lightkube import ApiError, ConfigError

from keelrack.events.errors import KeelrackError
from keelrack.workers.kubernetes.api import Api

T = TypeVar("T")

# A connection that died without a word looks like a quiet cluster, so silence ends in a fresh list.
_SILENCE_S = 300
_RETRY_S = 1

log = structlog.get_logger()


class Mirror(Generic[T]):
    """`items` holds what `read` makes of each object, unless that is None.

    Keys are names, or `namespace/name` in a mirror of all namespaces. `changed(old, new)` is called only
    for a difference in what `read` returns, so heartbeats cost nothing further.
    """

    def __init__(
        self,
        api: Api,
        kind: Any,
        read: Callable[[Any], T | None],
        changed: Callable[[T | None, T | None], None],
        *,
        labels: Any = None,
        namespace: str | None = None,
    ) -> None:
        self.items: dict[str, T] = {}
        self.current = False  # whether the watch is up, as far as can be told
        self._api, self._kind, self._read, self._changed = api, kind, read, changed
        self._scope = {"labels": labels, "namespace": namespace}
        self._version = ""

    async def load(self) -> None:
        pairs, self._version = await self._api.list(
            self._kind, lambda item: (self._key(item), self._read(item)), **self._scope
        )
        listed = dict(pairs)
        for key in [*listed, *self.items.keys() - listed.keys()]:
            self._set(key, listed.get(key))
        self.current = True

    async def follow(self) -> None:
        """Runs until cancelled, after a first `load`."""
        while True:
            try:
                if self.current:
                    await self._watch()
                await self.load()
            except (KeelrackError, httpx2.HTTPError, ConfigError, OSError, msgspec.DecodeError) as error:
                self.current = False
                expired = isinstance(error, ApiError) and error.status.code == 410
                if not expired:
                    log.warning("watch broke", kind=self._kind.__name__, cause=str(error) or repr(error))
                await anyio.sleep(_RETRY_S)

    async def _watch(self) -> None:
        """Returns after a long silence. lightkube resumes a watch that the server ends in good order."""
        events: Any = self._api.client.watch(self._kind, resource_version=self._version, **self._scope)
        with anyio.move_on_after(_SILENCE_S) as silence:
            async for change, item in events:
                silence.deadline = anyio.current_time() + _SILENCE_S
                self._set(self._key(item), None if change == "DELETED" else self._read(item))

    def _key(self, item: Any) -> str:
        name: str = item.metadata.name
        return f"{item.metadata.namespace}/{name}" if self._scope["namespace"] else name

    def _set(self, key: str, new: T | None) -> None:
        old = self.items.pop(key, None)
        if new is not None:
            self.items[key] = new
        if new != old:
            self._changed(old, new)
