"""Tells a publisher's second try from another sender's event that has the same `Nats-Msg-Id`.

The server goes by that header alone, whoever sent it, so two programs that both count from 1 would lose
events to each other. The inbox therefore remembers ids only for the shortest time that NATS allows, and
the leader skips a message only if all of it, subject and body too, has come before. A new leader notes the
last messages that were decided. The repeat of an older one is left to the reducer, which goes by `source`
and `id`.
"""

import hashlib
from collections import OrderedDict

from keelrack.events.jetstream.reader import StreamMessage

_WINDOW_NS = 120 * 10**9
_MOST_REMEMBERED = 200_000


class Repeats:
    def __init__(self) -> None:
        self._first_tries: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # their numbers and times

    def is_repeat(self, message: StreamMessage) -> bool:
        if not message.headers or "Nats-Msg-Id" not in message.headers:
            return False
        headers = sorted(each for each in message.headers.items() if each[0] != "Nats-Request-Info")
        key = hashlib.sha256(ascii((message.subject, headers)).encode() + message.body).digest()
        seq, time_ns = self._first_tries.get(key, (message.seq, 0))
        if seq != message.seq and abs(message.time_ns - time_ns) < _WINDOW_NS:
            return True
        self._first_tries[key] = message.seq, message.time_ns
        if len(self._first_tries) > _MOST_REMEMBERED:
            self._first_tries.popitem(last=False)
        return False
