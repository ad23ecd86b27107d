"""A small synthetic incident, decided by the real reducer, for tests of stories and of the dashboard."""

import json
from dataclasses import dataclass

from keelrack.events import decode_event
from keelrack.events.schema import BaseCommand, CommandSucceeded, format_time
from keelrack.replay.journal.decide import Decider
from keelrack.replay.journal.files import write_journal

START_MS = 1_772_366_400_000  # 2026-03-01T12:00:00Z
SECRETS = ("hunter2", "train.py", "registry.example", "/home/alice", "WANDB_KEY", "ticket-4711")
RUN = {
    "command": ["python", "train.py"],
    "env": {"PASSWORD": "hunter2"},
    "secrets": ["WANDB_KEY"],
    "image": "registry.example/train",
    "workdir": "/home/alice",
}


class Script:
    """Builds a journal event by event. Workers confirm each command a second after it is issued."""

    def __init__(self):
        self.decider = Decider()
        self.records = []
        self.states = [self.decider.state]

    def at(self, second, type, confirm=True, **fields):
        """Returns the event's own record."""
        event = decode_event(json.dumps({"type": type, **fields}))
        return self._decide(event, START_MS + round(1000 * second), confirm)

    def racks(self, *names, size=18):
        for name in names:
            self.at(0, "rack.registered", rack=name, nodes=[f"{name}-n{i:02}" for i in range(1, size + 1)])

    def write(self, path):
        with write_journal(path) as writer:
            for record in self.records:
                writer.write(record)
        return path

    def _decide(self, event, now_ms, confirm):
        record = self.decider.decide(event, now_ms)
        self.records.append(record)
        self.states.append(self.decider.state)
        for command in record.decisions:
            if confirm and isinstance(command, BaseCommand):
                confirmation = CommandSucceeded(job=command.job, generation=command.generation)
                self._decide(confirmation, now_ms + 1000, confirm)
        return record


@dataclass
class Incident:
    """Job `train` loses `nodes` one by one: two swaps, then a relocation from `rack` to `new_rack`."""

    script: Script
    rack: str
    new_rack: str
    nodes: tuple[str, ...]
    spare: str
    failures: tuple[int, ...]  # their records


def clock(second):
    return format_time(START_MS + 1000 * second)


def command_in(record, kind):
    (command,) = (each for each in record.decisions if isinstance(each, kind))
    return command


def incident():
    script = Script()
    script.racks("r1", "r2")
    script.racks("r3", size=4)
    submitted = script.at(
        10, "job.submitted", job="train", nodes=16, run=RUN, metadata={"for": "ticket-4711"}
    )
    (part,) = command_in(submitted, BaseCommand).slices
    script.at(20, "job.submitted", job="other", nodes=16, slice_size=16, team="vision")
    script.at(30, "job.submitted", job="late", nodes=48, slice_size=16, priority=-1)  # too large: it waits
    script.at(100, "job.cancelled", job="other")
    failures = [
        script.at(second, "node.failed", node=node, fault="xid79", reason="GPU fell off the bus")
        for second, node in zip((200, 300, 400), part.nodes, strict=False)
    ]
    script.at(500, "node.recovered", node=part.nodes[0], fault="xid79")
    script.at(600, "job.cancelled", job="late")
    script.at(700, "job.completed", job="train")
    return Incident(
        script,
        rack=part.rack,
        new_rack=command_in(failures[2], BaseCommand).slices[0].rack,
        nodes=part.nodes[:3],
        spare=command_in(failures[0], BaseCommand).replacement,
        failures=tuple(record.seq for record in failures),
    )
