import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from keelrack.events.client import (
    AsyncClient,
    Client,
    InvalidEvent,
    KeelrackError,
    Rejected,
    Unanswered,
    UnknownJob,
    WaitTimeout,
)
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.schema import ClockTicked, CommandSucceeded, JobCompleted, JobSubmitted, NodeFailed
from keelrack.workers.scheduler.service import SchedulerOptions, run_scheduler
from tests.support.command_line import rack
from tests.support.processes import free_port
from tests.support.services import background, journal_records


def test_it_imports_without_duckdb_or_the_command_line():
    probe = (
        "import sys, keelrack.events.client; print({'duckdb', 'click', 'keelrack.core'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"


async def test_a_jobs_life(scheduled, endpoint):
    async with AsyncClient(endpoint.url, source="tests") as client:
        assert (await client.submit("a.> *", nodes=2, command=["true"])).outcome == "accepted"
        changes = client.watch("a.> *")
        states = [(await anext(changes)).state]
        for event in (
            rack("r1"),
            CommandSucceeded(job="a.> *", generation=1),
            JobCompleted(job="a.> *"),
        ):
            await client.send(event)
            states.append((await anext(changes)).state)
        assert states == ["waiting", "starting", "running", "ended"]
        assert await anext(changes, None) is None
        assert (await client.wait("a.> *")).outcome == "succeeded"
    assert {record.event.source for record in await journal_records(scheduled)} == {"tests"}


async def test_errors_leave_the_block_as_themselves(scheduled, endpoint):
    with pytest.raises(Rejected, match="no registered rack has a node 'ghost'"):
        async with AsyncClient(endpoint.url) as client:
            await client.send(NodeFailed(node="ghost"))


async def test_what_is_raised(scheduled, endpoint):
    async with AsyncClient(endpoint.url) as client:
        await client.submit("a")
        with pytest.raises(Rejected, match="in use"):
            await client.dry_run("a")
        with pytest.raises(WaitTimeout, match="still waiting"):
            await client.wait("a", timeout_s=0.05)
        with pytest.raises(UnknownJob):
            await client.wait("b")
        with pytest.raises(InvalidEvent, match="UTF-8"):
            await client.explain("\udcff")
        for fields in {"nodes": 0}, {"node": 1}, {"command": "one string"}, {"metadata": {"x": object()}}:
            with pytest.raises(InvalidEvent):
                await client.submit("b", **fields)
        with pytest.raises(InvalidEvent):
            await client.send_all([JobSubmitted(job="b"), JobSubmitted(job="")])
        assert [job.job for job in (await client.status()).jobs] == ["a"]


async def test_many_callers_each_hear_their_own_verdict(scheduled, endpoint):
    async with AsyncClient(endpoint.url) as client:
        calls = [client.submit(f"job-{n % 100}") for n in range(200)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    for n in range(100):
        (rejection,) = [each for each in (results[n], results[n + 100]) if isinstance(each, Rejected)]
        assert f"'job-{n}'" in rejection.reason


async def test_an_unanswered_event_is_kept_and_sending_it_again_is_safe(cluster, endpoint):
    async with AsyncClient(endpoint.url, answer_s=0.2) as impatient:
        with pytest.raises(Unanswered) as raised:
            await impatient.submit("a")
    async with background(run_scheduler, cluster, SchedulerOptions()), AsyncClient(endpoint.url) as client:
        assert (await client.job("a")).state == "waiting"
        assert (await client.submit("a", id=raised.value.id)).outcome == "duplicate"


async def test_waiting_outlasts_a_change_of_scheduler(endpoint):
    async with connect(endpoint, patient=True) as services, AsyncClient(endpoint.url) as client:
        async with background(run_scheduler, services, SchedulerOptions()):
            await client.submit("a")
            changes = client.watch("a")
            await anext(changes)
        ended = asyncio.ensure_future(anext(changes))
        async with background(run_scheduler, services, SchedulerOptions()):
            await client.cancel("a")
            assert (await ended).outcome == "cancelled"
        await changes.aclose()


async def test_a_watch_is_not_taken_in_by_a_new_job_of_the_same_name(simulated, endpoint):
    async with AsyncClient(endpoint.url) as client:
        await client.submit("a")
        changes = client.watch("a")
        await anext(changes)
        await client.cancel("a")
        await client.submit("a")
        assert [status.outcome async for status in changes] == ["cancelled"]


async def test_the_blocking_client(simulated, endpoint, monkeypatch):
    monkeypatch.setenv("KEELRACK_URL", endpoint.url)

    def use():
        with Client() as client:
            client.send(rack("r1"))
            client.submit("short", command=["sleep", "0.1"])
            assert list(client.watch("short"))[-1].outcome == "succeeded"
            client.submit("long", nodes=4)
            assert client.wait("long", "running").slices[0].rack == "r1"
            assert next(client.watch("long")).state == "running"
            assert client.dry_run("next").job.state == "waiting"
            with pytest.raises(Rejected, match="in use"):
                client.submit("long")
            client.cancel("long")
            assert client.wait("long").outcome == client.explain("long").job.outcome == "cancelled"
        with pytest.raises(KeelrackError, match="closed"):
            client.status()

    await anyio.to_thread.run_sync(use)


async def test_a_program_that_never_closes_its_client_still_exits(scheduled, endpoint):
    program = "import sys; from keelrack.events.client import Client; c = Client(sys.argv[1]); c.submit('a')"
    with anyio.fail_after(60):
        done = await anyio.run_process([sys.executable, "-c", program, endpoint.url])
    assert done.stderr == b""


INTERRUPTED = """
import os, signal, sys
from keelrack.events.client import Client, listening

def interrupt(self, timeout_s, wait=listening.Listener.next):
    os.kill(os.getpid(), signal.SIGINT)
    return wait(self, timeout_s)

signal.signal(signal.SIGINT, signal.default_int_handler)
with Client(sys.argv[1]) as client:
    client.submit("a")
    listening.Listener.next = interrupt
    for call in (client.wait, lambda job: list(client.watch(job))):
        try:
            call("a")
        except KeyboardInterrupt:
            print(client.job("a").state)
"""


async def test_ctrl_c_ends_a_blocking_call_and_leaves_the_client_usable(scheduled, endpoint):
    with anyio.fail_after(60):
        done = await anyio.run_process([sys.executable, "-c", INTERRUPTED, endpoint.url])
    assert (done.stdout, done.stderr) == (b"waiting\nwaiting\n", b"")


async def test_closing_a_client_ends_the_calls_of_threads_that_wait_for_a_scheduler(cluster, endpoint):
    async with cluster.listening(cluster.subject("queries", "*")) as unanswered:
        await cluster.nc.flush()
        client = await asyncio.to_thread(Client, endpoint.url)
        waits = [asyncio.create_task(asyncio.to_thread(client.wait, name)) for name in "ab"]
        await unanswered.next_msg(60)
        await asyncio.to_thread(client.close)
    for wait in waits:
        with pytest.raises(KeelrackError, match=r"closed|not connected"):
            await wait


def test_the_blocking_client_has_the_methods_of_the_other_with_their_parameters():
    for name, method in inspect.getmembers(AsyncClient, inspect.isfunction):
        if not name.startswith("_"):
            blocking = getattr(Client, name)
            assert inspect.signature(blocking).parameters == inspect.signature(method).parameters
            assert not inspect.iscoroutinefunction(blocking)
    assert Client.submit.__doc__ == AsyncClient.submit.__doc__


def test_an_unreachable_server_is_named():
    url = f"nats://127.0.0.1:{free_port()}"
    with pytest.raises(KeelrackError, match=url):
        Client(url)


async def test_a_client_hears_again_after_the_cluster_is_made_anew(cluster, endpoint):
    async with AsyncClient(endpoint.url, answer_s=2) as client:
        async with background(run_scheduler, cluster, SchedulerOptions()):
            await client.send_all(JobSubmitted(job=f"old-{n}") for n in range(300))
        await cluster.js.delete_stream(cluster.stream("NOTICES"))
        async with background(run_scheduler, cluster, SchedulerOptions()):
            outcomes = [(await client.send_all([ClockTicked()]))[0].outcome for _ in range(3)]
    assert "accepted" in outcomes


async def test_the_manuals_examples_run(simulated, endpoint, monkeypatch):
    monkeypatch.setenv("KEELRACK_URL", endpoint.url)
    await publish_event(simulated, rack("r1"))
    manual = await anyio.Path(Path(__file__).parents[3], "docs/reference/api.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual.partition("## HTTP")[0], re.DOTALL)
    runs = await asyncio.gather(*(anyio.run_process([sys.executable, "-c", code]) for code in examples))
    assert [run.stdout.count(b"succeeded") for run in runs[:2]] == [1, 4]
    assert b"job='report'" in runs[2].stdout.splitlines()[-1]
