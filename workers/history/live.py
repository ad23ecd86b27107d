"""Finds a live cluster's history: the projector's copy if it is on this machine, else the journal itself."""

from pathlib import Path

import anyio

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint, find_local_server
from keelrack.events.jetstream.journal import last_head
from keelrack.events.jetstream.streams import describe
from keelrack.workers.history import DATABASE
from keelrack.workers.history.status import read_status
from keelrack.workers.transfer.export import export_journal

_CATCH_UP_S = 5.0


async def find_copy(endpoint: Endpoint, directory: Path, journal: Path) -> tuple[Path, int] | None:
    """The copy, once it has had a moment to catch up, and the journal's last record. Else fill `journal`."""
    local = find_local_server(endpoint.url)
    async with connect(endpoint) as cluster:
        identity, head = (await describe(cluster)).id, await last_head(cluster)
        end = head.last if head else 0
        for database in (Path(each, DATABASE) for each in (local and local.directory, directory) if each):
            if (status := read_status(database)) and status.journal == identity:
                with anyio.move_on_after(_CATCH_UP_S):
                    while not _holds(database, end):  # noqa: ASYNC110 (another process writes the file)
                        await anyio.sleep(0.05)
                return database, end
        await export_journal(cluster, journal)
    return None


def _holds(database: Path, seq: int) -> bool:
    status = read_status(database)
    return status is not None and status.last_seq >= seq and database.exists()
