"""What nats-py lacks: a client that survives any subject and any header, and pipelined requests.

The server stores bytes that nats-py cannot parse, and nats-py then stops reading. One such message in
the inbox would stop every scheduler that ever came to it. Other clients in the process are not affected.
"""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import module_from_spec
from itertools import count
from typing import Any, NamedTuple

import anyio
from nats.aio.client import Client, Srv
from nats.aio.msg import Msg
from nats.protocol import parser


def _parser_class() -> Any:
    """nats-py takes a form feed or a vertical tab for the end of a subject, and the server does not.

    Its patterns are globals of its parser's module, so they are corrected in a private copy of that module.
    """
    spec: Any = parser.__spec__
    copy = module_from_spec(spec)
    spec.loader.exec_module(copy)
    for name in ("MSG_RE", "HMSG_RE"):
        pattern = getattr(copy, name).pattern.replace(rb"[^\s]", rb"[^ \t\r\n]").replace(rb"\s+", rb"[ \t]+")
        setattr(copy, name, re.compile(pattern))
    return copy.Parser


_Parser = _parser_class()


class TolerantClient(Client):
    def __init__(self) -> None:
        super().__init__()
        self._ps = _Parser(self)

    def _connect_command(self) -> bytes:
        # nats-py has just upgraded the stream to TLS, if it is going to, without telling asyncio's
        # protocol. asyncio would then log a needless warning when the stream closes.
        writer: Any = getattr(self._transport, "_io_writer", None)
        if writer and writer.get_extra_info("ssl_object") and (protocol := writer.transport.get_protocol()):
            protocol._over_ssl = True
        return super()._connect_command()

    async def _attempt_reconnect(self) -> None:
        self._abort()
        await super()._attempt_reconnect()

    async def _connect_to_server(self, s: Srv) -> None:
        self._abort()
        await super()._connect_to_server(s)

    def _abort(self) -> None:
        """nats-py waits for the old connection to close, which takes 30 s with TLS if the server is gone."""
        if writer := getattr(self._transport, "_io_writer", None):
            with suppress(AttributeError):  # asyncio's TLS transport, if it was closed before
                writer.transport.abort()

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if not (subject.isascii() and reply.isascii()):
            subject, reply = (each.decode(errors="replace").encode() for each in (subject, reply))
        await super()._process_msg(sid, subject, reply, data, headers)

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (UnicodeDecodeError, IndexError):
            return None


class Outgoing(NamedTuple):
    subject: str
    body: bytes
    headers: dict[str, str] | None = None


class _Flight:
    def __init__(self, size: int) -> None:
        self.replies: list[Msg | None] = [None] * size
        self.missing = size
        self.over = asyncio.Event()


class Pipeline:
    """Many requests in flight on one reply subscription, which is faster than a task for each.

    It takes the place of nats-py's `publish_async`, whose future never resolves on a refusal.
    """

    def __init__(self, nc: Client) -> None:
        self._nc = nc
        self._inbox = ""
        self._numbers = count()
        self._flights: dict[str, _Flight] = {}

    async def request(self, messages: Sequence[Outgoing], timeout_s: float) -> list[Msg | None]:
        """Send the messages in order. None stands for a reply that did not come."""
        if not self._inbox:  # on first use, because some users may not subscribe to replies at all
            self._inbox = self._nc.new_inbox()
            await self._nc.subscribe(f"{self._inbox}.*.*", cb=self._receive)
        number = str(next(self._numbers))
        flight = self._flights[number] = _Flight(len(messages))
        try:
            for index, (subject, body, headers) in enumerate(messages):
                await self._nc.publish(subject, body, f"{self._inbox}.{number}.{index}", headers)
            with anyio.move_on_after(timeout_s):
                await flight.over.wait()
        finally:
            del self._flights[number]
        return flight.replies

    def give_up(self) -> None:
        """Stop waiting, since the connection is lost."""
        for flight in self._flights.values():
            flight.over.set()

    async def _receive(self, reply: Msg) -> None:
        _, number, index = reply.subject.rsplit(".", 2)
        flight = self._flights.get(number)
        if flight is not None and flight.replies[int(index)] is None:
            flight.replies[int(index)] = reply
            flight.missing -= 1
            if not flight.missing:
                flight.over.set()
