"""The inbox: publishing events to it, and reading a message in it as an event."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import msgspec
from nats.js.errors import NotFoundError

from keelrack.events.codec import decode_message, encode, structured
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import InboxPosition
from keelrack.events.jetstream.nats_client import Outgoing
from keelrack.events.jetstream.publishing import store
from keelrack.events.jetstream.reader import StreamMessage, to_datetime
from keelrack.events.jetstream.streams import purge_before
from keelrack.events.owners import sent_by, source_of, user_of_token, user_token
from keelrack.events.schema import Event, SchedulerResumed, limits, to_ms, type_of

_BATCH_HEADER = "Keelrack-Batch"
_AVERTING = ("command.*", "node.*", "job.completed", "job.progressed", "job.updated", "user.*.job.updated")


class Sender(msgspec.Struct, frozen=True):
    """Who is waiting to hear about a message."""

    source: str | None = None
    id: str | None = None


class Gist(NamedTuple):
    """As much of a message as decides its turn. Events sent together share a `batch`."""

    type: str
    batch: str | None = None
    source: str | None = None
    job: str | None = None
    node: str | None = None
    generation: int | None = None


class _Fields(msgspec.Struct, frozen=True):
    source: str | None = None
    job: str | None = None
    node: str | None = None
    generation: int | None = None
    data: "_Fields | None" = None  # of a CloudEvent


_fields = msgspec.json.Decoder(_Fields)


async def publish_event(cluster: Cluster, event: Event) -> int:
    """Store an event in the inbox, and return its sequence number there. Retries store it once."""
    return await publish_events(cluster, [event])


async def publish_events(cluster: Cluster, events: Iterable[Event]) -> int:
    """Store events in order, many in flight at once, and return the last one's sequence number."""
    call = uuid.uuid4().hex
    return await store(cluster, "EVENTS", (_message(cluster, each, call, n) for n, each in enumerate(events)))


def _message(cluster: Cluster, event: Event, call: str, number: int) -> Outgoing:
    body = encode(event)
    if len(body) > (most := min(limits.EVENT_BYTES, cluster.most_bytes)):
        raise InvalidEvent(f"the event is {len(body):,} bytes; the limit is {most // 1024} KiB")
    owner = cluster.endpoint.owner
    place = ("events", "user", user_token(owner)) if owner else ("events",)
    headers = {"Nats-Msg-Id": f"{call}.{number}", _BATCH_HEADER: call}
    return Outgoing(cluster.subject(*place, type_of(event)), body, headers)


def read_event(message: StreamMessage) -> Event:
    """The event in a message, or InvalidEvent. Its subject must agree, since permissions go by subject."""
    event = decode_message(message.body, message.headers)
    user, on_subject = _user_and_type(message.subject)
    if type_of(event) != on_subject:
        raise InvalidEvent(
            f"the event's `type` is {type_of(event)}, but its subject says {on_subject[:100]!r}"
        )
    if isinstance(event, SchedulerResumed):
        raise InvalidEvent("only a scheduler may write scheduler.resumed")
    return event if user is None else sent_by(user, event)


def _user_and_type(subject: str) -> tuple[str | None, str]:
    """After `keelrack.C.events.` comes the type, or for a user `user.NAME.` and then the type."""
    match subject.split(".")[3:]:
        case ["user", token, *kind]:
            try:
                return user_of_token(token), ".".join(kind)
            except BadInput as error:
                raise InvalidEvent(f"the subject names no user: {error}") from None
        case kind:
            return None, ".".join(kind)


def sender_of(message: StreamMessage) -> Sender:
    """The `source` and `id` of a message that is no valid event, so that its publisher hears why."""
    try:
        sender = msgspec.json.decode(
            structured(message.body, message.headers).removeprefix(b"\xef\xbb\xbf"), type=Sender
        )
        user, _ = _user_and_type(message.subject)
    except (msgspec.DecodeError, InvalidEvent, UnicodeDecodeError, RecursionError):
        return Sender()
    if user is not None:  # or another sender would take this rejection for the verdict on its own event
        sender = Sender(source_of(user, sender.source), sender.id)
    too_long = max(len(sender.source or ""), len(sender.id or "")) > limits.IDENTITY_BYTES
    return Sender() if too_long else sender


def gist_of(message: StreamMessage) -> Gist:
    """Far cheaper than `read_event`, since it checks nothing. What cannot be read has no type."""
    batch = message.headers.get(_BATCH_HEADER) if message.headers else None
    try:
        user, kind = _user_and_type(message.subject)
        outer = _fields.decode(structured(message.body, message.headers).removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, InvalidEvent, UnicodeDecodeError, RecursionError):
        return Gist("")
    inner = outer.data or outer
    source = outer.source if user is None else source_of(user, outer.source)
    return Gist(kind, batch, source, inner.job, inner.node, inner.generation)


async def inbox_end(cluster: Cluster) -> InboxPosition | None:
    """The inbox's newest message, if it has any. nats-py leaves its time out of a stream's state."""
    info = await cluster.retry("look at the inbox", lambda: cluster.look_raw("EVENTS"))
    if not info["state"]["messages"]:
        return None
    whole, _, fraction = info["state"]["last_ts"].removesuffix("Z").partition(".")
    time_ns = to_ms(datetime.fromisoformat(f"{whole}Z")) * 10**6 + int(fraction.ljust(9, "0"))
    return InboxPosition(info["state"]["last_seq"], time_ns)


async def may_avert_timeouts_after(cluster: Cluster, seq: int) -> bool:
    """Whether a later message is of a type that can keep a deadline from being missed."""

    async def look() -> bool:
        for kind in _AVERTING:
            with suppress(NotFoundError):
                subject = cluster.subject("events", kind)
                await cluster.js.get_msg(cluster.stream("EVENTS"), seq + 1, subject, next=True)
                return True
        return False

    return await cluster.retry("search the inbox", look)


async def trim_inbox_before(cluster: Cluster, position: InboxPosition) -> None:
    """Try once, and only if that number still stands for that message."""
    message = await cluster.message("EVENTS", position.seq)
    if message and message.time == to_datetime(position.time_ns):
        await cluster.once("trim the inbox", lambda: purge_before(cluster, "EVENTS", position.seq))
