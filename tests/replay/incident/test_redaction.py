"""A redacted journal, whole or in part, holds no secret and still verifies."""

import gzip

import pytest

from keelrack.core import apply, initial_state
from keelrack.events.codec import encode
from keelrack.events.schema import JobCompleted, JobEnded, JobRequeued, Place, Record, Reject
from keelrack.replay.journal.redact import WORKER_SAID, redact_record, redact_state
from tests.support.incident import RUN, SECRETS, Script, clock
from tests.support.journals import event, rack, write_lines


def leaks(text):
    return [secret for secret in SECRETS if secret in text]


def test_a_whole_journal(replay, incident, journal):
    assert leaks(journal.read_text()) == list(SECRETS)
    redacted = replay(journal, "--redact").stdout
    assert not leaks(redacted)
    assert replay("-", "--verify", "--json", input=redacted).data["passed"] == len(incident.script.records)
    assert replay("-", "--log", input=redacted).stdout == replay(journal, "--log").stdout


@pytest.mark.parametrize("redact_first", [True, False])
def test_an_excerpt_whose_snapshot_holds_a_running_job(replay, incident, journal, tmp_path, redact_first):
    excerpt, shared = tmp_path / "excerpt.jsonl", tmp_path / "shared.jsonl.gz"
    stretch = ["--since", incident.failures[0] + 1, "--until", incident.failures[2]]
    replay(journal, *stretch, "--journal", excerpt)
    assert "hunter2" in excerpt.read_text().splitlines()[0]
    replay(*([journal, *stretch] if redact_first else [excerpt]), "--redact", "--journal", shared)
    assert not leaks(gzip.decompress(shared.read_bytes()).decode())
    assert replay(shared, "--verify", "--json").data["passed"] == incident.failures[2] - incident.failures[0]
    whole = replay(journal, "--until", incident.failures[2], "--json").data
    assert replay(shared, "--json").data["racks"] == whole["racks"]


def test_redacting_a_state_equals_rebuilding_from_redacted_records(incident):
    rebuilt = initial_state()
    for record, state in zip(incident.script.records, incident.script.states[1:], strict=True):
        rebuilt = apply(rebuilt, redact_record(record))
        assert redact_state(state) == rebuilt


def test_a_stop_grace_that_brings_a_stop_forward_is_kept(replay, tmp_path):
    events = [
        rack("r1"),
        event(0, "job.submitted", job="a", nodes=16, run=RUN | {"stop_grace_s": 120}),
        event(1, "maintenance.planned", name="m", rack="r1", starts=event(18_000, "")["time"]),
        event(20_000, "clock.ticked"),
    ]
    redacted = replay(write_lines(tmp_path / "events.jsonl", events), "--redact").stdout
    assert '"type":"stop"' in redacted and not leaks(redacted)
    assert replay("-", "--verify", "--json", input=redacted).data["difference"] is None


def test_refused_input_is_redacted_too(replay, tmp_path):
    script = Script()
    for _ in range(2):
        script.at(0, "job.submitted", job="twice", run=RUN)
    assert isinstance(script.records[-1].decisions[0], Reject)
    refusal = Reject(reason="Object contains unknown field `hunter2`")
    script.records.append(Record(3, clock(1), None, (refusal,), subject="s", excerpt='{"env": "hunter2'))
    redacted = replay(script.write(tmp_path / "j.jsonl"), "--redact").stdout
    assert not leaks(redacted)
    assert replay("-", "--verify", "--json", input=redacted).data["passed"] == 3


def test_notices_lose_metadata_and_what_the_worker_said():
    said, private = f"{WORKER_SAID}train.py crashed", {"job": "a", "metadata": {"for": "ticket-4711"}}
    notices = (
        JobRequeued(reason="failed", detail=said, **private),
        JobEnded(outcome="failed", exit_code=3, reason=said, **private),
    )
    record = redact_record(Record(1, clock(0), JobCompleted(reason="train.py crashed", **private), notices))
    assert not leaks(encode(record).decode())
    assert (record.decisions[0].reason, record.decisions[1].exit_code) == ("failed", 3)


def test_a_failure_leaves_an_older_file_intact(replay, journal, tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("older")
    journal.write_text(journal.read_text().replace('"seq":9,', '"seq":99,'))
    replay(journal, "--redact", "--journal", out, code=2)
    assert out.read_text() == "older"


def test_the_original_is_never_overwritten(replay, journal):
    assert "would overwrite" in replay(journal, "--redact", "--journal", journal, code=2).stderr
    assert leaks(journal.read_text())


def test_a_workers_complaint_is_cut_wherever_it_is_repeated(replay, tmp_path):
    script = Script()
    script.racks("r", size=1)
    record = script.at(0, "job.submitted", job="a", run=RUN, confirm=False)
    for hour in range(1, 20):
        if not (places := [each for each in record.decisions if isinstance(each, Place)]):
            break
        complaint = {"generation": places[0].generation, "reason": "cannot start train.py"}
        script.at(3600 * hour, "command.failed", job="a", **complaint)
        record = script.at(3600 * hour + 3000, "clock.ticked", confirm=False)
    journal = script.write(tmp_path / "j.jsonl")
    job = replay(journal, "--explain", "a", "--json").data["job"]
    assert job["outcome"] == "failed" and "train.py" in job["reason"]
    for since in range(1, len(script.records) + 1):
        redacted = replay(journal, "--redact", "--since", since).stdout
        assert not leaks(redacted)
        replay("-", "--verify", input=redacted)
