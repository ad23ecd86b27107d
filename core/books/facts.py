"""Enters an accepted event in the books."""

from typing import assert_never

from keelrack.core.bits import EVERYWHERE
from keelrack.core.books import command_facts, endings, job_facts, node_facts, repeats, use, windows
from keelrack.core.books.job_ledger import lifted, mature, note_borrowing
from keelrack.core.books.state import Draft, Roster, Team
from keelrack.events import schema

_ALWAYS_REVIEWED = schema.RackRegistered, schema.TeamConfigured, schema.SchedulerResumed
_BRING_TURNS = schema.JobSubmitted, schema.JobCompleted, schema.NodeRecovered, schema.NodeUncordoned
_REVIEWED_THEN = schema.RackRegistered, schema.TeamConfigured, schema.NodeRecovered, schema.NodeUncordoned


def enter_event(draft: Draft, event: schema.Event, renames: str | None = None) -> None:
    """The caller owes that `admission` has no objection. `renames` is a registered rack's former name."""
    repeats.remember(draft, event)
    if draft.unindexed is None:
        mature(draft, draft.now_ms)
    draft.woken = draft.recheck_ms is not None and draft.recheck_ms <= draft.now_ms
    draft.unfinished, draft.resume_at = draft.resume_at, None  # the policy notes again what it leaves over
    if draft.window_times:
        windows.follow_time(draft)
    if draft.woken and (not draft.before_policy_3 or isinstance(event, schema.ClockTicked)):
        draft.recheck_ms = None  # whichever event comes first does the work that is due, and no later one
        if draft.rest_until_ms:  # the policy broke before, so anything may have been left undone
            draft.rest_until_ms = 0
            draft.open(EVERYWHERE)
    _enter(draft, event, renames)
    _review_after(draft, event)
    if draft.untold:
        endings.tell_dependents(draft)


def _review_after(draft: Draft, event: schema.Event) -> None:
    """Racks and teams bear on the order, so they always bring a review. Settings never do."""
    if draft.before_policy_3:
        if isinstance(event, _REVIEWED_THEN):
            use.review(draft)
    elif draft.woken or isinstance(event, _ALWAYS_REVIEWED):
        use.review(draft)
    elif isinstance(event, _BRING_TURNS) or _has_left(draft, event):
        use.review_if_due(draft)


def _has_left(draft: Draft, event: schema.Event) -> bool:
    """Whether the event says that a job is off its nodes."""
    if not isinstance(event, schema.CommandSucceeded):
        return False
    return (job := draft.jobs.get(event.job)) is None or not job.layout


def _enter(draft: Draft, event: schema.Event, renames: str | None) -> None:
    match event:
        case schema.JobSubmitted():
            job_facts.submit(draft, event)
        case schema.CommandSucceeded():
            command_facts.confirm(draft, draft.jobs[event.job], event)
        case schema.JobCompleted():
            job_facts.complete(draft, draft.jobs[event.job], event)
        case schema.JobCheckpointed():
            job_facts.checkpoint(draft, draft.jobs[event.job])
        case schema.JobProgressed():
            job_facts.progress(draft, draft.jobs[event.job], event.ago_s)
        case schema.JobCancelled():
            job_facts.cancel(draft, draft.jobs[event.job])
        case schema.JobUpdated():
            job_facts.update(draft, draft.jobs[event.job], event)
        case schema.CommandProgressed():
            command_facts.progress(draft, draft.jobs[event.job], event.generation)
        case schema.CommandFailed():
            command_facts.fail(draft, event)
        case schema.NodeFailed():
            node_facts.open_fault(draft, event.node, event.fault, event.reason)
        case schema.NodeSuspected():
            node_facts.suspect(draft, event)
        case schema.NodeRecovered():
            node_facts.close_fault(draft, event.node, event.fault)
        case schema.NodeCordoned() | schema.NodeUncordoned():
            node_facts.set_cordon(draft, event)
        case schema.RackRegistered():
            node_facts.register(draft, event, renames)
        case schema.MaintenancePlanned():
            windows.plan(draft, event)
        case schema.MaintenanceCancelled():
            windows.put_windows(draft, {event.name: None})
        case schema.PolicyChanged():
            _change_settings(draft, draft.settings.changed(event.settings))
        case schema.TeamConfigured():
            _configure_team(draft, event)
        case schema.ClockTicked():
            node_facts.end_quarantines(draft)
            command_facts.end_waits(draft)
        case schema.SchedulerResumed():
            draft.generation = max(draft.generation, event.generation_floor or 0)
            command_facts.restart_timeouts(draft)
            draft.open(EVERYWHERE)  # the policy may be a newer one
        case _:
            assert_never(event)


def _change_settings(draft: Draft, new: schema.Settings) -> None:
    def indexed(settings: schema.Settings) -> tuple[int, ...]:
        timeouts = settings.command_timeout_s, settings.failure_grace_s, settings.repair_wait_s
        return settings.spares, settings.min_run_s, settings.movable_by_default, *timeouts

    old = draft.settings
    stale = () if indexed(old) == indexed(new) else draft.jobs.values()
    with lifted(draft, (job.name for job in stale if job.layout or job.unconfirmed or job.hold)):
        draft.settings = new
    if old.paused and not new.paused:
        command_facts.restart_timeouts(draft)
    draft.open(EVERYWHERE)


def _configure_team(draft: Draft, event: schema.TeamConfigured) -> None:
    roster = Roster(event.members, event.max_priority, event.max_time_limit_s)
    draft.rosters = draft.rosters.set(event.team, roster)
    limited = event.quota_gpus is not None or event.cap_gpus is not None
    # The placed jobs of a team with limits have an index of their own.
    stale = () if limited == (event.team in draft.teams) else draft.jobs.values()
    with lifted(draft, (job.name for job in stale if job.spec.team == event.team and job.layout)):
        if limited:
            draft.teams = draft.teams.set(event.team, Team(event.quota_gpus, event.cap_gpus))
        elif event.team in draft.teams:
            draft.teams = draft.teams.delete(event.team)
    note_borrowing(draft, event.team)
    draft.open(EVERYWHERE)
