"""Wall clocks that are stepped or wrong, and the journal's time."""

import time

import anyio
import anyio.to_thread
import pytest
from prometheus_client import REGISTRY

from keelrack.events import clock
from keelrack.events.jetstream.journal import Head, InboxPosition, append
from keelrack.events.jetstream.lease import Lease
from keelrack.events.jetstream.queries import ask_job
from keelrack.workers.scheduler.timekeeping import ClockMark, JournalClock, time_after
from tests.support.clocks import SteppedClock
from tests.support.services import eventually
from tests.workers.services.support import (
    confirm,
    job,
    rack,
    record_of,
    records,
    scheduler,
    send,
    stored,
    take,
)

DAY_S = 86_400


@pytest.fixture
def move(monkeypatch):
    """Moves this process's clocks: the wall clock alone by `step_s`, and both by `pass_s`."""
    ahead = {"wall": 0, "steady": 0}
    now_ms, steady_s = clock.now_ms, clock.steady_s
    monkeypatch.setattr(clock, "now_ms", lambda: now_ms() + 1000 * ahead["wall"])
    monkeypatch.setattr(clock, "steady_s", lambda: steady_s() + ahead["steady"])
    monkeypatch.setattr(clock, "wall", clock.WallClock())

    def move(step_s=0, pass_s=0):
        ahead["wall"] += step_s + pass_s
        ahead["steady"] += pass_s

    return move


async def alarm_about(cluster, words):
    async def raised():
        return any(words in each.get("reason", "") for each in await stored(cluster, "NOTICES"))

    await eventually(raised)


async def write_journal_at(cluster, time_s):
    """As the first release would have, which left no mark in the lease."""
    head = Head(write="old", first=1, count=0, time_ms=int(time_s * 1000), inbox=InboxPosition(), sent=0)
    await append(cluster, 0, head, b"")


async def time_limit_still_works(cluster):
    await send(cluster, job("short", time_limit_s=1))
    await send(cluster, confirm(await take(cluster)))
    stop = await take(cluster)
    assert (stop["job"], stop["reason"]) == ("short", "time_limit")


@pytest.mark.parametrize(
    ("by_wall_s", "by_server_s", "passed_s"),
    [
        (3, 3, 3),
        (DAY_S, DAY_S, DAY_S),  # a real outage
        (DAY_S, 3, 3),
        (3, DAY_S, 3),
        (-DAY_S, 600, 600),
        (600, -DAY_S, 600),
        (DAY_S, -1, 0),  # servers' clocks differ a little
        (-DAY_S, -DAY_S, 0),
    ],
)
def test_time_between_leaders_counts_only_as_far_as_both_clocks_bear_it_out(by_wall_s, by_server_s, passed_s):
    mark = ClockMark(journal_s=1e9, wall_s=1e9 + 50, server_s=1e9 - 70)
    assert time_after(mark, mark.wall_s + by_wall_s, mark.server_s + by_server_s) == 1e9 + passed_s


@pytest.mark.parametrize("step_s", [DAY_S, -DAY_S, 600, -600])
def test_a_time_from_before_a_step_keeps_its_age(move, step_s):
    before = clock.now_ms() / 1000
    move(pass_s=100)
    clock.wall.look()
    move(step_s=step_s)
    after = clock.now_ms() / 1000
    clock.wall.look()
    move(pass_s=200)
    assert [clock.wall.age_s(before), clock.wall.age_s(after)] == pytest.approx([300, 200], abs=30)
    assert clock.wall.unstepped_s() - before == pytest.approx(300, abs=30)
    assert (clock.wall.steps, round(clock.wall.last_step_s)) == (1, step_s)


@pytest.mark.parametrize("step_s", [DAY_S, -DAY_S])
async def test_a_step_of_the_leaders_clock_kills_nothing_and_freezes_nothing(move, scheduled, step_s):
    await send(scheduled, rack(), job("long", time_limit_s=3600))
    await send(scheduled, confirm(await take(scheduled)))
    await record_of(scheduled, "job_started")
    move(step_s=step_s)
    await alarm_about(scheduled, f"stepped by {step_s:+,} s")
    await alarm_about(scheduled, "the clock of the leading scheduler is 86,400 s")
    offset_s = REGISTRY.get_sample_value("keelrack_clock_offset_seconds", {"clock": "scheduler"})
    assert round(offset_s) == step_s
    await time_limit_still_works(scheduled)
    assert (await ask_job(scheduled, "long")).state == "running"
    assert (await record_of(scheduled, "stop")).time_ms / 1000 == pytest.approx(time.time(), abs=300)


async def test_schedulers_that_start_with_wrong_clocks_keep_true_time(processes, endpoint, cluster):
    wrong = SteppedClock(processes.directory / "clock")
    processes.env["PYTHONPATH"] = str(wrong.folder)
    for seq, ahead_s in enumerate([0, DAY_S, -DAY_S], 1):
        wrong.set(ahead_s)
        leader = processes.start("scheduler", "--url", endpoint.url)
        await anyio.to_thread.run_sync(leader.wait_for, "leading")
        sent_s = time.time()
        await send(cluster, rack(f"r{seq}"))
        assert sent_s - 3 < (await records(cluster, seq))[-1].time_ms / 1000 < time.time() + 3
        assert leader.stop() == 0
    await alarm_about(cluster, "86,400 s behind the journal's time")


async def test_a_day_without_a_scheduler_counts_as_a_day(endpoint, cluster):
    async with scheduler(endpoint):
        await send(cluster, rack(), job("a", time_limit_s=DAY_S - 3600), job("b", time_limit_s=2 * DAY_S))
        await send(cluster, confirm(await take(cluster)), confirm(await take(cluster)))
        await records(cluster, 5)
    # The server's clock cannot be moved on, so the last leader's readings of both are moved back.
    lease = Lease(cluster, "scheduler")
    async with lease.hold():
        now_s = time.time()
        note = f'{{"journal_s": {now_s}, "wall_s": {now_s - DAY_S}, "server_s": {now_s - DAY_S}}}'
        lease.write_mark = lambda: note
    async with scheduler(endpoint):
        stop = await take(cluster)
        assert (stop["job"], stop["reason"]) == ("a", "time_limit")
        assert (await ask_job(cluster, "b")).state == "running"


@pytest.mark.parametrize(("written_s", "ahead_s"), [(-DAY_S, 0), (DAY_S, DAY_S)], ids=["old", "ahead"])
async def test_a_journal_without_a_mark_runs_on(endpoint, cluster, written_s, ahead_s):
    await write_journal_at(cluster, time.time() + written_s)
    async with scheduler(endpoint):
        await send(cluster, rack())
        await time_limit_still_works(cluster)
        if ahead_s:
            await alarm_about(cluster, "behind the journal's time")
    assert (await records(cluster, 1))[0].time_ms / 1000 == pytest.approx(time.time() + ahead_s, abs=300)


async def test_a_trusted_clock_is_met_by_running_at_half_speed(move, cluster):
    start_ms = clock.now_ms() + 1000 * DAY_S
    offset_s = clock.wall_offset_s()
    journal = JournalClock(Lease(cluster, "x"), start_ms, offset_s, trusted_offset_s=offset_s)
    move(pass_s=DAY_S)
    assert (journal.now_ms() - start_ms) / 1000 == pytest.approx(DAY_S / 2, abs=60)
    move(pass_s=2 * DAY_S)
    assert journal.now_ms() == pytest.approx(clock.now_ms(), abs=60_000)


async def test_a_trusted_clock_that_is_ahead_is_met_at_once(move, endpoint, cluster):
    move(step_s=DAY_S)
    async with scheduler(endpoint, trust_clock=True):
        await send(cluster, rack())
        assert (await records(cluster, 1))[0].time_ms / 1000 == pytest.approx(time.time() + DAY_S, abs=300)
