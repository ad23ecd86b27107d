"""A nats-py client that survives any subject and any header.

The server stores bytes that nats-py cannot parse, and nats-py then stops reading. One such message in
the inbox would stop every scheduler that ever came to it.
"""

import logging
import re

from nats.aio.client import Client
from nats.protocol import parser

# nats-py takes a form feed or a vertical tab for the end of a subject, which the server does not.
for _name in ("MSG_RE", "HMSG_RE"):
    _pattern = getattr(parser, _name).pattern.replace(rb"[^\s]", rb"[^ \t\r\n]").replace(rb"\s+", rb"[ \t]+")
    setattr(parser, _name, re.compile(_pattern))

# nats-py upgrades a plain stream to TLS, and asyncio then warns, to no purpose, whenever one closes.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))


class TolerantClient(Client):
    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if not (subject.isascii() and reply.isascii()):
            subject, reply = (each.decode(errors="replace").encode() for each in (subject, reply))
        await super()._process_msg(sid, subject, reply, data, headers)

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        try:
            return await super()._process_headers(headers)
        except (UnicodeDecodeError, IndexError):
            return None
