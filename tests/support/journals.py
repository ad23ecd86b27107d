"""Small event files and journals, for tests of whatever reads them."""

import json

from keelrack.events.schema import format_time
from keelrack.replay.journal.files import read_journal, write_journal
from keelrack.replay.workloads.scenario import START_MS


def event(at_s, type, **fields):
    return {"type": type, "time": format_time(START_MS + at_s * 1000), **fields}


def rack(name, size=18, at_s=0):
    return event(at_s, "rack.registered", rack=name, nodes=[f"{name}-n{n}" for n in range(size)])


def write_lines(path, objects):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))
    return path


def decided(folder, events):
    """The records that deciding these events gives."""
    return list(read_journal(write_lines(folder / "events.jsonl", events)).records)


def save(path, records, **header):
    with write_journal(path, **header) as writer:
        for record in records:
            writer.write(record)
    return path
