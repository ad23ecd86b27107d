"""Watching how full the server's store is, and when the journal was last backed up."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import anyio
from nats.js.api import StreamConfig
from nats.js.errors import APIError

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster, Stream
from keelrack.events.jetstream.notes import last_backup
from keelrack.workers.scheduler import metrics

_BOUNDED: tuple[Stream, ...] = ("EVENTS", "NOTICES")
_TOO_LARGE = 10047
_LARGEST = 2**50
_PRECISION = 0.01
_STORE_EVERY_S = 1.0
_STORE_ALARMS = {
    0.7: "Run `keelrack archive`",
    0.9: "Until `keelrack archive` has made room, only faults, workers' reports and deadlines are decided",
}


class StoreWatch:
    """For every scheduler, since none can lead once the store is full."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asked: tuple[int, int] | None = None
        self._room = 0
        self._fill = 0.0

    @property
    def is_short(self) -> bool:
        """What is left is kept for repairs, and for the snapshot that an archive has to store."""
        return self._fill >= max(_STORE_ALARMS)

    async def run(self, leads: Callable[[], bool], alarm: Callable[[str], Awaitable[None]]) -> NoReturn:
        told = 0.0
        while True:
            with suppress(KeelrackError):  # scheduling does not depend on it
                self._fill = await self._measure()
                metrics.STORE_FILL.set(self._fill)
                metrics.BACKUP_TIME.set((await last_backup(self._cluster)).timestamp())
            level = max((each for each in _STORE_ALARMS if self._fill >= each), default=0.0)
            if level > told and leads():
                advice = f"{_STORE_ALARMS[level]}. See KeelrackStoreFilling in docs/operating/runbook.md."
                await alarm(f"the store of NATS is {self._fill:.0%} full. {advice}")
            told = level if leads() else 0.0
            await anyio.sleep(_STORE_EVERY_S)

    async def _measure(self) -> float:
        """The share in use of the room for the journal and its snapshots, or 0 if no limit can be learnt.

        The inbox and the notices may grow to their own limits at any time, so their room is not counted.
        """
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
            return 0.0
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
