"""A connection between two processes of one job, which only a holder of the job's key can make or alter."""

import hmac
import json
import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

CHUNK_BYTES = 32_768
WINDOW_CHUNKS = 8  # of a step's input or output that may be on their way, so that no link ever has to wait

_FIRST_PORT, _PORTS, _TRIES = 61_000, 1_000, 4  # above the range from which Linux draws clients' ports
_GREETING_S = 20
_SIZES = struct.Struct("!II")


def _signed(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def _job_key() -> bytes:
    return os.environ["KEELRACK_JOB_KEY"].encode()


def job_ports() -> list[int]:
    """The head listens on the first of these that is free, and the other nodes try them all."""
    digest = _signed(_job_key(), b"ports")
    return [_FIRST_PORT + int.from_bytes(digest[4 * n : 4 * n + 4], "big") % _PORTS for n in range(_TRIES)]


class JobLink:
    """Each side first proves that it has the key, and then signs every message. Nothing is encrypted."""

    def __init__(self, connection: socket.socket, *, at_head: bool) -> None:
        """Raises OSError, having read no more than a greeting, if the other side is not of this job."""
        self._connection, self._reader = connection, connection.makefile("rb")
        self._sending, self._sent = threading.Lock(), 0
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(_GREETING_S)
            connection.sendall(mine := os.urandom(16))
            theirs = self._read(16)
            self._my_key = _signed(_job_key(), bytes([at_head]) + mine + theirs)
            self._their_key = _signed(_job_key(), bytes([not at_head]) + theirs + mine)
            connection.sendall(_signed(self._my_key, b"hello"))
            self._check(b"hello")
            connection.settimeout(None)
        except OSError:
            self.close()
            raise

    @classmethod
    def to_head(cls, host: str, port: int) -> "JobLink":
        return cls(socket.create_connection((host, port), _GREETING_S), at_head=False)

    def send(self, do: str, data: bytes = b"", **fields: Any) -> None:
        """Whoever reads from a broken link hears of that."""
        head = json.dumps({"do": do, **fields}).encode()
        frame = _SIZES.pack(len(head), len(data)) + head + data
        with self._sending, suppress(OSError):
            self._sent += 1
            self._connection.sendall(frame + _signed(self._my_key, b"%d" % self._sent + frame))

    def __iter__(self) -> Iterator[tuple[Message, bytes]]:
        received = 0
        with suppress(OSError):
            while True:
                head, data = map(self._read, _SIZES.unpack(sizes := self._read(_SIZES.size)))
                received += 1
                self._check(b"%d" % received + sizes + head + data)
                yield json.loads(head), data

    def finish(self) -> None:
        """Send no more. To close at once would drop what the other side has yet to read."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("the connection has ended")
        return data

    def _check(self, text: bytes) -> None:
        if not hmac.compare_digest(self._read(32), _signed(self._their_key, text)):
            raise ConnectionError("the other side does not have this job's key")


def in_background(work: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
