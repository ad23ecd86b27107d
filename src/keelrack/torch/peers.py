"""Connections between the workers of one job, beside PyTorch's own: for votes, copies and signs of life.

Each worker listens on its node's address. Both ends of a connection prove that they know the job's key before
either reads anything else. Nothing here depends on a collective, so an aborted one cannot falsify a vote.
"""

import hmac
import json
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from keelrack.torch.sockets import listen

Address = tuple[str, int]

_HANDSHAKE_S = 10
_POLL_S = 0.05
_PROOF_BYTES = 32


def sign(key: bytes, *words: bytes) -> bytes:
    return hmac.digest(key, b"".join(words), "sha256")


class Channel:
    """One connection. It carries messages in JSON, and bytes whose length a message has announced."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection

    def prove(self, key: bytes, *, is_caller: bool) -> None:
        """Each end signs both ends' challenges and its own role, so no proof can be used twice."""
        mine = secrets.token_bytes(_PROOF_BYTES)
        self.socket.sendall(mine)
        theirs = self._read(_PROOF_BYTES)
        self.socket.sendall(sign(key, bytes([is_caller]), mine, theirs))
        if not hmac.compare_digest(self._read(_PROOF_BYTES), sign(key, bytes([not is_caller]), theirs, mine)):
            raise ConnectionRefusedError("the other end does not know this job's key")

    def send(self, *message: Any) -> None:
        text = json.dumps(message).encode()
        self.socket.sendall(len(text).to_bytes(8) + text)

    def receive(self) -> Any:
        return json.loads(self._read(int.from_bytes(self._read(8))))

    def fill(self, memory: memoryview) -> None:
        while memory:
            if not (count := self.socket.recv_into(memory, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("a peer closed its connection")
            memory = memory[count:]

    def cut(self) -> None:
        """Wake whoever waits on it. The socket is closed once nobody refers to it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.socket.close()

    def _read(self, count: int) -> bytes:
        self.fill(memoryview(received := bytearray(count)))
        return bytes(received)


class PeerLost(ConnectionError):
    """A connection to another worker has failed."""


class Peers:
    """`handlers` answer the messages that come in, by their first word, on the connection's thread."""

    def __init__(self, host: str, key: bytes, rank: int) -> None:
        self.key, self._rank = key, rank
        self.handlers: dict[str, Callable[..., None]] = {"vote": self._take_vote, "ping": Channel.send}
        self.addresses: Sequence[Address] = ()
        self._generation = -1
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._called: dict[tuple[int, str], Channel] = {}
        self._votes: defaultdict[tuple[int, int], SimpleQueue[list[int]]] = defaultdict(SimpleQueue)
        self._listener = listen(host, 0)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="keelrack-listener", daemon=True).start()

    def open(self, generation: int) -> None:
        """Take calls from the workers of this generation. Those of an earlier one may only ping."""
        self.cut()
        with self._lock:
            self._generation = generation
            self._votes.clear()

    def cut(self) -> None:
        with self._lock:
            for channel in self._channels:
                channel.cut()
            self._generation, self._channels, self._called = -1, set(), {}

    def call(self, worker: int, purpose: str) -> Channel:
        """A connection that lasts for this generation. Each thread names a purpose of its own."""
        if channel := self._called.get((worker, purpose)):
            return channel
        generation = self._generation
        channel = Channel(socket.create_connection(self.addresses[worker], _HANDSHAKE_S))
        channel.socket.settimeout(None)
        self._admit(channel, generation)
        channel.prove(self.key, is_caller=True)
        channel.send(generation)
        with self._lock:
            if channel in self._channels:
                self._called[worker, purpose] = channel
        return channel

    def vote(self, numbers: list[int], check: Callable[[], None]) -> list[int]:
        """Wait until every worker has voted, and give the greatest number in each place.

        In round k a worker tells the one that is 2**k ahead all that it has heard. `check` ends the wait by
        raising an error.
        """
        size, distance = len(self.addresses), 1
        while distance < size:
            try:
                self.call((self._rank + distance) % size, "vote").send("vote", distance, numbers)
            except OSError as error:
                raise PeerLost(error) from error
            with self._lock:
                inbox = self._votes[self._generation, distance]
            while True:
                with suppress(Empty):
                    numbers = list(map(max, numbers, inbox.get(timeout=_POLL_S)))
                    break
                check()
            distance *= 2
        return numbers

    def if_current(self, channel: Channel, act: Callable[[], None]) -> None:
        """What a connection has brought counts only if it has not been cut meanwhile."""
        with self._lock:
            if channel in self._channels:
                act()

    def _take_vote(self, channel: Channel, distance: int, numbers: list[int]) -> None:
        self.if_current(channel, lambda: self._votes[self._generation, distance].put(numbers))

    def _admit(self, channel: Channel, generation: int) -> None:
        with self._lock:
            if generation < 0 or generation != self._generation:
                raise ConnectionAbortedError("the job's members have changed")
            self._channels.add(channel)

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            channel = Channel(connection)
            connection.settimeout(_HANDSHAKE_S)
            channel.prove(self.key, is_caller=False)
            connection.settimeout(None)
            if (generation := channel.receive()[0]) != "ping":
                self._admit(channel, generation)
            while True:
                kind, *arguments = channel.receive()
                self.handlers[kind](channel, *arguments)


def pinger(address: Address, key: bytes, timeout_s: float) -> Channel:
    """A connection that outlasts generations, and on which "ping" gets an empty answer."""
    channel = Channel(socket.create_connection(address, timeout_s))
    channel.prove(key, is_caller=True)
    channel.send("ping")
    return channel
