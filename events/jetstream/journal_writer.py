"""Appending to the journal. Each message names the one before it, so two writers cannot both succeed."""

import msgspec

from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster
from keelrack.events.jetstream.entries import HEAD_HEADER, Head
from keelrack.events.jetstream.errors import Fenced
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import check_refusal, store_after

ENTRY_BYTES = 512 * 1024  # where a writer closes an entry; one large record may take it far beyond


async def append(cluster: Cluster, position: int, head: Head, lines: bytes) -> int:
    """Store an entry right after `position` and return its own, or raise Fenced.

    A large entry goes in parts, and exists only once its last part does. The parts go one at a time:
    of several fenced writes in flight, the server refuses the first and may store the rest.
    """
    size = cluster.most_bytes
    starts = range(0, max(len(lines), 1), size)
    for part, start in enumerate(starts, 1):
        stamp = msgspec.json.encode(msgspec.structs.replace(head, part=part, parts=len(starts))).decode()
        message = Outgoing(cluster.subject("journal"), lines[start : start + size], {HEAD_HEADER: stamp})
        await _append_part(cluster, position, message, stamp)
        position += 1
    return position


async def _append_part(cluster: Cluster, position: int, message: Outgoing, stamp: str) -> None:
    async def attempt() -> None:
        ack = await store_after(cluster, position, message, REQUEST_TIMEOUT_S)
        if ack.error and not cluster.clustered:
            # A single 2.10 server counts a write that its account had no room for, except by subject.
            ack = await store_after(cluster, position, message, REQUEST_TIMEOUT_S, on_subject=True)
        if ack.seq == position + 1 and not ack.error:
            return
        check_refusal(cluster, "JOURNAL", ack.error)
        # Neither silence nor a refusal says who won: an earlier try of this very write may have.
        landed = await cluster.message("JOURNAL", position + 1)
        if landed and (landed.headers or {}).get(HEAD_HEADER) == stamp:
            return
        last_seq = (await cluster.info("JOURNAL")).state.last_seq
        if landed or last_seq not in (position, position + 1):
            raise Fenced(f"someone else has written to the journal of {cluster}")
        raise TimeoutError(ack.error.description if ack.error else "")

    await cluster.retry("write to the journal", attempt)
