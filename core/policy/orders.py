"""How the policy acts: each function records one decision and enters it in the draft."""

from typing import Any

from msgspec.structs import replace

from keelrack.core.books.decisions import OUTCOMES, Rearrangement, enter_decision, left_behind, restarts_job
from keelrack.core.books.estimates import estimate_s
from keelrack.core.books.jobs import Job
from keelrack.core.books.safety import check_command
from keelrack.core.books.state import Draft
from keelrack.events import schema
from keelrack.events.schema import Slice, StopReason


def notify(draft: Draft, notice: schema.Notice) -> None:
    draft.decisions.append(notice)
    enter_decision(draft, notice)


def unplaceable(draft: Draft, job: Job, reason: str) -> None:
    draft.tell(schema.Unplaceable, job, reason=reason)
    enter_decision(draft, draft.decisions[-1])


def recheck(draft: Draft, at_ms: int | None) -> None:
    if at_ms is not None and (draft.recheck_ms is None or at_ms < draft.recheck_ms):
        notify(draft, schema.Recheck(at_ms=at_ms))


def hold(draft: Draft, name: str, wanted: schema.Hold | None) -> None:
    """Make `wanted` the job's hold, saying nothing if it already is."""
    if wanted != draft.jobs[name].hold:
        notify(draft, wanted or schema.Release(job=name))


def place(draft: Draft, job: Job, layout: tuple[Slice, ...], reason: str) -> None:
    terms = _terms(draft, job, dict(enumerate(layout)))
    _issue(draft, schema.Place(reason=reason, estimate_s=estimate_s(draft, job), **terms))


def swap(draft: Draft, job: Job, index: int, failed: str, to: Slice, reason: str) -> None:
    """Put the one node of `to` in the place of `failed`, in the slice at `index`."""
    nodes = tuple([to.nodes[0] if node == failed else node for node in job.layout[index].nodes])
    terms = _terms(draft, job, {index: replace(to, nodes=nodes)})
    if job.placement.recovery in ("hot", "slice"):
        terms |= _running_on(job)
    _issue(draft, schema.Swap(reason=reason, failed=failed, replacement=to.nodes[0], **terms))


def restart_in_place(draft: Draft, job: Job) -> None:
    """Start the rank that crashed again on its node, or every rank if the job has lost its state."""
    rank = job.trouble.rank or 0
    node = job.nodes[rank]
    terms = _terms(draft, job, dict(enumerate(job.layout)))
    terms["planned"] = False
    reason = "no copy of a lost worker's state was left, so every rank starts again"
    if job.trouble.cause is None:
        reason = f"rank {rank} crashed, and starts again alone"
        ranks = dict(job.placement.rank_generations) | {rank: terms["generation"]}
        terms.update(_running_on(job), rank_generations=tuple(sorted(ranks.items())))
    _issue(draft, schema.Swap(reason=reason, failed=node, replacement=node, **terms))


def _running_on(job: Job) -> dict[str, Any]:
    """The fields by which a command lets the ranks that it does not move keep their processes."""
    past = job.placement
    return {"restart_generation": past.restart_generation, "rank_generations": past.rank_generations}


def _secrets_team(draft: Draft, job: Job) -> str:
    """Anybody may name a team that lists no members, so that alone earns none of its secrets."""
    roster, user = draft.rosters.get(job.spec.team), job.spec.user
    return job.spec.team if user is None or (roster and user in (roster.members or ())) else "default"


def relocate(draft: Draft, job: Job, changes: dict[int, Slice], reason: str) -> None:
    _issue(draft, schema.Relocate(reason=reason, **_terms(draft, job, changes)))


def defrag(draft: Draft, job: Job, changes: dict[int, Slice], for_job: str | None) -> None:
    reason = "moved to keep a rack free" if for_job is None else f"moved to make room for {for_job}"
    _issue(draft, schema.Defrag(reason=reason, for_job=for_job, **_terms(draft, job, changes)))


def _terms(draft: Draft, job: Job, changed: dict[int, Slice]) -> dict[str, Any]:
    """The fields of every command that gives a job a layout. `changed` has the slices that are new."""
    layout = with_slices(job.layout, changed) if job.layout else tuple(changed.values())
    generation, placement = draft.generation + 1, job.placement
    default = None if draft.settings.default_recovery == "none" else draft.settings.default_recovery
    recovery = placement.recovery if job.layout else job.spec.recovery or default
    runs_on = recovery == "hot" and len(changed) < len(layout)
    ran_s = (draft.now_ms - placement.placed_ms) // 1000 if job.layout else 0
    attempt, slices = placement.attempts + (not job.layout), range(len(layout) if recovery == "slice" else 0)
    by_slice = [generation if at in changed else placement.slice_generations[at] for at in slices]
    left = [node for part in left_behind(job.layout, layout) for node in part.nodes] if job.layout else []
    return {
        "job": job.name,
        "job_id": job.number,
        "generation": generation,
        "slices": layout,
        "leaving": (*job.nodes_being_left, *left) if job.layout else (),
        "run": job.spec.run,
        "recovery": recovery or "restart",
        "user": job.spec.user,
        "secrets_team": _secrets_team(draft, job),
        "warm_spares": job.spec.warm_spares,
        "restart_generation": generation,
        "slice_generations": tuple(by_slice),
        "attempt": attempt,
        "restarts": max(0, attempt - 1) + placement.restarts,  # so far
        "time_left_s": job.spec.time_limit_s and max(0, job.spec.time_limit_s - ran_s),
        "planned": bool(job.layout) and not job.lost,
        **(_running_on(job) if runs_on else {}),
    }


def stop(draft: Draft, job: Job, reason: StopReason, detail: str, retry: bool = False, **more: Any) -> None:
    """`more` may have the command's `cause`, `for_job` and `backoff_s`."""
    command = schema.Stop(
        job=job.name,
        job_id=job.number,
        generation=draft.generation + 1,
        reason=reason,
        slices=(),
        leaving=(*job.nodes_being_left, *job.nodes),
        detail=detail,
        requeued=job.outcome is None and (retry or reason not in OUTCOMES),
        **more,
    )
    _issue(draft, command)


def with_slices(layout: tuple[Slice, ...], changes: dict[int, Slice]) -> tuple[Slice, ...]:
    return tuple([changes.get(index, part) for index, part in enumerate(layout)])


def _issue(draft: Draft, command: schema.Command) -> None:
    if isinstance(command, Rearrangement):
        alone = draft.jobs[command.job].spec.nodes == 1  # so no rank of it could run on
        command = replace(command, restarts=command.restarts + (restarts_job(command) or alone))
    check_command(draft, command)
    draft.work += 2 + len(command.slices)
    draft.decisions.append(command)
    enter_decision(draft, command)
