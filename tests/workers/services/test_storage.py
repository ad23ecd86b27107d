"""A store that fills up, and the note of the last backup."""

import os

import anyio.to_thread
import pytest
import structlog.testing
from nats.js.errors import APIError
from prometheus_client import REGISTRY

from keelrack.events.jetstream import streams
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.notes import last_backup
from keelrack.events.jetstream.objects import get_object, put_object
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.workers.scheduler import answers, housekeeping, service, store
from keelrack.workers.transfer.archive import archive_journal
from tests.support.nats_cluster import Server
from tests.support.services import eventually
from tests.workers.services.support import job, rack, records, scheduler, send, settings, stored, take

MIB = 2**20
SERVER_LIMIT = f'jetstream {{ store_dir: "store", max_file_store: {14 * MIB} }}'
ACCOUNT_LIMIT = f"""jetstream {{ store_dir: "store" }}
accounts {{ A {{ jetstream {{ max_file: {14 * MIB} }}, users: [{{user: a, password: a}}] }} }}
no_auth_user: a"""
BALLAST = {"type": "node.recovered", "node": "r1-n0", "metadata": {"x": "x" * (MIB // 10)}}


@pytest.fixture(params=[SERVER_LIMIT, ACCOUNT_LIMIT], ids=["server", "account"])
async def small(request, cluster_program, tmp_path, monkeypatch):
    """A cluster whose journal has room for 10 MiB, beside an inbox of 3 and notices of 1."""
    monkeypatch.setattr(streams, "_NOTICE_BYTES", MIB)
    monkeypatch.setattr(store, "_STORE_EVERY_S", 0.02)
    monkeypatch.setattr(housekeeping, "_TRIM_EVERY_S", 0.02)
    monkeypatch.setattr(service, "_REFUSED_WAIT_S", 0.1)
    monkeypatch.setattr(answers, "_BACKLOG_WAIT_S", 0.1)
    with Server(tmp_path / "server", request.param, cluster_program) as server:
        async with connect(Endpoint(server.url)) as cluster:
            await create_streams(cluster, StreamOptions(inbox_mib=3))
            yield cluster


async def alarms(cluster):
    return [each["reason"] for each in await stored(cluster, "NOTICES") if each["type"] == "alarm"]


async def fill_the_journal(cluster, to):
    gauge = store.StoreWatch(cluster)
    while min(await gauge._measure(), REGISTRY.get_sample_value("keelrack_store_fill_ratio")) < to:
        await send(cluster, BALLAST)
        await ask_job(cluster, "a")  # which waits until that is decided


async def test_a_filling_store_warns_keeps_repairing_and_has_room_for_an_archive(small, tmp_path):
    async with scheduler(small.endpoint):
        await send(small, rack(), job("a"))
        node = (await take(small))["slices"][0]["nodes"][0]
        await fill_the_journal(small, 0.7)
        assert "keelrack archive" in (await eventually(lambda: alarms(small)))[0]
        assert 6.5 * MIB < (await small.info("JOURNAL")).state.bytes < 9 * MIB
        await fill_the_journal(small, 0.9)

        await send(small, job("waits"), {"type": "node.failed", "node": node})
        assert (await take(small))["job"] == "a"
        assert await ask_job(small, "waits") is None
        await archive_journal(small, tmp_path / "archive", keep=0)
        assert (await take(small))["job"] == "waits"


async def test_a_store_that_something_else_has_filled_ends_no_scheduler_and_fails_no_archive(small, tmp_path):
    async with scheduler(small.endpoint):
        await send(small, settings(command_timeout_s=1), rack(), job("a"))  # so that there are ticks to write
        await take(small)
        await fill_the_journal(small, 0.5)
        await records(small, 40)
        await small.js.add_stream(name="OTHER", subjects=["other"])

        async def is_refused():
            for size in (50_000, 1_000, 1):
                with pytest.raises(APIError):
                    while True:
                        await small.js.publish("other", b"x" * size)
            return any(line["event"].startswith("waiting for room") for line in logs)

        with structlog.testing.capture_logs() as logs:
            await eventually(is_refused)
        assert (await archive_journal(small, tmp_path / "archive", keep=0)).records >= 40
        await small.js.purge_stream("OTHER")
        await send(small, job("b"))
        while (await take(small))["job"] != "b":  # the commands of `a` come first
            pass


async def test_a_large_object_is_read_back(cluster):
    await put_object(cluster, "SNAPSHOTS", "large", content := os.urandom(20 * MIB))
    assert await get_object(cluster, "SNAPSHOTS", "large") == content


def test_an_export_that_the_shell_sends_to_a_file_is_private_too(live):
    export = live.start("export")
    assert export.wait(60) == 0 and "keelrack_journal" in export.output
    assert export.log.stat().st_mode & 0o077 == 0


async def test_only_an_export_that_is_a_backup_counts_as_one(scheduled, processes, tmp_path):
    processes.env["KEELRACK_URL"] = scheduled.endpoint.url
    created = await last_backup(scheduled)
    await anyio.to_thread.run_sync(processes.run, "export", "-o", tmp_path / "journal.jsonl")
    assert await last_backup(scheduled) == created
    await anyio.to_thread.run_sync(processes.run, "export", "--backup", "-o", tmp_path / "journal.jsonl")
    backed_up = await last_backup(scheduled)
    assert backed_up > created
    await eventually(
        lambda: REGISTRY.get_sample_value("keelrack_backup_timestamp_seconds") == backed_up.timestamp()
    )
