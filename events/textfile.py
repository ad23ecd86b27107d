"""Reads the text files that users hand us. They may be compressed, and `-` is standard input.

Text is UTF-8, or UTF-16 if it starts with a byte order mark. No other encoding is guessed at.
"""

import io
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import webencodings

from keelrack.events.errors import BadInput

FilePath = str | os.PathLike[str]

# A few hundred KB can unpack to gigabytes, and a parser needs 20 times what it reads. So text is measured
# before it is parsed. Kubernetes's JSON has about 25 KB, 700 lines and 500 values for each node.
LINE_BYTES = 2 << 20  # an event has at most 256 KiB
DOCUMENT_BYTES = 160 << 20  # one emoji makes Python hold it in four times as much
DOCUMENT_VALUES = 5_000_000
_DOCUMENT_LINES = 5_000_000
_FILE_OF_LINES_BYTES = 256 << 20
_SMALL_FILE_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 16
_LINE = re.compile(r".*\n|.+")
_UNDECODED = re.compile("[\udc80-\udcff]+")
_NEEDS_CARE = re.compile("[\0\ufeff\udc80-\udcff]")
_ADVICE = "if it is an archive, unpack it; otherwise save it as UTF-8 text (CSV, for a workbook)"


def file_name(path: FilePath) -> str:
    """What a message calls the file."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: FilePath, *, strict: bool = True, most_bytes: int = _SMALL_FILE_BYTES) -> str:
    """The whole file, with "\\n" line ends. It may be one line, as JSON often is."""
    return "".join(_passages(path, strict, most_bytes, most_bytes))


def read_lines(
    path: FilePath, *, strict: bool = False, whole: bool = False, line_bytes: int = LINE_BYTES
) -> Iterator[tuple[int, str]]:
    """Each line as soon as it is there, with its number and its "\\n", which a last line may lack.

    Bytes that are not UTF-8 become U+FFFD, which suits a log. With `strict` they are refused.
    A caller that keeps what it reads says `whole`, and a file past the limit is refused before line 1.
    """
    passages = _passages(path, strict, _FILE_OF_LINES_BYTES if whole else None, line_bytes)
    return enumerate((line for passage in passages for line in _LINE.findall(passage)), 1)


def check_values(text: str, name: str, marks: str = ",[{", most: int = DOCUMENT_VALUES) -> None:
    """Call it before parsing a document, in which each value follows one of the `marks`."""
    if sum(map(text.count, marks)) > most:
        raise BadInput(f"{name}: it is over the limit of {most:,} values; give it in smaller parts")


def _passages(path: FilePath, strict: bool, most_bytes: int | None, line_bytes: int) -> Iterator[str]:
    """The text in runs of whole lines. Without `most_bytes`, it may be of any length."""
    name, number = file_name(path), 1
    rest: list[str] = []  # of the line that has begun
    rest_size = 0
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    chunks = _within_limits(_unpacked(path), name, most_bytes) if most_bytes else _unpacked(path)
    try:
        for chunk in webencodings.iter_decode(chunks, "utf-8", "surrogateescape")[0]:
            ends, newline, start = newlines.decode(chunk).rpartition("\n")
            if newline:
                passage, rest, rest_size = "".join([*rest, ends, "\n"]), [], 0
                if "\0" in passage or (not passage.isascii() and _NEEDS_CARE.search(passage)):
                    for at, line in enumerate(_LINE.findall(passage), number):
                        yield _checked(line, strict, name, at)
                else:
                    yield passage
                number += ends.count("\n") + 1
            rest.append(start)
            if (rest_size := rest_size + len(start)) > line_bytes:
                raise BadInput(f"{name}, line {number}: it is over the limit of {line_bytes >> 20} MiB")
    except UnicodeError as error:
        raise BadInput(f"{name}, from line {number}: the text's encoding is damaged ({error})") from None
    except EOFError:
        where = name if most_bytes else f"{name}, line {number}"
        raise BadInput(f"{where}: the compressed file is cut off; copy it again") from None
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror or error}") from None
    if last := "".join([*rest, newlines.decode("", final=True)]):
        yield _checked(last, strict, name, number)


def _within_limits(chunks: Iterator[bytes], name: str, most_bytes: int) -> Iterator[bytes]:
    """All is measured before any is decoded, which keeps a refusal quick."""
    held: deque[bytes] = deque()
    size = lines = 0
    for chunk in chunks:
        size, lines = size + len(chunk), lines + (chunk.count(b"\n") or chunk.count(b"\r"))
        if size > most_bytes or lines > _DOCUMENT_LINES:
            limit = f"{most_bytes >> 20} MiB" if size > most_bytes else f"{_DOCUMENT_LINES:,} lines"
            raise BadInput(f"{name}: its text is over the limit of {limit}; give it in smaller parts")
        held.append(chunk)
    while held:
        yield held.popleft()


def _unpacked(path: FilePath) -> Iterator[bytes]:
    from xopen import xopen  # it loads every decompressor, which `keelrack --help` should not wait for

    with ExitStack() as stack:
        source: Any = sys.stdin.buffer
        if os.fspath(path) != "-":
            # Without the file's name xopen goes by its content, and `export > x.gz` is not compressed.
            named = stack.enter_context(open(path, "rb"))
            source = stack.enter_context(open(named.fileno(), "rb", closefd=False))
        try:
            stream: Any = xopen(source, "rb", threads=0)
            # read1 returns what is there, so a line from a pipe does not wait for a full buffer.
            yield from iter(lambda: stream.read1(_CHUNK_BYTES), b"")
        except Exception as error:  # each decompressor has an error class of its own
            if isinstance(error, EOFError) or getattr(error, "errno", None):
                raise
            raise OSError(f"the compressed file is damaged ({error})") from None


def _checked(line: str, strict: bool, name: str, number: int) -> str:
    # A crash can leave a file's last line padded with zeros, or cut inside a character. The reader of
    # JSON reports that itself.
    cut_off = not line.endswith("\n") and line.startswith(("{", "\0"))
    if "\0" in line and not cut_off:
        raise BadInput(f"{name}, line {number}: this is binary data, not text; {_ADVICE}")
    if line.isascii():
        return line
    if strict and (found := _UNDECODED.search(line)) and not (cut_off and found.end() == len(line)):
        raise BadInput(f"{name}, line {number}: the text is not UTF-8; {_ADVICE}")
    return _UNDECODED.sub("\ufffd", line).removeprefix("\ufeff")  # files joined with `cat` keep their marks
