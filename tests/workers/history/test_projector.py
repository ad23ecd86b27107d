"""The projector on a real server: keeping up, going on after a stop, and starting over."""

import json
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import duckdb
import pytest
from anyio.to_thread import run_sync
from structlog.testing import capture_logs

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.journal import last_head
from keelrack.events.jetstream.streams import StreamOptions
from keelrack.replay.journal.rebuild import Until
from keelrack.workers.history.build import build_database
from keelrack.workers.history.projector import run_projector
from keelrack.workers.history.status import beside, read_status
from keelrack.workers.history.store import open_store
from keelrack.workers.transfer.archive import archive_journal
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.support.command_line import CommandLine
from tests.support.histories import differences
from tests.support.processes import PATIENCE_S, wait_until
from tests.support.services import background, eventually
from tests.workers.history.paper import SECRET, afternoon, journal_of, rows
from tests.workers.services.support import job, rack, scheduler, send


@pytest.fixture(autouse=True)
def _time_to_stop(monkeypatch):
    """A busy machine can take longer to make a database than a projector that is stopping waits for."""
    monkeypatch.setattr("keelrack.workers.history.projector._LAST_READ_S", PATIENCE_S)


@pytest.fixture(scope="module")
def empty_history(tmp_path_factory):
    with open_store(path := tmp_path_factory.mktemp("empty") / "empty.duckdb", create=True):
        return path


@pytest.fixture
def database(tmp_path):
    return tmp_path / "live" / "capacity.duckdb"


@asynccontextmanager
async def projector(endpoint, database, **options):
    async def serve(cluster, task_status):
        task_status.started()
        await run_projector(cluster, database, interval_s=0.05, **options)

    async with connect(endpoint, patient=True) as cluster, background(serve, cluster):
        yield


async def submit(cluster, *names):
    """Each job in an entry of its own. Returns the last record."""
    for name in names:
        await send(cluster, job(name, run={"env": {"KEY": SECRET}}))
        await journal_grows(cluster)
    return (await last_head(cluster)).last


async def journal_grows(cluster):
    inbox = (await cluster.info("EVENTS")).state.last_seq

    async def read():
        head = await last_head(cluster)
        return head and head.inbox.seq >= inbox

    await eventually(read)


async def ask(database, sql):
    """In a thread: a scheduler whose event loop stands still writes a record about the outage."""
    return await run_sync(rows, database, sql)


def noted(database, seq):
    """Opening the copy again and again would take more of the processor than the projector does."""
    return (status := read_status(database)) and status.last_seq >= seq


async def reaches(database, seq):
    async def reached():
        return database.exists() and await ask(database, "SELECT last_seq FROM coverage") >= [(seq,)]

    await eventually(lambda: noted(database, seq))
    await eventually(reached)


async def assert_equals_a_rebuild(cluster, database, directory):
    ((last,),) = await ask(database, "SELECT last_seq FROM coverage")
    await export_journal(cluster, directory / "export.jsonl", until=Until(seq=last))
    await run_sync(build_database, directory, directory / "fresh.duckdb")
    assert await run_sync(differences, database, directory / "fresh.duckdb") == []


def kept_copies(database):
    return list(database.parent.glob("capacity-until-*.duckdb"))


@pytest.fixture
async def stopped(scheduled, endpoint, database, empty_history):
    """A cluster of one rack and two jobs, whose projector has run and stopped."""
    database.parent.mkdir()
    shutil.copyfile(empty_history, beside(database, "work"))  # quicker than defining the views anew
    await send(scheduled, rack())
    last = await submit(scheduled, "a", "b")
    async with projector(endpoint, database):
        await reaches(database, last)
    return scheduled


async def test_the_copy_follows_the_journal_while_a_reader_has_it_open(
    scheduled, endpoint, database, tmp_path
):
    async with projector(endpoint, database):
        await reaches(database, 0)
        with duckdb.connect(database, read_only=True) as reader:
            await send(scheduled, rack())
            await scheduled.js.publish(
                scheduled.subject("events", "job.submitted"), f'{{"run": {{"env": "{SECRET}"'.encode()
            )
            await reaches(database, await submit(scheduled, "a"))
            assert reader.sql("SELECT count(*) FROM jobs").fetchall() == [(0,)]
        assert await ask(database, "SELECT job, state FROM jobs") == [("a", "starting")]
        assert SECRET not in str(await ask(database, "SELECT event, rejection, run FROM events, jobs"))

        idle_since, written = read_status(database).as_of_ms, database.stat().st_mtime_ns
        await eventually(lambda: read_status(database).as_of_ms > idle_since + 200)
        assert database.stat().st_mtime_ns == written
    await assert_equals_a_rebuild(scheduled, database, tmp_path)


async def test_a_stop_publishes_what_the_journal_has_even_before_the_first_copy(
    scheduled, endpoint, database
):
    await submit(scheduled, "a")
    async with projector(endpoint, database):
        pass
    assert await ask(database, "SELECT job FROM jobs") == [("a",)]


async def test_it_goes_on_where_it_stopped_whatever_snapshots_there_are(endpoint, database, tmp_path):
    async with scheduler(endpoint, snapshot_every=2) as cluster:
        await send(cluster, rack())
        with capture_logs() as logs:
            for names in ("ab", "c", "defg"):
                last = await submit(cluster, *names)
                async with projector(endpoint, database):
                    await reaches(database, last)
        assert [line["after_seq"] for line in logs if line["event"] == "projecting"] == [0, 3, 4]
        await assert_equals_a_rebuild(cluster, database, tmp_path)


def make_older(path):
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE coverage SET version = 0; DELETE FROM events")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b"not a database"),
        lambda path: path.write_bytes(path.read_bytes()[:300_000]),
        make_older,
    ],
    ids=["lost", "overwritten", "cut", "older"],
)
async def test_it_rebuilds_a_file_that_it_cannot_use(stopped, endpoint, database, tmp_path, spoil):
    spoil(beside(database, "work"))
    async with projector(endpoint, database):
        await reaches(database, await submit(stopped, "c"))
    await assert_equals_a_rebuild(stopped, database, tmp_path)
    assert kept_copies(database) == []


async def test_it_replaces_files_that_are_lost_while_it_runs(stopped, endpoint, database, tmp_path):
    async with projector(endpoint, database):
        await reaches(database, await submit(stopped, "c"))
        database.unlink()
        await reaches(database, 4)
        beside(database, "work").unlink()
        await reaches(database, await submit(stopped, "d"))
    await assert_equals_a_rebuild(stopped, database, tmp_path)


async def test_it_outlasts_a_disk_that_refuses_the_copy(stopped, endpoint, database, tmp_path):
    (obstacle := beside(database, "partial")).mkdir()
    with capture_logs() as logs:
        async with projector(endpoint, database):
            last = await submit(stopped, "c")
            await eventually(lambda: any(line["log_level"] == "error" for line in logs))
            assert await ask(database, "SELECT last_seq FROM coverage") == [(3,)]
            obstacle.rmdir()
            await reaches(database, last)
    await assert_equals_a_rebuild(stopped, database, tmp_path)


@pytest.mark.parametrize("archived", [2, 3], ids=["less than it read", "all that it read"])
async def test_archiving_what_it_has_read_costs_no_history(stopped, endpoint, database, tmp_path, archived):
    last = await submit(stopped, "c", "d")
    assert (await archive_journal(stopped, tmp_path, keep=last - archived)).records == archived
    async with projector(endpoint, database):
        await reaches(database, last)
    assert await ask(database, "SELECT first_seq FROM coverage") == [(1,)]
    await assert_equals_a_rebuild(stopped, database, tmp_path)


async def test_records_archived_unread_come_from_the_archive(stopped, endpoint, database, tmp_path):
    await submit(stopped, "c", "d")
    await archive_journal(stopped, tmp_path, keep=1)
    async with projector(endpoint, database, archive=tmp_path):
        await reaches(database, await submit(stopped, "e"))
    assert await ask(database, "SELECT min(job_id), count(*) FROM jobs") == [(2, 5)]
    await assert_equals_a_rebuild(stopped, database, tmp_path)


@pytest.mark.parametrize("archive", [None, "missing"])
async def test_without_the_archive_it_starts_from_the_snapshot(
    stopped, endpoint, database, tmp_path, archive
):
    await submit(stopped, "c", "d")
    await archive_journal(stopped, tmp_path / "elsewhere", keep=1)
    async with projector(endpoint, database, archive=archive and tmp_path / archive):
        await reaches(database, await submit(stopped, "e"))
    assert await ask(database, "SELECT first_seq, (SELECT count(*) FROM jobs) FROM coverage") == [(5, 5)]
    await assert_equals_a_rebuild(stopped, database, tmp_path)
    assert [rows(kept, "SELECT last_seq FROM coverage") for kept in kept_copies(database)] == [[(3,)]]


@pytest.mark.parametrize("restored_records", [3, 2, 1], ids=["whole", "one short", "two short"])
async def test_after_a_restore_it_holds_the_restored_journal(
    stopped, endpoint, database, tmp_path, restored_records
):
    await export_journal(stopped, backup := tmp_path / "backup.txt")
    backup.write_text("".join(backup.read_text().splitlines(keepends=True)[: 1 + restored_records]))
    endpoint = replace(endpoint, cluster="restored")
    async with projector(endpoint, database), connect(endpoint) as cluster:
        await restore_journal(cluster, backup, StreamOptions())
        async with scheduler(endpoint):
            await reaches(database, await submit(cluster, "z", "y"))
        await assert_equals_a_rebuild(cluster, database, tmp_path)
    assert len(kept_copies(database)) == (restored_records < 3)


async def test_it_notices_that_the_journal_was_replaced_under_it(endpoint, database, tmp_path):
    records = afternoon().records
    async with projector(endpoint, database), connect(endpoint) as cluster:
        await restore_journal(cluster, journal_of(records[:20], tmp_path / "first.txt"), StreamOptions())
        await reaches(database, 21)
        for stream in await cluster.js.streams_info():
            await cluster.js.delete_stream(stream.config.name)
        await restore_journal(cluster, journal_of(records, tmp_path / "second.txt"), StreamOptions())
        await reaches(database, len(records) + 1)
        assert await ask(database, "SELECT count(*) FROM events WHERE type = 'scheduler.resumed'") == [(1,)]
        await assert_equals_a_rebuild(cluster, database, tmp_path)


async def test_it_keeps_apart_two_journals_that_have_the_same_records(endpoint, database, tmp_path):
    records = afternoon().records
    first, second = (journal_of(records, tmp_path / name, journal_id=name * 32) for name in "ab")
    database.parent.mkdir()
    for file in database, beside(database, "work"):
        await run_sync(build_database, first, file)
    async with connect(endpoint) as cluster:
        await restore_journal(cluster, second, StreamOptions())
    async with projector(endpoint, database):
        await reaches(database, len(records) + 1)
    assert await ask(database, "SELECT journal FROM coverage") == [("b" * 32,)]
    assert [rows(kept, "SELECT journal FROM coverage") for kept in kept_copies(database)] == [[("a" * 32,)]]


async def test_it_takes_neither_another_projectors_file_nor_a_strangers(
    cluster, endpoint, database, tmp_path
):
    async with projector(endpoint, database):
        await reaches(database, 0)
        with pytest.raises(KeelrackError, match="another projector"), anyio.fail_after(30):
            await run_projector(cluster, database)
    (notes := tmp_path / "notes.txt").write_text("keep me")
    with pytest.raises(BadInput, match="would be overwritten"), anyio.fail_after(30):
        await run_projector(cluster, notes)


@pytest.fixture
def keelrack(live, tmp_path, monkeypatch):
    """Commands on the `live` cluster, in this process."""
    monkeypatch.chdir(tmp_path)
    return CommandLine(live.env["KEELRACK_URL"])


def publish(keelrack, *events):
    keelrack("publish", "-", input="\n".join(map(json.dumps, events)))


def test_the_commands_on_a_live_cluster_through_a_kill(live, keelrack, tmp_path):
    def running():
        return keelrack("sql", "--json", "SELECT count(*) AS n FROM jobs")

    publish(keelrack, rack(), job("a"))
    result = running()
    assert json.loads(result.stdout) == [{"n": 1}] and "no projector's copy is here" in result.stderr

    database = tmp_path / ".keelrack" / "capacity.duckdb"
    process = live.start("projector")
    wait_until(lambda: read_status(database))
    publish(keelrack, *[job(f"j{number}") for number in range(300)])
    process.kill()
    process.wait()
    process = live.start("projector")
    wait_until(lambda: noted(database, 302))
    wait_until(lambda: rows(database, "SELECT count(*), count(started_at) FROM jobs") == [(301, 4)])
    result = running()
    assert json.loads(result.stdout) == [{"n": 301}] and " s behind" in result.stderr
    assert process.stop() == 0

    live.run("sql", "--journal", "-", "--save", "fresh.duckdb", input=keelrack("export").stdout)
    assert differences(database, tmp_path / "fresh.duckdb") == []


def test_a_connection_that_stays_open_sees_the_latest_parquet_files(live, keelrack, tmp_path):
    publish(keelrack, job("a"))
    live.start("projector", "--parquet", "bi", "--parquet-interval", "0.1")
    wait_until((tmp_path / "bi" / "jobs.parquet").exists)
    with duckdb.connect() as pooled:
        pooled.execute(f"CREATE VIEW jobs AS FROM '{tmp_path}/bi/jobs.parquet'")
        wait_until(lambda: pooled.sql("SELECT job FROM jobs").fetchall() == [("a",)])
        publish(keelrack, job("b"))
        wait_until(lambda: pooled.sql("SELECT job FROM jobs ORDER BY job").fetchall() == [("a",), ("b",)])


def test_a_history_that_lacks_archived_records_says_so(keelrack):
    for name in "abc":
        publish(keelrack, job(name))
    assert "lacks" not in keelrack("sql", "FROM coverage").stderr
    wait_until(lambda: "Moved" in keelrack("archive", "old", "--keep", "1").stdout)
    assert "this history lacks the" in keelrack("sql", "FROM coverage").stderr
