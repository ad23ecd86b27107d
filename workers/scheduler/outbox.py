"""Sending the commands and notices of records that the journal already holds."""

from collections.abc import Iterable, Iterator
from typing import Literal

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.notices import notice_body
from keelrack.events.jetstream.overflow import spill
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import store
from keelrack.events.schema import Accepted, BaseCommand, Command, Duplicate, Record, Reject, type_of


def commands_in(records: Iterable[Record]) -> list[Command]:
    return [each for record in records for each in record.decisions if isinstance(each, BaseCommand)]


async def send_commands(cluster: Cluster, commands: Iterable[Command]) -> None:
    """They get no message id: a new leader's repeat must reach a worker, however soon it comes."""
    await _send(cluster, "COMMANDS", ((type_of(command), encode(command)) for command in commands))


async def send_notices(cluster: Cluster, records: Iterable[Record]) -> None:
    await _send(cluster, "NOTICES", (notice for record in records for notice in _notices(record)))


def _notices(record: Record) -> Iterator[tuple[str, bytes]]:
    sender = record.event or record
    notices = [each for each in record.decisions if not isinstance(each, BaseCommand)]
    if sender.id is not None and not any(isinstance(each, Reject | Duplicate) for each in notices):
        notices.insert(0, Accepted())
    for notice in notices:
        yield type_of(notice), notice_body(notice, record.seq, sender.source, sender.id)


async def _send(
    cluster: Cluster, stream: Literal["COMMANDS", "NOTICES"], bodies: Iterable[tuple[str, bytes]]
) -> None:
    prefix, most_bytes = cluster.subject(stream.lower()), cluster.most_bytes
    messages = [
        Outgoing(f"{prefix}.{kind}", body if len(body) <= most_bytes else await spill(cluster, body))
        for kind, body in bodies
    ]
    await store(cluster, stream, messages)
