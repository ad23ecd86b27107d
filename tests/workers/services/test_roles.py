"""The rights in docs/operating/access.md are enough for each role, and allow no more than it says."""

import json
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

from keelrack.events.errors import Denied
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.inbox import publish_event, publish_events
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.events.schema import CommandSucceeded, JobSubmitted, NodeFailed, RackRegistered, Run
from keelrack.workers.executor.service import serve_executor
from keelrack.workers.executor.simulated import open_simulated
from keelrack.workers.intake.breaker import Breaker
from keelrack.workers.transfer.archive import archive_journal
from keelrack.workers.transfer.export import export_journal
from tests.support.nats_cluster import JETSTREAM, Server
from tests.support.services import background
from tests.workers.services.support import record_of, scheduler

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "operating/access.md").read_text()
ROLES = ("job publisher", "health publisher", "executor", "reader", "scheduler")


def cell(row):
    return re.search(rf"^\| {row} \|(.*?)\|", PAGE, re.MULTILINE)[1]


def may_publish(role):
    reading = re.findall(r"`(\$.*?)`", re.search(r"Reading of a stream.*?\n\n", PAGE, re.DOTALL)[0])
    subjects = []
    for right in cell(role).split(","):
        for name in re.findall(r"`(.*?)`", cell(right.strip())):
            subjects += [name] if "." in name else [re.sub(r"\bS\b", name, each) for each in reading]
    return [
        subject.replace("keelrack.C.", "keelrack.default.").replace("_C_", "_default_")
        for subject in subjects
    ]


def user(role):
    name = role.replace(" ", "-")
    subscribe = [f"_INBOX.{name}.>", *(["keelrack.default.queries.*"] if role == "scheduler" else [])]
    return {
        "user": name,
        "password": "secret",
        "permissions": {"publish": may_publish(role), "subscribe": subscribe},
    }


async def test_each_role_can_do_its_work_and_not_anothers(tmp_path):
    users = json.dumps({"users": [user(role) for role in ROLES]})
    async with AsyncExitStack() as stack:
        # So small a payload that the command and the journal entry have to be split or spilled.
        server = stack.enter_context(
            Server(tmp_path / "server", f"{JETSTREAM}\nmax_payload: 64KB\nauthorization: {users}")
        )
        endpoints = [Endpoint(server.url, user=role.replace(" ", "-"), password="secret") for role in ROLES]
        jobs, health, executor, reader, admin = [
            await stack.enter_async_context(connect(each)) for each in endpoints
        ]
        await stack.enter_async_context(
            scheduler(admin.endpoint, streams=StreamOptions(simulated=True), snapshot_every=2)
        )
        await stack.enter_async_context(background(serve_executor, executor, open_simulated))

        racks = [
            RackRegistered(rack=f"r{n}", nodes=tuple(f"{n}-{m:0100}" for m in range(18))) for n in range(20)
        ]
        await publish_events(admin, racks)
        async with follow_notices(jobs, "job_started") as started:
            await publish_event(jobs, JobSubmitted(job="a", nodes=320, run=Run(command=("x" * 30_000,))))
            await anext(aiter(started))
        await publish_event(health, NodeFailed(node=(await ask_job(health, "a")).slices[0].nodes[0]))
        await record_of(reader, "swap")
        assert (await archive_journal(admin, tmp_path / "archive", keep=1)).records >= 20
        assert await export_journal(reader, tmp_path / "rest.jsonl") >= 1

        storm = [NodeFailed(node=each.nodes[n]) for each in racks for n in range(9)]
        assert len((await Breaker(health, print).sift(storm)).held) >= len(storm) - 1

        async def denied(call):
            with pytest.raises(Denied):
                await call

        async with anyio.create_task_group() as tries:
            tries.start_soon(denied, publish_event(jobs, NodeFailed(node="n")))
            tries.start_soon(denied, publish_event(health, CommandSucceeded(job="a", generation=1)))
            tries.start_soon(denied, publish_event(executor, JobSubmitted(job="b")))
            tries.start_soon(denied, publish_event(reader, JobSubmitted(job="b")))
            tries.start_soon(denied, Breaker(jobs, print).sift([NodeFailed(node="n")]))
            tries.start_soon(denied, export_journal(jobs, tmp_path / "never.jsonl"))


async def test_the_example_publisher_hears_its_verdict(scheduled):
    section = (DOCS / "reference/api.md").read_text().partition("## NATS")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1].replace(
        "nats://127.0.0.1:4222", scheduled.endpoint.url
    )
    assert (await anyio.run_process([sys.executable, "-c", example])).stdout.split() == [b"accepted"]
