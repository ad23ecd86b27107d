"""Reads and writes journal files. An event file reads as the journal that deciding it gives.

Whoever reads `Journal.records` gets each record once, numbered without a gap from `after_seq` + 1, or else an
error that names the file and the line. Files are streamed, so the records before any damage can be read.
Three things are forgiven, because sound tools cause them: segments that overlap, a last line that a crash
cut off, and decisions of a type that only a later release knows.
"""

import gzip
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

import msgspec

from keelrack.core import State, initial_state, snapshot
from keelrack.events.codec import encode
from keelrack.events.errors import BadInput
from keelrack.events.eventfile import Warn, decode_events, is_cut_off, warn_on_stderr
from keelrack.events.schema import EVENT_TYPES, FORMAT_VERSION, Decision, Event, Record, to_ms, type_of
from keelrack.events.textfile import FilePath, file_name
from keelrack.replay.journal.foreign import decide_log
from keelrack.replay.journal.lines import HEADER, documents, readable

_SEGMENT_SUFFIXES = (".jsonl", ".jsonl.gz")
_DECISION_TYPES = tuple(type_of(kind) for kind in get_args(Decision))
_YEAR_9000_MS = to_ms(datetime(9000, 1, 1, tzinfo=UTC))
_NO_SNAPSHOT = msgspec.Raw()
_KEEP_APART = "keep the files of different journals in different directories"

_records = msgspec.json.Decoder(Record)


class _Header(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file's first line. Records go on from `after` + 1; `snapshot` is the state after that record."""

    keelrack_journal: int
    journal: str = ""
    after: int = 0
    snapshot: msgspec.Raw = _NO_SNAPSHOT


@dataclass
class Journal:
    """An open journal. `records` streams, so it can be read once; `where` is the line last read.

    `id` is the identity of the cluster's journal that it was exported from, if the file tells.
    """

    name: str
    records: Iterator[Record]
    after_seq: int = 0
    snapshot: bytes | None = None
    id: str = ""
    decided: bool = False  # it was an event file, so the decisions are today's policy's
    _file: str = ""
    _line: int = 0

    @property
    def where(self) -> str:
        return f"{self._file}, line {self._line}" if self._line else self.name

    def start_state(self) -> State:
        """The state before the first of `records`."""
        if self.snapshot is None:
            return initial_state()
        try:
            return snapshot.load(self.snapshot)
        except BadInput as error:
            raise BadInput(f"{self.name}, first line: {error}") from None


class _Segment(NamedTuple):
    """One file. `first_seq` is None for an event file, and a file with no header has a blank one."""

    name: str
    lines: Iterator[tuple[int, str]]
    first_seq: int | None
    header: _Header = _Header(FORMAT_VERSION)


def read_journal(path: FilePath, warn: Warn = warn_on_stderr) -> Journal:
    """Open a journal file, an event file or a directory of segments; plain, gzipped or `-`.

    A cut-off last line goes to `warn`, and so does whatever in an event file does not fit. A gap or any
    other damage raises BadInput with the file and the line, when reading gets there.
    """
    identity, paths = _segments_in(Path(path)) if os.path.isdir(path) else ("", [path])
    first = _open_segment(paths[0])
    journal = Journal(file_name(path), iter(()), id=identity or first.header.journal)
    if first.first_seq is None:
        journal.records = decide_log(first.name, list(_timed_events(first, warn)), warn)
        journal.decided = True
        return journal
    if first.header.snapshot:
        journal.after_seq, journal.snapshot = first.header.after, bytes(first.header.snapshot)
    journal.records = _read_records(journal, chain([first], map(_open_segment, paths[1:])), warn)
    return journal


def last_record_in(directory: Path) -> Record | None:
    """The latest record that can be read in a directory. One bad file does not hide the others."""
    starts = []
    for path in _journal_files(directory) if directory.is_dir() else ():
        with suppress(BadInput):
            if first_seq := _open_segment(path).first_seq:
                starts.append((first_seq, path))
    last = None
    for _, path in sorted(starts)[-2:]:  # an export may start together with the latest segment
        with suppress(BadInput):
            for record in read_journal(path).records:
                last = record if last is None or record.seq > last.seq else last
    return last


def _timed_events(file: _Segment, warn: Warn) -> Iterator[tuple[int, Event]]:
    """Here `time` is the clock, so it has to be one that a record can have."""
    for number, event in decode_events(file.name, file.lines, warn):
        if event.time and not 0 <= to_ms(event.time) < _YEAR_9000_MS:
            raise BadInput(f"{file.name}, line {number}: `time` must be in the years 1970 to 8999")
        yield number, event


def _journal_files(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if path.name.lower().endswith(_SEGMENT_SUFFIXES) and path.name[0] != "."]


def _segments_in(directory: Path) -> tuple[str, list[FilePath]]:
    """The journal's id, and its files in order of their first records, whatever they are called."""
    starts, ids = [], dict[str, Path]()
    for path in _journal_files(directory):
        segment = _open_segment(path)
        if segment.header.journal:
            ids.setdefault(segment.header.journal, path)
        if len(ids) > 1:
            raise BadInput(f"{' and '.join(map(str, ids.values()))} are of different journals; {_KEEP_APART}")
        if (first_seq := segment.first_seq) is None:
            raise BadInput(f"{path}: an event file, in a directory that is read as one journal")
        starts.append((first_seq, path))
    if not starts:
        raise BadInput(f"{directory}: the directory holds no journal segment (*.jsonl or *.jsonl.gz)")
    return next(iter(ids), ""), [path for _, path in sorted(starts)]


def _open_segment(path: FilePath) -> _Segment:
    """Tell a journal from an event file by its first two lines."""
    name = file_name(path)
    lines = documents(path)
    head = list(islice(lines, 2))
    if not head:
        raise BadInput(f"{name}: the file is empty; expected a journal or an event file")
    first, *second = (_fields(line) for _, line in head)
    if "keelrack_journal" in first or head[0][1].startswith(HEADER):  # whole or not
        header = _decode_header(f"{name}, line {head[0][0]}", head[0][1])
        return _Segment(name, chain(head[1:], lines), header.after + 1, header)
    if "seq" in first:
        return _Segment(name, chain(head, lines), _seq(first))
    if second and "seq" in second[0]:
        # Another program's header is skipped. A damaged first record is kept, to be reported.
        skip = bool(first) and "decisions" not in first and "event" not in first
        return _Segment(name, chain(head[skip:], lines), _seq(second[0]))
    return _Segment(name, chain(head, lines), None)


def _fields(line: str) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {}


def _seq(fields: dict[str, msgspec.Raw]) -> int:
    try:
        return msgspec.json.decode(fields["seq"], type=int)
    except msgspec.DecodeError:
        return 1  # reading the record will name what is wrong with it


def _decode_header(where: str, line: str) -> _Header:
    try:
        header = msgspec.json.decode(line, type=_Header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{where}: the header is damaged: {error}") from None
    if header.keelrack_journal > FORMAT_VERSION:
        raise BadInput(
            f"{where}: the journal is in format {header.keelrack_journal}, and this Keelrack reads up to "
            f"format {FORMAT_VERSION}; upgrade Keelrack"
        )
    return header


def _read_records(journal: Journal, segments: Iterator[_Segment], warn: Warn) -> Iterator[Record]:
    last, last_time = journal.after_seq, None
    unknown: set[str] = set()
    for segment in segments:
        journal._file = segment.name
        known = last  # segments may overlap, as an archive and a later export do
        for journal._line, line in segment.lines:
            try:
                record = _records.decode(line)
            except (msgspec.DecodeError, RecursionError):
                if (lenient := _decode_leniently(journal.where, line, warn, unknown)) is None:
                    continue
                record = lenient
            if record.seq != last + 1:
                if last == known and 0 < record.seq <= known:
                    if record.seq == known and last_time not in (None, record.time):
                        differs = f"record {known} differs from that of an earlier file"
                        raise BadInput(f"{journal.where}: {differs}; {_KEEP_APART}")
                    continue
                raise BadInput(f"{journal.where}: {_out_of_order(last, record.seq)}")
            if not _is_time(record.time):
                raise BadInput(f"{journal.where}: `time` {record.time[:60]!r} is not RFC 3339 with a zone")
            last, last_time = record.seq, record.time
            yield record


def _is_time(text: str) -> bool:
    try:
        return datetime.fromisoformat(text).tzinfo is not None
    except ValueError:
        return False


def _out_of_order(last: int, seq: int) -> str:
    if seq <= last:
        return f"record {seq} where record {last + 1} should be; records count up from 1, each once"
    missing = f"record {last + 1} is" if seq == last + 2 else f"records {last + 1} to {seq - 1} are"
    if last == 0:
        return (
            f"the journal starts at record {seq} with no snapshot, so {missing} missing; export it "
            "again, or give a directory that also holds the earlier segments"
        )
    return f"a gap: {missing} missing; the file can be read up to record {last} (--until {last})"


def _decode_leniently(where: str, line: str, warn: Warn, unknown: set[str]) -> Record | None:
    """The slow path: a record with decisions of unknown types, a line to skip (None), or an error.

    `unknown` gathers the types that have been warned of.
    """
    if is_cut_off(line):
        warn(f"{where}: the last line is cut off, and was left out")
        return None
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
        if "keelrack_journal" in fields:  # segments joined with `cat`
            _decode_header(where, line)
            return None
        if "seq" not in fields and fields.get("type") in EVENT_TYPES:
            raise BadInput(f"{where}: a bare event among journal records; a file holds one kind or the other")
        if isinstance(decisions := fields.get("decisions"), list):
            for kind in sorted({each["type"] for each in decisions if _is_unknown(each)} - unknown):
                warn(f"{where}: decisions of the unknown type {kind[:60]!r} are left out; upgrade Keelrack")
                unknown.add(kind)
            fields["decisions"] = [each for each in decisions if not _is_unknown(each)]
        return _records.decode(encode(fields))
    except RecursionError:
        raise BadInput(f"{where}: not a journal record: it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise BadInput(f"{where}: not a journal record: {str(error)[:300]}") from None


def _is_unknown(decision: object) -> bool:
    kind = decision.get("type") if isinstance(decision, dict) else None
    return isinstance(kind, str) and kind not in _DECISION_TYPES


class JournalWriter(NamedTuple):
    """Adds records to a file whose header has been written."""

    stream: BinaryIO

    def write(self, record: Record | bytes) -> None:
        """Bytes are records that are JSON already, one on a line, with no line end after the last."""
        lines = record.split(b"\n") if isinstance(record, bytes) else [encode(record)]
        self.stream.write(b"".join(chain.from_iterable(map(readable, lines))))


@contextmanager
def write_journal(
    path: FilePath, *, after_seq: int = 0, snapshot: bytes | None = None, journal_id: str = ""
) -> Iterator[JournalWriter]:
    """Write a journal file, gzipped if it ends in .gz, or to standard output for `-`.

    A file takes its name only once it is whole and on disk, so a failure leaves an older one intact.
    Only its owner can read it, since it holds jobs' environments.
    """
    with ExitStack() as stack:
        stream: Any = _private_stdout() if str(path) == "-" else stack.enter_context(_private_file(path))
        if os.fspath(path).endswith(".gz"):
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=6, fileobj=stream, mtime=0))
        start = msgspec.Raw(snapshot) if snapshot else _NO_SNAPSHOT
        stream.writelines(readable(encode(_Header(FORMAT_VERSION, journal_id, after_seq, start))))
        yield JournalWriter(stream)
        stream.flush()


def _private_stdout() -> BinaryIO:
    """After `> out.jsonl` it is a file that the shell has made readable for everyone."""
    with suppress(OSError):  # it may be another user's, or no file at all
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fchmod(sys.stdout.fileno(), 0o600)
    return sys.stdout.buffer


@contextmanager
def _private_file(path: FilePath) -> Iterator[BinaryIO]:
    """A file that only its owner can read, which replaces `path` once it is whole and on disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    try:
        descriptor, name = tempfile.mkstemp(".partial", f".{target.name}.", target.parent)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from None
    partial = Path(name)
    try:
        with open(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
