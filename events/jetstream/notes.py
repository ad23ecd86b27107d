"""Small values that services share, such as a lease. Each is the last message on a subject of its own.

A note's revision is that message's sequence number, and 0 before there is one.
"""

import time
from datetime import datetime

from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster
from keelrack.events.jetstream.nats_client import Outgoing
from keelrack.events.jetstream.publishing import check_refusal, store, store_after


async def read_note(cluster: Cluster, name: str) -> RawStreamMsg | None:
    """An attempt, for `Cluster.retry`."""
    try:
        return await cluster.js.get_last_msg(cluster.stream("LEASES"), cluster.subject("leases", name))
    except NotFoundError:
        await cluster.look("LEASES")  # it may be the stream that is missing
        return None


async def replace_note(
    cluster: Cluster,
    name: str,
    revision: int,
    body: bytes,
    headers: dict[str, str] | None = None,
    timeout_s: float = REQUEST_TIMEOUT_S,
) -> int:
    """An attempt, for `Cluster.retry`. It returns the new revision, or 0 if another write came first."""
    sent_at, message = time.monotonic(), Outgoing(cluster.subject("leases", name), body, headers)
    ack = await store_after(cluster, revision, message, timeout_s, on_subject=True)
    if not (ack.seq or ack.error):
        raise TimeoutError
    if not ack.seq:
        check_refusal(cluster, "LEASES", ack.error)
        cluster.check_access(sent_at)
    return ack.seq


async def note_backup(cluster: Cluster) -> None:
    await store(cluster, "LEASES", [Outgoing(cluster.subject("leases", "backup"), b"")])


async def last_backup(cluster: Cluster) -> datetime:
    """By the server's clock. A cluster that has had none counts from its creation."""

    async def attempt() -> datetime:
        note = await read_note(cluster, "backup")
        return (note and note.time) or datetime.fromisoformat((await cluster.look_raw("LEASES"))["created"])

    return await cluster.retry("look for the last backup", attempt)
