"""Reads an event file: JSON Lines of bare events."""

import sys
from collections.abc import Callable, Iterable, Iterator

import msgspec

from keelrack.events.codec import decode_event
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.schema import Event
from keelrack.events.textfile import FilePath, file_name, read_lines

Warn = Callable[[str], None]


def warn_on_stderr(message: str) -> None:
    print(f"keelrack: warning: {message}", file=sys.stderr)


def json_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """The numbered lines of a JSON Lines file that are not blank."""
    return (each for each in read_lines(path, strict=True) if each[1].strip())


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
    return decode_events(file_name(path), json_lines(path))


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
