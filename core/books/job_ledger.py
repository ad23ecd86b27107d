"""The one place where jobs are written, so that their indexes stay true.

Every index is a function of the stored jobs. So a write takes out what the old version of a job had entered,
enters what the new one calls for, and notes in the draft what that has opened for others. A snapshot stores
no index, and the tests hold the live ones to those that loading works out afresh.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE, NO_RACKS, RackMask, bit, mask_of
from keelrack.core.books import tenancy
from keelrack.core.books.jobs import Job, Seniority
from keelrack.core.books.lifecycle import phase_of, timeouts
from keelrack.core.books.rack_ledger import put_rack
from keelrack.core.books.racks import Rack, Stay, summarised
from keelrack.core.books.state import Books, Draft, Timer
from keelrack.core.containers import added, refiled, stored


def put_job(draft: Draft, old: Job | None, new: Job) -> None:
    """Store a new job, or the next version of `old`."""
    if draft.unindexed is not None:
        draft.unindexed.setdefault(new.name, old)
        draft.jobs = draft.jobs.set(new.name, new)
        return
    if old is None:
        if new.layout or new.leaving or new.hold:
            new = _housed(draft, old, new)
    elif not (
        new.layout is old.layout
        and new.leaving is old.leaving
        and new.spec is old.spec
        and new.hold is old.hold
        and new.placement.restarted_ms == old.placement.restarted_ms
    ):
        new = _housed(draft, old, new)
    draft.jobs = draft.jobs.set(new.name, new)
    _reindex(draft, new.name, old, new)


def change_job(draft: Draft, job: Job, **fields: object) -> None:
    put_job(draft, job, replace(job, **fields))


def drop_job(draft: Draft, job: Job) -> None:
    draft.jobs = draft.jobs.delete(job.name)
    if draft.unindexed is None:
        _unindex(draft, job)
    elif draft.unindexed.setdefault(job.name, job) is None:
        del draft.unindexed[job.name]  # it came and went unseen


def _unindex(draft: Draft, job: Job) -> None:
    tenancy.exchange_stays(draft, job.name, job.stays, ())
    if job.hold_parts:
        tenancy.exchange_holds(draft, job.name, job.hold_parts, ())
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
    """Let the jobs whose `min_run_s` is over by then be moved and stopped.

    Jobs that started together get there together, so each of their racks is stored only once.
    """
    by_rack: dict[int, dict[Stay, Stay]] = {}
    while (first := draft.young.first()) is not None and first[0] <= until_ms:
        job = draft.jobs[first[1]]
        stays = tuple([replace(stay, young=False) for stay in job.stays])
        for old, new in zip(job.stays, stays, strict=True):
            if old.young:
                by_rack.setdefault(old.rack, {})[old] = new
        draft.jobs = draft.jobs.set(job.name, replace(job, stays=stays, young_until_ms=None))
        draft.young = draft.young.remove(first)
    for number, changed in by_rack.items():
        rack = draft.racks[number]
        put_rack(draft, rack, summarised(rack, tuple([changed.get(stay, stay) for stay in rack.stays])))
        draft.open(bit(RackMask, number))


def note_drains(draft: Draft, rack: Rack) -> None:
    """For when drains on this rack have changed."""
    for stay in rack.stays:
        job = draft.jobs[stay.job]
        if job.leave_by_ms != (at_ms := tenancy.leave_by_ms(draft, job, job.stays)):
            change_job(draft, job, leave_by_ms=at_ms)


def _housed(draft: Draft, old: Job | None, new: Job) -> Job:
    """Enter the job's stays and its hold on their racks, and return it with its own index entries."""
    until_ms = new.placement.restarted_ms + 1000 * draft.settings.min_run_s
    disturbable = bool(new.layout) and (new.spec.preemptible or new.movable(draft.settings))
    young = disturbable and until_ms > draft.now_ms
    stays, held = tenancy.stays_of(draft, new, young), tenancy.hold_parts_of(draft, new)
    tenancy.exchange_stays(draft, new.name, old.stays if old else (), stays)
    if held != (was_held := old.hold_parts if old else ()):
        tenancy.exchange_holds(draft, new.name, was_held, held)
    claimed = tenancy.gpus_in(draft, new.hold.slices) if new.hold and new.claim and not new.layout else 0
    if held and old is not None and old.spec is not new.spec:
        draft.open(old.hold_racks)  # the hold may bind other jobs than it did
    return replace(
        new,
        hold_racks=mask_of(RackMask, [each.rack for each in held]) if held else NO_RACKS,
        claimed_gpus=claimed,
        stays=stays,
        hold_parts=held,
        young_until_ms=until_ms if young else None,
        leave_by_ms=tenancy.leave_by_ms(draft, new, stays),
    )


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
        draft.open(old.hold_racks)  # it may be due later than it was
    if old and new and new.stays and (old.trouble is not new.trouble or old.hold or new.outcome):
        failing = old.trouble.failing_ms != new.trouble.failing_ms
        if failing or (new.settled and not old.settled) or old.outcome != new.outcome:
            draft.open(new.racks)  # others may now count on moving it, or on its end
    _count(draft, old, new)


class _Entries(NamedTuple):
    """A job's entry in each of the books' indexes of these names, if it has one there."""

    blocked: Seniority | None = None
    claimants: Seniority | None = None
    reservers: Seniority | None = None
    troubled: Seniority | None = None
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
        return _QUEUED if job.hold is None else _Entries(reservers=job.seniority, queued=True)
    if phase == "clearing":
        return _Entries(claimants=job.seniority)
    if phase == "blocked" or job.retry_ms is not None:
        retry = None if job.retry_ms is None else (job.retry_ms, job.name)
        return _Entries(blocked=job.seniority if phase == "blocked" else None, retries=retry)
    due = timeouts(job, books.settings)
    needs_care = job.trouble.stop_due or (job.layout and (job.trouble.lost or job.draining or job.hold))
    timer = (min(due)[0], job.name) if due else None
    young = None if job.young_until_ms is None else (job.young_until_ms, job.name)
    warm = None if job.orders.warm_ms is None else (job.orders.warm_ms, job.name)
    return _Entries(None, None, None, job.seniority if needs_care else None, timer, None, young, warm)


def _count(draft: Draft, old: Job | None, new: Job | None) -> None:
    # A rebuild that puts off indexing can see a job requeued and placed again as one change.
    same = old and new and old.gpus == new.gpus and old.spec is new.spec and old.limit_ms == new.limit_ms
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
            draft.claimed_gpus = added(draft.claimed_gpus, key, sign * job.claimed_gpus)
        if job.gpus and not same:
            draft.placed_jobs += sign
            draft.movable_jobs += sign * job.movable(draft.settings)
            draft.team_gpus = added(draft.team_gpus, key, sign * job.gpus)
            note_borrowing(draft, team)
            if team in draft.teams:
                draft.changed_teams.add(team)
                entry = job.limit_ms, job.name
                was, now = (None, entry) if sign > 0 else (entry, None)
                draft.team_jobs = refiled(draft.team_jobs, team, was, now)


def _count_in_group(draft: Draft, old: Job | None, new: Job | None) -> None:
    job = new or old
    assert job is not None and job.group is not None
    placed = [bool(each and (each.layout or each.unconfirmed or each.claim)) for each in (old, new)]
    if placed[0] != placed[1]:
        draft.group_placed = added(draft.group_placed, job.group, placed[1] - placed[0])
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
        draft.user_jobs = added(draft.user_jobs, job.spec.user, more)
    if job.spec.max_disrupted is not None and job.group is not None:
        draft.group_budgets = added(draft.group_budgets, job.group, more)
    if job.spec.gpus is not None:
        draft.elect |= not draft.small_jobs or not draft.small_jobs + more
        draft.small_jobs += more


def note_borrowing(draft: Draft, team: str) -> None:
    if (borrows := draft.borrowed_gpus(team) > 0) != (team in draft.borrowers):
        draft.borrowers = stored(draft.borrowers, team, borrows)
