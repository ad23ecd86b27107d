"""A command or notice too large for one message goes to the object store, and a stub names it."""

import hashlib

import msgspec

from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.objects import get_object, put_object


class Stub(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has no `slices`, so a worker that does not know of overflow cannot take it for a layout."""

    type: str
    overflow: str | None = None
    job: str | None = None
    generation: int | None = None
    seq: int | None = None
    source: str | None = None
    id: str | None = None


stubs = msgspec.json.Decoder(Stub)


async def spill(cluster: Cluster, body: bytes) -> bytes:
    """Store a message's body, and return the stub to send in its place."""
    name = hashlib.sha256(body).hexdigest()
    await put_object(cluster, "OVERFLOW", name, body)
    return msgspec.json.encode(msgspec.structs.replace(stubs.decode(body), overflow=name))


async def unspill(cluster: Cluster, name: str) -> bytes:
    body = await get_object(cluster, "OVERFLOW", name)
    if body is None:
        raise KeelrackError(f"the object {name} is no longer in {cluster.stream('OVERFLOW')}")
    return body
