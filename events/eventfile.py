"""Reads an event file: JSON Lines of bare events."""

import sys
from collections.abc import Callable, Iterable, Iterator

import msgspec

from keelrack.events.codec import decode_event
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.schema import Event
from keelrack.events.textfile import LINE_BYTES, FilePath, file_name, read_lines

Warn = Callable[[str], None]

_MOST_BLANK_LINES = 1_000_000
_MOST_BLANK_BYTES = 64 << 20


def warn_on_stderr(message: str) -> None:
    print(f"keelrack: warning: {message}", file=sys.stderr)


def json_lines(
    path: FilePath, *, whole: bool = False, line_bytes: int = LINE_BYTES
) -> Iterator[tuple[int, str]]:
    """The numbered lines of a JSON Lines file that are not blank.

    A journal may be of any length. Its reader checks each of these lines, so only the blanks need a limit.
    """
    blanks = blank_bytes = 0
    for number, line in read_lines(path, strict=True, whole=whole, line_bytes=line_bytes):
        if line.strip():
            yield number, line
            continue
        blanks, blank_bytes = blanks + 1, blank_bytes + len(line)
        if blanks > _MOST_BLANK_LINES or blank_bytes > _MOST_BLANK_BYTES:
            raise BadInput(
                f"{file_name(path)}, line {number}: its blank lines are over the limit of "
                f"{_MOST_BLANK_LINES:,}, or {_MOST_BLANK_BYTES >> 20} MiB; remove them"
            )


def is_cut_off(line: str) -> bool:
    """Whether this is a last line that its writer did not finish."""
    if line.endswith("\n") or not line.lstrip().startswith(("{", "\0")):
        return False
    try:
        msgspec.json.decode(line.rstrip("\0") or "{")  # a crash can leave zeros at a file's end
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def read_events(path: FilePath) -> Iterator[tuple[int, Event]]:
    """Each event with its line's number, in the file's order. Any bad line raises BadInput."""
    return decode_events(file_name(path), json_lines(path, whole=True))


def decode_events(
    name: str, lines: Iterable[tuple[int, str]], warn: Warn | None = None
) -> Iterator[tuple[int, Event]]:
    """With `warn`, a cut-off last line is left out, unless it is all there is."""
    for count, (number, line) in enumerate(lines):
        try:
            yield number, decode_event(line.strip())
        except InvalidEvent as error:
            if warn and count and is_cut_off(line):
                warn(f"{name}, line {number}: the last line is cut off, and was left out")
                return
            pretty = not count and (line.lstrip().startswith("[") or line.strip() == "{")
            hint = "; write one JSON object on each line, as `jq -c` does" if pretty else ""
            raise BadInput(f"{name}, line {number}: {error}{hint}") from None
