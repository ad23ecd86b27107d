"""Reads the text files that users hand us. They may be compressed, and `-` is standard input.

Text is UTF-8, or UTF-16 if it starts with a byte order mark. No other encoding is guessed at.

A few hundred KB can unpack to gigabytes, and a parser needs 20 times what it reads. So text is measured
before it is parsed: a file that is kept whole by its size, and any other by the size of each line.
"""

import io
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import webencodings

from keelrack.events.errors import BadInput

FilePath = str | os.PathLike[str]

# Kubernetes's JSON has about 25 KB, 700 lines and 500 values for each node.
LINE_BYTES = 2 << 20  # an event has at most 256 KiB
DOCUMENT_BYTES = 160 << 20  # one emoji makes Python hold it in four times as much
DOCUMENT_VALUES = 5_000_000
_DOCUMENT_LINES = 5_000_000
_FILE_OF_LINES_BYTES = 256 << 20
_SMALL_FILE_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 16
_LINE = re.compile(r".*\n|.+")
_ADVICE = "if it is an archive, unpack it; otherwise save it as UTF-8 text (CSV, for a workbook)"


def file_name(path: FilePath) -> str:
    """What a message calls the file."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put a place, such as a file and its line, before the message of any BadInput from within."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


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
    name, number, size = file_name(path), 1, 0
    begun = [""]  # the pieces of the line that has not ended, which are `size` long
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    chunks = _within_limits(_unpacked(path), name, most_bytes) if most_bytes else _unpacked(path)
    # All but plain ASCII goes line by line, so that a complaint comes at its own line, after all before it.
    pieces = (
        piece
        for chunk in chunks
        for piece in ([chunk] if chunk.isascii() and b"\0" not in chunk else chunk.splitlines(keepends=True))
    )
    try:
        for text in webencodings.iter_decode(pieces, "utf-8", "strict" if strict else "replace")[0]:
            ends, newline, start = newlines.decode(text).rpartition("\n")
            if newline:
                passage, begun, size = "".join([*begun, ends, "\n"]), [], 0
                yield _checked(passage, name, number)
                number += ends.count("\n") + 1
            begun.append(start)
            if (size := size + len(start)) > line_bytes:
                raise BadInput(f"{name}, line {number}: it is over the limit of {line_bytes >> 20} MiB")
    except UnicodeDecodeError as error:
        if not (error.reason == "unexpected end of data" and "".join(begun).startswith("{")):
            raise BadInput(f"{name}, line {number}: the text is not UTF-8; {_ADVICE}") from None
        begun.append("\ufffd")
    except EOFError:
        where = name if most_bytes else f"{name}, line {number}"
        raise BadInput(f"{where}: the compressed file is cut off; copy it again") from None
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror or error}") from None
    # A crash can leave a journal's last line cut inside a character, or padded with zeros. The reader of
    # JSON reports that itself.
    last = "".join([*begun, newlines.decode("", final=True)])
    yield last if last.startswith(("{", "\0")) else _checked(last, name, number)


def _checked(text: str, name: str, number: int) -> str:
    if "\0" in text:
        raise BadInput(f"{name}, line {number}: this is binary data, not text; {_ADVICE}")
    return text.removeprefix("\ufeff")  # files joined with `cat` keep their marks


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
