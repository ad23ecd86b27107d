"""Writes the fixtures of the current format: `python -m tests.stored.generate`.

Run it once, when a format is introduced. The files of a released format never change.
"""

import base64
import json
import tempfile
from pathlib import Path
from typing import get_args

import anyio

from keelrack.core import next_deadline_ms, snapshot
from keelrack.core.queries import views
from keelrack.events import decode_event
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.journal import HEAD_HEADER
from keelrack.events.jetstream.objects import get_object, list_objects
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.events.schema import EVENT_TYPES, FORMAT_VERSION, Decision, format_time, type_of
from keelrack.replay.journal.decide import Decider
from keelrack.replay.journal.files import read_journal, write_journal
from keelrack.replay.journal.rebuild import Until, rebuild
from keelrack.workers.hosting.embedded.server import embedded_server
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.stored.facts import facts_of
from tests.workers.services.support import job, rack, records, scheduler, send, settings

START_MS = 1_767_225_600_000  # 2026-01-01


class Story:
    """A small cluster that meets every type of event."""

    def __init__(self):
        self.decider = Decider()
        self.now_ms = START_MS
        self.records = []

    def tell(self, *events):
        for event in events:
            self.now_ms += 1_000
            self.records.append(self.decider.decide(decode_event(json.dumps(event)), self.now_ms))

    def confirm(self):
        while commands := views.open_commands(self.decider.state):
            self.answer("command.succeeded", commands[0].job)

    def answer(self, kind, name, **fields):
        generation = views.job_status(self.decider.state, name).generation
        self.tell({"type": kind, "job": name, "generation": generation, **fields})

    def wait(self, seconds):
        until_ms = self.now_ms + seconds * 1_000
        while (deadline := next_deadline_ms(self.decider.state)) is not None and deadline <= until_ms:
            self.now_ms = max(self.now_ms, deadline)
            self.tell({"type": "clock.ticked"})
            self.confirm()

    def fail(self, name, **fields):
        node = views.job_status(self.decider.state, name).slices[0].nodes[0]
        self.tell({"type": "node.failed", "node": node, **fields})
        self.confirm()
        return node


def story():
    told = Story()
    told.tell(settings(min_run_s=0, quarantine_failures=2, quarantine_max_percent=100, levels=["spine"]))
    told.tell(*({**rack(f"r{n}", 6), "labels": {"spine": f"s{n % 2}"}} for n in range(3)))
    told.tell({"type": "team.configured", "team": "vision", "quota_gpus": 48, "cap_gpus": 64})
    told.tell(*(job(f"small-{n}", 3, movable=True, checkpoint_interval_s=60) for n in range(6)))
    told.confirm()
    told.tell(*({"type": "job.completed", "job": f"small-{n}"} for n in (0, 2, 4)))
    run = {
        "command": ["train"],
        "env": {"LR": "0.1"},
        "secrets": ["TOKEN"],
        "image": "trainer",
        "workdir": "/w",
    }
    large = job("größer", 5, spares=1, team="vision", run=run, source="/ci", id="1", metadata={"by": [1]})
    told.tell(large, large, {"type": "job.checkpointed", "job": "small-1"})
    told.wait(120)
    told.tell(
        *({"type": "job.cancelled", "job": name} for name in ("small-1", "small-3", "small-5", "nobody"))
    )
    told.confirm()
    node = told.fail("größer", fault="xid79", reason="fell off the bus")
    told.tell({"type": "node.recovered", "node": node, "fault": "*"})
    told.now_ms += 3_600_000
    told.tell({"type": "node.failed", "node": node})
    told.fail("größer")
    told.tell(job("shared", gpus=2, preemptible=True), job("flaky", time_limit_s=86_400))
    told.answer("command.progressed", "shared")
    told.answer("command.failed", "flaky", reason="no image")
    told.confirm()
    told.tell(job("too large", 64), {"type": "job.updated", "job": "too large", "priority": 5})
    told.tell(job("given up", 10, slice_size=5), job("urgent", 10, slice_size=5, priority=9))
    told.tell(*({"type": "job.cancelled", "job": name} for name in ("given up", "urgent")))
    told.tell(
        {"type": "node.cordoned", "rack": "r0", "reason": "cooling"},
        {"type": "node.uncordoned", "rack": "r0"},
    )
    told.tell({"type": "node.cordoned", "node": "r1-n5", "drain": True}, job("waits", 12, slice_size=6))
    told.wait(60)
    told.tell({"type": "team.configured", "team": "speech", "members": ["u1"], "max_priority": 5})
    told.tell(job("crashes", gpus=1, team="speech", user="u1", retries=1, recovery="slice", priority=5))
    told.confirm()
    told.tell({"type": "job.progressed", "job": "crashes", "ago_s": 1})
    told.tell({"type": "job.completed", "job": "crashes", "outcome": "failed", "exit_code": 3})
    told.tell(job("next", after=["crashes"]), job("kept", held=True))
    told.wait(120)
    told.tell({**rack("r2", 6), "rack": "renamed", "labels": {"spine": "s0"}})
    for name in ("firmware", "called off"):
        told.tell(
            {"type": "maintenance.planned", "name": name, "rack": "r0", "starts": "2999-01-01T00:00:00Z"}
        )
    told.tell({"type": "maintenance.cancelled", "name": "called off"})
    groups_and_repairs(told)
    told.tell(settings(paused=True))  # so that no timeout is due whenever the fixture is opened
    return told.records


def groups_and_repairs(told):
    """What format 3 has added."""
    told.tell({**rack("r9", 4), "labels": {"pool": "new"}})
    told.tell({"type": "team.configured", "team": "lab", "max_time_limit_s": 86_400})
    ours = {"team": "lab", "user": "u2", "selector": {"pool": "new"}, "priority": 20}
    told.tell(job("hot", 2, recovery="hot", retries=1, warm_spares=True, exclude=["r9-n3"], **ours))
    told.confirm()
    told.tell({"type": "job.completed", "job": "hot", "outcome": "failed", "rank": 1})
    told.wait(1)
    for index in range(2):
        run = {"command": ["serve"], "env": {"INDEX": str(index)}, "submit_dir": "/home/u2"}
        limits = {"max_running": 1, "max_disrupted": 1}
        told.tell(job(f"serve_{index}", gpus=1, group="serve", run=run, **limits, **ours))
    told.confirm()
    told.tell(job("tidy", after_any=["hot"], **ours), {"type": "job.updated", "job": "tidy", "held": True})
    told.tell({"type": "node.suspected", "node": "r9-n3", "fault": "xid48", "kind": "xid/48"})
    starts, ends = (format_time(told.now_ms + ms) for ms in (5_000, 10_000))
    told.tell({"type": "maintenance.planned", "name": "fan", "node": "r9-n3", "starts": starts, "ends": ends})
    told.wait(20)


async def generate(folder, scratch):
    with write_journal(scratch / "story.jsonl") as writer:
        for record in (told := story()):
            writer.write(record)
    with embedded_server(scratch) as server:
        async with connect(endpoint := Endpoint(server.url)) as cluster:
            await restore_journal(cluster, scratch / "story.jsonl", StreamOptions())
            async with scheduler(endpoint):
                await send(cluster, job("unreadable", -1, source="/ci", id="2"), job("last", id="3"))
                await records(cluster, len(told) + 3)
            await export_journal(cluster, folder / "journal.jsonl")
            await export_journal(cluster, folder / "since.jsonl", since=Until(seq=len(told) - 8))
            (folder / "server.json").write_text(json.dumps(await _dump(cluster), indent=1) + "\n")

    state = rebuild(read_journal(folder / "journal.jsonl")).state
    (folder / "snapshot.json").write_bytes(snapshot.dump(state) + b"\n")
    (folder / "facts.json").write_text(
        json.dumps(facts_of(views.status(state, state.now_ms)), indent=1) + "\n"
    )


async def _dump(cluster):
    """The journal's messages and the snapshots, as the server holds them."""
    info = await cluster.info("JOURNAL")
    positions = range(info.state.first_seq, info.state.last_seq + 1)
    messages = [await cluster.message("JOURNAL", position) for position in positions]
    return {
        "description": info.config.description,
        "trimmed": positions[0] - 1,
        "journal": [
            {"head": each.headers[HEAD_HEADER], "body": (each.data or b"").decode()} for each in messages
        ],
        "snapshots": [
            {
                "name": each.name,
                "description": each.description,
                "base64": base64.b64encode(await get_object(cluster, "SNAPSHOTS", each.name)).decode(),
            }
            for each in await list_objects(cluster, "SNAPSHOTS")
        ],
    }


def main():
    folder = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(generate, folder, Path(scratch))
    found = read_journal(folder / "journal.jsonl").records
    met = {type_of(each) for record in found for each in (record.event, *record.decisions) if each}
    missing = {*EVENT_TYPES, *map(type_of, get_args(Decision))} - met - {"accepted", "alarm"}
    print(f"Wrote {folder}. Types that it lacks: {', '.join(sorted(missing)) or 'none'}.")


if __name__ == "__main__":
    main()
