"""The note beside a live copy that says how fresh it is.

An idle cluster writes no records, so the copy alone cannot tell a quiet hour from a dead projector.
"""

from pathlib import Path

import msgspec


class CopyStatus(msgspec.Struct, frozen=True):
    """The copy has all that the journal with this id held at `as_of_ms`."""

    journal: str
    last_seq: int
    as_of_ms: int


def beside(database: Path, suffix: str) -> Path:
    return database.with_name(f"{database.name}.{suffix}")


def write_status(database: Path, status: CopyStatus) -> None:
    partial = beside(database, "status.partial")
    partial.write_bytes(msgspec.json.encode(status))
    partial.replace(beside(database, "status"))


def read_status(database: Path) -> CopyStatus | None:
    """None for a database that no projector keeps."""
    try:
        return msgspec.json.decode(beside(database, "status").read_bytes(), type=CopyStatus)
    except (OSError, ValueError):
        return None
