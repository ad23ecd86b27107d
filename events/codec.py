"""JSON to events and back. Whatever decodes is safe to hand to the reducer."""

import re
from itertools import accumulate
from typing import Any

import msgspec

from keelrack.events.errors import InvalidEvent
from keelrack.events.schema import EVENT_TYPES, Event, limits
from keelrack.events.validation import validate

CLOUD_EVENT_PREFIX = "keelrack."

_BOM = b"\xef\xbb\xbf"
_LONGEST_MESSAGE = 500
# An unclosed string matches too, or each of its escaped quotes would start a new search.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_BRACKET = re.compile(rb"[\[\]{}]")

_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)
_encoder = msgspec.json.Encoder()


class _CloudEvent(msgspec.Struct):
    """A structured CloudEvent. Extension attributes are allowed and ignored."""

    specversion: str
    type: str
    source: str
    id: str
    time: str | None = None
    data: dict[str, Any] | None = None
    data_base64: str | None = None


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


def _decode(data: bytes) -> Event:
    try:
        return _events.decode(data)
    except msgspec.ValidationError:
        fields = msgspec.json.decode(data)
        if not isinstance(fields, dict) or "specversion" not in fields:
            raise
    return _events.decode(encode(_unwrap(msgspec.convert(fields, _CloudEvent))))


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
