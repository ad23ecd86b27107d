"""Journals whose decisions are written out here, so that their answers hold under any policy."""

from datetime import UTC, datetime, timedelta

import msgspec

from keelrack.events.schema import Record, format_time, to_ms
from keelrack.replay.journal.files import write_journal
from keelrack.workers.history.build import build_database
from keelrack.workers.history.query import fetch

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
SECRET = "hunter2-a7f3e9"


def minute(number):
    return NOON + timedelta(minutes=number)


def rows(database, sql):
    return [tuple(row.values()) for row in fetch(database, sql)]


def layout(nodes, **fields):
    """One slice. A node's rack is its first letter."""
    return [{"rack": nodes[0], "nodes": nodes.split(), **fields}]


class Paper:
    """Numbers records and commands."""

    def __init__(self):
        self.records = []
        self._generation = 0
        self._latest = {}

    def at(self, minutes, type, *decisions, **fields):
        record = {
            "seq": len(self.records) + 1,
            "time": format_time(to_ms(minute(minutes))),
            "event": {"type": type, **fields},
            "decisions": decisions,
        }
        self.records.append(msgspec.json.decode(msgspec.json.encode(record), type=Record))

    def racks(self, names, size=6, **fields):
        for name in names:
            self.at(0, "rack.registered", rack=name, nodes=[f"{name}{i + 1}" for i in range(size)], **fields)

    def command(self, type, job, nodes="", reason="as written", gpus=None, **fields):
        self._latest[job] = self._generation = self._generation + 1
        slices = layout(nodes, gpus=gpus) if nodes else []
        return {
            "type": type,
            "job": job,
            "generation": self._generation,
            "reason": reason,
            "slices": slices,
            **fields,
        }

    def confirm(self, minutes, job, *decisions):
        self.at(minutes, "command.succeeded", *decisions, job=job, generation=self._latest[job])

    def start(self, minutes, job, nodes, on_gpus=None, **fields):
        place = self.command("place", job, nodes, gpus=on_gpus, run=fields.get("run"))
        self.at(minutes, "job.submitted", place, job=job, nodes=len(nodes.split()), **fields)
        self.confirm(minutes, job)

    def build(self, directory):
        return database_of(self.records, directory)


def journal_of(records, path, **header):
    with write_journal(path, **header) as writer:
        for record in records:
            writer.write(record)
    return path


def database_of(records, directory, name="history", **header):
    database = directory / f"{name}.duckdb"
    build_database(journal_of(records, directory / f"{name}.jsonl", **header), database)
    return database


def afternoon():
    """Four hours from noon on two racks of six nodes, 48 GPUs. Times are minutes.

    node  0     30    60    90    120   132   150   162   180   186   192   210   240
    a1    train ----- down  spare down  ----------------- free  held  big   -------
    a2    train ----------------------- down  ----------- free  held  big   -------
    a3    train ----------------------------- down  ----- free  held  big   -------
    a4    train ----------------------------------- filler ---------- big   -------
    a5    spare ----- train ----------------------- free  ----- held  big   -------
    a6    spare lent  ----------------- busy  ----- free  ----- held  big   -------
    b1    small ----------------------------------------------------------- cordoned
    b2-5  free  ----------------------------- train -------------------------------
    b6    free  ----------------------------- spare ----------- lent  -------------
    """
    paper = Paper()
    at, command, confirm = paper.at, paper.command, paper.confirm
    at(0, "policy.changed", settings={"slice_size": 4})
    paper.racks("ab")
    at(0, "team.configured", team="vision", quota_gpus=16)
    at(0, "team.configured", team="audio", quota_gpus=4)
    run = {"command": ["python", "train.py"], "env": {"PASSWORD": SECRET}}
    paper.start(0, "train", "a1 a2 a3 a4", team="vision", priority=10, checkpoint_interval_s=3600, run=run)
    paper.start(0, "small", "b1", team="audio")
    paper.start(30, "filler", "a6", team="audio", priority=-1, preemptible=True)

    swap = command("swap", "train", "a5 a2 a3 a4", failed="a1", replacement="a5", leaving=["a1"], run=run)
    at(60, "node.failed", swap, node="a1", fault="xid79", reason="fell off the bus")
    confirm(66, "train")
    at(90, "node.recovered", node="a1", fault="xid79")
    at(120, "node.failed", node="a1", fault="xid79")

    # The only spare left is lent, so the swap waits until the borrower is off it.
    stop = command("stop", "filler", reason="preempted", for_job="train", leaving=["a6"])
    at(132, "node.failed", stop, node="a2", fault="ecc")
    confirm(
        138, "filler", command("swap", "train", "a5 a6 a3 a4", failed="a2", replacement="a6", leaving=["a2"])
    )
    confirm(144, "train")

    at(150, "node.failed", command("relocate", "train", "b2 b3 b4 b5"), node="a3", fault="ecc")
    confirm(162, "train", command("place", "filler", "a4"))
    confirm(162, "filler")
    for node in ("a1", "a2", "a3"):
        at(180, "node.recovered", node=node, fault="*")

    at(180, "job.submitted", job="big", nodes=6, slice_size=6, spares=0, team="vision", priority=10)
    claim = {"type": "hold", "job": "big", "kind": "claim", "slices": layout("a1 a2 a3 a4 a5 a6")}
    at(186, "clock.ticked", claim, command("defrag", "filler", "b6", for_job="big", leaving=["a4"]))
    confirm(192, "filler", command("place", "big", "a1 a2 a3 a4 a5 a6"))
    confirm(192, "big")
    at(210, "job.completed", {"type": "job_ended", "job": "small", "outcome": "succeeded"}, job="small")
    at(210, "node.cordoned", node="b1")
    at(240, "clock.ticked")
    return paper
