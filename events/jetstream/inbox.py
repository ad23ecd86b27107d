"""The inbox: publishing events to it, and reading a message in it as an event."""

import re
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import msgspec

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import InvalidEvent
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.entries import InboxPosition
from keelrack.events.jetstream.pipeline import Outgoing
from keelrack.events.jetstream.publishing import store
from keelrack.events.jetstream.reader import Stored
from keelrack.events.schema import Event, SchedulerResumed, limits, type_of

_CLOUD_ATTRIBUTES = ("specversion", "type", "source", "id", "time")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_QUOTED_PAIR = re.compile(r"\\(.)")


class Sender(msgspec.Struct, frozen=True):
    """Who is waiting to hear about a message."""

    source: str | None = None
    id: str | None = None


async def publish_event(cluster: Cluster, event: Event) -> int:
    """Store an event in the inbox, and return its sequence number there. Retries store it once."""
    return await publish_events(cluster, [event])


async def publish_events(cluster: Cluster, events: Iterable[Event]) -> int:
    """Store events in order, many in flight at once, and return the last one's sequence number."""
    call = uuid.uuid4().hex
    return await store(
        cluster, "EVENTS", (_message(cluster, each, f"{call}.{n}") for n, each in enumerate(events))
    )


def _message(cluster: Cluster, event: Event, message_id: str) -> Outgoing:
    body = encode(event)
    if len(body) > (most := min(limits.EVENT_BYTES, cluster.most_bytes)):
        raise InvalidEvent(f"the event is {len(body):,} bytes; the limit is {most // 1024} KiB")
    return Outgoing(cluster.subject("events", type_of(event)), body, {"Nats-Msg-Id": message_id})


def read_event(message: Stored) -> Event:
    """The event in a message, or InvalidEvent. Its subject must agree, since permissions go by subject."""
    event = decode_event(_structured(message))
    on_subject = message.subject.split(".", 3)[3]
    if type_of(event) != on_subject:
        raise InvalidEvent(
            f"the event's `type` is {type_of(event)}, but its subject says {on_subject[:100]!r}"
        )
    if isinstance(event, SchedulerResumed):
        raise InvalidEvent("only a scheduler may write scheduler.resumed")
    return event


def sender_of(message: Stored) -> Sender:
    """The `source` and `id` of a message that is no valid event, so that its publisher hears why."""
    try:
        sender = msgspec.json.decode(_structured(message).removeprefix(b"\xef\xbb\xbf"), type=Sender)
    except (msgspec.DecodeError, InvalidEvent, UnicodeDecodeError, RecursionError):
        return Sender()
    too_long = max(len(sender.source or ""), len(sender.id or "")) > limits.IDENTITY_BYTES
    return Sender() if too_long else sender


async def resume_after(cluster: Cluster, last_read: InboxPosition) -> int:
    """The number in the present inbox after which every message is unread.

    It is `last_read.seq`, unless the inbox was made anew or lost its tail. Then its numbers have been
    given out a second time, and only the messages' times can tell.
    """
    read_at = _EPOCH + timedelta(microseconds=last_read.time_ns // 1000)
    if (same := await cluster.message("EVENTS", last_read.seq)) and same.time == read_at:
        return last_read.seq
    state = (await cluster.info("EVENTS")).state
    low, high = max(state.first_seq - 1, 0), state.last_seq
    while low < high:
        middle = (low + high + 1) // 2
        message = await cluster.message("EVENTS", middle)
        if message and message.time and message.time > read_at:
            high = middle - 1
        else:
            low = middle
    return low


def _structured(message: Stored) -> bytes:
    """A CloudEvent in binary mode has its attributes in headers; they are moved into the body."""
    if not message.headers:
        return message.body
    headers = {name.lower(): value for name, value in message.headers.items()}
    if "ce-specversion" not in headers or headers.get("content-type", "").lower().startswith(
        "application/cloudevents"
    ):
        return message.body
    try:
        envelope = {
            name: _unescape(headers[f"ce-{name}"]) for name in _CLOUD_ATTRIBUTES if f"ce-{name}" in headers
        }
        # The body is checked by itself, or it could close the envelope and add attributes of its own.
        data = msgspec.json.decode(message.body or b"{}", type=msgspec.Raw)
        return encode({**envelope, "data": data})
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidEvent(
            f"the CloudEvent's headers are not UTF-8, or its body is not JSON: {error}"
        ) from None


def _unescape(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = _QUOTED_PAIR.sub(r"\1", value[1:-1])
    return unquote(value, errors="strict")
