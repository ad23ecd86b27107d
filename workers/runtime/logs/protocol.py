"""What a reader of output and its holders say to each other, over plain NATS with no stream.

The reader sends `FindLogs` to everybody, and each holder that has some of the job's output answers with a
list of `RankLog`. An agent holds its own node's, and a Kubernetes executor that of all pods. The reader then
sends each log's holder `ReadLog`, and gets a `Piece` that says where to go on.

A user is told only of their own runs. A `user` of None is a trusted reader.
"""

import re
from typing import Annotated

from msgspec import Meta, Struct

from keelrack.events.owners import user_token

PIECE_BYTES = 256 * 1024
PODS = "%kubernetes"  # no node's token looks like this one

_Count = Annotated[int, Meta(ge=0, le=2**62)]


def node_token(node: str) -> str:
    """A node's name as one token of a subject, so that NATS permissions can tie an agent to its node."""
    return re.sub(rb"[^A-Za-z0-9_-]", lambda found: b"%%%02X" % found[0][0], node.encode()).decode()


def find_subject(cluster: str, user: str | None) -> str:
    return f"keelrack.{cluster}.agents.logs" + ("" if user is None else f".user.{user_token(user)}")


def read_subject(cluster: str, holder: str, user: str | None) -> str:
    """`holder` is a node's token, or PODS."""
    return f"keelrack.{cluster}.agents.{holder}.read" + ("" if user is None else f".{user_token(user)}")


class FindLogs(Struct, frozen=True):
    job: str


class RankLog(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's output on one node. `start` is the generation at which the whole job last started."""

    node: str
    epoch: Annotated[str, Meta(pattern=r"\A[0-9A-Za-z]{0,64}\Z")]  # the journal's id, and part of file names
    start: int
    rank: int
    ranks: int
    since: int  # the generation that brought the rank to this node
    written: float
    size: _Count | None = None  # Kubernetes does not tell
    replaced: str | None = None  # the node whose rank this one took over
    in_pod: bool = False
    note: str = ""  # what the reader should know, such as that only its end is kept


class ReadLog(Struct, frozen=True):
    """`position` is 0 for the beginning, or else a piece's. With `tail`, only so many last lines count."""

    job: str
    log: RankLog
    position: _Count = 0
    tail: _Count | None = None


class Piece(Struct, frozen=True, kw_only=True):
    """Part of a log, sent as MessagePack. The next request repeats its `position` and `tail`."""

    data: bytes = b""
    position: int = 0
    tail: int | None = None
    more: bool = False
    dropped: int = 0  # bytes before `data` that are no longer kept
    error: str | None = None
