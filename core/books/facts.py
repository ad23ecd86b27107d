"""Enters an accepted event in the books."""

from typing import assert_never

from msgspec.structs import replace

from keelrack.core.books import job_facts, node_facts
from keelrack.core.books.job_ledger import lifted, mature, put_job
from keelrack.core.books.state import EVERYWHERE, Draft, Team
from keelrack.events.schema import (
    ClockTicked,
    CommandFailed,
    CommandProgressed,
    CommandSucceeded,
    Event,
    JobCancelled,
    JobCheckpointed,
    JobCompleted,
    JobSubmitted,
    JobUpdated,
    NodeCordoned,
    NodeFailed,
    NodeRecovered,
    NodeUncordoned,
    PolicyChanged,
    RackRegistered,
    SchedulerResumed,
    Settings,
    TeamConfigured,
)


def identity(event: Event) -> tuple[str, str] | None:
    """What tells a repeat of this event, where its sender gave it an id."""
    return None if event.id is None else (event.source or "", event.id)


def enter_event(draft: Draft, event: Event) -> None:
    """The caller owes that `admission` has no objection."""
    if (key := identity(event)) is not None:
        draft.seen = draft.seen.add(key, None)
    if draft.unindexed is None:
        mature(draft, draft.now_ms)
    match event:
        case JobSubmitted():
            job_facts.submit(draft, event)
        case CommandSucceeded():
            job_facts.confirm(draft, draft.jobs[event.job], event.generation)
        case JobCompleted():
            job_facts.complete(draft, draft.jobs[event.job], event)
        case JobCheckpointed():
            job = draft.jobs[event.job]
            put_job(draft, job, replace(job, checkpointed_ms=draft.now_ms))
        case JobCancelled():
            job_facts.cancel(draft, draft.jobs[event.job])
        case JobUpdated():
            job_facts.update(draft, draft.jobs[event.job], event)
        case CommandProgressed():
            job_facts.progress(draft, draft.jobs[event.job], event.generation)
        case CommandFailed():
            job_facts.fail_command(draft, event)
        case NodeFailed():
            node_facts.open_fault(draft, event.node, event.fault)
        case NodeRecovered():
            node_facts.close_fault(draft, event.node, event.fault)
        case NodeCordoned() | NodeUncordoned():
            node_facts.set_cordon(draft, event)
        case RackRegistered():
            node_facts.register(draft, event)
        case PolicyChanged():
            _change_settings(draft, draft.settings.changed(event.settings))
        case TeamConfigured():
            _configure_team(draft, event)
        case ClockTicked():
            _tick(draft)
        case SchedulerResumed():
            draft.generation = max(draft.generation, event.generation_floor or 0)
            job_facts.restart_timeouts(draft)
        case _:
            assert_never(event)


def _tick(draft: Draft) -> None:
    node_facts.end_quarantines(draft)
    job_facts.end_retry_waits(draft)
    if draft.recheck_ms is not None and draft.recheck_ms <= draft.now_ms:
        draft.recheck_ms = None
        draft.opened = EVERYWHERE


def _change_settings(draft: Draft, new: Settings) -> None:
    def indexed(settings: Settings) -> tuple[int, ...]:
        timeouts = settings.command_timeout_s, settings.failure_grace_s, settings.repair_wait_s
        return settings.spares, settings.min_run_s, settings.movable_by_default, *timeouts

    old = draft.settings
    stale = () if indexed(old) == indexed(new) else draft.jobs.values()
    with lifted(draft, (job.name for job in stale if job.layout or job.unconfirmed or job.hold)):
        draft.settings = new
    if old.paused and not new.paused:
        job_facts.restart_timeouts(draft)
    draft.opened = EVERYWHERE


def _configure_team(draft: Draft, event: TeamConfigured) -> None:
    limited = event.quota_gpus is not None or event.cap_gpus is not None
    # The jobs of a team with limits wait in lines of their own.
    stale = () if limited == (event.team in draft.teams) else draft.jobs.values()
    with lifted(draft, (job.name for job in stale if job.spec.team == event.team and not job.layout)):
        if limited:
            draft.teams = draft.teams.set(event.team, Team(event.quota_gpus, event.cap_gpus))
        elif event.team in draft.teams:
            draft.teams = draft.teams.delete(event.team)
    draft.opened = EVERYWHERE
