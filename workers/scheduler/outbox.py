"""Sending the commands and notices of records that the journal already holds."""

from collections.abc import Iterable, Iterator
from typing import Literal

from keelrack.events.codec import encode
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.nats_client import Outgoing
from keelrack.events.jetstream.notices import notice_body
from keelrack.events.jetstream.objects import spill
from keelrack.events.jetstream.publishing import store
from keelrack.events.jetstream.reader import last_messages
from keelrack.events.schema import (
    Accepted,
    BaseCommand,
    Command,
    Duplicate,
    JobNotice,
    Record,
    Reject,
    type_of,
)

_ID = "Nats-Msg-Id"
_OTHER_NOTICES = 1_000  # executors' alarms, and the repeats of earlier take-overs


def commands_in(records: Iterable[Record]) -> list[Command]:
    return [each for record in records for each in record.decisions if isinstance(each, BaseCommand)]


async def send_commands(cluster: Cluster, commands: Iterable[Command]) -> None:
    """They get no message id: a new leader's repeat must reach a worker, however soon it comes."""
    await _send(cluster, "COMMANDS", (Outgoing(type_of(command), encode(command)) for command in commands))


async def send_notices(cluster: Cluster, records: Iterable[Record]) -> None:
    await _send(cluster, "NOTICES", (notice for record in records for notice in _notices(record)))


async def resend_notices(cluster: Cluster, records: Iterable[Record]) -> None:
    """For a new leader. It leaves out the jobs' notices that did go out, so that the feed has each once.

    Their message ids do that too, but the server remembers an id for only two minutes.
    """
    notices = [notice for record in records for notice in _notices(record)]
    if any(each.headers for each in notices):
        # An id that is missed here costs only a repeat, so a take-over does not wait for more.
        latest = await last_messages(cluster, "NOTICES", len(notices) + _OTHER_NOTICES)
        sent = {message.headers.get(_ID) for message in latest if message.headers}
        notices = [each for each in notices if not each.headers or each.headers[_ID] not in sent]
    await _send(cluster, "NOTICES", notices)


def _notices(record: Record) -> Iterator[Outgoing]:
    sender = record.event or record
    notices = [each for each in record.decisions if not isinstance(each, BaseCommand)]
    if sender.id is not None and not any(isinstance(each, Reject | Duplicate) for each in notices):
        notices.insert(0, Accepted())
    for index, notice in enumerate(notices):
        body = notice_body(notice, record.seq, sender.source, sender.id)
        # The time tells this record from another of its number, should the journal lose its tail.
        headers = {_ID: f"{record.seq}-{index}-{record.time}"} if isinstance(notice, JobNotice) else None
        yield Outgoing(type_of(notice), body, headers)


async def _send(cluster: Cluster, stream: Literal["COMMANDS", "NOTICES"], unsent: Iterable[Outgoing]) -> None:
    """Each comes with only its type for a subject."""
    prefix, most_bytes = cluster.subject(stream.lower()), cluster.most_bytes
    messages = [
        Outgoing(f"{prefix}.{kind}", body if len(body) <= most_bytes else await spill(cluster, body), headers)
        for kind, body, headers in unsent
    ]
    await store(cluster, stream, messages)
