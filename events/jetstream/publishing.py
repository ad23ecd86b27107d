"""Publishing to streams: in order, pipelined, and done only once the server has stored each message."""

import time
from collections.abc import Iterable, Iterator

import msgspec
from nats.aio.msg import Msg

from keelrack.events.errors import Refused
from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster, Stream
from keelrack.events.jetstream.nats_client import Outgoing

# From 2.11, a write that meets another still on its way to the replicas gets the second code.
_CONTESTED = (10071, 10164)
_WINDOW_MESSAGES = (32, 512)
_WINDOW_S = 0.1  # whatever others publish waits behind a window, a node's fault too
_WINDOW_BYTES = 2 * 2**20
_STORE_FAILED = 10077
_OUT_OF_STORAGE = (10002, 10023, 10047)


class AckError(msgspec.Struct, frozen=True):
    code: int = 0
    err_code: int = 0
    description: str = ""


class Ack(msgspec.Struct, frozen=True):
    """JetStream's answer to a publish. With neither `seq` nor `error`, the outcome is unknown."""

    seq: int = 0
    error: AckError | None = None


_acks = msgspec.json.Decoder(Ack)


def read_ack(reply: Msg | None) -> Ack:
    return _acks.decode(reply.data) if reply is not None and reply.data else Ack()


async def store(cluster: Cluster, stream: Stream, messages: Iterable[Outgoing]) -> int:
    """Store the messages at least once each, and return the stream's sequence number for the last."""
    last_seq = 0
    for window in _windows(messages):
        last_seq = await _store_window(cluster, stream, window)
    return last_seq


async def store_after(
    cluster: Cluster, last_seq: int, message: Outgoing, timeout_s: float, *, on_subject: bool = False
) -> Ack:
    """Try once to store a message as the one that follows `last_seq` in its stream, or on its subject.

    Never give it a message id: with one, the loser of a race can be told that it succeeded.
    """
    # Old servers take an expected sequence of 0 for no expectation, except in the form for subjects.
    by_subject = on_subject or not last_seq
    fence = "Nats-Expected-Last-Subject-Sequence" if by_subject else "Nats-Expected-Last-Sequence"
    fenced = message._replace(headers={**(message.headers or {}), fence: str(last_seq)})
    (reply,) = await cluster.pipeline.request([fenced], timeout_s)
    return read_ack(reply)


def check_refusal(cluster: Cluster, stream: Stream, error: AckError | None) -> None:
    """Raise if the server declined for a reason that a fail-over does not explain."""
    if error is None or error.err_code in _CONTESTED:
        return
    if stream == "EVENTS" and error.err_code == _STORE_FAILED and "maximum" in error.description:
        raise Refused(
            f"the inbox of {cluster} is full; check that a scheduler is running, then send the event again"
        )
    if error.err_code in _OUT_OF_STORAGE or error.code == 400:
        raise Refused(f"{cluster} refused a write to its {stream.lower()}: {error.description}")


async def _store_window(cluster: Cluster, stream: Stream, window: list[Outgoing]) -> int:
    async def attempt() -> int:
        replies = await cluster.pipeline.request(window, REQUEST_TIMEOUT_S)
        for index, reply in enumerate(replies):
            ack = read_ack(reply)
            if not ack.seq:
                del window[:index]
                check_refusal(cluster, stream, ack.error)
                if reply is not None and not reply.data:  # nothing listens: an election, or no such stream
                    await cluster.check_exists(stream)
                raise TimeoutError(ack.error.description if ack.error else "")
        return ack.seq

    return await cluster.retry(f"write to the {stream.lower()}", attempt)


def _windows(messages: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    """Each is as long as the caller, at its pace with the one before, can store in a moment."""
    fewest, most = _WINDOW_MESSAGES
    window: list[Outgoing] = []
    size, length = 0, 2 * fewest
    for message in messages:
        window.append(message)
        size += len(message.body)
        if len(window) >= length or size >= _WINDOW_BYTES:
            began = time.monotonic()
            yield window
            quick = time.monotonic() - began < _WINDOW_S
            window, size, length = [], 0, min(most, 2 * length) if quick else max(fewest, length // 2)
    if window:
        yield window
