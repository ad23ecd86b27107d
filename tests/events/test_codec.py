"""What decodes, what is refused, and that a refusal names the field or the limit."""

import json
import random
from datetime import UTC, datetime

import pytest

from keelrack.events import InvalidEvent, decode_event, encode
from keelrack.events.schema import EVENT_TYPES, JobCancelled

EXAMPLES = {
    "maintenance.planned": {"name": "firmware", "starts": "2026-01-01T00:00:00Z", "rack": "r1"},
    "maintenance.cancelled": {"name": "firmware"},
    "job.progressed": {"job": "a", "ago_s": 5},
    "rack.registered": {"rack": "r", "nodes": ["a", "b"], "gpus_per_node": 8, "labels": {"hall": "east"}},
    "node.failed": {"node": "n", "fault": "gpu", "reason": "Xid 79\nfell off the bus"},
    "node.suspected": {"node": "n", "fault": "xid/79/0", "kind": "xid/79", "report_id": "7"},
    "node.recovered": {"node": "n", "fault": "*"},
    "node.cordoned": {"rack": "r", "drain": True, "reason": "firmware"},
    "node.uncordoned": {"node": "n"},
    "job.submitted": {"job": "j", "nodes": 32, "slice_size": 8, "run": {"command": ["x"], "env": {"A": "1"}}},
    "job.updated": {"job": "j", "priority": 0},
    "job.checkpointed": {"job": "j"},
    "job.completed": {"job": "j", "outcome": "failed", "generation": 3},
    "job.cancelled": {"job": "j"},
    "command.succeeded": {"job": "j", "generation": 3},
    "command.progressed": {"job": "j", "generation": 3},
    "command.failed": {"job": "j", "generation": 3, "reason": "no image", "node": "n"},
    "policy.changed": {"settings": {"paused": False, "spares": 0, "levels": ["spine"]}},
    "team.configured": {"team": "t", "quota_gpus": 0, "cap_gpus": 8},
    "clock.ticked": {},
    "scheduler.resumed": {"generation_floor": 9},
}
COMMON = {"source": "s", "id": "1", "time": "2026-01-01T00:00:00Z"}
ENVELOPE = {"specversion": "1.0", "type": "keelrack.job.cancelled", **COMMON, "data": {"job": "j"}}


def example(kind, **changes):
    return json.dumps({"type": kind, **EXAMPLES[kind], **changes}).encode()


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_every_event_is_written_as_it_was_read(kind):
    body = example(kind, **COMMON, metadata={"any": [1, None, {"thing": 0.5}]})
    assert json.loads(encode(decode_event(body))) == json.loads(body)


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_a_cloud_event_is_the_same_event(kind):
    envelope = ENVELOPE | {"type": f"keelrack.{kind}", "data": EXAMPLES[kind], "traceparent": "00-1"}
    assert decode_event(json.dumps(envelope)) == decode_event(example(kind, **COMMON))


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_an_unknown_field_is_named(kind):
    with pytest.raises(InvalidEvent, match="colour"):
        decode_event(example(kind, colour="red"))


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("job.submitted", {"nodes": 8200}, "8192.*nodes"),
        ("job.submitted", {"nodes": True}, "nodes"),
        ("job.submitted", {"nodes": "32"}, "nodes"),
        ("job.submitted", {"slice_size": 5}, "slice_size"),
        ("job.submitted", {"gpus": 2}, "gpus.*nodes"),
        ("job.submitted", {"spares": -1}, "spares"),
        ("job.submitted", {"priority": 2**31}, "priority"),
        ("job.submitted", {"time_limit_s": 0}, "time_limit_s"),
        ("job.submitted", {"selector": {"": "x"}}, "selector"),
        ("job.submitted", {"run": {"command": "train"}}, "run.command"),
        ("job.submitted", {"run": {"shell": True}}, "shell"),
        ("job.submitted", {"run": {"env": {"A": "x" * 65_536}}}, "run.*64 KiB"),
        ("job.updated", {"priority": None}, "priority.*time_limit_s"),
        ("job.completed", {"outcome": "cancelled"}, "outcome"),
        ("command.succeeded", {"generation": 2**53}, "generation"),
        ("rack.registered", {"nodes": ["a", "b", "a"]}, "nodes.*'a'"),
        ("rack.registered", {"nodes": ["a", ""]}, "nodes"),
        ("rack.registered", {"nodes": list(map(str, range(4097)))}, "4096.*nodes"),
        ("rack.registered", {"gpus_per_node": 0}, "gpus_per_node"),
        ("rack.registered", {"labels": {"hall": "a\nb"}}, "labels.hall"),
        ("node.failed", {"fault": "*"}, "fault"),
        ("node.cordoned", {"node": "n"}, "node.*rack"),
        ("node.uncordoned", {"node": None}, "node.*rack"),
        ("policy.changed", {"settings": {"pause": True}}, "pause"),
        ("policy.changed", {"settings": {"slice_size": 0}}, "slice_size"),
        ("policy.changed", {"settings": {"levels": [""]}}, "levels"),
        ("team.configured", {"quota_gpus": 9}, "cap_gpus.*quota_gpus"),
        ("clock.ticked", {"time": "2026-01-01T00:00:00"}, "timezone.*time"),
        ("clock.ticked", {"metadata": []}, "metadata"),
        ("clock.ticked", {"id": ""}, "id"),
        ("clock.ticked", {"type": "clock.tocked"}, "clock.tocked.*clock.ticked"),
    ],
)
def test_a_wrong_value_is_named(kind, changes, named):
    with pytest.raises(InvalidEvent, match=named):
        decode_event(example(kind, **changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"specversion": "0.3"}, "specversion"),
        ({"type": "job.cancelled"}, "keelrack.<type>"),
        ({"source": None}, "source"),
        ({"data": {"job": "j", "id": "2"}}, "data.id"),
        ({"data": {"job": ""}}, "job"),
        ({"data": None, "data_base64": "e30="}, "data_base64"),
    ],
)
def test_a_wrong_cloud_event_is_refused(changes, named):
    with pytest.raises(InvalidEvent, match=named):
        decode_event(json.dumps(ENVELOPE | changes))


@pytest.mark.parametrize("name", [" ", "a.b *>", "../x", "'; DROP--", "<b>", "訓練", "x" * 128, "é" * 64])
def test_any_other_text_is_a_name(name):
    assert decode_event(example("job.cancelled", job=name)).job == name


@pytest.mark.parametrize(
    ("kind", "field"),
    [("job.cancelled", "job"), ("job.submitted", "team"), ("node.failed", "node"), ("node.cordoned", "rack")],
)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("", "empty"),
        ("é" * 64 + "x", "128 bytes"),
        ("a\0", "control"),
        ("\x7f", "control"),
        ("\x9b", "control"),
    ],
)
def test_a_bad_name_is_refused(kind, field, name, fault):
    with pytest.raises(InvalidEvent, match=f"`{field}`.*{fault}"):
        decode_event(example(kind, **{field: name}))


def test_the_size_limit_is_exact():
    body = example("clock.ticked").ljust(256 * 1024)
    assert decode_event(body) == decode_event(body.strip())
    with pytest.raises(InvalidEvent, match="256 KiB"):
        decode_event(body + b" ")


def test_the_nesting_limit_is_exact_and_brackets_in_text_do_not_count():
    metadata = {"text": '\\"' + "[{" * 100}
    for _ in range(30):
        metadata = {"inner": metadata}
    assert decode_event(example("clock.ticked", metadata=metadata)).metadata == metadata
    with pytest.raises(InvalidEvent, match=r"nesting.*32"):
        decode_event(example("clock.ticked", metadata={"inner": metadata}))


def test_a_byte_order_mark_and_a_time_zone_change_nothing():
    body = b"\xef\xbb\xbf" + example("job.cancelled", time="2026-01-01T02:00:00+02:00") + b"\r\n"
    assert decode_event(body) == JobCancelled(job="j", time=datetime(2026, 1, 1, tzinfo=UTC))


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b"{}",
        b'{"type": "clock.ticked"} {}',
        b'{"type": "clock.ticked", "metadata": {"a": NaN}}',
        b'{"type": "clock.ticked", "metadata": {"a": 1e999}}',
        b'{"type": "job.cancelled", "job": "\\ud800"}',
        '{"type": "job.cancelled", "job": "\ud800"}',
        '{"type": "clock.ticked"}'.encode("utf-16"),
        pytest.param(b"[" * 200_000, id="deep"),
        pytest.param(b'{"type": "' + b"x" * 200_000 + b'"}', id="long type"),
    ],
)
def test_what_is_no_event_gets_a_short_refusal(body):
    with pytest.raises(InvalidEvent) as refusal:
        decode_event(body)
    assert 0 < len(str(refusal.value).encode()) < 1000


def test_damaged_bytes_are_refused_or_give_an_event_that_can_be_stored():
    chance, decoded = random.Random(0), 0
    bodies = [example(kind, **COMMON) for kind in EVENT_TYPES] + [json.dumps(ENVELOPE).encode()]
    for _ in range(5000):
        body = bytearray(chance.choice(bodies))
        at = chance.randrange(len(body))
        body[at : at + chance.randrange(3)] = chance.choice(
            [chance.randbytes(1), b'"', b"9", b"\\", b"{", b""]
        )
        try:
            event = decode_event(bytes(body))
        except InvalidEvent:
            continue
        decoded += 1
        assert decode_event(encode(event)) == event
    assert 0 < decoded < 5000
