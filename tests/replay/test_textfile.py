"""Text files read the same however they were saved."""

import bz2
import gzip
import io
import lzma
import os
import tarfile

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.textfile import read_lines, read_text

TEXT = "name,café\nsecond\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", each) for each in ("utf-8", "utf-16-le", "utf-16-be"))]
)
def test_every_way_of_saving_reads_alike(tmp_path, mark, encoding, ending, pack):
    path = tmp_path / "the-name-says-nothing.gz"
    path.write_bytes(pack((mark + TEXT.replace("\n", ending)).encode(encoding)))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_refused_with_advice(tmp_path, encoding):
    path = tmp_path / "file"
    path.write_bytes(TEXT.encode(encoding))
    with pytest.raises(BadInput, match=r"line 1: .* save it as UTF-8"):
        read_text(path)


def test_a_stray_byte_does_not_end_a_log(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"usb \xff\nnext\n")
    assert list(read_lines(path)) == [(1, "usb \ufffd\n"), (2, "next\n")]


def test_characters_and_line_ends_may_straddle_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("keelrack.events.textfile._CHUNK_BYTES", 1)
    path = tmp_path / "file"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("content", [b"x" * 200, b"x\n" * 100])
def test_text_past_the_limit_is_refused(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(gzip.compress(content))
    assert len(read_text(path, most_bytes=200)) == 200
    with pytest.raises(BadInput, match="over the limit"):
        read_text(path, most_bytes=199)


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
        (gzip.compress(tarfile.TarInfo("jobs.csv").tobuf() + b"a,b\n"), "an archive, unpack it"),
        (b"PK\x03\x04\x14\0rest", "CSV, for a workbook"),
        (gzip.compress(b"line\n" * 3)[:-6], "the compressed file is cut off"),
        (gzip.compress(b"line\n")[:-8] + b"\1" * 8, "the compressed file is damaged"),
        (lzma.compress(b"line\n")[:12] + b"\1" * 40, "the compressed file is damaged"),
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
