"""Export, archive and restore."""

import gzip
import json
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import get_args

import pytest

from keelrack.events.errors import BadInput, KeelrackError, NoCluster
from keelrack.events.jetstream.cluster import Stream, connect
from keelrack.events.jetstream.journal import last_head
from keelrack.events.jetstream.objects import delete_object, list_objects
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.jetstream.streams import StreamOptions, create_streams, describe
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import Until, rebuild
from keelrack.replay.journal.verify import verify
from keelrack.workers.following.checkpoints import NoSoundSnapshot
from keelrack.workers.following.replica import Replica
from keelrack.workers.transfer import restore
from keelrack.workers.transfer.archive import archive_journal
from keelrack.workers.transfer.export import export_journal
from keelrack.workers.transfer.restore import restore_journal
from tests.workers.services.support import confirm, job, kinds, rack, records, scheduler, send, settings, take

SECRET = {"command": ["train", "hunter2"], "env": {"KEY": "hunter2"}}


@pytest.fixture
async def history(scheduled):
    """Nine records, each in an entry of its own: a rack, then four jobs that are placed and confirmed."""
    await send(scheduled, rack(size=8))
    await records(scheduled, 1)
    for number in range(4):
        await send(scheduled, job(f"j{number}", run=SECRET, metadata={"note": "hunter2"}))
        await send(scheduled, confirm(await take(scheduled)))
        found = await records(scheduled, 3 + 2 * number)
    return found


@pytest.fixture
async def empty(endpoint):
    async with connect(replace(endpoint, cluster="restored")) as connection:
        yield connection


async def live_state(cluster):
    async with Replica(cluster) as replica:
        await replica.catch_up()
        return replica.state


def read(path):
    return list(read_journal(path).records)


async def test_an_export_holds_the_journal(scheduled, history, tmp_path):
    assert await export_journal(scheduled, tmp_path / "all.jsonl.gz") == 9
    assert read(tmp_path / "all.jsonl.gz") == history


@pytest.mark.parametrize("since", [0, 1, 2, 6, 9, 10, 99])
async def test_an_export_since_a_record_replays_by_itself(scheduled, history, tmp_path, since):
    path = tmp_path / "part.jsonl"
    await export_journal(scheduled, path, since=Until(seq=since))
    assert read(path) == [record for record in history if record.seq >= since]
    assert rebuild(read_journal(path)).state == await live_state(scheduled)


async def test_a_redacted_stretch_of_time_has_no_secret_and_verifies(scheduled, history, tmp_path):
    path, since, until = tmp_path / "shared.jsonl", history[3].time_ms, history[7].time_ms
    await export_journal(scheduled, path, since=Until(time_ms=since), until=Until(time_ms=until), redact=True)
    expected = [record.seq for record in history if since <= record.time_ms <= until]
    assert [record.seq for record in read(path)] == expected
    assert "hunter2" not in path.read_text() and "j0" in path.read_text().splitlines()[0]
    outcome = verify(read_journal(path))
    assert (outcome.passed, outcome.difference) == (len(expected), None)


async def test_the_archive_and_the_server_make_up_the_whole(scheduled, history, tmp_path):
    folder = tmp_path / "archive"
    assert (await archive_journal(scheduled, folder, keep=100)).records == 0
    first = await archive_journal(scheduled, folder, keep=5, segment_records=2)
    assert (first.records, len(first.files), first.first_on_server, first.left) == (4, 2, 5, 5)
    assert (await archive_journal(scheduled, folder, keep=0, before=Until(seq=7))).records == 2
    assert read(folder) == history[:6] and read(first.files[1]) == history[2:4]
    assert (await scheduled.info("JOURNAL")).state.messages == 4
    assert len(await list_objects(scheduled, "SNAPSHOTS")) == 1

    await send(scheduled, job("later"))
    assert (await take(scheduled))["generation"] == 5
    assert await export_journal(scheduled, folder / "rest.jsonl") == 4
    assert rebuild(read_journal(folder)).state == await live_state(scheduled)
    assert rebuild(read_journal(folder / "rest.jsonl")).state == await live_state(scheduled)


async def test_an_export_that_would_end_before_it_starts_is_refused(scheduled, history, tmp_path):
    path = tmp_path / "part.jsonl"
    with pytest.raises(BadInput, match="--since lies after --until"):
        await export_journal(scheduled, path, since=Until(seq=5), until=Until(seq=2))
    await archive_journal(scheduled, tmp_path / "archive", keep=5)
    with pytest.raises(BadInput, match="before record 5"):
        await export_journal(scheduled, path, until=Until(seq=2))
    assert not path.exists()


@pytest.mark.parametrize("stray", [False, True])
async def test_a_cluster_that_lost_its_records_cannot_archive_onto_their_backup(
    scheduled, history, empty, tmp_path, stray
):
    (folder := tmp_path / "archive").mkdir()
    await export_journal(scheduled, folder / "rest.jsonl.gz")
    assert (await archive_journal(scheduled, folder, keep=5)).records == 4
    if stray:
        (folder / "failed-export.jsonl").touch()
    await create_streams(empty, StreamOptions())
    with pytest.raises(KeelrackError, match="holds the journal"):
        await archive_journal(empty, folder, keep=0)

    async with scheduler(empty.endpoint):  # nor once it has as many records of its own
        await send(empty, *(job(f"new-{n}") for n in range(12)))
        await records(empty, 12)
    with pytest.raises(KeelrackError, match="holds the journal"):
        await archive_journal(empty, folder, keep=0)


async def test_an_archive_that_cannot_be_written_takes_nothing(scheduled, history, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        await archive_journal(scheduled, tmp_path / "file" / "archive", keep=0)
    assert await records(scheduled, 9) == history


async def test_the_archive_makes_up_for_a_lost_base_snapshot(scheduled, history, empty, tmp_path):
    state = await live_state(scheduled)
    await archive_journal(scheduled, tmp_path, keep=3)
    (base,) = await list_objects(scheduled, "SNAPSHOTS")
    await delete_object(scheduled, "SNAPSHOTS", base.name)
    with pytest.raises(NoSoundSnapshot, match="keelrack restore"):
        await live_state(scheduled)
    await export_journal(scheduled, tmp_path / "rest.jsonl")
    assert (await restore_journal(empty, tmp_path, StreamOptions())).records == 9
    assert (await live_state(empty)).jobs == state.jobs


@pytest.mark.parametrize("since", [None, Until(seq=6)])
@pytest.mark.parametrize("scheduler_first", [False, True])
async def test_a_restored_cluster_carries_on(scheduled, history, empty, tmp_path, since, scheduler_first):
    await export_journal(scheduled, tmp_path / "saved.jsonl", since=since)
    async with AsyncExitStack() as stack:
        if scheduler_first:
            await stack.enter_async_context(scheduler(empty.endpoint))
        restored = await restore_journal(empty, tmp_path / "saved.jsonl", StreamOptions())
        if not scheduler_first:
            await stack.enter_async_context(scheduler(empty.endpoint))
        await send(empty, job("new"))  # number 1 in this inbox
        place = await take(empty)
        assert place["job"] == "new" and place["generation"] > restored.generation > 1_000_000
        assert len((await ask_status(empty)).jobs) == 5

    await export_journal(empty, tmp_path / "again.jsonl")
    again = read(tmp_path / "again.jsonl")
    assert again[:-2] == read(tmp_path / "saved.jsonl")
    assert kinds(again[-2:]) == ["scheduler.resumed", "job.submitted"]
    assert verify(read_journal(tmp_path / "again.jsonl")).difference is None


async def test_a_restore_refuses_a_used_cluster_and_a_bad_file(scheduled, history, empty, tmp_path):
    path = tmp_path / "saved.jsonl"
    await export_journal(scheduled, path)
    with pytest.raises(KeelrackError, match="already has a journal"):
        await restore_journal(scheduled, path, StreamOptions())
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:4] + lines[5:]))
    with pytest.raises(BadInput, match="line 5"):
        await restore_journal(empty, path, StreamOptions())
    with pytest.raises(NoCluster):
        await last_head(empty)


async def test_no_scheduler_leads_from_half_a_restore(scheduled, history, empty, tmp_path, monkeypatch):
    append = restore.append

    async def interrupted(cluster, position, head, lines):
        if head.first > 4:
            raise KeelrackError("interrupted")
        return await append(cluster, position, head, lines)

    await export_journal(scheduled, tmp_path / "saved.jsonl")
    with monkeypatch.context() as patch, pytest.raises(KeelrackError, match="interrupted"):
        patch.setattr(restore, "ENTRY_BYTES", 1)
        patch.setattr(restore, "append", interrupted)
        await restore_journal(empty, tmp_path / "saved.jsonl", StreamOptions())
    async with scheduler(empty.endpoint):
        assert (await last_head(empty)).restoring
        await restore_journal(empty, tmp_path / "saved.jsonl", StreamOptions())
        await send(empty, job("new"))
        await take(empty)
        assert len((await ask_status(empty)).jobs) == 5


@pytest.mark.parametrize("strays", [0, 1])
async def test_no_journal_but_the_restored_one_goes_on_under_its_identity(
    scheduled, history, empty, tmp_path, monkeypatch, strays
):
    describe_as_restored = restore.describe_as_restored

    async def interrupted(*arguments):
        await describe_as_restored(*arguments)
        raise KeelrackError("interrupted")

    await export_journal(scheduled, path := tmp_path / "saved.jsonl")
    async with scheduler(empty.endpoint):
        await send(empty, *[rack("stray")][:strays])
        await ask_status(empty)  # which is answered once they are decided
    with monkeypatch.context() as patch, pytest.raises(KeelrackError, match="interrupted"):
        patch.setattr(restore, "describe_as_restored", interrupted)
        await restore_journal(empty, path, StreamOptions(), replacing=(await describe(empty)).id)
    async with scheduler(empty.endpoint):
        assert (await last_head(empty)).restoring
        await restore_journal(empty, path, StreamOptions())
        assert len((await ask_status(empty)).jobs) == 4


def without_identity(path):
    """Make it a file as earlier releases wrote them."""
    header, *lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join([json.dumps(json.loads(header) | {"journal": ""}) + "\n", *lines]))


@pytest.mark.parametrize("released", [False, True])
async def test_an_export_replaces_only_a_file_of_its_own_journal(
    scheduled, history, empty, tmp_path, released
):
    await export_journal(scheduled, path := tmp_path / "rest.jsonl")
    if released:
        without_identity(path)
    async with scheduler(empty.endpoint):
        for _ in range(2):  # with fewer records than the file, and then with more
            with pytest.raises(KeelrackError, match="restore from there"):
                await export_journal(empty, path)
            await send(empty, *[settings(spares=1)] * 12)
            await records(empty, 12)
    assert read(path) == history

    await send(scheduled, job("later"))
    await take(scheduled)
    assert await export_journal(scheduled, path) == 10
    assert read_journal(path).id == (await describe(scheduled)).id


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
async def test_an_export_replaces_any_file_but_a_journal_that_it_cannot_read(cluster, tmp_path, pack):
    (path := tmp_path / "rest.jsonl.gz").write_bytes(later := pack(b'{"keelrack_journal": 99}\n'))
    with pytest.raises(KeelrackError, match="cannot be read"):
        await export_journal(cluster, path)
    assert path.read_bytes() == later
    for other in (b"", b"notes\n", b"\xff\x00" * 9):
        path.write_bytes(pack(other))
        assert await export_journal(cluster, path) == 0


async def test_a_cluster_restored_from_an_older_file_spares_the_newer(scheduled, history, empty, tmp_path):
    await export_journal(scheduled, older := tmp_path / "older.jsonl", until=Until(seq=8))
    await export_journal(scheduled, newer := tmp_path / "newer.jsonl")
    await restore_journal(empty, older, StreamOptions())
    with pytest.raises(KeelrackError, match="holds records up to 9"):
        await export_journal(empty, newer)
    assert await export_journal(empty, older) == 9


async def test_a_restored_cluster_goes_on_with_its_archive(scheduled, history, empty, tmp_path):
    folder = tmp_path / "archive"
    await archive_journal(scheduled, folder, keep=3)
    await export_journal(scheduled, folder / "rest.jsonl")
    await restore_journal(empty, folder, StreamOptions())
    async with scheduler(empty.endpoint):
        await send(empty, job("new"))
        await take(empty)
    await archive_journal(empty, folder, keep=0)
    assert read(folder)[:9] == history
    await export_journal(empty, folder / "rest.jsonl")
    assert rebuild(read_journal(folder)).state == await live_state(empty)
    assert [each.stat().st_mode & 0o077 for each in (folder, *folder.iterdir())] == [0] * 4


@pytest.mark.parametrize("strays", [0, 2, 30])
async def test_a_restore_brings_its_identity_to_a_cluster_that_began_anew(
    scheduled, history, empty, tmp_path, strays
):
    await export_journal(scheduled, path := tmp_path / "saved.jsonl")
    async with scheduler(empty.endpoint), Replica(empty) as follower:
        await send(empty, *[rack("stray"), *(job(f"stray-{n}") for n in range(strays))][:strays])
        await ask_status(empty)  # which is answered once they are decided
        await follower.catch_up()
        anew = follower.description
        if strays:
            with pytest.raises(KeelrackError, match=f"--replace {anew.id}"):
                await restore_journal(empty, path, StreamOptions(), replacing="another")
        await restore_journal(empty, path, StreamOptions(), replacing=anew.id if strays else None)
        await send(empty, job("new"))
        assert (await take(empty))["job"] == "new"
        await follower.catch_up()
    assert set(follower.state.jobs) == {"j0", "j1", "j2", "j3", "new"}
    restored = follower.description
    assert restored.id == (await describe(scheduled)).id != anew.id
    assert restored.feed != anew.feed and restored.restored_generation == 4
    assert [await describe(empty, kind) for kind in get_args(Stream)] == [restored] * 5
