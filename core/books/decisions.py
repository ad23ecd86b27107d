"""Enters a decision in the books, whether the policy just made it or a journal recorded it."""

from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE
from keelrack.core.books import strikes, use
from keelrack.core.books.estimates import kind_of_job
from keelrack.core.books.job_ledger import change_job, put_job
from keelrack.core.books.jobs import NO_TROUBLE, Job, Leaving, Orders, Placement
from keelrack.core.books.rack_ledger import put_node
from keelrack.core.books.state import Draft
from keelrack.core.books.tenancy import gpus_in
from keelrack.events import schema

Rearrangement = schema.Swap | schema.Relocate | schema.Defrag

# The reasons for which a stop can end a job.
OUTCOMES: dict[schema.StopReason, schema.Outcome] = {
    "cancelled": "cancelled",
    "completed": "succeeded",
    "failed": "failed",
    "time_limit": "time_limit",
}

_REMEMBERED_GENERATIONS = 64
_REMEMBERED_NODES = 1_024
_REST_AFTER_ALARM_MS = 10_000


def enter_decision(draft: Draft, decision: schema.Decision) -> None:
    """Notices that only tell of something, such as `job_ended`, change nothing here."""
    match decision:
        case schema.Place():
            _place(draft, draft.jobs[decision.job], decision)
        case schema.Stop():
            _stop(draft, draft.jobs[decision.job], decision)
        case schema.Swap() | schema.Relocate() | schema.Defrag():
            _rearrange(draft, draft.jobs[decision.job], decision)
        case schema.Hold():
            change_job(draft, draft.jobs[decision.job], hold=decision)
        case schema.Release():
            change_job(draft, draft.jobs[decision.job], hold=None)
        case schema.Unplaceable():
            job = draft.jobs[decision.job]
            change_job(draft, job, wait=replace(job.wait, unplaceable=True))
        case schema.Quarantine():
            node = replace(draft.nodes[decision.node], quarantined_until_ms=decision.until_ms, outages_ms=())
            put_node(draft, replace(node, since_ms=draft.now_ms), decision.node)
            strikes.forget(draft, decision.node)
        case schema.Recheck(resume_at=None):
            draft.recheck_ms = decision.at_ms
        case schema.Recheck():
            draft.resume_at = decision.resume_at
        case schema.Alarm():
            draft.recheck_ms = draft.now_ms
            draft.rest_until_ms = draft.now_ms + _REST_AFTER_ALARM_MS


def left_behind(old: tuple[schema.Slice, ...], new: tuple[schema.Slice, ...]) -> tuple[schema.Slice, ...]:
    """What of the old layout is not in the new one."""
    left = []
    for before, after in zip(old, new, strict=True):
        if before != after:
            kept = set(after.nodes)
            left.append(replace(before, nodes=tuple(node for node in before.nodes if node not in kept)))
    return tuple(left)


def requeues(stop: schema.Stop) -> bool:
    """The first release's stops do not say so themselves."""
    return stop.requeued or stop.reason not in OUTCOMES


def restarts_job(command: schema.LayoutCommand) -> bool:
    """Whether this very command has every slice start again, so that the job loses its unsaved work."""
    return min(command.slice_generations, default=command.restart_generation) == command.generation


def confirmation(command: schema.BaseCommand, restarted: bool | None = None) -> schema.CommandSucceeded:
    """For whoever plays the workers."""
    return schema.CommandSucceeded(job=command.job, generation=command.generation, restarted=restarted)


def _place(draft: Draft, job: Job, command: schema.Place) -> None:
    now_ms, spec = draft.now_ms, job.spec
    kind = kind_of_job(spec.user, spec.nodes, spec.gpus, spec.time_limit_s)
    placement = Placement(
        placed_ms=now_ms,
        placed_generation=command.generation,
        recovery=command.recovery,
        restarted_ms=now_ms,
        restart_generation=command.generation,
        slice_generations=command.slice_generations,
        working_ms=now_ms,
        checkpointed_ms=job.placement.checkpointed_ms,
        attempts=command.attempt,
        restarts=job.placement.restarts,
        estimate_s=command.estimate_s,
        kind=None if command.estimate_s is None else kind,
    )
    placed = replace(
        job,
        wait=replace(job.wait, unplaceable=False) if job.wait.unplaceable else job.wait,
        placement=placement,
        orders=_ordered(draft, job, command),
        hold=None,
        layout=command.slices,
        gpus=gpus_in(draft, command.slices),
        retry_ms=None,
        exit_code=None,
    )
    put_job(draft, job, placed)
    use.charge(draft, placed, placed.gpus, 1)


def _rearrange(draft: Draft, job: Job, command: Rearrangement) -> None:
    left = left_behind(job.layout, command.slices)
    mended = {node for part in left for node in part.nodes}
    new, orders, reason = job, _ordered(draft, job, command), command.reason
    if isinstance(command, schema.Swap):
        failed, replacement = command.failed, command.replacement
        if job.failing and failed == replacement:  # it starts again in place after a crash
            used = job.retries_used + (job.trouble.cause is None)
            new = replace(job, trouble=NO_TROUBLE, exit_code=None, retries_used=used)
        mended.add(failed)
        draft.tell(schema.JobSwapped, job, failed=failed, replacement=replacement, reason=reason)
    else:
        draft.tell(schema.JobMoved, job, racks=tuple(part.rack for part in command.slices), reason=reason)
    if isinstance(command, schema.Defrag):
        orders = replace(orders, moving=orders.moving + len(mended))
    new = replace(
        new,
        placement=_disturbed(job.placement, command, draft.now_ms),
        orders=orders,
        trouble=replace(new.trouble, lost=tuple(each for each in new.lost if each[0] not in mended)),
        layout=command.slices,
        leaving=(*job.leaving, Leaving(command.generation, left)) if left else job.leaving,
        gpus=gpus_in(draft, command.slices),
    )
    put_job(draft, job, new)
    use.charge(draft, job, new.gpus - job.gpus)


def _disturbed(old: Placement, command: Rearrangement, now_ms: int) -> Placement:
    new = replace(old, slice_generations=command.slice_generations, rank_generations=command.rank_generations)
    if command.restart_generation != command.generation:
        if isinstance(command, schema.Swap):
            return new
        if command.recovery == "hot":  # the ranks that stay have the job's work
            return replace(new, restarted_ms=now_ms)
    new = replace(new, restarted_ms=now_ms, restart_generation=command.generation)
    if command.slice_generations and not restarts_job(command):
        return new  # a slice runs on, so no work is lost
    return replace(new, working_ms=now_ms, restarts=old.restarts + bool(old.attempts))


def _stop(draft: Draft, job: Job, command: schema.Stop) -> None:
    again, wait = not job.layout, job.wait
    crashed = command.reason == "failed" and command.cause != "requeue" and job.outcome is None
    if command.cause == "requeue":  # or a job could keep its place at the front for ever
        wait = replace(wait, since_ms=draft.now_ms)
    start_failed = command.reason == "command_failed" and not again
    if job.placement.attempts and not again:  # the first release kept no evidence
        use.charge(draft, job, -job.gpus, -1, ended=not requeues(command))
        if command.reason == "completed":
            strikes.forgive(draft, job)
        elif crashed:
            strikes.strike(draft, job)
        avoids = tuple(dict.fromkeys([*job.nodes, *wait.avoids]))[:_REMEMBERED_NODES] if start_failed else ()
        wait = replace(wait, avoids=avoids)
    if requeues(command) and not again:
        draft.tell(schema.JobRequeued, job, reason=command.reason, detail=command.detail, cause=command.cause)
    orders = _ordered(draft, job, command)
    stop_failures = orders.stop_failures + again
    change_job(
        draft,
        job,
        wait=wait,
        orders=replace(orders, failures=orders.failures + start_failed, stop_failures=stop_failures),
        trouble=NO_TROUBLE,
        hold=None,
        layout=(),
        leaving=job.leaving if again else (*job.leaving, Leaving(command.generation, job.layout)),
        gpus=0,
        retry_ms=None,
        retries_used=job.retries_used + (crashed and command.requeued and not again),
        outcome=job.outcome or (None if requeues(command) else OUTCOMES[command.reason]),
    )
    if command.cause == "short_job" and (short := draft.jobs.get(command.for_job or "")) is not None:
        change_job(draft, short, wait=replace(short.wait, went_first=True))
    if stop_failures == 1:
        draft.open(EVERYWHERE)  # whoever waits for these nodes had better look elsewhere


def _ordered(draft: Draft, job: Job, command: schema.Command) -> Orders:
    draft.generation = command.generation
    issued = (*job.orders.issued[1 - _REMEMBERED_GENERATIONS :], command.generation)
    return replace(job.orders, command=command, issued=issued, asked_ms=draft.now_ms, warm_ms=None)
