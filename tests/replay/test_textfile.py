"""Text files read the same however they were saved."""

import gzip
import io
import os
import tarfile

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.textfile import read_lines, read_text

TEXT = "name,café\nsecond\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_of_saving_reads_alike(tmp_path, encoding, ending, pack):
    path = tmp_path / "file"
    path.write_bytes(pack(TEXT.replace("\n", ending).encode(encoding)))
    assert read_text(path) == TEXT


def test_a_line_from_a_pipe_arrives_before_the_pipe_closes(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(source))
        lines = read_lines("-")
        sink.write(b"one\n")
        assert next(lines) == (1, "one\n")
        sink.write(b"two\n")
        assert next(lines) == (2, "two\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "line 2: the text is not UTF-8"),
        (b"fine\nbad\0\1\2\n", "line 2: this is binary data"),
        (gzip.compress(tarfile.TarInfo("jobs.csv").tobuf() + b"a,b\n"), "a tar archive; unpack it"),
        (b"PK\x03\x04rest", "zip archive"),
        (gzip.compress(b"line\n" * 3)[:-6], "line 4: the gzip file is cut off"),
        (gzip.compress(b"line\n")[:-8] + b"\1" * 8, "the gzip file is damaged"),
    ],
)
def test_damage_is_named(tmp_path, content, message):
    path = tmp_path / "file"
    path.write_bytes(content)
    with pytest.raises(BadInput, match=message) as raised:
        list(read_lines(path, strict=True))
    assert str(path) in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInput, match="absent: cannot be read: No such file"):
        read_text(tmp_path / "absent")
