"""Opens the text files that users hand us, however they were saved: gzip, BOM, UTF-16, CRLF, or `-`."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

from keelrack.events.errors import BadInput

FilePath = str | os.PathLike[str]

# A snapshot of the largest cluster is one line, so the bound is generous. It only stops a file with
# no line ends from filling the memory.
_LONGEST_LINE = 1 << 29
_HEAD_BYTES = 8
_GZIP = b"\x1f\x8b"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"%PDF-": "a PDF document",
}


def file_name(path: FilePath) -> str:
    """What a message calls the file."""
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: FilePath) -> str:
    """The whole file, with "\\n" line ends."""
    return "".join(line for _, line in read_lines(path))


def read_lines(path: FilePath, *, strict: bool = False) -> Iterator[tuple[int, str]]:
    """Each line as soon as it is there, with its number and its "\\n", which a last line may lack.

    A line that is not UTF-8 is read as Windows-1252, which is what spreadsheets and old editors
    write. With `strict` it is refused: in a file that a program wrote, it is damage.
    """
    name = file_name(path)
    number = 0
    try:
        with ExitStack() as stack:
            text = _open(path, stack)
            while line := text.readline(_LONGEST_LINE):
                number += 1
                if len(line) == _LONGEST_LINE:
                    raise BadInput(f"{name}, line {number}: the line is over {_LONGEST_LINE >> 20} MiB")
                if "\0" in line and line[-1] == "\n":
                    what = "a tar archive; unpack it" if line[257:262] == "ustar" else "binary data, not text"
                    raise BadInput(f"{name}, line {number}: this is {what}")
                yield number, line if line.isascii() else _mend(line, strict, f"{name}, line {number}")
    except EOFError:
        raise BadInput(f"{name}, line {number + 1}: the gzip file is cut off; copy it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{name}, line {number + 1}: the gzip file is damaged ({error})") from None
    except UnicodeError as error:
        raise BadInput(f"{name}, after line {number}: the text's encoding is damaged ({error})") from None
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror or error}") from None


def _open(path: FilePath, stack: ExitStack) -> io.TextIOWrapper:
    source: BinaryIO = sys.stdin.buffer if os.fspath(path) == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    head = source.read(len(_GZIP))
    if head == _GZIP:
        unpacked: Any = stack.enter_context(gzip.GzipFile(fileobj=io.BufferedReader(_Resumed(head, source))))
        source, head = unpacked, b""
    head += source.readline(_HEAD_BYTES - len(head))
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadInput(f"{file_name(path)}: not a text file: it is {what}")
    stream = io.BufferedReader(_Resumed(head, source))
    return stack.enter_context(io.TextIOWrapper(stream, _encoding(head), errors="surrogateescape"))


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: the files we read begin with ASCII, so every other byte is zero.
    match [byte == 0 for byte in head[:4]]:
        case [False, True, False, True]:
            return "utf-16-le"
        case [True, False, True, False]:
            return "utf-16-be"
    return "utf-8-sig"


def _mend(line: str, strict: bool, where: str) -> str:
    line = line.removeprefix("\ufeff")  # files joined with `cat` keep their marks
    try:
        line.encode()
    except UnicodeEncodeError:
        cut_off = not line.endswith("\n") and "\udc80" <= line[-1] <= "\udcff"  # inside a character
        if strict and not cut_off:
            raise BadInput(f"{where}: the text is not UTF-8; save the file as UTF-8") from None
        return line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return line


class _Resumed(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # read1 returns what is there, so a line from a pipe is not held back until a buffer is full.
        data = self._head[: len(buffer)] or self._rest.read1(len(buffer))
        self._head = self._head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)
