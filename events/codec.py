"""JSON to events and back. Whatever decodes is safe to hand to the reducer."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

import msgspec

from keelrack.events.errors import InvalidEvent
from keelrack.events.schema import EVENT_TYPES, Event, JobSubmitted, limits
from keelrack.events.validation import TRACEPARENT, validate

CLOUD_EVENT_PREFIX = "keelrack."

_BOM = b"\xef\xbb\xbf"
_LONGEST_MESSAGE = 500
# An unclosed string matches too, or each of its escaped quotes would start a new search.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_QUOTED_PAIR = re.compile(r"\\(.)")
_CLOUD_ATTRIBUTES = ("specversion", "type", "source", "id", "time", "traceparent")
_BRACKET = re.compile(rb"[\[\]{}]")

_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_encoder = msgspec.json.Encoder()


class _CloudEvent(msgspec.Struct):
    """A structured CloudEvent. Extension attributes are allowed, and all but `traceparent` are ignored."""

    specversion: str
    type: str
    source: str
    id: str
    time: str | None = None
    data: dict[str, Any] | None = None
    data_base64: str | None = None
    traceparent: Any = None


def encode(message: object) -> bytes:
    """An event, a decision or a record as JSON."""
    return _encoder.encode(message)


def decode_event(body: bytes | str) -> Event:
    """Read plain JSON or a structured CloudEvent, or raise InvalidEvent."""
    data = body.encode(errors="surrogatepass") if isinstance(body, str) else bytes(body)
    if len(data) > limits.EVENT_BYTES:
        raise InvalidEvent(f"the event is {len(data):,} bytes; the limit is {limits.EVENT_BYTES // 1024} KiB")
    _check_nesting(data)
    try:
        event = _decode(data.removeprefix(_BOM))
    except msgspec.ValidationError as error:
        raise InvalidEvent(_explain(str(error))) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidEvent(f"the event is not valid JSON in UTF-8: {error}") from None
    validate(event)
    return event


def decode_message(body: bytes, headers: Mapping[str, str] | None) -> Event:
    """As `decode_event`, for a message of NATS or HTTP, whose headers may hold part of the event."""
    event = decode_event(structured(body, headers))
    if not headers:
        return event
    return _traced(
        event, next((text for name, text in headers.items() if name.lower() == "traceparent"), None)
    )


def structured(body: bytes, headers: Mapping[str, str] | None) -> bytes:
    """A CloudEvent in binary mode has its attributes in headers; they are moved into the body."""
    named = {name.lower(): value for name, value in (headers or {}).items()}
    if "ce-specversion" not in named or named.get("content-type", "").lower().startswith(
        "application/cloudevents"
    ):
        return body
    try:
        envelope = {
            name: _unescape(named[f"ce-{name}"]) for name in _CLOUD_ATTRIBUTES if f"ce-{name}" in named
        }
        # The body is checked by itself, or it could close the envelope and add attributes of its own.
        data = msgspec.json.decode(body.removeprefix(_BOM) or b"{}", type=msgspec.Raw)
        return encode({**envelope, "data": data})
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidEvent(
            f"the CloudEvent's headers are not UTF-8, or its body is not JSON: {error}"
        ) from None


def _unescape(value: str) -> str:
    if len(value) > 1 and value[0] == value[-1] == '"':
        value = _QUOTED_PAIR.sub(r"\1", value[1:-1])
    return unquote(value, errors="strict")


def _decode(data: bytes) -> Event:
    try:
        return _events.decode(data)
    except msgspec.ValidationError:
        fields = msgspec.json.decode(data)
        if not isinstance(fields, dict) or "specversion" not in fields:
            raise
    envelope = msgspec.convert(fields, _CloudEvent)
    return _traced(_events.decode(encode(_unwrap(envelope))), envelope.traceparent)


def _traced(event: Event, traceparent: object) -> Event:
    """As the W3C asks, a trace context that is malformed is dropped, and spoils nothing else."""
    untraced = isinstance(event, JobSubmitted) and event.traceparent is None
    if untraced and isinstance(traceparent, str) and re.fullmatch(TRACEPARENT, traceparent):
        return msgspec.structs.replace(event, traceparent=traceparent)
    return event


def _unwrap(envelope: _CloudEvent) -> dict[str, Any]:
    if envelope.specversion != "1.0":
        raise InvalidEvent('a CloudEvent\'s `specversion` must be "1.0"')
    if not envelope.type.startswith(CLOUD_EVENT_PREFIX):
        raise InvalidEvent(
            f"a CloudEvent's `type` must be {CLOUD_EVENT_PREFIX}<type>, not {envelope.type[:100]!r}"
        )
    if envelope.data_base64 is not None:
        raise InvalidEvent("`data_base64` is not read; put the event's fields in `data`")
    fields = envelope.data or {}
    outer = {
        "type": envelope.type.removeprefix(CLOUD_EVENT_PREFIX),
        "source": envelope.source,
        "id": envelope.id,
        "time": envelope.time,
    }
    for name, value in outer.items():
        if value is not None and fields.setdefault(name, value) != value:
            raise InvalidEvent(f"`data.{name}` contradicts the CloudEvent's own `{name}`")
    return fields


def _check_nesting(data: bytes) -> None:
    """msgspec answers deep nesting with a RecursionError, so the depth is measured first."""
    if data.count(b"{") + data.count(b"[") <= limits.NESTING:
        return
    brackets = _BRACKET.findall(_STRING.sub(b"", data))
    if max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0) > limits.NESTING:
        raise InvalidEvent(f"the event's nesting is deeper than {limits.NESTING}")


def _explain(message: str) -> str:
    """msgspec quotes the input, which may be long; the field's path comes last and must stay."""
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:200]}...{message[-200:]}"
    if message.startswith("Invalid value") and message.endswith("`$.type`"):
        return f"{message}; the types are {', '.join(EVENT_TYPES)}"
    return message
