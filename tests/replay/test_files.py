"""Journal files and event files: reading, writing, rebuilding and verifying."""

import gzip
import json

import pytest
from msgspec import structs

from keelrack.core import POLICY_VERSION, snapshot
from keelrack.core.queries import views
from keelrack.events.codec import encode
from keelrack.events.errors import BadInput
from keelrack.events.schema import JobNotice, Record, Reject, type_of
from keelrack.replay.journal import lines
from keelrack.replay.journal.excerpt import write_excerpt
from keelrack.replay.journal.files import read_journal, write_journal
from keelrack.replay.journal.rebuild import Until, parse_until, rebuild
from keelrack.replay.journal.verify import verify
from keelrack.replay.workloads.scenario import START_MS
from tests.support.journals import decided, event, rack, save, write_lines

EVENTS = [
    rack("r1"),
    event(10, "job.submitted", job="big", nodes=16),
    event(20, "node.failed", node="r1-n0"),
    event(30, "job.completed", job="big"),
]


@pytest.fixture
def records(tmp_path):
    return decided(tmp_path, EVENTS)


@pytest.fixture
def path(tmp_path, records):
    return save(tmp_path / "journal.jsonl", records)


def read(path, warn=pytest.fail):
    return list(read_journal(path, warn).records)


def kinds(records):
    return [type_of(record.event) for record in records]


def edit(path, change):
    lines = path.read_text().splitlines(keepends=True)
    change(lines)
    path.write_text("".join(lines))


def test_commands_are_confirmed_at_once_where_the_file_confirms_none(records):
    assert kinds(records) == [
        "rack.registered",
        "job.submitted",
        "command.succeeded",
        "node.failed",
        "command.succeeded",
        "job.completed",
    ]
    assert records[2].time == records[1].time


def test_a_file_that_reports_on_commands_gets_no_help(tmp_path):
    records = decided(tmp_path, [*EVENTS[:3], event(25, "command.progressed", job="big", generation=2)])
    assert "command.succeeded" not in kinds(records)


def test_events_are_decided_in_order_of_time(tmp_path, records):
    assert decided(tmp_path, EVENTS[::-1]) == records


def test_an_event_with_no_time_follows_the_one_before_it(tmp_path):
    records = decided(
        tmp_path, [event(50, "clock.ticked"), rack("r1", at_s=5), {"type": "job.submitted", "job": "a"}]
    )
    assert [(record.time_ms - START_MS) // 1000 for record in records] == [5, 5, 5, 50]


def test_a_deadline_between_events_becomes_a_tick(tmp_path):
    limited = event(0, "job.submitted", job="a", time_limit_s=60)
    records = decided(tmp_path, [rack("r1"), limited, event(500, "job.submitted", job="b")])
    (tick,) = (record for record in records if any(type_of(each) == "stop" for each in record.decisions))
    assert (type_of(tick.event), tick.time_ms) == ("clock.ticked", START_MS + 60_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "clock.ticked"}\n\n{"type": "job.submitted"}\n', r"line 3: .*`job`"),
        ('[\n{"type": "clock.ticked"}\n]\n', "line 1: .*one JSON object on each line"),
        ("\n \n", "the file is empty"),
        ('{"type": "clock.ticked", "time": "9999-12-31T23:59:59-05:00"}', "line 1: `time` must be in"),
        ('{"keelrack_journal":1,"after":5,"snapshot":{"cut', "line 1: the header is damaged"),
        ('{"type": "clock.ti', "line 1: .*not valid JSON"),
    ],
)
def test_a_bad_event_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(BadInput, match=rf"bad\.jsonl.*{message}"):
        read(tmp_path / "bad.jsonl")


@pytest.mark.parametrize("name", ["journal.jsonl", "journal.jsonl.gz"])
def test_what_is_written_reads_back(tmp_path, records, name):
    path = save(tmp_path / name, records)
    assert read(path) == records
    assert path.read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, records):
    before = sorted(path.parent.iterdir())
    with pytest.raises(KeyboardInterrupt), write_journal(path) as writer:
        writer.write(records[0])
        raise KeyboardInterrupt
    assert read(path) == records
    assert sorted(path.parent.iterdir()) == before


@pytest.mark.parametrize("header", [[], ['{"made_by": "another program"}\n']])
def test_the_header_is_optional(path, records, header):
    edit(path, lambda lines: lines.__setitem__(slice(1), header))
    assert read(path) == records


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"format 99.*upgrade"):
        read(write_lines(tmp_path / "new.jsonl", [{"keelrack_journal": 99}]))


def test_unknown_fields_are_skipped_and_unknown_notices_warned_of_once(tmp_path, records):
    objects = [json.loads(encode(record)) for record in records]
    objects[1]["mood"] = "fine"
    for each in objects[1:]:
        each["decisions"].append({"type": "from_the_future"})
    warnings = []
    assert read(write_lines(tmp_path / "later.jsonl", objects), warnings.append) == records
    (warning,) = warnings
    assert "line 2: decisions of the unknown type 'from_the_future' are left out" in warning


def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(tmp_path, records):
    last = structs.replace(records[-1], excerpt="né", event=None)
    path = save(tmp_path / "journal.jsonl", [*records[:-1], last])
    whole = path.read_bytes()
    for cut in range(2, len(encode(last)) + 1):
        path.write_bytes(whole[:-cut])
        warnings = []
        assert read(path, warnings.append) == records[:-1]
        assert warnings == [f"{path}, line 7: the last line is cut off, and was left out"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines.pop(3), "line 4: a gap: record 3 is missing"),
        (lambda lines: lines.pop(1), "line 2: the journal starts at record 2 with no snapshot"),
        (lambda lines: lines.insert(3, lines[2]), "line 4: record 2 where record 3 should be"),
        (lambda lines: lines.insert(3, lines[3][:30] + "\n"), "line 4: not a journal record"),
        (lambda lines: lines.insert(3, "[" * 100_000 + "\n"), "line 4: not a journal record"),
        (lambda lines: lines.insert(3, '{"type": "clock.ticked"}\n'), "line 4: a bare event"),
        (lambda lines: lines.insert(3, lines.pop(3).replace("Z", "")), "line 4: `time`"),
    ],
)
def test_damage_is_named_with_its_line(path, change, message):
    edit(path, change)
    with pytest.raises(BadInput, match=message):
        read(path)


def test_the_records_before_a_gap_can_be_rebuilt(path):
    edit(path, lambda lines: lines.pop(3))
    assert rebuild(read_journal(path), Until(seq=2)).seq == 2


def test_a_record_that_does_not_fit_is_named_with_its_line(path):
    edit(path, lambda lines: lines.insert(1, lines.pop(1).replace("r1", "r2")))
    with pytest.raises(BadInput, match="line 3: record 2"):
        rebuild(read_journal(path))


def test_a_directory_reads_as_one_journal(tmp_path, records):
    (archive := tmp_path / "archive").mkdir()
    save(archive / "z.jsonl.gz", records[:3])
    save(archive / "a.jsonl", records[2:], after_seq=2)
    (archive / "notes.txt").write_text("not a segment")
    assert read(archive) == records

    save(archive / "a.jsonl", records[4:], after_seq=4)
    with pytest.raises(BadInput, match=r"a\.jsonl, line 2: a gap: record 4 is missing"):
        read(archive)


def test_overlapping_files_of_different_journals_are_not_blended(tmp_path, records):
    (archive := tmp_path / "archive").mkdir()
    save(archive / "a.jsonl", records[:3])
    save(archive / "b.jsonl", [structs.replace(each, time="2027-01-01T00:00:00.000Z") for each in records])
    with pytest.raises(BadInput, match=r"b\.jsonl, line 4: record 3 differs"):
        read(archive)


def test_only_its_owner_can_read_a_journal_file_even_if_anyone_could_read_the_one_before(path, records):
    path.chmod(0o644)
    assert save(path, records).stat().st_mode & 0o777 == 0o600


def test_a_file_that_standard_output_leads_to_becomes_private_too(tmp_path, records, monkeypatch):
    with (out := tmp_path / "out.jsonl").open("w") as redirected:
        out.chmod(0o644)
        monkeypatch.setattr("sys.stdout", redirected)
        save("-", records)
    assert (out.stat().st_mode & 0o777, read(out)) == (0o600, records)


def test_a_file_carries_its_journals_identity_and_a_directory_holds_one_journal(tmp_path, records):
    folder = tmp_path / "archive"
    folder.mkdir()
    save(folder / "a.jsonl", records[:2])
    assert read_journal(folder).id == ""
    save(folder / "b.jsonl", records[2:], after_seq=2, journal_id="ours")
    assert read_journal(folder).id == "ours"
    write_excerpt(read_journal(folder), tmp_path / "copy.jsonl", since=None, until=None, redact=True)
    assert read_journal(tmp_path / "copy.jsonl").id == "ours"
    save(folder / "c.jsonl", records, journal_id="theirs")
    with pytest.raises(BadInput, match=r"b\.jsonl and .*c\.jsonl are of different journals"):
        read_journal(folder)


def test_a_line_of_millions_of_values_is_refused_before_it_is_decoded(tmp_path):
    start = (
        b'{"seq":1,"time":"2026-01-01T00:00:00Z","decisions":[],"event":{"type":"clock.ticked","metadata":'
    )
    (tmp_path / "x.gz").write_bytes(gzip.compress(start + b'{"a":[' + b"[]," * 3_000_000 + b"[]]}}}\n"))
    with pytest.raises(BadInput, match=r"x\.gz, line 1: it is over the limit of 4,000,000 values"):
        read_journal(tmp_path / "x.gz")


@pytest.mark.parametrize("in_parts", [False, True])
def test_an_event_that_no_scheduler_would_take_is_refused(path, records, monkeypatch, in_parts):
    monkeypatch.setattr(lines, "_MESSAGE_BYTES", 5_000)
    monkeypatch.setattr(lines, "_LINE_BYTES", 2_000 if in_parts else 20_000)
    monkeypatch.setattr(lines, "_PART_CHARS", 500)
    event = structs.replace(records[0].event, metadata={"a": "x" * 5_000})
    with pytest.raises(BadInput, match="its event or a decision is over the limit"):
        read(save(path, [structs.replace(records[0], event=event)]))


@pytest.mark.parametrize(
    ("limit", "most"), [("_LINE_BYTES", 300), ("_HEADER_VALUES", 9), ("_RECORD_VALUES", 9)]
)
def test_what_is_past_a_limit_on_lines_is_written_in_parts_and_read_back(
    path, records, monkeypatch, limit, most
):
    start = snapshot.dump(rebuild(read_journal(path), Until(seq=2)).state)
    monkeypatch.setattr(lines, limit, most)
    monkeypatch.setattr(lines, "_PART_CHARS", 7)
    save(path, records[2:], after_seq=2, snapshot=start)
    assert "keelrack_part" in path.read_text()
    assert (read_journal(path).snapshot, read(path)) == (start, records[2:])
    path.write_bytes(path.read_bytes()[:-9])
    warnings = []
    assert read(path, warnings.append) == records[2:-1]
    assert "cut off" in warnings[0]


def test_segments_joined_end_to_end_read_as_one(tmp_path, records):
    parts = save(tmp_path / "a.gz", records[:3]), save(tmp_path / "b.gz", records[3:], after_seq=3)
    (tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert read(tmp_path / "joined") == records


def test_a_snapshot_stands_in_for_earlier_records(tmp_path, path, records):
    state = rebuild(read_journal(path), Until(seq=3)).state
    tail = save(tmp_path / "tail.jsonl", records[3:], after_seq=3, snapshot=snapshot.dump(state))
    assert rebuild(read_journal(tail)).state == rebuild(read_journal(path)).state
    assert rebuild(read_journal(tail), Until(seq=3)).state == state
    assert verify(read_journal(tail)).passed == 3
    for early in (Until(seq=2), Until(time_ms=START_MS)):
        with pytest.raises(BadInput, match="starts from a snapshot after record 3"):
            rebuild(read_journal(tail), early)


@pytest.mark.parametrize(
    ("text", "seq", "state"),
    [
        ("2", 2, "starting"),
        ("999", 6, "ended"),
        ("2026-01-01T00:00:10Z", 3, "running"),
        ("2026-01-01 00:00:29", 5, "running"),
        ("2026-01-01T01:00:30+01:00", 6, "ended"),
    ],
)
def test_until_takes_a_number_or_a_time(path, text, seq, state):
    rebuilt = rebuild(read_journal(path), parse_until(text))
    assert (rebuilt.seq, views.job_status(rebuilt.state, "big").state) == (seq, state)


@pytest.mark.parametrize("text", ["yesterday", "-1", "01/02/2026", ""])
def test_until_refuses_anything_else(text):
    with pytest.raises(BadInput, match="neither a record's number nor a time"):
        parse_until(text)


def tampered(records, **fields):
    """The swap goes to the other spare, which is safe but is not what the policy chooses."""
    swap = records[3].decisions[0]
    other = "r1-n17" if swap.replacement == "r1-n16" else "r1-n16"
    (part,) = swap.slices
    part = structs.replace(part, nodes=tuple(other if n == swap.replacement else n for n in part.nodes))
    swap = structs.replace(swap, replacement=other, slices=(part,))
    return [*records[:3], structs.replace(records[3], decisions=(swap,), **fields), *records[4:]]


def test_verify_passes_a_true_journal(tmp_path, records):
    undecodable = Record(7, records[-1].time, None, (Reject(reason="not JSON"),), excerpt="{")
    result = verify(read_journal(save(tmp_path / "j", [*records, undecodable])))
    assert (result.passed, result.skipped, result.difference) == (7, 0, None)


def test_verify_names_the_first_difference_that_a_rebuild_accepts(tmp_path, records):
    path = save(tmp_path / "j", changed := tampered(records))
    assert rebuild(read_journal(path)).seq == 6
    result = verify(read_journal(path))
    assert (result.passed, result.difference.seq, result.difference.where) == (3, 4, f"{path}, line 5")
    assert result.difference.recorded == changed[3].decisions
    assert result.difference.replayed == records[3].decisions


def test_verify_counts_another_policys_records_as_skipped(tmp_path, records):
    result = verify(read_journal(save(tmp_path / "j", tampered(records, policy=POLICY_VERSION + 1))))
    assert (result.passed, result.skipped, result.other_policies) == (5, 1, (POLICY_VERSION + 1,))


def test_verify_does_not_pass_a_command_with_no_event(tmp_path, records):
    path = save(tmp_path / "j", [records[0], structs.replace(records[1], event=None)])
    assert verify(read_journal(path)).difference.seq == 2


@pytest.mark.parametrize(("change", "agrees"), [({"metadata": {"a": 1}}, True), ({"user": "other"}, False)])
def test_verify_ignores_a_job_notices_metadata_and_nothing_else(tmp_path, records, change, agrees):
    def changed(record):
        decisions = [
            structs.replace(d, **change) if isinstance(d, JobNotice) else d for d in record.decisions
        ]
        return structs.replace(record, decisions=tuple(decisions))

    assert list(map(changed, records)) != records
    result = verify(read_journal(save(tmp_path / "j", list(map(changed, records)))))
    assert (result.difference is None) == agrees
