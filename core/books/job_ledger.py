"""The one place where jobs are written, so that their indexes stay true."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from immutables import Map
from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE, NO_RACKS, RackMask, mask_of
from keelrack.core.books.jobs import Job, Rank
from keelrack.core.books.lifecycle import phase_of, timeouts
from keelrack.core.books.queue_ledger import Key, refiled
from keelrack.core.books.racks import Rack
from keelrack.core.books.state import Books, Draft, Timer
from keelrack.core.books.tenancy import (
    ends_by_ms,
    exchange_holds,
    exchange_stays,
    gpus_in,
    held_by,
    leave_by_ms,
    racks_under,
    stays_of,
)


def put_job(draft: Draft, old: Job | None, new: Job) -> None:
    """Store a new job, or the next version of `old`."""
    if draft.unindexed is not None:
        draft.unindexed.setdefault(new.name, old)
        draft.jobs = draft.jobs.set(new.name, new)
        return
    if old is None:
        changed = bool(new.layout or new.leaving or new.hold)
    else:
        changed = not (
            new.layout is old.layout
            and new.leaving is old.leaving
            and new.spec is old.spec
            and new.hold is old.hold
            and new.stint.restarted_ms == old.stint.restarted_ms
        )
    if changed:
        new = _housed(draft, old, new)
    draft.jobs = draft.jobs.set(new.name, new)
    _reindex(draft, new.name, old, new)


def drop_job(draft: Draft, job: Job) -> None:
    draft.jobs = draft.jobs.delete(job.name)
    if draft.unindexed is None:
        _unindex(draft, job)
    elif draft.unindexed.setdefault(job.name, job) is None:
        del draft.unindexed[job.name]  # it came and went unseen


def _unindex(draft: Draft, job: Job) -> None:
    exchange_stays(draft, job.name, job.stays, ())
    if job.held:
        exchange_holds(draft, job.name, job.held, ())
    _reindex(draft, job.name, job, None)


def catch_up(draft: Draft) -> None:
    """Index the changes that were put off, and put off no more."""
    changed, draft.unindexed = draft.unindexed or {}, None
    for name, old in changed.items():
        new = draft.jobs.get(name)
        if old is not None and (new is None or new.number != old.number):
            _unindex(draft, old)
            old = None
        if new is not None:
            put_job(draft, old, new)
    mature(draft, draft.now_ms)


@contextmanager
def lifted(draft: Draft, names: Iterable[str]) -> Iterator[list[Job]]:
    """Take jobs off the books while something changes that their index entries depend on.

    The caller may edit the list of them.
    """
    jobs = [draft.jobs[name] for name in sorted(set(names))]
    for job in jobs:
        drop_job(draft, job)
    yield jobs
    for job in jobs:
        put_job(draft, None, job.bare())


def mature(draft: Draft, until_ms: int) -> None:
    """Let the jobs whose `min_run_s` is over by then be moved and stopped."""
    while (first := draft.young.first()) is not None and first[0] <= until_ms:
        job = draft.jobs[first[1]]
        stays = stays_of(draft, job, young=False)
        exchange_stays(draft, job.name, job.stays, stays)
        draft.jobs = draft.jobs.set(job.name, replace(job, stays=stays, young_until_ms=None))
        draft.young = draft.young.remove(first)


def note_drains(draft: Draft, rack: Rack) -> None:
    """For when drains on this rack have changed."""
    for stay in rack.stays:
        job = draft.jobs[stay.job]
        if job.leave_by_ms != (at_ms := leave_by_ms(draft, job, job.stays)):
            put_job(draft, job, replace(job, leave_by_ms=at_ms))


def _housed(draft: Draft, old: Job | None, new: Job) -> Job:
    young_until_ms = _young_until_ms(draft, new)
    stays, held = stays_of(draft, new, young_until_ms is not None), held_by(draft, new)
    exchange_stays(draft, new.name, old.stays if old else (), stays)
    if held != (was_held := old.held if old else ()):
        exchange_holds(draft, new.name, was_held, held)
    leave_by = leave_by_ms(draft, new, stays)
    claimed = gpus_in(draft, new.hold.slices) if new.hold and new.claim and not new.layout else 0
    if held and old is not None and old.spec is not new.spec:
        draft.open(old.held_racks)  # the hold may bind other jobs than it did
    return replace(
        new,
        held_racks=mask_of(RackMask, [each.rack for each in held]) if held else NO_RACKS,
        claimed_gpus=claimed,
        stays=stays,
        held=held,
        young_until_ms=young_until_ms,
        leave_by_ms=leave_by,
    )


def _young_until_ms(books: Books, job: Job) -> int | None:
    until_ms = job.stint.restarted_ms + 1000 * books.settings.min_run_s
    disturbable = job.layout and (job.spec.preemptible or job.movable(books.settings))
    return until_ms if disturbable and until_ms > books.now_ms else None


def _reindex(draft: Draft, name: str, old: Job | None, new: Job | None) -> None:
    draft.touched_jobs[name] = None
    before, after = _entries(draft, old), _entries(draft, new)
    if before.queued or after.queued:
        draft.unqueued.setdefault(name, old)
    if before != after:
        for index, was, now in zip(_INDEXES, before, after, strict=False):
            if was != now:
                setattr(draft, index, getattr(draft, index).replace(was, now))
    if old and before.reservers and not after.reservers:
        draft.elect = True
    elif old and new and before.reservers and old.hold is not new.hold:
        draft.open(old.held_racks)  # it may be due later than it was
    if old and new and new.stays and (old.trouble is not new.trouble or old.hold or new.outcome):
        failing = old.trouble.failing_ms != new.trouble.failing_ms
        if failing or (new.settled and not old.settled) or old.outcome != new.outcome:
            draft.open(racks_under(new))  # others may now count on moving it, or on its end
    _count(draft, old, new)


class _Entries(NamedTuple):
    """A job's entry in each of the books' indexes of these names, if it has one there."""

    blocked: Rank | None = None
    claimants: Rank | None = None
    reservers: Rank | None = None
    troubled: Rank | None = None
    timers: Timer | None = None
    retries: Timer | None = None
    young: Timer | None = None
    warming: Timer | None = None
    queued: bool = False


_INDEXES = _Entries._fields[:-1]
_NO_ENTRIES = _Entries()
_QUEUED = _Entries(queued=True)


def _entries(books: Books, job: Job | None) -> _Entries:
    if job is None:
        return _NO_ENTRIES
    phase = phase_of(job)
    if phase == "queued":
        return _QUEUED if job.hold is None else _Entries(reservers=job.rank, queued=True)
    if phase == "clearing":
        return _Entries(claimants=job.rank)
    if phase == "blocked" or job.retry_ms is not None:
        retry = None if job.retry_ms is None else (job.retry_ms, job.name)
        return _Entries(blocked=job.rank if phase == "blocked" else None, retries=retry)
    due = timeouts(job, books.settings)
    needs_care = job.trouble.stop_due or (job.layout and (job.trouble.lost or job.draining or job.hold))
    timer = (min(due)[0], job.name) if due else None
    young = None if job.young_until_ms is None else (job.young_until_ms, job.name)
    warm = None if job.orders.warm_ms is None else (job.orders.warm_ms, job.name)
    return _Entries(None, None, None, job.rank if needs_care else None, timer, None, young, warm)


def _count(draft: Draft, old: Job | None, new: Job | None) -> None:
    # A rebuild that puts off indexing can see a job requeued and placed again as one change.
    same = (
        old and new and old.gpus == new.gpus and old.spec is new.spec and ends_by_ms(old) == ends_by_ms(new)
    )
    same_claim = (old.claimed_gpus if old else 0) == (new.claimed_gpus if new else 0)
    if (old and old.spec.group) or (new and new.spec.group):
        _count_in_group(draft, old, new)
    for job, sign in ((old, -1), (new, 1)):
        if job is None:
            continue
        if (orders := job.orders).issued:
            draft.open_commands += sign * (orders.confirmed < orders.issued[-1])
            draft.moving_nodes += sign * orders.moving
        team, key = job.spec.team, (job.spec.team, job.spec.preemptible)
        if job.hold is not None:
            draft.changed_teams.add(team)
        if job.claimed_gpus and not same_claim:
            draft.claimed_gpus = _added(draft.claimed_gpus, key, sign * job.claimed_gpus)
        if job.gpus and not same:
            draft.placed_jobs += sign
            draft.movable_jobs += sign * job.movable(draft.settings)
            draft.team_gpus = _added(draft.team_gpus, key, sign * job.gpus)
            note_borrowing(draft, team)
            if team in draft.teams:
                draft.changed_teams.add(team)
                entry = ends_by_ms(job), job.name
                draft.team_jobs = refiled(
                    draft.team_jobs, team, *((None, entry) if sign > 0 else (entry, None))
                )


def _count_in_group(draft: Draft, old: Job | None, new: Job | None) -> None:
    job = new or old
    assert job is not None and job.group is not None
    placed = [bool(each and (each.layout or each.unconfirmed or each.claim)) for each in (old, new)]
    if placed[0] != placed[1]:
        draft.group_placed = _added(draft.group_placed, job.group, placed[1] - placed[0])
    if placed[0] != placed[1] or (old and old.hold):
        draft.changed_teams.update(team for team, _ in draft.group_heads.get(job.group, ()))
    was, now = (job.name if each and each.down else None for each in (old, new))
    if was != now:
        draft.group_down = refiled(draft.group_down, job.group, was, now)
        if now is None and job.group in draft.group_budgets:
            draft.open(EVERYWHERE)  # another of its group may be disturbed now


def count_job(draft: Draft, job: Job, more: int) -> None:
    """For when a job is submitted, and when it ends."""
    if job.spec.user is not None:
        draft.user_jobs = _added(draft.user_jobs, job.spec.user, more)
    if job.spec.max_disrupted is not None and job.group is not None:
        draft.group_budgets = _added(draft.group_budgets, job.group, more)
    if job.spec.gpus is not None:
        draft.elect |= not draft.small_jobs or not draft.small_jobs + more
        draft.small_jobs += more


def note_borrowing(draft: Draft, team: str) -> None:
    if (draft.borrowed_gpus(team) > 0) != (team in draft.borrowers):
        draft.borrowers = (
            draft.borrowers.delete(team) if team in draft.borrowers else draft.borrowers.set(team, None)
        )


def _added(totals: Map[Key, int], key: Key, more: int) -> Map[Key, int]:
    total = totals.get(key, 0) + more
    return totals.set(key, total) if total else totals.delete(key)
