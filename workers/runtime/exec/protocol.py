"""What the caller of a command and the holder of its rank say to each other, as MessagePack over plain NATS.

The caller only asks, and the holder only answers, once for each request. `Open` starts the command. From
then on the caller keeps one `Read` waiting for output, and sends its input with `Write`. Both are numbered,
so a request whose answer was lost can be repeated. A command whose caller falls silent is ended.
"""

from typing import Annotated

from msgspec import Meta, Struct

from keelrack.events.owners import user_token

PIECE_BYTES = 64 * 1024
WAIT_S = 1.0  # a holder answers within this time, even with nothing to say
SILENCE_S = 30.0

_Extent = Annotated[int, Meta(ge=0, le=65_535)]


def exec_subject(cluster: str, holder: str, user: str | None) -> str:
    """`holder` is a node's token, or PODS."""
    return f"keelrack.{cluster}.agents.{holder}.exec" + ("" if user is None else f".{user_token(user)}")


class TerminalSize(Struct, frozen=True):
    rows: _Extent
    columns: _Extent


class _Request(Struct, frozen=True, kw_only=True, tag=True):
    session: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]  # drawn by the caller


class Open(_Request, frozen=True, kw_only=True):
    """With a `size`, the command gets a terminal of the type `term`, and all its output comes from there."""

    job: str
    job_id: int
    rank: int
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    size: TerminalSize | None = None
    term: str = "dumb"


class Write(_Request, frozen=True, kw_only=True):
    """Input, a terminal's new size, or with `last` the end of the input. Numbers count from 0."""

    number: int
    data: Annotated[bytes, Meta(max_length=PIECE_BYTES)] = b""
    size: TerminalSize | None = None
    last: bool = False


class Read(_Request, frozen=True, kw_only=True):
    number: int


class Close(_Request, frozen=True, kw_only=True):
    pass


Request = Open | Write | Read | Close


class ExecReply(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """If it is `busy`, ask the same again. The last answer to a `Read` has an `exit_code` or an `error`."""

    busy: bool = False
    stdout: bytes = b""
    stderr: bytes = b""
    exit_code: int | None = None
    error: str | None = None
