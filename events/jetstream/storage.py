"""How full the server's store is, and when the journal was last backed up."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from nats.js.api import StreamConfig
from nats.js.errors import APIError, NotFoundError

from keelrack.events.jetstream.cluster import Cluster, Stream
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import store

_BOUNDED: tuple[Stream, ...] = ("EVENTS", "NOTICES")
_TOO_LARGE = 10047
_LARGEST = 2**50
_PRECISION = 0.01


class StoreGauge:
    """The inbox and the notices may grow to their own limits at any time, so their room is not counted."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asked: tuple[int, int] | None = None
        self._room = 0

    async def fill(self) -> float | None:
        """The share in use of the room for the journal and its snapshots. None if no limit can be learnt."""
        cluster = self._cluster
        used = reserved = 0
        for kind in _BOUNDED:
            info = await cluster.info(kind)
            used -= info.state.bytes * (copies := info.config.num_replicas or 1)
            reserved += (info.config.max_bytes or 0) * copies
        account = await cluster.retry("look at the store", cluster.js.account_info)
        used += account.storage
        if account.limits.max_storage > 0:
            self._room = account.limits.max_storage - reserved
        elif cluster.clustered:
            return None
        elif (asked := (cluster.disconnects, reserved)) != self._asked:
            config = (await cluster.info("LEASES")).config
            self._room = await cluster.once("measure the store", lambda: self._unreserved_bytes(config))
            self._asked = asked
        return max(used, 0) / max(self._room, 1)

    async def _unreserved_bytes(self, existing: StreamConfig) -> int:
        """A server tells no client its limit. But asked to create a stream that exists, with some size, it
        first says whether that size would fit, and then refuses either way.
        """
        fits, too_large = 1, _LARGEST
        while too_large - fits > max(1, _PRECISION * fits):
            size = max(fits + 1, int((fits * too_large) ** 0.5))
            try:
                await self._cluster.js.add_stream(replace(existing, max_bytes=size))
            except APIError as error:
                fits, too_large = (fits, size) if error.err_code == _TOO_LARGE else (size, too_large)
        return fits


async def note_backup(cluster: Cluster) -> None:
    await store(cluster, "LEASES", [Outgoing(cluster.subject("leases", "backup"), b"")])


async def last_backup(cluster: Cluster) -> datetime:
    """By the server's clock. A cluster that has had none counts from its creation."""

    async def look() -> datetime:
        with suppress(NotFoundError):
            note = await cluster.js.get_last_msg(
                cluster.stream("LEASES"), cluster.subject("leases", "backup")
            )
            if note.time:
                return note.time
        return datetime.fromisoformat((await cluster.look_raw("LEASES"))["created"])

    return await cluster.retry("look for the last backup", look)
