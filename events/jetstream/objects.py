"""Whole objects in the cluster's object stores, for what does not fit in a message.

Those are snapshots, and commands and notices that overflow. A stub is then sent in their place.
"""

import hashlib
import io
from base64 import urlsafe_b64encode
from contextlib import suppress
from typing import Literal

import anyio
import msgspec
from nats.js.api import ObjectInfo, ObjectMeta
from nats.js.errors import APIError, DigestMismatchError, NotFoundError, ObjectDeletedError

from keelrack.events.errors import KeelrackError, Refused
from keelrack.events.jetstream.cluster import Cluster

Bucket = Literal["SNAPSHOTS", "OVERFLOW"]

# nats-py waits for ever for a chunk that is missing, so a read gets time in proportion to its size.
_READ_S = 5.0
_READ_TRIES = 2
_OUT_OF_STORAGE = (10002, 10023)
_SLOWEST_BYTES_PER_S = 2**20


async def put_object(
    cluster: Cluster, bucket: Bucket, name: str, content: bytes, description: str = ""
) -> None:
    async def attempt() -> None:
        objects = await cluster.js.object_store(cluster.stream(bucket))
        try:
            await objects.put(name, content, ObjectMeta(name=name, description=description))
        except APIError as error:
            if error.err_code in _OUT_OF_STORAGE:
                raise Refused(f"the store of {cluster} is full: {error.description}") from None
            raise

    await cluster.retry(f"write to the {bucket.lower()}", attempt)


async def get_object(cluster: Cluster, bucket: Bucket, name: str) -> bytes | None:
    """The object, or None if it is gone, incomplete or fails its SHA-256 checksum."""

    async def attempt() -> bytes | None:
        objects = await cluster.js.object_store(cluster.stream(bucket))
        with suppress(NotFoundError, ObjectDeletedError, DigestMismatchError):
            for _ in range(_READ_TRIES):  # an outage in between fails `get_info`, and is sat out
                size = (await objects.get_info(name)).size or 0
                with anyio.move_on_after(_READ_S + size / _SLOWEST_BYTES_PER_S):
                    await objects.get(name, content := io.BytesIO())  # its own way takes quadratic time
                    return content.getvalue()
        return None

    return await cluster.retry(f"read the {bucket.lower()}", attempt)


async def list_objects(cluster: Cluster, bucket: Bucket) -> list[ObjectInfo]:
    async def attempt() -> list[ObjectInfo]:
        objects = await cluster.js.object_store(cluster.stream(bucket))
        with suppress(NotFoundError), anyio.fail_after(_READ_S):
            return await objects.list(ignore_deletes=True)
        return []

    return await cluster.retry(f"list the {bucket.lower()}", attempt)


async def delete_object(cluster: Cluster, bucket: Bucket, name: str) -> None:
    async def attempt() -> None:
        objects = await cluster.js.object_store(cluster.stream(bucket))
        with suppress(NotFoundError, ObjectDeletedError):
            await objects.delete(name)
        # The store keeps a note of each deletion, which every later listing would have to read.
        note = f"$O.{cluster.stream(bucket)}.M.{urlsafe_b64encode(name.encode()).decode()}"
        await cluster.js.purge_stream(f"OBJ_{cluster.stream(bucket)}", subject=note)

    await cluster.retry(f"delete from the {bucket.lower()}", attempt)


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
